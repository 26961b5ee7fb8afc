//! A resume goes on with this run's data, and never starts over in silence.

use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use candle_lightning::callbacks::{EarlyStopping, ModelCheckpoint};
use candle_lightning::cli::Cli;
use candle_lightning::data::{Batch, NpyDataset, Stream};
use candle_lightning::nn::Rng;
use candle_lightning::optim::{Cosine, Linear, OneCycle};
use candle_lightning::prelude::*;
use candle_lightning::trainer::{Count, Resume};
use candle_lightning::{TrainerBuilder, resource};
use candle_lightning_strategies::LocalSgd;
use serde::{Deserialize, Serialize};

use crate::support::*;

fn last(root: &Path) -> TrainerBuilder {
    writing_to(root).resume("last").loggers(Vec::new())
}

fn weight(builder: TrainerBuilder, data: &impl DataModule<Batch = Tensor>) -> Result<f64> {
    Ok(script().fit(builder, data)?.model.weight())
}

/// Its samples are made on demand, and it says nothing of them.
struct Computed<F> {
    len: usize,
    sample: F,
}

impl<F: Fn(usize) -> Result<f32> + Send + Sync + 'static> Dataset for Computed<F> {
    type Item = f32;

    fn len(&self) -> usize {
        self.len
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<f32> {
        (self.sample)(index)
    }
}

fn computed(
    len: usize,
    sample: impl Fn(usize) -> Result<f32> + Send + Sync + 'static,
) -> DataLoader<Tensor> {
    DataLoader::new(Computed { len, sample }, 1)
}

#[test]
fn other_samples_are_noticed_in_every_kind_of_source() -> Result<()> {
    type Source = fn(Vec<f32>) -> DataLoader<Tensor>;
    let sources: [Source; 5] = [
        |values| DataLoader::new(InMemory::from(values), 1),
        |values| computed(values.len(), move |index| Ok(values[index])),
        |values| {
            DataLoader::new(
                InMemory::hashed((0..values.len()).collect()).map(move |at| Ok(values[at])),
                1,
            )
        },
        |values| {
            DataLoader::from_stream(Stream::new(move || Ok(values.clone().into_iter().map(Ok))), 1)
        },
        |values| {
            let words: InMemory<_> = values.iter().map(f32::to_string).collect();
            let parse =
                |words: Vec<String>| Ok(Tensor::new(&[words[0].parse::<f32>().unwrap()], CPU)?);
            DataLoader::new(words, 1).map_batch(parse)
        },
    ];
    for source in sources {
        let root = temp_dir();
        let ones = vec![1.; 40];
        let mut edited = ones.clone();
        edited[37] = 1.25;
        assert_eq!(weight(last(root.path()), &source(ones.clone()))?, -40.);
        assert_eq!(weight(last(root.path()), &source(edited))?, -40.25);
        assert_eq!(weight(last(root.path()).max_epochs(2), &source(ones))?, -80.);
        assert!(!version(&root, 2).exists());
    }
    Ok(())
}

#[test]
fn each_fold_gets_its_own_model() -> Result<()> {
    let root = temp_dir();
    for _ in 0..2 {
        for (fold, expected) in [(0, -12.), (1, -9.), (2, -3.)] {
            let rest = numbers(
                [0, 3, 9].into_iter().enumerate().filter(|(at, _)| *at != fold).map(|(_, n)| n),
                1,
            );
            assert_eq!(weight(last(root.path()), &rest)?, expected);
        }
    }
    assert!(!version(&root, 3).exists());
    Ok(())
}

#[test]
fn a_huge_set_is_known_by_few_of_its_samples() -> Result<()> {
    let root = temp_dir();
    let reads = Arc::new(AtomicUsize::new(0));
    let huge = |value: f32| {
        let reads = reads.clone();
        let sample = move |_| {
            reads.fetch_add(1, SeqCst);
            Ok(value)
        };
        computed(1 << 40, sample)
    };
    assert_eq!(weight(last(root.path()).max_steps(2), &huge(1.))?, -2.);
    assert!(reads.load(SeqCst) < 2200, "{reads:?}");
    assert_eq!(weight(last(root.path()).max_steps(3), &huge(2.))?, -6.);
    Ok(())
}

