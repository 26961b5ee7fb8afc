//! A user's strategy, with its executor, and a collective that joins two ranks on threads.

use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use candle_lightning::nn::Gradients;
use candle_lightning::optim::{Exponential, Interval};
use candle_lightning::prelude::*;
use candle_lightning::strategy::{
    Batching, Collective, DeviceMemory, Executor, Instances, Mean, MemoryPlan, Options, Outcome,
    OutputMode, Reduction, Setup, Span, Strategy, Task,
};
use candle_lightning::trainer::Wrapped;
use candle_lightning::{Fitted, TrainerBuilder, check_count, settings, typetag};
use candle_lightning_strategies::{DataParallel, Ipu};
use serde_json::{Value, json};

use super::program::{CONFIG, Line, LineData, fit, host_batch, quiet, values};
use super::{LR, MOMENTUM, POINTS, Reference, assert_close, updates_of, x_of};

settings! {
    /// Replicas that take turns on the caller's thread, each with its own gradients.
    struct Turns {
        /// By default `trainer.devices`, or 1.
        replicas: Option<usize> => usize = None,
        /// The micro batches that each replica takes in an update.
        gradient_accumulation: usize = 1,
        /// The updates in a call.
        device_iterations: usize = 1,
        /// Whether the updates of a call share one rate.
        strict: bool = false,
        /// Of the gradients.
        reduction: Reduction = Reduction::Mean,
        /// How a mean is accumulated.
        mean: Option<Mean> => Mean = None,
        /// What a training call returns.
        output_mode: Option<OutputMode> => OutputMode = None,
        /// Whether each replica has its own parameters.
        own_parameters: bool = false,
        /// Whether the replicas divide the optimizer's state among them.
        shard: bool = false,
        /// Whether the parameters are summed and updated one at a time.
        one_by_one: bool = false,
        /// Whether blocks run again for the backward pass.
        recompute: bool = false,
        ;
        link: Option<Arc<Link>>,
    }
}

#[typetag::serde(name = "released_turns")]
impl Strategy for Turns {
    fn batching(&self) -> Result<Batching> {
        check_count("strategy.replicas", self.replicas.unwrap_or(1), 8)?;
        Batching::new(self.gradient_accumulation, self.replicas.unwrap_or(1))?
            .with_calls(self.device_iterations, self.strict)
    }

    fn use_devices(&mut self, devices: Option<usize>) -> Result<()> {
        self.replicas = self.replicas.or(devices);
        Ok(())
    }

    fn connect(&self, _timeout: Duration) -> Result<Instances> {
        match &self.link {
            Some(link) => Ok(Instances::new(link.clone())),
            None => Instances::alone("this strategy has no link to them"),
        }
    }

    fn options(&self) -> Options {
        let mut options = Options::default();
        options.training.output_mode = self.output_mode;
        options.inference.output_mode = Some(OutputMode::All);
        options.inference.seed = Some(3);
        options.inference_batching = Batching::new(1, self.replicas.unwrap_or(1))
            .and_then(|batching| batching.with_calls(2, false))
            .ok();
        options.reduction = self.reduction;
        options.mean = self.mean;
        options.own_parameters = self.own_parameters;
        options.shard_state_from = self.shard.then_some(1);
        options.reduces_separately = self.one_by_one;
        options
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        setup.check_recompute(self.recompute)?;
        assert!(setup.is_on_cpu && !setup.describe()?.is_empty());
        assert!(setup.needs_own_gradients || !self.own_parameters);
        assert_eq!(setup.instances, if self.link.is_some() { 2 } else { 1 });
        assert_eq!([setup.activation_bytes, setup.buffer_bytes], [4, 0]);

        let mut gradients = Vec::new();
        for _ in 0..self.replicas.unwrap_or(1) {
            gradients.push(Gradients::new(setup.parameters)?);
        }
        Ok(Box::new(TurnsExecutor {
            gradients,
            plan: plan(setup)?,
            groups: self.one_by_one.then(|| (0..setup.parameters.len()).rev().collect()),
            recompute: self.recompute,
            is_profiling: setup.is_profiling,
        }))
    }
}

fn plan(setup: &Setup) -> Result<MemoryPlan> {
    let mut device = DeviceMemory::default();
    for (parameter, bytes) in setup.parameters.iter().zip(&setup.footprints) {
        let elements = parameter.tensor().elem_count();
        device.weights += elements * bytes.weight;
        device.gradients += elements * bytes.gradient;
        device.optimizer_state += elements * bytes.state;
    }
    device.blocks = setup.survey()?[0][1..].iter().map(|visit| visit.block.clone()).collect();
    let mut plan = MemoryPlan::default();
    plan.devices = vec![device];
    plan.stages = 1;
    plan.utilisation = 1.;
    Ok(plan)
}

