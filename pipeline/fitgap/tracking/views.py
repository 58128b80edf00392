# SHIM fitgap.tracking.views -> fitgap.tracking.ui
from fitgap.tracking import ui

link = ui.view_link  # SHIM link -> view_link
study_view = ui.study_view_key  # SHIM study_view -> study_view_key
HISTORY = ui.HISTORY_VIEW  # SHIM HISTORY -> HISTORY_VIEW
