//! The runs of `tests/fixtures/objectives.py`, which the tests on CUDA make too.

use std::path::PathBuf;

use candle_lightning::TrainerBuilder;
use candle_lightning::data::Records;
use candle_lightning::nn::lora;
use candle_lightning::prelude::*;
use candle_lightning::weights::{Pretrained, Weights};
use candle_lightning_models::adapters::train_only;
use candle_lightning_models::language_model::{LanguageHparams, LanguageModel, Objective};
use candle_lightning_models::text::{Corpus, Formatter, Sample, TokenBatch, tokenizer_of};
use candle_lightning_models::text_embedder::{EmbedderHparams, TextEmbedder, Texts};
use serde_json::Value;
use tempfile::TempDir;

use super::networks::folder;
use crate::support::{Spy, assert_close, quiet, temp_dir};

/// Gives a Trainer a strategy with two micro batches in an update.
pub type Layout<'a> = &'a dyn Fn(TrainerBuilder) -> TrainerBuilder;

pub fn data(name: &str) -> PathBuf {
    folder("post-training").join(name)
}

pub fn recorded(case: &str) -> Value {
    let all: Value =
        serde_json::from_slice(&std::fs::read(data("expected.json")).unwrap()).unwrap();
    all[case].clone()
}

/// For the tiny Llama, in full or from its adapter. That names its base by a relative path, so both go into `scratch`.
pub fn tuning(objective: Objective, is_adapted: bool, scratch: &TempDir) -> LanguageHparams {
    let parts = if is_adapted { &["llama", "adapter"][..] } else { &["llama"] };
    for file in parts.iter().flat_map(|part| folder(part).read_dir().unwrap().flatten()) {
        std::fs::copy(file.path(), scratch.path().join(file.file_name())).unwrap();
    }
    let mut hparams = LanguageHparams::new(scratch.path());
    hparams.lora =
        Pretrained::open(&hparams.pretrained).unwrap().adapters().unwrap().unwrap_or_default();
    hparams.objective = objective;
    hparams
}

pub fn with_sgd(builder: TrainerBuilder, lr: f64, is_adapted: bool) -> TrainerBuilder {
    let trained = if is_adapted { lora::PARAMETERS } else { "*" };
    builder.optimizers(train_only(OptimizerConfig::new(Sgd::new(lr)), [trained.into()]))
}

/// Five updates log what Python has, of those `names` that it has.
pub fn assert_logs<M: LightningModule>(
    case: &str,
    names: &'static [&str],
    builder: TrainerBuilder,
    hparams: &M::Config,
    loader: &DataLoader<M::Batch>,
) -> Result<()> {
    let (spy, rows) = Spy::at("on_train_batch_end", move |run| {
        Vec::from_iter(names.iter().map(|name| run.metrics().get(&format!("train_{name}"))))
    });
    builder.callback(spy).max_steps(5).build()?.fit::<M>(hparams, loader)?;
    let (rows, recorded) = (rows.take(), recorded(case));
    assert!(recorded["loss"].is_array(), "nothing is recorded of {case}");
    for (index, name) in names.iter().enumerate() {
        let found = Vec::from_iter(rows.iter().filter_map(|row| row[index]));
        let expected: Option<Vec<f64>> = serde_json::from_value(recorded[name].clone()).unwrap();
        assert_close(&format!("{name} of {case}"), &found, &expected.unwrap_or_default(), 1e-4);
    }
    Ok(())
}

pub fn pairs(name: &str) -> Result<DataLoader<TokenBatch>> {
    Ok(Corpus::read_pairs(data(name), &Formatter::of(folder("llama"))?, 256)?.loader(2))
}

pub fn assert_dpo_matches(layout: Layout) -> Result<()> {
    for (case, file, is_adapted) in [
        ("dpo of texts", "texts.jsonl", false),
        ("dpo of chats", "chats.jsonl", false),
        ("dpo from an adapter", "chats.jsonl", true),
    ] {
        let scratch = temp_dir();
        let mut hparams = tuning(Objective::Dpo, is_adapted, &scratch);
        hparams.beta = Some(0.2);
        let names = &["loss", "reward_accuracy", "reward_margin", "reward_chosen"];
        let builder = with_sgd(layout(quiet()), 0.05, is_adapted);
        assert_logs::<LanguageModel>(case, names, builder, &hparams, &pairs(file)?)?;
    }
    Ok(())
}

