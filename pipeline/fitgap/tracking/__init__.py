"""Shows a project's results in MLflow. Nothing outside this package imports mlflow.

The files under models/ are the truth, and MLflow is a view of them: `live` streams curves during
training, and `sync` then adds whatever is missing. `runs`, `sweep` and `model` define what is
logged, `registry` keeps the champion, and `views` has the charts.
"""

import os

# By default MLflow waits minutes for a server that is down, and prints a line for every run.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
