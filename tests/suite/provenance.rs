//! Published weights that move, and what errors and stored files may show.

use std::fs;
use std::path::{Path, PathBuf};

use candle_lightning::candle::safetensors;
use candle_lightning::nn::{LoraConfig, frozen};
use candle_lightning::prelude::*;
use candle_lightning::trainer::ExportAs;
use candle_lightning::weights::{Export, Pretrained, Weights};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::support::*;

#[derive(Serialize, Deserialize)]
struct Settings {
    folder: PathBuf,
    url: String,
}

/// Adapts one frozen layer of the model in a folder.
struct Adapted {
    layer: nn::Linear,
    folder: PathBuf,
}

impl LightningModule for Adapted {
    type Config = Settings;
    type Batch = Tensor;

    fn new(settings: &Settings, vb: VarBuilder) -> Result<Self> {
        let adapted =
            || LoraConfig::new(1).on(["layer"]).add_to(|| nn::linear_no_bias(2, 2, vb.pp("layer")));
        Ok(Self {
            layer: frozen::hold(frozen::Format::Auto, adapted)?,
            folder: settings.folder.clone(),
        })
    }

    fn pretrained(settings: &Settings) -> Result<Option<Weights>> {
        Ok(Some(Weights::new(settings.folder.join("model.safetensors")).unused(["pooler"])))
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(Tensor::stack(&[batch, batch], 1)?.apply(&self.layer)?.mean_all()?)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        export.copy_files(&Pretrained::open(&self.folder)?, &["config.json"])
    }

    fn configure_optimizers(_: &Settings) -> Optimizers {
        Sgd::new(0.1).into()
    }
}

fn at(folder: &Path) -> Settings {
    Settings { folder: folder.into(), url: "https://me:hunter2@example.invalid/data".into() }
}

fn publish(folder: &Path) -> Result<Settings> {
    fs::create_dir(folder).unwrap();
    fs::write(folder.join("config.json"), "{}").unwrap();
    let weight = Tensor::new(&[[1f32, 2.], [3., 4.]], CPU)?;
    let tensors = [("layer.weight", weight), ("pooler.bias", Tensor::new(7f32, CPU)?)].into();
    safetensors::save(&tensors, folder.join("model.safetensors"))?;
    Ok(at(folder))
}

#[test]
fn a_run_goes_on_after_the_folder_around_its_weights_has_moved() -> Result<()> {
    let root = temp_dir();
    let [first, second] = ["first", "second"].map(|name| root.path().join(name));
    let fit = |settings: &Settings, epochs: usize| {
        let trainer = writing_to(root.path()).resume("last").max_epochs(epochs).build()?;
        Ok::<_, Error>(trainer.fit::<Adapted>(settings, &numbers([1], 1))?.report)
    };
    let checkpoint = fit(&publish(&first)?, 1)?.last_model_path.unwrap();
    fs::rename(&first, &second).unwrap();
    assert_fails(Model::<Adapted>::load_from_checkpoint(&checkpoint), &["first", "is gone"]);
    assert_eq!(fit(&at(&second), 2)?.log_dir, Some(version(&root, 0)));
    Ok(())
}

#[test]
fn a_checkpoint_refers_to_frozen_weights_by_the_xxh3_of_their_bytes() -> Result<()> {
    let root = temp_dir();
    let settings = publish(&root.path().join("base"))?;
    let report =
        writing_to(root.path()).build()?.fit::<Adapted>(&settings, &numbers([1], 1))?.report;
    let header: Value =
        Pretrained::open(report.last_model_path.unwrap())?.recorded("candle_lightning")?.unwrap();
    // xxhash.xxh3_64_hexdigest(struct.pack("<4f", 1, 2, 3, 4))
    assert_eq!(header["frozen"]["hash"], "a82f522ec4510db4");
    Ok(())
}

