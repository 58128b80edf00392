"""Programs written against an earlier release go on working."""

import functools
import importlib
import inspect
import subprocess
import sys
from unittest import mock

import pytest

from fitgap import moved
from fitgap.text import progress
from support import REPOSITORY

# A line for each module of the first release: its public names, with their arguments.
RELEASED = [
    line.split() for line in (REPOSITORY / "tests/stored/names-1.txt").read_text().splitlines()
]


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line[0])
def test_a_released_module_has_its_names_with_their_arguments(line):
    module = importlib.import_module(line[0])
    for written in line[1:]:
        name, _, listed = written.rstrip(")").partition("(")
        found = functools.reduce(getattr, name.split("."), module)
        if listed:
            now = inspect.signature(found).parameters.values()
            now, then = (
                [one for one in now if one.name != "self" and "*" not in str(one)],
                listed.split(","),
            )
            assert [one.name for one in now[: len(then)]] == then, name
            assert all(one.default is not one.empty for one in now[len(then) :]), name


def test_an_old_name_is_the_new_object_and_setting_it_reaches_the_code():
    old = importlib.import_module("fitgap.progress")
    assert old.say is progress.say
    with mock.patch.object(old, "SECONDS_BETWEEN_LINES", 123):
        assert progress.SECONDS_BETWEEN_LINES == 123
    assert progress.SECONDS_BETWEEN_LINES == 10
    everything = {}
    exec("from fitgap.kept import *", everything)
    assert everything["Kept"] is everything["TrialCache"]
    with pytest.raises(ImportError):
        exec("from fitgap.kept import Lost")


@pytest.mark.slow
def test_fitgap_itself_imports_no_old_name():
    code = """if True:
        import importlib, pkgutil, sys, fitgap
        for one in pkgutil.walk_packages(fitgap.__path__, "fitgap."):
            if not one.name.endswith(("__main__", "served")):
                importlib.import_module(one.name)
        print(*(name for name, one in sys.modules.items() if not vars(one).get("__file__")))
    """
    empty = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert moved.OLD_MODULES.isdisjoint(empty)
