"""Runs `fit` on SOURCE into FOLDER, and prints its estimate and the time that followed it."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

from fitgap.commands import fit
from fitgap.utils.formatting import duration

estimates = []


def note_estimate(seconds: float) -> str:
    estimates.append((seconds, time.perf_counter()))
    return duration(seconds)


folder = Path(sys.argv[2])
with mock.patch.object(fit, "duration", note_estimate):
    fit.fit_project(sys.argv[1], folder)
fit.print_project_results(folder)
[(expected, start)] = estimates
print(json.dumps({"expected_seconds": expected, "seconds": time.perf_counter() - start}))
