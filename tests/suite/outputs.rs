//! What a run writes replaces nothing unasked, and holds what it says.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use candle_lightning::callbacks::{Ema, ModelCheckpoint};
use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::nn::{Embedding, Linear, Lora, LoraConfig};
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Pretrained, Weights};
use serde::{Deserialize, Serialize};

use crate::support::*;

#[test]
fn an_output_never_replaces_the_model_a_checkpoint_or_another_output() -> Result<()> {
    let root = temp_dir();
    let data = numbers([1], 1);
    let path = root.path().join("model.safetensors");
    let fitted = script().fit(writing_to(root.path()).export(&path), &data)?;
    let checkpoint = fitted.report.last_model_path.unwrap();
    let before = contents(root.path());

    let other_spelling = root.path().join("lightning_logs/../model.safetensors");
    let predicted =
        quiet().build()?.predict_to_file(&Model::<Probe>::load(&path)?, &data, other_spelling);
    assert_fails(predicted, &["is the model", "predictions"]);
    assert_fails(
        script().fit(quiet().export(&path).summary(&path), &data),
        &["export and summary"],
    );
    assert_fails(script().fit(quiet().weights(&path).summary(&path), &data), &["is the model"]);
    assert_fails(script().fit(quiet().export(checkpoint), &data), &["is a checkpoint"]);
    assert!(contents(root.path()) == before);
    Ok(())
}

#[cfg(unix)]
#[test]
fn links_pipes_and_devices_are_written_through() -> Result<()> {
    use std::os::unix::fs::{FileTypeExt, symlink};

    let root = temp_dir();
    let [link, target, pipe, device] =
        ["link", "target", "pipe", "device"].map(|name| root.path().join(name));
    symlink("target", &link).unwrap();
    symlink("/dev/null", &device).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let reader = std::thread::spawn({
        let pipe = pipe.clone();
        move || fs::read_to_string(pipe).unwrap()
    });
    script().fit(quiet().export(&link).summary(&pipe), &numbers([3], 1))?;
    script().fit(quiet().summary(&device), &numbers([3], 1))?;

    assert!(link.is_symlink() && device.is_symlink());
    assert_eq!(Model::<Probe>::load(target)?.weight(), -3.);
    assert!(pipe.metadata().unwrap().file_type().is_fifo());
    assert!(reader.join().unwrap().contains("global_step"));
    Ok(())
}

#[test]
fn a_bad_sample_or_a_failed_step_saves_the_last_whole_update() -> Result<()> {
    let gradients: InMemory<f32> = (1..=9).map(|number| number as f32).collect();
    let refuse_seven =
        |number: f32| if number == 7. { Err(Error::other("damaged")) } else { Ok(number) };
    let damaged = DataLoader::new(gradients.map(refuse_seven), 1);
    let failing = script().train(move |weight, batch, _| {
        refuse_seven(values(batch)[0] as f32)?;
        mean_gradient(weight, batch)
    });
    on_every_strategy(2, |strategy| {
        for (script, data) in [(&script(), &damaged), (&failing, &numbers(1..10, 1))] {
            let root = temp_dir();
            assert_fails(script.fit(strategy(writing_to(root.path())), data), &["damaged"]);
            let saved = version(&root, 0).join("checkpoints/epoch=0-step=3.ckpt");
            assert_eq!(Model::<Probe>::load(saved).unwrap().weight(), -1.5 - 3.5 - 5.5);
        }
    });
    Ok(())
}

#[test]
fn keeping_all_checkpoints_does_not_make_each_larger() -> Result<()> {
    let root = temp_dir();
    let all = ModelCheckpoint::new()
        .every_n_steps(1)
        .save_top_k(candle_lightning::trainer::Count::UNLIMITED);
    script().fit(writing_to(root.path()).checkpoint(all), &numbers(0..60, 1))?;
    let size = |step| {
        let path = version(&root, 0).join(format!("checkpoints/epoch=0-step={step}.ckpt"));
        path.metadata().unwrap().len()
    };
    assert!(size(59) < size(10) + 100, "{} and {}", size(10), size(59));
    Ok(())
}

/// A language model whose head has the embedding's weight, and an adapter.
struct Tied {
    words: Embedding,
    head: Lora,
}