/// GRPO on the answers and the rewards that come with each prompt.
struct GivenAnswers(LanguageModel);

impl LightningModule for GivenAnswers {
    type Config = LanguageHparams;
    type Batch = TokenBatch;

    fn new(hparams: &LanguageHparams, vb: VarBuilder) -> Result<Self> {
        LanguageModel::new(hparams, vb).map(Self)
    }

    fn pretrained(hparams: &LanguageHparams) -> Result<Option<Weights>> {
        hparams.weights()
    }

    fn updates_per_rollout(hparams: &LanguageHparams) -> usize {
        hparams.grpo.num_iterations
    }

    fn training_step(&self, batch: &TokenBatch, step: &mut Step) -> Result<Tensor> {
        let rollout = step.rollout(|_| {
            let (prompt, record) = (&batch.prompts()?[0], &batch.records[0]);
            let answers: Vec<Vec<u32>> = serde_json::from_value(record["answers"].clone()).unwrap();
            let rewards: Vec<f64> = serde_json::from_value(record["rewards"].clone()).unwrap();
            self.0.rollout(
                answers.iter().map(|answer| Sample::answering(prompt, answer)).collect(),
                &rewards,
            )
        })?;
        self.0.policy_loss(&rollout, step)
    }

    fn configure_optimizers(hparams: &LanguageHparams) -> Optimizers {
        hparams.optimizers()
    }
}

pub fn assert_grpo_matches(layout: Layout) -> Result<()> {
    let rows = std::fs::read_to_string(data("rollouts.jsonl")).unwrap();
    let rows = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let prompts = Corpus::of_prompts(
        rows.map(|row| (serde_json::from_value(row["ids"].clone()).unwrap(), row)),
    )?;
    for case in ["grpo", "grpo repeated", "grpo repeated from an adapter"] {
        let is_adapted = case.ends_with("adapter");
        let scratch = temp_dir();
        let mut hparams = tuning(Objective::Grpo, is_adapted, &scratch);
        let grpo = &mut hparams.grpo;
        (grpo.num_generations, grpo.scale_rewards) = (3, !is_adapted);
        if case.contains("repeated") {
            (grpo.num_iterations, grpo.temperature, grpo.epsilon, grpo.epsilon_high) =
                (2, 0.8, 0.05, Some(0.1));
            hparams.beta = Some(0.1);
        }
        let builder = with_sgd(layout(quiet()), 0.3, is_adapted);
        assert_logs::<GivenAnswers>(
            case,
            &["loss", "clip_ratio", "kl"],
            builder,
            &hparams,
            &prompts.loader(1),
        )?;
    }
    Ok(())
}

pub fn triplets() -> Result<DataLoader<Texts>> {
    let mut tokenizer = tokenizer_of(folder("embedder"))?;
    let truncation = candle_lightning_models::tokenizers::TruncationParams {
        max_length: 9,
        ..Default::default()
    };
    tokenizer.with_truncation(Some(truncation)).unwrap();
    let rows = Records::open(data("triplets.jsonl"))?.map(move |record| {
        let ids = |column| {
            Ok(tokenizer.encode(record.field::<String>(column)?, true).unwrap().get_ids().to_vec())
        };
        ["anchor", "positive", "negative"].into_iter().map(ids).collect()
    });
    Ok(DataLoader::with_collate(rows, 2, Texts::new))
}

pub fn assert_embedder_matches(layout: Layout) -> Result<()> {
    let (hparams, builder) =
        (EmbedderHparams::new(folder("embedder")), with_sgd(layout(quiet()), 0.05, false));
    assert_logs::<TextEmbedder>("embedder", &["loss"], builder, &hparams, &triplets()?)
}
