"""Whether cost grows with the job: each case runs as a whole process, at one size and at ten times that.

It needs pillow and safetensors.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image
from safetensors.numpy import load_file

from process import ROOT, build, build_bench, run

TINY_MODELS = ROOT / "tests/fixtures/pretrained"
ROUNDS = 3
ENGLISH = "The quick brown fox jumps over the lazy dog, and runs back into the wood.\n"
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю.\n"  # noqa: RUF001

# Figures by their unit.
Cost = dict[str, float]


def cost_of(command: Sequence[object]) -> Cost:
    started = time.perf_counter()
    peak = run(command).peak_mib
    return {"s": time.perf_counter() - started, "MiB at the peak": peak}


@dataclass(frozen=True)
class Cases:
    programs: Path
    library: Path

    def program(self, name: str, root: Path, *flags: str) -> Cost:
        return cost_of([self.programs / name, f"--trainer.root_dir={root}", *flags])

    def save_all(self, count: int, root: Path) -> Cost:
        flags = [
            "--data.sample",
            "--model.arch=mlp",
            "--model.hidden=1",
            "--strategy.type=single_device",
            "--trainer.max_epochs=-1",
            "--trainer.limit_val_batches=0",
            "--checkpoint.every_n_steps=1",
            "--checkpoint.save_top_k=-1",
            "--resume=last",
        ]
        cost = self.program("fashion-mnist", root, *flags, f"--trainer.max_steps={count}")
        resuming = self.program("fashion-mnist", root, *flags, f"--trainer.max_steps={count + 1}")
        on_disk = sum(path.stat().st_size for path in root.rglob("*.ckpt"))
        return {"s": cost["s"], "MB on disk": on_disk / 1e6, "MiB to resume": resuming["MiB at the peak"]}

    def classes(self, count: int, root: Path) -> Cost:
        table = root / "labels.csv"
        table.write_text("text,label\n" + "".join(f"a film,class {number}\n" for number in range(count)))
        flags = [f"--model.pretrained={TINY_MODELS / 'distilbert'}", f"--data.file={table}", "--data.val_fraction=0"]
        return self.program("text-classifier", root, *flags, "--trainer.max_steps=0")

    def text(self, sentence: str, megabytes: int, root: Path) -> Cost:
        corpus = root / "corpus.txt"
        corpus.write_text(sentence * (megabytes * 1_000_000 // len(sentence.encode())), encoding="utf-8")
        flags = [f"--model.pretrained={TINY_MODELS / 'gpt2'}", f"--data.file={corpus}", "--data.block_size=16"]
        return self.program("gpt2", root, *flags, "--trainer.max_steps=1", "--trainer.limit_val_batches=0")

    def thin_picture(self, width: int, root: Path) -> Cost:
        for name in ["a/0", "a/1", "b/0", "b/1"]:
            path = root / f"pictures/{name}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (width, 1)).save(path)
        flags = [f"--data.dir={root / 'pictures'}", "--data.augment=false", "--data.val_fraction=0"]
        return self.program("image-classifier", root, *flags, "--model.width=2", "--trainer.max_steps=1")

    def in_library(self, case: str, size: int, root: Path) -> Cost:
        return cost_of([self.library, case, size, root])

    def average(self, depth: int, root: Path) -> Cost:
        self.in_library("average", depth, root)
        tensors = load_file(next(root.rglob("*.ckpt")))
        averages = [tensor for name, tensor in tensors.items() if name.startswith("callbacks/")]
        return {"kB of averages": sum(tensor.nbytes for tensor in averages) / 1e3}


def median_cost(case: Callable[[int, Path], Cost], size: int) -> Cost:
    costs = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as root:
            costs.append(case(size, Path(root)))
    return {unit: statistics.median(cost[unit] for cost in costs) for unit in costs[0]}


def compare(things: str, size: int, case: Callable[[int, Path], Cost]) -> None:
    small = median_cost(case, size)
    large = median_cost(case, 10 * size)
    for unit in small:
        figures = f"{small[unit]:.3g} | {large[unit]:.3g} | {large[unit] / small[unit]:.1f}"
        print(f"| {size:,} {things} | {unit} | {figures} |", flush=True)


def main() -> None:
    cases = Cases(library=build_bench("growth"), programs=build())
    print("| Case | Unit | That size | Ten times | Ratio |\n|---|---|---:|---:|---:|")
    compare("checkpoints, all kept", 200, cases.save_all)
    compare("classes", 6_500, cases.classes)
    compare("metrics", 1_000, partial(cases.in_library, "metrics"))
    compare("parameter groups", 100, partial(cases.in_library, "groups"))
    compare("MB of English", 1, partial(cases.text, ENGLISH))
    compare("MB of Russian", 1, partial(cases.text, RUSSIAN))
    compare("pixels in a picture's only row", 400, cases.thin_picture)
    compare("frozen layers under `ema`, one with an adapter", 10, cases.average)


if __name__ == "__main__":
    main()