#[test]
fn rounding_and_unseeded_noise_are_no_other_data() -> Result<()> {
    let next_float =
        |steps: u32| move |index| Ok(f32::from_bits((index as f32 + 0.1).to_bits() + steps));
    let root = temp_dir();
    weight(last(root.path()), &computed(50, next_float(0)))?;
    weight(last(root.path()).max_epochs(2), &computed(50, next_float(2)))?;
    assert!(!version(&root, 1).exists());

    let root = temp_dir();
    let draws = AtomicU32::new(0);
    let noisy = computed(5, move |_| Ok(draws.fetch_add(1, SeqCst) as f32));
    weight(last(root.path()), &noisy)?;
    weight(last(root.path()).max_epochs(2), &noisy)?;
    assert!(!version(&root, 1).exists());
    Ok(())
}

/// It fills its data anew for each epoch, and so has nothing to save.
struct OnPolicy {
    weight: Tensor,
    rollout: Arc<Mutex<Vec<f32>>>,
}

impl LightningModule for OnPolicy {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        Ok(Self { weight: vb.get((), "weight")?, rollout: resource()? })
    }

    fn on_train_epoch_start(&self, run: &mut Run) -> Result<()> {
        *self.rollout.lock().unwrap() = vec![10f32.powi(run.current_epoch() as i32)];
        Ok(())
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        mean_gradient(&self.weight, batch)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(1.).into()
    }
}

#[test]
fn data_that_the_module_makes_may_panic_before_its_hook() -> Result<()> {
    let root = temp_dir();
    for (epochs, expected) in [(1, -1.), (3, -111.)] {
        let rollout = Arc::new(Mutex::new(Vec::<f32>::new()));
        let trainer = last(root.path()).max_epochs(epochs).resource(rollout.clone()).build()?;
        let fitted =
            trainer.fit::<OnPolicy>(&(), &computed(1, move |_| Ok(rollout.lock().unwrap()[0])))?;
        assert_eq!(values(&fitted.model.weight), [expected]);
    }
    assert!(!version(&root, 1).exists());
    Ok(())
}

#[test]
fn a_run_goes_on_once_its_bad_sample_is_repaired() -> Result<()> {
    let root = temp_dir();
    let damaged =
        computed(9, |index| if index == 5 { Err(Error::other("damaged")) } else { Ok(1.) });
    assert_fails(weight(last(root.path()), &damaged), &["sample 5"]);
    assert_eq!(weight(last(root.path()), &computed(9, |_| Ok(1.)))?, -9.);
    assert!(!version(&root, 1).exists());
    Ok(())
}

#[test]
fn a_small_edit_under_an_unfinished_run_is_for_the_user_to_judge() -> Result<()> {
    let root = temp_dir();
    let with_fifth = |value| computed(9, move |index| Ok(if index == 5 { value } else { 1. }));
    let every_step =
        || last(root.path()).checkpoint(ModelCheckpoint::new().every_n_steps(1).save_last(true));
    assert_fails(weight(every_step(), &with_fifth(f32::NAN)), &["NaN"]);
    assert_fails(
        weight(every_step(), &with_fifth(2.)),
        &["a small part of the training data", "give its path"],
    );
    let saved = version(&root, 0).join("checkpoints/last.ckpt");
    let (spy, first) = Spy::at("on_train_start", |run| run.global_step());
    assert_eq!(weight(every_step().resume(saved).callback(spy), &with_fifth(2.))?, -10.);
    assert_eq!(first.take(), [5]);
    Ok(())
}

/// Reads a number from the end of its file.
#[derive(Default, Serialize, Deserialize)]
struct OwnReader {
    file: String,
}

impl DataModule for OwnReader {
    type Batch = Tensor;

