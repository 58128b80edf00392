"""The user's own `module:function`: finding it, importing it, and noticing edits."""

import ast
import importlib
import importlib.machinery
import re
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from fitgap.config import paths
from fitgap.errors import UserError

# Functions that the Python interface was given, by the reference that stands for each. With each
# are the files that define it anew, if its source could be found.
GIVEN: dict[str, tuple[Callable[..., Any], dict[str, bytes]]] = {}
GIVEN_PREFIX = "given_"


def _project_folders() -> list[str]:
    return [str(Path.cwd()), str(paths.project_root())]


def _module_files(name: str, folders: list[str]) -> list[Path]:
    """The files that importing `name` from these folders runs, found without running them."""
    files = []
    for part in name.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is None:
            return []
        if spec.origin and spec.origin.endswith(".py"):
            files.append(Path(spec.origin))
        folders = list(spec.submodule_search_locations or [])
    return files


def _imported_files(path: Path) -> list[Path]:
    try:
        tree = ast.parse(path.read_bytes(), path.name)
    except SyntaxError as error:
        raise UserError(f"{path.name}, line {error.lineno}: {error.msg}.") from None
    files = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, folders = [alias.name for alias in node.names], _project_folders()
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            names = [module, *(f"{module}.{alias.name}".lstrip(".") for alias in node.names)]
            folders = [str(path.parents[node.level - 1])] if node.level else _project_folders()
        else:
            continue
        files += [file for name in names if name for file in _module_files(name, folders)]
    return files


def source_files(reference: str) -> list[Path]:
    """The module's file, and the project's files that it imports, however indirectly."""
    module = reference.partition(":")[0]
    files = _module_files(module, _project_folders() + sys.path) if module else []
    if not files:
        raise UserError(
            f"{reference}: there is no module {module}. Put {module.replace('.', '/')}.py beside "
            "params.yaml, and name it without .py, as in my_network:build."
        )
    for path in files:
        files += [file for file in dict.fromkeys(_imported_files(path)) if file not in files]
    return files


def project_files(reference: str) -> dict[str, bytes]:
    """`source_files` by their paths in the project. Empty for a module that is installed."""
    if reference in GIVEN:
        return GIVEN[reference][1]
    folders = _project_folders()
    if not _module_files(reference.partition(":")[0], folders):
        return {}
    return {
        path.relative_to(next(filter(path.is_relative_to, folders))).as_posix(): path.read_bytes()
        for path in source_files(reference)
    }


class StoredCode:
    """The user's modules as they were at training, kept apart from any others of the same names."""

    in_force = False
    _lock = threading.RLock()

    def __init__(self, files: dict[str, bytes]) -> None:
        self._folder = tempfile.mkdtemp(prefix="fitgap-code-")
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._names = {name.partition("/")[0].removesuffix(".py") for name in files}
        self._modules: dict[str, ModuleType] = {}
        for name, content in files.items():
            Path(self._folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(self._folder, name).write_bytes(content)

    def _withdraw(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        return {name: sys.modules.pop(name) for name in names}

    @contextmanager
    def imported(self) -> Iterator[None]:
        with self._lock:
            others = self._withdraw()
            sys.modules.update(self._modules)
            sys.path.insert(0, self._folder)
            StoredCode.in_force = True
            try:
                yield
            finally:
                StoredCode.in_force = False
                sys.path.remove(self._folder)
                self._modules = self._withdraw()
                sys.modules.update(others)


def load_function(reference: str) -> Callable[..., Any]:
    module_name, _, name = reference.partition(":")
    if reference in GIVEN and not (StoredCode.in_force and GIVEN[reference][1]):
        return GIVEN[reference][0]
    if not StoredCode.in_force:
        sys.path[:0] = [folder for folder in _project_folders() if folder not in sys.path]
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if re.fullmatch(f"{GIVEN_PREFIX}[0-9a-f]+", getattr(error, "name", None) or ""):
            raise UserError(
                f"{name} was a function in a Python session, and its code could not be stored. "
                "Give it to fitgap.study again, with the same folder: nothing will be retrained."
            ) from None
        raise UserError(f"{reference}: importing {module_name} failed: {error!r}.") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{reference}: {module_name} has no function named {name}.")
    return function
