"""Times the stages around training beside their Python peers, and checks that both compute the same.

It needs torch, torchvision, lightning, transformers, sentence-transformers, pandas and pyarrow, and fetches the models
from the hub. Our first update and first prediction are timed as whole processes, and the rest as the library's calls.
"""

import argparse
import csv
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

import finetuning
import stages_peer
from measure import KEEP_FREED_MEMORY, last_line
from process import HERE, Process, build, build_bench

TRAINING_BATCH = 4
PRECISIONS = {"f32": "32-true", "bf16": "bf16-mixed"}


@dataclass(frozen=True)
class Data:
    flags: Sequence[str]
    for_peer: Path


@dataclass(frozen=True)
class Case:
    program: str
    pretrained: str | None
    # Of validation and prediction.
    batch: int
    train: Data
    val: Data
    many: Data
    one: Data


def fashion(_: Path) -> Case:
    single = "--strategy.type=single_device"
    test = Data([single], Path("t10k"))
    one = Data([single, "--data.batch_size=1", "--trainer.limit_predict_batches=1"], Path("one"))
    return Case("fashion-mnist", None, 100, Data([single], Path("train")), test, test, one)


def pictures(pretrained: str, count: int, folder: Path) -> Case:
    # The first 20 have all classes, and so have the next 11.
    task = finetuning.pictures(folder, 224, 20 + count, TRAINING_BATCH, pretrained)
    splits, one = folder / "splits", folder / "one"
    for path in task.data.glob("*/*.png"):
        for split in ["train", "val"]:
            (splits / split / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(splits / ("train" if int(path.stem) < 20 else "val") / path.parent.name / path.name)
    (one / "any").mkdir(parents=True)
    shutil.copy(min(splits.glob("val/*/*.png")), one / "any")
    train = Data([f"--data.dir={splits}", *task.flags], splits / "train")
    val = Data([f"--data.dir={splits}"], splits / "val")
    many, single = (Data([f"--data.dir={path}"], path) for path in [splits / "val", one])
    return Case(task.program, pretrained, 8, train, val, many, single)


def texts(program: str, pretrained: str, folder: Path) -> Case:
    """For the embedder, the two halves of a text are a pair."""
    with finetuning.table(folder).data.open(newline="") as file:
        header, *rows = csv.reader(file)
    if program == "text-embedder":
        header, rows = ["anchor", "positive"], [[text[: len(text) // 2], text[len(text) // 2 :]] for text, _ in rows]
    different = list({first.strip(): second.strip() for first, second in rows}.items())

    def table(name: str, rows: Sequence[Sequence[str]]) -> Data:
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        return Data([f"--data.file={folder / name}", "--data.val_fraction=0"], folder / name)

    many = table("many.csv", different[:64])
    return Case(
        program, pretrained, 16, table("train.csv", different[64:]), many, many, table("one.csv", different[:1])
    )


CASES: dict[str, Callable[[Path], Case]] = {
    "cnn": fashion,
    "resnet": partial(pictures, "microsoft/resnet-50", 32),
    "vit": partial(pictures, "google/vit-base-patch16-224", 16),
    "roberta": partial(texts, "text-classifier", "FacebookAI/roberta-base"),
    "embedder": partial(texts, "text-embedder", "sentence-transformers/all-MiniLM-L12-v2"),
}


@dataclass(frozen=True)
class Timed:
    output: str
    seconds: float


def timed(command: Sequence[object], folder: Path) -> Timed:
    started = time.perf_counter()
    with Process(command, folder) as process:
        return Timed(process.finish().output, time.perf_counter() - started)


@dataclass(frozen=True)
class Row:
    """The seconds of one stage."""

    ours: float
    theirs: float
    # The peer's, with Python's start and imports.
    whole: float = math.nan

    @staticmethod
    def least(rows: Sequence["Row"]) -> "Row":
        return Row(*map(min, zip(*map(astuple, rows), strict=True)))

    def show(self, stage: str) -> None:
        whole = "" if math.isnan(self.whole) else f"{self.whole:.3g}"
        print(
            f"| {stage} | {self.ours:.3g} | {self.theirs:.3g} | {self.theirs / self.ours:.2f} | {whole} |", flush=True
        )


def print_header(title: str) -> None:
    print(f"\n| {title} | Ours, s | The peer, s | Its time ÷ ours | With imports, s |\n|---|---:|---:|---:|---:|")


@dataclass(frozen=True)
class Comparison:
    case: Case
    programs: Path
    bench: Path
    # Of the published weights, so that neither side asks the hub.
    source: str | None
    folder: Path

    def fit(self, steps: int, *flags: str) -> float:
        pretrained = [f"--model.pretrained={self.source}"] if self.source else []
        brief = [f"--trainer.max_steps={steps}", "--trainer.limit_val_batches=0", "--scheduler.type=constant"]
        data = [*self.case.train.flags, f"--data.batch_size={TRAINING_BATCH}"]
        return timed([self.programs / self.case.program, *pretrained, *data, *brief, *flags], self.folder).seconds

    def first_save(self) -> float:
        """The seconds for which it held up the only run in the folder."""
        (trace,) = self.folder.rglob("trace.json")
        return next(event["dur"] for event in json.loads(trace.read_text()) if event["name"] == "checkpoint") / 1e6

    def remove_runs(self) -> None:
        shutil.rmtree(self.folder / "lightning_logs")

    def peer(self, stage: str, source: object, *data: Data) -> tuple[Any, float]:
        """What it reports, and the seconds of its whole process."""
        batch = TRAINING_BATCH if stage in ["start", "resume"] else self.case.batch
        script = [sys.executable, HERE / "stages_peer.py", self.case.program, stage, source]
        finished = timed([*script, *(each.for_peer for each in data), f"--batch={batch}"], self.folder)
        return last_line(finished.output), finished.seconds

    def library(self, *arguments: str) -> Any:
        return last_line(timed([self.bench, self.case.program, "export", *arguments], self.folder).output)

    def train(self) -> dict[str, Row]:
        """Leaves an export. Each side's first process ends with a save, whose time is taken off."""
        whole, save = self.fit(1, "--trainer.profiler=true"), self.first_save()
        resume = self.fit(2, "--resume=last", "--trainer.enable_checkpointing=false")
        self.remove_runs()
        self.fit(2, "--trainer.profiler=true", "--checkpoint.every_n_steps=1", "--export=export")
        pause = self.first_save()
        self.remove_runs()

        first, first_whole = self.peer("start", self.source, self.case.train)
        second, second_whole = self.peer("resume", self.source, self.case.train)
        (self.folder / stages_peer.CHECKPOINT).unlink()
        return {
            "start and update": Row(whole - save, first["update"], first_whole - first["save"]),
            "resume and update": Row(resume, second["update"], second_whole),
            "save and wait": Row(save, first["save"]),
            "save during training": Row(pause, first["save"]),
        }

    def load(self) -> dict[str, Row]:
        flags = ["--weights=export", *self.case.one.flags]
        answer = timed([self.programs / self.case.program, "predict", *flags], self.folder).seconds
        ours, (theirs, whole) = self.library(), self.peer("answer", "export", self.case.one)
        return {
            "load and predict one": Row(answer, theirs["load"] + theirs["predict"], whole - theirs["export"]),
            "load": Row(ours["load"], theirs["load"]),
            "export": Row(ours["export"], theirs["export"]),
        }

    def evaluate(self) -> None:
        case, losses = self.case, {}
        theirs, _ = self.peer("evaluate", "export", case.val, case.one)
        for stage, data in {"validate": case.val, "predict many": case.many, "predict one": case.one}.items():
            flags, rows = [stage.split()[0], f"--data.batch_size={case.batch}", *data.flags], []
            for precision, key in PRECISIONS.items():
                name = f"{stage}, {precision}"
                ours = self.library(*flags, f"--trainer.precision={key}", f"--predictions={name}.safetensors")
                losses[name] = ours["val_loss"]
                rows.append(Row(ours["seconds"], theirs[name]))
                rows[-1].show(name)
            Row.least(rows).show(f"{stage}, each at its best")
        print()
        finetuning.require_close("The validation loss", losses["validate, f32"], theirs["val_loss"])
        predictions = load_file(self.folder / "predict many, f32.safetensors")["predictions"]
        finetuning.require_close("A prediction", predictions.float(), theirs["predictions"])


def compare_readers(bench: Path, folder: Path) -> None:
    """Opening a table of numbers, and one shuffled pass in batches."""
    print_header("Readers")
    for rows, columns in [(1_000, 16), (100_000, 16), (1_000, 784)]:
        numbers = np.random.default_rng(0).uniform(0, 0.9, (rows, columns)).round(5)
        table = pd.DataFrame(numbers, columns=[f"x{column}" for column in range(columns)])
        table.to_csv(folder / "table.csv", index=False)
        table.to_json(folder / "table.jsonl", orient="records", lines=True)
        table.to_parquet(folder / "table.parquet")
        np.save(folder / "table.npy", numbers.astype(np.float32))
        for path in sorted(folder.glob("table.*")):
            ours, theirs = last_line(timed([bench, "read", path, *table], folder).output), stages_peer.read(path)
            if not math.isclose(ours["sum"], theirs["sum"], rel_tol=1e-6):
                raise SystemExit(f"the numbers in {path.name} add up to {ours['sum']}, and to {theirs['sum']}")
            Row(ours["seconds"], theirs["seconds"]).show(f"{path.suffix}, {rows:,} × {columns}")


def main() -> None:
    # glibc reads them when a process starts.
    if not KEEP_FREED_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | KEEP_FREED_MEMORY)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "readers"], default=[*CASES, "readers"])
    parser.add_argument("--programs", type=Path, help="a folder with the built programs and `stages`, to time instead")
    parser.add_argument("--rounds", type=int, default=2, help="of the stages that use files; the fastest counts")
    args = parser.parse_args()
    programs = args.programs.resolve() if args.programs else build()
    bench = programs / "stages" if args.programs else build_bench("stages")
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            if name == "readers":
                compare_readers(bench, Path(scratch))
                continue
            case = CASES[name](Path(scratch))
            files = ["*.json", "*.txt", "model.safetensors"]
            source = case.pretrained and snapshot_download(case.pretrained, allow_patterns=files)
            comparison = Comparison(case, programs, bench, source, Path(scratch))
            print_header(case.pretrained or name)
            rounds = [comparison.train() | comparison.load() for _ in range(args.rounds)]
            for stage in rounds[0]:
                Row.least([each[stage] for each in rounds]).show(stage)
            comparison.evaluate()


if __name__ == "__main__":
    main()