    fn train_dataloader(&self) -> Result<DataLoader<Tensor>> {
        let number = *std::fs::read(&self.file).unwrap().last().unwrap();
        // A spread of the samples is unlikely to have the first.
        Ok(computed(1 << 30, move |index| Ok(if index == 0 { number.into() } else { 0. })))
    }
}

#[test]
fn an_edit_far_into_the_file_of_ones_own_reader_is_noticed() -> Result<()> {
    let root = temp_dir();
    let file = root.path().join("data");
    for (number, run) in [(1, 0), (2, 1), (1, 0)] {
        std::fs::write(&file, [vec![0; 3 << 20], vec![number]].concat()).unwrap();
        let cli = Cli::<Probe, OwnReader>::new(last(root.path()).max_steps(1));
        let report = cli.parse([format!("--data.file={}", file.display())])?.run()?.unwrap();
        assert_eq!(report.log_dir, Some(version(&root, run)));
    }
    Ok(())
}

#[test]
fn scores_of_other_validation_data_do_not_compete() -> Result<()> {
    let root = temp_dir();
    // The loss falls with every update, from a height that the validation data sets.
    let falling = script().evaluate(|weight, batch, step| {
        step.log("val_loss", (batch.mean_all()? + weight)?).map(drop)
    });
    let fit = |epochs, height| {
        let builder = last(root.path()).max_epochs(epochs).callback(EarlyStopping::new("val_loss"));
        let builder = builder.checkpoint(ModelCheckpoint::new().monitor("val_loss"));
        falling.fit(builder, &(numbers([1], 1), numbers([height], 1))).map(|fitted| fitted.report)
    };
    fit(2, 0)?;
    let report = fit(10, 100)?;
    assert_eq!((report.global_step, report.best_model_score), (10, Some(90.)));
    // A finished run is scored anew.
    let report = fit(10, 200)?;
    assert_eq!((report.metrics["val_loss"], report.best_model_score), (190., Some(190.)));
    assert_eq!(fit(10, 200)?.log_dir, Some(version(&root, 2)));
    Ok(())
}

#[test]
fn other_settings_go_on_from_the_checkpoint() -> Result<()> {
    let data = numbers([1; 8], 1);
    let linear =
        |total| OptimizerConfig::new(Sgd::new(1.)).scheduler(Linear::new().total_steps(total));
    let local = |rounds| LocalSgd::new().sync_every(rounds);
    type Change<'a> = &'a dyn Fn(TrainerBuilder) -> TrainerBuilder;
    let cases: [(Change, Change, f64); 3] = [
        (&|builder| builder, &|builder| builder.optimizers(Sgd::new(10.)), -22.),
        (
            &|builder| builder.optimizers(linear(4)),
            &|builder| builder.optimizers(linear(8)),
            -1.75 - 0.75 - 0.625,
        ),
        (&|builder| builder.strategy(local(2)), &|builder| builder.strategy(local(4)), -4.),
    ];
    for (first, second, expected) in cases {
        let root = temp_dir();
        weight(first(last(root.path())).max_steps(2), &data)?;
        let (spy, steps) = Spy::at("on_train_start", |run| run.global_step());
        assert_eq!(weight(second(last(root.path())).max_steps(4).callback(spy), &data)?, expected);
        assert_eq!(steps.take(), [2]);
    }
    Ok(())
}

#[test]
fn a_finished_run_is_not_handed_back_under_another_rate() -> Result<()> {
    let root = temp_dir();
    for rate in [1., 2., 3.] {
        let builder = last(root.path()).max_epochs(3).optimizers(Sgd::new(rate));
        assert_eq!(weight(builder, &numbers([1], 1))?, -3. * rate);
    }
    Ok(())
}

