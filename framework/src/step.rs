//! What a module's step can ask and tell.

use candle_core::{Device, Tensor};

use crate::data::Batch;
use crate::loggers::Media;
use crate::metrics::{Entry, Goal, Metric, Number, Reduce, Statistic};
use crate::nn::{self, Rng};
use crate::rollouts::RolloutSlot;
use crate::tensors::Tensors;
use crate::{Error, Result};

/// The context of one micro batch.
#[derive(Debug)]
pub struct Step {
    pub(crate) place: Place,
    pub(crate) weight: f64,
    pub(crate) tokens: usize,
    pub(crate) is_skipped: bool,
    pub(crate) features: Option<Vec<Tensor>>,
    /// `None` if nothing is kept beyond this step.
    pub(crate) rollout: Option<RolloutSlot>,
    is_training: bool,
    logs: Vec<Logged>,
    pub(crate) outputs: Vec<(String, Tensor)>,
    pub(crate) media: Vec<(String, Media)>,
}

/// Which of a module's steps runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    Train,
    Validate,
    Test,
    Predict,
}

impl Stage {
    pub fn method(self) -> &'static str {
        match self {
            Self::Train => "training_step",
            Self::Validate => "validation_step",
            Self::Test => "test_step",
            Self::Predict => "predict_step",
        }
    }
}

/// A module's steps with its types erased, so that the Trainer is compiled once.
pub(crate) trait Steps: Send + Sync {
    /// Returns the loss or the predictions, if the stage has any.
    fn step(&self, stage: Stage, batch: &dyn Batch, step: &mut Step) -> Result<Option<Tensor>>;
    fn has_global_loss(&self) -> bool;
    fn global_loss(&self, features: &[Tensor], step: &mut Step) -> Result<Tensor>;
    fn before_backward(&self, loss: &Tensor, step: &mut Step) -> Result<()>;
    fn after_backward(&self, step: &mut Step) -> Result<()>;
}

/// Which micro batch a step works on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Place {
    pub epoch: usize,
    pub global_step: usize,
    pub batch_idx: usize,
    pub optimizer_idx: usize,
    pub dataloader_idx: usize,
    pub replica: usize,
    pub seed: u64,
    pub is_compiling: bool,
}

impl Step {
    pub(crate) fn new(place: Place, batch_size: usize, is_training: bool) -> Self {
        Self {
            place,
            weight: batch_size as f64,
            tokens: 0,
            is_skipped: false,
            features: None,
            rollout: None,
            is_training,
            logs: Vec::new(),
            outputs: Vec::new(),
            media: Vec::new(),
        }
    }

    /// Logs a number, a tensor with one element, a [`Metric`] or a [`Statistic`]. Values of one name are
    /// merged over micro batches and replicas: for each update in training, and for the epoch otherwise.
    ///
    /// ```
    /// # fn example(step: &mut candle_lightning::Step) -> candle_lightning::Result<()> {
    /// step.log("train_loss", 0.25)?.on_epoch(true).prog_bar(true);
    /// # Ok(()) }
    /// ```
    pub fn log(&mut self, name: &str, value: impl Loggable) -> Result<&mut Logged> {
        check_name(name)?;
        self.logs.push(Logged {
            name: name.to_owned(),
            value: value.into_value(name)?,
            reduce: Reduce::Mean,
            on_step: self.is_training,
            on_epoch: !self.is_training,
            prog_bar: false,
            goal: None,
        });
        Ok(self.logs.last_mut().expect("one was just pushed"))
    }

    /// Logs a [picture or a grid of them](Media::image), if this is the job's first process.
    pub fn log_image(&mut self, name: &str, images: &Tensor) -> Result<()> {
        check_name(name)?;
        nn::internal::context::leave_for_checks(images);
        self.media.push((name.to_owned(), Media::image(images)?));
        Ok(())
    }

    /// Adds a tensor to the [outputs](crate::strategy::Outputs) of this call.
    pub fn output(&mut self, name: &str, tensor: &Tensor) {
        nn::internal::context::leave_for_checks(tensor);
        self.outputs.push((name.to_owned(), tensor.detach()));
    }