impl Tied {
    fn logits(&self, batch: &Tensor) -> Result<Tensor> {
        Ok(batch.to_dtype(DType::U32)?.apply(&self.words)?.apply_t(&self.head, false)?)
    }
}

impl LightningModule for Tied {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        let words = nn::embedding(5, 4, vb.pp("words"))?;
        let base = Linear::new(words.embeddings().clone(), None);
        Ok(Self { head: nn::lora(base, LoraConfig::new(2), vb.pp("words"))?, words })
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(nn::loss::cross_entropy(&self.logits(batch)?, &(4. - batch)?.to_dtype(DType::U32)?)?)
    }

    fn predict_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        self.logits(batch)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        OptimizerConfig::new(Sgd::new(0.02)).parameters([nn::lora::PARAMETERS]).into()
    }
}

#[test]
fn an_adapter_on_a_tied_head_exports_the_model_that_was_trained() -> Result<()> {
    let root = temp_dir();
    let path = root.path().join("tuned");
    let trainer = quiet().max_epochs(5).export(&path).build()?;
    let trained = trainer.fit::<Tied>(&(), &numbers(0..5, 5))?.model;
    let logits =
        |model: &Tied| values(&model.logits(&Tensor::arange(0f32, 5., CPU).unwrap()).unwrap());
    assert_ne!(logits(&trained), logits(&*Model::new(&(), 0)?));
    assert_eq!(logits(&trained), logits(&*Model::load(&path)?));

    let for_others = quiet().export(root.path().join("folder")).build()?;
    assert_fails(
        for_others.fit::<Tied>(&(), &WithConfig),
        &["cannot be merged", "export_as=adapter"],
    );
    Ok(())
}

/// Makes an export pass for a model of `transformers`.
struct WithConfig;

impl DataModule for WithConfig {
    type Batch = Tensor;

    fn train_dataloader(&self) -> Result<DataLoader<Tensor>> {
        Ok(numbers(0..5, 5))
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        export.add_file("config.json", "{}");
        Ok(())
    }
}

#[test]
fn an_average_leaves_out_frozen_weights() -> Result<()> {
    let root = temp_dir();
    let trainer = writing_to(root.path()).max_epochs(2).callback(Ema::new(0.5)).build()?;
    let report = trainer.fit::<Tied>(&(), &numbers(0..5, 5))?.report;
    let checkpoint = Checkpoint::read(report.last_model_path.unwrap())?;
    let copies = |name| checkpoint.tensors().keys().filter(|key| key.ends_with(name)).count();
    assert_eq!(copies("words.weight"), 1);
    assert_eq!(copies("words.lora_A"), 2);
    Ok(())
}

/// Takes one layer of the published model in a folder, and exports its configuration too.
struct Encoder {
    weight: Tensor,
    source: PathBuf,
}

impl LightningModule for Encoder {
    type Config = PathBuf;
    type Batch = Tensor;

    fn new(source: &PathBuf, vb: VarBuilder) -> Result<Self> {
        Ok(Self { weight: vb.get((), "weight")?, source: source.clone() })
    }

    fn pretrained(source: &PathBuf) -> Result<Option<Weights>> {
        Ok(Some(Weights::new(source).unused(["pooler"])))
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        mean_gradient(&self.weight, batch)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        export.copy_files(&Pretrained::open(&self.source)?, &["config.json"])
    }

    fn configure_optimizers(_: &PathBuf) -> Optimizers {
        Sgd::new(1.).into()
    }
}