#[test]
fn a_schedule_that_has_ended_is_stretched_over_a_longer_run() -> Result<()> {
    let data = numbers([1], 1);
    let at_rate_1 = || OptimizerConfig::new(Sgd::new(1.));
    let cosine = |step: u32, total: u32| {
        0.5 + 0.5 * (std::f64::consts::PI * f64::from(step) / f64::from(total)).cos()
    };
    let root = temp_dir();
    let fit = |epochs| {
        weight(
            last(root.path()).max_epochs(epochs).optimizers(at_rate_1().scheduler(Cosine::new())),
            &data,
        )
    };
    assert_eq!(fit(2)?, -1.5);
    assert_close(
        "weight",
        &[fit(6)?],
        &[-1.5 - (2..6).map(|step| cosine(step, 6)).sum::<f64>()],
        1e-6,
    );
    assert_fails(
        weight(
            last(root.path())
                .max_epochs(Count::UNLIMITED)
                .optimizers(at_rate_1().scheduler(Cosine::new())),
            &data,
        ),
        &["a rate of 0", "scheduler.total_steps"],
    );

    let root = temp_dir();
    let cycle = at_rate_1().scheduler(OneCycle::new().cycle_momentum(false));
    let fit =
        |epochs| weight(last(root.path()).max_epochs(epochs).optimizers(cycle.clone()), &data);
    assert!(fit(10)? - fit(20)? > 1.);

    let root = temp_dir();
    let fit = |epochs, total| {
        let optimizers = at_rate_1().scheduler(Cosine::new().total_steps(total));
        weight(last(root.path()).max_epochs(epochs).optimizers(optimizers), &data)
    };
    fit(2, 2)?;
    assert_fails(fit(6, 2), &["a rate of 0", "scheduler.total_steps"]);
    assert_close(
        "weight",
        &[fit(6, 6)?],
        &[-1.5 - (2..6).map(|step| cosine(step, 6)).sum::<f64>()],
        1e-6,
    );
    Ok(())
}

#[test]
fn there_is_no_best_without_a_monitor() -> Result<()> {
    let root = temp_dir();
    weight(writing_to(root.path()), &numbers([1], 1))?;
    let best = writing_to(root.path()).max_epochs(2).resume(Resume::Best);
    assert_fails(weight(best, &numbers([1], 1)), &["resume=best", "no checkpoint.monitor"]);
    assert_fails(
        weight(quiet().resume(Resume::Best), &numbers([1], 1)),
        &["resume=best needs a checkpoint.monitor"],
    );
    Ok(())
}

#[test]
fn one_value_anywhere_in_a_large_array_is_noticed() -> Result<()> {
    let root = temp_dir();
    let path = root.path().join("values.npy");
    for (value, run) in [(1f32, 0), (2., 1), (1., 0)] {
        let mut all = vec![1f32; 3_000_000];
        all[1_234_567] = value;
        Tensor::from_vec(all, (3_000_000, 1), CPU)?.write_npy(&path)?;
        let data = DataLoader::new(NpyDataset::open(&path)?, 1);
        let report = script().fit(last(root.path()).max_steps(1), &data)?.report;
        assert_eq!(report.log_dir, Some(version(&root, run)));
    }
    Ok(())
}

#[test]
fn a_schedule_goes_by_the_updates_that_are_left() -> Result<()> {
    let linear =
        |warmup| OptimizerConfig::new(Sgd::new(1.)).scheduler(Linear::new().warmup_steps(warmup));
    // The first run ends within the warm-up, whose rates add up to 1.5. Then they fall from 1 in quarters.
    let root = temp_dir();
    let fit = |steps| {
        weight(last(root.path()).max_steps(steps).optimizers(linear(4)), &numbers([1; 8], 1))
    };
    fit(2)?;
    assert_eq!(fit(8)?, -1.5 - 2.5);

    // Four updates at rates that add up to 2.5, and two larger ones as the last of six.
    let root = temp_dir();
    let builder = || last(root.path()).optimizers(linear(0));
    weight(builder(), &numbers([1; 4], 1))?;
    let longer = builder().max_epochs(3).strategy(SingleDevice::new().gradient_accumulation(4));
    assert_close("weight", &[weight(longer, &numbers([1; 4], 1))?], &[-2.5 - (2. + 1.) / 6.], 1e-6);
    Ok(())
}

