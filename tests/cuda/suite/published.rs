//! Published architectures on CUDA, and adapters over their frozen weights.

use candle_lightning::TrainerBuilder;
use candle_lightning::nn::LoraConfig;
use candle_lightning::nn::frozen::Format;
use candle_lightning::prelude::*;
use candle_lightning::trainer::Precision;
use candle_lightning_models::decoder::Generation;
use candle_lightning_models::language_model::{LanguageHparams, LanguageModel};
use candle_lightning_models::text::{Corpus, Formatter, Sample, TokenBatch};
use candle_lightning_strategies::{DataParallel, FullySharded};

use crate::counts::dry;
use crate::gpu::{gpu, several_devices, take_counts};
use crate::networks::*;
use crate::objectives::{assert_dpo_matches, assert_embedder_matches, assert_grpo_matches};
use crate::support::{CPU, assert_close, drift, flat_parameters, quiet, temp_dir, writing_to};
use crate::workloads::{Trained, on_cpu, on_cuda, with_sgd};

#[test]
fn every_architecture_has_the_loss_and_the_gradients_of_transformers() -> Result<()> {
    let _gpu = gpu();
    let mut names = DECODERS.into_iter().chain(ENCODERS).chain(PICTURES);
    names.try_for_each(|name| assert_step_matches(name, on_cuda(quiet())))
}

fn adapted(format: Format) -> LanguageHparams {
    let mut hparams = LanguageHparams::new(folder("llama"));
    hparams.lora = LoraConfig::new(2).on(["v_proj", "up_proj"]);
    hparams.lora.dropout = 0.1;
    hparams.base_format = format;
    hparams
}

fn tune(format: Format, builder: TrainerBuilder) -> Result<Trained> {
    let chats = Corpus::read(folder("chats.jsonl"), &Formatter::of(folder("llama"))?, 104)?;
    let trainer = with_sgd(builder).build()?;
    let fitted = trainer.fit::<LanguageModel>(&adapted(format), &chats.packed(104).loader(1))?;
    Ok(Trained { store: fitted.model.store().clone(), report: fitted.report })
}

#[test]
fn adapters_on_packed_chats_give_the_cpus_weights_over_frozen_weights_of_every_format() -> Result<()>
{
    let _gpu = gpu();
    let two = || quiet().strategy(DataParallel::new().replicas(2)).max_steps(2);
    for format in [Format::Auto, Format::F16, Format::Q8, Format::Q4] {
        let start = tune(format, on_cpu(quiet()).max_steps(0))?.weights();
        let expected = tune(format, on_cpu(two()))?;
        let found = tune(format, on_cuda(two()))?;
        assert!(drift(&found.weights(), &expected.weights(), &start) < 1e-3, "{format:?}");

        let in_16_bits = tune(format, on_cuda(two()).precision(Precision::Bf16Mixed))?;
        let loss = |trained: &Trained| [trained.report.metrics["train_loss"]];
        assert_close("loss in bf16", &loss(&in_16_bits), &loss(&expected), 1e-2);
    }
    Ok(())
}

#[test]
fn a_sharded_llama_gets_the_cpus_weights_with_and_without_adapters() -> Result<()> {
    let _gpu = gpu();
    let chats = Corpus::read(folder("chats.jsonl"), &Formatter::of(folder("llama"))?, 104)?;
    for hparams in
        [LanguageHparams::new(folder("llama")), adapted(Format::Auto), adapted(Format::Q4)]
    {
        let weights = |builder: TrainerBuilder| -> Result<_> {
            let fitted = with_sgd(builder)
                .build()?
                .fit::<LanguageModel>(&hparams, &chats.packed(104).loader(1))?;
            Ok(flat_parameters(fitted.model.to_device(&hparams, CPU)?.store()))
        };
        let single = on_cpu(quiet()).strategy(SingleDevice::new().gradient_accumulation(2));
        let sharded =
            on_cuda(quiet()).strategy(FullySharded::new().replicas(2)).devices(several_devices());
        let [start, expected] = [0, 2].map(|steps| weights(single.clone().max_steps(steps)));
        let drift = drift(&weights(sharded.max_steps(2))?, &expected?, &start?);
        assert!(drift < 1e-3, "{:?} drifts by {drift}", hparams.lora);
    }
    Ok(())
}

#[test]
fn a_packed_row_trains_in_memory_that_is_linear_in_its_length() {
    dry(|| {
        let [short, long] = [8_192, 32_768].map(|tokens| {
            let row = vec![Sample::whole(vec![1; 33]); tokens / 32];
            let data = DataLoader::repeating(TokenBatch::new(vec![row]).unwrap(), 2);
            take_counts();
            on_cuda(quiet())
                .build()
                .unwrap()
                .fit::<LanguageModel>(&adapted(Format::Auto), &data)
                .unwrap();
            take_counts().unwrap().peak_bytes
        });
        println!("peak bytes: {short} and {long}");
        assert!(long <= 4 * short, "{long} and {short}");
    });
}

#[test]
fn adapters_resume_bit_for_bit() -> Result<()> {
    let _gpu = gpu();
    let until = |root: &tempfile::TempDir, steps| {
        let builder = on_cuda(writing_to(root.path())).max_steps(steps).resume("last");
        tune(Format::Q4, builder).map(|trained| trained.weights())
    };
    let halves = temp_dir();
    until(&halves, 1)?;
    assert!(until(&halves, 3)? == until(&temp_dir(), 3)?);
    Ok(())
}

#[test]
fn a_decoder_writes_what_transformers_does() -> Result<()> {
    let gpu = gpu();
    let hparams = adapted(Format::Auto);
    let model = Model::<LanguageModel>::new(&hparams, 0)?.to_device(&hparams, &gpu.device)?;
    let text: Vec<u32> = expected("llama")["written"].to_dtype(DType::U32)?.to_vec1()?;
    let written =
        model.decoder().generate(&[&text[..3], &text[..5]], &Generation::new(3).stop_tokens([]))?;
    assert_eq!(written, [&text[3..6], &text[5..]]);
    Ok(())
}

fn on_two_devices(builder: TrainerBuilder) -> TrainerBuilder {
    on_cuda(builder).strategy(DataParallel::new().replicas(2)).devices(several_devices())
}

#[test]
fn dpo_has_the_losses_of_trl() -> Result<()> {
    let _gpu = gpu();
    assert_dpo_matches(&on_two_devices)
}

#[test]
fn grpo_has_the_losses_of_trl() -> Result<()> {
    let _gpu = gpu();
    assert_grpo_matches(&on_two_devices)
}

#[test]
fn the_embedder_has_the_losses_of_sentence_transformers() -> Result<()> {
    let _gpu = gpu();
    assert_embedder_matches(&on_two_devices)
}
