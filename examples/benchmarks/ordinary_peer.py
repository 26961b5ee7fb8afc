"""The PyTorch twins of the models in ordinary/. Prints one JSON line."""

import argparse
import json
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import wider_peer
from measure import VARIANTS
from variants import Variant, steps_per_second

WARMUP_STEPS = 3


class DoubleConv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.c1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.b1 = nn.BatchNorm2d(outputs)
        self.c2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.b2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.b2(self.c2(self.b1(self.c1(x)).relu())).relu()


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.d1 = DoubleConv(1, 16)
        self.d2 = DoubleConv(16, 32)
        self.d3 = DoubleConv(32, 64)
        self.t2 = nn.ConvTranspose2d(64, 32, 2, 2)
        self.u2 = DoubleConv(64, 32)
        self.t1 = nn.ConvTranspose2d(32, 16, 2, 2)
        self.u1 = DoubleConv(32, 16)
        self.head = nn.Conv2d(16, 3, 1)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        s1 = self.d1(x)
        s2 = self.d2(F.max_pool2d(s1, 2))
        h = self.d3(F.max_pool2d(s2, 2))
        h = self.u2(torch.cat([self.t2(h), s2], 1))
        logits = self.head(self.u1(torch.cat([self.t1(h), s1], 1)))
        p = logits.softmax(1)
        hot = (y[:, None] == torch.arange(3).view(1, 3, 1, 1)).to(x.dtype)
        dice = (2 * (p * hot).sum((0, 2, 3)) + 1) / ((p + hot).sum((0, 2, 3)) + 1)
        return F.cross_entropy(logits, y) + 1 - dice.mean()


class CharRnn(nn.Module):
    def __init__(self, cell: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.emb = nn.Embedding(64, 64)
        self.rnn = cell(64, 256, batch_first=True)
        self.head = nn.Linear(256, 64)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.rnn(self.emb(x))[0]).flatten(0, 1), y.flatten())


class Layer(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.n1 = nn.LayerNorm(128)
        self.n2 = nn.LayerNorm(128)
        self.qkv = nn.Linear(128, 384)
        self.proj = nn.Linear(128, 128)
        self.fc1 = nn.Linear(128, 512)
        self.fc2 = nn.Linear(512, 128)

    def forward(self, x: Tensor, future: Tensor) -> Tensor:
        b, t, c = x.shape
        q, k, v = (z.reshape(b, t, 4, c // 4).transpose(1, 2) for z in self.qkv(self.n1(x)).split(c, 2))
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            y = (q @ k.mT / math.sqrt(c // 4)).masked_fill(future, -math.inf).softmax(-1) @ v
        x = x + self.proj(y.transpose(1, 2).reshape(b, t, c))
        return x + self.fc2(F.gelu(self.fc1(self.n2(x))))


class Gpt(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.emb = nn.Embedding(64, 128)
        self.pos = nn.Parameter(torch.randn(64, 128) * 0.02)
        self.layers = nn.ModuleList(Layer(fused) for _ in range(2))
        self.head = nn.Linear(128, 64)
        self.future = torch.ones(64, 64).tril() == 0

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h = self.emb(x) + self.pos
        for layer in self.layers:
            h = layer(h, self.future)
        return F.cross_entropy(self.head(h).flatten(0, 1), y.flatten())


class Vae(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.e1 = nn.Linear(784, 400)
        self.e2 = nn.Linear(400, 40)
        self.d1 = nn.Linear(20, 400)
        self.d2 = nn.Linear(400, 784)

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        mu, log_var = self.e2(self.e1(x).relu()).split(20, 1)
        logits = self.d2(self.d1(mu + (log_var * 0.5).exp() * noise).relu())
        kl = (mu**2 + log_var.exp() - log_var - 1).sum(1).mean()
        return F.binary_cross_entropy_with_logits(logits, x) * 784 + kl * 0.5


def make(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    """A model, and the inputs and targets of its one batch."""
    match name.removesuffix("-ops"):
        case "unet":
            return UNet(), torch.randn(8, 1, 64, 64), torch.randint(3, (8, 64, 64))
        case "lstm" | "gru":
            cell = nn.LSTM if name == "lstm" else nn.GRU
            return CharRnn(cell), torch.randint(64, (32, 64)), torch.randint(64, (32, 64))
        case "gpt":
            return Gpt(name.endswith("-ops")), torch.randint(64, (16, 64)), torch.randint(64, (16, 64))
        case "vae":
            return Vae(), torch.rand(128, 784), torch.randn(128, 20)
    return wider_peer.make(name.removesuffix("-ops"))


def adams(model: nn.Module) -> list[torch.optim.Optimizer]:
    sparse = [layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding) and layer.sparse]
    dense = [each for each in model.parameters() if not any(each is weight for weight in sparse)]
    return [torch.optim.Adam(dense, 1e-3, fused=True), *([torch.optim.SparseAdam(sparse, 1e-3)] if sparse else [])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("seconds", type=float)
    parser.add_argument("--variant", choices=VARIANTS, default=VARIANTS[0])
    args = parser.parse_args()
    model, x, y = make(args.model)
    if x.dim() == 4:
        model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    forward, optimizers = Variant(args.variant).forward(model), adams(model)

    def step() -> None:
        model.zero_grad()
        forward(x, y).backward()
        for optimizer in optimizers:
            optimizer.step()

    print("\n" + json.dumps({"samples_per_s": len(x) * steps_per_second(step, args.seconds, WARMUP_STEPS)}))


if __name__ == "__main__":
    main()
