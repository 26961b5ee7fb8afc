//! A contrastive model with a loss over the whole batch, and checks of it that any layout must pass.

use candle_lightning::data::TensorDataset;
use candle_lightning::nn::{Block, Init, ParamStore, ops};
use candle_lightning::optim::{AdjustLr, Muon};
use candle_lightning::prelude::*;
use candle_lightning::{Fitted, TrainerBuilder};

use crate::support::*;

pub const GLOBAL_BATCH: usize = 16;

/// Gives a builder its strategy and its device.
pub type Layout<'a> = &'a dyn Fn(TrainerBuilder) -> TrainerBuilder;

pub struct Twins {
    first: Block<nn::Linear>,
    norm: nn::BatchNorm,
    second: Block<nn::Linear>,
    head: nn::Linear,
    temperature: Tensor,
    dropout: nn::Dropout,
}

impl Twins {
    fn hidden(&self, view: &Tensor) -> Result<Tensor> {
        let hidden = view.apply(&self.first)?.apply_t(&self.norm, true)?.tanh()?;
        Ok(hidden.apply_t(&self.dropout, true)?)
    }
}

impl LightningModule for Twins {
    /// The dropout.
    type Config = f32;
    type Batch = ((Tensor, Tensor), Tensor);

    fn new(&dropout: &f32, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            first: Block::new("first", nn::linear(6, 8, vb.pp("first"))?),
            norm: nn::batch_norm(8, 1e-5, vb.pp("norm"))?,
            second: Block::new("second", nn::linear(8, 4, vb.pp("second"))?),
            head: nn::linear(4, 3, vb.pp("head"))?,
            temperature: vb.get_with_hints((), "temperature", Init::Const(0.5))?,
            dropout: nn::Dropout::new(dropout),
        })
    }

    fn has_global_loss(&self) -> bool {
        true
    }

    fn training_step(&self, batch: &Self::Batch, step: &mut Step) -> Result<Tensor> {
        let ((left, right), labels) = batch;
        // A pipeline cannot go back to a stage, so both views pass a block before the next.
        let left = self.hidden(left)?;
        let right = self.hidden(right)?;
        step.features(&[left.apply(&self.second)?, right.apply(&self.second)?, labels.clone()])
    }

    fn global_loss(&self, features: &[Tensor], step: &mut Step) -> Result<Tensor> {
        let [left, right, labels] = features else { unreachable!("the step gives three") };
        let logits = ops::matmul(left, &right.t()?)?.broadcast_mul(&self.temperature.exp()?)?;
        let diagonal = Tensor::arange(0, logits.dim(0)? as u32, logits.device())?;
        let contrast = nn::loss::cross_entropy(&logits, &diagonal)?;
        let loss = (contrast + nn::loss::cross_entropy(&left.apply(&self.head)?, labels)?)?;
        step.log("train_loss", &loss)?.on_epoch(true);
        Ok(loss)
    }

    fn configure_optimizers(_: &f32) -> Optimizers {
        with_fixed_statistics(OptimizerConfig::new(Sgd::new(0.1).momentum(0.9)))
    }
}

/// A batch norm that goes by its micro batch would make the result depend on the size of that.
pub fn with_fixed_statistics(optimizer: OptimizerConfig) -> Optimizers {
    optimizer.group(ParamGroup::named(["norm"]).train_bn(false)).into()
}

pub fn pairs(batch_size: usize) -> Result<DataLoader<<Twins as LightningModule>::Batch>> {
    let data = fixture("twins");
    let views = TensorDataset::new(data["left"].clone(), data["right"].clone())?;
    let labels = InMemory::from(data["labels"].to_vec1::<i64>()?);
    Ok(DataLoader::new(views.zip(labels)?, batch_size))
}

pub fn fit(builder: TrainerBuilder, dropout: f32, batch_size: usize) -> Result<Fitted<Twins>> {
    let trainer = builder.weights(fixture_path("twins-start.safetensors")).build()?;
    trainer.fit(&dropout, &pairs(batch_size)?)
}

/// The parameters of `store` as the fixture has them for one of its runs.
pub fn in_fixture(run: &str, store: &ParamStore) -> Vec<f64> {
    let tensors = fixture("twins");
    let parameters = store.parameters();
    parameters.iter().flat_map(|one| values(&tensors[&format!("{run}/{}", one.name())])).collect()
}

pub fn drift_from(expected: &[f64], store: &ParamStore) -> f64 {
    drift(&flat_parameters(store), expected, &parameters_in_fixture("twins-start", store))
}

/// The layout must make a global batch of 16 from micro batches of `batch_size`.
pub fn assert_global_loss_is_pytorchs(layout: Layout, batch_size: usize) -> Result<()> {
    let (reading_gradients, gradients) = Spy::at("on_before_optimizer_step", |run| {
        let all = run.gradients().flat_map(|(_, gradient)| gradient.to_vec());
        all.map(f64::from).collect::<Vec<_>>()
    });
    let (reading_losses, losses) = Spy::at("on_train_batch_end", |run| run.loss().unwrap());
    let builder = layout(quiet()).callback(reading_gradients).callback(reading_losses);
    let Fitted { model, report, .. } = fit(builder, 0., batch_size)?;

    let expected = values(&fixture("twins")["sgd/losses"]);
    assert_close("losses", &losses.take(), &expected, 1e-5);
    let mean = (16. * expected[0] + 16. * expected[1] + 3. * expected[2]) / 35.;
    assert_close("the logged loss", &[report.metrics["train_loss_epoch"]], &[mean], 1e-5);
    let store = model.store();
    assert_close("gradients", &gradients.take()[0], &in_fixture("gradient", store), 1e-5);
    assert!(drift_from(&in_fixture("sgd", store), store) < 1e-4);
    let statistics = values(model.norm.running_var());
    assert_eq!(statistics, values(&fixture("twins-start")["norm.running_var"]));
    Ok(())
}

/// The weights after an epoch of micro batches of four with dropout, stopped and resumed on the way.
pub fn resumed_weights(layout: Layout, optimizers: &Optimizers) -> Result<Vec<f64>> {
    let root = temp_dir();
    let builder = || layout(writing_to(root.path())).optimizers(optimizers.clone());
    let whole = fit(builder(), 0.3, 4)?;
    fit(builder().callback(Spy::stopping_at(1)), 0.3, 4)?;
    let resumed = fit(builder().resume("last"), 0.3, 4)?;
    let weights = flat_parameters(whole.model.store());
    assert!(resumed.report.samples_per_s > 0. && flat_parameters(resumed.model.store()) == weights);
    Ok(weights)
}

/// The layout must have four micro batches in an update.
pub fn assert_muon_is_pytorchs(layout: Layout) -> Result<()> {
    let plain = Muon::new(0.02);
    let changed = plain
        .clone()
        .momentum(0.8)
        .nesterov(false)
        .ns_steps(3)
        .adjust_lr_fn(AdjustLr::MatchRmsAdamw);
    for (run, muon) in [("muon", plain), ("muon-options", changed)] {
        let optimizers = with_fixed_statistics(OptimizerConfig::new(muon));
        let model = fit(layout(quiet()).optimizers(optimizers.clone()), 0., 4)?.model;
        let drift = drift_from(&in_fixture(run, model.store()), model.store());
        assert!(drift < 1e-3, "{run} drifts by {drift}");
        resumed_weights(layout, &optimizers)?;
    }
    Ok(())
}
