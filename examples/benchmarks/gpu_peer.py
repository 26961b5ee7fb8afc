"""The twin of gpu.rs in PyTorch, with fused AdamW, SDPA, cuDNN's fastest algorithms and pinned batches.

It needs only torch. The models have the names of our weights, so that they can start from those.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workloads import Block, Cnn, Mlp, Vit

WARM_UP_CALLS = 2
COMPARED_UPDATES = 3
LORA_RANK = 8
SAMPLES_IN_ROW = 4


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        stages = [(width, width), (width, 2 * width), (2 * width, 4 * width), (4 * width, 8 * width)]
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(inputs, outputs), BasicBlock(outputs, outputs)) for inputs, outputs in stages
        )
        self.fc = nn.Linear(8 * width, 1000)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class Gpt2(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.h = nn.Sequential(*(Block(width, heads, is_causal=True, gelu="tanh") for _ in range(layers)))
        self.ln_f = nn.LayerNorm(width)

    def forward(self, ids: Tensor) -> Tensor:
        return F.linear(self.ln_f(self.h(self.wte(ids) + self.wpe.weight)).flatten(0, 1), self.wte.weight)


def as_in_gpt2(name: str, weight: Tensor) -> tuple[str, Tensor]:
    """From the names and the layout of transformers."""
    is_transposed = ".c_" in name and weight.ndim == 2
    renamed = {"attn.c_attn": "qkv", "attn.c_proj": "proj", "mlp.c_fc": "fc1", "mlp.c_proj": "fc2"}
    for old, new in (renamed | {"ln_1": "ln1", "ln_2": "ln2", "transformer.": ""}).items():
        name = name.replace(old, new)
    return name, weight.T if is_transposed else weight


class Adapted(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False, dtype=torch.bfloat16)
        self.lora_A = nn.Parameter(torch.randn(LORA_RANK, inputs) / inputs**0.5)
        self.lora_B = nn.Parameter(torch.zeros(outputs, LORA_RANK))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(F.linear(x, self.lora_A), self.lora_B)


class LlamaLayer(nn.Module):
    def __init__(self, width: int, inner: int, depth: int, kv_heads: int) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q_proj, self.o_proj = Adapted(width, width), Adapted(width, width)
        self.k_proj, self.v_proj = Adapted(width, kv_heads * depth), Adapted(width, kv_heads * depth)
        self.gate_proj, self.up_proj, self.down_proj = (
            Adapted(width, inner),
            Adapted(width, inner),
            Adapted(inner, width),
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)

        normed = normalised(x, self.input_layernorm)
        layers = [self.q_proj, self.k_proj, self.v_proj]
        q, k, v = (layer(normed).unflatten(2, (-1, 2 * cos.shape[1])).transpose(1, 2) for layer in layers)
        attended = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.o_proj(attended.transpose(1, 2).flatten(2))
        normed = normalised(x, self.post_attention_layernorm)
        return x + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))


def normalised(x: Tensor, norm: nn.RMSNorm) -> Tensor:
    return F.rms_norm(x, norm.normalized_shape, norm.weight.to(x.dtype), norm.eps)


class Llama(nn.Module):
    """The samples of a packed row are equally long, so each is a row here, which suits PyTorch best."""

    def __init__(
        self, vocabulary: int, context: int, width: int, inner: int, layers: int, heads: int, kv_heads: int
    ) -> None:
        super().__init__()
        depth = width // heads
        self.embed_tokens = nn.Embedding(vocabulary, width, dtype=torch.bfloat16)
        self.layers = nn.ModuleList(LlamaLayer(width, inner, depth, kv_heads) for _ in range(layers))
        self.norm = nn.RMSNorm(width, 1e-5)
        angles = torch.outer(torch.arange(context // SAMPLES_IN_ROW), 10_000 ** (-torch.arange(0, depth, 2) / depth))
        self.cos, self.sin = (nn.Buffer(table, persistent=False) for table in (angles.cos(), angles.sin()))
        for name, parameter in self.named_parameters():
            parameter.requires_grad_("lora" in name)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed_tokens(ids.reshape(-1, len(self.cos)))
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return F.linear(normalised(x, self.norm).flatten(0, 1), self.embed_tokens.weight)


def as_in_llama(name: str, weight: Tensor) -> tuple[str, Tensor]:
    return name.removeprefix("model.").replace("self_attn.", "").replace("mlp.", ""), weight


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Those of a safetensors file."""
    types = {"F32": torch.float32, "BF16": torch.bfloat16, "U8": torch.uint8, "I64": torch.int64}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = bytearray(file.read())
    header.pop("__metadata__", None)
    return {
        name: torch.frombuffer(
            data, dtype=types[entry["dtype"]], count=math.prod(entry["shape"]), offset=entry["data_offsets"][0]
        ).view(entry["shape"])
        for name, entry in header.items()
    }


