"""Checks that no kernel spills registers, and that in the GPU benchmark none leaves most of an H100 idle, and every
product in 16 bits is aligned.

Usage: check_kernels.py PTXAS PTX_FOLDER BENCHMARK, on the stand-in driver.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples" / "benchmarks"))

from gpu_cases import CASES, Case  # noqa: E402
from gpu_traffic import traced_update  # noqa: E402

MULTIPROCESSORS = 132
# A kernel that uses no more of any buffer takes about as long as its launch, however it is spread.
SMALL_BYTES = 1 << 20


def spills(ptxas: str, ptx: Path) -> list[str]:
    command = [ptxas, "--verbose", "--gpu-name=sm_90", "--output-file", os.devnull, str(ptx)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    kernels = re.findall(r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    if not kernels:
        return [f"ptxas reports no kernel in {ptx.name}"]
    return [f"{name} in {ptx.name} spills" for name, stack, spilled in kernels if int(stack) or int(spilled)]


def problems_of(benchmark: str, case: Case) -> list[str]:
    # Further layers would launch the same.
    update = traced_update(benchmark, case.resized(layers=1))
    products = re.findall(r"a product (.*) bits=16 aligned=(\w+)", update)
    if case.is_bf16 and not products:
        return [f"{case.name} has no product in 16 bits"]
    unaligned = {f"{sizes} in {case.name} is not aligned" for sizes, is_aligned in products if is_aligned != "true"}
    return sorted(unaligned) + idle_launches(update, case)


def idle_launches(last_update: str, case: Case) -> list[str]:
    launches = re.findall(r"(\w+) blocks=(\d+) threads=\d+ largest_buffer=(\d+) bytes=(\d+)", last_update)
    if not launches:
        return [f"{case.name} launches nothing"]
    return sorted(
        {
            f"{name} in {case.name} has {blocks} blocks for {int(size):,} bytes"
            for name, blocks, size, moved in launches
            if 2 * int(blocks) < MULTIPROCESSORS and min(int(size), int(moved)) > SMALL_BYTES
        }
    )


def main() -> None:
    ptxas, ptx_folder, benchmark = sys.argv[1:]
    modules = sorted(Path(ptx_folder).glob("*.ptx"))
    with ThreadPoolExecutor(2) as pool:
        found = [*pool.map(lambda ptx: spills(ptxas, ptx), modules)]
        found += pool.map(lambda case: problems_of(benchmark, case), CASES)
    problems = [problem for problems in found for problem in problems]
    if problems or not modules:
        sys.exit("\n".join(problems) or f"{ptx_folder} has no PTX")
    print(f"No spills in {len(modules)} modules, and no idle launch or unaligned product in {len(CASES)} workloads.")


if __name__ == "__main__":
    main()
