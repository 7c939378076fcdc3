"""Mixing Expertise with Confidence: continual learning on a frozen CLIP, one small expert per task."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moecl_nb.method.mixture import ExpertMixture

__all__ = ["ExpertMixture"]


def __getattr__(name: str) -> Any:
    """Import torch only when the model is asked for, so that the command line starts at once."""
    if name != "ExpertMixture":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from moecl_nb.method.mixture import ExpertMixture

    return ExpertMixture
