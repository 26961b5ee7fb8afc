"""The workloads of the GPU benchmark, with their sizes and their targets."""

import json
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Case:
    name: str
    batch_size: int
    is_bf16: bool
    # The updates between two waits for the device.
    device_iterations: int
    # Our rate over that of PyTorch, which is compiled if `is_against_compiled`.
    target: float
    is_against_compiled: bool = False
    sizes: dict[str, int] = field(default_factory=dict)

    def resized(self, **sizes: int) -> "Case":
        """With those of the `sizes` that it has."""
        return replace(self, sizes={key: sizes.get(key, own) for key, own in self.sizes.items()})

    def tiny(self) -> "Case":
        """Small enough for the stand-in to compute."""
        case = self.resized(side=32, vocabulary=61, context=16, width=16, inner=24, layers=1, heads=2, kv_heads=1)
        return replace(case, batch_size=4, device_iterations=1)

    def arguments(self, calls: int) -> list[str]:
        """For gpu.rs and for gpu_peer.py."""
        counts = [
            f"--batch-size={self.batch_size}",
            f"--device-iterations={self.device_iterations}",
            f"--calls={calls}",
        ]
        return [self.name, *counts, f"--sizes={json.dumps(self.sizes)}", *(["--bf16"] if self.is_bf16 else [])]


GPT2 = {"vocabulary": 50_257, "context": 1024, "width": 768, "layers": 12, "heads": 12}
LLAMA_1B = {
    "vocabulary": 128_256,
    "context": 1024,
    "width": 2048,
    "inner": 8192,
    "layers": 16,
    "heads": 32,
    "kv_heads": 8,
}

# The most valuable first.
CASES = [
    Case("gpt2", batch_size=8, is_bf16=True, device_iterations=4, target=1, is_against_compiled=True, sizes=GPT2),
    Case("lora", batch_size=8, is_bf16=True, device_iterations=2, target=1, is_against_compiled=True, sizes=LLAMA_1B),
    Case("resnet18", batch_size=128, is_bf16=True, device_iterations=8, target=1, sizes={"side": 224, "width": 64}),
    Case("vit", batch_size=256, is_bf16=True, device_iterations=30, target=1),
    Case("cnn", batch_size=256, is_bf16=False, device_iterations=100, target=3),
    Case("mlp", batch_size=512, is_bf16=False, device_iterations=200, target=3),
]
