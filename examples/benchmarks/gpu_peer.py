"""The twin of gpu.rs in eager PyTorch, with fused AdamW, SDPA, cuDNN's fastest algorithms and pinned batches."""

import argparse
import json
import time

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workloads import Block, Cnn, Mlp, Vit

WARM_UP_CALLS = 2
VOCABULARY = 50_257
CONTEXT = 1024


def normed_conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first = normed_conv(inputs, outputs, 3, stride)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), normed_conv(outputs, outputs, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else normed_conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [normed_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    blocks = [BasicBlock(inputs, outputs) for inputs, outputs in zip(widths, widths[1:], strict=False)]
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    return model.to(memory_format=torch.channels_last)


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 768)
        self.positions = nn.Embedding(CONTEXT, 768)
        self.blocks = nn.Sequential(*(Block(768, 12, is_causal=True, gelu="tanh") for _ in range(12)))
        self.norm = nn.LayerNorm(768)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.norm(self.blocks(self.words(ids) + self.positions.weight))
        return F.linear(x.flatten(0, 1), self.words.weight)


def host_batch(workload: str, size: int) -> list[Tensor]:
    if workload == "gpt2":
        ids = torch.randint(VOCABULARY, (size, CONTEXT + 1))
        return [ids[:, :-1].contiguous(), ids[:, 1:].flatten()]
    if workload == "resnet18":
        pixels = torch.randint(256, (size, 3, 224, 224), dtype=torch.uint8)
        return [pixels.contiguous(memory_format=torch.channels_last), torch.randint(1000, (size,))]
    return [torch.randint(256, (size, 1, 28, 28), dtype=torch.uint8), torch.randint(10, (size,))]


def main() -> None:
    models = {"mlp": Mlp, "cnn": Cnn, "vit": Vit, "resnet18": resnet18, "gpt2": Gpt2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=models)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--device-iterations", type=int, required=True)
    parser.add_argument("--calls", type=int, required=True)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--device", default="cuda", help="cpu tries the script without a GPU")
    arguments = parser.parse_args()
    device = arguments.device
    is_cuda = device == "cuda"

    torch.backends.cudnn.benchmark = True
    model = models[arguments.workload]().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    batch = [
        tensor.pin_memory() if is_cuda else tensor for tensor in host_batch(arguments.workload, arguments.batch_size)
    ]
    ends = []
    for _ in range(WARM_UP_CALLS + arguments.calls):
        for _ in range(arguments.device_iterations):
            inputs, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
            if inputs.dtype == torch.uint8:
                inputs = inputs / 255
            with torch.autocast(device, torch.bfloat16, enabled=arguments.bf16):
                loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
        if is_cuda and len(ends) == 1:
            # cuDNN's search for algorithms takes memory that training does not.
            torch.cuda.reset_peak_memory_stats()
    samples = arguments.calls * arguments.device_iterations * arguments.batch_size
    peak_bytes = torch.cuda.max_memory_allocated() if is_cuda else 0
    print(json.dumps({"samples_per_s": samples / (ends[-1] - ends[WARM_UP_CALLS - 1]), "peak_bytes": peak_bytes}))


if __name__ == "__main__":
    main()
