//! Adapters as the `peft` library stores them.

mod read;
mod write;

pub(super) use read::{Config, Imported};
pub(super) use write::{Exported, Trained};

use crate::nn::internal::lora::Layout;

pub(super) const CONFIG_FILE: &str = "adapter_config.json";
pub(super) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
pub(super) const WEIGHTS_FILES: [&str; 2] = [WEIGHTS_FILE, "adapter_model.bin"];
const PREFIX: &str = "base_model.model.";

/// What follows a layer's prefix in the name of one of its tensors.
struct Name {
    ours: &'static str,
    theirs: &'static str,
}

const ROWS: Name = Name { ours: "lora_R", theirs: "token_adapter.trainable_tokens_delta" };
const IDS: &str = "lora_ids";
const SCALE: &str = "lora_scale";

/// PEFT stores all of them as (outputs, inputs).
fn factors(layout: Layout) -> [Name; 2] {
    let [down, up] = match layout {
        Layout::Embedding => ["lora_embedding_A", "lora_embedding_B"],
        Layout::Linear | Layout::Transposed => ["lora_A.weight", "lora_B.weight"],
    };
    [Name { ours: "lora_A", theirs: down }, Name { ours: "lora_B", theirs: up }]
}

/// `a.b` for `a.b.weight`.
fn layer_of(tensor: &str) -> &str {
    tensor.rsplit_once('.').map_or("", |(layer, _)| layer)
}
