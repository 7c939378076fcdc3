"""Work in progress within a task, saved every few minutes so that a kill loses little.

A resumed task runs again from its start. Each long piece of work takes the next page of the journal, finds there
how far it had come, and goes on from there. Outside a run there is no journal, and pages keep nothing.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import torch

from moecl_nb.files import write_whole
from moecl_nb.ownership import clear_cached

INTERVAL = 180  # seconds between saves


@dataclass
class Journal:
    folder: Path
    unsaved: dict[Path, Any] = field(default_factory=dict)
    saved_at: float = field(default_factory=lambda: monotonic())

    @contextmanager
    def chapter(self, name: str) -> Iterator[None]:
        """Pages taken inside are numbered from 0, so the same work finds the same page again."""
        token = _pages.set(Page(self, self.folder / name / str(number)) for number in count())
        try:
            yield
        finally:
            _pages.reset(token)

    def discard(self, pattern: str) -> None:
        """Forget the chapters whose names match."""
        for file in [file for file in self.unsaved if fnmatch(str(file.relative_to(self.folder)), pattern)]:
            del self.unsaved[file]
        for chapter in self.folder.glob(pattern):
            clear_cached(chapter)

    def save_if_due(self) -> None:
        if monotonic() - self.saved_at >= INTERVAL:
            while self.unsaved:
                file, state = self.unsaved.popitem()
                torch.save(state, content := io.BytesIO())
                write_whole(file, content.getbuffer())
            self.saved_at = monotonic()


class Page(NamedTuple):
    journal: Journal | None = None
    file: Path = Path()

    def part(self, name: str) -> "Page":
        return self._replace(file=Path(f"{self.file}-{name}"))

    def read(self, device: torch.device) -> Any:
        """What was last saved here, or None. A damaged page only costs its work."""
        if self.journal:
            with suppress(Exception):
                return torch.load(self.file, device, weights_only=True)
        return None

    def note(self, state: Any) -> None:
        """Tensors and plain values. They are not copied, so note them again whenever they change."""
        if self.journal:
            self.journal.unsaved[self.file] = state
            self.journal.save_if_due()


_pages: ContextVar[Iterator[Page] | None] = ContextVar("pages", default=None)


def next_page() -> Page:
    return next(_pages.get() or iter([Page()]))