struct TurnsExecutor {
    /// By replica.
    gradients: Vec<Gradients>,
    plan: MemoryPlan,
    groups: Option<Arc<[usize]>>,
    recompute: bool,
    is_profiling: bool,
}

impl Executor for TurnsExecutor {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        for (position, task) in tasks.enumerate() {
            let replica = task.replica();
            let name = if task.is_training() { "training turn" } else { "inference turn" };
            let start = Instant::now();
            let mut outcome = task.recomputed(self.recompute).run(&self.gradients[replica])?;
            if self.is_profiling {
                let batch = position / self.gradients.len();
                let times = [start, Instant::now()];
                outcome.add_span(Span { device: replica, name, batch, times });
            }
            outcomes.push(outcome);
        }
        Ok(outcomes)
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        &mut self.gradients
    }

    fn plan(&self) -> Option<&MemoryPlan> {
        Some(&self.plan)
    }

    fn update_groups(&self) -> Option<Arc<[usize]>> {
        self.groups.clone()
    }
}

/// Implements only what has no default, and runs its replicas on the Trainer's threads.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
struct Threaded {
    replicas: usize,
}

#[typetag::serde(name = "released_threaded")]
impl Strategy for Threaded {
    fn batching(&self) -> Result<Batching> {
        Batching::new(1, self.replicas)
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        let sets = (0..self.replicas).map(|_| Ok(Gradients::new(setup.parameters)?));
        Ok(Box::new(ThreadedExecutor(sets.collect::<Result<_>>()?)))
    }
}

struct ThreadedExecutor(Vec<Gradients>);

impl Executor for ThreadedExecutor {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        // Without accumulation, each replica has one task at most.
        let tasks: Vec<Task> = tasks.collect();
        let outcomes = nn::parallel::map(tasks, |task| {
            let gradients = &self.0[task.replica()];
            task.run(gradients)
        });
        outcomes.into_iter().collect()
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        &mut self.0
    }
}

/// One end of the channels between two ranks.
#[derive(Debug)]
struct Link {
    rank: usize,
    to_peer: Sender<Vec<u8>>,
    from_peer: Mutex<Receiver<Vec<u8>>>,
}

impl Link {
    fn pair() -> [Self; 2] {
        let (to_second, from_first) = channel();
        let (to_first, from_second) = channel();
        [
            Self { rank: 0, to_peer: to_second, from_peer: Mutex::new(from_second) },
            Self { rank: 1, to_peer: to_first, from_peer: Mutex::new(from_first) },
        ]
    }

    fn send(&self, bytes: &[u8]) -> Result<()> {
        self.to_peer.send(bytes.to_vec()).map_err(Error::other)
    }

    fn receive(&self) -> Result<Vec<u8>> {
        self.from_peer.lock().unwrap().recv_timeout(Duration::from_secs(120)).map_err(Error::other)
    }
}

impl Collective for Link {
    fn rank(&self) -> usize {
        self.rank
    }

    fn machines(&self) -> &[usize] {
        &[0, 0]
    }

    fn sum(&self, values: &[f32], sums: &mut [f32]) -> Result<()> {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        sums.fill(0.);
        for of_rank in self.gather(&bytes)? {
            assert_eq!(of_rank.len(), bytes.len());
            for (sum, term) in sums.iter_mut().zip(of_rank.chunks(4)) {
                *sum += f32::from_le_bytes(term.try_into().unwrap());
            }
        }
        Ok(())
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.send(bytes)?;
        let mut all = vec![self.receive()?];
        all.insert(self.rank, bytes.to_vec());
        Ok(all)
    }

    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        if self.rank == 0 {
            return self.send(bytes);
        }
        *bytes = self.receive()?;
        Ok(())
    }

    fn abort(&self, exit_code: u8) -> ! {
        std::process::exit(exit_code.into())
    }
}

/// What `job` returns on each of two ranks, which it gives the strategy to.
fn on_two_ranks<T: Send>(strategy: &Turns, job: impl Fn(Turns) -> Result<T> + Sync) -> [T; 2] {
    let job = &job;
    std::thread::scope(|scope| {
        let ranks = Link::pair().map(|link| {
            let strategy = Turns { link: Some(Arc::new(link)), ..strategy.clone() };
            scope.spawn(move || job(strategy))
        });
        ranks.map(|rank| rank.join().unwrap().unwrap())
    })
}

