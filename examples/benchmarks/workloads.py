"""The three benchmark workloads, in PyTorch. All train on Fashion-MNIST with cross-entropy and Adam."""

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DATA_DIR = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist")).resolve()
# The contenders run in other folders, where a relative path would lead nowhere.
os.environ["FASHION_MNIST_DIR"] = str(DATA_DIR)


def fashion_mnist(split: str = "train") -> tuple[Tensor, Tensor]:
    """Images as f32 in [0, 1], shaped N x 1 x 28 x 28, and labels. `split` is train or t10k."""

    def payload(name: str, header: int) -> Tensor:
        raw = gzip.decompress((DATA_DIR / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(raw[header:]), dtype=torch.uint8)

    return payload("images-idx3", 16).view(-1, 1, 28, 28) / 255, payload("labels-idx1", 8).long()


class Cnn(nn.Module):
    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(1, channels, 3), nn.BatchNorm2d(channels)
        self.conv2, self.bn2 = nn.Conv2d(channels, channels, 3), nn.BatchNorm2d(channels)
        self.fc1, self.fc2 = nn.Linear(4 * channels, 256), nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu(), 3)
        x = F.max_pool2d(self.bn2(self.conv2(x)).relu(), 3)
        return self.fc2(self.fc1(x.flatten(1)).relu())


class Mlp(nn.Module):
    def __init__(self, hidden: int = 512) -> None:
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(784, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())


class Block(nn.Module):
    """Pre-norm transformer block, by default with exact (erf) GELU."""

    def __init__(self, width: int, heads: int, is_causal: bool = False, gelu: str = "none") -> None:
        super().__init__()
        self.heads = heads
        self.is_causal = is_causal
        self.gelu = gelu
        self.ln1, self.qkv, self.proj = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.ln2, self.fc1, self.fc2 = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        q, k, v = self.qkv(self.ln1(x)).view(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        x = x + self.proj(attended.transpose(1, 2).reshape(batch, tokens, width))
        return x + self.fc2(F.gelu(self.fc1(self.ln2(x)), approximate=self.gelu))


class Vit(nn.Module):
    """4 x 4 patches (49 tokens), learned positions, mean pooling."""

    def __init__(self, width: int = 128, depth: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.patch = nn.Conv2d(1, width, 4, stride=4)
        self.pos = nn.Parameter(0.02 * torch.randn(49, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.ln, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.patch(x).flatten(2).transpose(1, 2) + self.pos
        return self.head(self.ln(self.blocks(x)).mean(1))


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: int
    lr: float


WORKLOADS = {"cnn": Workload(Cnn, 16, 1e-2), "mlp": Workload(Mlp, 64, 1e-3), "vit": Workload(Vit, 32, 1e-3)}
