//! The line with which a run says what it has read.

use indicatif::HumanCount;

use crate::console;
use crate::data::loader::Loader;
use crate::json::abridged;
use crate::step::Stage;

pub fn say_what_was_read(train: &Loader, val: &[Loader], classes: &[String]) {
    let validation = match val {
        [] => "no validation".into(),
        loaders => format!("validating on {}", samples(loaders)),
    };
    let training = samples(std::slice::from_ref(train));
    console::info(format_args!("Training on {training}, {validation}{}", list(classes)));
}

pub fn say_what_is_evaluated(stage: Stage, loaders: &[Loader], classes: &[String]) {
    let doing = match stage {
        Stage::Train | Stage::Validate => "Validating",
        Stage::Test => "Testing",
        Stage::Predict => "Predicting",
    };
    console::info(format_args!("{doing} on {}{}", samples(loaders), list(classes)));
}

fn samples(loaders: &[Loader]) -> String {
    let describe = |loader: &Loader| {
        let Some(all) = loader.samples() else { return "a stream".into() };
        let used = all.min(loader.len().unwrap_or(0).saturating_mul(loader.batch_size));
        let noun = if all == 1 { "sample" } else { "samples" };
        let [used, all] = [used, all].map(|count| HumanCount(count as u64).to_string());
        if used == all { format!("{all} {noun}") } else { format!("{used} of {all} {noun}") }
    };
    loaders.iter().map(describe).collect::<Vec<String>>().join(" and ")
}

fn list(classes: &[String]) -> String {
    if classes.is_empty() {
        return String::new();
    }
    let names: Vec<_> = classes.iter().map(|name| format!("{name:.40}")).collect();
    format!("; {} classes: {}", HumanCount(classes.len() as u64), abridged(&names, ", "))
}
