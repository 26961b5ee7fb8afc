"""The ways to run a PyTorch peer, of which the fastest is "PyTorch at its best", and the loop that times one."""

import time
from collections.abc import Callable
from typing import Any

import torch

from measure import wait_for_turn


class Variant:
    """One of `measure.VARIANTS`."""

    def __init__(self, name: str) -> None:
        mode, precision = name.split()
        self.is_compiled, self.is_bf16 = mode == "compiled", precision == "bf16"
        torch.set_flush_denormal(True)

    def forward(self, model: Callable[..., Any]) -> Callable[..., Any]:
        prepared = torch.compile(model) if self.is_compiled else model
        return torch.autocast("cpu", torch.bfloat16)(prepared) if self.is_bf16 else prepared


def steps_per_second(step: Callable[[], object], seconds: float, warmup_steps: int) -> float:
    for _ in range(warmup_steps):
        step()
    wait_for_turn()
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        step()
        steps += 1
    return steps / (time.perf_counter() - began)
