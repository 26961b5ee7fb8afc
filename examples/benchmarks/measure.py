"""Comparing rates on a noisy machine, and printing them as a table."""

import argparse
import json
import math
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from process import Process

# Long beside a refill of the caches, and short beside the changes in a shared machine's speed.
TURN_SECONDS = 0.08
IN_TURNS = "BENCHMARK_IN_TURNS"

VARIANTS = ["eager f32", "eager bf16", "compiled f32", "compiled bf16"]
# With these, glibc keeps freed memory for PyTorch as our Trainer has it do for us.
KEEP_FREED_MEMORY = {
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


@dataclass(frozen=True)
class Reading:
    rate: float
    peak_mib: float


# A reading of each contender, by its name.
Round = dict[str, Reading]


def printed_rate(output: str, _: Path) -> float:
    return float(output)


def last_line(output: str) -> Any:
    """A peer ends its output with a line of JSON."""
    return json.loads(output.splitlines()[-1])


def rate_in_last_line(output: str, _: Path) -> float:
    return float(last_line(output)["samples_per_s"])


def rate_in_summary(_: str, folder: Path) -> float:
    return float(json.loads((folder / "summary.json").read_text())["samples_per_s"])


@dataclass(frozen=True)
class Contender:
    """A program that times itself. It runs in an empty folder."""

    command: Sequence[object]
    # From what it printed and from that folder.
    rate: Callable[[str, Path], float]
    # Whether it calls `wait_for_turn`.
    warms_up: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)

    def alone(self) -> Reading:
        with (
            tempfile.TemporaryDirectory() as folder,
            Process(self.command, Path(folder), **self.environment) as process,
        ):
            finished = process.finish()
            return Reading(self.rate(finished.output, Path(folder)), finished.peak_mib)


def in_both_precisions(ours: Contender) -> dict[str, Contender]:
    """For one of our example programs."""
    return {"ours, f32": ours, "ours, bf16": replace(ours, command=[*ours.command, "--trainer.precision=bf16-mixed"])}


def wait_for_turn() -> None:
    """A peer calls this between its warm-up and the start of its clock, so that all are timed together."""
    if IN_TURNS in os.environ:
        os.killpg(0, signal.SIGSTOP)


def take_turns(processes: list[Process]) -> list[float]:
    """Continues one stopped process at a time until all have ended, and returns each one's share of the time.

    One that has ended keeps its turn, so that the others' shares stay the same throughout.
    """
    seconds = [0.0] * len(processes)
    while any(process.is_running() for process in processes):
        for index, process in enumerate(processes):
            started = time.perf_counter()
            process.send(signal.SIGCONT)
            time.sleep(TURN_SECONDS)
            process.send(signal.SIGSTOP)
            seconds[index] += time.perf_counter() - started
    return [own / sum(seconds) for own in seconds]


def in_turns(contenders: dict[str, Contender]) -> Round:
    """Runs all contenders in short turns, so that they meet the same machine.

    Their clocks go on while they are stopped, so each rate is divided by that contender's share of the time.
    """
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in contenders]
        processes = []
        for contender, folder in zip(contenders.values(), folders, strict=True):
            process = stack.enter_context(
                Process(contender.command, folder, **contender.environment, **{IN_TURNS: "1"})
            )
            if not contender.warms_up:
                process.send(signal.SIGSTOP)
            processes.append(process)
        for process in processes:
            process.wait_until_stopped()
        shares = take_turns(processes)

        readings = {}
        for index, (name, contender) in enumerate(contenders.items()):
            finished = processes[index].finish()
            rate = contender.rate(finished.output, folders[index]) / shares[index]
            readings[name] = Reading(rate, finished.peak_mib)
        return readings


def one_after_another(contenders: Mapping[str, Callable[[], Reading]]) -> Round:
    """For contenders that cannot be stopped as one process group."""
    return {name: measure() for name, measure in contenders.items()}


def report(title: str, rounds: list[Round], peers: Sequence[str]) -> None:
    """Prints medians. A ratio is to the fastest of `peers` in the same round.

    If some of the peers have a name that ends in f32, so has a further ratio to the fastest of those.
    """
    in_f32 = [peer for peer in peers if peer.endswith("f32")]
    print(f"\n| {title} | Per second | Ratio | Its range | Peak MiB |" + " Ratio in f32 |" * bool(in_f32))
    print("|---|---:|---:|---:|---:|" + "---:|" * bool(in_f32))
    for name in rounds[0]:
        own = [each for each in rounds if name in each]
        rate = statistics.median(each[name].rate for each in own)
        peak_mib = statistics.median(each[name].peak_mib for each in own)
        ratios = [each[name].rate / fastest(each, peers).rate for each in own]
        cells = [
            name,
            f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}",
            f"{statistics.median(ratios):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            "" if math.isnan(peak_mib) else f"{peak_mib:,.0f}",
        ]
        if in_f32:
            ratio = statistics.median(each[name].rate / fastest(each, in_f32).rate for each in own)
            cells.append("" if "bf16" in name else f"{ratio:.2f}")
        print(f"| {' | '.join(cells)} |", flush=True)


def fastest(readings: Round, names: Sequence[str]) -> Reading:
    return max((readings[name] for name in names if name in readings), key=lambda reading: reading.rate)


@dataclass(frozen=True)
class Timing:
    """How long contenders run, and which variants of PyTorch."""

    seconds: float
    rounds: int
    variants: Sequence[str]

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser, seconds: float) -> None:
        parser.add_argument("--seconds", type=float, default=seconds, help="of a round, which its contenders share")
        parser.add_argument("--rounds", type=int, default=3)
        parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS, help="of PyTorch")

    def against_pytorch(
        self,
        title: str,
        others: dict[str, Contender],
        peer: Sequence[object],
        malloc: Mapping[str, str] = KEEP_FREED_MEMORY,
    ) -> None:
        """Reports ratios to PyTorch at its best. The `peer` takes a `--variant`, and ends with `samples_per_s` in JSON.

        All variants run in the first round. The fastest one, and the fastest in f32, run in the others too.
        """
        peers = {
            f"PyTorch, {variant}": Contender([*peer, "--variant", variant], rate_in_last_line, True, malloc)
            for variant in self.variants
        }
        first = in_turns(others | peers)
        in_f32 = [name for name in peers if name.endswith("f32")]
        winners = [fastest(first, names) for names in (list(peers), in_f32) if names]
        best = {name: contender for name, contender in peers.items() if first[name] in winners}
        report(title, [first, *(in_turns(others | best) for _ in range(self.rounds - 1))], list(peers))
