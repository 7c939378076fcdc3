"""Errors that a user can act on. Each message names the cause and the cure."""

import inspect
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any


class MoeclError(Exception):
    """The command line prints these without a traceback."""


class InputError(MoeclError, ValueError):
    """A setting, an image, a label or a stored model cannot be used."""


class MissingError(MoeclError, FileNotFoundError):
    """Data or weights are neither on disk nor downloadable."""


class TrainingError(MoeclError, ArithmeticError):
    """Training produced a value that is not finite."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    choices = list(choices)
    close = get_close_matches(name, choices, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def located(function: Callable[..., Any]) -> str:
    """Where a function that a user wrote begins."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else repr(function)


def checked(function: Callable[..., Any], shape: tuple[int, ...], *arguments: Any) -> Any:
    """Call a method that a user may have replaced. It must return an array or a tensor of this shape."""
    import numpy as np

    result = function(*arguments)
    if shape and result is not None:  # a lone number is a loss, and keeps its gradient
        result = np.asarray(result.detach().cpu() if hasattr(result, "detach") else result)
    if (found := getattr(result, "shape", None)) != shape:
        got = type(result).__name__ if found is None else f"the shape {tuple(found)}"
        raise InputError(f"{located(function)}: {function.__name__} must return the shape {shape}, and gave {got}.")
    if shape and np.isnan(result.astype(float)).any():
        raise InputError(f"{located(function)}: {function.__name__} gave NaN.")
    return result
