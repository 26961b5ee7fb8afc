//! Whole models give the CPU's weights on any layout, and resume bit for bit.

use candle_lightning::TrainerBuilder;
use candle_lightning::callbacks::Ema;
use candle_lightning::prelude::*;
use candle_lightning_strategies::{DataParallel, Ipu, LocalSgd};

use crate::gpu::{gpu, several_devices};
use crate::support::{assert_close, drift, quiet, temp_dir, writing_to};
use crate::workloads::*;

const UPDATES: usize = 3;

/// Trains on the CPU and with each of the `layouts`, all with as many micro batches in an update.
#[track_caller]
pub fn assert_same_weights(
    workload: Workload,
    on_host: TrainerBuilder,
    layouts: Vec<TrainerBuilder>,
) {
    let start = workload.first_weights();
    let expected = workload.fit(on_cpu(on_host)).unwrap();
    for (number, layout) in layouts.into_iter().enumerate() {
        let found = workload.fit(on_cuda(layout)).unwrap();
        let what = format!("{workload:?} in layout {number}");
        assert!(found.store.device().is_cuda(), "{what}");
        let drift = drift(&found.weights(), &expected.weights(), &start);
        assert!(drift < 1e-3, "{what} drifts by {drift}");
        let losses = [found.report.metrics["train_loss"], expected.report.metrics["train_loss"]];
        assert_close(&what, &losses[..1], &losses[1..], 1e-3);
    }
}

/// A low limit on the norm keeps the models with large losses from amplifying rounding.
pub fn base() -> TrainerBuilder {
    with_sgd(quiet()).max_steps(UPDATES).gradient_clip_val(1.)
}

fn accumulating(batches: usize) -> TrainerBuilder {
    base().strategy(SingleDevice::new().gradient_accumulation(batches))
}

#[test]
fn every_model_gives_the_cpus_weights_on_one_device_and_on_two() {
    let _gpu = gpu();
    for workload in ALL {
        let one = base()
            .strategy(SingleDevice::new().gradient_accumulation(2).device_iterations(UPDATES));
        let two = base().strategy(DataParallel::new().replicas(2).device_iterations(UPDATES));
        assert_same_weights(workload, accumulating(2), vec![one, two.devices(several_devices())]);
    }
}

#[test]
fn replicas_share_devices_in_every_way() {
    let _gpu = gpu();
    let four = || DataParallel::new().replicas(4);
    let layouts = vec![
        base().strategy(four()).devices(1),
        base().strategy(four()).devices(several_devices()),
        base().strategy(four().share_parameters(false)),
        base().strategy(four().shard_optimizer_state(true).min_shard_elements(1)),
        base().strategy(DataParallel::new().replicas(2).gradient_accumulation(2).recompute(true)),
        base().strategy(Ipu::new().replicas(4).device_iterations(300)),
    ];
    assert_same_weights(CNN, accumulating(4), layouts);
}

#[test]
fn local_sgd_gives_the_cpus_weights() {
    let _gpu = gpu();
    let local = || base().strategy(LocalSgd::new().replicas(2).sync_every(2).outer_momentum(0.5));
    assert_same_weights(MLP, local(), vec![local().devices(1), local()]);
}

#[test]
fn every_model_resumes_bit_for_bit_with_an_average() {
    let _gpu = gpu();
    for workload in ALL {
        let whole = temp_dir();
        let halves = temp_dir();
        let fit = |root: &tempfile::TempDir, steps: usize| {
            let builder = on_cuda(writing_to(root.path())).max_epochs(100).max_steps(steps);
            let replicas = if matches!(workload, Workload::Ordinary(_)) { 1 } else { 2 };
            let builder =
                builder.strategy(DataParallel::new().replicas(replicas).device_iterations(2));
            let builder =
                builder.optimizers(AdamW::new(1e-3)).callback(Ema::new(0.5)).resume("last");
            workload.fit(builder).unwrap().weights_and_buffers()
        };
        fit(&halves, 1);
        assert!(fit(&halves, UPDATES) == fit(&whole, UPDATES), "{workload:?}");
    }
}

#[test]
fn a_run_moves_between_the_cpu_and_the_gpu_by_its_checkpoint() {
    let _gpu = gpu();
    let fit =
        |root: &tempfile::TempDir, place: fn(TrainerBuilder) -> TrainerBuilder, steps: usize| {
            let builder = place(with_sgd(writing_to(root.path()))).max_steps(steps);
            CNN.fit(builder.callback(Ema::new(0.5)).resume("last")).unwrap()
        };
    let expected = fit(&temp_dir(), on_cpu, 6);
    let root = temp_dir();
    fit(&root, on_cpu, 2);
    fit(&root, on_cuda, 4);
    let found = fit(&root, on_cpu, 6);
    assert!(drift(&found.weights(), &expected.weights(), &CNN.first_weights()) < 1e-3);
    assert_close("buffers", &found.weights_and_buffers(), &expected.weights_and_buffers(), 1e-4);
}
