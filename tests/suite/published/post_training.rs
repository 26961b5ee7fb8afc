//! Preferences, rewards and embeddings, against TRL and sentence-transformers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_lightning::TrainerBuilder;
use candle_lightning::candle::{self, D};
use candle_lightning::nn::{autograd, context, lora, loss, ops};
use candle_lightning::prelude::*;
use candle_lightning::weights::Weights;
use candle_lightning_models::Tokens;
use candle_lightning_models::decoder::DecoderConfig;
use candle_lightning_models::encoder::{Encoder, EncoderConfig, Pooling};
use candle_lightning_models::language_model::{LanguageHparams, LanguageModel, Objective, Reward};
use candle_lightning_models::text::{Corpus, Formatter, Sample, TokenBatch};
use candle_lightning_models::text_embedder::{EmbedderHparams, TextEmbedder};
use candle_lightning_strategies::{DataParallel, FullySharded, Ipu};
use serde_json::json;

use super::networks::{DECODERS, ENCODERS, folder};
use super::objectives::*;
use crate::support::*;

fn on_every_layout(test: fn(Layout) -> Result<()>) -> Result<()> {
    on_every_strategy(2, |layout| test(layout).unwrap());
    let staged = json!({ "ipus_per_replica": 2, "execution": "sharded", "recompute": true, "gradient_accumulation": 2 });
    test(&|builder| builder.strategy(serde_json::from_value::<Ipu>(staged.clone()).unwrap()))?;
    test(&|builder| builder.strategy(FullySharded::new().replicas(2)))
}

#[test]
fn dpo_has_the_losses_of_trl_on_every_strategy() -> Result<()> {
    on_every_layout(assert_dpo_matches)
}

#[test]
fn grpo_has_the_losses_of_trl_on_every_strategy() -> Result<()> {
    on_every_layout(assert_grpo_matches)
}

#[test]
fn the_embedder_has_the_losses_of_sentence_transformers_on_every_strategy() -> Result<()> {
    on_every_layout(assert_embedder_matches)
}

#[test]
fn the_embedder_has_the_embeddings_and_the_retrieval_scores_of_sentence_transformers() -> Result<()>
{
    let (model, expected) = (
        Model::<TextEmbedder>::new(&EmbedderHparams::new(folder("embedder")), 0)?,
        recorded("embedder"),
    );
    let scores = quiet().build()?.validate(&model, &triplets()?)?.metrics;
    for name in ["ndcg_at_10", "accuracy_at_1"] {
        assert_close(
            name,
            &[scores[&*format!("val_{name}")]],
            &[expected[name].as_f64().unwrap()],
            1e-6,
        );
    }
    let first = triplets()?.batches()?.epoch().next().unwrap()?;
    let embeddings: Vec<Vec<f64>> = serde_json::from_value(expected["embeddings"].clone()).unwrap();
    assert_close(
        "embeddings",
        &values(&model.embed(&first.by_column()[..2], false)?),
        &embeddings[..2].concat(),
        1e-5,
    );
    Ok(())
}

/// The recipe of the manual.
struct Ipo(LanguageModel);

impl LightningModule for Ipo {
    type Config = LanguageHparams;
    type Batch = TokenBatch;

    fn new(hparams: &LanguageHparams, vb: VarBuilder) -> Result<Self> {
        LanguageModel::new(hparams, vb).map(Self)
    }

    fn pretrained(hparams: &LanguageHparams) -> Result<Option<Weights>> {
        hparams.weights()
    }

    fn training_step(&self, pairs: &TokenBatch, step: &mut Step) -> Result<Tensor> {
        let ratios = self.0.log_ratios(pairs, true)?;
        let means = (&ratios / pairs.counted_by_sample()?.to_device(ratios.device())?)?;
        let margins = (means.narrow(1, 0, 1)? - means.narrow(1, 1, 1)?)?;
        let loss = (margins - 1. / (2. * 0.2))?.sqr()?.mean_all()?;
        step.log("train_loss", &loss)?;
        Ok(loss)
    }

    fn configure_optimizers(hparams: &LanguageHparams) -> Optimizers {
        hparams.optimizers()
    }
}

#[test]
fn a_variant_of_ones_own_has_the_losses_of_trl() -> Result<()> {
    let builder =
        with_sgd(quiet().strategy(SingleDevice::new().gradient_accumulation(2)), 0.05, true);
    assert_logs::<Ipo>(
        "ipo",
        &["loss"],
        builder,
        &tuning(Objective::Dpo, true, &temp_dir()),
        &pairs("chats.jsonl")?,
    )
}

