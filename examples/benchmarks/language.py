"""Checks `language-model` on SmolLM2 against transformers, peft and llama.cpp, and times it beside the first two.

It needs torch, transformers and peft, and llama.cpp's `llama-simple` on the path. It fetches the model from the hub.
"""

import argparse
import csv
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetuning import STEPS, require_close
from language_peer import job, read_samples
from measure import Contender, Timing, last_line, rate_in_summary
from process import HERE, build, build_bench, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 514
SHORT_LENGTH = 128
PLAIN = (
    "--data.shuffle=false --data.val_fraction=0 --data.max_new_tokens=0 --optimizer.weight_decay=0 "
    f"--scheduler.type=constant --trainer.gradient_clip_val=0 --trainer.max_steps={STEPS} --trainer.log_every_n_steps=1"
).split()


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, Any]
    logs: Path


def ours(program: Path, folder: Path, *flags: object) -> Outcome:
    root = Path(tempfile.mkdtemp(dir=folder))
    run([program, *flags, f"--trainer.root_dir={root}", f"--summary={root / 'summary.json'}"])
    return Outcome(json.loads((root / "summary.json").read_text()), root / "lightning_logs/version_0")


def peer_command(*flags: object) -> list[object]:
    return [sys.executable, HERE / "language_peer.py", MODEL, *flags]


def load(source: object) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def write_chats(path: Path, first_topic: int = 0) -> Path:
    """Questions about Python's manual, in one or two turns, and some with a system message."""
    with path.open("w") as file:
        for number, topic in enumerate(sorted(topics)[first_topic : first_topic + 12]):
            paragraphs = [" ".join(part.split())[:200] for part in topics[topic].split("\n\n") if len(part) > 80]
            messages = [{"role": "system", "content": "Quote the manual."}] * (number % 3 == 0)
            for question, answer in zip([f"What about “{topic}”?", "And?"][: 1 + number % 2], paragraphs, strict=False):
                messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages}) + "\n")
    return path


def require_equal(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise SystemExit(f"{what}: found {found!r}, expected {expected!r}")
    print(f"{what}: the same", flush=True)


def check_training(program: Path, folder: Path, chats: Path) -> Path:
    """Goes on from an adapter of peft's, and returns the trained one."""
    printed = run([build_bench("tokens"), MODEL, chats]).output
    expected = read_samples(AutoTokenizer.from_pretrained(MODEL), chats, LENGTH)
    require_equal("tokens and masks", [json.loads(line) for line in printed.splitlines()], expected)

    torch.manual_seed(0)
    get_peft_model(load(MODEL), LoraConfig(r=8, lora_alpha=16)).save_pretrained(folder / "start")
    flags = [f"--model.pretrained={folder / 'start'}", f"--data.file={chats}", "--optimizer.lr=2e-3", *PLAIN]
    outcome = ours(program, folder, *flags, f"--export={folder / 'adapter'}", "--export_as=adapter")
    with (outcome.logs / "metrics.csv").open() as file:
        losses = [float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]]
    printed = run(peer_command(chats, "--adapter", folder / "start", "--lr=2e-3")).output
    require_close(f"{STEPS} losses", losses, last_line(printed)["losses"])
    return folder / "adapter"


def check_exports(program: Path, folder: Path, chats: Path, adapter: Path) -> None:
    source = f"--model.pretrained={adapter}"
    tested = ours(program, folder, "test", source, f"--data.file={chats}").summary["metrics"]["test_loss"]
    prompt = "The history of the Python language began"
    for name, kind in [("merged", "merged"), ("model.gguf", "gguf")]:
        flags = [f"--data.prompt={prompt}", "--data.chat=false", "--data.max_new_tokens=32"]
        flags += [f"--predictions={folder / 'written.safetensors'}", f"--export={folder / name}", f"--export_as={kind}"]
        ours(program, folder, "predict", f"--weights={adapter}", *flags)
    written = load_file(folder / "written.safetensors")["predictions"][0].tolist()

    tokenizer = AutoTokenizer.from_pretrained(folder / "merged")
    ids = tokenizer(prompt, return_tensors="pt")
    for name, model in {
        "peft": PeftModel.from_pretrained(load(MODEL), adapter),
        "transformers": load(folder / "merged"),
    }.items():
        with torch.no_grad():
            require_close(f"loss in {name}", tested, job(model, read_samples(tokenizer, chats, LENGTH))[1]())
        theirs = model.generate(**ids, max_new_tokens=32, do_sample=False)[0, ids.input_ids.shape[1] :]
        require_equal(f"32 tokens from {name}", written, theirs.tolist())
    continued = run(["llama-simple", "-m", folder / "model.gguf", "-n", 32, prompt]).output
    require_equal("32 tokens from llama.cpp", (prompt + tokenizer.decode(written, True)).strip(), continued.strip())


