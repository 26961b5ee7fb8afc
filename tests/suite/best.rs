//! The best checkpoint holds what it says, whatever the callbacks, the rhythms and the stops.

use std::path::Path;

use candle_lightning::TrainerBuilder;
use candle_lightning::callbacks::{EarlyStopping, Ema, ModelCheckpoint, Swa};
use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::metrics::Goal;
use candle_lightning::nn::{BatchNorm, Linear};
use candle_lightning::prelude::*;
use candle_lightning::trainer::{Count, Every, ExportFrom, Resume};
use proptest::prelude::{Strategy, any, prop, proptest};

use crate::support::*;

const UPDATES_PER_EPOCH: u32 = 4;
const EPOCHS: usize = 4;

/// Its scores rise and fall with every parameter and buffer, so that no two states score alike.
struct Wavy {
    linear: Linear,
    norm: BatchNorm,
}

impl Wavy {
    fn forward(&self, batch: &Tensor, is_training: bool) -> Result<Tensor> {
        let features = batch.unsqueeze(1)?.apply(&self.linear)?.sin()?;
        Ok(features.apply_t(&self.norm, is_training)?)
    }
}

impl LightningModule for Wavy {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        let linear = nn::linear(1, 2, vb.pp("linear"))?;
        Ok(Self { linear, norm: nn::batch_norm(2, 1e-2, vb.pp("norm"))? })
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(self.forward(batch, true)?.broadcast_sub(&batch.unsqueeze(1)?)?.sqr()?.mean_all()?)
    }

    fn validation_step(&self, batch: &Tensor, step: &mut Step) -> Result<()> {
        let phase = (self.forward(batch, false)?.sum_all()? * 9.)?;
        step.log("val_loss", phase.sin()?)?;
        step.log("val_acc", phase.cos()?).map(drop)
    }

    fn predict_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        self.forward(batch, false)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(0.02).into()
    }
}

#[derive(Clone, Copy, Debug)]
enum Averaging {
    None,
    Ema,
    Swa,
}

#[derive(Clone, Copy, Debug)]
enum Validation {
    EveryEpochs(usize),
    EverySteps(usize),
}

/// How a part of the run ends before the last update.
#[derive(Clone, Copy, Debug)]
enum Stop {
    AtLimit(usize),
    ByCallback(usize),
    ByError(usize),
}

#[derive(Clone, Debug)]
struct Case {
    monitor: &'static str,
    goal: Goal,
    checkpoint: ModelCheckpoint,
    validation: Validation,
    averaging: Averaging,
    patience: Option<usize>,
    stops: Vec<Stop>,
    export_from: ExportFrom,
}

fn checkpoints() -> impl Strategy<Value = ModelCheckpoint> {
    let top_k = prop::sample::select(vec![Count::from(1), Count::from(3), Count::UNLIMITED]);
    let filename = prop::sample::select(vec!["{epoch}-{step}", "{epoch}", "model"]);
    let choices = (top_k, 0..4usize, 0..3usize, any::<[bool; 2]>(), filename);
    choices.prop_map(|(top_k, steps, epochs, [saves_last, is_weights_only], filename)| {
        ModelCheckpoint::new()
            .save_top_k(top_k)
            .every_n_steps(steps)
            .every_n_epochs(epochs)
            .save_last(saves_last)
            .save_weights_only(is_weights_only)
            .filename(filename)
    })
}

fn stops() -> impl Strategy<Value = Vec<Stop>> {
    let updates = UPDATES_PER_EPOCH as usize * EPOCHS;
    prop::collection::btree_map(1..updates, 0..3usize, 0..4).prop_map(|kinds| {
        let stop = |(step, kind): (usize, usize)| {
            [Stop::AtLimit(step), Stop::ByCallback(step), Stop::ByError(step)][kind]
        };
        kinds.into_iter().map(stop).collect()
    })
}

fn any_case() -> impl Strategy<Value = Case> {
    use Validation::{EveryEpochs, EverySteps};
    use prop::sample::select;
    let choices = (
        select(vec![("val_loss", Goal::Min), ("val_acc", Goal::Max)]),
        checkpoints(),
        select(vec![EveryEpochs(1), EveryEpochs(2), EverySteps(1), EverySteps(2), EverySteps(3)]),
        select(vec![Averaging::None, Averaging::Ema, Averaging::Swa]),
        prop::option::of(1..4usize),
        stops(),
        select(vec![ExportFrom::Best, ExportFrom::Last]),
    );
    choices.prop_map(
        |((monitor, goal), checkpoint, validation, averaging, patience, stops, export_from)| Case {
            monitor,
            goal,
            checkpoint: checkpoint.monitor(monitor).mode(goal),
            validation,
            averaging,
            patience,
            stops,
            export_from,
        },
    )
}

impl Case {
    fn builder(&self, root: &Path) -> TrainerBuilder {
        let mut builder = writing_to(root)
            .loggers(Vec::new())
            .max_epochs(EPOCHS)
            .num_sanity_val_steps(0)
            .resume("last")
            .checkpoint(self.checkpoint.clone());
        builder = match self.validation {
            Validation::EveryEpochs(epochs) => builder.check_val_every_n_epoch(Some(epochs)),
            Validation::EverySteps(steps) => builder.val_check_interval(Every::Steps(steps)),
        };
        builder = match self.averaging {
            Averaging::None => builder,
            Averaging::Ema => builder.callback(Ema::new(0.5)),
            Averaging::Swa => builder.callback(Swa::new(0.01).epoch_start(1.)),
        };
        match self.patience {
            Some(patience) => builder
                .callback(EarlyStopping::new(self.monitor).mode(self.goal).patience(patience)),
            None => builder,
        }
    }

