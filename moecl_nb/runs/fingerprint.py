"""Digests of code, so that a stored result is never stale: ours by its source, and a user's by what is in memory."""

import ast
import dis
import hashlib
import os
import pickle
import re
import sys
import sysconfig
import uuid
from functools import cache, cached_property
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from moecl_nb.backbone.weights import backbone_id
from moecl_nb.data.tasks import Stream, Task
from moecl_nb.files import digest
from moecl_nb.settings import RECIPES, Settings

PACKAGE = Path(__file__).parents[1]
# What cannot change a run of ours, given its settings' values and its stream's fingerprint.
INERT = ("settings", "errors", "files", "progress", "ownership", "runs.estimate", "backbone.devices")
# Code that uses one of these takes in something that no digest can see.
_OUTSIDE = re.compile(
    r"open|load|load_file|(load|genfrom)txt|from_?file|imread|read(lines?|_\w+)?|glob|rglob|listdir|iterdir|"
    r"environ|getenv|argv|import_module|urlopen|now|today"
)
_OUTSIDE_BUILTINS = {"eval", "exec", "globals", "input", "__import__"}
LARGEST_FOLDER = 200_000  # files


@cache
def code_digest(module: str, inert: tuple[str, ...] = ()) -> str:
    """Covers a module of ours and all of ours that it imports. Comments, docstrings and layout do not count."""
    trees, waiting = {}, [module]
    while waiting:
        package, _, name = waiting.pop().partition(".")
        file = PACKAGE.joinpath(*(name or "__init__").split(".")).with_suffix(".py")
        if package != "moecl_nb" or name in trees or name in inert or not file.exists():
            continue
        tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                waiting += [str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)]
            elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                node.body.pop(0)
        trees[name] = ast.dump(tree)
    return digest(repr(sorted(trees.items())))


def is_users(file: str) -> bool:
    """Whether a source file, or a cell, is neither ours, nor Python's, nor an installed library's."""
    path = Path(file)
    theirs = path.is_relative_to(PACKAGE) or path.is_relative_to(sysconfig.get_path("stdlib"))
    return not (theirs or file.startswith("<frozen") or {"site-packages", "dist-packages"} & set(path.parts))


def fingerprint(*things: Any) -> str:
    """Changes with these functions, classes and values, and with every helper and value that they use.

    Where that cannot be known it is new each time, so that the result is computed again.
    """
    hashed = hashlib.sha256()
    try:
        _Walker(SimpleNamespace(write=hashed.update)).dump(things)
    except Exception as error:
        print(f"This result cannot be reused, since a change to it could go unseen: {error}", file=sys.stderr)
        return uuid.uuid4().hex
    return hashed.hexdigest()[:32]


class _Walker(pickle.Pickler):
    """Pickle walks through values. Code, which it would only name, is replaced by what it is made of."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # equal values give equal bytes, whether or not they are one object
        self.seen: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, FunctionType | type | ModuleType):
            if id(thing) in self.seen:
                return self.seen[id(thing)][0]
            self.seen[id(thing)] = len(self.seen), thing
        match thing:
            case FunctionType():
                return _function(thing)
            case type():
                return _class(thing)
            case ModuleType():
                return _installed(thing.__name__) or _members(thing)
            case str() | Path():
                return _file(str(thing))
            case set() | frozenset():
                return sorted(thing, key=repr)
            case Stream() | Task():
                return thing.fingerprint.encode()
            case Settings():
                return repr(thing.model_dump(exclude={"device"}) | {"backbone": backbone_id(thing.backbone)}).encode()
            case torch.Tensor():
                content = thing.detach().cpu().flatten().contiguous().view(torch.uint8)
                return str(thing.dtype), tuple(thing.shape), content.numpy()
            case property():
                return thing.fget, thing.fset
            case classmethod():
                return [thing.__func__]
            case cached_property():
                return [thing.func]
            case MappingProxyType():
                return dict(thing)
            case MethodType():
                return thing.__self__, thing.__func__
        if callable(thing) and hasattr(thing, "__wrapped__"):  # a decorator's object, which pickle would only name
            return type(thing), thing.__wrapped__, _members(thing) if hasattr(thing, "__dict__") else None
        return None


def _file(text: str) -> bytes | None:
    """A value that names a file stands for its contents too, and one that names a folder for its listing."""
    if not re.search(r"\w", text) or not os.path.exists(text):  # noqa: PTH110  (Path raises for a long text)
        return None
    if Path(text).is_file():
        return repr([text, digest(Path(text).read_bytes())]).encode()
    if len(files := list(islice(Path(text).rglob("*"), LARGEST_FOLDER))) == LARGEST_FOLDER:
        raise ValueError(f"it names the folder {text}, which is too large to watch")
    return repr([text, sorted((str(file), file.stat().st_mtime_ns) for file in files)]).encode()


def _members(holder: Any) -> list[tuple[bytes, Any]]:
    """Without what Python keeps there for itself."""
    members = sorted(vars(holder).items())
    return [(name.encode(), own) for name, own in members if callable(own) or not re.match("__|_abc_impl", name)]


def _class(kind: type) -> Any:
    module = sys.modules.get(kind.__module__)
    made_at_run_time = "<locals>" in kind.__qualname__ or not hasattr(module, kind.__qualname__.split(".")[0])
    if (not made_at_run_time or kind.__module__ == "builtins") and (library := _installed(kind.__module__)):
        return library + kind.__qualname__.encode()
    return kind.__name__.encode(), kind.__bases__, _members(kind)


def _function(function: FunctionType) -> Any:
    code = function.__code__
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    if not is_users(code.co_filename):  # it may be a library's wrapper around a user's function
        return _installed(function.__globals__.get("__name__", "")), code.co_qualname.encode(), held
    return held, function.__defaults__, function.__kwdefaults__, vars(function), _code(code, function.__globals__)


def _code(code: CodeType, scope: dict[str, Any]) -> list[Any]:
    """Its instructions, with the value of each global that it names. Lines and files do not count."""
    parts: list[Any] = [repr([code.co_argcount, code.co_varnames]).encode(), code.co_code, code.co_exceptiontable]
    for step in dis.get_instructions(code):
        value = step.argval
        if step.opcode in dis.hasconst:
            parts.append(_code(value, scope) if isinstance(value, CodeType) else value)
        elif step.opname == "IMPORT_NAME":
            parts.append(import_module(value))
        elif step.opcode in dis.hasname:
            is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            used = scope.get(value) if is_global else None
            is_helper = isinstance(used, FunctionType) and is_users(used.__code__.co_filename)  # and is looked into
            if not is_helper and (_OUTSIDE.fullmatch(value) or (is_global and value in _OUTSIDE_BUILTINS)):
                raise ValueError(f"{code.co_name} uses `{value}`")
            parts.append([value.encode(), used])
    return parts


def _installed(name: str) -> bytes | None:
    """What stands for a module of ours or a library's. None for a user's own."""
    if name.partition(".")[0] == "moecl_nb":
        return (code_digest(name) + repr(RECIPES)).encode()
    module, package = sys.modules.get(name), sys.modules.get(name.partition(".")[0])
    file = getattr(module, "__file__", None) or getattr(package, "__file__", None)
    if name not in sys.builtin_module_names and (name == "__main__" or not file or is_users(file)):
        return None
    return f"{name} {getattr(package, '__version__', None) or (file and _source_digest(file))}".encode()


@cache
def _source_digest(file: str) -> str:
    return digest(Path(file).read_bytes())
