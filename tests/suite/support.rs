//! What the tests share.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use candle_lightning::data::Normalize;
use candle_lightning::nn::{ParamStore, Rng};
use candle_lightning::prelude::*;
use candle_lightning::strategy::Strategy;
use candle_lightning::{Callback, Fitted, TrainerBuilder, typetag};
use candle_lightning_examples::models::{Arch, Hparams};
use candle_lightning_strategies::{DataParallel, Ipu};
use proptest::test_runner::{Config, RngSeed};
use serde::{Deserialize, Serialize};

pub const CPU: &Device = &Device::Cpu;

pub fn cases(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        max_shrink_iters: 32,
        ..Config::default()
    }
}

pub fn fixture_path(name: &str) -> PathBuf {
    // The GPU bundle runs on another machine, where it sets this variable as Cargo does.
    let package = std::env::var_os("CARGO_MANIFEST_DIR");
    let package = package.unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    Path::new(&package).join("fixtures").join(name)
}

pub fn fixture(name: &str) -> HashMap<String, Tensor> {
    candle_lightning::candle::safetensors::load(fixture_path(&format!("{name}.safetensors")), CPU)
        .unwrap()
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

/// Each within `tolerance`, relative to its expected value or to 1.
#[track_caller]
pub fn assert_close(what: &str, found: &[f64], expected: &[f64], tolerance: f64) {
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= tolerance * b.abs().max(1.);
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(is_close),
        "{what}: found {found:?}, expected {expected:?}"
    );
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, parts: &[&str]) -> Error {
    let Err(error) = result else { panic!("expected an error with {parts:?}") };
    assert!(
        parts.iter().all(|part| error.to_string().contains(part)),
        "expected {parts:?} in: {error}"
    );
    error
}

pub fn flat_parameters(store: &ParamStore) -> Vec<f64> {
    store.parameters().iter().flat_map(|parameter| values(parameter.tensor())).collect()
}

/// The parameters of `store` as a fixture has them, in the order of [`flat_parameters`].
pub fn parameters_in_fixture(name: &str, store: &ParamStore) -> Vec<f64> {
    let tensors = fixture(name);
    store.parameters().iter().flat_map(|parameter| values(&tensors[parameter.name()])).collect()
}

/// ‖found - expected‖ / ‖expected - start‖, which is below 1e-3 for "the same weights".
pub fn drift(found: &[f64], expected: &[f64], start: &[f64]) -> f64 {
    let distance = |other: &[f64]| {
        expected.iter().zip(other).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
    };
    distance(found) / distance(start)
}

/// One epoch, with no output and no files.
pub fn quiet() -> TrainerBuilder {
    writing_to(Path::new("unused")).loggers(Vec::new()).enable_checkpointing(false)
}

/// One epoch, with logs and checkpoints under `root`.
pub fn writing_to(root: &Path) -> TrainerBuilder {
    let builder = Trainer::builder().root_dir(root).max_epochs(1).threads(2).log_every_n_steps(1);
    builder.enable_progress_bar(false).enable_model_summary(false).handle_signals(false)
}

/// Each strategy with this many micro batches in an update: 1, or an even number.
pub fn on_every_strategy(batches: usize, test: impl Fn(&dyn Fn(TrainerBuilder) -> TrainerBuilder)) {
    fn using(
        strategy: impl Strategy + Clone + 'static,
    ) -> impl Fn(TrainerBuilder) -> TrainerBuilder {
        move |builder| builder.strategy(strategy.clone())
    }
    test(&using(SingleDevice::new().gradient_accumulation(batches)));
    test(&using(DataParallel::new().replicas(batches)));
    test(&using(
        Ipu::new()
            .replicas(batches.min(2))
            .gradient_accumulation(batches.div_ceil(2))
            .device_iterations(3),
    ));
}

pub fn tiny(arch: Arch) -> Hparams {
    match arch {
        Arch::Cnn => Hparams { arch, channels: 5, ..Hparams::default() },
        Arch::Mlp => Hparams { arch, hidden: 11, ..Hparams::default() },
        Arch::Vit => Hparams { arch, width: 12, depth: 2, heads: 3, ..Hparams::default() },
    }
}

/// The first `count` of 59 Fashion-MNIST images, with `noise` added at random.
pub fn clothes(count: usize, batch_size: usize, noise: f64) -> DataLoader<(Tensor, Tensor)> {
    let samples = fixture("samples");
    let images = Normalize::unit().forward(&samples["images"]).unwrap();
    let all =
        candle_lightning::data::TensorDataset::new(images, samples["labels"].clone()).unwrap();
    let add_noise = move |(image, label): (Tensor, Tensor), rng: &mut Rng| {
        Ok(((&image + (rng.rand(image.shape(), CPU)? * noise)?)?, label))
    };
    DataLoader::new(all.subset(0..count).unwrap().augment(add_noise), batch_size)
}

