"""The train stage without MLflow."""

from fitgap.settings.reading import load_params
from fitgap.stages import train

train.run(load_params(), "study", tracked=False)
