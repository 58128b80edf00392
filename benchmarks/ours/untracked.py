"""The train stage without MLflow."""

from fitgap import project
from fitgap.data.dataset import Dataset
from fitgap.data.splitting import Sides
from fitgap.params_file import load_params
from fitgap.training.study import train_study

train_study(load_params(), "study", Dataset.load(project.DECODED), Sides.load(project.SPLIT))
