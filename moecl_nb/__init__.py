"""Mixing Expertise with Confidence: continual learning on a frozen CLIP, one small expert per task."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moecl_nb.model import ExpertMixture
    from moecl_nb.runs.guest import features
    from moecl_nb.study.notebook import Study

__all__ = ["ExpertMixture", "Study", "features"]
_HOMES = {"ExpertMixture": "model", "Study": "study.notebook", "features": "runs.guest"}

# Idle threads spin for milliseconds by default, and starve a second run. This must precede torch; the user's own wins.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # Linux
    os.environ.setdefault("KMP_BLOCKTIME", "0")  # macOS and Windows

# torch and oneDNN each keep a kernel for the last 1,024 shapes. Batches of ever new sizes make that most of a gigabyte.
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


def __getattr__(name: str) -> Any:
    """Import torch only when the model is asked for, so that the command line starts at once."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"moecl_nb.{_HOMES[name]}"), name)
