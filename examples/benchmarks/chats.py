"""Times how `language-model` reads chats and answers them, beside TRL and transformers, and how that grows.

It needs torch, transformers, trl and datasets, and fetches SmolLM2 from the hub. Reading is timed as a whole process
of one update, with SmolLM2's tokenizer and a tiny model, so that little else counts.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

from process import HERE, build, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = " ".join(topics.values()).split()
NEW_TOKENS = 32


def write_chats(path: Path, rows: int, exchanges: int = 2, words: int = 40) -> Path:
    """Of passages of Python's manual."""
    draw = random.Random(0)

    def passage() -> str:
        start = draw.randrange(len(WORDS))
        return " ".join(WORDS[(start + place) % len(WORDS)] for place in range(words))

    with path.open("w") as file:
        for _ in range(rows):
            messages = [{"role": role, "content": passage()} for role in ["user", "assistant"] * exchanges]
            file.write(json.dumps({"messages": messages}) + "\n")
    return path


def timed(command: Sequence[object]) -> str:
    """The cells of a table for its seconds and its peak memory."""
    started = time.perf_counter()
    finished = run(command)
    return f"{time.perf_counter() - started:.2f} | {finished.peak_mib:,.0f}"


def peer(*arguments: object) -> list[object]:
    return [sys.executable, HERE / "chats_peer.py", *arguments]


def one_update(program: Path, folder: Path, data: Path, *flags: str) -> list[object]:
    brief = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0", "--data.max_new_tokens=0"]
    places = [f"--model.pretrained={folder / 'tiny'}", f"--data.file={data}", f"--trainer.root_dir={folder / 'runs'}"]
    return [program, *places, *brief, "--data.overlong=truncate", "--data.max_length=512", *flags]


def compare_reading(program: Path, folder: Path) -> None:
    print("\n| Chats | Reader | Seconds | Peak MiB |\n|---:|---|---:|---:|")
    for rows in [100, 20_000]:
        data = write_chats(folder / f"{rows}.jsonl", rows)
        for visit in ["first start", "second start"]:
            print(f"| {rows:,} | TRL, {visit} | {timed(peer('fit', folder / 'tiny', data, folder / 'cache'))} |")
            print(f"| {rows:,} | ours, {visit} | {timed(one_update(program, folder, data))} |", flush=True)


def show_growth(program: Path, folder: Path) -> None:
    trl = find_spec("trl")
    assert trl is not None and trl.origin is not None, "trl is not installed"
    qwen3 = f"--model.chat_template={Path(trl.origin).parent / 'chat_templates/qwen3.jinja'}"
    print("\n| Chats | Exchanges in each | Words in a message | MB | Seconds | Peak MiB |\n" + "|---:" * 6 + "|")
    shapes = [(20_000, 2, 40), (200_000, 2, 40), (20, 1_000, 10), (20, 10_000, 10), (20, 1, 50_000), (20, 1, 500_000)]
    for rows, exchanges, words in shapes:
        data = write_chats(folder / "grown.jsonl", rows, exchanges, words)
        if words > 1_000:
            # The question must leave room for the answer.
            chats = [json.loads(line)["messages"][1:] for line in data.open()]
            lines = [json.dumps({"messages": [{"role": "user", "content": "Go on."}, *chat]}) for chat in chats]
            data.write_text("\n".join(lines))
        cells = timed(one_update(program, folder, data, qwen3))
        print(f"| {rows:,} | {exchanges:,} | {words:,} | {data.stat().st_size / 1e6:.0f} | {cells} |", flush=True)
        shutil.rmtree(folder / "runs")


def compare_answering(program: Path, folder: Path) -> None:
    print(f"\n| Questions, answered with {NEW_TOKENS} tokens | Writer | Seconds | Peak MiB |\n|---:|---|---:|---:|")
    for rows in [1, 32]:
        data = write_chats(folder / "questions.jsonl", rows, exchanges=1, words=20)
        ours, theirs = folder / "ours.jsonl", folder / "theirs.jsonl"
        flags = [f"--data.file={data}", f"--predictions={ours}", f"--data.max_new_tokens={NEW_TOKENS}"]
        for dtype in ["bfloat16", "float32"]:
            print(
                f"| {rows} | transformers, {dtype} | {timed(peer('answer', MODEL, data, theirs, dtype, NEW_TOKENS))} |"
            )
        print(f"| {rows} | ours | {timed([program, 'predict', *flags, '--data.batch_size=16'])} |", flush=True)
        found, expected = ([json.loads(line)["completion"] for line in path.open()] for path in [ours, theirs])
        if found != expected:
            raise SystemExit(f"we wrote {found}, and transformers {expected}")


def main() -> None:
    parts = {"reading": compare_reading, "growth": show_growth, "answering": compare_answering}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    program = build() / "language-model"
    with tempfile.TemporaryDirectory() as name:
        run(peer("tiny", MODEL, Path(name) / "tiny"))
        for part in args.only:
            parts[part](program, Path(name))


if __name__ == "__main__":
    main()
