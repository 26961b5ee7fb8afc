//! The checks of a global loss, Muon, metrics, stages and resources, on CUDA.

use candle_lightning::TrainerBuilder;
use candle_lightning::nn::internal::device;
use candle_lightning::prelude::*;
use candle_lightning::trainer::{BatchSearch, Precision};
use candle_lightning_examples::models::{Arch, Classifier};
use candle_lightning_strategies::DataParallel;

use crate::gpu::{gpu, needs_stand_in, several_devices, swap_capacity};
use crate::portable;
use crate::support::{assert_close, clothes, quiet, tiny};
use crate::twins::{self, GLOBAL_BATCH, Twins};
use crate::workloads::{on_cpu, on_cuda};

fn on_one(builder: TrainerBuilder) -> TrainerBuilder {
    on_cuda(builder).strategy(SingleDevice::new().gradient_accumulation(4).device_iterations(3))
}

fn on_two(builder: TrainerBuilder) -> TrainerBuilder {
    let strategy = DataParallel::new().replicas(4).device_iterations(3);
    let sharded = strategy.shard_optimizer_state(true).min_shard_elements(1);
    on_cuda(builder).strategy(sharded).devices(several_devices())
}

#[test]
fn a_global_loss_is_pytorchs_and_with_dropout_the_cpus() -> Result<()> {
    let _gpu = gpu();
    let sgd = Twins::configure_optimizers(&0.);
    let on_host = twins::resumed_weights(&|builder| on_cpu(on_one(builder)), &sgd)?;
    twins::assert_global_loss_is_pytorchs(&on_cuda, GLOBAL_BATCH)?;
    for layout in [on_one, on_two] {
        twins::assert_global_loss_is_pytorchs(&layout, 4)?;
        assert_close("weights", &twins::resumed_weights(&layout, &sgd)?, &on_host, 1e-5);
    }
    let model = twins::fit(on_one(quiet()).precision(Precision::Bf16Mixed), 0., 4)?.model;
    assert!(twins::drift_from(&twins::in_fixture("sgd", model.store()), model.store()) < 0.03);
    Ok(())
}

#[test]
fn muon_is_pytorchs() -> Result<()> {
    let _gpu = gpu();
    twins::assert_muon_is_pytorchs(&on_one)?;
    twins::assert_muon_is_pytorchs(&on_two)
}

#[test]
fn metrics_losses_stages_and_resources_work() -> Result<()> {
    let gpu = gpu();
    portable::assert_pixel_loss_is_pytorchs(&gpu.device)?;
    portable::assert_padding_stays_zero(&gpu.device)?;
    portable::assert_metrics_are_those_of_all_samples(&on_two)?;
    portable::assert_stages_follow_each_other(&on_two)?;
    portable::assert_a_resource_survives_a_resume(&on_two)
}

#[test]
fn a_batch_size_is_found_that_the_device_has_room_for() -> Result<()> {
    let gpu = gpu();
    let hparams = tiny(Arch::Cnn);
    let data = |batch_size| Ok(clothes(48, batch_size, 0.));
    let trainer = on_cuda(quiet()).build()?;
    let used = device::Gpu::of(&gpu.device)?.memory()?.allocated;
    if !needs_stand_in() {
        return Ok(());
    }
    let capacity = swap_capacity(used + (2 << 20)).unwrap();
    let found = trainer.scale_batch_size::<Classifier, _>(&hparams, data, BatchSearch::new(48));
    swap_capacity(capacity);
    let found = found?;
    assert_eq!(found.batch_size * found.gradient_accumulation, 48);
    assert!(
        found.refused.last().is_some_and(|(_, why)| why.contains("OUT_OF_MEMORY")),
        "{found:?}"
    );
    Ok(())
}
