//! Optimizers that need whole tensors.

use candle_lightning::nn::Parameter;
use candle_lightning::optim::{Muon, Optimizer, UpdateStep, WholeTensor};
use candle_lightning::prelude::*;
use candle_lightning::strategy::Strategy;
use candle_lightning::trainer::{Accelerator, Precision};
use candle_lightning::typetag;
use candle_lightning_strategies::{DataParallel, Ipu, LocalSgd};
use serde::{Deserialize, Serialize};

use super::twins::{self, with_fixed_statistics};
use crate::support::*;

fn sharded() -> DataParallel {
    DataParallel::new().replicas(4).shard_optimizer_state(true).min_shard_elements(1)
}

fn muon() -> Optimizers {
    with_fixed_statistics(OptimizerConfig::new(Muon::new(0.02)))
}

#[test]
fn muon_is_pytorchs_on_every_strategy() -> Result<()> {
    let strategies: [Box<dyn Strategy>; 5] = [
        SingleDevice::new().gradient_accumulation(4).into(),
        DataParallel::new().replicas(4).share_parameters(false).into(),
        sharded().into(),
        sharded().share_parameters(false).into(),
        Ipu::new().gradient_accumulation(4).ipus_per_replica(2).into(),
    ];
    for strategy in strategies {
        twins::assert_muon_is_pytorchs(&|builder| builder.strategy(strategy.clone()))?;
    }
    twins::assert_muon_is_pytorchs(&|builder| {
        builder.strategy(sharded()).accelerator(Accelerator::Generic)
    })?;
    let local = LocalSgd::new().replicas(2).gradient_accumulation(2).sync_every(2);
    twins::resumed_weights(&|builder| builder.strategy(local.clone()), &muon()).map(drop)
}

#[test]
fn muon_differs_from_pytorchs_by_no_more_than_its_rounding_to_bf16() -> Result<()> {
    let model = twins::fit(quiet().optimizers(muon()), 0., twins::GLOBAL_BATCH)?.model;
    let store = model.store();
    let stock = twins::in_fixture("muon-bf16", store);
    let start = parameters_in_fixture("twins-start", store);
    let rounding = drift(&twins::in_fixture("muon", store), &stock, &start);
    assert!(twins::drift_from(&stock, store) < rounding + 1e-3);
    Ok(())
}

#[test]
fn matrices_that_muon_leaves_to_adamw_share_its_rate() -> Result<()> {
    let weights_under = |config: OptimizerConfig| -> Result<_> {
        let fitted = twins::fit(quiet().optimizers(config), 0., twins::GLOBAL_BATCH)?;
        Ok(flat_parameters(fitted.model.store()))
    };
    let by_name = OptimizerConfig::new(Muon::new(0.02).adamw_for(["head"]));
    let adamw = Box::new(AdamW::new(0.02).weight_decay(0.1));
    let by_group =
        OptimizerConfig::new(Muon::new(0.02)).group(ParamGroup::named(["head"]).optimizer(adamw));
    assert_eq!(weights_under(by_name)?, weights_under(by_group)?);
    let mistyped = OptimizerConfig::new(Muon::new(0.02).adamw_for(["haed"]));
    assert_fails(weights_under(mistyped), &["\"haed\" matches none"]);
    Ok(())
}

#[test]
fn whole_tensors_are_rounded_as_the_precision_says() -> Result<()> {
    let builder = quiet().optimizers(muon()).precision(Precision::Bf16);
    let model = twins::fit(builder.half_state(&["momentum_buffer"]), 0., 16)?.model;
    for parameter in model.store().parameters() {
        let weights = parameter.tensor();
        assert_eq!(values(weights), values(&weights.to_dtype(DType::BF16)?));
    }
    Ok(())
}

/// Adds each parameter's rank, times the length of its name, times its updates so far. It counts those in
/// state that has a shape of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct ByShape {
    flattens: bool,
}

#[typetag::serde(name = "by_shape")]
impl Optimizer for ByShape {
    fn base_lr(&self) -> f64 {
        1.
    }

    fn needs_whole(&self, _: &Parameter) -> bool {
        true
    }

    fn update_whole(&self, _: &UpdateStep, tensor: &mut WholeTensor) -> Result<()> {
        let count = tensor.state.get("ticks").map_or(0, Tensor::elem_count) + 1;
        tensor.state.insert("ticks".into(), Tensor::zeros(count, DType::F32, CPU)?);
        let change = tensor.gradient.rank() * tensor.name.len() * count;
        tensor.weights = (&tensor.weights + change as f64)?;
        if self.flattens {
            tensor.weights = tensor.weights.flatten_all()?;
        }
        Ok(())
    }
}

#[test]
fn a_rule_of_ones_own_gets_names_shapes_and_any_state() -> Result<()> {
    let optimizers = ByShape { flattens: false }.into();
    let found = twins::resumed_weights(&|builder| builder.strategy(sharded()), &optimizers)?;
    let start = fixture("twins-start");
    let mut expected = Vec::new();
    for parameter in Model::<twins::Twins>::new(&0., 0)?.store().parameters() {
        let weights = &start[parameter.name()];
        let change = weights.rank() * parameter.name().len() * (1 + 2 + 3);
        expected.extend(values(&(weights + change as f64)?));
    }
    assert_close("weights", &found, &expected, 1e-6);

    let flattening = twins::fit(quiet().optimizers(ByShape { flattens: true }), 0., 16);
    assert_fails(flattening, &["by_shape has given first.weight of [8, 6] weights of [48]"]);
    Ok(())
}