#[test]
fn each_rate_of_a_sweep_that_stops_early_gets_its_own_model() -> Result<()> {
    let root = temp_dir();
    for rate in [1., 2., 3., 1.] {
        let builder =
            last(root.path()).max_epochs(9).callback(EarlyStopping::new("val_loss").patience(2));
        let data = (numbers([1], 1), numbers([0], 1));
        assert_eq!(weight(builder.optimizers(Sgd::new(rate)), &data)?, -3. * rate);
    }
    assert!(!version(&root, 3).exists());
    Ok(())
}

#[test]
fn a_stream_that_has_grown_is_other_data() -> Result<()> {
    let root = temp_dir();
    for len in [5, 9] {
        let stream = Stream::new(move || Ok(std::iter::repeat_n(1f32, len).map(Ok)));
        assert_eq!(weight(last(root.path()), &DataLoader::from_stream(stream, 1))?, -(len as f64));
    }
    Ok(())
}

/// It has a resource and a hook, neither of which has to do with its data.
struct Bystander(Tensor);

impl LightningModule for Bystander {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        resource::<String>()?;
        Ok(Self(vb.get((), "weight")?))
    }

    fn on_train_epoch_end(&self, run: &mut Run) -> Result<()> {
        run.log("epochs", 1.)
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        mean_gradient(&self.0, batch)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(1.).into()
    }
}

#[test]
fn a_resource_does_not_hide_other_data() -> Result<()> {
    let root = temp_dir();
    for (number, epochs, expected) in [(1, 1, -1.), (1, 2, -2.), (5, 2, -10.)] {
        let trainer =
            last(root.path()).max_epochs(epochs).resource(Arc::new(String::new())).build()?;
        assert_eq!(
            values(&trainer.fit::<Bystander>(&(), &numbers([number], 1))?.model.0),
            [expected]
        );
    }
    Ok(())
}

/// It shows nothing of what it holds.
struct Opaque(Vec<f32>);

impl Batch for Opaque {
    fn size(&self) -> usize {
        self.0.len()
    }
}

/// Each step's gradient is the mean of the batch times the number of the step, times `SCALE`.
struct Counting<const SCALE: u32> {
    weight: Tensor,
    steps: AtomicU32,
}

impl<const SCALE: u32> LightningModule for Counting<SCALE> {
    type Config = ();
    type Batch = (Tensor, Opaque);

    fn name() -> &'static str {
        "Counting"
    }

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        Ok(Self { weight: vb.get((), "weight")?, steps: AtomicU32::new(0) })
    }

    fn training_step(&self, (_, hidden): &Self::Batch, step: &mut Step) -> Result<Tensor> {
        self.steps.fetch_add(1, SeqCst);
        let scale = f64::from(SCALE) * (step.global_step() + 1) as f64;
        Ok((mean_gradient(&self.weight, &Tensor::new(&hidden.0[..], CPU)?)? * scale)?)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(1.).into()
    }
}

/// The weight, and how many steps the run's own module has taken.
fn fit_opaque<const SCALE: u32>(builder: TrainerBuilder, samples: [f32; 2]) -> Result<(f64, u32)> {
    let hide = |samples| Ok((Tensor::new(&[0f32], CPU)?, Opaque(samples)));
    let data = DataLoader::with_collate(InMemory::from(samples.to_vec()), 1, hide);
    let model = builder.build()?.fit::<Counting<SCALE>>(&(), &data)?.model;
    Ok((values(&model.weight)[0], model.steps.load(SeqCst)))
}

#[test]
fn a_batch_that_lists_no_tensors_is_known_by_its_loss() -> Result<()> {
    let root = temp_dir();
    let fit = |epochs, samples| fit_opaque::<1>(last(root.path()).max_epochs(epochs), samples);
    assert_eq!(fit(1, [1., 1.])?, (-3., 2));
    assert_eq!(fit(1, [1., 1.25])?, (-3.5, 2));
    assert_eq!(fit(1, [1., 1.])?, (-3., 0));
    assert_eq!(fit(2, [1., 1.])?, (-10., 2));
    assert_eq!(fit(3, [1., 1.])?, (-21., 2));
    assert!(!version(&root, 2).exists());
    Ok(())
}

