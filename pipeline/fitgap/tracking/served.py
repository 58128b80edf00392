"""What MLflow runs when it loads one of fitgap's models. Each model holds a copy of this file."""

import sys
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel


class Model(PythonModel):
    def load_context(self, context: Any) -> None:
        # Last, so that the copy of fitgap in the model serves only where none is installed.
        sys.path.append(context.artifacts["fitgap"])
        from fitgap.serving.classifier import Classifier

        self.classifier = Classifier.load(Path(context.artifacts["study"]))

    # MLflow warns of any other hint. For a model of points, the input is an array.
    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        from fitgap.errors import UserError
        from fitgap.serving.requests import answer

        try:
            return answer(self.classifier, model_input)
        except UserError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None


set_model(Model())
