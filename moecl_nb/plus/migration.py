"""From model format 1 to 2. Only moe-plus's statistics differ."""

from typing import Any

import torch
from safetensors.torch import load

from moecl_nb.learning import store
from moecl_nb.plus import files
from moecl_nb.plus.statistics import Groups, Statistics, image_weights


def from_format_1(manifest: dict[str, Any], parts: store.Parts) -> tuple[dict[str, Any], store.Parts]:
    """Its frozen statistics are ours for the last block alone, with no directions. Those in experts' spaces go."""
    if manifest["format"] != 1 or not manifest["settings"]["statistics"]:
        return manifest, parts
    settings = manifest["settings"] | {"statistics": "experts"}
    if "space-0" not in parts:  # it has learned nothing
        return manifest | {"settings": settings}, parts
    old, classes = load(parts["space-0"]["statistics.safetensors"]), [task["classes"] for task in manifest["tasks"]]
    counts, means = (old[name].split(list(map(len, classes))) for name in ("counts", "means"))
    tasks = tuple(
        Groups(torch.tensor(own), n.clone(), mean[:, None].half(), torch.zeros(len(own), 0, mean.shape[1]).half())
        for own, n, mean in zip(classes, counts, means, strict=True)
    )
    freedom = (old["counts"] - 1).relu()  # its images had equal weights, so all now get the mean one
    scatter = old["scatter"] * (freedom @ image_weights(old["counts"]) / freedom.sum().clamp(min=1))
    experts = {name: own for name, own in parts.items() if not name.startswith("space")}
    return manifest | {"settings": settings | {"blocks": "last"}}, experts | files.write(Statistics(tasks, scatter))
