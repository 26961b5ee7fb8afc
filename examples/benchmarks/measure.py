"""What the side-by-side benchmarks share: running a program, taking turns, and printing a table."""

import json
import math
import os
import pty
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
# A child's peak memory starts at its parent's, so a small process stands between it and this one.
REPORT_PEAK = """
import os, sys
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print("", usage.ru_maxrss, end="")
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Result:
    rate: float
    peak_mib: float


def build(*flags: str) -> Path:
    """Builds the programs, and returns their folder."""
    subprocess.run(["cargo", "build", "--release", "--quiet", *flags], cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"


def build_bench(name: str) -> Path:
    """Builds one of the benchmarks that are in Rust, and returns its program."""
    command = ["cargo", "build", "--release", "--quiet", "--bench", name, "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return next(Path(each["executable"]) for each in messages if each.get("target", {}).get("name") == name)


def run(command: Sequence[object]) -> tuple[str, float]:
    """Standard output and peak memory in MiB. Standard error is a terminal, so progress bars are drawn."""
    screen, terminal = pty.openpty()
    shown = bytearray()

    def watch() -> None:
        with suppress(OSError):
            while chunk := os.read(screen, 1 << 16):
                shown.extend(chunk)

    watcher = threading.Thread(target=watch)
    watcher.start()
    with tempfile.TemporaryFile("w+") as output:
        words = [str(word) for word in command]
        process = subprocess.Popen(
            [sys.executable, "-S", "-c", REPORT_PEAK, *words],
            stdout=output,
            stderr=terminal,
            env=os.environ | {"TERM": "xterm"},
        )
        status = process.wait()
        os.close(terminal)
        watcher.join()
        os.close(screen)
        if status != 0:
            raise SystemExit(f"{words} failed:\n{shown[-2000:].decode(errors='replace')}")
        output.seek(0)
        printed, _, peak_kib = output.read().rpartition(" ")
        return printed, int(peak_kib) / 1024


def in_turns(contenders: dict[str, Callable[[], Result]], rounds: int) -> dict[str, Result]:
    """Each contender's medians. Taking turns spreads a noisy machine's moods over all of them."""
    results = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {
        name: Result(
            statistics.median(result[name].rate for result in results),
            statistics.median(result[name].peak_mib for result in results),
        )
        for name in contenders
    }


def interleaved(commands: Sequence[Sequence[object]]) -> list[str]:
    """Runs the programs in turns of 40 ms, and returns their standard outputs.

    They see the same machine even where its speed changes every second, so a few percent between them show.
    Their clocks go on while they are stopped, so only the ratios of their rates count.
    """
    processes = [
        subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        for command in commands
    ]
    while any(process.poll() is None for process in processes):
        for current in processes:
            for process in processes:
                process.send_signal(signal.SIGCONT if process is current else signal.SIGSTOP)
            time.sleep(0.04)
    for command, process in zip(commands, processes, strict=True):
        if process.returncode != 0:
            raise SystemExit(f"{command} failed")
    return [process.communicate()[0] for process in processes]


def report(title: str, results: dict[str, Result], reference: float, peak_rate: float | None = None) -> None:
    """`peak_rate` is the rate at which the arithmetic alone would keep all cores busy."""
    print(f"\n| {title} | Per second | Ratio | Peak MiB |" + " Of peak FLOP/s |" * bool(peak_rate))
    print("|---|---:|---:|---:|" + "---:|" * bool(peak_rate))
    for name, result in results.items():
        memory = "" if math.isnan(result.peak_mib) else f"{result.peak_mib:,.0f}"
        rate = f"{result.rate:,.0f}" if result.rate >= 100 else f"{result.rate:.3g}"
        share = f" {result.rate / peak_rate:.0%} |" if peak_rate else ""
        print(f"| {name} | {rate} | {result.rate / reference:.2f} | {memory} |{share}", flush=True)