pub fn numbers(numbers: impl IntoIterator<Item = u32>, batch_size: usize) -> DataLoader<Tensor> {
    DataLoader::new(numbers.into_iter().map(|n| n as f32).collect::<InMemory<_>>(), batch_size)
}

/// A closure in a configuration.
pub struct Code<F: ?Sized>(Option<Arc<F>>);

impl<F: ?Sized> Default for Code<F> {
    fn default() -> Self {
        Self(None)
    }
}

impl<F: ?Sized> Clone for Code<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> fmt::Debug for Code<F> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("code")
    }
}

type Loss = dyn Fn(&Tensor, &Tensor, &mut Step) -> Result<Tensor> + Send + Sync;
type Evaluation = dyn Fn(&Tensor, &Tensor, &mut Step) -> Result<()> + Send + Sync;
type Hook = dyn Fn(&str, &mut Run) -> Result<()> + Send + Sync;

/// What a [`Probe`] does. Its steps get its weight and the batch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Script {
    #[serde(skip)]
    train: Code<Loss>,
    #[serde(skip)]
    evaluate: Code<Evaluation>,
    #[serde(skip)]
    hooks: Code<Hook>,
}

impl Script {
    pub fn train(
        self,
        f: impl Fn(&Tensor, &Tensor, &mut Step) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { train: Code(Some(Arc::new(f))), ..self }
    }

    pub fn evaluate(
        self,
        f: impl Fn(&Tensor, &Tensor, &mut Step) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { evaluate: Code(Some(Arc::new(f))), ..self }
    }

    pub fn hooks(self, f: impl Fn(&str, &mut Run) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { hooks: Code(Some(Arc::new(f))), ..self }
    }

    pub fn fit(
        &self,
        builder: TrainerBuilder,
        data: &impl DataModule<Batch = Tensor>,
    ) -> Result<Fitted<Probe>> {
        builder.build()?.fit(self, data)
    }

    /// Logs `val_loss` from this list, by the global step from 1.
    pub fn with_val_losses(losses: &[f64]) -> Self {
        let losses = losses.to_vec();
        Self::default().evaluate(move |_, _, step| {
            step.log("val_loss", losses[step.global_step().max(1) - 1]).map(drop)
        })
    }
}

pub fn script() -> Script {
    Script::default()
}

/// The loss whose gradient is the batch's mean.
pub fn mean_gradient(weight: &Tensor, batch: &Tensor) -> Result<Tensor> {
    Ok((weight * batch.mean_all()?)?)
}

/// One weight that starts at 0, trained by SGD at a rate of 1 on [`mean_gradient`]. Evaluation logs
/// the batch's mean as `val_loss`, and the weight.
pub struct Probe {
    weight: Tensor,
    script: Script,
}

impl Probe {
    pub fn weight(&self) -> f64 {
        values(&self.weight)[0]
    }
}

macro_rules! forward_hooks {
    ($receiver:ty, $($field:ident).+) => {
        forward_hooks!(@ $receiver, [$($field).+], setup on_fit_start on_sanity_check_start on_sanity_check_end on_train_start
            on_train_epoch_start on_train_batch_start on_before_optimizer_step on_after_optimizer_step on_train_batch_end
            on_validation_start on_validation_epoch_start on_validation_batch_start on_validation_batch_end
            on_validation_epoch_end on_validation_end on_train_epoch_end on_train_end on_fit_end on_test_start
            on_test_epoch_start on_test_batch_start on_test_batch_end on_test_epoch_end on_test_end on_predict_start
            on_predict_epoch_start on_predict_batch_start on_predict_batch_end on_predict_epoch_end on_predict_end
            on_exception teardown);
    };
    (@ $receiver:ty, $path:tt, $($hook:ident)+) => {
        $(forward_hooks!(@one $receiver, $path, $hook);)+
    };
    (@one $receiver:ty, [$($field:ident).+], $hook:ident) => {
        fn $hook(self: $receiver, run: &mut Run) -> Result<()> {
            self.$($field).+.0.as_ref().map_or(Ok(()), |hook| hook(stringify!($hook), run))
        }
    };
}

impl LightningModule for Probe {
    type Config = Script;
    type Batch = Tensor;

