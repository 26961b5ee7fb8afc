"""Checks DPO, GRPO, `text-embedder` and further families on published models, and times the three beside peers.

It needs torch, transformers, peft, trl and sentence-transformers, and fetches its models from the hub. The data is the
functions of Python's standard library with their docstrings, and sums.
"""

import argparse
import ast
import json
import random
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

import post_training_peer as peer
from finetuning import require_close
from language import MODEL, ours, write_chats
from measure import KEEP_FREED_MEMORY, Contender, Timing, in_both_precisions, rate_in_last_line, rate_in_summary
from process import HERE, build

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
ENCODERS = [EMBEDDER, "answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"]
DECODERS = ["ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"]
LORA = [f"--model.lora.rank={peer.LORA_RANK}", "--data.max_new_tokens=0"]
# The peers' logits and attention scores are larger than what glibc otherwise keeps, and each new page costs a fault.
KEEP_ALL_MEMORY = KEEP_FREED_MEMORY | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Function:
    summary: str
    code: str


def functions() -> list[Function]:
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and len(node.body) > 1 and (text := ast.get_docstring(node)):
                node.body.pop(0)
                summary, code = " ".join(text.split("\n\n")[0].split()), ast.unparse(node)
                if len(summary) in range(30, 300) and len(code) in range(80, 700):
                    found[summary] = Function(summary, code)
    return random.Random(0).sample(list(found.values()), len(found))


def write(path: Path, rows: Rows) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turn(role: str, content: str) -> Rows:
    return [{"role": role, "content": content}]


def write_data(folder: Path) -> dict[str, Path]:
    """A function's own summary or code is preferred to the next one's."""
    every = functions()
    neighbours = list(zip(every, every[1:], strict=False))

    def preference(prompt: str, chosen: str, rejected: str) -> dict[str, Any]:
        return {
            "prompt": turn("user", prompt),
            "chosen": turn("assistant", chosen),
            "rejected": turn("assistant", rejected),
        }

    terms = random.Random(0).sample([(first, second) for first in range(1, 21) for second in range(1, 21)], 400)
    files = {
        "long prompts": [
            preference(f"What does this do?\n{own.code}", own.summary, other.summary) for own, other in neighbours
        ],
        "long answers": [
            preference(f"Write it in Python: {own.summary}", own.code, other.code) for own, other in neighbours
        ],
        "tasks": [{"prompt": turn("user", f"Write it in Python: {own.summary}")} for own in every],
        "sums": [{"prompt": f"What is {first} + {second}?", "answer": first + second} for first, second in terms],
        "search": [{"anchor": own.summary, "positive": own.code} for own in every],
    }
    return {name: write(folder / f"{name.replace(' ', '-')}.jsonl", rows) for name, rows in files.items()}


def compare_speed(programs: Path, files: dict[str, Path], timing: Timing, names: list[str]) -> None:
    grpo = [
        f"--model.grpo.num_generations={peer.GENERATIONS}",
        f"--model.grpo.max_completion_length={peer.COMPLETION_LENGTH}",
        f"--data.reward.pattern={peer.PATTERN}",
    ]
    for objective, data, batch_size in [
        ("dpo", "long prompts", 4),
        ("dpo", "long answers", 4),
        ("grpo", "tasks", 2),
        ("embedder", "search", 32),
    ]:
        if objective not in names:
            continue
        command: list[object] = [programs / "text-embedder"]
        if objective != "embedder":
            command = [programs / "language-model", f"--model.objective={objective}", *LORA, "--data.shuffle=false"]
        command += grpo if objective == "grpo" else []
        command += [f"--data.file={files[data]}", f"--data.batch_size={batch_size}", "--data.val_fraction=0"]
        command += [
            "--trainer.max_steps=100000",
            "--trainer.max_epochs=-1",
            f"--trainer.max_time={timing.seconds:.0f}s",
        ]
        contenders = in_both_precisions(Contender([*command, "--summary=summary.json"], rate_in_summary))
        script = [sys.executable, HERE / "post_training_peer.py", objective]
        script += [EMBEDDER if objective == "embedder" else MODEL, files[data]]
        theirs = [*script, "--batch-size", batch_size, "--seconds", timing.seconds]
        lean = [*contenders["ours, bf16"].command, "--strategy.recompute"]
        contenders["ours, bf16, recomputed"] = Contender(lean, rate_in_summary)
        lean = [*theirs, "--variant", "eager bf16", "--recompute"]
        contenders["PyTorch, bf16, recomputed, default malloc"] = Contender(lean, rate_in_last_line, warms_up=True)
        title = f"Rows of {objective} on {data}, {batch_size} at a time"
        timing.against_pytorch(title, contenders, theirs, KEEP_ALL_MEMORY)


