"""DIA's answers to feature drift: its patch loss, and three ways to stand in for the old classes' features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from moecl_nb.learning import training

PROTOTYPE_SHARE = 0.7  # beta
SDC_SIGMA = 4


def patch_loss(tokens: Tensor, before: Tensor) -> Tensor:
    """PDL, from (batch, tokens, width) with the class token first. Patches unlike the class token are held."""
    tokens, before = F.normalize(tokens, dim=-1), F.normalize(before, dim=-1)
    weights = (tokens[:, 1:] * tokens[:, :1]).sum(-1).detach().clamp(-1, 1).arccos() / math.pi
    return (weights * (tokens - before)[:, 1:].norm(dim=-1)).mean()


def reconstruct(prototypes: Tensor, tokens: Tensor) -> Tensor:
    """PFR: mix each prototype with the batch's patches that are more like it than like their own class token."""
    unit = F.normalize(tokens, dim=-1)
    to_prototype = F.normalize(prototypes) @ unit[:, 1:].flatten(0, 1).T
    to_own = (unit[:, 1:] * unit[:, :1]).sum(-1).flatten()
    excess = (to_prototype - to_own) / (to_prototype + to_own).abs().clamp(min=1e-6)
    weights = excess.masked_fill(excess <= 0, -torch.inf).softmax(1)
    mixed = torch.lerp(weights @ tokens[:, 1:].flatten(0, 1), prototypes, PROTOTYPE_SHARE)
    return mixed.where((excess > 0).any(1, keepdim=True), prototypes)


def semantic_drift(prototypes: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """SDC (Yu et al., 2020): move each prototype as the new images near it moved."""
    weights = (-torch.cdist(prototypes, before).square() / (2 * SDC_SIGMA**2)).exp() + 1e-5
    return prototypes + F.normalize(weights, p=1) @ (after - before)


@torch.enable_grad()
def learned_drift(prototypes: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """LDC (Gomez-Villa et al., 2024): one linear map, fitted from the identity in 20 epochs."""
    mapping = torch.eye(before.shape[1], device=before.device, requires_grad=True)
    batches = [index for _ in range(20) for index in torch.randperm(len(before)).split(128)]
    losses = (F.mse_loss(before[index] @ mapping, after[index]) for index in batches)
    training.descend(training.adamw([mapping], 1e-3), training.cosine(len(batches), 0), losses)
    return prototypes @ mapping.detach()