    fn new(script: &Script, vb: VarBuilder) -> Result<Self> {
        Ok(Self { weight: vb.get((), "weight")?, script: script.clone() })
    }

    fn training_step(&self, batch: &Tensor, step: &mut Step) -> Result<Tensor> {
        self.script.train.0.as_ref().map_or_else(
            || mean_gradient(&self.weight, batch),
            |train| train(&self.weight, batch, step),
        )
    }

    fn validation_step(&self, batch: &Tensor, step: &mut Step) -> Result<()> {
        if let Some(evaluate) = &self.script.evaluate.0 {
            return evaluate(&self.weight, batch, step);
        }
        step.log("val_loss", batch.mean_all()?)?;
        step.log("weight", &self.weight).map(drop)
    }

    fn test_step(&self, batch: &Tensor, step: &mut Step) -> Result<()> {
        self.validation_step(batch, step)
    }

    fn predict_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(batch.broadcast_add(&self.weight)?)
    }

    fn configure_optimizers(_: &Script) -> Optimizers {
        Sgd::new(1.).into()
    }

    fn follow(&self, _: &Self) -> Result<()> {
        Ok(())
    }

    forward_hooks!(&Self, script.hooks);
}

/// A callback that hands every hook to a closure, with its name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spy {
    is_monitor: bool,
    #[serde(skip)]
    hooks: Code<Hook>,
}

impl Spy {
    pub fn new(
        is_monitor: bool,
        f: impl Fn(&str, &mut Run) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { is_monitor, hooks: Code(Some(Arc::new(f))) }
    }

    /// Collects what `f` makes of the run at each `hook`.
    pub fn at<T: Clone + Send + 'static>(
        hook: &'static str,
        f: impl Fn(&mut Run) -> T + Send + Sync + 'static,
    ) -> (Self, Notes<T>) {
        let notes = Notes::default();
        let own = notes.clone();
        let spy = Self::new(false, move |name, run| {
            if name == hook {
                own.push(f(run));
            }
            Ok(())
        });
        (spy, notes)
    }

    pub fn stopping_at(step: usize) -> Self {
        Self::at("on_train_batch_end", move |run| (run.global_step() == step).then(|| run.stop())).0
    }
}

#[typetag::serde(name = "spy")]
impl Callback for Spy {
    fn is_monitor(&self) -> bool {
        self.is_monitor
    }

    forward_hooks!(&mut Self, hooks);
}

/// A list that closures on any thread can add to.
#[derive(Clone, Debug)]
pub struct Notes<T>(Arc<Mutex<Vec<T>>>);

impl<T> Default for Notes<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Notes<T> {
    pub fn push(&self, note: T) {
        self.0.lock().unwrap().push(note);
    }

    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

/// The steps and values of one column of a run's `metrics.csv`.
pub fn column(log_dir: &Path, name: &str) -> Vec<(usize, f64)> {
    let text = std::fs::read_to_string(log_dir.join("metrics.csv")).unwrap();
    let rows: Vec<Vec<_>> = text.lines().map(|line| line.split(',').collect()).collect();
    let Some(at) = rows[0].iter().position(|column| *column == name) else { return Vec::new() };
    rows[1..]
        .iter()
        .filter_map(|row| Some((row[1].parse().unwrap(), row[at].parse().ok()?)))
        .collect()
}

/// The spans of a run's trace: row, name, micro batch, start and end.
pub fn trace(log_dir: &Path) -> Vec<(String, String, Option<u64>, f64, f64)> {
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(log_dir.join("trace.json")).unwrap()).unwrap();
    let (titles, spans): (Vec<_>, Vec<_>) = events.iter().partition(|event| event["ph"] == "M");
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    let read = |span: &serde_json::Value| {
        let (row, start) = (
            titles.iter().find(|title| title["tid"] == span["tid"]).unwrap(),
            span["ts"].as_f64().unwrap(),
        );
        (
            text(&row["args"]["name"]),
            text(&span["name"]),
            span["args"]["batch"].as_u64(),
            start,
            start + span["dur"].as_f64().unwrap(),
        )
    };
    spans.into_iter().map(read).collect()
}

pub fn file_names(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> = std::fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

/// The bytes of every file under `dir`.
pub fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = walkdir::WalkDir::new(dir).into_iter().map(|entry| entry.unwrap().into_path());
    let files = paths.filter(|path| path.is_file());
    files.map(|path| (path.clone(), std::fs::read(path).unwrap())).collect()
}

pub fn version(root: &tempfile::TempDir, version: usize) -> PathBuf {
    root.path().join(format!("lightning_logs/version_{version}"))
}

pub fn temp_dir() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}