/// Runs the test called `name` again in a new process, and `body` only there. Joining a job changes
/// what a whole process prints, and an error on one rank ends it, which other tests must not feel.
fn in_own_process(name: &str, body: impl FnOnce()) {
    const MARKER: &str = "RELEASED_TEST_HAS_OWN_PROCESS";
    if std::env::var_os(MARKER).is_some() {
        return body();
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args([&format!("released::strategy::{name}"), "--exact", "--nocapture"])
        .env(MARKER, "1")
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
}

fn fit_for(
    epochs: usize,
    strategy: impl Strategy + 'static,
    batch_size: usize,
) -> Result<Fitted<Line>> {
    let dir = tempfile::tempdir().unwrap();
    fit(quiet(dir.path()).max_epochs(epochs).strategy(strategy), batch_size)
}

#[test]
fn every_layout_of_an_update_gives_the_same_weights() -> Result<()> {
    // Four micro batches of three make an update, so an epoch's last has two: of three and of one.
    let reference = Reference::trained(2, 12);
    let two_by_two = Turns::default().replicas(2).gradient_accumulation(2);
    let runs = [
        fit_for(2, SingleDevice::new().gradient_accumulation(4), 3)?,
        fit_for(2, DataParallel::new().replicas(2).gradient_accumulation(2), 3)?,
        fit_for(2, Ipu::new().replicas(2).gradient_accumulation(2).device_iterations(2), 3)?,
        fit_for(2, Threaded { replicas: 4 }, 3)?,
        fit_for(2, Turns::default().replicas(4), 3)?,
        fit_for(2, two_by_two.clone().device_iterations(3).recompute(true), 3)?,
        fit_for(2, two_by_two.clone().mean(Mean::Running).one_by_one(true), 3)?,
        fit_for(2, two_by_two.clone().shard(true), 3)?,
        fit_for(2, two_by_two.clone().own_parameters(true), 3)?,
        fit_for(2, two_by_two.own_parameters(true).shard(true).one_by_one(true), 3)?,
    ];
    for Fitted { model, report, .. } in runs {
        assert_eq!(report.global_step, 4);
        assert_close(&model.parameters(), &reference.parameters);
        assert_close(&[report.metrics["val_loss"]], &[reference.loss(0..POINTS)]);
    }
    Ok(())
}

#[test]
fn a_sum_multiplies_the_gradient_by_the_micro_batches() -> Result<()> {
    let strategy = Turns::default().replicas(2).gradient_accumulation(2).reduction(Reduction::Sum);
    let fitted = fit_for(1, strategy, 2)?;

    let mut reference = Reference::new();
    for points in updates_of(8) {
        reference.descend(reference.gradient(points).map(|mean| 4. * mean), LR);
    }
    assert_close(&fitted.model.parameters(), &reference.parameters);
    Ok(())
}

#[test]
fn only_a_strict_call_shares_one_rate() -> Result<()> {
    let halving = OptimizerConfig::new(Sgd::new(LR).momentum(MOMENTUM))
        .scheduler(Exponential::new().gamma(0.5).interval(Interval::Step));
    for (strict, factors) in [(false, [1., 0.5, 0.25, 0.125]), (true, [1., 1., 0.25, 0.25])] {
        let dir = tempfile::tempdir().unwrap();
        let strategy = Turns::default().replicas(2).device_iterations(2).strict(strict);
        assert_eq!(strategy.batching()?.batches_per_update(), 2);
        assert_eq!(strategy.batching()?.batches_per_call(), 4);
        let settings = quiet(dir.path()).max_epochs(1).optimizers(halving.clone());
        let fitted = fit(settings.strategy(strategy), 2)?;

        let mut reference = Reference::new();
        for (points, factor) in updates_of(4).zip(factors) {
            reference.descend(reference.gradient(points), LR * factor);
        }
        assert_eq!([fitted.report.global_step, fitted.report.calls], [4, 2]);
        assert_close(&fitted.model.parameters(), &reference.parameters);
    }
    Ok(())
}

#[test]
fn a_configuration_chooses_it_and_its_plan_and_spans_are_reported() -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let mut config = serde_json::to_value(quiet(dir.path()).max_epochs(1).profiler(true)).unwrap();
    config["strategy"] = json!({ "type": "released_turns", "gradient_accumulation": 2 });
    config["trainer"]["devices"] = json!(2);
    let settings: TrainerBuilder = serde_json::from_value(config).unwrap();
    let Fitted { model, report, .. } = fit(settings, 2)?;
    assert_close(&model.parameters(), &Reference::trained(1, 8).parameters);

    // Two numbers of four bytes, each with a gradient and a velocity.
    let (plan, _): (MemoryPlan, Duration) = report.compiled.unwrap();
    assert_eq!(plan.devices[0].total(), 24);
    assert_eq!(plan.devices[0].blocks, ["line"]);

    let trace = std::fs::read(report.log_dir.unwrap().join("trace.json")).unwrap();
    let events: Vec<Value> = serde_json::from_slice(&trace).unwrap();
    let turns = events.iter().filter(|event| event["name"] == "training turn");
    let batches: Vec<_> = turns.map(|event| event["args"]["batch"].as_u64().unwrap()).collect();
    assert_eq!(batches, [0, 0, 1, 1, 0, 0, 1, 1]);
    Ok(())
}

