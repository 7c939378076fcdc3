"""Datasets on the Hugging Face hub. Its client retries, resumes, and keeps only whole files."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from moecl_nb.data import parquet
from moecl_nb.data.names import Classes
from moecl_nb.data.sources import Found, announce
from moecl_nb.files import cache_folder, write_whole


@dataclass(frozen=True)
class Repository:
    name: str
    splits: tuple[str, ...]
    enough: tuple[int | None, ...]  # images of each class, for each split; None is all
    class_count: int
    gigabytes: float

    def __str__(self) -> str:
        return self.name

    def gigabytes_left(self) -> float:
        """At most this much is still to be downloaded. The hub is not asked."""
        from huggingface_hub import try_to_load_from_cache

        if not self._listing_file.exists():
            return self.gigabytes
        revision, sizes = self._listing()
        needed = [name for split in self.splits for name in _shard_names(sizes, split)]
        if self._receipt.exists():
            needed = json.loads(self._receipt.read_bytes())
        cached = (try_to_load_from_cache(self.name, name, revision=revision, repo_type="dataset") for name in needed)
        return sum(sizes[name] for name, file in zip(needed, cached, strict=True) if not file) / 1e9

    def read(self, classes: Classes) -> Found:
        """Download shard by shard, and stop once every class has enough images."""
        revision, sizes = self._listing()
        if gigabytes := self.gigabytes_left():
            announce(self.name, gigabytes)
        if parquet.DESCRIPTION in sizes:
            self._download(parquet.DESCRIPTION, revision)
        splits, used, whole = [], [], True
        for split, enough in zip(self.splits, self.enough, strict=True):
            shards, counts = [], Counter[int]()
            for name in _shard_names(sizes, split):
                if enough and len(counts) == self.class_count and min(counts.values()) >= enough:
                    whole = False
                    break
                shards.append(parquet.read_shard(self._download(name, revision)))
                counts.update(shards[-1].labels)
                used.append(name)
            snapshot = shards[0].file.parents[used[-1].count("/")]
            splits.append(parquet.named_rows(shards, snapshot, classes))
        with suppress(OSError):  # it only sharpens `gigabytes_left`, and the cache may be read-only
            write_whole(self._receipt, json.dumps(used).encode())
        return Found(splits, f"{self.name} at revision {revision[:10]}", whole)

    def _download(self, name: str, revision: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.name, name, repo_type="dataset", revision=revision))

    @property
    def _listing_file(self) -> Path:
        return cache_folder("downloads") / f"{self.name.replace('/', '--')}.json"

    @property
    def _receipt(self) -> Path:
        """The shards that proved to be enough."""
        return self._listing_file.with_suffix(f".{'-'.join(map(str, self.splits + self.enough))}.json")

    def _listing(self) -> tuple[str, dict[str, int]]:
        """The revision and its files' sizes. Asked once, so later runs are offline and see the same data."""
        from huggingface_hub import HfApi

        if not self._listing_file.exists():
            info = HfApi().dataset_info(self.name, files_metadata=True, timeout=(3, 10))  # type: ignore[arg-type]
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
            if absent := [split for split in self.splits if not _shard_names(sizes, split)]:
                raise FileNotFoundError(f"it has no Parquet files for its {absent[0]} split")
            write_whole(self._listing_file, json.dumps([info.sha, sizes]).encode())
        revision, sizes = json.loads(self._listing_file.read_bytes())
        return revision, sizes


def _shard_names(files: dict[str, int], split: str) -> list[str]:
    return sorted(name for name in files if re.search(rf"(^|/){split}[-/.].*parquet$", name))