#[test]
fn other_losses_under_a_run_that_could_go_on_are_for_the_user_to_judge() -> Result<()> {
    let root = temp_dir();
    let builder = || last(root.path()).checkpoint(ModelCheckpoint::new().save_last(true));
    fit_opaque::<1>(builder(), [1., 1.])?;
    let longer = || builder().max_epochs(2);
    assert_fails(fit_opaque::<1>(longer(), [2., 2.]), &["training data", "give its path"]);
    assert_fails(fit_opaque::<2>(longer(), [1., 1.]), &["module's code", "give its path"]);
    let saved = version(&root, 0).join("checkpoints/last.ckpt");
    assert_eq!(fit_opaque::<2>(longer().resume(saved), [1., 1.])?, (-3. - 14., 2));
    Ok(())
}

#[test]
fn a_resource_and_a_start_hook_do_not_hide_other_data() -> Result<()> {
    let root = temp_dir();
    for (number, epochs, expected) in [(1, 1, -1.), (5, 1, -5.), (1, 2, -2.), (5, 3, -15.)] {
        let rollout = Arc::new(Mutex::new(Vec::<f32>::new()));
        let trainer = last(root.path()).max_epochs(epochs).resource(rollout).build()?;
        let fitted = trainer.fit::<OnPolicy>(&(), &numbers([number], 1))?;
        assert_eq!(values(&fitted.model.weight), [expected]);
    }
    assert!(!version(&root, 2).exists());
    Ok(())
}

#[test]
fn what_a_buffer_holds_before_its_hook_is_no_other_data() -> Result<()> {
    // The second is what the hook makes too, as when an earlier run has left it there.
    for first in [7f32, 1.] {
        let root = temp_dir();
        for (start, epochs, expected) in
            [(vec![first], 1, -1.), (vec![], 2, -11.), (vec![10.], 3, -111.)]
        {
            let rollout = Arc::new(Mutex::new(start));
            let trainer = last(root.path()).max_epochs(epochs).resource(rollout.clone()).build()?;
            let data = computed(1, move |_| Ok(rollout.lock().unwrap()[0]));
            assert_eq!(values(&trainer.fit::<OnPolicy>(&(), &data)?.model.weight), [expected]);
        }
        assert!(!version(&root, 1).exists());
    }
    Ok(())
}

/// It has buffers and draws random numbers.
struct Noisy(nn::Linear, nn::BatchNorm);

impl LightningModule for Noisy {
    type Config = ();
    type Batch = Opaque;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        Ok(Self(nn::linear(1, 4, vb.pp("linear"))?, nn::batch_norm(4, 1e-5, vb.pp("norm"))?))
    }

    fn training_step(&self, batch: &Opaque, step: &mut Step) -> Result<Tensor> {
        let x = Tensor::new(&batch.0[..], CPU)?.unsqueeze(1)?;
        let y = self.1.forward_t(&self.0.forward(&x)?, true)?;
        Ok((step.rng().randn(y.shape(), CPU)? - y)?.sqr()?.mean_all()?)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(0.1).into()
    }
}

#[test]
fn the_losses_that_tell_the_data_leave_no_trace_in_the_run() -> Result<()> {
    let fit = |builder: TrainerBuilder, seventh: f32| -> Result<Vec<_>> {
        let samples = (0..64).map(|index| if index == 7 { seventh } else { (index as f32).sin() });
        let data =
            DataLoader::with_collate(InMemory::from_iter(samples), 16, |all| Ok(Opaque(all)));
        let tensors = builder.build()?.fit::<Noisy>(&(), &data)?.model.store().named_tensors();
        Ok(tensors.iter().map(|(_, tensor)| values(tensor)).collect())
    };
    let root = temp_dir();
    fit(last(root.path()).max_steps(3), 0.)?;
    for seventh in [0., 1.] {
        assert_eq!(
            fit(last(root.path()).max_steps(4), seventh)?,
            fit(quiet().max_steps(4), seventh)?
        );
    }
    assert!(version(&root, 1).exists() && !version(&root, 2).exists());
    Ok(())
}