#[test]
fn log_probabilities_in_parts_have_the_gradients_of_all_logits() -> Result<()> {
    let mut rng = nn::Rng::new(0);
    let mut draw =
        |dims: &[usize]| autograd::requires_grad(&rng.randn(dims, CPU)?.to_dtype(DType::F64)?);
    let (hidden, weight, weights) = (draw(&[2, 4, 5])?, draw(&[7, 5])?, draw(&[2, 4])?.detach());
    let labels = Tensor::new(&[[3i64, -100, 0, 6], [-100, 1, 1, 5]], CPU)?;
    for (is_trained, at_a_time) in [(true, 2), (false, 2), (true, 99)] {
        let head = nn::Linear::new(if is_trained { weight.clone() } else { weight.detach() }, None);
        let all = ops::log_softmax(&hidden.apply(&head)?, D::Minus1)?;
        let picked = all.gather(&labels.maximum(0i64)?.unsqueeze(2)?, 2)?.squeeze(2)?;
        let expected = (picked * labels.ge(0i64)?.to_dtype(DType::F64)?)?;
        let found = loss::linear_log_probabilities_by(at_a_time, &hidden, &head, &labels)?;
        let inputs = &[&hidden, &weight][..1 + usize::from(is_trained)];
        let with_derivatives = |result: &Tensor| -> candle::Result<Vec<f64>> {
            let of_result = autograd::Grad::of(result).weights(&weights);
            let slope = of_result.clone().create_graph(true).wrt([&hidden])?;
            let second = autograd::Grad::of(&slope[0].sqr()?).wrt_all(inputs)?;
            Ok([vec![result.clone()], of_result.wrt_all(inputs)?, second]
                .concat()
                .iter()
                .flat_map(values)
                .collect())
        };
        assert_close(
            "log-probabilities",
            &with_derivatives(&found)?,
            &with_derivatives(&expected)?,
            1e-9,
        );
    }
    Ok(())
}

#[test]
fn sharing_the_start_of_documents_changes_no_log_probability_of_any_decoder() -> Result<()> {
    let answer = |answer: &[u32]| Sample::answering(&[5, 9, 2], answer);
    let rows = vec![
        vec![answer(&[7, 3, 4]), answer(&[7, 8])],
        vec![Sample::whole(vec![9, 2, 7, 3, 1, 1, 6])],
    ];
    let TokenBatch { inputs, next, .. } = TokenBatch::new(rows)?;
    for name in DECODERS {
        let model = Model::<LanguageModel>::new(&LanguageHparams::new(folder(name)), 0)?;
        let all = ops::log_softmax(&model.decoder().logits(&inputs, false)?, D::Minus1)?;
        let picked = all.gather(&next.maximum(0i64)?.unsqueeze(2)?, 2)?.squeeze(2)?;
        let expected = (picked * next.ge(0i64)?.to_dtype(DType::F32)?)?;
        assert_close(
            name,
            &values(&model.decoder().log_probabilities(&inputs, &next, false)?),
            &values(&expected),
            2e-5,
        );
    }
    Ok(())
}

#[test]
fn texts_in_one_row_have_the_embeddings_that_they_have_alone() -> Result<()> {
    let texts: [&[u32]; 3] = [&[4, 7, 9, 3, 8, 8, 5], &[6], &[3, 1, 9, 4]];
    for name in ENCODERS.into_iter().filter(|name| name.ends_with("masked")) {
        let encoder = nn::ParamStore::new(0)
            .build(|vb| Encoder::bare(&EncoderConfig::read(folder(name))?, vb))?;
        for pooling in [Pooling::First, Pooling::Mean] {
            let alone = |ids: &[u32]| {
                encoder.pooled(&Tokens::new(&Tensor::new(vec![ids.to_vec()], CPU)?), pooling, false)
            };
            let expected =
                Tensor::cat(&texts.into_iter().map(alone).collect::<Result<Vec<_>>>()?, 0)?;
            assert_close(
                name,
                &values(&encoder.embed(&texts, pooling, false)?),
                &values(&expected),
                2e-5,
            );
        }
    }
    Ok(())
}

#[test]
fn every_decoder_trains_adapters_and_is_its_base_without_them() -> Result<()> {
    let batch = TokenBatch::new(vec![vec![Sample::whole(vec![9, 2, 7, 3, 4, 4, 6])]])?;
    let logits = |model: &Model<LanguageModel>| {
        values(&context::no_grad(|| model.decoder().logits(&batch.inputs, false)).unwrap())
    };
    for name in DECODERS {
        let mut hparams = LanguageHparams::new(folder(name));
        let base = logits(&Model::<LanguageModel>::new(&hparams, 0)?);
        let embedding = if matches!(DecoderConfig::read(folder(name))?, DecoderConfig::Gpt2(_)) {
            "wte"
        } else {
            "embed_tokens"
        };
        hparams.lora = nn::LoraConfig::new(2).on(["all-linear", embedding]);
        let trainer = with_sgd(quiet(), 0.5, true).build()?;
        let tuned =
            trainer.fit::<LanguageModel>(&hparams, &DataLoader::repeating(batch.clone(), 2))?.model;
        assert!(logits(&tuned) != base, "{name}");
        assert_close(name, &lora::without_adapters(|| logits(&tuned)), &base, 1e-5);
    }
    Ok(())
}

