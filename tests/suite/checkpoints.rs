//! What is saved and kept, and what is refused.

use std::fs;

use candle_lightning::callbacks::ModelCheckpoint;
use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::metrics::Goal;
use candle_lightning::prelude::*;
use candle_lightning::trainer::Count;
use candle_lightning_examples::models::{Arch, Classifier, Hparams};

use crate::support::*;

const LOSSES: [f64; 8] = [3., 1., f64::NAN, 2., 1., 5., 6., 7.];

/// The files that eight epochs of one update leave, and the steps in them.
fn kept(checkpoint: ModelCheckpoint) -> Vec<(String, usize)> {
    let root = temp_dir();
    let builder = writing_to(root.path()).max_epochs(8).checkpoint(checkpoint);
    Script::with_val_losses(&LOSSES).fit(builder, &(numbers([1], 1), numbers([0], 1))).unwrap();
    let dir = version(&root, 0).join("checkpoints");
    let with_step = |name: String| {
        (name.replace(".ckpt", ""), Checkpoint::read(dir.join(name)).unwrap().global_step())
    };
    file_names(&dir).into_iter().map(with_step).collect()
}

#[track_caller]
fn assert_keeps(checkpoint: ModelCheckpoint, expected: &[(&str, usize)]) {
    assert_eq!(
        kept(checkpoint).iter().map(|(name, step)| (name.as_str(), *step)).collect::<Vec<_>>(),
        expected
    );
}

/// Lightning's `last.ckpt` would hold step 2.
#[test]
fn the_best_are_kept_and_last_means_newest() {
    let ranked = || ModelCheckpoint::new().monitor("val_loss").filename("{step}");
    assert_keeps(ranked(), &[("last", 8), ("step=2", 2)]);
    assert_keeps(
        ranked().save_top_k(3),
        &[("last", 8), ("step=2", 2), ("step=4", 4), ("step=5", 5)],
    );
    assert_keeps(ranked().mode(Goal::Max).save_last(false), &[("step=8", 8)]);
    assert_keeps(ranked().save_top_k(0), &[("last", 8)]);
}

#[test]
fn periodic_saves_keep_their_rhythm() {
    let all = || {
        ModelCheckpoint::new()
            .save_top_k(Count::UNLIMITED)
            .filename("{step}")
            .auto_insert_metric_name(false)
    };
    assert_keeps(ModelCheckpoint::new(), &[("epoch=6-step=7", 7), ("epoch=7-step=8", 8)]);
    assert_keeps(all().every_n_epochs(3), &[("3", 3), ("6", 6), ("8", 8)]);
    assert_keeps(all().every_n_epochs(0).every_n_steps(5), &[("5", 5), ("8", 8)]);
    assert_eq!(kept(all().every_n_epochs(0).every_n_minutes(1e-12)).len(), 8);
}

#[test]
fn names_take_formats_and_never_clash() {
    assert_keeps(
        ModelCheckpoint::new().save_top_k(1).filename("{epoch:02d}-{val:.2f}"),
        &[("epoch=07-val=0.00", 8)],
    );
    let same =
        ModelCheckpoint::new().save_top_k(Count::UNLIMITED).every_n_epochs(3).filename("model");
    assert_keeps(same, &[("model-v1", 6), ("model-v2", 8), ("model", 3)]);
    assert_fails(
        quiet()
            .enable_checkpointing(true)
            .checkpoint(ModelCheckpoint::new().filename("../up"))
            .build(),
        &["checkpoint.filename"],
    );
}

#[test]
fn a_fresh_run_spares_the_files_of_another() -> Result<()> {
    let root = temp_dir();
    let dir = root.path().join("shared");
    let fit = |gradient| {
        script().fit(
            writing_to(root.path())
                .checkpoint(ModelCheckpoint::new().dirpath(&dir).save_last(true)),
            &numbers([gradient], 1),
        )
    };
    fit(1).and(fit(2))?;
    let weight =
        |name: &String| Model::<Probe>::load_from_checkpoint(dir.join(name)).unwrap().weight();
    assert_eq!(
        file_names(&dir),
        ["epoch=0-step=1-v1.ckpt", "epoch=0-step=1.ckpt", "last-v1.ckpt", "last.ckpt"]
    );
    assert_eq!(file_names(&dir).iter().map(weight).collect::<Vec<_>>(), [-2., -1., -2., -1.]);
    Ok(())
}

#[test]
fn any_damage_is_refused_by_name() -> Result<()> {
    let root = temp_dir();
    let whole = fs::read(
        script().fit(writing_to(root.path()), &numbers([1], 1))?.report.last_model_path.unwrap(),
    )
    .unwrap();
    let path = root.path().join("damaged.ckpt");
    let refused = |bytes: &[u8], reason| {
        fs::write(&path, bytes).unwrap();
        assert_fails(Checkpoint::read(&path), &["damaged.ckpt", reason]);
    };
    for at in 0..whole.len() {
        refused(&whole[..at], "truncated");
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 8);
        refused(&flipped, "");
    }
    let key = b"\"format_version\":\"";
    let mut newer = whole.clone();
    newer[whole.windows(key.len()).position(|window| window == key).unwrap() + key.len()] = b'9';
    refused(&newer, "format version 9, newer");
    Ok(())
}

#[test]
fn models_load_from_checkpoints_and_from_weights() -> Result<()> {
    let (root, hparams) = (temp_dir(), tiny(Arch::Mlp));
    let exported = root.path().join("weights.safetensors");
    let builder = writing_to(root.path())
        .export(&exported)
        .checkpoint(ModelCheckpoint::new().save_weights_only(true));
    let fitted = builder.build()?.fit::<Classifier>(&hparams, &clothes(8, 4, 0.))?;
    let (light, trained) =
        (fitted.report.best_model_path.unwrap(), flat_parameters(fitted.model.store()));
    assert_eq!(Checkpoint::read(&light)?.tensors().len(), 6);
    assert_eq!(
        flat_parameters(Model::<Classifier>::load_from_checkpoint(&light)?.store()),
        trained
    );
    assert_fails(
        quiet().resume(&light).build()?.fit::<Classifier>(&hparams, &clothes(8, 4, 0.)),
        &["only weights"],
    );

    let mut tensors = candle_lightning::candle::safetensors::load(&exported, CPU)?;
    let bias = tensors.remove("fc3.bias").unwrap();
    tensors.insert("extra".into(), bias);
    candle_lightning::candle::safetensors::save(&tensors, &exported)?;
    let (model, report) = Model::<Classifier>::load_weights(&hparams, &exported)?;
    assert_eq!(
        (report.missing, report.unexpected),
        (vec!["fc3.bias".into()], vec!["extra".into()])
    );
    assert_eq!(flat_parameters(model.store())[..trained.len() - 10], trained[..trained.len() - 10]);
    assert_fails(
        quiet().weights(&exported).build()?.fit::<Classifier>(&hparams, &clothes(8, 4, 0.)),
        &["missing [fc3.bias]", "unexpected [extra]"],
    );
    assert_fails(
        Model::<Classifier>::load_weights(&Hparams { hidden: 12, ..hparams }, &exported),
        &["fc1.weight", "[11, 784]", "[12, 784]"],
    );
    Ok(())
}
