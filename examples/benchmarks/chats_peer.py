"""What `chats.py` times in TRL and transformers. The first argument names the job, and the others are its own."""

import json
import sys
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

BATCH_SIZE = 16


def tiny(model: str, folder: str) -> None:
    """Saves a model of one narrow layer, with the tokenizer of `model`."""
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    config = AutoConfig.from_pretrained(model, num_attention_heads=1, num_key_value_heads=1, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def fit(model: str, data: str, cache: str) -> None:
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    rows = load_dataset("json", data_files=data, split="train", cache_dir=cache)
    brief = {"max_steps": 1, "per_device_train_batch_size": 2, "max_length": 512, "save_strategy": "no"}
    config = SFTConfig(cache, assistant_only_loss=True, use_cpu=True, bf16=False, dataset_num_proc=2, **brief)
    SFTTrainer(model, config, train_dataset=rows).train()


def answer(source: str, data: str, output: str, dtype: str, new_tokens: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    chats = [json.loads(line)["messages"][:-1] for line in Path(data).open()]
    with Path(output).open("w") as file:
        for first in range(0, len(chats), BATCH_SIZE):
            batch = chats[first : first + BATCH_SIZE]
            inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
            written = model.generate(**inputs, max_new_tokens=int(new_tokens), do_sample=False)
            for text in tokenizer.batch_decode(written[:, inputs.input_ids.shape[1] :], skip_special_tokens=True):
                file.write(json.dumps({"completion": text}) + "\n")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