def compare_speed(program: Path, text: Path, length: int, timing: Timing) -> None:
    flags = ["--model.lora.rank=8", f"--data.file={text}", f"--data.max_length={length}", *PLAIN]
    flags += ["--trainer.max_steps=100000", "--trainer.max_epochs=-1", f"--trainer.max_time={timing.seconds:.0f}s"]

    def contender(*more: str) -> Contender:
        command = [program, *flags, *more, "--summary=summary.json"]
        return Contender(command, lambda output, folder: length * rate_in_summary(output, folder))

    bf16 = "--trainer.precision=bf16-mixed"
    contenders = {"ours, f32": contender(), "ours, bf16": contender(bf16)}
    if length == LENGTH:
        contenders["ours, bf16, recomputing"] = contender(bf16, "--strategy.recompute")
        contenders["the same in bf16 with `q4`"] = contender(bf16, "--strategy.recompute", "--model.base_format=q4")
    peer = peer_command(text, "--length", length, "--seconds", timing.seconds)
    timing.against_pytorch(f"Tokens, at 2 × {length}", contenders, peer)


def compare_precisions(program: Path, folder: Path, text: Path) -> None:
    print("\n| Validation loss after 100 updates | Seed 0 | Seed 1 |\n|---|---:|---:|")
    flags = ["--model.lora.rank=8", f"--data.file={text}", "--data.max_length=128", "--data.val_fraction=0.2"]
    flags += ["--trainer.max_steps=100", "--trainer.max_epochs=-1", "--optimizer.lr=1e-3", "--data.max_new_tokens=0"]
    flags += ["--trainer.val_check_interval=100", "--trainer.check_val_every_n_epoch=null"]
    for precision in ["32", "bf16-mixed"]:
        runs = [
            ours(program, folder, *flags, f"--trainer.precision={precision}", f"--trainer.seed={seed}")
            for seed in (0, 1)
        ]
        print(f"| `{precision}` |", *(f"{each.summary['metrics']['val_loss']:.4f} |" for each in runs))


def compare_formats(program: Path, folder: Path, text: Path) -> None:
    print("\n| `base_format` | Loss as published | After 20 updates of LoRA |\n|---|---:|---:|")
    for name in ["auto", "q8", "q4"]:
        flags = [
            f"--model.base_format={name}",
            f"--data.file={text}",
            "--data.max_length=128",
            "--data.val_fraction=0.2",
        ]
        # `validate` would score the whole text, and not the part that `fit` holds out.
        unchanged = ["--optimizer.lr=0", "--trainer.max_steps=1", "--trainer.val_check_interval=1"]
        before = ours(program, folder, *flags, "--model.lora.rank=8", *unchanged)
        after = ours(
            program,
            folder,
            *flags,
            "--model.lora.rank=8",
            "--optimizer.lr=2e-3",
            "--trainer.max_steps=20",
            "--trainer.val_check_interval=20",
        )
        print(
            f"| `{name}` | {before.summary['metrics']['val_loss']:.3f} | {after.summary['metrics']['val_loss']:.3f} |"
        )


def main() -> None:
    parts = ["checks", "speed", "precisions", "formats"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    Timing.add_arguments(parser, seconds=60)
    args = parser.parse_args()
    program = build() / "language-model"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text = folder / "manual.txt"
        text.write_text(" ".join(topics["specialnames"].split())[:60_000])
        if "checks" in args.only:
            chats = write_chats(folder / "chats.jsonl")
            unseen = write_chats(folder / "unseen.jsonl", first_topic=12)
            check_exports(program, folder, unseen, check_training(program, folder, chats))
        if "speed" in args.only:
            for length in (LENGTH, SHORT_LENGTH):
                compare_speed(program, text, length, Timing(args.seconds, args.rounds, args.variants))
        if "precisions" in args.only:
            compare_precisions(program, folder, text)
        if "formats" in args.only:
            compare_formats(program, folder, text)


if __name__ == "__main__":
    main()
