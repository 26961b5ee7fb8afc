#!/usr/bin/env python3
"""Runs the device tests, and the GPU benchmark beside PyTorch, and writes a report. It is the bundle's entry point.

It exits with 1 if a test fails or is not reached, a benchmark fails, or our losses are not PyTorch's.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpu_cases import CASES, Case
from gpu_jobs import HERE, Finished, Runner, our_environment
from gpu_report import Report

CALLS = 8
BENCHMARK_SECONDS = {"ours": 60, "eager": 60, "compiled": 120}
# The tests that every benchmark depends on, and the only ones that the sanitizer is quick enough for.
OF_OPS = "ops::"


@dataclass(frozen=True)
class Bundle:
    options: argparse.Namespace
    runner: Runner
    report: Report
    # For the weights and the batch that PyTorch starts from.
    scratch: Path

    def write_report(self) -> None:
        partial = self.options.report.with_name(self.options.report.name + ".partial")
        partial.write_text(self.report.text())
        partial.replace(self.options.report)

    def list_tests(self) -> None:
        listed = self.runner.run([str(HERE / "device-tests"), "--list"], 30, our_environment())
        names = [line.removesuffix(": test") for line in listed.stdout.splitlines() if line.endswith(": test")]
        self.report.tests = dict.fromkeys(names, Finished("not run")) or {
            "--list": Finished("failed", "", listed.stderr)
        }

    def run_test(self, name: str) -> Finished:
        command = [str(HERE / "device-tests"), "--exact", name, "--nocapture"]
        if self.options.sanitize and name.startswith(OF_OPS):
            command = ["compute-sanitizer", "--error-exitcode=1", *command]
        return self.runner.run(command, self.options.test_seconds, our_environment())

    def run_tests(self, of_ops: bool) -> None:
        waiting = [name for name, finished in self.report.tests.items() if finished.status == "not run"]
        names = [name for name in waiting if name.startswith(OF_OPS) == of_ops]
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            for name, finished in zip(names, pool.map(self.run_test, names), strict=True):
                self.report.tests[name] = finished
                self.write_report()

    def run_benchmarks(self, cases: list[Case], contenders: list[str]) -> None:
        for case, contender in ((case, contender) for case in cases for contender in contenders):
            arguments = (case.tiny() if self.options.trial else case).arguments(1 if self.options.trial else CALLS)
            start = self.scratch / f"{case.name}.safetensors"
            if contender == "ours":
                command = [str(HERE / "gpu"), *arguments, f"--start={start}", "--time-kernels"]
            else:
                flags = {
                    f"--start={start}": start.exists(),
                    "--compile": contender == "compiled",
                    "--cpu": self.options.trial,
                }
                command = [sys.executable, str(HERE / "gpu_peer.py"), *arguments, *filter(flags.get, flags)]
            environment = our_environment() if contender == "ours" else None
            finished = self.runner.run(command, BENCHMARK_SECONDS[contender], environment)
            self.report.benchmarks[case.name, contender] = finished
            self.write_report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["tests", "benchmarks", *(case.name for case in CASES)])
    parser.add_argument("--report", type=Path, default=Path("report.md"))
    parser.add_argument("--minutes", type=float, default=9, help="after which it gives up on what is left")
    parser.add_argument("--test-seconds", type=float, default=90, help="the most that one test may take")
    parser.add_argument("--sanitize", action="store_true", help="runs the tests of ops under compute-sanitizer")
    parser.add_argument("--trial", action="store_true", help="tiny models with PyTorch on the CPU, to try this script")
    options = parser.parse_args()
    parts = options.only or ["tests", "benchmarks"]
    cases = [case for case in CASES if "benchmarks" in parts or case.name in parts]

    runner = Runner(time.monotonic() + 60 * options.minutes)
    gpu = runner.run(["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"], 20)
    report = Report(gpu.stdout if gpu.status == "passed" else "There is no nvidia-smi, so no figure here is a GPU's.")
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Bundle(options, runner, report, Path(scratch))
        if "tests" in parts:
            bundle.list_tests()
        bundle.write_report()
        # The most valuable first, since time may run out.
        bundle.run_tests(of_ops=True)
        bundle.run_benchmarks(cases[:3], ["ours", "eager"])
        bundle.run_tests(of_ops=False)
        bundle.run_benchmarks(cases[3:], ["ours", "eager"])
        bundle.run_benchmarks([case for case in cases if case.is_against_compiled], ["compiled"])
    print(report.errors() + report.summary())
    sys.exit(0 if report.is_success() else 1)


if __name__ == "__main__":
    main()
