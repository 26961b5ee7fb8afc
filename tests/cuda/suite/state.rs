//! A module's fields and buffers have one meaning on one GPU and on several.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use candle_lightning::callbacks::Ema;
use candle_lightning::prelude::*;
use candle_lightning_strategies::DataParallel;

use crate::gpu::{gpu, several_devices};
use crate::stateful::{Traits, When, assert_same_model, exported};
use crate::support::*;
use crate::workloads::{on_cpu, on_cuda};

const TRAITS: Traits = Traits {
    field: Some(When::BatchEnd),
    teacher: Some(When::AfterStep),
    has_batch_norm: true,
    carries_state: false,
};

#[test]
fn replicas_on_gpus_export_the_model_of_the_cpu() -> Result<()> {
    let _gpu = gpu();
    let builder = quiet().callback(Ema::new(0.8));
    for (devices, carries_state) in [(1, true), (1, false), (several_devices(), false)] {
        let traits = Traits { carries_state, ..TRAITS };
        let alone = on_cpu(builder.clone()).strategy(SingleDevice::new().gradient_accumulation(3));
        let expected = exported(alone, traits, 5, temp_dir().path())?;
        for share_parameters in [true, false] {
            let strategy = DataParallel::new().replicas(3).share_parameters(share_parameters);
            let parallel = on_cuda(builder.clone()).strategy(strategy).devices(devices);
            assert_same_model(
                &exported(parallel, traits, 5, temp_dir().path())?,
                &expected,
                traits,
            );
        }
    }
    Ok(())
}

/// It has no `follow`. Its hook logs, and doubles the gradient from the configured update on.
struct Hooked {
    weight: Tensor,
    doubles_from: usize,
    is_doubled: AtomicBool,
}

impl LightningModule for Hooked {
    type Config = usize;
    type Batch = Tensor;

    fn new(&doubles_from: &usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self { weight: vb.get((), "weight")?, doubles_from, is_doubled: false.into() })
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        let factor = if self.is_doubled.load(SeqCst) { 2. } else { 1. };
        mean_gradient(&self.weight, &(batch * factor)?)
    }

    fn on_train_batch_start(&self, run: &mut Run) -> Result<()> {
        self.is_doubled.store(run.global_step() >= self.doubles_from, SeqCst);
        run.log("update", run.global_step() as f64)
    }

    fn configure_optimizers(_: &usize) -> Optimizers {
        Sgd::new(1.).into()
    }
}

#[test]
fn what_cannot_reach_all_gpus_is_refused() -> Result<()> {
    let _gpu = gpu();
    let on = |devices| on_cuda(quiet()).strategy(DataParallel::new().replicas(2)).devices(devices);
    let fit_hooked = |devices, doubles_from| {
        on(devices).build()?.fit::<Hooked>(&doubles_from, &numbers([1, 3, 1, 3], 1))
    };
    assert_eq!(values(&fit_hooked(1, 1)?.model.weight), [-6.]);
    if several_devices() > 1 {
        assert_eq!(values(&fit_hooked(2, 2)?.model.weight), [-4.]);
        assert_fails(fit_hooked(2, 1), &["on_train_batch_start", "LightningModule::follow"]);
        let carrying = Traits { carries_state: true, ..TRAITS };
        assert_fails(exported(on(2), carrying, 5, temp_dir().path()), &["the buffer carried"]);
    }
    Ok(())
}
