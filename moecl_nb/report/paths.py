"""A report is made to be shared, so it names a file or folder without saying where on the machine that lies."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moecl_nb.files import cache_folder
from moecl_nb.study.text import listed


def without_paths(content: Any, parameters: Mapping[str, Any]) -> Any:
    """A copy of nested JSON data, in which the parameters' paths and the program's own keep only their last parts."""
    own = [Path(__file__).parents[1], cache_folder("runs").parent, Path(sys.prefix), Path.home() / "any"]
    places = {*own, *_paths(parameters), Path(tempfile.gettempdir(), "any")}
    parents = {f"{place.parent}{os.sep}" for place in places if place.parent.name}
    parents |= {parent.replace("\\", "\\\\") for parent in parents}  # as Windows' are written in code
    pattern = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, sorted(parents, key=len, reverse=True)))})")

    def cleaned(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {
                cleaned(key): part if key in ("image/png", "buffers") else cleaned(part) for key, part in value.items()
            }
        if isinstance(value, list):
            return list(map(cleaned, value))
        return pattern.sub("", value) if isinstance(value, str) else value

    return cleaned(content)


def _paths(parameters: Mapping[str, Any]) -> Iterator[Path]:
    for value in parameters.values():
        if isinstance(value, Mapping):
            yield from _paths(value)
        else:
            yield from (path for part in [str(value), *listed(value)] if (path := Path(part)).is_absolute())