    /// Weights this micro batch's gradient and logged means by `weight` instead of by its size: by
    /// its tokens, say, when the loss is a mean over those.
    pub fn set_weight(&mut self, weight: f64) -> Result<()> {
        if !(weight.is_finite() && weight >= 0.) {
            return Err(Error::Training(format!(
                "a step's weight must be a number from 0 up, got {weight}"
            )));
        }
        self.weight = weight;
        Ok(())
    }

    /// Says how many tokens this micro batch has, for [`Throughput`](crate::callbacks::Throughput).
    pub fn set_tokens(&mut self, tokens: usize) {
        self.tokens = tokens;
    }

    /// Leaves this micro batch out of the gradient: `return step.skip();`. What it logged counts.
    pub fn skip(&mut self) -> Result<Tensor> {
        self.is_skipped = true;
        Ok(Tensor::new(0f32, &Device::Cpu)?)
    }

    /// Gives features in place of a loss: `return step.features(&[images, texts]);`. Each has its samples
    /// along the first axis. The module's [`global_loss`](crate::LightningModule::global_loss) gets those of
    /// the whole update.
    pub fn features(&mut self, features: &[Tensor]) -> Result<Tensor> {
        if !self.is_training {
            return Err(Error::other(
                "only training_step can give features; elsewhere, call global_loss yourself, and give that loader \
                 batches as large as a whole update for a loss that compares with the training's",
            ));
        }
        if features.is_empty() || features.iter().any(|feature| feature.rank() == 0) {
            return Err(Error::other(
                "features must be one or more tensors, with the samples along their first axes",
            ));
        }
        self.features = Some(features.to_vec());
        Ok(Tensor::new(0f32, &Device::Cpu)?)
    }

    /// Data that the model makes of this micro batch itself, such as answers to its prompts with their rewards.
    ///
    /// `make` runs without gradients, and only in the first of the [updates](crate::LightningModule::updates_per_rollout) that
    /// share the micro batch. The others get the same tensors, which are on the CPU, and checkpoints between them hold those.
    /// A step has one rollout.
    pub fn rollout(&mut self, make: impl FnOnce(Rng) -> Result<Tensors>) -> Result<Tensors> {
        // The step's later draws do not depend on whether it makes the rollout.
        let (rng, of_layers) = (self.rng(), self.rng());
        if let Some(kept) = self.rollout.as_ref().and_then(RolloutSlot::get) {
            return Ok(kept);
        }
        let make = || nn::block::unscheduled(|| nn::context::no_grad(|| make(rng)));
        let mut rollout = nn::context::with_rng(of_layers, make)?;
        for tensor in rollout.values_mut() {
            nn::internal::context::leave_for_checks(tensor);
            // It may be a view of a weight or of a large activation.
            *tensor = tensor.detach().to_device(&Device::Cpu)?.force_contiguous()?;
        }
        self.rollout.get_or_insert_default().set(rollout.clone());
        Ok(rollout)
    }

    /// A new random generator, which depends on the seed and on the micro batch's place in the run
    /// but not on the strategy. Use it instead of `Tensor::randn`, which cannot be seeded.
    pub fn rng(&mut self) -> Rng {
        nn::context::fork_rng()
    }

    /// The run's seed, for draws that are not to depend on the micro batch, such as those for each sample.
    pub fn seed(&self) -> u64 {
        self.place.seed
    }

    /// The epoch, from 0.
    pub fn current_epoch(&self) -> usize {
        self.place.epoch
    }

    /// The updates so far.
    pub fn global_step(&self) -> usize {
        self.place.global_step
    }

    /// The number of this micro batch in its epoch, counted over all replicas.
    pub fn batch_idx(&self) -> usize {
        self.place.batch_idx
    }

    /// Whose turn it is, among several [optimizers](crate::optim::Optimizers).
    pub fn optimizer_idx(&self) -> usize {
        self.place.optimizer_idx
    }

    /// Which of several evaluation loaders the batch is from.
    pub fn dataloader_idx(&self) -> usize {
        self.place.dataloader_idx
    }

