"""The stages of `stages.py` in Python: Lightning for the `cnn`, and bare loops for published models.

It prints one JSON line with seconds. Imports come before the first clock starts. Files go to the current folder.
"""

import argparse
import csv
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workloads import Cnn, fashion_mnist

# As in stages.rs.
REPEAT_SECONDS = 0.5
ROWS_IN_BATCH = 256

CHECKPOINT = "peer.ckpt"
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def least_seconds(call: Callable[[], object]) -> float:
    times = [seconds(call)]
    while sum(times) < REPEAT_SECONDS:
        times.append(seconds(call))
    return min(times)


class Peer:
    """A model with its data. By default it trains and saves in a bare loop."""

    model: Any

    def __init__(self, batch: int) -> None:
        self.batch = batch

    def load(self, source: Path) -> None:
        raise NotImplementedError

    def losses(self, data: Path) -> Iterator[tuple[int, Tensor]]:
        """The size and the mean loss of each batch."""
        raise NotImplementedError

    def predict(self, data: Path) -> Tensor:
        raise NotImplementedError

    def export(self, folder: str) -> None:
        self.model.save_pretrained(folder)

    def use(self, dtype: torch.dtype) -> None:
        """Weights in bf16 are faster than autocast, which converts them at each call."""
        self.model.to(dtype)

    def update(self, source: Path, data: Path, is_resumed: bool) -> None:
        self.load_to_train(source, data)
        self.optimizer = torch.optim.AdamW(self.model.train().parameters(), 5e-5, fused=True)
        if is_resumed:
            saved = torch.load(CHECKPOINT, mmap=True)
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
        next(self.losses(data))[1].backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()

    def load_to_train(self, source: Path, data: Path) -> None:
        self.load(source)

    def save(self) -> None:
        torch.save({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}, CHECKPOINT)

    def validate(self, data: Path) -> float:
        losses = list(self.losses(data))
        return sum(size * loss.item() for size, loss in losses) / sum(size for size, _ in losses)


class Pictures(Peer):
    def __init__(self, batch: int) -> None:
        import transformers
        from torchvision import datasets, transforms

        super().__init__(batch)
        for family in ["resnet", "vit"]:
            import_module(f"transformers.models.{family}.modeling_{family}")
        normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.folder = partial(
            datasets.ImageFolder, transform=transforms.Compose([transforms.ToTensor(), normalize]), allow_empty=True
        )
        self.auto = transformers.AutoModelForImageClassification

    def load(self, source: Path, **head: Any) -> None:
        self.model = self.auto.from_pretrained(source, **head).to(memory_format=torch.channels_last)

    def load_to_train(self, source: Path, data: Path) -> None:
        self.load(source, num_labels=len(self.folder(data).classes), ignore_mismatched_sizes=True)

    def logits(self, data: Path) -> Iterator[tuple[Tensor, Tensor]]:
        for images, labels in torch.utils.data.DataLoader(self.folder(data), self.batch):
            yield self.model(images.to(self.model.dtype, memory_format=torch.channels_last)).logits.float(), labels

    def losses(self, data: Path) -> Iterator[tuple[int, Tensor]]:
        return ((len(labels), F.cross_entropy(logits, labels)) for logits, labels in self.logits(data))

    def predict(self, data: Path) -> Tensor:
        return torch.cat([logits for logits, _ in self.logits(data)])


def batches_of_rows(table: Path, size: int) -> list[dict[str, list[str]]]:
    """Each has the cells of each column."""
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [{key: [row[key] for row in rows[at : at + size]] for key in rows[0]} for at in range(0, len(rows), size)]


class Texts(Peer):
    CLASSES = ["code", "prose"]

    def __init__(self, batch: int) -> None:
        from transformers import RobertaForSequenceClassification, RobertaTokenizer

        super().__init__(batch)
        self.model_class, self.tokenizer_class = RobertaForSequenceClassification, RobertaTokenizer

    def load(self, source: Path) -> None:
        self.model, self.source, self.loaded_tokenizer = self.model_class.from_pretrained(source), source, None

    @property
    def tokenizer(self) -> Any:
        """Loading it is no part of loading weights."""
        self.loaded_tokenizer = self.loaded_tokenizer or self.tokenizer_class.from_pretrained(self.source)
        return self.loaded_tokenizer

    def export(self, folder: str) -> None:
        super().export(folder)
        self.tokenizer.save_pretrained(folder)

    def logits(self, texts: list[str]) -> Tensor:
        return self.model(**self.tokenizer(texts, padding=True, return_tensors="pt")).logits.float()

    def losses(self, data: Path) -> Iterator[tuple[int, Tensor]]:
        for batch in batches_of_rows(data, self.batch):
            labels = torch.tensor([self.CLASSES.index(label) for label in batch["label"]])
            yield len(labels), F.cross_entropy(self.logits(batch["text"]), labels)

    def predict(self, data: Path) -> Tensor:
        return torch.cat([self.logits(batch["text"]) for batch in batches_of_rows(data, self.batch)])


class Embedder(Peer):
    def __init__(self, batch: int) -> None:
        from sentence_transformers import SentenceTransformer

        super().__init__(batch)
        import_module("transformers.models.bert.modeling_bert")
        self.model_class = SentenceTransformer

    def load(self, source: Path) -> None:
        self.model = self.model_class(str(source), device="cpu").eval()

    def losses(self, data: Path) -> Iterator[tuple[int, Tensor]]:
        for batch in batches_of_rows(data, self.batch):
            columns = [self.model(self.model.preprocess(batch[key])) for key in ["anchor", "positive"]]
            anchors, positives = (column["sentence_embedding"].float() for column in columns)
            yield len(anchors), F.cross_entropy(20 * anchors @ positives.T, torch.arange(len(anchors)))

    def predict(self, data: Path) -> Tensor:
        texts = [text for batch in batches_of_rows(data, self.batch) for text in batch["anchor"]]
        return self.model.encode(texts, batch_size=self.batch, convert_to_tensor=True)