    fn check(&self) -> Result<()> {
        let root = temp_dir();
        let val = numbers([1, 4, 6], 3);
        let data = (numbers(0..2 * UPDATES_PER_EPOCH, 2), val.clone());
        let monitor = self.monitor;
        let (spy, scores) = Spy::at("on_validation_end", move |run| run.metrics()[monitor]);
        let builder = self.builder(root.path()).callback(spy);
        for &stop in &self.stops {
            let part = match stop {
                Stop::AtLimit(step) => builder.clone().max_steps(step),
                Stop::ByCallback(step) => builder.clone().callback(Spy::stopping_at(step)),
                Stop::ByError(step) => builder.clone().callback(failing_at(step)),
            };
            if let Err(error) = part.build()?.fit::<Wavy>(&(), &data) {
                assert!(error.to_string().contains("preempted"), "{error}");
            }
        }
        let export = root.path().join("export");
        let trainer = builder.export(&export).export_from(self.export_from).build()?;
        let fitted = trainer.fit::<Wavy>(&(), &data)?;

        let evaluator = quiet().build()?;
        let best = Model::<Wavy>::load(fitted.report.best_model_path.as_ref().unwrap())?;
        let recorded = fitted.report.best_model_score.unwrap();
        assert_eq!(evaluator.validate(&best, &val)?.metrics[monitor], recorded);
        let better = if self.goal == Goal::Min { f64::min } else { f64::max };
        assert_eq!(scores.take().into_iter().reduce(better), Some(recorded));

        let source = if self.export_from == ExportFrom::Best { &best } else { &fitted.model };
        let predict = |model| evaluator.predict::<Wavy>(model, &val).map(|all| values(&all[0][0]));
        assert_eq!(predict(&Model::load(&export)?)?, predict(source)?);
        Ok(())
    }
}

fn failing_at(step: usize) -> Spy {
    Spy::new(false, move |hook, run| {
        let is_due = hook == "on_train_batch_start" && run.global_step() == step;
        if is_due { Err(Error::other("preempted")) } else { Ok(()) }
    })
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn the_best_file_validates_at_the_best_score_seen(case in any_case()) {
        case.check().unwrap();
    }
}

fn step_of(path: impl AsRef<Path>) -> usize {
    Checkpoint::read(path).unwrap().global_step()
}

#[test]
fn a_save_on_the_step_of_a_validation_gets_that_score() -> Result<()> {
    let root = temp_dir();
    let checkpoint = ModelCheckpoint::new().monitor("val_loss").every_n_steps(2).every_n_epochs(0);
    let builder = writing_to(root.path()).val_check_interval(Every::Steps(2));
    let losses = Script::with_val_losses(&[9., 5., 9., 1., 9., 4., 9., 3., 9., 2.]);
    let data = (numbers(0..10, 1), numbers([0], 1));
    let report = losses.fit(builder.checkpoint(checkpoint), &data)?.report;
    assert_eq!(step_of(report.best_model_path.unwrap()), 4);
    assert_eq!(report.best_model_score, Some(1.));
    Ok(())
}

#[test]
fn scores_of_another_monitor_do_not_compete() -> Result<()> {
    let root = temp_dir();
    let scoring = script().evaluate(|_, _, step| {
        step.log("val_loss", 2.19)?;
        step.log("val_acc", step.global_step() as f64 / 10.).map(drop)
    });
    let fit = |epochs, monitor: &str, goal| {
        let builder = writing_to(root.path())
            .resume("last")
            .max_epochs(epochs)
            .checkpoint(ModelCheckpoint::new().monitor(monitor).mode(goal))
            .callback(EarlyStopping::new(monitor).mode(goal).patience(2));
        scoring.fit(builder, &(numbers([1], 1), numbers([0], 1)))
    };
    fit(2, "val_loss", Goal::Min)?;
    let report = fit(9, "val_acc", Goal::Max)?.report;
    assert_eq!(step_of(report.best_model_path.unwrap()), 9);
    assert_eq!(report.best_model_score, Some(0.9));
    Ok(())
}

#[test]
fn going_back_branches_and_leaves_the_old_run_whole() -> Result<()> {
    let root = temp_dir();
    let losses = Script::with_val_losses(&[3., 1., 4., 5., 6., 7.]);
    let data = (numbers([1], 1), numbers([0], 1));
    let builder = writing_to(root.path()).checkpoint(ModelCheckpoint::new().monitor("val_loss"));
    let best = losses.fit(builder.clone().max_epochs(6), &data)?.report.best_model_path.unwrap();
    let before = contents(&version(&root, 0));
    for (number, resume) in [(1, Resume::Best), (2, Resume::Path(best))] {
        let branch = losses.fit(builder.clone().max_epochs(3).resume(resume), &data)?;
        assert_eq!(branch.model.weight(), -3.);
        assert_eq!(branch.report.log_dir, Some(version(&root, number)));
        assert!(contents(&version(&root, 0)) == before);
    }
    Ok(())
}