/// Two updates on each rollout of two prompts. Returns how many answers have been scored too.
fn with_rewards(builder: TrainerBuilder, start: &LanguageHparams) -> Result<(Vec<f64>, usize)> {
    let (mut hparams, is_adapted) = (start.clone(), start.lora.rank > 0);
    (
        hparams.grpo.num_generations,
        hparams.grpo.max_completion_length,
        hparams.grpo.num_iterations,
    ) = (3, 5, 2);
    hparams.beta = Some(0.1);
    let scored = Arc::new(AtomicUsize::new(0));
    let count = scored.clone();
    hparams.rewards.push(Reward::new(move |answer| {
        count.fetch_add(1, Ordering::Relaxed);
        answer.completion.len() as f64 * answer.row["weight"].as_f64().unwrap()
    }));
    // The last of an epoch fills no update.
    let prompts = Corpus::of_prompts(
        (0..5).map(|row| (vec![7 + row; 2 + row as usize], json!({ "weight": row + 1 }))),
    )?;
    let trainer = with_sgd(builder.max_epochs(2), 0.01, is_adapted).build()?;
    let model = trainer.fit::<LanguageModel>(&hparams, &prompts.loader(1).shuffle(true))?.model;
    Ok((flat_parameters(model.to_device(&hparams, CPU)?.store()), scored.load(Ordering::Relaxed)))
}

#[test]
fn grpo_draws_the_same_answers_on_every_strategy() -> Result<()> {
    let scratch = temp_dir();
    let hparams = &tuning(Objective::Grpo, false, &scratch);
    let single = quiet().strategy(SingleDevice::new().gradient_accumulation(2));
    let (start, _) = with_rewards(single.clone().max_steps(0), hparams)?;
    let (expected, scored) = with_rewards(single, hparams)?;
    assert_eq!(scored, 2 * 4 * 3);
    let check = |layout: Layout| {
        let drift = drift(&with_rewards(layout(quiet()), hparams).unwrap().0, &expected, &start);
        assert!(drift < 1e-3, "drifted by {drift}");
    };
    on_every_strategy(2, check);
    check(&|builder| builder.strategy(FullySharded::new().replicas(2)));
    Ok(())
}

#[test]
fn grpo_resumes_bit_for_bit_at_any_update_and_scores_no_answer_twice() -> Result<()> {
    for is_adapted in [false, true] {
        let scratch = temp_dir();
        let hparams = &tuning(Objective::Grpo, is_adapted, &scratch);
        let run = |root: &tempfile::TempDir, steps| {
            let builder = writing_to(root.path()).strategy(DataParallel::new().replicas(2));
            with_rewards(builder.resume("last").max_steps(steps), hparams)
        };
        let (expected, all_scored) = run(&temp_dir(), 7)?;
        for stop in 1..6 {
            let root = temp_dir();
            let (_, earlier) = run(&root, stop)?;
            assert!(
                run(&root, 7)? == (expected.clone(), all_scored - earlier),
                "after {stop} updates"
            );
        }
    }
    Ok(())
}

#[test]
fn given_weights_need_a_reference_of_their_own() -> Result<()> {
    let (scratch, root) = (temp_dir(), temp_dir());
    let hparams = tuning(Objective::Dpo, false, &scratch);
    let first = root.path().join("first");
    with_sgd(quiet(), 0.5, false)
        .build()?
        .fit::<LanguageModel>(&hparams, &pairs("texts.jsonl")?)?
        .model
        .export(&first)?;
    let from_first = quiet().weights(&first).max_steps(1).build()?;
    assert_fails(
        from_first.fit::<LanguageModel>(&hparams, &pairs("texts.jsonl")?),
        &["model.reference"],
    );
    let mut named = hparams.clone();
    named.reference = Some(first);
    let loss = from_first.fit::<LanguageModel>(&named, &pairs("texts.jsonl")?)?.report.metrics["train_loss"];
    assert_close("the first loss", &[loss], &[2f64.ln()], 1e-5);
    Ok(())
}

#[test]
fn answers_count_from_where_they_leave_their_prompt() -> Result<()> {
    let formatter = Formatter::of(folder("llama"))?;
    let learnt = |samples: Vec<Sample>| {
        Vec::from_iter(samples.iter().map(|one| super::chats::learnt(&formatter, one)))
    };
    assert_eq!(
        learnt(formatter.completions("a film", &[" was", " is not"])?),
        [" was<|endoftext|>", " is not<|endoftext|>"]
    );
    // The space at the end of this prompt becomes part of the next token.
    assert_eq!(learnt(formatter.completions("a ", &["film"])?), [" film<|endoftext|>"]);
    Ok(())
}