#[test]
fn an_export_needs_the_base_only_at_the_start() -> Result<()> {
    for (format, name) in [
        (ExportAs::Adapter, "base_model.model.layer.lora_A.weight"),
        (ExportAs::Merged, "pooler.bias"),
    ] {
        let root = temp_dir();
        let [base, export] = ["base", "export"].map(|name| root.path().join(name));
        let settings = publish(&base)?;
        let (remove, _) = Spy::at("on_train_start", move |_| fs::remove_dir_all(&base).unwrap());
        let trainer = quiet().callback(remove).export(&export).export_as(format).build()?;
        trainer.fit::<Adapted>(&settings, &numbers([1], 1))?;
        let file = file_names(&export).into_iter().find(|name| name.ends_with(".safetensors"));
        assert!(safetensors::load(export.join(file.unwrap()), CPU)?.contains_key(name));
    }
    Ok(())
}

#[test]
fn an_export_spares_files_that_no_export_wrote() -> Result<()> {
    let root = temp_dir();
    let model = Model::<Adapted>::new(&publish(&root.path().join("base"))?, 0)?;
    let probe = Model::<Probe>::new(&script(), 0)?;
    let [folder, weights, config] =
        ["out", "out/model.safetensors", "out/config.json"].map(|name| root.path().join(name));
    probe.export(&weights)?;
    fs::write(&config, "Mine.").unwrap();
    assert_fails(model.export(&folder), &["config.json", "no part of an earlier export"]);
    assert_fails(probe.export(&config), &["config.json", "no part of an earlier export"]);
    assert_eq!(fs::read_to_string(&config).unwrap(), "Mine.");
    fs::remove_file(&config).unwrap();
    model.export(&folder)?;
    assert_fails(probe.export(&weights), &["config.json", "of another model"]);

    // An export that does not list its files, and has no tensors.
    let header = br#"{"__metadata__":{"module":"Old","hparams":"null"}}"#;
    fs::write(&weights, [&(header.len() as u64).to_le_bytes()[..], header].concat()).unwrap();
    model.export(&folder)
}

#[test]
fn a_checkpoint_folder_that_becomes_a_file_is_an_error() {
    let root = temp_dir();
    let folder = version(&root, 0).join("checkpoints");
    let (replace, _) = Spy::at("on_train_epoch_start", move |_| {
        fs::remove_dir(&folder).and_then(|()| fs::write(&folder, "")).unwrap();
    });
    let fitted = script().fit(writing_to(root.path()).callback(replace), &numbers([1], 1));
    assert_fails(fitted, &["checkpoints", "is not a folder"]);
}

#[test]
fn no_file_of_a_run_holds_a_password_of_its_hyperparameters() -> Result<()> {
    let root = temp_dir();
    let settings = publish(&root.path().join("base"))?;
    let trainer = writing_to(root.path()).export(root.path().join("export")).build()?;
    trainer.fit::<Adapted>(&settings, &numbers([1], 1))?;
    for (path, bytes) in contents(root.path()) {
        assert!(!String::from_utf8_lossy(&bytes).contains("hunter2"), "{path:?}");
    }
    Ok(())
}

#[test]
fn an_error_shows_no_secrets_of_urls() {
    let cases = [
        ("at https://me:pw@host:8/a@b, sorry", "at https://***@host:8/a@b, sorry"),
        ("\"HTTP://token@host\"", "\"HTTP://***@host\""),
        ("postgres://me:p@ss@host/db", "postgres://***@host/db"),
        ("http://me:p/w@host/a", "http://***@host/a"),
        (
            "https://host/a?v=1&X-Amz-Signature=ab&token=c d",
            "https://host/a?v=1&X-Amz-Signature=***&token=*** d",
        ),
        ("http://a:b@one,http://c:d@two", "http://***@one,http://***@two"),
    ];
    for (message, expected) in cases {
        assert_eq!(Error::other(message).to_string(), expected);
    }
    let harmless = "ssh://git@host/a https://[::1]:8/model@main?v=1 me@host";
    assert_eq!(Error::other(harmless).to_string(), harmless);
}

#[test]
fn a_huge_message_keeps_its_start_and_its_remedy() {
    let message = Error::Data(format!("line 3: {}; cut it", "\u{e9}".repeat(50_000))).to_string();
    assert!(
        message.len() < 8000 && message.starts_with("line 3: ") && message.ends_with("; cut it")
    );
}
