"""Errors that a user can act on. Each message names the cause and the cure."""

from collections.abc import Iterable
from difflib import get_close_matches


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
