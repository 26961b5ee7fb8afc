"""Times single ops beside eager PyTorch, for a script and the benchmark in Rust that has its name."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from measure import KEEP_FREED_MEMORY
from process import build_bench

# A machine's speed changes from one second to the next, so the two sides take turns.
ROUNDS = 5

Size = tuple[int, int, int]
Times = dict[str, float]


def least_seconds(call: Callable[[], Tensor], variables: Sequence[Tensor]) -> float:
    """Forward and backward."""
    started, least = time.perf_counter(), float("inf")
    while time.perf_counter() - started < 0.3:
        start = time.perf_counter()
        torch.autograd.grad(call().sum(), variables, allow_unused=True)
        least = min(least, time.perf_counter() - start)
    return least


def compare(benchmark: str, peer: Callable[[int, int, int], Times], sizes: Sequence[Size]) -> None:
    """Prints a table of each side's least times. The script's argument names a build to time in place of a new one."""
    # glibc reads them when a process starts.
    if not KEEP_FREED_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | KEEP_FREED_MEMORY)
    program = sys.argv[1] if sys.argv[1:] else build_bench(benchmark)
    ours: list[list[Times]] = []
    theirs: list[list[Times]] = []
    for _ in range(ROUNDS):
        ours.append(json.loads(subprocess.check_output([program])))
        theirs.append([peer(*size) for size in sizes])

    def cell(name: str, size: int) -> str:
        own, peers = (min(times[size][name] for times in rounds) for rounds in (ours, theirs))
        return f"{peers / own:.2f} ({own * 1e3:.3f}) |"

    print("| PyTorch's time ÷ ours (our ms) |", *(f"{size} |" for size in sizes))
    print("|---|" + "---:|" * len(sizes))
    for name in theirs[0][0]:
        print(f"| {name} |", *(cell(name, size) for size in range(len(sizes))))
