//! Calls of several updates, and what an executor may and may not do with them.

use candle_lightning::callbacks::{Ema, ModelCheckpoint};
use candle_lightning::nn::Gradients;
use candle_lightning::optim::Cosine;
use candle_lightning::prelude::*;
use candle_lightning::strategy::{Batching, Call, Executor, Outcome, Setup, Strategy, Task};
use candle_lightning::trainer::{Count, Every};
use candle_lightning::typetag;
use candle_lightning_strategies::{DataParallel, Ipu, LocalSgd};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Kind {
    SingleDevice,
    DataParallel,
    Ipu,
    LocalSgd,
}

impl Kind {
    /// With two micro batches in an update.
    fn with_calls_of(self, updates: usize) -> Box<dyn Strategy> {
        match self {
            Self::SingleDevice => {
                SingleDevice::new().gradient_accumulation(2).device_iterations(updates).into()
            }
            Self::DataParallel => DataParallel::new().replicas(2).device_iterations(updates).into(),
            Self::Ipu => Ipu::new().replicas(2).device_iterations(updates).into(),
            Self::LocalSgd => {
                LocalSgd::new().replicas(2).sync_every(3).device_iterations(updates).into()
            }
        }
    }
}

/// The steps at which things happen in a run.
#[derive(Clone, Copy, Debug)]
struct Events {
    samples: u32,
    stop_at: usize,
    save_at: usize,
    change_rate_every: usize,
    checkpoint_every: usize,
    validate_every: usize,
    log_every: usize,
}

/// All that a user can see of a run.
#[derive(Debug, PartialEq)]
struct Record {
    hooks: Vec<String>,
    log: String,
    checkpoints: Vec<String>,
    saved_weight: Option<f64>,
    weight: f64,
}

fn record(strategy: Box<dyn Strategy>, events: Events) -> Result<Record> {
    let root = temp_dir();
    let saved = root.path().join("asked-for.ckpt");
    let hooks = Notes::default();
    let notes = hooks.clone();
    let path = saved.clone();
    let meddler = Spy::new(false, move |hook, run| {
        let step = run.global_step();
        let weight = flat_parameters(run.store());
        notes.push(format!("{hook} {step} {weight:?} {:?} {:?}", run.learning_rates(), run.loss()));
        match hook {
            "on_train_batch_start" if step % events.change_rate_every == 0 => run.blend_lr(1., 0.5),
            "on_train_batch_end" if step == events.save_at => run.save_checkpoint(&path),
            "on_train_batch_end" if step == events.stop_at => run.request_stop(),
            _ => {}
        }
        Ok(())
    });
    let checkpoint = ModelCheckpoint::new().every_n_steps(events.checkpoint_every);
    let builder = writing_to(root.path())
        .strategy(strategy)
        .max_epochs(3)
        .optimizers(OptimizerConfig::new(Adam::new(0.3)).scheduler(Cosine::new()))
        .callback(meddler)
        .callback(Ema::new(0.6))
        .checkpoint(checkpoint.save_top_k(Count::UNLIMITED))
        .check_val_every_n_epoch(None)
        .val_check_interval(Every::Steps(events.validate_every))
        .log_every_n_steps(events.log_every);
    let noisy = script().train(|weight, batch, step| {
        let noise = step.rng().randn((), CPU)?;
        let loss = ((weight - batch.mean_all()?)? + noise)?.sqr()?;
        step.log("train_loss", &loss)?.on_epoch(true);
        Ok(loss)
    });
    let fitted =
        noisy.fit(builder, &(numbers(0..events.samples, 1).shuffle(true), numbers([1], 1)))?;
    let folder = version(&root, 0);
    Ok(Record {
        hooks: hooks.take(),
        log: std::fs::read_to_string(folder.join("metrics.csv")).unwrap(),
        checkpoints: file_names(&folder.join("checkpoints")),
        saved_weight: Model::<Probe>::load_from_checkpoint(saved).ok().map(|model| model.weight()),
        weight: fitted.model.weight(),
    })
}

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn the_length_of_a_call_changes_nothing(
        kind in prop::sample::select(&[Kind::SingleDevice, Kind::DataParallel, Kind::Ipu, Kind::LocalSgd]),
        updates in prop::sample::select(&[2usize, 3, 5, 7, 300]),
        samples in 1..22u32,
        (stop_at, save_at) in (1..30usize, 1..12usize),
        (change_rate_every, log_every) in (1..6usize, 1..4usize),
        (checkpoint_every, validate_every) in (3..12usize, 1..12usize),
    ) {
        let events =
            Events { samples, stop_at, save_at, change_rate_every, checkpoint_every, validate_every, log_every };
        prop_assert_eq!(record(kind.with_calls_of(updates), events)?, record(kind.with_calls_of(1), events)?);
    }
}

