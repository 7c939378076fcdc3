"""Choosing a device that this torch can use and computes rightly on, and how much memory its inputs may take."""

import ctypes
import os
import platform
import re
import shutil
import sys
import warnings
from functools import cache

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from moecl_nb.errors import InputError, unknown

OTHER_BUILD = "Install a build of torch that suits it, from pytorch.org."


@cache
def pick_device(name: str) -> torch.device:
    """`auto` passes over a GPU that cannot be used, and says why. A device that is asked for by name is an error."""
    if name == "auto":
        gpu = next((gpu for gpu in map(torch.device, ("cuda", "mps")) if _present(gpu)), None)
        if gpu and (fault := _fault(gpu)):
            print(f"Using the CPU. {fault}", file=sys.stderr)
            gpu = None
        return gpu or torch.device("cpu")
    if not re.fullmatch(r"cpu|mps|cuda(:[1-9]?[0-9])?", name):
        raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:0", "mps"])
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if not _present(device):
        raise InputError(f"This machine has no {name} device. Use device=auto.")
    if fault := _fault(device):
        raise InputError(f"Cannot use {name}. {fault} Until then, use device=cpu.")
    return device


def room_for_images(device: torch.device) -> int:
    """Bytes of host memory that one `Inputs` may spend on decoded images. Several are alive at once."""
    wanted = 8e9 if device.type == "cuda" else 2e8  # only a fast GPU would wait for the decoder
    return int(min(wanted, psutil.virtual_memory().available / 8))


def _present(gpu: torch.device) -> bool:
    """Whether the machine has it, usable or not."""
    if gpu.type == "mps":
        return torch.backends.mps.is_built()
    if not torch.backends.cuda.is_built():
        return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and shutil.which("nvidia-smi") is not None
    return torch.cuda.device_count() > (gpu.index or 0)  # unlike is_available, it counts cards under an old driver


def _fault(gpu: torch.device) -> str | None:
    """Why it cannot be used, and the cure."""
    try:
        return _cuda_fault(gpu) if gpu.type == "cuda" else _mps_fault(gpu)
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot start the GPU: {' '.join(str(error).split()).rstrip('.')}."


def _cuda_fault(gpu: torch.device) -> str | None:
    """Nothing is computed: that would hold the card in a process that only hands out work."""
    if not torch.backends.cuda.is_built():
        return f"This machine has an NVIDIA driver, but torch {torch.__version__} has no CUDA. {OTHER_BUILD}"
    with warnings.catch_warnings(action="ignore"):  # torch warns of an unserved card at length
        card = torch.cuda.get_device_properties(gpu)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none on ROCm
    # Machine code (sm) runs on later cards of its own generation, and PTX (compute) on all later cards.
    if not built or any(
        (int(major), int(minor)) <= (card.major, card.minor) and (kind == "compute" or int(major) == card.major)
        for kind, major, minor in built
    ):
        return None
    return (
        f"The {card.name} is sm_{card.major}{card.minor}, and torch {torch.__version__} is built for "
        f"{', '.join(torch.cuda.get_arch_list())}. {OTHER_BUILD}"
    )


def _mps_fault(gpu: torch.device) -> str | None:
    if torch.allclose(_read_out_attention(gpu), _read_out_attention(torch.device("cpu")), atol=1e-2):
        return None
    return f"torch {torch.__version__} computes attention wrongly on this Mac's GPU. Install torch 2.14 or later."


def _read_out_attention(device: torch.device) -> Tensor:
    """As in a tower's last block, which MPS got wrong: one query, strided keys, and a mask shared by the heads."""
    batch, tokens, heads, size = 3, 50, 8, 64  # narrower heads take another kernel
    x = torch.randn(batch, tokens, 2 * heads * size, generator=torch.Generator().manual_seed(0)).to(device)
    mask = (torch.arange(tokens) <= torch.tensor([4, 20, 49])[:, None, None, None]).to(device)
    parts = x[:, -1:, -heads * size :].contiguous(), *x.chunk(2, -1)
    query, key, value = (part.unflatten(-1, (heads, size)).transpose(1, 2) for part in parts)
    return torch.cat([F.scaled_dot_product_attention(query, key, value, own) for own in (None, mask)]).cpu()


def release_memory() -> None:
    """glibc holds on to freed blocks that lie between live ones: nearly a gigabyte of them after 50 tasks."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
