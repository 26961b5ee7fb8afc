//! The checks of a global loss, Muon, metrics, stages and resources, on two ranks.

use std::time::Duration;

use candle_lightning::prelude::*;
use candle_lightning::strategy::{Batching, Executor, Instances, Setup, Strategy};
use candle_lightning::trainer::BatchSearch;
use candle_lightning::{TrainerBuilder, typetag};
use candle_lightning_strategies::DataParallel;

use super::on_two_ranks;
use crate::research::portable;
use crate::research::twins::{self, Twins};
use crate::support::*;

fn accumulating(builder: TrainerBuilder) -> TrainerBuilder {
    builder.strategy(DataParallel::new().gradient_accumulation(2))
}

#[test]
fn a_global_loss_spans_the_ranks() {
    let sgd = Twins::configure_optimizers(&0.);
    let name = "research::a_global_loss_spans_the_ranks";
    on_two_ranks(name, |_| {
        twins::assert_global_loss_is_pytorchs(&accumulating, 4)?;
        twins::assert_global_loss_is_pytorchs(&|builder| builder.strategy(DataParallel::new()), 8)?;
        let on_both = twins::resumed_weights(&accumulating, &sgd)?;
        let alone = twins::resumed_weights(&|builder| builder.strategy(Alone), &sgd)?;
        assert_close("weights with dropout", &on_both, &alone, 1e-5);
        Ok(())
    });
}

/// Four micro batches in each process, which takes no notice of the launcher.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
struct Alone;

#[typetag::serde(name = "alone")]
impl Strategy for Alone {
    fn batching(&self) -> Result<Batching> {
        Batching::new(4, 1)
    }

    fn connect(&self, _: Duration) -> Result<Instances> {
        Ok(Instances::default())
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        SingleDevice::new().start(setup)
    }
}

#[test]
fn muons_state_is_shared_out_among_the_ranks() {
    on_two_ranks("research::muons_state_is_shared_out_among_the_ranks", |_| {
        twins::assert_muon_is_pytorchs(&accumulating)?;
        let sharded = DataParallel::new().replicas(2).shard_optimizer_state(true);
        twins::assert_muon_is_pytorchs(&|builder| {
            builder.strategy(sharded.clone().min_shard_elements(1))
        })
    });
}

#[test]
fn metrics_stages_and_resources_span_the_ranks() {
    on_two_ranks("research::metrics_stages_and_resources_span_the_ranks", |_| {
        portable::assert_metrics_are_those_of_all_samples(&accumulating)?;
        portable::assert_stages_follow_each_other(&accumulating)?;
        portable::assert_a_resource_survives_a_resume(&accumulating)
    });
}

#[test]
fn the_ranks_agree_on_a_batch_size_that_all_can_take() {
    on_two_ranks("research::the_ranks_agree_on_a_batch_size_that_all_can_take", |instances| {
        let most = [8, 4][instances.rank()];
        let limited = script().train(move |weight, batch, _| match batch.elem_count() > most {
            true => Err(Error::other("it is full")),
            false => mean_gradient(weight, batch),
        });
        let data = |batch_size| Ok(numbers(0..48, batch_size));
        let trainer = accumulating(quiet()).build()?;
        let found = trainer.scale_batch_size::<Probe, _>(&limited, data, BatchSearch::new(24))?;
        assert_eq!((found.batch_size, found.gradient_accumulation), (4, 3));
        Ok(())
    });
}
