//! The text of `--help`.

use serde_json::Value;

use super::problem::registered_types;
use crate::json;
use crate::optim::{Optimizer, Schedule};
use crate::strategy::Strategy;
use crate::trainer::Settings;

const USAGE: &str = "\
[fit|validate|test|predict] [--config FILE]... [--KEY=VALUE]... [--print-config]

Later values win, but flags for a set of files add up. `--KEY VALUE` works too.
A file is YAML or JSON with the same keys.
Giving a section another `type` resets its other keys; `--SECTION.type=NAME --help` lists them.
`--trainer.callbacks+=early_stopping` adds to a list, and `--trainer.callbacks.0.patience=5` reaches into it.
Exit status: 0 done, 1 failed, 2 bad configuration, 129, 130 or 143 stopped by a signal after saving.";

const HELP: &[(&str, &str)] = &[
    ("data.batch_size", "The micro batch: what one replica takes at a time."),
    ("data.mode", "sync, async or rebatched."),
    ("weight_decay_scheduler.type", "The same, for the weight decay."),
    (
        "param_groups",
        "Such as [{names: [encoder], lr_scale: 0.1}, {up_to_rank: 1, weight_decay: 0}].",
    ),
    ("parameters", "The layers to train; all if empty."),
    (
        "optimizers",
        "Those that take turns. --optimizer.lr sets all, --optimizers.0.optimizer.lr one.",
    ),
    ("strategy.gradient_accumulation", "The micro batches of each replica in an update."),
    ("strategy.replicas", "The copies of the model that run at once."),
    ("strategy.device_iterations", "The updates in a call."),
    ("strategy.sync_every", "The updates that each replica makes alone, between two merges."),
    ("strategy.outer_lr", "The rate at which a merge applies the replicas' mean change."),
    ("strategy.outer_momentum", "The Nesterov momentum of that change."),
    ("strategy.strict", "Whole calls only, with one rate and fixed shapes, as in PopTorch."),
    ("checkpoint.monitor", "The metric that ranks checkpoints; without one the newest are kept."),
    ("checkpoint.mode", "min or max; needed only for a plain number that is not named as a loss."),
    (
        "checkpoint.save_top_k",
        "How many to keep, or -1 for all; by default the best one or the newest two.",
    ),
    ("weights", "Start from this safetensors file, checkpoint, folder or hub id (weights only)."),
    ("rename_weights", "Prefixes to replace in their names, such as [[bert., encoder.]]."),
    ("fresh_layers", "The layers that do not come from `weights`, such as a new head."),
    ("unused_weights", "The layers in `weights` that the model does not have."),
    (
        "lr_batch_size",
        "The global batch that the rates are meant for; they grow with the real one.",
    ),
    ("resume", "A checkpoint, or `last` or `best` of this run."),
    ("export", "At the end, write the weights to this safetensors file, or a text model's folder."),
    ("export_from", "`last`, or `best` by checkpoint.monitor."),
    ("export_as", "`merged`, or `adapter` for PEFT, or `gguf` for llama.cpp."),
    ("export_dtype", "f32, bf16 or f16; by default as the weights are trained."),
    ("summary", "At the end, write the step, the speed and the metrics to this JSON file."),
    ("predictions", "The .csv, .jsonl or .safetensors file that `predict` writes."),
];

/// Lists every key of `config` with its value.
pub(super) fn text(config: &Value, presets: &[&str]) -> String {
    let program = std::env::args_os().next().map(std::path::PathBuf::from).unwrap_or_default();
    let mut text =
        format!("Usage: {} {USAGE}\n", program.file_name().unwrap_or_default().display());
    if !presets.is_empty() {
        text += &format!("\n--config also takes these names: {}.\n", presets.join(", "));
    }
    let mut last_section = None;
    for (key, value) in json::leaves(config) {
        let section = key.split_once('.').map_or("", |(section, _)| section);
        if last_section.as_deref() != Some(section) {
            text.push('\n');
            last_section = Some(section.to_owned());
        }
        let flag = match value {
            Value::String(unquoted) => format!("--{key}={unquoted}"),
            _ => format!("--{key}={value}"),
        };
        text += format!("  {flag:42}  {}", describe(&key)).trim_end();
        text.push('\n');
    }
    text
}

fn describe(key: &str) -> String {
    match key {
        "strategy.type" => one_of(registered_types::<Box<dyn Strategy>>()),
        "optimizer.type" => one_of(registered_types::<Box<dyn Optimizer>>()),
        "scheduler.type" => one_of(registered_types::<Box<dyn Schedule>>()),
        _ => {
            let entry = Settings::HELP.iter().chain(HELP).find(|(known, _)| *known == key);
            entry.map_or("", |(_, help)| help.trim()).to_owned()
        }
    }
}

fn one_of(names: &[&str]) -> String {
    match names {
        [] => String::new(),
        [only] => format!("{only}."),
        [others @ .., last] => format!("{} or {last}.", others.join(", ")),
    }
}