#[test]
fn an_export_agrees_with_the_configuration_that_it_copies() -> Result<()> {
    let published = temp_dir();
    let half = |value: f32| Tensor::new(value, CPU).unwrap().to_dtype(DType::BF16).unwrap();
    let tensors = [("weight", half(2.)), ("pooler.dense.bias", half(7.))].into();
    candle_lightning::candle::safetensors::save(
        &tensors,
        published.path().join("model.safetensors"),
    )?;
    fs::write(published.path().join("config.json"), r#"{"dtype": "bfloat16"}"#).unwrap();

    let root = temp_dir();
    let path = root.path().join("tuned");
    quiet().export(&path).build()?.fit::<Encoder>(&published.path().into(), &numbers([3], 1))?;
    let export = Pretrained::open(&path)?;
    assert_eq!(export.json::<serde_json::Value>("config.json")?["dtype"], "float32");
    let tensors = candle_lightning::candle::safetensors::load(path.join("model.safetensors"), CPU)?;
    assert_eq!(tensors["weight"].to_scalar::<f32>()?, -1.);
    assert_eq!(tensors["pooler.dense.bias"].to_scalar::<f32>()?, 7.);
    assert_eq!(values(&Model::<Encoder>::load(&path)?.weight), [-1.]);
    Ok(())
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Loss {
    Focal { gamma: f64 },
    Smooth { share: f64 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Choices {
    loss: Loss,
    class_weights: BTreeMap<String, f64>,
    bounds: Vec<f32>,
    most: Option<f64>,
}

impl Default for Choices {
    fn default() -> Self {
        Self {
            loss: Loss::Focal { gamma: 2. },
            class_weights: [("cat".into(), 1.)].into(),
            bounds: vec![f32::NEG_INFINITY, f32::NAN],
            most: Some(f64::INFINITY),
        }
    }
}

struct Chosen {
    weight: Tensor,
    choices: Choices,
}

impl LightningModule for Chosen {
    type Config = Choices;
    type Batch = Tensor;

    fn new(choices: &Choices, vb: VarBuilder) -> Result<Self> {
        Ok(Self { weight: vb.get((), "weight")?, choices: choices.clone() })
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        mean_gradient(&self.weight, batch)
    }

    fn configure_optimizers(_: &Choices) -> Optimizers {
        Sgd::new(1.).into()
    }
}

#[test]
fn hyperparameters_that_are_not_finite_come_back() -> Result<()> {
    let root = temp_dir();
    let export = root.path().join("export");
    let builder = writing_to(root.path()).resume("last").export(&export);
    builder.clone().build()?.fit::<Chosen>(&Choices::default(), &numbers([1], 1))?;
    let report =
        builder.max_epochs(2).build()?.fit::<Chosen>(&Choices::default(), &numbers([1], 1))?.report;
    assert_eq!(report.log_dir, Some(version(&root, 0)));
    for path in [export, report.last_model_path.unwrap()] {
        let loaded = Model::<Chosen>::load(path)?;
        assert_eq!(format!("{:?}", loaded.choices), format!("{:?}", Choices::default()));
    }
    Ok(())
}

#[test]
fn a_resume_notices_another_variant_or_entry() -> Result<()> {
    let root = temp_dir();
    let data = numbers([1], 1);
    let first = writing_to(root.path()).build()?.fit::<Chosen>(&Choices::default(), &data)?;
    let resuming = writing_to(root.path()).resume(first.report.last_model_path.unwrap()).build()?;
    let smooth = Choices { loss: Loss::Smooth { share: 0.1 }, ..Choices::default() };
    assert_fails(resuming.fit::<Chosen>(&smooth, &data), &["model.loss", "Focal", "Smooth"]);
    let mut with_dogs = Choices::default();
    with_dogs.class_weights.insert("dog".into(), 3.);
    assert_fails(resuming.fit::<Chosen>(&with_dogs, &data), &["model.class_weights", "dog"]);
    let unbounded = Choices { most: None, ..Choices::default() };
    assert_fails(resuming.fit::<Chosen>(&unbounded, &data), &["model.most"]);
    Ok(())
}

/// Applies one layer with its adapter, and again without.
struct Twice {
    plain: Linear,
    adapted: Lora,
}

impl Twice {
    fn output(&self) -> Result<Tensor> {
        Ok(Tensor::new(&[[1f32, 2.]], CPU)?.apply_t(&self.adapted, false)?.apply(&self.plain)?)
    }
}

impl LightningModule for Twice {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        let plain = nn::linear(2, 2, vb.clone())?;
        Ok(Self { adapted: nn::lora(plain.clone(), LoraConfig::new(1), vb)?, plain })
    }

    fn training_step(&self, _: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(self.output()?.mean_all()?)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(0.1).into()
    }
}

#[test]
fn a_tie_that_shows_only_in_a_step_keeps_its_adapter_apart() -> Result<()> {
    let root = temp_dir();
    let path = root.path().join("tuned");
    let trained = quiet().export(&path).build()?.fit::<Twice>(&(), &numbers(0..3, 1))?.model;
    assert_eq!(values(&Model::<Twice>::load(&path)?.output()?), values(&trained.output()?));
    Ok(())
}
