"""Compares our text and our mask with those of transformers, under every chat template that TRL ships.

It needs transformers and trl. To show how well turns are found without `{% generation %}` marks, a template that has
them is also tried without, and one that has none is held against TRL's marked copy. It exits with 1 if a text or a
marked mask differs, or if we refuse a chat of which nothing is dropped.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from process import build_bench

Row = dict[str, Any]

MARKS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# What published tokenizers have as tokens of their own.
MARKERS = re.compile(r"<\|[^<>|\s'\"]+\|?>|<[^<>|\s'\"]+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]|</?[a-z_]{4,}>")


def say(role: str, content: str, **more: object) -> Row:
    return {"role": role, "content": content, **more}


def call(identifier: str, **arguments: object) -> Row:
    return {"type": "function", "id": identifier, "function": {"name": "tide", "arguments": arguments}}


def chats() -> dict[str, Row]:
    """Every text has a word that no other has, by which a dropped one is known."""
    plain = [say("user", "When is high water?"), say("assistant", "At ninethirty.")]
    long = [say(role, f"{role[0]}{turn}xyz: the café’s\nboat") for turn in range(12) for role in ["user", "assistant"]]
    reasoned = say("assistant", "At ninethirty.", reasoning_content="Lunar tables say so.")
    properties = {
        "bay": {"type": "string", "description": "Which one", "enum": ["north", "south"]},
        "depth": {"type": "number", "description": "In metres", "minimum": 1e-05},
        "days": {"type": "array", "description": "From today", "items": {"type": "integer"}},
    }
    parameters = {"type": "object", "properties": properties, "required": ["bay"]}
    tools = [{"type": "function", "function": {"name": "tide", "description": "Gauges", "parameters": parameters}}]
    first, second = call("abcdefghi", bay="Fundy", depth=1e-05, days=[1, 2]), call("bcdefghij", bay="Biscay")
    results = [
        say("tool", text, name="tide", tool_call_id=one["id"]) for text, one in [("0930h", first), ("1015h", second)]
    ]
    rows: dict[str, list[Row]] = {
        "plain": plain,
        "long": long,
        "system": [say("system", "Speak nautically."), *plain],
        "reasoning": [plain[0], reasoned],
        "earlier reasoning": [plain[0], reasoned, say("user", "And ebb?"), say("assistant", "Threeish.")],
        "reasoning in tags": [plain[0], say("assistant", "<think>\nLunar tables.\n</think>\n\nAt ninethirty.")],
        "tools": [plain[0], say("assistant", "", tool_calls=[first]), results[0], plain[1]],
        "tools, two calls": [plain[0], say("assistant", "", tool_calls=[first, second]), *results, plain[1]],
        "tools, ends in a call": [plain[0], {"role": "assistant", "tool_calls": [first]}],
    }
    found = {name: {"messages": rows[name], "tools": tools if "tools" in name else None} for name in rows}
    return found | {"no thinking": {"messages": plain, "chat_template_kwargs": {"enable_thinking": False}}}


def make_tokenizer(templates: list[str], folder: Path) -> Any:
    """A small byte-level one, which loses nothing of a text and merges runs of white space as real ones do."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    markers = sorted({"<s>", "</s>"} | {marker for text in templates for marker in MARKERS.findall(text)})
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=markers, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(templates, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def lacks_text(row: Row, text: str) -> bool:
    """Whether transformers has dropped a message, a call, the tools or the last answer's reasoning."""
    needed = ["Gauges"] if row.get("tools") else []
    for message in row["messages"]:
        is_last = message is row["messages"][-1]
        texts = [message.get("content", ""), message.get("reasoning_content", "") if is_last else ""]
        needed += [word for words in texts for word in re.findall(r"\w{5,}", words) if word != "think"]
        needed += [one["function"]["arguments"]["bay"] for one in message.get("tool_calls", [])]
    return not all(word in text for word in needed)


@dataclass(frozen=True)
class Sweep:
    program: Path
    folder: Path
    tokenizer: Any

    def ours(self, template: str) -> list[Row]:
        (self.folder / "tried.jinja").write_text(template)
        flags = [f"--template={self.folder / 'tried.jinja'}", f"--date={date.today()}"]
        printed = subprocess.check_output([self.program, self.folder, self.folder / "chats.jsonl", *flags])
        return [json.loads(line) for line in printed.splitlines()]

    def theirs(self, template: str, row: Row) -> Any:
        """None if transformers cannot render it."""
        try:
            return self.tokenizer.apply_chat_template(
                row["messages"],
                tools=row.get("tools"),
                chat_template=template,
                return_assistant_tokens_mask=bool(MARKS.search(template)),
                **row.get("chat_template_kwargs", {}),
            )
        except Exception:
            return None

    def learnt(self, ids: list[int], counts: list[bool]) -> str:
        return self.tokenizer.decode([one for one, is_counted in zip(ids, counts, strict=True) if is_counted])

    def verdict(self, row: Row, ours: Row, theirs: Any) -> tuple[str, str]:
        """What the two have in common, and the details of a difference. Faults are in capitals."""
        if theirs is None:
            return "transformers cannot render it", ""
        text = self.tokenizer.decode(theirs["input_ids"])
        if "error" in ours:
            is_right = "leaves out" in ours["error"] and lacks_text(row, text)
            return ("refused for dropped text", "") if is_right else ("REFUSED", f"{ours['error']}\n{text[-400:]!r}")
        if ours["ids"] != theirs["input_ids"]:
            return "OTHER TEXT", f"{self.tokenizer.decode(ours['ids'])!r}\n{text!r}"
        if lacks_text(row, text):
            return "DROPPED TEXT IS ACCEPTED", repr(text[-400:])
        if "assistant_masks" not in theirs:
            return "same text", ""
        if ours["counts"] != theirs["assistant_masks"]:
            return "OTHER MASK", self.both_learnt(ours, theirs)
        return "same text and mask", ""

    def unmarked_verdict(self, ours: Row, theirs: Any) -> tuple[str, str]:
        """Marks take in the white space after a turn, which no model has to write."""
        if "error" in ours:
            return "without marks: refused", ours["error"]
        masks = zip(ours["ids"], ours["counts"], theirs["assistant_masks"], strict=True)
        differing = self.tokenizer.decode([one for one, our, their in masks if our != their])
        if differing.strip():
            return "without marks: other mask", self.both_learnt(ours, theirs)
        return "without marks: same mask but for white space", ""

    def both_learnt(self, ours: Row, theirs: Any) -> str:
        masks = [ours["counts"], theirs["assistant_masks"]]
        return "\n".join(repr(self.learnt(ours["ids"], mask)[-300:]) for mask in masks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="the `tokens` benchmark, if it is built already")
    program = parser.parse_args().program or build_bench("tokens")
    trl = find_spec("trl")
    if trl is None or trl.origin is None:
        raise SystemExit("trl is not installed")
    paths = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))
    templates = {path.stem: path.read_text() for path in paths}
    rows = chats()
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        sweep = Sweep(program, Path(name), make_tokenizer(list(templates.values()), Path(name)))
        (sweep.folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows.values()))
        for stem, template in templates.items():
            unmarked = sweep.ours(MARKS.sub(lambda tag: tag[1] + ("endwith" if tag[2] else "with") + tag[3], template))
            for (kind, row), ours, bare in zip(rows.items(), sweep.ours(template), unmarked, strict=True):
                theirs = sweep.theirs(template, row)
                verdicts = [sweep.verdict(row, ours, theirs)]
                if verdicts[0][0] == "same text and mask":
                    verdicts.append(sweep.unmarked_verdict(bare, theirs))
                elif verdicts[0][0] == "same text" and f"{stem}_training" in templates:
                    twin = sweep.theirs(templates[f"{stem}_training"], row)
                    if twin and twin["input_ids"] == ours["ids"] and "assistant_masks" in twin:
                        verdicts.append(sweep.unmarked_verdict(ours, twin))
                for verdict, details in verdicts:
                    counts[verdict] += 1
                    if details:
                        print(f"{stem}, {kind}: {verdict}\n{details}\n")
    print(f"{len(templates)} templates, {len(rows)} chats")
    for verdict, count in sorted(counts.items()):
        print(f"{count:6}  {verdict}")
    raise SystemExit(any(verdict.isupper() for verdict in counts))


if __name__ == "__main__":
    main()
