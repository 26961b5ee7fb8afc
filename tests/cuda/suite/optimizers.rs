//! Every optimizer, clipping and the hooks around an update do on CUDA what they do on the CPU.

use candle_lightning::TrainerBuilder;
use candle_lightning::callbacks::{GradientNorms, Swa};
use candle_lightning::optim::{ClipAlgorithm, Lamb, RmsProp};
use candle_lightning::prelude::*;
use candle_lightning_strategies::DataParallel;

use crate::gpu::gpu;
use crate::models::{assert_same_weights, base};
use crate::support::{Spy, assert_close, column, temp_dir, version, writing_to};
use crate::workloads::*;

#[track_caller]
fn assert_as_on_the_cpu(change: impl Fn(TrainerBuilder) -> TrainerBuilder) {
    let builder = || change(base().strategy(DataParallel::new().replicas(2).device_iterations(3)));
    assert_same_weights(MLP, builder(), vec![builder()]);
}

#[test]
fn every_rule_gives_the_cpus_weights() {
    let _gpu = gpu();
    let grouped = OptimizerConfig::new(AdamW::new(1e-2).weight_decay(0.3))
        .group(ParamGroup::max_rank(1).weight_decay(0.).lr_scale(3.));
    let all: [Optimizers; 8] = [
        Sgd::new(0.1).weight_decay(0.1).into(),
        Sgd::new(0.1).momentum(0.8).nesterov(true).into(),
        Sgd::new(0.1).momentum(0.8).dampening(0.3).into(),
        Adam::new(1e-2).weight_decay(0.1).into(),
        grouped.into(),
        RmsProp::new(1e-3).momentum(0.5).weight_decay(0.1).into(),
        RmsProp::new(1e-3).centered(true).into(),
        Lamb::new(1e-2).into(),
    ];
    for optimizers in all {
        assert_as_on_the_cpu(|builder| builder.optimizers(optimizers.clone()));
    }
}

#[test]
fn clipping_and_averaging_give_the_cpus_weights() {
    let _gpu = gpu();
    assert_as_on_the_cpu(|builder| builder.gradient_clip_val(1e9));
    assert_as_on_the_cpu(|builder| {
        builder.gradient_clip_val(0.01).gradient_clip_algorithm(ClipAlgorithm::Value)
    });
    assert_as_on_the_cpu(|builder| builder.max_steps(7).callback(Swa::new(0.02).epoch_start(0.)));
}

#[test]
fn a_hook_can_change_the_gradient() {
    let _gpu = gpu();
    let halving_biases = Spy::new(false, |hook, run| {
        for (_, gradient) in run.gradients().filter(|(name, _)| name.ends_with("bias")) {
            assert_eq!(hook, "on_before_optimizer_step");
            gradient.iter_mut().for_each(|value| *value *= 0.5);
        }
        Ok(())
    });
    assert_as_on_the_cpu(|builder| builder.callback(halving_biases.clone()));
}

#[test]
fn logs_are_the_cpus_however_long_a_call_is() {
    let _gpu = gpu();
    let logged =
        |place: fn(TrainerBuilder) -> TrainerBuilder, iterations: usize, reads_norms: bool| {
            let root = temp_dir();
            let mut builder =
                place(with_sgd(writing_to(root.path()))).max_steps(8).log_every_n_steps(2);
            if reads_norms {
                builder = builder.callback(GradientNorms::new());
            }
            MLP.fit(builder.strategy(SingleDevice::new().device_iterations(iterations))).unwrap();
            column(&version(&root, 0), if reads_norms { "grad_norm" } else { "train_loss" })
        };
    for reads_norms in [false, true] {
        let found = logged(on_cuda, 5, reads_norms);
        assert_eq!(found, logged(on_cuda, 1, reads_norms));
        let (steps, values): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        let (_, expected): (Vec<_>, Vec<_>) = logged(on_cpu, 1, reads_norms).into_iter().unzip();
        assert_eq!(steps, [1, 3, 5, 7]);
        assert_close("logs", &values, &expected, 1e-4);
    }
}

#[test]
fn a_hook_that_reads_gets_the_values_of_its_own_update() {
    let _gpu = gpu();
    let comparing = Spy::new(false, |hook, run| {
        if hook == "on_train_batch_end" && run.global_step() % 2 == 1 {
            assert_eq!(
                run.monitored("train_loss")?,
                run.loss().map(|loss| (loss, run.global_step()))
            );
        }
        Ok(())
    });
    let builder = on_cuda(base()).max_steps(6).strategy(SingleDevice::new().device_iterations(6));
    MLP.fit(builder.callback(comparing)).unwrap();
}
