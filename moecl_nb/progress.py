"""Progress bars, on stderr, with the time left."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, label: str, unit: str, **options: Any) -> tqdm:
    """Work that ends within two seconds shows no bar."""
    return tqdm(items, label, unit=unit, delay=2, mininterval=1, leave=False, **options)
