"""A list of images, served in batches at the image tower's cut: from memory, the cache or pixels."""

import copy
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moecl_nb.backbone.clip import Backbone
from moecl_nb.backbone.devices import room_for_images
from moecl_nb.backbone.journal import next_page
from moecl_nb.backbone.pixels import to_device
from moecl_nb.backbone.tower import Cut
from moecl_nb.data.images import Source, content_digest
from moecl_nb.progress import progress

RESIDENT_TOKENS = 32_000  # cached cuts of up to this many tokens in all stay in memory
PASS_TOKENS = 1600  # that a CPU takes through a tower at once; more would fall out of its caches


class Inputs:
    """`share` does the frozen work just past the cut once for all experts.

    An `rng` turns on augmentation. A batch's crops then depend only on its first draw and on the batch's indices.
    """

    keeps_summaries = False  # whether cuts that stay in memory keep the trunk's summaries

    def __init__(
        self,
        backbone: Backbone,
        images: Sequence[Source],
        transform: str = "clip",
        rng: np.random.Generator | None = None,
        share: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.backbone, self.images, self.share = backbone, images, share
        self.transform = backbone.transform(transform, rng)
        self._crop_seed = None if rng is None else rng.integers(2**63)
        tower, on_gpu = backbone.image, backbone.device.type == "cuda"
        single_token = tower.cut_tokens == 1
        # Storing every token pays only where the trunk is slow and is at least half of the work.
        cached = rng is None and (single_token or (not on_gpu and len(tower.below) >= len(tower.blocks)))
        tokens = "tokens", np.float32 if single_token else np.float16, (tower.cut_tokens, tower.width)
        row = np.dtype([tokens, ("summaries", np.float16, (tower.cut_summaries, tower.width))])
        self.cache = backbone.cache(tower, transform, row) if cached else None
        self.pass_size = 256 if on_gpu else int(np.clip(PASS_TOKENS // tower.tokens, 1, 32))
        self._total, self._page = len(images), next_page()
        self._memo: dict[str, tuple[int, list[Tensor]]] = {}
        self._decoded: dict[int, np.ndarray] = {}
        self._room = 0 if cached else room_for_images(backbone.device)  # bytes left for decoded images

    def __len__(self) -> int:
        return len(self.images)

    def first(self, count: int) -> "Inputs":
        """The first images, sharing what is already in memory."""
        head = copy.copy(self)
        head.images, head._resident = self.images[:count], self._resident
        return head

    def batches(self, plan: Sequence[np.ndarray]) -> Iterator[Cut]:
        """The batches whose indices `plan` lists."""
        if self._resident is None:
            return map(self._with_shared, self._stream(plan))
        return (self._resident.take(to_device(index, self.backbone.device)) for index in plan)

    def indexed(self, plan: Sequence[np.ndarray]) -> Iterator[tuple[Cut, Tensor]]:
        return zip(self.batches(plan), (to_device(index, self.backbone.device) for index in plan), strict=True)

    def parts(self, index: np.ndarray) -> list[np.ndarray]:
        """`index` in pieces that the device can take at once."""
        light = self.backbone.image.cut_tokens == 1 and self._resident is not None
        return _split(index, 512 if light else self.pass_size)

    @torch.no_grad()
    def apply(self, *functions: Callable[[Cut], Tensor], index: np.ndarray | None = None) -> list[Tensor]:
        """Each function's output for every image, or for those in `index`, from one pass through the trunk."""
        if not functions:
            return []
        index, page = np.arange(len(self)) if index is None else index, next_page()
        done, outputs = page.read(self.backbone.device) or (0, list[list[Tensor]]())
        for part, cut in self._pass(index[done:]):
            outputs.append([function(cut) for function in functions])
            page.note((done := done + len(part), outputs))
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]

    @torch.no_grad()
    def embedded(self, name: str, embed: Callable[[Cut], Sequence[Tensor]]) -> list[Tensor]:
        """The outputs of a function that never changes. It sees each image once, however `first` divides them."""
        page = self._page.part(name)
        done, outputs = self._memo.get(name) or page.read(self.backbone.device) or (0, list[Tensor]())
        for part, cut in self._pass(np.arange(done, len(self))):
            fresh = embed(cut)
            outputs = outputs or [own.new_empty(self._total, *own.shape[1:]) for own in fresh]
            for output, own in zip(outputs, fresh, strict=True):
                output[done : done + len(part)] = own
            page.note((done := done + len(part), outputs))
        self._memo[name] = done, outputs
        return [output[: len(self)] for output in outputs]

    @property
    def frozen(self) -> Tensor:
        """Frozen CLIP's embeddings, not normalised."""
        return self.embedded("frozen", lambda cut: [self.backbone.image.top(cut)])[0]

    def _pass(self, index: np.ndarray) -> Iterator[tuple[np.ndarray, Cut]]:
        plan = self.parts(index)
        return zip(plan, _shown(self.batches(plan), plan), strict=True)

    @cached_property
    def _resident(self) -> Cut | None:
        """Batches are fetched in no fixed order, so that processes which fill the cache at once share the work."""
        if self.cache is None or len(self) * self.backbone.image.cut_tokens > RESIDENT_TOKENS:
            return None
        plan = _split(np.arange(len(self)), self.pass_size)
        plan = [plan[i] for i in np.random.default_rng().permutation(len(plan))]
        whole: dict[str, Tensor] = {}
        for index, cut in zip(plan, _shown(self._stream(plan), plan), strict=True):
            for name in ["tokens", "summaries"][: 1 + self.keeps_summaries]:
                part = getattr(cut, name)
                if name not in whole:
                    whole[name] = part.new_empty(len(self), *part.shape[1:])
                whole[name][index] = part
        return self._with_shared(Cut(**whole))

    @torch.no_grad()
    def _with_shared(self, cut: Cut) -> Cut:
        return cut if self.share is None else cut._replace(shared=self.share(cut.tokens))

    def _stream(self, plan: Sequence[np.ndarray]) -> Iterator[Cut]:
        return self._from_pixels(plan) if self.cache is None else map(self._from_cache, plan)

    def _from_cache(self, index: np.ndarray) -> Cut:
        cache = self.cache
        assert cache is not None

        def compute(missing: list[int]) -> Any:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                cut = self.backbone.image.trunk(self.transform(list(pool.map(self._decode, index[missing]))))
            rows = np.empty((len(missing), 1), cache.row)  # rounded here, so that cold and warm runs agree
            for name in ("tokens", "summaries"):
                rows[name][:, 0] = getattr(cut, name).cpu().numpy()
            return rows

        rows = cache.get([content_digest(self.images[i]) for i in index], compute)
        tokens, summaries = (
            to_device(np.concatenate([row[name] for row in rows]), self.backbone.device)
            for name in ("tokens", "summaries")
        )
        return Cut(tokens.float(), summaries=summaries)

    def _from_pixels(self, plan: Sequence[np.ndarray]) -> Iterator[Cut]:
        """Threads decode the next batches while the device works on this one."""
        workers = min(16, max(1, (os.cpu_count() or 1) - 1))
        with ThreadPoolExecutor(workers) as pool:
            ahead: deque[Future[list[np.ndarray]]] = deque()
            for position, own in enumerate(plan):
                for index in plan[position + len(ahead) : position + workers + 1]:
                    ahead.append(pool.submit(list, map(self._decode, index)))
                rng = None if self._crop_seed is None else np.random.default_rng([self._crop_seed, *own])
                yield self.backbone.image.trunk(replace(self.transform, rng=rng)(ahead.popleft().result()))

    def _decode(self, i: int) -> np.ndarray:
        if (image := self._decoded.get(i)) is None:
            image = self.transform.decode(self.images[i])
            if image.nbytes <= self._room:
                self._decoded[i], self._room = image, self._room - image.nbytes
        return image


def _split(index: np.ndarray, size: int) -> list[np.ndarray]:
    return [index[start : start + size] for start in range(0, len(index), size)]


def _shown(cuts: Iterator[Cut], plan: list[np.ndarray]) -> Iterator[Cut]:
    with progress(None, "Encoding", "image", total=sum(map(len, plan))) as bar:
        for cut in cuts:
            yield cut
            bar.update(len(cut.tokens))
