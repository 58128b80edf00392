# SHIM fitgap.tracking.address -> fitgap.tracking.location
from fitgap.tracking.location import configured_uri, sqlite_file

named_uri = configured_uri  # SHIM named_uri -> configured_uri
store_file = sqlite_file  # SHIM store_file -> sqlite_file
