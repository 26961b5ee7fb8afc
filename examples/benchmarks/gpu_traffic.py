"""The bytes that each kernel moves in an update of the GPU benchmark, as a dry run of the stand-in counts them.

source tests/cuda/environment; build_programs cuda
on_stand_in python3 examples/benchmarks/gpu_traffic.py "$benchmark" gpt2 lora
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from gpu_cases import CASES, Case


def traced_update(benchmark: str, case: Case) -> str:
    """The stand-in's line on each launch of an update."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace"
        variables = {**os.environ, "STAND_IN_DRY_RUN": "1", "STAND_IN_TRACE": str(trace)}
        arguments = replace(case, device_iterations=1).arguments(calls=1)
        process = subprocess.run([benchmark, *arguments], env=variables, capture_output=True, text=True)
        if process.returncode != 0:
            sys.exit(f"{case.name} has failed:\n{process.stderr}")
        # Each update after the first ends in the one wait of its call.
        return trace.read_text().split("wait \n")[-2]


def bytes_by_kernel(update: str) -> Counter[str]:
    moved: Counter[str] = Counter()
    for name, size in re.findall(r"^(.*?) (?:blocks=.* )?bytes=(\d+)$", update, re.MULTILINE):
        moved[name] += int(size)
    return moved


def main() -> None:
    benchmark, *names = sys.argv[1:]
    for case in (case for case in CASES if case.name in names):
        moved = bytes_by_kernel(traced_update(benchmark, case))
        print(f"\n| {case.name} | GB |\n|---|--:|\n| all but the products | {moved.total() / 1e9:.2f} |")
        for name, size in moved.most_common(15):
            print(f"| `{name}` | {size / 1e9:.2f} |")


if __name__ == "__main__":
    main()
