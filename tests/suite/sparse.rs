//! Sparse gradients, and the layers and optimizers that go with them.

use candle_lightning::candle::Var;
use candle_lightning::nn::autograd::Grad;
use candle_lightning::nn::{BagMode, EmbeddingBag, context};
use candle_lightning::optim::{Optimizer, Shard, Sparsity, UpdateStep};
use candle_lightning::prelude::*;
use candle_lightning::strategy::Mean;
use candle_lightning::trainer::{Accelerator, Precision};
use candle_lightning::{TrainerBuilder, typetag};
use candle_lightning_strategies::{DataParallel, FullySharded, Ipu, LocalSgd};
use serde::{Deserialize, Serialize};

use crate::recommender::*;
use crate::support::*;

/// Each has four micro batches in an update.
fn layouts() -> Vec<TrainerBuilder> {
    let parallel = DataParallel::new().replicas(2).gradient_accumulation(2);
    let apart = parallel.clone().share_parameters(false);
    let ipu = Ipu::new().replicas(2).gradient_accumulation(2);
    vec![
        quiet().strategy(SingleDevice::new().gradient_accumulation(4).recompute(true)),
        quiet().strategy(parallel.device_iterations(4)),
        quiet().strategy(apart.clone()),
        quiet().strategy(apart.shard_optimizer_state(true).min_shard_elements(1)),
        quiet().strategy(FullySharded::new().replicas(4)),
        quiet().strategy(LocalSgd::new().gradient_accumulation(4).sync_every(2)),
        quiet().strategy(ipu.clone().mean(Mean::Running)),
        quiet().strategy(ipu.merge_all_reduce(false)),
    ]
}

#[test]
fn every_strategy_trains_as_pytorch_does() {
    for layout in layouts() {
        for accelerator in [Accelerator::Cpu, Accelerator::Generic] {
            assert_trains_as_pytorch(layout.clone().accelerator(accelerator));
        }
    }
}

/// Adds 1 to every weight that it is given.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Visits;

#[typetag::serde(name = "visits")]
impl Optimizer for Visits {
    fn base_lr(&self) -> f64 {
        1.
    }

    fn sparsity(&self, _: &UpdateStep) -> Sparsity {
        Sparsity::Lazy
    }

    fn update(&self, _: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
        shard.weights.iter_mut().for_each(|weight| *weight += 1.);
        None
    }
}

#[test]
fn an_update_visits_exactly_the_rows_that_were_looked_up() -> Result<()> {
    let samples = fixture("sparse")["samples"].to_vec2::<i64>()?;
    let mut expected = values(&fixture("recommender-start")["users.weight"]);
    for update in samples.chunks(12) {
        for (user, row) in expected.chunks_mut(WIDTH).enumerate().skip(1) {
            let is_touched = update.iter().any(|sample| sample[0] == user as i64);
            row.iter_mut().for_each(|weight| *weight += f64::from(is_touched));
        }
    }
    let in_halves =
        quiet().strategy(Ipu::new().gradient_accumulation(4)).precision(Precision::Bf16Mixed);
    for layout in
        layouts().into_iter().chain([in_halves.clone(), in_halves.half_accumulators(true)])
    {
        assert_close("users", &weights(layout.optimizers(Visits))[0].1, &expected, 1e-6);
    }
    Ok(())
}

#[test]
fn a_run_resumes_bit_for_bit() {
    let train = |root: &tempfile::TempDir, steps: usize| {
        let builder = writing_to(root.path()).strategy(DataParallel::new().replicas(2));
        weights(builder.max_steps(steps).resume("last"))
    };
    let halves = temp_dir();
    train(&halves, 5);
    assert!(train(&halves, 12) == train(&temp_dir(), 12));
}

/// Its table is also its output layer.
struct Tied(nn::Embedding, nn::Linear);

impl LightningModule for Tied {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        let table = nn::embedding(9, 4, vb)?;
        Ok(Self(table.clone(), table.tied_head(None)))
    }

    fn training_step(&self, numbers: &Tensor, _: &mut Step) -> Result<Tensor> {
        let ids = numbers.to_dtype(DType::U32)?;
        Ok(nn::loss::cross_entropy(&ids.apply(&self.0)?.apply(&self.1)?, &(ids + 1.)?)?)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(0.1).into()
    }
}

#[test]
fn a_tied_table_gets_its_dense_terms_too() {
    on_every_strategy(2, |using| {
        // The least momentum makes the gradient dense, and changes no result.
        let [sparse, dense] = [0., 1e-30].map(|momentum| {
            let trainer =
                using(quiet()).optimizers(Sgd::new(0.1).momentum(momentum)).build().unwrap();
            flat_parameters(trainer.fit::<Tied>(&(), &numbers(0..8, 2)).unwrap().model.store())
        });
        assert_close("table", &sparse, &dense, 1e-6);
    });
}

#[test]
fn bags_have_pytorchs_values_and_gradients() {
    let all = fixture("sparse");
    let get = |name: &str| &all[&format!("bags/{name}")];
    let check = || {
        for (name, mode) in [("sum", BagMode::Sum), ("mean", BagMode::Mean), ("max", BagMode::Max)]
        {
            let inputs =
                ["table", "weights"].map(|name| Var::from_tensor(get(name)).unwrap().into_inner());
            let inputs = Vec::from_iter(&inputs[..1 + usize::from(mode == BagMode::Sum)]);
            let layer = EmbeddingBag::new(inputs[0].clone(), mode).padding_idx(Some(1));
            let y = layer
                .forward_bags(get("ids"), Some(get("offsets")), inputs.get(1).copied())
                .unwrap();
            let gradients = Grad::of(&y).weights(get("dy")).wrt_all(&inputs).unwrap();
            for (index, found) in [y].iter().chain(&gradients).enumerate() {
                let name = format!("{name}/{index}");
                assert_close(&name, &values(found), &values(get(&name)), 1e-6);
            }
        }
    };
    check();
    context::composed(check);
}

#[test]
fn sampled_ids_reach_every_row_of_a_large_table() -> Result<()> {
    let ids = nn::Rng::new(0).randint(1 << 30, 1000, CPU)?.to_vec1::<u32>()?;
    // A number that went by way of f32 would be a multiple of 64.
    let odd = ids.iter().filter(|&id| id % 2 == 1).count();
    assert!(ids.iter().all(|&id| id < 1 << 30) && (400..600).contains(&odd));
    assert_fails(nn::Rng::new(0).randint(0, 1, CPU).map_err(Error::from), &["from 1 to"]);
    Ok(())
}
