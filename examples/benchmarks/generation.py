"""Tokens per second of writing text with SmolLM2, beside transformers and llama.cpp.

Each contender continues prompts of 16 tokens by 64 again and again, with the likeliest token. It needs torch and
transformers, and llama.cpp's `llama-quantize` and `llama-batched-bench` on the path. Build those for your processor:
conda-forge's use no AVX, and are up to twenty times slower.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measure import KEEP_FREED_MEMORY, Contender, in_turns, last_line, printed_rate, report
from process import build, build_bench, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 16, 64
FORMATS = {"bf16": "BF16", "q8": "Q8_0", "q4": "Q4_0"}


def time_transformers(dtype: str, batch: int, seconds: float) -> float:
    import torch
    from transformers import AutoModelForCausalLM

    from variants import steps_per_second

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    ids = torch.arange(100, 100 + batch * PROMPT_TOKENS).view(batch, PROMPT_TOKENS)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return batch * NEW_TOKENS * steps_per_second(lambda: model.generate(ids, do_sample=False, **lengths), seconds, 1)


def llama_cpp(file: Path, batch: int, repeats: int) -> Contender:
    def rate(output: str, _: Path) -> float:
        runs = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        return len(runs) * batch * NEW_TOKENS / sum(each["t"] for each in runs)

    sizes = ["-npp", PROMPT_TOKENS, "-ntg", NEW_TOKENS, "-npl", ",".join([str(batch)] * repeats), "-c", 2048]
    return Contender(["llama-batched-bench", "-m", file, *sizes, "--output-format", "jsonl"], rate)


def gguf_files(folder: Path) -> dict[str, Path]:
    whole = folder / "model.gguf"
    flags = [f"--weights={MODEL}", "--data.prompt=A", "--data.max_new_tokens=1", f"--trainer.root_dir={folder}"]
    flags += [f"--predictions={folder / 'unused.csv'}", f"--export={whole}", "--export_as=gguf"]
    run([build() / "language-model", "predict", *flags])
    for name, kind in FORMATS.items():
        run(["llama-quantize", whole, folder / name, kind])
    return {name: folder / name for name in FORMATS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of a round, which its contenders share")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", nargs=2, metavar=("DTYPE", "BATCH"), help="only times transformers")
    args = parser.parse_args()
    if args.peer:
        return print(f"\n{time_transformers(args.peer[0], int(args.peer[1]), args.seconds)}")
    program = build_bench("generation")
    with tempfile.TemporaryDirectory() as folder:
        files = gguf_files(Path(folder))
        for batch in (1, 8):
            peers = {}
            for dtype in ("bfloat16", "float32"):
                command = [sys.executable, __file__, "--seconds", args.seconds, "--peer", dtype, batch]
                peers[f"transformers, {dtype}"] = Contender(
                    command, lambda out, _: last_line(out), True, KEEP_FREED_MEMORY
                )
            others = {}
            for name, file in files.items():
                words = [MODEL, name, batch, PROMPT_TOKENS, NEW_TOKENS, args.seconds]
                others[f"ours, {name}"] = Contender([program, *words], printed_rate)
                others[f"llama.cpp, {name}"] = llama_cpp(file, batch, repeats=4)
            report(f"Batch {batch}", [in_turns(peers | others) for _ in range(args.rounds)], list(peers))


if __name__ == "__main__":
    main()
