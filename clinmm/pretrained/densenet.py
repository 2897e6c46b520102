"""DenseNet-121 (Huang et al., 2017) without its classifier, from weights named as timm names them."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

WIDTH = 1024
_LAYERS_IN_BLOCKS = (6, 12, 24, 16)
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def densenet121(weights: Mapping[str, Tensor], images: Tensor) -> Tensor:
    """The last feature map [B, 1024, height / 32, width / 32] of images [B, 3, height, width], from 0 to 1."""

    def activate(x: Tensor, name: str) -> Tensor:
        statistics = (weights[f"features.{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(x, next(statistics), next(statistics), next(statistics), next(statistics)).relu_()

    def convolve(x: Tensor, name: str, stride: int = 1) -> Tensor:
        kernel = weights[f"features.{name}.weight"]
        return F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)

    mean, deviation = (images.new_tensor(each).view(3, 1, 1) for each in (_IMAGENET_MEAN, _IMAGENET_DEVIATION))
    x = ((images - mean) / deviation).contiguous(memory_format=torch.channels_last)
    x = F.max_pool2d(activate(convolve(x, "conv0", stride=2), "norm0"), 3, stride=2, padding=1)
    for block, layers in enumerate(_LAYERS_IN_BLOCKS, 1):
        for layer in range(1, layers + 1):
            name = f"denseblock{block}.denselayer{layer}"
            narrowed = convolve(activate(x, f"{name}.norm1"), f"{name}.conv1")
            x = torch.cat([x, convolve(activate(narrowed, f"{name}.norm2"), f"{name}.conv2")], 1)
        if block < len(_LAYERS_IN_BLOCKS):
            x = F.avg_pool2d(convolve(activate(x, f"transition{block}.norm"), f"transition{block}.conv"), 2)
    return activate(x, "norm5")