    /// The replica that runs this step, counted over all instances.
    pub fn replica(&self) -> usize {
        self.place.replica
    }

    /// Whether the step is only being measured or tried. What it logs and does to buffers is undone.
    pub fn is_compiling(&self) -> bool {
        self.place.is_compiling
    }

    pub(crate) fn into_logs(self) -> Vec<(String, Entry)> {
        let entry = |Logged { name, value, reduce, on_step, on_epoch, prog_bar, goal }| {
            let metric = match value {
                sealed::Value::Number(number) => Metric::reduced(number, reduce, self.weight),
                sealed::Value::Metric(metric) => metric,
            };
            let goal = goal.or(metric.goal());
            (name, Entry { metric, on_step, on_epoch, prog_bar, goal })
        };
        self.logs.into_iter().map(entry).collect()
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_reserved = matches!(name, "" | "step" | "epoch");
    if is_reserved || name.len() > 1024 || name.contains(char::is_control) {
        return Err(Error::other(format!(
            "cannot log under {name:.80?}: a name has 1 to 1024 bytes, no control characters, and is not \"step\" or \"epoch\""
        )));
    }
    Ok(())
}

/// The options of a value that has just been logged.
#[derive(Debug)]
pub struct Logged {
    name: String,
    value: sealed::Value,
    reduce: Reduce,
    on_step: bool,
    on_epoch: bool,
    prog_bar: bool,
    goal: Option<Goal>,
}

impl Logged {
    /// Whether to report it for each update or evaluation batch; by default only in training.
    pub fn on_step(&mut self, on_step: bool) -> &mut Self {
        self.on_step = on_step;
        self
    }

    /// Whether to report it for the epoch; by default only outside training. With both, loggers
    /// get `NAME_step` and `NAME_epoch`.
    pub fn on_epoch(&mut self, on_epoch: bool) -> &mut Self {
        self.on_epoch = on_epoch;
        self
    }

    /// Whether to show it in the progress bar.
    pub fn prog_bar(&mut self, prog_bar: bool) -> &mut Self {
        self.prog_bar = prog_bar;
        self
    }

    /// Which values are better, for whatever monitors it. A [`Metric`] knows, and a number with the word
    /// `loss` in its name is taken to be better when lower.
    pub fn goal(&mut self, goal: Goal) -> &mut Self {
        self.goal = Some(goal);
        self
    }

    /// How numbers are merged; by their weighted mean by default. A [`Metric`] has its own way.
    pub fn reduce(&mut self, reduce: Reduce) -> &mut Self {
        self.reduce = reduce;
        self
    }
}

/// What [`Step::log`] takes: a number, a tensor with one element, a [`Metric`] or a [`Statistic`].
pub trait Loggable: sealed::IntoValue {}

impl<T: sealed::IntoValue> Loggable for T {}

mod sealed {
    use super::{Metric, Number, Result, Statistic, Tensor, nn};

    #[derive(Debug)]
    pub enum Value {
        Number(Number),
        Metric(Metric),
    }

    pub trait IntoValue {
        fn into_value(self, name: &str) -> Result<Value>;
    }

    impl<S: Statistic> IntoValue for S {
        fn into_value(self, _: &str) -> Result<Value> {
            Ok(Value::Metric(Metric::of(self)))
        }
    }

    macro_rules! impl_into_value {
        ($($type:ty => |$value:ident, $name:pat_param| $body:expr),+) => {$(
            impl IntoValue for $type {
                fn into_value(self, $name: &str) -> Result<Value> {
                    let $value = self;
                    Ok($body)
                }
            }
        )+};
    }
    impl_into_value!(
        f64 => |number, _| Value::Number(Number::Known(number)),
        f32 => |number, _| Value::Number(Number::Known(number.into())),
        usize => |count, _| Value::Number(Number::Known(count as f64)),
        Metric => |metric, _| Value::Metric(metric),
        Tensor => |tensor, name| (&tensor).into_value(name)?,
        &Tensor => |tensor, name| {
            nn::internal::context::leave_for_checks(tensor);
            Value::Number(Number::of(name, tensor)?)
        }
    );
}
