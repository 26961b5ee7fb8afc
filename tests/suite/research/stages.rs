//! Training in stages, resources, and the search for a batch size.

use std::sync::{Arc, Mutex};

use candle_lightning::Resources;
use candle_lightning::callbacks::GradualUnfreezing;
use candle_lightning::prelude::*;
use candle_lightning::trainer::{BatchSearch, Wrapped};
use candle_lightning_strategies::{DataParallel, Ipu};

use super::portable::{self, Counting};
use super::twins::{self, Twins};
use crate::support::*;

#[test]
fn a_second_stage_starts_from_a_model_in_memory() {
    on_every_strategy(4, |layout| portable::assert_stages_follow_each_other(layout).unwrap());
}

/// The first layer of [`Twins`] under another name, with a new head.
struct Linear {
    backbone: nn::Linear,
    head: nn::Linear,
}

impl LightningModule for Linear {
    type Config = ();
    type Batch = <Twins as LightningModule>::Batch;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        let backbone = nn::linear(6, 8, vb.pp("backbone"))?;
        Ok(Self { backbone, head: nn::linear(8, 3, vb.pp("head"))? })
    }

    fn training_step(&self, ((views, _), labels): &Self::Batch, _: &mut Step) -> Result<Tensor> {
        Ok(nn::loss::cross_entropy(&views.apply(&self.backbone)?.apply(&self.head)?, labels)?)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        OptimizerConfig::new(Sgd::new(0.1)).parameters(["head"]).into()
    }
}

#[test]
fn another_module_takes_over_the_layers_that_it_names() -> Result<()> {
    let first = twins::fit(quiet(), 0., 16)?.model;
    let data = twins::pairs(16)?;
    let rules = quiet().rename_weights("first.", "backbone.").fresh_layers(["head"]);
    let unmatched = rules.clone().build()?.fit_from::<Linear>(&first, &(), &data);
    assert_fails(unmatched, &["the earlier model", "unexpected", "temperature"]);
    let trainer = rules.unused_weights(["norm", "second", "temperature"]).build()?;
    let second = trainer.fit_from::<Linear>(&first, &(), &data)?.model;
    assert_eq!(values(second.backbone.weight()), values(first.store().parameters()[0].tensor()));
    let with_both = quiet().weights("file").build()?.fit_from::<Twins>(&first, &0., &data);
    assert_fails(with_both, &["leave out `weights`"]);
    Ok(())
}

#[test]
fn a_frozen_batch_norm_keeps_its_statistics_until_it_thaws() -> Result<()> {
    let start = values(&fixture("twins-start")["norm.running_mean"]);
    for (train_bn, expected) in [(false, [true, false]), (true, [false, false])] {
        let start = start.clone();
        let (spy, are_kept) = Spy::at("on_train_epoch_end", move |run| {
            let (_, mean) = &run.store().buffers(0)[0];
            values(mean) == start
        });
        let thawing = GradualUnfreezing::new().thaw("norm", 1).train_bn(train_bn);
        let builder = quiet().optimizers(Sgd::new(0.1)).max_epochs(2);
        twins::fit(builder.callback(thawing).callback(spy), 0., 16)?;
        assert_eq!(are_kept.take(), expected);
    }
    Ok(())
}

#[test]
fn a_padding_row_starts_at_zero_unless_it_is_loaded() -> Result<()> {
    portable::assert_padding_stays_zero(CPU)?;
    let ones = [("weight".into(), Tensor::ones((3, 2), DType::F32, CPU)?)];
    let store = nn::ParamStore::new(0).with_pretrained(ones.into());
    let layer = store.build(|vb| nn::embedding_with_padding(3, 2, 1, vb))?;
    assert_eq!(values(layer.embeddings()), [1.; 6]);
    Ok(())
}

#[test]
fn a_resource_reaches_every_replica_and_its_state_survives_a_resume() -> Result<()> {
    on_every_strategy(4, |layout| portable::assert_a_resource_survives_a_resume(layout).unwrap());
    let counter = Arc::new(Mutex::new(0u32));
    Resources::new().with(counter.clone()).provide(|| Model::<Counting>::new(&(), 0))?;
    let settings = Trainer::builder().strategy(DataParallel::new().replicas(2)).resource(counter);
    Wrapped::<Counting>::with_settings(&(), settings)?;
    assert_fails(Model::<Counting>::new(&(), 0), &["no resource of type", "Mutex<u32>"]);
    Ok(())
}

/// It keeps 64 KiB for each sample.
struct Wide(nn::Block<nn::Sequential>);

impl LightningModule for Wide {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        let layers = nn::seq().add(nn::linear(1, 1 << 14, vb.pp("up"))?);
        Ok(Self(nn::Block::new("all", layers.add(nn::linear(1 << 14, 1, vb.pp("down"))?))))
    }

    fn training_step(&self, numbers: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(numbers.unsqueeze(1)?.apply(&self.0)?.mean_all()?)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(1e-6).into()
    }
}

#[test]
fn the_batch_size_that_is_found_fits_and_keeps_the_global_batch() -> Result<()> {
    let data = |batch_size| Ok(numbers(0..480, batch_size));
    let search = |builder: candle_lightning::TrainerBuilder, search| {
        builder.build()?.scale_batch_size::<Wide, _>(&(), data, search)
    };
    let two = || quiet().strategy(DataParallel::new().replicas(2));
    let roomy = search(two(), BatchSearch::new(240))?;
    assert_eq!((roomy.batch_size, roomy.gradient_accumulation, roomy.refused.len()), (120, 1, 0));

    // Activations and their gradients take at least 2 × 64 KiB for each sample of each replica.
    let tight = search(two(), BatchSearch::new(240).max_bytes(10 << 20))?;
    assert!((10..=40).contains(&tight.batch_size), "{tight:?}");
    assert!(
        tight.refused.iter().all(|(size, why)| *size > tight.batch_size && why.contains("memory"))
    );
    let report = tight.builder.build()?.fit::<Wide>(&(), &data(tight.batch_size)?)?.report;
    assert_eq!(report.global_step, 2);

    let on_ipu = search(quiet().strategy(Ipu::new().memory_mb(5.)), BatchSearch::new(240))?;
    assert_eq!(on_ipu.batch_size * on_ipu.gradient_accumulation, 240);
    assert!(on_ipu.refused.last().unwrap().1.contains("strategy.memory_mb is 5"));

    assert_fails(search(two(), BatchSearch::new(241)), &["241 does not divide among 2"]);
    assert_fails(search(two(), BatchSearch::new(240).max_bytes(9)), &["no batch size will do"]);
    Ok(())
}
