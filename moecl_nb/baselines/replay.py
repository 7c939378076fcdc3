"""What the rivals that replay old classes share: how to pick exemplars, and how to train a head quickly."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moecl_nb.backbone.clip import Backbone


def herd(features: Tensor, count: int) -> list[int]:
    """Pick, one by one, the image that keeps the mean of the picked unit features nearest to the mean of all."""
    features, picked = F.normalize(features), list[int]()
    gap = mean = features.mean(0)
    for _ in range(min(len(features), max(1, count))):
        nearness = features @ gap
        nearness[picked] = -torch.inf
        picked.append(int(nearness.argmax()))
        gap = gap + mean - features[picked[-1]]
    return picked


def fast_products(backbone: Backbone) -> torch.autocast:
    """Within it, a head's products have the image tower's precision. Its weights stay in float32."""
    return torch.autocast(backbone.device.type, torch.bfloat16, backbone.image.arithmetic.dtype == torch.bfloat16)