def show_learning(programs: Path, folder: Path, files: dict[str, Path], names: list[str]) -> None:
    """The first figure is that of a run whose rate is 0."""
    language = [*LORA, "--model.lora.targets=[all-linear]", "--optimizer.lr=3e-4"]
    reward = [
        "--data.reward.answer=answer",
        r"--data.reward.pattern=(?<answer>\d+)",
        "--model.grpo.max_completion_length=12",
    ]
    runs = {
        "dpo": ("language-model", "long prompts", "val_reward_accuracy", ["--model.objective=dpo", *language]),
        "grpo": ("language-model", "sums", "val_reward", ["--model.objective=grpo", *language, *reward]),
        "embedder": ("text-embedder", "search", "val_ndcg_at_10", ["--data.val_fraction=0.3"]),
    }
    print("\n| Held out | Before | After | Seconds |\n|---|---:|---:|---:|")
    for name in names:
        program, data, metric, flags = runs[name]
        flags += [f"--data.file={files[data]}"]
        if name != "embedder":
            flags += ["--data.val_fraction=0.1", "--trainer.max_steps=80", "--trainer.val_check_interval=80"]
        unchanged = ["--optimizer.lr=0", "--trainer.max_steps=1", "--trainer.val_check_interval=1"]
        before = ours(programs / program, folder, *flags, *unchanged).summary["metrics"][metric]
        started = time.perf_counter()
        after = ours(programs / program, folder, *flags).summary["metrics"][metric]
        print(f"| {name}: `{metric}` | {before:.3f} | {after:.3f} | {time.perf_counter() - started:.0f} |", flush=True)


def check_embedders(program: Path, folder: Path, search: Path) -> None:
    """Each is tuned a little, and sentence-transformers reads its export."""
    rows = [json.loads(line) for line in search.read_text().splitlines()[:8]]
    texts = [
        *(row["anchor"] for row in rows),
        *(row["positive"] for row in rows),
        " Über 日本語 ",
        rows[0]["positive"] * 9,
    ]
    data, asked = write(folder / "eight.jsonl", rows), write(folder / "texts.jsonl", [{"text": text} for text in texts])
    adapter = [
        "--model.lora.rank=4",
        "--model.lora.targets=[query,value]",
        "--optimizer.lr=1e-2",
        "--export_as=adapter",
    ]
    for number, (model, more) in enumerate([*((model, []) for model in ENCODERS), (EMBEDDER, adapter)]):
        export, predictions = folder / f"embedder-{number}", folder / "embeddings.safetensors"
        flags = [f"--model.pretrained={model}", f"--data.file={data}", "--data.batch_size=4", "--data.val_fraction=0"]
        ours(program, folder, *flags, *more, f"--export={export}", "--trainer.enable_checkpointing=false")
        ours(
            program,
            folder,
            "predict",
            f"--model.pretrained={export}",
            f"--data.file={asked}",
            f"--predictions={predictions}",
        )
        found, expected = (
            load_file(predictions)["predictions"],
            SentenceTransformer(str(export)).encode(texts, convert_to_tensor=True),
        )
        largest = expected.abs().max()
        require_close(
            f"{model} {'with adapters ' * bool(more)}embeddings",
            (found / largest).tolist(),
            (expected / largest).tolist(),
        )


def check_decoders(program: Path, folder: Path) -> None:
    texts = [
        json.loads(line)["messages"][-1]["content"]
        for line in write_chats(folder / "chats.jsonl").read_text().splitlines()[:3]
    ]
    data = write(folder / "texts.jsonl", [{"text": text} for text in texts])
    for name in DECODERS:
        flags = [f"--model.pretrained={name}", "--model.base_format=bf16", f"--data.file={data}"]
        found = ours(program, folder, "test", *flags).summary["metrics"]["test_loss"]
        model, tokenizer = (
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
            AutoTokenizer.from_pretrained(name),
        )
        losses = []
        for text in texts:
            ids = torch.tensor([*tokenizer(text).input_ids, tokenizer.eos_token_id])
            with torch.no_grad():
                logits = model(ids[None], use_cache=False).logits[0, :-1]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
        require_close(f"loss of {name}", found, torch.cat(losses).mean().item())


def main() -> None:
    parts, objectives = ["checks", "learning", "speed"], ["dpo", "grpo", "embedder"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--objectives", nargs="+", choices=objectives, default=objectives)
    Timing.add_arguments(parser, seconds=120)
    args = parser.parse_args()
    programs = build()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = write_data(folder)
        if "checks" in args.only:
            check_embedders(programs / "text-embedder", folder, files["search"])
            check_decoders(programs / "language-model", folder)
        if "learning" in args.only:
            show_learning(programs, folder, files, args.objectives)
        if "speed" in args.only:
            compare_speed(programs, files, Timing(args.seconds, args.rounds, args.variants), args.objectives)


if __name__ == "__main__":
    main()
