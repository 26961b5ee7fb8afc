//! A module that uses the weights of its blocks in every way, for tests of `fully_sharded` on any devices.

use candle_lightning::candle::Var;
use candle_lightning::nn::autograd::{Grad, requires_grad};
use candle_lightning::nn::{Block, Init};
use candle_lightning::optim::follow;
use candle_lightning::prelude::*;
use candle_lightning::{Fitted, TrainerBuilder};
use candle_lightning_strategies::FullySharded;
use serde::{Deserialize, Serialize};

use crate::stateful::points;
use crate::support::*;

const WIDTH: usize = 7;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Habit {
    #[default]
    None,
    /// Each batch leaves out another block, so the devices ask for different ones.
    SkipsBlocks,
    /// The loss has a penalty on the gradient of the input, and one on a weight outside its block.
    HasPenalties,
    /// After each update, a hook normalises the weights of all blocks and has one block follow another.
    ChangesWeights,
    /// Before each update, a hook of the first process runs the model, and the others go on without it.
    RunsAlone,
    /// It takes a weight out of its block when it is built, and applies a `Tensor` method to that later.
    Smuggles,
}

/// A layer of `Tensor` methods, with a gate that is too short for every device to have a share.
struct Bare {
    weight: Tensor,
    gate: Tensor,
}

impl Module for Bare {
    fn forward(&self, x: &Tensor) -> candle_lightning::candle::Result<Tensor> {
        x + x.matmul(&self.weight.t()?)?.tanh()?.broadcast_mul(&self.gate)?
    }
}

pub struct Tower {
    habit: Habit,
    /// Its weight is also the output layer's.
    first: Block<nn::Linear>,
    bare: Vec<Block<Bare>>,
    norm: Block<nn::LayerNorm>,
    head: nn::Linear,
    scale: Tensor,
    smuggled: Tensor,
}

impl Tower {
    fn forward(&self, x: &Tensor, skipped: Option<usize>) -> Result<Tensor> {
        let mut x = x.apply(&self.first)?;
        for (_, block) in self.bare.iter().enumerate().filter(|(at, _)| Some(*at) != skipped) {
            x = x.apply(block)?;
        }
        Ok(x.apply(&self.norm)?.apply(&self.head)?.broadcast_mul(&self.scale)?.sum_keepdim(1)?)
    }
}

impl LightningModule for Tower {
    type Config = Habit;
    type Batch = (Tensor, Tensor);

    fn new(&habit: &Habit, vb: VarBuilder) -> Result<Self> {
        let first = nn::linear(3, WIDTH, vb.pp("first"))?;
        let head = nn::Linear::transposed(first.weight().clone(), None);
        let first = Block::new("first", first);
        let mut bare = Vec::new();
        for index in 0..4 {
            let vb = vb.pp("layers").pp(index);
            let weight =
                vb.get_with_hints((WIDTH, WIDTH), "weight", nn::init::fan_in_uniform(WIDTH))?;
            let gate = vb.get_with_hints(1, "gate", Init::Const(0.5))?;
            bare.push(Block::new(format!("layers.{index}"), Bare { weight, gate }));
        }
        let norm = Block::new("norm", nn::layer_norm(WIDTH, 1e-5, vb.pp("norm"))?);
        let scale = vb.get_with_hints(3, "scale", nn::init::ONE)?;
        Ok(Self { habit, smuggled: bare[0].weight.clone(), first, bare, norm, head, scale })
    }

    fn training_step(&self, (x, y): &Self::Batch, step: &mut Step) -> Result<Tensor> {
        let x = requires_grad(x)?;
        let skipped = (self.habit == Habit::SkipsBlocks).then(|| step.batch_idx() % 4);
        let output = self.forward(&x, skipped)?;
        let mut loss = nn::loss::mse(&output, y)?;
        if self.habit == Habit::HasPenalties {
            let [slope] = Grad::of(&output.sum_all()?).create_graph(true).wrt([&x])?;
            loss = (loss
                + (slope.sqr()?.mean_all()? + self.bare[1].weight.sqr()?.mean_all()?)? * 0.1)?;
        }
        if self.habit == Habit::Smuggles {
            loss = (loss + self.smuggled.sqr()?.mean_all()?)?;
        }
        step.log("train_loss", &loss)?;
        Ok(loss)
    }

    fn validation_step(&self, (x, y): &Self::Batch, step: &mut Step) -> Result<()> {
        step.log("val_loss", nn::loss::mse(&self.forward(x, None)?, y)?).map(drop)
    }

    fn on_train_batch_end(&self, run: &mut Run) -> Result<()> {
        if self.habit == Habit::ChangesWeights {
            for parameter in run.store().parameters().iter().filter(|one| one.shape().rank() == 2) {
                let weights: &Var = parameter.tensor();
                let norm = weights.detach().sqr()?.sum_all()?.sqrt()?;
                weights.set(&weights.detach().broadcast_div(&norm)?)?;
            }
            follow(&self.bare[3].weight, &self.bare[0].weight, 0.9)?;
        }
        Ok(())
    }

    fn on_train_batch_start(&self, run: &mut Run) -> Result<()> {
        if self.habit == Habit::RunsAlone && run.instances().is_first() {
            let ones = Tensor::ones((1, 3), DType::F32, self.scale.device())?;
            let twice = (self.forward(&ones, None)? + self.forward(&ones, Some(1))?)?;
            run.log("probe", values(&twice)[0])?;
        }
        Ok(())
    }

    fn follow(&self, _: &Self) -> Result<()> {
        Ok(())
    }

    fn configure_optimizers(_: &Habit) -> Optimizers {
        Sgd::new(0.02).momentum(0.9).into()
    }
}

/// Thirteen batches leave some replicas without one in the last update of an epoch, as do the five of the validation.
pub fn fit(builder: TrainerBuilder, habit: Habit) -> Result<Fitted<Tower>> {
    builder.build()?.fit::<Tower>(&habit, &(points(13).shuffle(true), points(5)))
}

/// The whole weights of a model that may be sharded.
pub fn weights(fitted: &Fitted<Tower>) -> Vec<f64> {
    flat_parameters(fitted.model.to_device(&fitted.model.habit, CPU).unwrap().store())
}

/// Trains on `whole` and on `sharded`, which are two layouts of the same update.
#[track_caller]
pub fn assert_same_training(habit: Habit, whole: TrainerBuilder, sharded: TrainerBuilder) {
    let what = format!("{habit:?} with {sharded:?}");
    let (expected, found) = (fit(whole, habit).unwrap(), fit(sharded, habit).unwrap());
    let start = flat_parameters(Model::<Tower>::new(&habit, 0).unwrap().store());
    let drift = drift(&weights(&found), &weights(&expected), &start);
    assert!(drift < 1e-3, "{what} drifts by {drift}");
    for (name, value) in expected.report.metrics.iter() {
        assert_close(&format!("{name} of {what}"), &[found.report.metrics[name]], &[value], 1e-4);
    }
}

#[test]
fn replicas_on_one_device_give_the_weights_of_a_single_one() {
    let cpu = || quiet().accelerator(candle_lightning::trainer::Accelerator::Cpu);
    let single = cpu().strategy(SingleDevice::new().gradient_accumulation(6));
    let sharded = cpu().strategy(FullySharded::new().replicas(3).gradient_accumulation(2));
    assert_same_training(Habit::SkipsBlocks, single, sharded.clone());
    let half =
        sharded.precision(candle_lightning::trainer::Precision::Bf16Mixed).half_accumulators(true);
    assert_fails(fit(half, Habit::None), &["half_accumulators", "fully_sharded"]);
}
