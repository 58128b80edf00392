# SHIM fitgap.tracking.server -> fitgap.tracking.ui
from fitgap.tracking.ui import serve_ui

show = serve_ui  # SHIM show -> serve_ui
