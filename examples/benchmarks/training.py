"""Training speed and memory beside the peers', in samples per second unless a table says otherwise.

It needs torch, lightning and tensorboard, and for `large` also torchvision, timm and transformers.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import finetuning
from measure import HERE, Result, build, build_bench, in_turns, interleaved, report, run
from workloads import DATA_DIR, WORKLOADS


def our_command(programs: Path, workload: str, seconds: float, summary: Path) -> list[object]:
    settings = {
        "model.arch": workload,
        "data.dir": DATA_DIR,
        "data.batch_size": WORKLOADS[workload].batch,
        "strategy.type": "single_device",
        "trainer.max_epochs": -1,
        "trainer.max_time": f"{seconds * 1000:.0f}ms",
        "trainer.limit_val_batches": 0,
        "trainer.root_dir": summary.parent,
        "summary": summary,
    }
    return [programs / "fashion-mnist", *(f"--{key}={value}" for key, value in settings.items())]


def ours(programs: Path, workload: str, seconds: float, *flags: str, launcher: Sequence[str] = ()) -> Result:
    with tempfile.TemporaryDirectory() as root:
        summary = Path(root) / "summary.json"
        _, peak = run([*launcher, *our_command(programs, workload, seconds, summary), *flags])
        return Result(json.loads(summary.read_text())["samples_per_s"], peak)


def pytorch(workload: str, seconds: float, peer: str, *flags: str) -> Result:
    output, peak = run([sys.executable, HERE / "throughput.py", workload, peer, "--seconds", seconds, *flags])
    return Result(json.loads(output.splitlines()[-1])["samples_per_s"], peak)


def printed_rate(*command: object) -> Result:
    """Runs a program that prints nothing but its rate."""
    output, peak = run(command)
    return Result(float(output), peak)


ORDINARY_MODELS = ["unet", "vae", "gpt", "gpt-ops", "lstm", "gru"]

OTHER_SIZES = [
    ("cnn", 37, {"channels": 19}),
    ("cnn", 128, {"channels": 64}),
    ("mlp", 7, {"hidden": 301}),
    ("mlp", 256, {"hidden": 2048}),
    ("vit", 5, {"width": 51, "depth": 2, "heads": 3}),
    ("vit", 16, {"width": 384, "depth": 2, "heads": 6}),
]


@dataclass(frozen=True)
class Benchmarks:
    programs: Path
    loops: Path
    seconds: float
    rounds: int

    def ours(self, workload: str, *flags: str) -> Callable[[], Result]:
        return partial(ours, self.programs, workload, self.seconds, *flags)

    def loop(self, *words: object) -> Callable[[], Result]:
        return partial(printed_rate, self.loops, *words)

    def against_pytorch(
        self, title: str, workload: str, others: dict[str, Callable[[], Result]], *flags: str, peak: float | None = None
    ) -> None:
        """Ratios are to the faster of its eager and compiled loops."""
        peers = {
            f"PyTorch, {peer}": partial(pytorch, workload, self.seconds, peer, *flags) for peer in ("eager", "compiled")
        }
        results = in_turns({**others, **peers}, self.rounds)
        report(title, results, max(results[peer].rate for peer in peers), peak)

    def against_first(self, title: str, contenders: dict[str, Callable[[], Result]]) -> None:
        results = in_turns(contenders, self.rounds)
        report(title, results, next(iter(results.values())).rate)

    def workloads(self) -> None:
        gflops = self.loop("peak")().rate
        print(f"All cores multiply and add at {gflops:.0f} GFLOP/s.")
        for name, work in WORKLOADS.items():
            contenders = {"candle-lightning": self.ours(name)}
            if name == "cnn":
                contenders["the same, hand-written `forward`"] = self.ours(name, "--model.fused=false")
            contenders["Lightning"] = partial(pytorch, name, self.seconds, "lightning")
            if name != "vit":  # candle-nn's LayerNorm does not train
                contenders["candle-nn"] = self.loop("stock", name, work.batch, self.seconds)
            self.against_pytorch(
                f"`{name}`, batch {work.batch}", name, contenders, peak=gflops * 1e9 / work.flops_per_sample()
            )

    def ordinary(self) -> None:
        program = build_bench("ordinary")
        for name in ORDINARY_MODELS:
            peer = partial(printed_rate, sys.executable, HERE / "ordinary_peer.py", name, self.seconds)
            own = partial(printed_rate, program, name, self.seconds)
            self.against_first(f"`{name}`", {"PyTorch, eager": peer, "candle-lightning": own})

    def sizes(self) -> None:
        for name, batch, sizes in OTHER_SIZES:
            flags = [f"--data.batch_size={batch}", *(f"--model.{key}={size}" for key, size in sizes.items())]
            title = ", ".join([f"`{name}`, batch {batch}", *(f"{key} {size}" for key, size in sizes.items())])
            self.against_pytorch(
                title,
                name,
                {"candle-lightning": self.ours(name, *flags)},
                f"--batch={batch}",
                f"--sizes={json.dumps(sizes)}",
            )

    def large(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            resnet = finetuning.pictures(Path(folder), 32, 1280, 64, None)
            resnet.compare_speed(self.programs, "ResNet-18 at 32 × 32, batch 64", 20, self.rounds)
            finetuning.corpus(Path(folder)).compare_speed(self.programs, "distilgpt2, 4 × 128 tokens", 5, self.rounds)

    def replicas(self) -> None:
        for name in ("cnn", "vit"):
            parallel = partial(self.ours, name, "--strategy.type=data_parallel")
            several = {f"{count} replicas": parallel(f"--strategy.replicas={count}") for count in (2, 4, 16)}
            self.against_first(f"`{name}`", {"1 replica on 1 thread": parallel("--trainer.threads=1"), **several})

    def share_of_bare_loop(self, log_every_n_steps: int) -> float:
        with tempfile.TemporaryDirectory() as root:
            summary = Path(root) / "summary.json"
            trainer = our_command(self.programs, "cnn", self.seconds, summary)
            trainer.append(f"--trainer.log_every_n_steps={log_every_n_steps}")
            bare_rate, _ = interleaved([[self.loops, "bare", WORKLOADS["cnn"].batch, self.seconds], trainer])
            return float(json.loads(summary.read_text())["samples_per_s"]) / float(bare_rate)

    def overhead(self) -> None:
        for steps in (50, 1):
            shares = [self.share_of_bare_loop(steps) for _ in range(self.rounds)]
            figures = f"{statistics.median(shares):.3f} ({min(shares):.3f} to {max(shares):.3f})"
            print(f"`cnn` through the Trainer ÷ a bare loop, with log_every_n_steps={steps}: {figures}")
        trivial = {
            "1 tensor, 100,000 updates": (1, 100_000, 1, 1),
            "the same, 300 device iterations": (1, 100_000, 300, 1),
            "100 tensors, 1,000 updates of 2 micro batches": (100, 1_000, 1, 2),
            "ten times the updates": (100, 10_000, 1, 2),
            "ten times the tensors": (1_000, 1_000, 1, 2),
        }
        self.against_first(
            "Updates of a trivial model", {name: self.loop("trivial", *sizes) for name, sizes in trivial.items()}
        )

        def start() -> Result:
            with tempfile.TemporaryDirectory() as root:
                flags = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0", f"--trainer.root_dir={root}"]
                started = time.perf_counter()
                _, peak = run([self.programs / "fashion-mnist", f"--data.dir={DATA_DIR}", *flags])
                return Result(1 / (time.perf_counter() - started), peak)

        print(f"\nA whole process that makes one update takes {1 / in_turns({'': start}, self.rounds)[''].rate:.2f} s.")


def main() -> None:
    sections = ["workloads", "ordinary", "sizes", "large", "replicas", "overhead"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    loops = build_bench("loops")
    benchmarks = Benchmarks(build(), loops, args.seconds, args.rounds)
    for section in args.only:
        getattr(benchmarks, section)()


if __name__ == "__main__":
    main()
