"""LoRA on a language model with transformers and peft, in f32. Prints one JSON line."""

import argparse
import json
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetuning_peer import Job, train
from measure import wait_for_turn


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


def job(model: nn.Module, samples: list[dict[str, list[Any]]]) -> Job:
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
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    model = AutoModelForCausalLM.from_pretrained(args.pretrained, dtype=torch.float32)
    if args.adapter:
        model = PeftModel.from_pretrained(model, args.adapter, is_trainable=True)
    else:
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16))
    samples = read_samples(AutoTokenizer.from_pretrained(args.pretrained), args.data, args.length)
    jobs = list(map(partial(job, model), (samples[at : at + args.batch] for at in range(0, len(samples), args.batch))))
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=0, fused=True)
    wait_for_turn()
    started = time.perf_counter()
    losses = list(islice(train(optimizer, jobs, 1), args.steps))
    rate = args.steps * args.batch / (time.perf_counter() - started)
    print("\n" + json.dumps({"losses": losses, "samples_per_s": rate}))


if __name__ == "__main__":
    main()
