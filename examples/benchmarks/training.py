"""Training speed and memory beside the peers', in samples per second unless a table says otherwise.

It needs torch, lightning and tensorboard, and for `large` also torchvision, timm and transformers.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import finetuning
from measure import Contender, in_turns, printed_rate, rate_in_last_line, rate_in_summary, report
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


def pytorch(workload: str, seconds: float, peer: str, *flags: str) -> Contender:
    command = [sys.executable, HERE / "throughput.py", workload, peer, "--seconds", seconds, *flags]
    return Contender(command, rate_in_last_line, warms_up=True)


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

    def ours(self, workload: str, *flags: str) -> Contender:
        return ours(self.programs, workload, self.seconds, *flags)

    def loop(self, *words: object) -> Contender:
        return Contender([self.loops, *words], printed_rate)

    def against_pytorch(
        self, title: str, workload: str, others: dict[str, Contender], *flags: str, peak: float | None = None
    ) -> None:
        """Ratios are to the faster of its eager and compiled loops."""
        peers = {f"PyTorch, {peer}": pytorch(workload, self.seconds, peer, *flags) for peer in ("eager", "compiled")}
        report(title, [in_turns(others | peers) for _ in range(self.rounds)], list(peers), peak)

    def against_first(self, title: str, contenders: dict[str, Contender]) -> None:
        report(title, [in_turns(contenders) for _ in range(self.rounds)], list(contenders)[:1])

    def workloads(self) -> None:
        gflops = self.loop("peak").alone().rate
        print(f"All cores multiply and add at {gflops:.0f} GFLOP/s.")
        for name, work in WORKLOADS.items():
            contenders = {"candle-lightning": self.ours(name)}
            if name == "cnn":
                contenders["the same, hand-written `forward`"] = self.ours(name, "--model.fused=false")
            contenders["Lightning"] = pytorch(name, self.seconds, "lightning")
            if name != "vit":  # candle-nn's LayerNorm does not train
                contenders["candle-nn"] = self.loop("stock", name, work.batch, self.seconds)
            self.against_pytorch(
                f"`{name}`, batch {work.batch}", name, contenders, peak=gflops * 1e9 / work.flops_per_sample()
            )

    def ordinary(self) -> None:
        program = build_bench("ordinary")
        for name in ORDINARY_MODELS:
            peer = Contender(
                [sys.executable, HERE / "ordinary_peer.py", name, self.seconds], printed_rate, warms_up=True
            )
            own = Contender([program, name, self.seconds], printed_rate)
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
            resnet = finetuning.pictures(Path(folder), 224, 80, 16, None)
            resnet.compare_speed(self.programs, "ResNet-18 at 224 × 224, batch 16", 10, self.rounds)
            finetuning.corpus(Path(folder)).compare_speed(self.programs, "distilgpt2, 4 × 128 tokens", 5, self.rounds)

    def replicas(self) -> None:
        parallel = "--strategy.type=data_parallel"
        for name in ("cnn", "vit"):
            contenders = {"1 replica on 1 thread": self.ours(name, parallel, "--trainer.threads=1")}
            for count in (2, 4, 16):
                contenders[f"{count} replicas"] = self.ours(name, parallel, f"--strategy.replicas={count}")
            self.against_first(f"`{name}`", contenders)

    def overhead(self) -> None:
        contenders = {
            "a bare loop": self.loop("bare", WORKLOADS["cnn"].batch, self.seconds),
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

        seconds = statistics.median(seconds_of_one_update() for _ in range(self.rounds))
        print(f"\nA whole process that makes one update takes {seconds:.2f} s.")


def main() -> None:
    sections = ["workloads", "ordinary", "sizes", "large", "replicas", "overhead"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--seconds", type=float, default=10, help="of a round, which its contenders share")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    loops = build_bench("loops")
    benchmarks = Benchmarks(build(), loops, args.seconds, args.rounds)
    for section in args.only:
        getattr(benchmarks, section)()


if __name__ == "__main__":
    main()
