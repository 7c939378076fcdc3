"""Which class runs a method: one of ours by its name, or a user's own, as a class or as FILE.py:CLASS."""

import runpy
import sys
from importlib import import_module
from pathlib import Path

from moecl_nb.errors import InputError, MissingError, unknown
from moecl_nb.learning.learner import Learner
from moecl_nb.runs.guest import blaming_the_user, hosted
from moecl_nb.settings import METHODS

Method = str | type
CLASSES = {
    "model:ExpertMixture": ["moe", "moe-released", "moe-plus"],
    "baselines.zero_shot:ZeroShot": ["zero-shot"],
    "baselines.lda:StreamingLda": ["lda"],
    "baselines.distillation:Distiller": ["fine-tune", "lwf", "lwf-vr", "icarl", "zscl"],
    "baselines.moe_adapters:MoeAdapters": ["moe-adapters"],
    "baselines.rail:Rail": ["rail"],
    "baselines.rapf:Rapf": ["rapf"],
    "baselines.proof:Proof": ["proof"],
    "baselines.clap4clip:Clap4Clip": ["clap4clip"],
    "baselines.dia:Dia": ["dia"],
}


def learner_class(method: Method) -> type[Learner]:
    if isinstance(method, type):
        return method if issubclass(method, Learner) else hosted(method)
    if not isinstance(method, str):
        raise InputError(f"A method is a name, FILE.py:CLASS or a class. Give {type(method).__name__} itself.")
    if ":" in method:
        return learner_class(_from_file(*method.rsplit(":", 1)))
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    module, name = next(path for path, methods in CLASSES.items() if method in methods).split(":")
    return getattr(import_module(f"moecl_nb.{module}"), name)


def method_name(method: Method) -> str:
    """In tables and plots, a user's method has its class's name."""
    return method.__name__ if isinstance(method, type) else str(method).rsplit(":", 1)[-1]


def _from_file(file: str, name: str) -> type:
    """The file is run as a script is, so it can import its neighbours, but its `__main__` block is left alone."""
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise MissingError(f"There is no file at {file}. A method of your own is given as FILE.py:CLASS.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with blaming_the_user():
        found = runpy.run_path(str(path), run_name="users_method")
    classes = {key: value for key, value in found.items() if isinstance(value, type)}
    if name not in classes:
        raise InputError(f"{file}: {unknown('class', name, classes)}")
    return classes[name]