#[test]
fn a_run_resumes_in_the_middle_of_a_call() -> Result<()> {
    let strategy = Turns::default().replicas(2).device_iterations(4).shard(true);
    let whole = fit_for(2, strategy.clone(), 2)?;

    let dir = tempfile::tempdir().unwrap();
    let settings = quiet(dir.path()).max_epochs(2).strategy(strategy);
    let stopped = fit(settings.clone().max_steps(3), 2)?;
    let resumed = fit(settings.resume(stopped.report.last_model_path.unwrap()), 2)?;
    assert_eq!([stopped.report.global_step, resumed.report.global_step], [3, 8]);
    assert_eq!(resumed.model.parameters(), whole.model.parameters());
    Ok(())
}

#[test]
fn a_call_of_ones_own_loop_makes_several_updates() -> Result<()> {
    let strategy = Turns::default()
        .replicas(2)
        .gradient_accumulation(2)
        .device_iterations(2)
        .output_mode(OutputMode::All);
    let mut wrapped = Wrapped::<Line>::new(&CONFIG, strategy)?;
    let batch = host_batch()?;
    assert_eq!(wrapped.compile(&batch)?.unwrap().stages, 1);
    let outputs = wrapped.train(&batch)?;

    let mut reference = Reference::new();
    let mut losses = Vec::new();
    for points in updates_of(8) {
        losses.extend(points.clone().step_by(2).map(|first| reference.loss(first..first + 2)));
        reference.descend(reference.gradient(points), LR);
    }
    assert_close(&values(&outputs["loss"]), &losses);
    assert_close(&values(&outputs["x"]), &(0..POINTS).map(x_of).collect::<Vec<_>>());
    assert_close(&wrapped.model().parameters(), &reference.parameters);
    let expected: Vec<_> = (0..POINTS).map(|point| reference.predict(point)).collect();
    assert_close(&values(&wrapped.infer(&batch)?["predictions"]), &expected);
    Ok(())
}

#[test]
fn two_ranks_work_together_through_a_collective() {
    in_own_process("two_ranks_work_together_through_a_collective", || {
        exchange_values();
        let one_each = Turns::default().gradient_accumulation(2).device_iterations(2);
        // The second rank has no micro batch in the last update of an epoch.
        let two_each = Turns::default().replicas(2).shard(true).one_by_one(true);
        for strategy in [one_each, two_each] {
            train_and_resume(&strategy);
        }
    });
}

fn exchange_values() {
    on_two_ranks(&Turns::default(), |strategy| {
        let instances = strategy.connect(Duration::from_secs(120))?;
        instances.together(|| {
            assert_eq!(instances.count(), 2);
            assert_eq!(instances.gather(10 + instances.rank())?, [10, 11]);
            assert_eq!(instances.from_first(|| Ok(instances.rank() + 5))?, 5);
            instances.once_per_machine(|| {
                assert!(instances.is_first());
                Ok(())
            })
        })
    });
}

/// `strategy` must take two micro batches in an update on each rank.
fn train_and_resume(strategy: &Turns) {
    let settings = |dir: &Path, strategy: Turns| quiet(dir).max_epochs(3).strategy(strategy);
    let reference = Reference::trained(3, 12);

    let whole_dir = tempfile::tempdir().unwrap();
    let [first, second] = on_two_ranks(strategy, |strategy| {
        let trainer = settings(whole_dir.path(), strategy).build()?;
        let data = LineData { batch_size: 3 };
        let fitted = trainer.fit::<Line>(&CONFIG, &data)?;
        let predictions = trainer.predict(&fitted.model, &data)?;
        let expected: Vec<_> = (0..POINTS).map(|point| reference.predict(point)).collect();
        assert_close(&values(&Tensor::cat(&predictions[0], 0)?), &expected);
        assert_close(&[fitted.report.metrics["val_loss"]], &[reference.loss(0..POINTS)]);
        assert_eq!(fitted.report.metrics["points"], POINTS as f64);
        Ok(fitted)
    });
    assert_close(&first.model.parameters(), &reference.parameters);
    assert_eq!(second.model.parameters(), first.model.parameters());
    assert!(first.report.log_dir.is_some() && second.report.log_dir.is_none());

    let dir = tempfile::tempdir().unwrap();
    on_two_ranks(strategy, |strategy| fit(settings(dir.path(), strategy).max_steps(3), 3));
    let resumed =
        on_two_ranks(strategy, |strategy| fit(settings(dir.path(), strategy).resume("last"), 3));
    for Fitted { model, report, .. } in resumed {
        assert_eq!(report.global_step, 6);
        assert_eq!(model.parameters(), first.model.parameters());
    }
}
