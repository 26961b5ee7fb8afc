"""Checks that no kernel spills registers, and that none leaves most of an H100 idle in the GPU benchmark.

Usage: check_kernels.py PTXAS PTX_FOLDER BENCHMARK, on the stand-in driver.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples" / "benchmarks"))

from gpu_cases import CASES, Case  # noqa: E402

MULTIPROCESSORS = 132
# A kernel with no larger buffer takes about as long as its launch, however it is spread.
SMALL_BYTES = 1 << 20


def spills(ptxas: str, ptx: Path) -> list[str]:
    command = [ptxas, "--verbose", "--gpu-name=sm_90", "--output-file", os.devnull, str(ptx)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    kernels = re.findall(r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    if not kernels:
        return [f"ptxas reports no kernel in {ptx.name}"]
    return [f"{name} in {ptx.name} spills" for name, stack, spilled in kernels if int(stack) or int(spilled)]


def idle_launches(benchmark: str, case: Case) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace"
        variables = {**os.environ, "STAND_IN_DRY_RUN": "1", "STAND_IN_TRACE": str(trace)}
        subprocess.run([benchmark, *case.arguments(1, 1)], env=variables, capture_output=True, check=True)
        # Each update after the first ends in the one wait of its call.
        last_update = trace.read_text().split("wait \n")[-2]
    launches = re.findall(r"(\w+) blocks=(\d+) threads=\d+ largest_buffer=(\d+)", last_update)
    if not launches:
        return [f"{case.name} launches nothing"]
    return sorted(
        {
            f"{name} in {case.name} has {blocks} blocks for {int(size):,} bytes"
            for name, blocks, size in launches
            if 2 * int(blocks) < MULTIPROCESSORS and int(size) > SMALL_BYTES
        }
    )


def main() -> None:
    ptxas, ptx_folder, benchmark = sys.argv[1:]
    modules = sorted(Path(ptx_folder).glob("*.ptx"))
    with ThreadPoolExecutor(2) as pool:
        found = [*pool.map(lambda ptx: spills(ptxas, ptx), modules)]
    found += [idle_launches(benchmark, case) for case in CASES]
    problems = [problem for problems in found for problem in problems]
    if problems or not modules:
        sys.exit("\n".join(problems) or f"{ptx_folder} has no PTX")
    print(f"No spills in {len(modules)} modules, and no idle launch in {len(CASES)} workloads.")


if __name__ == "__main__":
    main()
