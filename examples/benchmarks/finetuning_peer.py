"""The three fine-tuning programs in PyTorch, without dropout or augmentation.

It prints one JSON line: its losses or, given `--seconds`, its speed.
"""

import argparse
import csv
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from measure import VARIANTS
from variants import Variant, steps_per_second

# A micro batch: its weight in the update, and what computes its mean loss.
Job = tuple[int, Callable[[], Tensor]]


def load_head(model: nn.Module, start: Path | None, layers: tuple[str, ...]) -> None:
    """A new head is random, so both sides take the same one."""
    from safetensors.torch import load_file

    if start:
        model.load_state_dict({k: v for k, v in load_file(start).items() if k.startswith(layers)}, strict=False)


def picture_model(args: argparse.Namespace, classes: int) -> nn.Module:
    if args.pretrained and not args.pretrained.startswith("timm/"):
        from transformers import AutoModelForImageClassification as Auto

        return Auto.from_pretrained(args.pretrained, num_labels=classes, ignore_mismatched_sizes=True)
    import timm

    name = f"hf-hub:{args.pretrained}" if args.pretrained else "resnet18"
    return timm.create_model(name, pretrained=bool(args.pretrained), num_classes=classes)


def image_classifier(args: argparse.Namespace) -> tuple[nn.Module, list[Job]]:
    from torchvision import datasets, transforms

    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    folder = datasets.ImageFolder(args.data, transforms.Compose([transforms.ToTensor(), normalize]))
    model = picture_model(args, len(folder.classes))
    load_head(model, args.start, ("fc.", "classifier."))
    model = model.to(memory_format=torch.channels_last)

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        output = model(images.contiguous(memory_format=torch.channels_last))
        return F.cross_entropy(getattr(output, "logits", output), labels)

    return model, [(len(y), partial(loss, x, y)) for x, y in torch.utils.data.DataLoader(folder, args.batch)]


def text_classifier(args: argparse.Namespace) -> tuple[nn.Module, list[Job]]:
    from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

    with args.data.open(newline="") as table:
        rows = list(csv.DictReader(table))
    classes, tokenizer = sorted({row["label"] for row in rows}), AutoTokenizer.from_pretrained(args.pretrained)
    config = AutoConfig.from_pretrained(args.pretrained, num_labels=len(classes))
    config.update({key: 0.0 for key in config.to_dict() if "dropout" in key})
    model = AutoModelForSequenceClassification.from_pretrained(args.pretrained, config=config)
    load_head(model, args.start, ("pre_classifier.", "classifier."))

    def job(batch: list[dict[str, str]]) -> Job:
        tokens = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        labels = torch.tensor([classes.index(row["label"]) for row in batch])
        return len(batch), lambda: F.cross_entropy(model(tokens.input_ids, tokens.attention_mask).logits, labels)

    return model, [job(rows[first : first + args.batch]) for first in range(0, len(rows), args.batch)]


def gpt2(args: argparse.Namespace) -> tuple[nn.Module, list[Job]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.pretrained)
    model = AutoModelForCausalLM.from_pretrained(args.pretrained, embd_pdrop=0.0, attn_pdrop=0.0, resid_pdrop=0.0)
    if args.by_line:
        texts = [[*tokenizer(line).input_ids, tokenizer.eos_token_id] for line in args.data.read_text().splitlines()]
    else:
        ids = tokenizer(args.data.read_text()).input_ids
        texts = [ids[first : first + args.block + 1] for first in range(0, len(ids) - 1, args.block)]

    def job(batch: list[list[int]]) -> Job:
        ids = nn.utils.rnn.pad_sequence([torch.tensor(text) for text in batch], batch_first=True, padding_value=-100)
        inputs, targets = ids[:, :-1].clamp(min=0), ids[:, 1:].flatten()
        tokens = int((targets >= 0).sum())
        return tokens, lambda: F.cross_entropy(model(inputs, use_cache=False).logits.flatten(0, 1), targets)

    return model, [job(texts[first : first + args.batch]) for first in range(0, len(texts), args.batch)]


PROGRAMS = {"image-classifier": image_classifier, "text-classifier": text_classifier, "gpt2": gpt2}


def train(optimizer: torch.optim.Optimizer, jobs: list[Job], accumulation: int) -> Iterator[float]:
    """The loss of each update."""
    stream = cycle(jobs)
    while True:
        window, total = list(islice(stream, accumulation)), 0.0
        optimizer.zero_grad()
        for weight, compute in window:
            loss = compute() * (weight / sum(weight for weight, _ in window))
            loss.backward()
            total += loss.item()
        optimizer.step()
        yield total


def print_outcome(updates: Iterator[float], args: argparse.Namespace, samples_per_update: int) -> None:
    if args.seconds:
        rate = samples_per_update * steps_per_second(partial(next, updates), args.seconds, warmup_steps=1)
        print("\n" + json.dumps({"samples_per_s": rate}))
    else:
        print("\n" + json.dumps({"losses": list(islice(updates, args.steps))}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pretrained")
    parser.add_argument("--start", type=Path, help="a safetensors file with the new head")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--block", type=int, default=128)
    parser.add_argument("--by-line", action="store_true")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--variant", choices=VARIANTS, default=VARIANTS[0])
    args = parser.parse_args()
    model, jobs = PROGRAMS[args.program](args)
    model.forward = Variant(args.variant).forward(model.forward)
    optimizer = torch.optim.AdamW(model.train().parameters(), args.lr, weight_decay=0, fused=True)
    # A last, shorter batch would be compiled anew.
    updates = train(optimizer, jobs[:-1] if args.seconds else jobs, args.accumulation)
    print_outcome(updates, args, args.accumulation * args.batch)


if __name__ == "__main__":
    main()
