//! Starting from weights, and exporting them.

use candle_lightning::callbacks::ModelCheckpoint;
use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::prelude::*;
use candle_lightning::trainer::ExportFrom;
use candle_lightning::weights::{Export, Pretrained};
use candle_lightning_examples::image_classifier::{ImageClassifier, ImageHparams};
use candle_lightning_examples::models::{Arch, Classifier};
use serde_json::json;

use crate::support::*;

#[test]
fn a_resnet_from_half_precision_weights_has_torchvisions_gradients() -> Result<()> {
    let hparams: ImageHparams =
        serde_json::from_value(json!({ "width": 2, "classes": ["a", "b"] })).unwrap();
    let (start, expected) = (fixture("pretrained/resnet"), fixture("pretrained/resnet-step"));
    let batch = DataLoader::repeating((expected["pixels"].clone(), expected["labels"].clone()), 1);
    let trainer = quiet()
        .weights(fixture_path("pretrained/resnet.safetensors"))
        .optimizers(Sgd::new(1.))
        .build()?;
    for parameter in trainer.fit::<ImageClassifier>(&hparams, &batch)?.model.store().parameters() {
        let gradient =
            (start[parameter.name()].to_dtype(DType::F32)? - parameter.tensor().as_tensor())?;
        assert_close(
            parameter.name(),
            &values(&gradient),
            &values(&expected[parameter.name()]),
            1e-3,
        );
    }
    Ok(())
}

#[test]
fn names_are_renamed_and_layers_left_fresh() -> Result<()> {
    let (root, hparams) = (temp_dir(), tiny(Arch::Mlp));
    let (published, fresh) =
        (Model::<Classifier>::new(&hparams, 1)?, Model::<Classifier>::new(&hparams, 0)?);
    let tensors = published
        .store()
        .named_tensors()
        .into_iter()
        .map(|(name, var)| (format!("net.{name}"), var.to_dtype(DType::F64).unwrap()));
    candle_lightning::candle::safetensors::save(
        &tensors.collect(),
        root.path().join("model.safetensors"),
    )?;
    let start = |builder: candle_lightning::TrainerBuilder| {
        builder
            .weights(root.path())
            .max_steps(0)
            .build()?
            .fit::<Classifier>(&hparams, &clothes(8, 4, 0.))
    };

    let found = flat_parameters(
        start(quiet().rename_weights("net.", "").fresh_layers(["fc3"]))?.model.store(),
    );
    let head = found.len() - 10 * (hparams.hidden + 1);
    assert_eq!(
        found,
        [&flat_parameters(published.store())[..head], &flat_parameters(fresh.store())[head..]]
            .concat()
    );
    assert_fails(start(quiet()), &["missing [fc1.weight", "unexpected [net.fc1.bias"]);
    assert_fails(
        start(quiet().rename_weights("net.fc1", "fc2").rename_weights("net.", "")),
        &["two tensors", "fc2.bias"],
    );
    Ok(())
}

#[test]
fn the_best_weights_can_be_exported() -> Result<()> {
    let root = temp_dir();
    let path = root.path().join("best");
    let best = || writing_to(root.path()).max_epochs(3).export(&path).export_from(ExportFrom::Best);
    assert_fails(best().build(), &["checkpoint.monitor"]);
    // With the loss as its score, the best epoch is the first.
    let worst_first =
        ModelCheckpoint::new().monitor("val_loss").mode(candle_lightning::metrics::Goal::Max);
    let data = (clothes(16, 4, 0.), clothes(16, 4, 0.));
    let fitted =
        best().checkpoint(worst_first).build()?.fit::<Classifier>(&tiny(Arch::Mlp), &data)?;
    let first = Checkpoint::read(fitted.report.best_model_path.unwrap())?;
    assert_eq!(first.epoch(), 0);
    assert_eq!(
        values(&Pretrained::open(&path)?.tensors()?["fc1.weight"]),
        values(&first.tensors()["state_dict/fc1.weight"])
    );
    let validated = quiet().build()?.validate(&Model::<Classifier>::load(&path)?, &data.1)?;
    assert_eq!(Some(validated.metrics["val_loss"]), fitted.report.best_model_score);
    assert_ne!(
        flat_parameters(Model::<Classifier>::load(&path)?.store()),
        flat_parameters(fitted.model.store())
    );
    Ok(())
}

/// Copies a file in a folder of its source, as sentence-transformers has them.
struct WithPooling(Pretrained);

impl DataModule for WithPooling {
    type Batch = (Tensor, Tensor);

    fn train_dataloader(&self) -> Result<DataLoader<Self::Batch>> {
        Ok(clothes(4, 4, 0.))
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        export.copy_files(&self.0, &["1_Pooling/config.json", "2_Dense/config.json"])
    }
}

#[test]
fn an_export_copies_and_replaces_files_in_folders() -> Result<()> {
    let (source, root) = (temp_dir(), temp_dir());
    std::fs::create_dir(source.path().join("1_Pooling")).unwrap();
    for content in ["first", "second"] {
        std::fs::write(source.path().join("1_Pooling/config.json"), content).unwrap();
        let data = WithPooling(Pretrained::open(source.path())?);
        quiet()
            .export(root.path().join("tuned"))
            .build()?
            .fit::<Classifier>(&tiny(Arch::Mlp), &data)?;
        assert_eq!(
            std::fs::read_to_string(root.path().join("tuned/1_Pooling/config.json")).unwrap(),
            content
        );
    }
    assert_fails(
        Pretrained::open(source.path())?.find("1_Pooling/../../x"),
        &["not the name of a file"],
    );
    Ok(())
}
