"""Checks the programs that fine-tune classifiers and GPT-2 against PyTorch, from the published weights.

It needs torch, torchvision, timm and transformers, and fetches the models from the hub.
"""

import argparse
import csv
import json
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from PIL import Image
from torch.nn import functional as F

from measure import Contender, Timing, in_both_precisions, last_line, rate_in_summary
from process import HERE, build, run
from workloads import fashion_mnist

TOLERANCE = 1e-3
STEPS = 5


@dataclass(frozen=True)
class Task:
    program: str
    pretrained: str | None
    data: Path
    batch: int
    flags: tuple[str, ...]

    def our_command(self, programs: Path, root: Path, *flags: object) -> list[object]:
        settings = {
            "data.dir" if self.data.is_dir() else "data.file": self.data,
            "data.batch_size": self.batch,
            "data.shuffle": "false",
            "data.val_fraction": 0,
            "optimizer.lr": 5e-5,
            "optimizer.weight_decay": 0,
            "scheduler.type": "constant",
            "trainer.gradient_clip_val": 0,
            "trainer.max_epochs": -1,
            "trainer.max_steps": STEPS,
            "trainer.log_every_n_steps": 1,
            "trainer.enable_checkpointing": "false",
            "trainer.root_dir": root,
            "summary": root / "summary.json",
        } | ({"model.pretrained": self.pretrained} if self.pretrained else {})
        words = [f"--{key}={value}" for key, value in settings.items()]
        return [programs / self.program, *words, *self.flags, *flags]

    def peer_command(self, *flags: object) -> list[object]:
        source = ["--pretrained", self.pretrained] if self.pretrained else []
        script = [sys.executable, HERE / "finetuning_peer.py", self.program, self.data, "--batch", self.batch]
        return [*script, *source, *flags]

    def compare_speed(self, programs: Path, title: str, timing: Timing) -> None:
        flags = ["--trainer.max_steps=100000", f"--trainer.max_time={timing.seconds * 1000:.0f}ms"]
        contenders = in_both_precisions(Contender(self.our_command(programs, Path("."), *flags), rate_in_summary))
        timing.against_pytorch(title, contenders, self.peer_command("--seconds", timing.seconds))


def pictures(folder: Path, size: int, count: int, batch: int, pretrained: str | None) -> Task:
    """Clothes under coloured noise. On flat backgrounds, PyTorch's two memory formats differ by 5e-3."""
    (images, labels), generator = fashion_mnist("t10k"), torch.Generator().manual_seed(0)
    for number in range(count):
        path = folder / f"pictures-{size}/class-{labels[number]}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = [torch.rand(1, 3, side, side, generator=generator) for side in (4, 16, size)]
        layers = [
            F.interpolate(layer, size, mode="bilinear")[0]
            for layer in [2 * images[number].expand(1, 3, -1, -1), *noise]
        ]
        Image.fromarray((torch.stack(layers).sum(0) * 51).byte().permute(1, 2, 0).numpy()).save(path)
    preprocessing = {"size": size, "crop_fraction": 1, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    flags = ("--data.augment=false", *(f"--model.preprocessing.{key}={value}" for key, value in preprocessing.items()))
    return Task("image-classifier", pretrained, folder / f"pictures-{size}", batch, flags)


def table(folder: Path) -> Task:
    """Paragraphs of Python's manual, labelled by whether they quote code."""
    paragraphs = [" ".join(part.split()) for key in sorted(topics) for part in topics[key].split("\n\n")]
    texts = [text for text in paragraphs if 60 < len(text) < 300][:160]
    with (folder / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((text, "code" if '"' in text else "prose") for text in texts)])
    return Task(
        "text-classifier", "distilbert/distilbert-base-uncased", folder / "texts.csv", 16, ("--model.dropout=0",)
    )


def corpus(folder: Path) -> Task:
    (folder / "corpus.txt").write_text(" ".join(topics["specialnames"].split())[:60_000])
    return Task("gpt2", "distilbert/distilgpt2", folder / "corpus.txt", 4, ("--model.dropout=0",))


def require_close(what: str, found: Any, expected: Any) -> None:
    error = float((torch.as_tensor(found) - torch.as_tensor(expected)).abs().max())
    print(f"{what}: differs by at most {error:.1e}", flush=True)
    if not error <= TOLERANCE:
        raise SystemExit(f"found {found}, expected {expected}")


def check_losses(task: Task, programs: Path, root: Path) -> None:
    """Each update has two micro batches, so that batch norm sees the same on one device as on two."""
    half = Task(task.program, task.pretrained, task.data, task.batch // 2, task.flags)
    run(half.our_command(programs, root / "start", "--trainer.max_steps=0", f"--export={root / 'head'}"))
    start = root / "head" if (root / "head").is_file() else root / "head/model.safetensors"
    printed = run(half.peer_command("--accumulation=2", "--start", start)).output
    expected = last_line(printed)["losses"]
    layouts = {
        "one device": ["--strategy.gradient_accumulation=2"],
        "two replicas": ["--strategy.type=data_parallel", "--strategy.replicas=2"],
    }
    for name, flags in layouts.items():
        run(half.our_command(programs, root / name, *flags, f"--export={root / 'export'}"))
        with (root / name / "lightning_logs/version_0/metrics.csv").open() as file:
            losses = [float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]]
        require_close(f"{task.pretrained}, {STEPS} losses on {name}", losses, expected)


def check_export(task: Task, programs: Path, export: Path) -> None:
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

    text, root = "Python evaluates expressions from left to right.", export.parent
    if task.data.is_dir():
        source, picture = f"--data.dir={task.data}", min(task.data.glob("*/*.png"))
        if export.is_file():
            expected = json.loads(run([programs / "stock-resnet", export, picture]).output)["logits"]
        else:
            classifier = pipeline("image-classification", export)
            expected = classifier.model(**classifier.preprocess(str(picture))).logits[0].detach()
    else:
        (root / "input").write_text(text if task.program == "gpt2" else f"text\n{text}\n")
        source, ids = (
            f"--data.file={root / 'input'}",
            torch.tensor([AutoTokenizer.from_pretrained(export)(text).input_ids]),
        )
        kind = AutoModelForCausalLM if task.program == "gpt2" else AutoModelForSequenceClassification
        model, loading = kind.from_pretrained(export, output_loading_info=True)
        if loading["missing_keys"] or loading["unexpected_keys"]:
            raise SystemExit(f"transformers found {loading}")
        expected = model(ids).logits.flatten(0, -2)[-1].detach()
    output = root / "logits.safetensors"
    run([programs / task.program, "predict", f"--weights={export}", source, f"--predictions={output}"])
    require_close(f"{task.pretrained}, logits of the export", load_file(output)["predictions"][0], expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the models' names")
    args = parser.parse_args()
    programs = build()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        images = pictures(folder, 224, 80, 16, "timm/resnet18.a1_in1k")
        texts = table(folder)
        tasks = [
            images,
            texts,
            corpus(folder),
            replace(images, pretrained="microsoft/resnet-50", batch=8),
            replace(images, pretrained="google/vit-base-patch16-224", batch=4),
            replace(texts, pretrained="google-bert/bert-base-uncased", batch=8),
            replace(texts, pretrained="FacebookAI/roberta-base", batch=8),
        ]
        for task in [task for task in tasks if any(part in str(task.pretrained) for part in args.only)]:
            with tempfile.TemporaryDirectory(dir=folder) as root:
                check_losses(task, programs, Path(root))
                check_export(task, programs, Path(root) / "export")


if __name__ == "__main__":
    main()
