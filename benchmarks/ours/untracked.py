"""The train stage without MLflow."""

from fitgap.config.parsing import load_params
from fitgap.stages import train

train.run(load_params(), "study", tracked=False)
