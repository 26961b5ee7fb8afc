"""LoRA on a language model with transformers and peft.

It prints one JSON line: its losses or, given `--seconds`, its speed.
In bf16 it does what TRL does by default: the base is in bf16 under autocast, and the adapters are in f32.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetuning_peer import Job, print_outcome, train
from measure import VARIANTS
from variants import Variant


def chat_sample(tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, list[Any]]:
    """An answer's tokens are those after the prompt for it, up to the token that ends its turn."""
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    counts = [False] * len(ids)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)["input_ids"])
            end = ids.index(tokenizer.eos_token_id, start) + 1
            counts[start:end] = [True] * (end - start)
    return {"ids": ids, "counts": counts}


def read_samples(tokenizer: Any, path: Path, length: int) -> list[dict[str, list[Any]]]:
    if path.suffix == ".jsonl":
        return [chat_sample(tokenizer, json.loads(line)["messages"]) for line in path.read_text().splitlines()]
    ids = tokenizer(path.read_text()).input_ids
    return [{"ids": ids[at : at + length], "counts": [True] * length} for at in range(0, len(ids) - length, length)]


def job(model: Callable[..., Any], samples: list[dict[str, list[Any]]]) -> Job:
    def padded(key: str) -> Tensor:
        return nn.utils.rnn.pad_sequence([torch.tensor(sample[key]) for sample in samples], batch_first=True)

    ids = padded("ids")
    labels = ids.masked_fill(~padded("counts"), -100)
    return int((labels[:, 1:] >= 0).sum()), lambda: model(ids, labels=labels, use_cache=False).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pretrained")
    parser.add_argument("data", type=Path)
    parser.add_argument("--adapter", type=Path, help="to start from")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=514)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--variant", choices=VARIANTS, default=VARIANTS[0])
    args = parser.parse_args()
    variant = Variant(args.variant)
    dtype = torch.bfloat16 if variant.is_bf16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.pretrained, dtype=dtype)
    if args.adapter:
        model = PeftModel.from_pretrained(model, args.adapter, is_trainable=True)
    else:
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16))
    samples = read_samples(AutoTokenizer.from_pretrained(args.pretrained), args.data, args.length)
    # A batch of another size would be compiled anew.
    batches = (samples[at : at + args.batch] for at in range(0, len(samples) - args.batch + 1, args.batch))
    jobs = list(map(partial(job, variant.forward(model)), batches))
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    updates = train(torch.optim.AdamW(trained, args.lr, weight_decay=0, fused=True), jobs, 1)
    print_outcome(updates, args, args.batch * args.length)


if __name__ == "__main__":
    main()
