"""Reads params.yaml, and refuses a mistake with a message that names its key."""

import itertools
import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from fitgap.config import auto, paths
from fitgap.config.params import (
    BEST,
    MOST_TRIALS,
    DataConfig,
    Params,
    Protocol,
    RunConfig,
    SplitConfig,
    Study,
)
from fitgap.config.recipe import ENCODER_SIDE, Recipe, Section
from fitgap.errors import UserError, did_you_mean

MOST_SETTINGS = 2000
# A study's name becomes a folder, a DVC stage, a command's argument and an MLflow filter.
STUDY_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")

S = TypeVar("S", bound=Section)


def load_params(path: Path = paths.PARAMS) -> Params:
    try:
        return parse_params(parse_yaml(path.read_bytes(), path))
    except FileNotFoundError:
        raise UserError(
            f"There is no {path} here. Go to your project's folder, or make one: fitgap init DIR"
        ) from None


def study_named(name: str | None, params: Params) -> str:
    """The study that a command means."""
    if name is not None and name not in params.studies:
        raise UserError(f"params.yaml has no study {name}. {did_you_mean(name, params.studies)}")
    return name or next(iter(params.studies))


def parse_yaml(content: bytes, path: Path = paths.PARAMS) -> Any:
    try:
        # ruamel reads YAML 1.2, as DVC does; PyYAML would take 1e-4 for text.
        return YAML(typ="safe", pure=True).load(content)
    except YAMLError as error:
        raise UserError(f"{path} is not valid YAML:\n{error}") from None


def parse_params(tree: Any) -> Params:
    top = _mapping(tree, "", ("data", "split", "studies", "run", "deliver"))
    studies = _mapping(top.get("studies"), "studies")
    if not studies:
        raise _refusal("studies", "needs at least one study, such as linear: {model: linear}")
    if len({str(name).lower() for name in studies}) < len(studies):
        raise _refusal("studies", "two names differ only in case, so they could share a folder")
    if (deliver := top.get("deliver") or "first") not in ("first", BEST):
        raise _refusal("deliver", f"should be first or best, not {_shown(deliver)}")
    if deliver == BEST and BEST in studies:
        raise _refusal(
            "studies.best", "shares its name with the champion of deliver: best. Rename it"
        )
    data, split = (
        _section(DataConfig, top.get("data"), "data"),
        _section(SplitConfig, top.get("split"), "split"),
    )
    studies = {name: parse_study(name, keys) for name, keys in studies.items()}
    recipes = [recipe for study in studies.values() for recipe in study.settings]
    if all(recipe.encoder for recipe in recipes):
        data = data.for_encoders(max(recipe.encoder_size or ENCODER_SIDE for recipe in recipes))
    return Params(data, split, studies, _section(RunConfig, top.get("run"), "run"), deliver)


def parse_study(name: Any, tree: Any) -> Study:
    where = f"studies.{name}"
    if not isinstance(name, str) or not STUDY_NAME.fullmatch(name):
        raise _refusal(where, "a study's name is a word of ASCII letters, digits, - and _")
    keys = _mapping(tree, where, [*Recipe.model_fields, *Protocol.model_fields, "sweep"])
    sweep = _mapping(keys.pop("sweep", None), f"{where}.sweep")
    protocol = {key: keys.pop(key) for key in Protocol.model_fields if key in keys}
    sweep |= {
        key: keys.pop(key) for key in auto.BOUNDS if keys.get(key) == auto.AUTO and key not in sweep
    }
    searched = tuple(key for key in auto.BOUNDS if sweep.get(key) == auto.AUTO)
    sweep = _sweep(sweep | _first_round(searched, keys, sweep, where), f"{where}.sweep", fixed=keys)
    places = dict.fromkeys(sweep, f"{where}.sweep")
    settings = tuple(
        _section(Recipe, keys | dict(zip(sweep, values, strict=True)), where, places)
        for values in itertools.product(*sweep.values())
    )
    read = {key for recipe in settings for key in recipe.effective_settings()}
    for key, values in sweep.items():
        if len({getattr(recipe, key) for recipe in settings}) < len(values):
            raise _refusal(f"{where}.sweep.{key}", f"a value is repeated in {_shown(values)}")
        if key not in read:
            raise _refusal(
                f"{where}.sweep.{key}",
                "has no effect with this model, penalty and optimizer, so its trials would be "
                "alike. Remove it, or change those",
            )
    idle = tuple(key for key in keys if key not in read)
    repeats = _section(Protocol, protocol, where)
    trials = len(settings) * repeats.seeds * (repeats.folds or repeats.random_splits or 1)
    if trials > MOST_TRIALS:
        raise _refusal(where, f"makes {trials:,} trials; the most is {MOST_TRIALS:,}")
    return Study(name, repeats, tuple(sweep), settings, idle, searched)


def _first_round(
    searched: Collection[str], keys: dict[str, Any], sweep: dict[str, Any], where: str
) -> dict[str, list[float]]:
    if not searched:
        return {}
    given = keys | {key: at[0] for key, at in sweep.items() if isinstance(at, list) and at}
    if "learning_rate" in searched:
        # Like any rate, this asks for descent.
        given = {"schedule": "linear"} | given
    usual = _section(Recipe, given, where, dict.fromkeys(sweep, f"{where}.sweep"))
    return {key: auto.first_values(key, usual) for key in searched}


def _sweep(tree: Any, where: str, fixed: Collection[str]) -> dict[str, list[Any]]:
    for key in _mapping(tree, where):
        if key in Protocol.model_fields:
            raise _refusal(f"{where}.{key}", "cannot be swept. Move it out of sweep")
    sweep = _mapping(tree, where, Recipe.model_fields)
    for key, values in sweep.items():
        if not isinstance(values, list) or not values:
            raise _refusal(f"{where}.{key}", f"should list one value or more, not {_shown(values)}")
        if key in fixed:
            raise _refusal(f"{where}.{key}", "is also set outside sweep. Keep one of the two")
    count = math.prod(len(values) for values in sweep.values())
    if count > MOST_SETTINGS:
        raise _refusal(where, f"makes {count:,} settings; the most is {MOST_SETTINGS:,}")
    return sweep


def _mapping(tree: Any, where: str, known: Collection[str] | None = None) -> dict[str, Any]:
    if tree is None:
        return {}
    if not isinstance(tree, dict):
        raise _refusal(where, f"should hold lines of key: value, not {_shown(tree)}")
    for key in tree:
        if known is not None and key not in known:
            raise _refusal(f"{where}.{key}", f"unknown key. {did_you_mean(str(key), known)}")
    return dict(tree)


def _section(kind: type[S], tree: Any, where: str, places: Mapping[str, str] = {}) -> S:
    """`places` says where a key stands if that is not directly under `where`."""
    try:
        return kind.model_validate(_mapping(tree, where, kind.model_fields))
    except ValidationError as invalid:
        error = invalid.errors()[0]
    if error["loc"]:
        key = str(error["loc"][0])
        where = f"{places.get(key, where)}.{key}"
    if error["type"] == "missing":
        raise _refusal(where, "is missing")
    if error["type"] == "value_error":
        raise _refusal(where, error["msg"].removeprefix("Value error, "))
    wanted = re.sub(r"^\w+ |, unable to .*| after validation.*|, got a .*", "", error["msg"])
    raise _refusal(where, f"{wanted.replace('tuple', 'list')}, not {_shown(error['input'])}")


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _refusal(where: str, reason: str) -> UserError:
    full_stop = "" if reason.endswith((".", "?")) else "."
    return UserError(f"{paths.PARAMS}: {where.strip('.') or 'the file'}: {reason}{full_stop}")
