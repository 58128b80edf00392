"""A function from a notebook, as the `module:function` that a study's keys take.

Its digest covers the functions, classes and values that it refers to. Where their source can be
found, they are also written as a module, which the model carries as it does a user's file.
"""

import ast
import dis
import functools
import hashlib
import inspect
import io
import linecache
import pickle
import site
import symtable
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fitgap.config import user_code
from fitgap.errors import UserError
from fitgap.utils.console import echo

LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
# They say where and how a class was written, not what it does.
INCIDENTAL = {"__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "_abc_impl"}


class NoSource(Exception):
    """Holds the name of what cannot be written as code."""


def _is_installed(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    if name in sys.builtin_module_names:
        return True
    return name != "__main__" and bool(file) and any(map(Path(str(file)).is_relative_to, LIBRARIES))


def _is_own(value: Any) -> bool:
    """Whether it is a function or class that has to be known by its code, not by its name."""
    return isinstance(value, FunctionType | type) and (
        "<" in value.__qualname__ or not _is_installed(value)
    )


def _scope(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__globals__ | {name: cell.cell_contents for name, cell in cells}


def _outer_names(code: CodeType) -> Iterator[str]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in loads)
    for inner in code.co_consts:
        yield from _outer_names(inner) if isinstance(inner, CodeType) else ()


def _module_files(module: ModuleType) -> dict[str, bytes]:
    return {} if _is_installed(module) else user_code.project_files(module.__name__)


class _Describer(pickle.Pickler):
    """Writes the same bytes for the same definition in any session. They are never loaded."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Or the bytes would depend on which equal objects happen to be one object.
        self.fast = True
        self._seen: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        return sorted(map(repr, value)) if isinstance(value, set | frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        if _is_own(value) or (
            not isinstance(value, type | FunctionType) and hasattr(value, "__dict__")
        ):
            if id(value) in self._seen:
                return str, (list(self._seen).index(id(value)),)
            self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            return tuple, ((value.detach().cpu().double().numpy(),),)
        if isinstance(value, ModuleType):
            return tuple, ((value.__name__, _module_files(value)),)
        if isinstance(value, CodeType):
            # A docstring is a constant that no step loads, and a line of its own can leave a NOP.
            steps = (step for step in dis.get_instructions(value) if step.opname != "NOP")
            return list, ([(step.opname, step.argval) for step in steps],)
        if isinstance(value, staticmethod | classmethod | property):
            return tuple, ((getattr(value, "fget", None) or value.__func__,),)  # type: ignore[union-attr]
        if not _is_own(value):
            return NotImplemented
        if isinstance(value, type):
            body = {key: at for key, at in vars(value).items() if key not in INCIDENTAL}
            return tuple, ((value.__bases__, body),)
        code, scope = value.__code__, _scope(value)
        used = {name: scope.get(name) for name in (*_outer_names(code), *code.co_freevars)}
        return tuple, ((code, code.co_varnames, value.__defaults__, value.__kwdefaults__, used),)


def _digest(function: Callable[..., Any]) -> str:
    try:
        _Describer(file := io.BytesIO()).dump(function)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{function!r} refers to something whose changes fitgap cannot follow ({error}). "
            "Make that inside the function, or put the function in a file: module:function."
        ) from None
    return hashlib.sha256(file.getvalue()).hexdigest()[:12]


def _definition(value: Any) -> tuple[Any, dict[str, Any]]:
    """Its syntax tree, and the names that it can see. A class is found by one of its methods."""
    parts = vars(value).values() if isinstance(value, type) else [value]
    for function in (inspect.unwrap(one) for one in parts if isinstance(one, FunctionType)):
        code, found = function.__code__, []
        try:
            tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
        except SyntaxError:
            continue
        for node in ast.walk(tree):
            if isinstance(
                node, ast.ClassDef if isinstance(value, type) else ast.FunctionDef | ast.Lambda
            ):
                first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
                last = node.end_lineno if isinstance(value, type) else first
                named = getattr(node, "name", "<lambda>") == value.__name__
                found += [node] * (named and first <= code.co_firstlineno <= (last or first))
        if len(found) == 1:
            scopes = (_scope(one) for one in parts if isinstance(one, FunctionType))
            bases = {base.__name__: base for base in getattr(value, "__bases__", ())}
            return found[0], functools.reduce(dict.__or__, scopes, _scope(function)) | bases
    raise NoSource(value.__name__)


def _free_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (
        one.get_name() for one in table.get_symbols() if one.is_global() and one.is_referenced()
    )
    for child in table.get_children():
        yield from _free_names(child)


class _Module:
    """Python source that defines some values anew."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.files: dict[str, bytes] = {}
        self._bound: dict[str, Any] = {}

    def bind(self, name: str, value: Any) -> None:
        if name in self._bound:
            if self._bound[name] is not value:
                raise NoSource(name)
            return
        self._bound[name] = value
        line = self._statement(name, value)
        self.lines.append(line)

    def _part(self, value: Any) -> str:
        self.bind(name := f"_value_{len(self._bound)}", value)
        return name

    def _statement(self, name: str, value: Any) -> str:
        if isinstance(value, ModuleType):
            self.files |= _module_files(value)
            return f"import {value.__name__} as {name}"
        if isinstance(value, functools.partial):
            given = [self._part(one) for one in (value.func, *value.args)]
            given += [f"{key}={self._part(one)}" for key, one in value.keywords.items()]
            return f"{name} = {self._part(functools.partial)}({', '.join(given)})"
        if _is_own(value):
            return self._defined(name, value)
        module, own_name = getattr(value, "__module__", None), getattr(value, "__name__", "")
        if getattr(sys.modules.get(module or ""), own_name, None) is value is not None:
            return f"from {module} import {own_name} as {name}"
        try:
            ast.literal_eval(repr(value))
        except (ValueError, SyntaxError):
            raise NoSource(name) from None
        return f"{name} = {value!r}"

    def _defined(self, name: str, value: Any) -> str:
        node, scope = _definition(value)
        if isinstance(value, FunctionType):
            # Defaults keep the values that they had when the function was defined.
            function = inspect.unwrap(value)
            defaults = function.__kwdefaults__ or {}
            node.args.defaults = [ast.Name(self._part(one)) for one in function.__defaults__ or ()]
            node.args.kw_defaults = [
                ast.Name(self._part(defaults[one.arg])) if one.arg in defaults else None
                for one in node.args.kwonlyargs
            ]
        text = ast.unparse(node)
        if isinstance(node, ast.Lambda):
            text = f"{name} = {text}"
        elif node.name != name:
            if self._bound.setdefault(node.name, value) is not value:
                raise NoSource(node.name)
            text += f"\n{name} = {node.name}"
        for used in dict.fromkeys(_free_names(symtable.symtable(text, name, "exec"))):
            if used in scope and used != "__class__":
                self.bind(used, scope[used])
        return text


def reference(function: Callable[..., Any]) -> str:
    if isinstance(function, torch.nn.Module):
        raise UserError(
            "model takes a function that builds a network, since each trial needs a new one: "
            "def build(shape, outputs): return nn.Sequential(...)"
        )
    name = getattr(function, "__name__", "")
    name = name if name.isidentifier() else "function"
    module, written = user_code.GIVEN_PREFIX + _digest(function), _Module()
    try:
        written.bind(name, function)
        files = written.files | {f"{module}.py": ("\n\n".join(written.lines) + "\n").encode()}
    except NoSource as lacking:
        echo(
            f"{lacking} cannot be stored as code, so this model loads only in this Python session."
        )
        files = {}
    user_code.GIVEN[f"{module}:{name}"] = function, files
    return f"{module}:{name}"