/// What a [`Custom`] strategy does with its calls.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Habit {
    /// Moves each weight by its rate, against the sign of the mean gradient.
    AppliesSigns,
    LeavesEarly,
    ForgetsToAccumulate,
    AppliesUnreduced,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Custom {
    habit: Habit,
    /// The steps of each call.
    #[serde(skip)]
    calls: Notes<Vec<usize>>,
}

struct CustomExecutor {
    strategy: Custom,
    inner: Box<dyn Executor>,
}

#[typetag::serde(name = "custom_calls")]
impl Strategy for Custom {
    fn batching(&self) -> Result<Batching> {
        Batching::new(1, 1)?.with_calls(4, false)
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        let inner = SingleDevice::new().start(setup)?;
        Ok(Box::new(CustomExecutor { strategy: self.clone(), inner }))
    }
}

impl Executor for CustomExecutor {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        self.inner.run(tasks)
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        self.inner.gradients()
    }

    fn train(&mut self, call: &mut Call) -> Result<()> {
        let mut steps = Vec::new();
        while let Some(mut turn) = call.next_turn()? {
            steps.push(turn.global_step());
            match self.strategy.habit {
                Habit::LeavesEarly => break,
                Habit::ForgetsToAccumulate => {}
                Habit::AppliesUnreduced => {
                    turn.accumulate(self)?;
                    turn.apply(self)?;
                }
                Habit::AppliesSigns => {
                    assert!(turn.accumulate_and_reduce(self)?);
                    let gradients = &self.gradients()[0];
                    let signs = gradients.tensor(0, CPU)?.unwrap().sign()?;
                    let weight = gradients.parameter(0).tensor().clone();
                    weight.set(&(weight.detach() - signs * turn.learning_rate(0).unwrap())?)?;
                    turn.mark_applied();
                }
            }
        }
        self.strategy.calls.push(steps);
        Ok(())
    }
}

#[test]
fn a_call_is_cut_short_only_by_what_must_happen_at_an_exact_update() -> Result<()> {
    let calls = Notes::default();
    let builder = quiet()
        .strategy(Custom { habit: Habit::AppliesSigns, calls: calls.clone() })
        .optimizers(Sgd::new(0.25))
        .max_epochs(2)
        .val_check_interval(Every::Steps(6))
        .callback(Spy::stopping_at(12));
    let fitted = script().fit(builder, &(numbers(1..=9, 1), numbers([0], 1)))?;
    let expected = [vec![0, 1, 2, 3], vec![4, 5], vec![6, 7], vec![8], vec![9, 10, 11]];
    assert_eq!(calls.take(), expected);
    assert_eq!(fitted.model.weight(), -0.25 * 12.);
    Ok(())
}

#[test]
fn an_executor_that_leaves_out_a_step_is_told_so() {
    let fit = |habit| {
        script().fit(quiet().strategy(Custom { habit, calls: Notes::default() }), &numbers(1..9, 1))
    };
    assert_fails(fit(Habit::LeavesEarly), &["until there are none left"]);
    assert_fails(fit(Habit::ForgetsToAccumulate), &["must accumulate"]);
    assert_fails(fit(Habit::AppliesUnreduced), &["must reduce"]);
}

#[test]
fn a_stream_that_is_shorter_than_the_validation_interval_is_validated_at_its_end() -> Result<()> {
    use candle_lightning::{data::Stream, trainer::Every};
    let stream = DataLoader::from_stream(Stream::new(|| Ok([1f32; 3].into_iter().map(Ok))), 1);
    let (spy, steps) = Spy::at("on_validation_end", |run| run.global_step());
    let builder = quiet().max_epochs(3).num_sanity_val_steps(0).val_check_interval(Every::Steps(5));
    script().fit(builder.callback(spy), &(stream, numbers([1], 1)))?;
    assert_eq!(steps.take(), [3, 6, 9]);
    Ok(())
}