def start_from(path: Path, model: nn.Module) -> list[Tensor]:
    """Gives `model` our first weights, and returns our batch. Any further rows of its vocabulary are zeros."""
    tensors = read_tensors(path)
    rename = {Gpt2: as_in_gpt2, Llama: as_in_llama}.get(type(model), lambda name, weight: (name, weight))
    weights = dict(rename(name, weight) for name, weight in tensors.items())
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.zero_()[: len(weights[name])] = weights[name]
    return [tensors["inputs"], tensors["labels"].flatten()]


def random_batch(size: int, sizes: dict[str, int]) -> list[Tensor]:
    if "vocabulary" in sizes:
        inputs, labels = torch.randint(sizes["vocabulary"], (2, size, sizes["context"]))
        return [inputs, labels.flatten()]
    picture = (3, sizes["side"], sizes["side"]) if "side" in sizes else (1, 28, 28)
    return [torch.randint(256, (size, *picture), dtype=torch.uint8), torch.randint(10, (size,))]


def main() -> None:
    models = {"mlp": Mlp, "cnn": Cnn, "vit": Vit, "resnet18": ResNet18, "gpt2": Gpt2, "lora": Llama}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=models)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--device-iterations", type=int, required=True)
    parser.add_argument("--calls", type=int, required=True)
    parser.add_argument("--sizes", type=json.loads, required=True)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--start", type=Path, help="what gpu.rs has written; without it, no losses are given")
    parser.add_argument("--compile", action="store_true", help="with a vocabulary that is padded to a multiple of 64")
    parser.add_argument("--cpu", action="store_true", help="tries the script without a GPU")
    arguments = parser.parse_args()
    is_cuda = not arguments.cpu
    device = "cuda" if is_cuda else "cpu"

    torch.backends.cudnn.benchmark = True
    sizes = arguments.sizes
    if arguments.compile and "vocabulary" in sizes:
        sizes = sizes | {"vocabulary": math.ceil(sizes["vocabulary"] / 64) * 64}
    with torch.device(device):
        model = models[arguments.workload](**sizes)
    batch = start_from(arguments.start, model) if arguments.start else random_batch(arguments.batch_size, sizes)
    if batch[0].ndim == 4:
        batch[0] = batch[0].contiguous(memory_format=torch.channels_last)
    batch = [tensor.pin_memory() if is_cuda else tensor for tensor in batch]
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=1e-4, fused=True)

    def eager_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=arguments.bf16):
            return F.cross_entropy(model(inputs / 255 if inputs.dtype == torch.uint8 else inputs), labels)

    loss_of = torch.compile(eager_loss) if arguments.compile else eager_loss
    ends, losses = [], []
    for _ in range(WARM_UP_CALLS + arguments.calls):
        for _ in range(arguments.device_iterations):
            loss = loss_of(*(tensor.to(device, non_blocking=True) for tensor in batch))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        loss.item()
        ends.append(time.perf_counter())
        if is_cuda and len(ends) == 1:
            # cuDNN's search for algorithms takes memory that training does not.
            torch.cuda.reset_peak_memory_stats()
    samples = arguments.calls * arguments.device_iterations * arguments.batch_size
    figures = {
        "samples_per_s": samples / (ends[-1] - ends[WARM_UP_CALLS - 1]),
        "peak_bytes": torch.cuda.max_memory_allocated() if is_cuda else 0,
        "losses": [loss.item() for loss in losses[:COMPARED_UPDATES] if arguments.start],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
