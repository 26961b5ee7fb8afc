"""The workloads of the GPU benchmark, with their sizes and their targets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    name: str
    batch_size: int
    is_bf16: bool
    # The updates between two waits for the device.
    device_iterations: int
    # Our rate over PyTorch's.
    target: float

    def arguments(self, device_iterations: int, calls: int) -> list[str]:
        """For gpu.rs and for gpu_peer.py."""
        sizes = [f"--batch-size={self.batch_size}", f"--device-iterations={device_iterations}", f"--calls={calls}"]
        return [self.name, *sizes, *(["--bf16"] if self.is_bf16 else [])]


CASES = [
    Case("mlp", batch_size=512, is_bf16=False, device_iterations=200, target=3),
    Case("cnn", batch_size=256, is_bf16=False, device_iterations=100, target=3),
    Case("vit", batch_size=256, is_bf16=True, device_iterations=30, target=1),
    Case("resnet18", batch_size=128, is_bf16=True, device_iterations=8, target=1),
    Case("gpt2", batch_size=8, is_bf16=True, device_iterations=4, target=1),
]
