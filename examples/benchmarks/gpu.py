"""Runs the device tests, and the GPU benchmark beside PyTorch, and writes a report. It is the bundle's entry point."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from gpu_cases import CASES, Case

HERE = Path(__file__).resolve().parent
# With the report still to write, the whole run stays under eight minutes.
TEST_SECONDS = 200
ALL_SECONDS = 465
CALLS = 8


@dataclass(frozen=True)
class Finished:
    is_success: bool
    stdout: str
    stderr: str


def run(command: list[str], seconds: float) -> Finished:
    """A failure or a timeout is a result too, so that the rest is still measured."""
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=max(seconds, 0.1))
    except subprocess.TimeoutExpired as expired:
        return Finished(False, (expired.stdout or b"").decode(errors="replace"), "It ran out of time.")
    return Finished(process.returncode == 0, process.stdout, process.stderr)


def quoted(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.strip().splitlines()[-200:])


def describe_gpu() -> str:
    if shutil.which("nvidia-smi") is None:
        return "There is no nvidia-smi, so these figures may not be a GPU's."
    return run(["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"], 20).stdout


def table_row(case: Case, ours: Finished, peer: Finished) -> str:
    start = f"| {case.name} | {case.batch_size} | {'bf16' if case.is_bf16 else 'f32'} |"
    if not (ours.is_success and peer.is_success):
        return f"{start} failed | | | {case.target} | | |"
    own, other = (json.loads(finished.stdout.splitlines()[-1]) for finished in (ours, peer))
    ratio = own["samples_per_s"] / other["samples_per_s"]
    rates = f"{own['samples_per_s']:,.1f} | {other['samples_per_s']:,.1f} | {ratio:.2f} | {case.target}"
    return f"{start} {rates} | {own['peak_bytes'] >> 20:,} | {other['peak_bytes'] >> 20:,} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=HERE, help="the folder with `device-tests` and `gpu`")
    parser.add_argument("--report", type=Path, default=Path("report.md"))
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--trial", action="store_true", help="tiny runs with PyTorch on the CPU, to try this script")
    arguments = parser.parse_args()
    deadline = time.monotonic() + ALL_SECONDS

    lines = ["# candle-lightning on a GPU", "", quoted(describe_gpu()), ""]
    runs = []
    if not arguments.skip_tests:
        tests = run([str(arguments.programs / "device-tests")], TEST_SECONDS)
        runs.append(tests)
        lines += ["## Device tests", "", quoted(tests.stdout + tests.stderr), ""]
    lines += [
        "## Training, against eager PyTorch",
        "",
        "| Model | Batch | Precision | Samples/s | PyTorch | Ratio | Target | Peak MiB | PyTorch |",
        "|---|--:|---|--:|--:|--:|--:|--:|--:|",
    ]
    errors = []
    for case in CASES:
        sizes = case.arguments(case.device_iterations, CALLS)
        peer_sizes = sizes
        if arguments.trial:
            sizes = case.arguments(1, 1)
            peer_sizes = [*sizes, "--batch-size=2", "--device=cpu"]
        ours = run([str(arguments.programs / "gpu"), *sizes], deadline - time.monotonic())
        peer = run([sys.executable, str(HERE / "gpu_peer.py"), *peer_sizes], deadline - time.monotonic())
        runs += [ours, peer]
        lines.append(table_row(case, ours, peer))
        errors += [f"\n{case.name}:\n\n{quoted(one.stderr)}" for one in (ours, peer) if not one.is_success]
        arguments.report.write_text("\n".join([*lines, *errors, ""]))
    print(arguments.report.read_text())
    sys.exit(0 if all(finished.is_success for finished in runs) else 1)


if __name__ == "__main__":
    main()
