"""What MLflow runs when it loads one of fitgap's models. Each model holds a copy of this file."""

import sys
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class Model(PythonModel):
    """A `Classifier` behind MLflow's pyfunc interface."""

    def load_context(self, context: Any) -> None:
        # Appended, so that the model's copy of fitgap is used only where none is installed.
        sys.path.append(context.artifacts["fitgap"])
        from fitgap.serving.classifier import Classifier

        self.classifier = Classifier.load(Path(context.artifacts["study"]))

    # The input can also be a list or an array, but MLflow warns of any other type hint.
    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        from fitgap.errors import UserError
        from fitgap.serving.requests import answer

        try:
            return answer(self.classifier, model_input)
        except UserError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None


set_model(Model())
