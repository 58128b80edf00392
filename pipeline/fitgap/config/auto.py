# SHIM fitgap.config.auto -> fitgap.config.params (the whole file)
from fitgap.config import params

BOUNDS = params.SEARCH_BOUNDS
STRIDES = params.SEARCH_STRIDES
WEAKEST_FIRST_DECAY = params.MIN_FIRST_DECAY
step_of = params.grid_step
value_at = params.grid_value
