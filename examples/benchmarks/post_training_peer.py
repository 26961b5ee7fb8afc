"""DPO and GRPO with TRL, and an embedder with sentence-transformers, through their own trainers.

It prints one JSON line with the rows that it trains on in a second. `--recompute` checkpoints activations.
"""

import argparse
import json
import re
import tempfile
import time
from typing import Any

import datasets
import torch
from transformers import TrainerCallback

from measure import VARIANTS, wait_for_turn

WARM_UP_STEPS = 2
LORA_RANK = 8
GENERATIONS = 8
COMPLETION_LENGTH = 48
PATTERN = r"\breturn"


class Stopwatch(TrainerCallback):  # type: ignore[misc, unused-ignore]
    def __init__(self, seconds: float, warm_up_steps: int) -> None:
        self.seconds, self.warm_up_steps = seconds, warm_up_steps
        self.started = self.updates_per_s = 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        timed_steps = state.global_step - self.warm_up_steps
        if timed_steps == 0:
            wait_for_turn()
            self.started = time.perf_counter()
        elif timed_steps > 0:
            elapsed = time.perf_counter() - self.started
            self.updates_per_s = timed_steps / elapsed
            control.should_training_stop = elapsed > self.seconds


def language_trainer(objective: str, model: str, rows: Any, batch_size: int, keys: dict[str, Any]) -> Any:
    import peft
    import trl

    keys |= {"model_init_kwargs": {"dtype": torch.bfloat16 if keys["bf16"] else torch.float32}}
    parts = {"train_dataset": rows, "peft_config": peft.LoraConfig(r=LORA_RANK)}
    if objective == "dpo":
        config = trl.DPOConfig(**keys, per_device_train_batch_size=batch_size, train_sampling_strategy="sequential")
        return trl.DPOTrainer(model, args=config, **parts)

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [float(bool(re.search(PATTERN, turns[0]["content"]))) for turns in completions]

    keys |= {"num_generations": GENERATIONS, "max_completion_length": COMPLETION_LENGTH, "shuffle_dataset": False}
    config = trl.GRPOConfig(**keys, per_device_train_batch_size=batch_size * GENERATIONS)
    return trl.GRPOTrainer(model, reward, config, **parts)


def embedding_trainer(model: str, rows: Any, batch_size: int, keys: dict[str, Any]) -> Any:
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    embedder = st.SentenceTransformer(model)
    config = st.SentenceTransformerTrainingArguments(**keys, per_device_train_batch_size=batch_size)
    return st.SentenceTransformerTrainer(embedder, config, rows, loss=MultipleNegativesRankingLoss(embedder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=["dpo", "grpo", "embedder"])
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--variant", choices=VARIANTS, required=True)
    parser.add_argument("--recompute", action="store_true")
    args = parser.parse_args()
    with open(args.file) as file:
        rows = datasets.Dataset.from_list([json.loads(line) for line in file])
    is_compiled = args.variant.startswith("compiled")
    with tempfile.TemporaryDirectory() as folder:
        keys = {
            "output_dir": folder,
            "max_steps": 100_000,
            "learning_rate": 2e-5,
            "bf16": args.variant.endswith("bf16"),
            "torch_compile": is_compiled,
            "gradient_checkpointing": args.recompute,
            "use_cpu": True,
            "save_strategy": "no",
            "report_to": [],
        }
        if args.objective == "embedder":
            trainer = embedding_trainer(args.model, rows, args.batch_size, keys)
        else:
            trainer = language_trainer(args.objective, args.model, rows, args.batch_size, keys)
        # A second length makes it compile again, for any length.
        stopwatch = Stopwatch(args.seconds, WARM_UP_STEPS * (2 if is_compiled else 1))
        trainer.add_callback(stopwatch)
        trainer.train()
    print("\n" + json.dumps({"samples_per_s": args.batch_size * stopwatch.updates_per_s}))


if __name__ == "__main__":
    main()
