"""Checks that transformers and peft take the exports of `language-model` for the models that were trained.

It needs transformers and peft. Each adapter of tests/fixtures/adapters is trained on, and some are trained anew; both
exports must then have our loss in Python. Then a tiny base whose end of turn is untrained learns a template with
reasoning, and must write the whole answer there and stop. It exits with 1 if one does not.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from process import ROOT, build

FIXTURES = ROOT / "tests" / "fixtures"
TOLERANCE = 1e-4
GROWN = "--model.lora.rank=2 --model.added_tokens=[<a>,<b>,<c>,<d>,<e>,ery]"
NEW_ADAPTERS = {
    "new tokens": f"--model.pretrained=llama {GROWN}",
    "new tokens, untied": f"--model.pretrained=untied {GROWN}",
    "new tokens, on the embedding": f"--model.pretrained=llama {GROWN} --model.lora.targets=[all-linear,embed_tokens]",
    "new tokens, on the head": f"--model.pretrained=llama {GROWN} --model.lora.targets=lm_head",
    "new tokens, whole and tied": f"--model.pretrained=small-gpt2 {GROWN} --model.lora.modules_to_save=wte "
    "--model.lora.ensure_weight_tying",
}
THINK = "--model.chat_template=think.jinja --model.lora.rank=8 --data.file=many.jsonl --optimizer.lr=0.02"
BASES = {
    "tied": "--model.pretrained=base",
    "untied": "--model.pretrained=untied-base",
    "with new tokens": "--model.pretrained=base --model.added_tokens=[<think>,</think>]",
}


class Workshop:
    """A folder with the fixtures, in which the program runs."""

    def __init__(self, program: Path, folder: Path) -> None:
        self.program, self.folder = program, folder
        for source in ["models", "adapters"]:
            shutil.copytree(FIXTURES / source, folder, dirs_exist_ok=True)
        for base in ["untied", "small-gpt2", "base"]:
            for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
                shutil.copy(folder / "llama" / name, folder / base)
        untied = Path(shutil.copytree(folder / "base", folder / "untied-base"))
        weights = load_file(folder / "base" / "model.safetensors")
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        save_file(weights, untied / "model.safetensors", {"format": "pt"})
        transformers.AutoConfig.from_pretrained(untied, tie_word_embeddings=False).save_pretrained(untied)
        (folder / "many.jsonl").write_text((folder / "facts.jsonl").read_text() * 150)
        # `test` scores only what was not trained on.
        chats = (folder / "chats.jsonl").read_text()
        (folder / "others.jsonl").write_text(chats.replace('"user", "content": "', '"user", "content": "the '))

    def run(self, arguments: str) -> None:
        done = subprocess.run([self.program, *arguments.split()], cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{arguments}\n{done.stderr}")

    def train(self, arguments: str) -> dict[str, Any]:
        """The two exports as Python loads them. The summary has our loss on other chats."""
        for name in ["lightning_logs", "peft", "merged"]:
            shutil.rmtree(self.folder / name, ignore_errors=True)
        self.run(f"{arguments} --data.val_fraction=0 --data.max_new_tokens=0 --export=peft --export_as=adapter")
        others = "--data.file=others.jsonl --data.allow_dropped_text"
        self.run(f"test --resume=last {others} --export=merged --summary=summary.json")
        merged = transformers.AutoModelForCausalLM.from_pretrained(self.folder / "merged")
        config = peft.PeftConfig.from_pretrained(str(self.folder / "peft"))
        size = transformers.AutoConfig.from_pretrained(config.base_model_name_or_path).vocab_size
        if merged.config.vocab_size == max(size, len(self.tokenizer("peft"))):
            adapted = peft.AutoPeftModelForCausalLM.from_pretrained(self.folder / "peft", dtype=torch.float32)
        else:
            # PEFT resizes a base only to a larger tokenizer, and leaves any other size to its user.
            base = transformers.AutoModelForCausalLM.from_pretrained(config.base_model_name_or_path).float()
            base.resize_token_embeddings(merged.config.vocab_size)
            adapted = peft.PeftModel.from_pretrained(base, self.folder / "peft")
        return {"merged": merged, "peft": adapted}

    def tokenizer(self, export: str) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.folder / export)

    def rows(self, name: str) -> list[Any]:
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def loss(self, model: Any, export: str) -> float:
        tokenizer, terms = self.tokenizer(export), []
        for row in self.rows("others.jsonl"):
            sample = tokenizer.apply_chat_template(row["messages"], row.get("tools"), return_assistant_tokens_mask=True)
            ids = torch.tensor(sample["input_ids"])
            each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            terms.append(each[torch.tensor(sample["assistant_masks"][1:]) == 1])
        return float(torch.cat(terms).mean())

    def has_our_loss(self, name: str, arguments: str) -> bool:
        models = self.train(f"{arguments} --data.file=chats.jsonl --optimizer.lr=0.02")
        ours = json.loads((self.folder / "summary.json").read_text())["metrics"]["test_loss"]
        theirs = {export: self.loss(model, export) for export, model in models.items()}
        print(f"{name:30} ours {ours:.6f}  " + "  ".join(f"{export} {loss:.6f}" for export, loss in theirs.items()))
        return all(abs(loss - ours) < TOLERANCE for loss in theirs.values())

    def answers_and_stops(self, name: str, arguments: str) -> bool:
        verdicts = []
        for export, model in self.train(f"{arguments} {THINK}").items():
            tokenizer = self.tokenizer(export)
            # PEFT takes the generation settings of the base, unless it is given the adapter's.
            settings = transformers.GenerationConfig.from_pretrained(self.folder / export) if export == "peft" else None
            for question, answer in (row["messages"] for row in self.rows("facts.jsonl")):
                prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
                written = model.generate(**prompt, generation_config=settings, max_new_tokens=60)
                text = tokenizer.decode(written[0, prompt["input_ids"].shape[1] :])
                print(f"{name:16} {export:7} {question['content']}: {text!r}")
                verdicts.append(text == f"<think>{answer['reasoning_content']}</think>{answer['content']}<|im_end|>")
        return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="`language-model`, if it is built already")
    program = parser.parse_args().program or build() / "language-model"
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    saved = [path.parent.name for path in sorted(FIXTURES.glob("adapters/*/adapter_config.json"))]
    adapters = {name: f"--model.pretrained={name}" for name in saved if name != "classifier"} | NEW_ADAPTERS
    with tempfile.TemporaryDirectory() as folder:
        workshop = Workshop(program.resolve(), Path(folder))
        verdicts = [workshop.has_our_loss(name, arguments) for name, arguments in adapters.items()]
        verdicts += [workshop.answers_and_stops(name, arguments) for name, arguments in BASES.items()]
    print(f"{sum(verdicts)} of {len(verdicts)} are right")
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()