class Lightning(Peer):
    """Its `data` is the name of a split of Fashion-MNIST, or `one` for the first test image."""

    def __init__(self, batch: int) -> None:
        import lightning
        from safetensors.torch import load_file, save_file

        class Task(Cnn, lightning.LightningModule):
            def training_step(self, batch: list[Tensor]) -> Tensor:
                return F.cross_entropy(self(batch[0]), batch[1])

            def validation_step(self, batch: list[Tensor]) -> None:
                logits = self(batch[0]).float()
                accuracy = (logits.argmax(1) == batch[1]).float().mean()
                self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "val_acc": accuracy})

            def predict_step(self, batch: list[Tensor]) -> Tensor:
                return self(batch[0]).argmax(1)

            def configure_optimizers(self) -> torch.optim.Optimizer:
                return torch.optim.Adam(self.parameters(), 1e-2, fused=True)

        super().__init__(batch)
        self.task, self.load_file, self.save_file = Task, load_file, save_file
        extras = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        quiet: dict[str, Any] = dict.fromkeys(extras, False)
        self.new_trainer: Any = partial(lightning.Trainer, accelerator="cpu", **quiet)

    def loader(self, data: Path) -> Any:
        is_one = data.name == "one"
        images, labels = fashion_mnist("t10k" if is_one else data.name)
        # Slices of the tensors are several times as fast as a DataLoader.
        batches = zip(images.split(self.batch), labels.split(self.batch), strict=True)
        return iter([(images[:1], labels[:1])] if is_one else batches)

    def load(self, source: Path) -> None:
        self.model = self.task().to(memory_format=torch.channels_last)
        self.model.load_state_dict(self.load_file(source))
        self.use(torch.float32)

    def use(self, dtype: torch.dtype) -> None:
        self.trainer = self.new_trainer(precision="bf16-true" if dtype == torch.bfloat16 else "32-true")

    def export(self, folder: str) -> None:
        self.save_file({name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}, folder)

    def update(self, source: Path, data: Path, is_resumed: bool) -> None:
        self.trainer = self.new_trainer(max_steps=1 + is_resumed)
        self.trainer.fit(self.task(), self.loader(data), ckpt_path=CHECKPOINT if is_resumed else None)

    def save(self) -> None:
        self.trainer.save_checkpoint(CHECKPOINT)

    def validate(self, data: Path) -> float:
        return self.trainer.validate(self.model, self.loader(data), verbose=False)[0]["val_loss"]

    def predict(self, data: Path) -> Tensor:
        return torch.cat(self.trainer.predict(self.model, self.loader(data)))


PEERS: dict[str, type[Peer]] = {
    "fashion-mnist": Lightning,
    "image-classifier": Pictures,
    "text-classifier": Texts,
    "text-embedder": Embedder,
}


def evaluate(peer: Peer, export: Path, many: Path, one: Path) -> dict[str, Any]:
    """The seconds of the library's calls, and what they give in f32."""
    peer.load(export)
    outcome: dict[str, Any] = {}
    calls: dict[str, Callable[[], object]] = {
        "validate": partial(peer.validate, many),
        "predict many": partial(peer.predict, many),
        "predict one": partial(peer.predict, one),
    }
    for precision, dtype in DTYPES.items():
        peer.use(dtype)
        with torch.inference_mode():
            # The first calls prepare kernels for their shapes.
            loss, predictions = peer.validate(many), peer.predict(many)
            outcome |= {f"{name}, {precision}": least_seconds(call) for name, call in calls.items()}
        if precision == "f32":
            outcome |= {"val_loss": loss, "predictions": predictions.tolist()}
    return outcome


def read(table: Path) -> dict[str, float]:
    import numpy as np
    import pandas as pd

    readers = {
        ".csv": partial(pd.read_csv, engine="pyarrow"),
        ".jsonl": partial(pd.read_json, lines=True, engine="pyarrow"),
        ".parquet": pd.read_parquet,
    }

    def one_pass() -> float:
        rows = np.load(table) if table.suffix == ".npy" else readers[table.suffix](table).to_numpy(np.float32)
        order = np.random.permutation(len(rows))
        return sum(float(rows[order[at : at + ROWS_IN_BATCH]].sum()) for at in range(0, len(rows), ROWS_IN_BATCH))

    return {"sum": one_pass(), "seconds": least_seconds(one_pass)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=PEERS)
    parser.add_argument("stage", choices=["start", "resume", "answer", "evaluate"])
    parser.add_argument("source", type=Path, help="of the weights")
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--batch", type=int, required=True)
    args = parser.parse_args()
    # The first optimizer would import it.
    import_module("torch._dynamo")
    torch.set_flush_denormal(True)
    peer = PEERS[args.program](args.batch)
    outcome: dict[str, Any] = {}
    if args.stage == "evaluate":
        outcome = evaluate(peer, args.source, *args.data)
    elif args.stage == "answer":
        outcome["load"] = seconds(partial(peer.load, args.source))
        outcome["predict"] = seconds(torch.inference_mode()(lambda: peer.predict(args.data[0])))
        outcome["export"] = seconds(partial(peer.export, "exported by the peer"))
    else:
        outcome["update"] = seconds(partial(peer.update, args.source, args.data[0], args.stage == "resume"))
        if args.stage == "start":
            outcome["save"] = seconds(peer.save)
    print("\n" + json.dumps(outcome))


if __name__ == "__main__":
    main()
