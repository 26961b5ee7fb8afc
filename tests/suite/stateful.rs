//! A module with every kind of state, for tests that hold whole exported models against each other.

use std::sync::Mutex;

use candle_lightning::TrainerBuilder;
use candle_lightning::candle::{Var, safetensors};
use candle_lightning::nn::Init;
use candle_lightning::optim::follow;
use candle_lightning::prelude::*;
use candle_lightning::{Tensors, nn::Rng};
use serde::{Deserialize, Serialize};

use crate::support::*;

/// The hooks in which [`Stateful`] can change its state.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum When {
    BatchStart,
    BeforeStep,
    AfterStep,
    BatchEnd,
    ValidationEnd,
    EpochEnd,
}

pub const HOOKS: [When; 6] = [
    When::BatchStart,
    When::BeforeStep,
    When::AfterStep,
    When::BatchEnd,
    When::ValidationEnd,
    When::EpochEnd,
];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traits {
    /// When a field, the weight of the teacher in the loss, grows.
    pub field: Option<When>,
    /// When a buffer, the teacher, follows the last layer.
    pub teacher: Option<When>,
    pub has_batch_norm: bool,
    /// Whether each step reads and sets a buffer.
    pub carries_state: bool,
}

pub struct Stateful {
    traits: Traits,
    first: nn::Linear,
    norm: Option<nn::BatchNorm>,
    last: nn::Linear,
    teacher: Var,
    carried: Var,
    teacher_weight: Mutex<f64>,
}

impl Stateful {
    fn at(&self, now: When) -> Result<()> {
        if self.traits.field == Some(now) {
            *self.teacher_weight.lock().unwrap() += 0.25;
        }
        if self.traits.teacher == Some(now) {
            follow(&self.teacher, self.last.weight(), 0.5)
        } else {
            Ok(())
        }
    }

    fn hidden(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let x = x.apply(&self.first)?.broadcast_add(&nn::snapshot(&self.carried)?)?;
        Ok(self.norm.as_ref().map_or(Ok(x.clone()), |norm| x.apply_t(norm, train))?.tanh()?)
    }
}

macro_rules! hooks {
    ($($hook:ident: $when:ident),*) => {$(
        fn $hook(&self, _: &mut Run) -> Result<()> {
            self.at(When::$when)
        }
    )*};
}

impl LightningModule for Stateful {
    type Config = Traits;
    type Batch = (Tensor, Tensor);

    fn new(&traits: &Traits, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            traits,
            first: nn::linear_no_bias(3, 5, vb.pp("first"))?,
            norm: traits
                .has_batch_norm
                .then(|| nn::batch_norm(5, 0.01, vb.pp("norm")))
                .transpose()?,
            last: nn::linear(5, 1, vb.pp("last"))?,
            teacher: nn::buffer(&vb, (1, 5), "teacher", Init::Const(0.))?,
            carried: nn::buffer(&vb, 5, "carried", Init::Const(0.))?,
            teacher_weight: Mutex::new(0.25),
        })
    }

    fn training_step(&self, (x, y): &Self::Batch, _: &mut Step) -> Result<Tensor> {
        let hidden = self.hidden(x, true)?;
        if self.traits.carries_state {
            self.carried.set(&hidden.detach().get(0)?)?;
        }
        let output = hidden.apply(&self.last)?;
        let taught = hidden.detach().matmul(&nn::snapshot(&self.teacher)?.t()?)?;
        Ok((nn::loss::mse(&output, y)?
            + nn::loss::mse(&output, &taught)? * *self.teacher_weight.lock().unwrap())?)
    }

    fn validation_step(&self, (x, y): &Self::Batch, step: &mut Step) -> Result<()> {
        step.log("val_loss", nn::loss::mse(&self.hidden(x, false)?.apply(&self.last)?, y)?)
            .map(drop)
    }

    fn configure_optimizers(_: &Traits) -> Optimizers {
        Sgd::new(0.02).momentum(0.9).into()
    }

    fn follow(&self, first: &Self) -> Result<()> {
        *self.teacher_weight.lock().unwrap() = *first.teacher_weight.lock().unwrap();
        Ok(())
    }

    hooks!( on_train_batch_start: BatchStart,
        on_before_optimizer_step: BeforeStep,
        on_after_optimizer_step: AfterStep,
        on_train_batch_end: BatchEnd,
        on_validation_end: ValidationEnd,
        on_train_epoch_end: EpochEnd
    );
}

/// Micro batches of four points.
pub fn points(batches: usize) -> DataLoader<(Tensor, Tensor)> {
    let rows = Rng::new(1).randn((4 * batches, 3), CPU).unwrap().to_vec2::<f32>().unwrap();
    let samples: InMemory<_> =
        rows.into_iter().map(|x| (x.clone(), [x[0] * x[1] + x[2]])).collect();
    DataLoader::new(samples, 4)
}

/// Every tensor that three epochs of this many micro batches export, in the first process.
pub fn exported(
    builder: TrainerBuilder,
    traits: Traits,
    batches: usize,
    folder: &std::path::Path,
) -> Result<Tensors> {
    let path = folder.join("model.safetensors");
    let trainer = builder.max_epochs(3).max_steps(20).export(&path).build()?;
    trainer.fit::<Stateful>(&traits, &(points(batches).shuffle(true), points(3)))?;
    Ok(safetensors::load(path, CPU)?.into_iter().collect())
}

/// Each tensor must be "the same" by itself.
#[track_caller]
pub fn assert_same_model(found: &Tensors, expected: &Tensors, traits: Traits) {
    let start = Model::<Stateful>::new(&traits, 0).unwrap().store().named_tensors();
    assert!(found.keys().eq(expected.keys()) && found.len() == start.len());
    for (name, start) in start {
        let (found, expected) = (values(&found[&name]), values(&expected[&name]));
        let drift = drift(&found, &expected, &values(&start));
        assert!(found == expected || drift < 1e-3, "{name} has drifted by {drift}");
    }
}
