//! One loss over all the micro batches of an update.

use candle_lightning::TrainerBuilder;
use candle_lightning::nn::Init;
use candle_lightning::prelude::*;
use candle_lightning::strategy::Strategy;
use candle_lightning::trainer::Precision;
use candle_lightning_strategies::{DataParallel, Ipu, LocalSgd};
use serde::{Deserialize, Serialize};

use super::twins::{self, GLOBAL_BATCH, Twins};
use crate::support::*;

/// Each has four micro batches in an update.
fn strategies() -> Vec<Box<dyn Strategy>> {
    let two_by_two = || DataParallel::new().gradient_accumulation(2).replicas(2);
    vec![
        SingleDevice::new().gradient_accumulation(4).into(),
        SingleDevice::new().gradient_accumulation(4).recompute(true).device_iterations(2).into(),
        two_by_two().into(),
        two_by_two().share_parameters(false).into(),
        DataParallel::new().replicas(4).into(),
        Ipu::new().gradient_accumulation(4).ipus_per_replica(2).into(),
    ]
}

#[test]
fn the_loss_and_its_gradients_are_pytorchs_on_the_whole_batch() -> Result<()> {
    twins::assert_global_loss_is_pytorchs(&|builder| builder, GLOBAL_BATCH)?;
    for strategy in strategies() {
        twins::assert_global_loss_is_pytorchs(&|builder| builder.strategy(strategy.clone()), 4)?;
    }
    Ok(())
}

#[test]
fn with_dropout_every_layout_gives_the_same_weights_and_resumes() -> Result<()> {
    let sgd = Twins::configure_optimizers(&0.);
    let weights_on = |strategy: Box<dyn Strategy>| {
        twins::resumed_weights(&|builder| builder.strategy(strategy.clone()), &sgd)
    };
    let all = strategies().into_iter().map(weights_on).collect::<Result<Vec<_>>>()?;
    let without_dropout = twins::fit(quiet(), 0., GLOBAL_BATCH)?.model;
    assert!(twins::drift_from(&all[0], without_dropout.store()) > 0.05);
    for weights in &all {
        assert_close("weights", weights, &all[0], 1e-5);
    }
    Ok(())
}

#[test]
fn half_precision_stays_near_pytorch() -> Result<()> {
    for precision in [Precision::F16Mixed, Precision::Bf16Mixed] {
        let builder = quiet().strategy(SingleDevice::new().gradient_accumulation(4));
        let model = twins::fit(builder.precision(precision), 0., 4)?.model;
        let drift = twins::drift_from(&twins::in_fixture("sgd", model.store()), model.store());
        assert!(0. < drift && drift < 0.03, "{precision:?} drifts by {drift}");
    }
    Ok(())
}

#[test]
fn a_trial_checks_its_gradients() -> Result<()> {
    let builder = quiet().strategy(SingleDevice::new().gradient_accumulation(2)).fast_dev_run(1);
    assert_eq!(twins::fit(builder, 0.3, 4)?.report.global_step, 1);
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Quirk {
    None,
    SkipsSecondBatch,
    SkipsLoss,
    Undeclared,
    Unseeded,
    OwnLossInSecondBatch,
    Ragged,
}

/// Its loss is `weight` times the product of the numbers, and a buffer counts its steps.
struct Product {
    weight: Tensor,
    steps: candle_lightning::candle::Var,
    quirk: Quirk,
}

impl LightningModule for Product {
    type Config = Quirk;
    type Batch = Tensor;

    fn new(&quirk: &Quirk, vb: VarBuilder) -> Result<Self> {
        let steps = nn::buffer(&vb, (), "steps", Init::Const(0.))?;
        Ok(Self { weight: vb.get(1, "weight")?, steps, quirk })
    }

    fn has_global_loss(&self) -> bool {
        self.quirk != Quirk::Undeclared
    }

    fn training_step(&self, number: &Tensor, step: &mut Step) -> Result<Tensor> {
        self.steps.set(&(nn::snapshot(&self.steps)? + 1.)?)?;
        let number = match (self.quirk, step.batch_idx()) {
            (Quirk::SkipsSecondBatch, 1) => return step.skip(),
            (Quirk::OwnLossInSecondBatch, 1) => return Ok(self.weight.sum_all()?),
            (Quirk::Ragged, 1) => number.unsqueeze(1)?,
            (Quirk::Unseeded, _) => Tensor::randn(0f32, 1., 64, CPU)?,
            _ => number.clone(),
        };
        step.features(&[(&self.weight * 1.)?, number])
    }

    fn global_loss(&self, features: &[Tensor], step: &mut Step) -> Result<Tensor> {
        if self.quirk == Quirk::SkipsLoss {
            return step.skip();
        }
        let product: f64 = values(&features[1]).iter().product();
        Ok((features[0].mean_all()? * product)?)
    }

    fn configure_optimizers(_: &Quirk) -> Optimizers {
        Sgd::new(1.).into()
    }
}

fn fit_product(builder: TrainerBuilder, quirk: Quirk) -> Result<Model<Product>> {
    Ok(builder.build()?.fit(&quirk, &numbers([2, 3, 5, 7], 1))?.model)
}

fn accumulating() -> TrainerBuilder {
    quiet().strategy(SingleDevice::new().gradient_accumulation(4))
}

#[test]
fn buffers_change_once_and_skipped_batches_are_left_out() -> Result<()> {
    for (quirk, weight) in
        [(Quirk::None, -210.), (Quirk::SkipsSecondBatch, -70.), (Quirk::SkipsLoss, 0.)]
    {
        let model = fit_product(accumulating(), quirk)?;
        assert_close("weight", &values(&model.weight), &[weight], 1e-6);
        assert_eq!(values(&model.steps), [4.]);
    }
    Ok(())
}

#[test]
fn each_replica_of_local_sgd_has_a_loss_of_its_own() -> Result<()> {
    let builder = quiet().strategy(LocalSgd::new().replicas(2).gradient_accumulation(2));
    let model = fit_product(builder, Quirk::None)?;
    assert_close("weight", &values(&model.weight), &[-(2. * 5. + 3. * 7.) / 2.], 1e-6);
    Ok(())
}

#[test]
fn what_would_give_a_wrong_gradient_is_refused() {
    let refused = |quirk, part| assert_fails(fit_product(accumulating(), quirk), &[part]);
    refused(Quirk::Undeclared, "has_global_loss must return true");
    refused(Quirk::Unseeded, "feature 1 differs between the two passes");
    refused(Quirk::OwnLossInSecondBatch, "gave features and others a loss");
    refused(Quirk::Ragged, "pool or pad");
}
