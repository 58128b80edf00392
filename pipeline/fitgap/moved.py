"""Keeps the names of earlier releases importable. Nothing in fitgap itself uses them."""

import importlib
import importlib.abc
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# From an old `module` or `module:name` to the present one, both within fitgap.
MOVES = {
    "analysis.diagnosis:HIGH_TRAIN_ERROR": "analysis.standing:HIGH_TRAIN_ERROR",
    "choice": "training.choice",
    "closing": "reporting.closing",
    "credentials": "text.credentials",
    "data.sources.folder:CLUTTER": "data.sources.listing:CLUTTER",
    "data.sources.manifest:HEADER": "retired.constants:HEADER",
    "files": "project.files",
    "fingerprints": "project.fingerprints",
    "garbage": "project.garbage",
    "gate.gate:Verdict": "gate.decision:Decision",
    "gate.verdict": "gate.decision",
    "gate.verdict:Verdict": "gate.decision:Decision",
    "kept": "project.cache",
    "kept:Kept": "project.cache:TrialCache",
    "labels": "text.wording",
    "training.features:check_encoder": "learning.pretrained.weights:check_encoder",
    "learning.certificate": "learning.exact.certificate",
    "learning.convex": "learning.exact.convex",
    "learning.convex:Problem": "learning.exact.convex:Objectives",
    "learning.coordinates": "learning.exact.coordinates",
    "learning.descent": "learning.sgd.step",
    "learning.descent:WARM_UP_SHARE": "learning.sgd.optimizers:WARM_UP_SHARE",
    "learning.exact": "learning.exact.stack",
    "learning.examples": "learning.batches",
    "learning.fit:Outcome": "learning.fit:Learned",
    "learning.fused": "learning.sgd.fused",
    "learning.lanes": "learning.threads",
    "learning.lanes:lanes": "learning.threads:network_threads",
    "learning.lbfgs": "learning.exact.lbfgs",
    "learning.steps": "learning.sgd.optimizers",
    "learning.steps:Steps": "retired.training:Steps",
    "markdown": "text.markdown",
    "params": "settings.params",
    "params_file": "settings.reading",
    "progress": "text.progress",
    "project": "project.paths",
    "recipe": "settings.recipe",
    "reporting.figures.predictions:MOST_MISTAKES": "retired.figures:MOST_MISTAKES",
    "reporting.figures.predictions:mistakes": "retired.figures:mistakes",
    "reporting.figures.sheets:MOST_PAIRS": "reporting.leaks:MOST_PAIRS",
    "reporting.figures.sheets:copies_found": "retired.figures:copies_found",
    "reporting.figures.style:Plate": "reporting.figures.style:CaptionedFigure",
    "reporting.report:Picture": "reporting.drawing:Picture",
    "retrain": "project.retrain",
    "scaffold": "project.scaffold",
    "spreadsheet": "text.spreadsheet",
    "tracking.live:START": "retired.constants:START",
    "tracking.trials:commit": "tracking.commits:commit",
    "tracking.store:turn": "tracking.store:project_lock",
    "training.cluster": "training.workers.cluster",
    "training.job:Side": "retired.training:Side",
    "training.processes": "training.workers.gpus",
    "training.runner": "training.study",
    "training.runner:Runner": "retired.training:Runner",
    "training.study:train_study": "retired.training:train_study",
    "training.workers": "training.workers.local",
    "user_code": "settings.user_code",
}
OLD_MODULES = {f"fitgap.{old.partition(':')[0]}" for old in MOVES}
_REPLACED: dict[tuple[ModuleType, str], list[Any]] = defaultdict(list)


class OldModule(ModuleType):
    """Reads and sets the names that it lacks in the place where they now stand."""

    def _place(self, name: str) -> tuple[ModuleType, str] | None:
        old = self.__name__.removeprefix("fitgap.")
        new = MOVES.get(f"{old}:{name}") or MOVES.get(old)
        if new is None or name in vars(self) or name.startswith("__"):
            return None
        module, _, new_name = new.partition(":")
        return importlib.import_module(f"fitgap.{module}"), new_name or name

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [one for one in dir(self) if not one.startswith("_")]
        if place := self._place(name):
            return getattr(*place)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if place := None if isinstance(value, ModuleType) else self._place(name):
            _REPLACED[place].append(getattr(*place, None))
            setattr(*place, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """A patch is undone by deleting it, since the name was never this module's own."""
        if (place := self._place(name)) and _REPLACED[place]:
            setattr(*place, _REPLACED[place].pop())
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        prefix, place = f"{self.__name__.removeprefix('fitgap.')}:", self._place("")
        renamed = (old.removeprefix(prefix) for old in MOVES if old.startswith(prefix))
        return [*{*vars(self), *renamed, *(dir(place[0]) if place else ())}]


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Loads an old module's file if there still is one, and otherwise makes an empty module."""

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if name not in OLD_MODULES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, self)
        vars(spec.loader)["create_module"] = lambda made: OldModule(made.name)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """An empty module has nothing to run."""


def install() -> None:
    sys.meta_path.insert(0, Finder())
