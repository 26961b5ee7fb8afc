"""Checks that each example program reports on CUDA what it reports on the CPU.

Usage: check_programs.py FOLDER [PROGRAM...], with the programs in FOLDER built with the `cuda` feature.
"""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures" / "pretrained"
# SGD, since Adam magnifies rounding.
SHORT = (
    "--optimizer.type=sgd --optimizer.lr=0.01 --trainer.max_steps=2 --trainer.val_check_interval=2 "
    "--trainer.limit_val_batches=2 --trainer.num_sanity_val_steps=0 --summary=summary.json"
)


@dataclass(frozen=True)
class Case:
    program: str
    arguments: str
    # Those of the stand-in's two devices that the program sees.
    devices: str = "0,1"


CASES = [
    Case("fashion-mnist", "--data.sample --export=tuned", devices="0"),
    Case("gan", "--data.sample --data.batch_size=2 --trainer.limit_val_batches=0"),
    Case("clip", "--data.sample --model.image.width=8 --model.text.width=8 --data.batch_size=2"),
    Case("mae", "--data.sample --model.encoder.width=8 --data.batch_size=2 --strategy.type=single_device"),
    Case("image-classifier", "--data.dir=pictures --data.batch_size=4 --model.width=2 --model.preprocessing.size=64"),
    Case("text-classifier", "--model.pretrained=distilbert --data.file=reviews.csv --data.batch_size=2 --export=tuned"),
    Case(
        "gpt2", "--model.pretrained=gpt2 --data.file=lines.txt --data.block_size=16 --model.lora.rank=2 --export=tuned"
    ),
    Case(
        "language-model",
        "--model.pretrained=models/llama --model.lora.rank=2 --model.base_format=q8 --data.file=models/chats.jsonl "
        "--data.pack --data.max_length=104 --data.max_new_tokens=2 --export=tuned --export_as=gguf",
    ),
    Case(
        "language-model",
        "--model.pretrained=models/llama --model.lora.rank=2 --model.added_tokens=[日本] "
        "--data.file=models/chats.jsonl --data.max_new_tokens=2 --export=tuned",
    ),
]


def stock(folder: Path) -> None:
    for fixture in [*FIXTURES.iterdir(), FIXTURES.parent / "models"]:
        (folder / fixture.name).symlink_to(fixture)
    rng = random.Random(0)
    for name in ["dark", "light"]:
        (folder / "pictures" / name).mkdir(parents=True)
        for number in range(10):
            (folder / "pictures" / name / f"{number}.ppm").write_bytes(b"P6 8 8 255\n" + rng.randbytes(8 * 8 * 3))


def metrics(programs: Path, case: Case, accelerator: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        stock(Path(folder))
        arguments = f"{SHORT} {case.arguments} --trainer.accelerator={accelerator}".split()
        variables = {**os.environ, "CUDA_VISIBLE_DEVICES": case.devices}
        command = [str(programs / case.program), *arguments]
        process = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if process.returncode != 0:
            sys.exit(f"{case.program} fails on {accelerator}:\n{process.stderr}")
        found: dict[str, float] = json.loads((Path(folder) / "summary.json").read_text())["metrics"]
        return found


def differences(programs: Path, case: Case) -> list[str]:
    expected = metrics(programs, case, "cpu")
    found = metrics(programs, case, "cuda")
    losses = [name for name in expected if "loss" in name]
    if not losses:
        return [f"{case.program} reports no loss"]
    return [
        f"{case.program} has a {name} of {found[name]} on CUDA, and {expected[name]} on the CPU"
        for name in losses
        if not math.isclose(found[name], expected[name], rel_tol=1e-3)
    ]


def main() -> None:
    programs = Path(sys.argv[1]).resolve()
    cases = [case for case in CASES if case.program in sys.argv[2:]] or CASES
    with ThreadPoolExecutor(2) as pool:
        problems = [problem for found in pool.map(lambda case: differences(programs, case), cases) for problem in found]
    if problems:
        sys.exit("\n".join(problems))
    print(f"The losses are the CPU's in {', '.join(sorted({case.program for case in cases}))}.")


if __name__ == "__main__":
    main()
