"""Times convolutions and pooling with settings for each axis, and the norms of instances and weights, beside eager
PyTorch, forward and backward.

An argument names a build of `spatial.rs` to time in place of a new one.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from single_ops import compare, least_seconds

# The batch, the channels and a volume's side, as in spatial.rs.
SIZES = [(2, 4, 6), (4, 32, 24)]


def times(batch: int, c: int, side: int) -> dict[str, float]:
    features = 32 * c
    shapes = [(batch, c, side, side, side), (batch, 1, side, side, side), (batch, c, 3 * side, 3 * side)]
    volume, grey, image, rows = (torch.randn(shape, requires_grad=True) for shape in [*shapes, (8 * batch, features)])
    cases: dict[str, tuple[nn.Module, Tensor]] = {
        "conv2d, 1 × 7": (nn.Conv2d(c, c, (1, 7), padding=(0, 3)), image),
        "conv2d, uneven": (nn.Conv2d(c, c, 3, stride=(2, 1), padding=(1, 2), dilation=(1, 2)), image),
        "conv_transpose2d": (nn.ConvTranspose2d(c, c, (4, 3), stride=(2, 1), padding=1), image),
        "conv3d": (nn.Conv3d(c, c, 3, padding=1), volume),
        "conv3d, one channel": (nn.Conv3d(1, c, 3, padding=1), grey),
        "conv3d, stride 2": (nn.Conv3d(c, 2 * c, 3, stride=2, padding=1), volume),
        "conv3d, depthwise": (nn.Conv3d(c, c, 3, padding=1, groups=c), volume),
        "conv_transpose3d": (nn.ConvTranspose3d(c, c // 2, 2, stride=2), volume),
        "max_pool2d, dilated": (nn.MaxPool2d(3, stride=(2, 1), dilation=2), image),
        "max_pool3d": (nn.MaxPool3d(2), volume),
        "max_pool3d, overlapping": (nn.MaxPool3d(3, stride=2, padding=1), volume),
        "avg_pool3d": (nn.AvgPool3d(2), volume),
        "adaptive_max_pool3d": (nn.AdaptiveMaxPool3d(3), volume),
        "adaptive_avg_pool3d": (nn.AdaptiveAvgPool3d(3), volume),
        "adaptive_avg_pool3d, global": (nn.AdaptiveAvgPool3d(1), volume),
        "instance_norm2d": (nn.InstanceNorm2d(c), image),
        "instance_norm3d, affine": (nn.InstanceNorm3d(c, affine=True), volume),
        "instance_norm3d, tracking": (nn.InstanceNorm3d(c, affine=True, track_running_stats=True), volume),
        "weight_norm, linear": (weight_norm(nn.Linear(features, features)), rows),
        "weight_norm, conv2d": (weight_norm(nn.Conv2d(c, c, 3)), image),
        "spectral_norm, linear": (spectral_norm(nn.Linear(features, features)), rows),
        "spectral_norm, conv2d": (spectral_norm(nn.Conv2d(c, c, 3)), image),
    }
    return {name: least_seconds(partial(layer, x), [x, *layer.parameters()]) for name, (layer, x) in cases.items()}


if __name__ == "__main__":
    compare("spatial", times, SIZES)
