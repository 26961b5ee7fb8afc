"""Training speed and memory beside the peers', in samples per second unless a table says otherwise.

It needs torch, lightning and tensorboard, and for `large` also torchvision, timm and transformers.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import finetuning
from measure import (
    Contender,
    Timing,
    in_both_precisions,
    in_turns,
    printed_rate,
    rate_in_last_line,
    rate_in_summary,
    report,
)
from process import HERE, build, build_bench
from workloads import DATA_DIR, WORKLOADS


def ours(programs: Path, workload: str, seconds: float, *flags: str) -> Contender:
    settings = {
        "model.arch": workload,
        "data.dir": DATA_DIR,
        "data.batch_size": WORKLOADS[workload].batch,
        "strategy.type": "single_device",
        "trainer.max_epochs": -1,
        "trainer.max_time": f"{seconds * 1000:.0f}ms",
        "trainer.limit_val_batches": 0,
        "summary": "summary.json",
    }
    words = [f"--{key}={value}" for key, value in settings.items()]
    return Contender([programs / "fashion-mnist", *words, *flags], rate_in_summary)


def pytorch(workload: str, seconds: float, peer: str, *flags: str) -> list[object]:
    return [sys.executable, HERE / "throughput.py", workload, peer, "--seconds", seconds, *flags]


def lightning(workload: str, seconds: float, *flags: str) -> Contender:
    return Contender(pytorch(workload, seconds, "lightning", *flags), rate_in_last_line, warms_up=True)


ORDINARY_MODELS = ["unet", "vae", "gpt", "gpt-ops", "lstm", "gru"]
WIDER_MODELS = ["ddpm", "gnn", "speech", "moe", "mobile", "pinn", "ssm", "recsys", "recsys-1m"]
# `torch.compile` takes no second derivative or sparse gradient, and leaves recurrent layers as they are.
EAGER_ONLY = ["pinn", "recsys", "recsys-1m", "lstm", "gru"]

WIDE_SIZES = [
    ("mlp", 256, {"hidden": 2048}),
    ("vit", 16, {"width": 384, "depth": 2, "heads": 6}),
]

OTHER_SIZES = [
    ("cnn", 37, {"channels": 19}),
    ("cnn", 128, {"channels": 64}),
    ("mlp", 7, {"hidden": 301}),
    ("vit", 5, {"width": 51, "depth": 2, "heads": 3}),
]


@dataclass(frozen=True)
class Benchmarks:
    programs: Path
    loops: Path
    timing: Timing
    # The models to time, or none for all.
    models: list[str]

    def ours(self, workload: str, *flags: str) -> Contender:
        return ours(self.programs, workload, self.timing.seconds, *flags)

    def loop(self, *words: object) -> Contender:
        return Contender([self.loops, *words], printed_rate)

    def has(self, model: str) -> bool:
        return not self.models or model in self.models

    def against_first(self, title: str, contenders: dict[str, Contender]) -> None:
        report(title, [in_turns(contenders) for _ in range(self.timing.rounds)], list(contenders)[:1])

    def product(self) -> None:
        """A processor with bf16 multiplies two pairs in the time of one f32."""
        print("\n| GFLOP/s | Peak in f32 | A large product in f32 | In bf16 | Its share of twice the peak |")
        print("|---|---:|---:|---:|---:|")
        for number in range(self.timing.rounds):
            commands: list[list[object]] = [["peak"], ["product", 2048], ["product", 2048, "--bf16"]]
            peak, full, half = (self.loop(*words).alone().rate for words in commands)
            print(f"| round {number} | {peak:.0f} | {full:.0f} | {half:.0f} | {half / peak / 2:.0%} |")

    def workloads(self) -> None:
        for name in filter(self.has, WORKLOADS):
            batch, contenders = WORKLOADS[name].batch, in_both_precisions(self.ours(name))
            if name == "cnn":
                contenders["ours, hand-written `forward`"] = self.ours(name, "--model.fused=false")
            contenders["Lightning"] = lightning(name, self.timing.seconds)
            if name != "vit":  # candle-nn's LayerNorm does not train
                contenders["candle-nn"] = self.loop("stock", name, batch, self.timing.seconds)
            self.timing.against_pytorch(
                f"`{name}`, batch {batch}", contenders, pytorch(name, self.timing.seconds, "bare")
            )

    def written_by_users(self, name: str, forms: list[str]) -> None:
        program = build_bench("ordinary")
        contenders = {
            f"`{form}`, {precision}": Contender([program, form, self.timing.seconds, *flags], printed_rate)
            for form in forms
            for precision, flags in [("f32", []), ("bf16", ["--bf16"])]
        }
        peer = [sys.executable, HERE / "ordinary_peer.py", name, self.timing.seconds]
        variants = [variant for variant in self.timing.variants if name not in EAGER_ONLY or "eager" in variant]
        replace(self.timing, variants=variants).against_pytorch(f"`{name}`", contenders, peer)

    def ordinary(self) -> None:
        for name in filter(self.has, ORDINARY_MODELS):
            self.written_by_users(name, [name])

    def wider(self) -> None:
        for name in filter(self.has, WIDER_MODELS):
            self.written_by_users(name, [name, f"{name}-ops"])

    def resized(self, name: str, batch: int, sizes: dict[str, int]) -> None:
        flags = [f"--data.batch_size={batch}", *(f"--model.{key}={size}" for key, size in sizes.items())]
        title = ", ".join([f"`{name}`, batch {batch}", *(f"{key} {size}" for key, size in sizes.items())])
        peer = pytorch(name, self.timing.seconds, "bare", f"--batch={batch}", f"--sizes={json.dumps(sizes)}")
        if self.has(name):
            self.timing.against_pytorch(title, in_both_precisions(self.ours(name, *flags)), peer)

    def wide(self) -> None:
        for case in WIDE_SIZES:
            self.resized(*case)

    def sizes(self) -> None:
        for case in OTHER_SIZES:
            self.resized(*case)

    def large(self) -> None:
        # A step takes seconds, and only the peers leave their slow first one out.
        timing = replace(self.timing, seconds=9 * self.timing.seconds)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            tasks = {
                "ResNet-18 at 32 × 32": finetuning.pictures(folder, 32, 1280, 64, None),
                "ResNet-18 at 224 × 224": finetuning.pictures(folder, 224, 80, 16, None),
                "distilgpt2 at 128 tokens": finetuning.corpus(folder),
                "DistilBERT": finetuning.table(folder),
            }
            for title, task in tasks.items():
                task.compare_speed(self.programs, f"{title}, batch {task.batch}", timing)

    def replicas(self) -> None:
        parallel = "--strategy.type=data_parallel"
        for name in ("cnn", "vit"):
            contenders = {"1 replica on 1 thread": self.ours(name, parallel, "--trainer.threads=1")}
            for count in (2, 4, 16):
                contenders[f"{count} replicas"] = self.ours(name, parallel, f"--strategy.replicas={count}")
            self.against_first(f"`{name}`", contenders)

    def overhead(self) -> None:
        contenders = {
            "a bare loop": self.loop("bare", WORKLOADS["cnn"].batch, self.timing.seconds),
            "the Trainer": self.ours("cnn", "--trainer.log_every_n_steps=50"),
            "the Trainer, logging every step": self.ours("cnn", "--trainer.log_every_n_steps=1"),
        }
        self.against_first("`cnn`", contenders)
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

        def seconds_of_one_update() -> float:
            started = time.perf_counter()
            self.ours("cnn", "--trainer.max_steps=1").alone()
            return time.perf_counter() - started

        seconds = statistics.median(seconds_of_one_update() for _ in range(self.timing.rounds))
        print(f"\nA whole process that makes one update takes {seconds:.2f} s.")


def main() -> None:
    sections = ["product", "workloads", "wide", "ordinary", "wider", "sizes", "large", "replicas", "overhead"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--models", nargs="+", default=[], help="of those sections; by default all")
    Timing.add_arguments(parser, seconds=10)
    args = parser.parse_args()
    loops = build_bench("loops")
    benchmarks = Benchmarks(build(), loops, Timing(args.seconds, args.rounds, args.variants), args.models)
    for section in args.only:
        getattr(benchmarks, section)()


if __name__ == "__main__":
    main()
