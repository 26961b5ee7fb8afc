//! What an update asks of the device, as the stand-in counts it.

use std::sync::Mutex;

use candle_lightning::callbacks::Ema;
use candle_lightning::nn::Gradients;
use candle_lightning::prelude::*;
use candle_lightning::strategy::{Batching, Call, Executor, Outcome, Setup, Strategy, Task};
use candle_lightning::trainer::Precision;
use candle_lightning::{Callback, TrainerBuilder, typetag};
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_strategies::{DataParallel, FullySharded, Ipu};
use serde::{Deserialize, Serialize};

use crate::gpu::{Counts, apart, gpu, needs_stand_in, stderr_of_success, take_counts};
use crate::support::temp_dir;
use crate::workloads::{on_cuda, pictures};

pub const CALL: usize = 5;
pub const BATCH: usize = 32;

static NOTED: Mutex<Vec<Counts>> = Mutex::new(Vec::new());

/// Notes the counts before each call.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Counting;

#[typetag::serde(name = "counting")]
impl Callback for Counting {
    fn changes_weights(&self) -> bool {
        false
    }

    fn on_train_batch_start(&mut self, run: &mut Run) -> Result<()> {
        if run.global_step().is_multiple_of(CALL) {
            NOTED.lock().unwrap().push(take_counts().unwrap());
        }
        Ok(())
    }
}

/// The counts of the second call of a run with Adam and the default logging. Kernels are not run.
pub fn second_call(arch: Arch, change: impl FnOnce(TrainerBuilder) -> TrainerBuilder) -> Counts {
    let root = temp_dir();
    let builder =
        Trainer::builder().root_dir(root.path()).max_steps(2 * CALL + 1).callback(Counting);
    let builder = change(on_cuda(builder).strategy(SingleDevice::new().device_iterations(CALL)));
    let hparams = Hparams { arch, ..Hparams::default() };
    builder.build().unwrap().fit::<Classifier>(&hparams, &pictures(50 * BATCH, BATCH)).unwrap();
    let [_, start, end] = std::mem::take(&mut *NOTED.lock().unwrap())[..] else {
        panic!("there are three calls")
    };
    Counts {
        launches: end.launches - start.launches,
        uploads: end.uploads - start.uploads,
        uploaded_bytes: end.uploaded_bytes - start.uploaded_bytes,
        waits: end.waits - start.waits,
        peak_bytes: end.peak_bytes,
    }
}

/// Runs `test` in a dry run of the stand-in, if that is the driver.
pub fn dry(test: impl FnOnce()) {
    let _gpu = gpu();
    if needs_stand_in()
        && let Some(output) = apart("dry", &[("STAND_IN_DRY_RUN", "1")], test)
    {
        let stderr = stderr_of_success(&output);
        println!("{}", String::from_utf8_lossy(&output.stdout));
        assert!(!stderr.contains("warning"), "{stderr}");
    }
}

#[test]
fn an_update_takes_few_launches_and_a_call_one_wait() {
    dry(|| {
        for (arch, most_launches) in [(Arch::Mlp, 30), (Arch::Cnn, 60), (Arch::Vit, 220)] {
            let counts = second_call(arch, |builder| builder);
            println!("{arch:?}, {CALL} updates: {counts:?}");
            assert!(counts.launches <= most_launches * CALL as u64, "{arch:?}: {counts:?}");
            assert!(counts.uploads <= 4 * CALL as u64, "{arch:?}: {counts:?}");
            assert_eq!(counts.waits, 1, "{arch:?}");
            // A byte for each pixel, and four for each label.
            assert_eq!(counts.uploaded_bytes, (CALL * BATCH * (28 * 28 + 4)) as u64);
        }
    });
}

#[test]
fn logging_clipping_averaging_and_replicas_add_no_wait() {
    dry(|| {
        let waits =
            |change: fn(TrainerBuilder) -> TrainerBuilder| second_call(Arch::Cnn, change).waits;
        assert_eq!(
            waits(|builder| builder
                .log_every_n_steps(1)
                .gradient_clip_val(1.)
                .callback(Ema::new(0.9))),
            1
        );
        assert_eq!(waits(|builder| builder.precision(Precision::Bf16Mixed)), 1);
        assert_eq!(
            waits(|builder| builder
                .strategy(Ipu::new().replicas(4).device_iterations(CALL))
                .devices(1)),
            1
        );
        // One for each device.
        assert_eq!(
            waits(
                |builder| builder.strategy(DataParallel::new().replicas(2).device_iterations(CALL))
            ),
            2
        );
        assert_eq!(
            waits(
                |builder| builder.strategy(FullySharded::new().replicas(2).device_iterations(CALL))
            ),
            2
        );
        assert_eq!(waits(|builder| builder.strategy(Lookahead)), 1);
        assert_eq!(waits(|builder| builder.strategy(SingleDevice::new())), CALL as u64);
    });
}

/// The manual's strategy with a `train` of its own, in calls of several updates.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Lookahead;

#[typetag::serde(name = "lookahead")]
impl Strategy for Lookahead {
    fn batching(&self) -> Result<Batching> {
        Batching::new(1, 1)?.with_calls(CALL, false)
    }

    fn algorithm(&self) -> serde_json::Value {
        "lookahead".into()
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        let slow =
            setup.parameters.iter().map(|one| Ok((one.clone(), one.tensor().detach().copy()?)));
        Ok(Box::new(Looking {
            inner: SingleDevice::new().start(setup)?,
            slow: slow.collect::<Result<_>>()?,
        }))
    }
}

struct Looking {
    inner: Box<dyn Executor>,
    slow: Vec<(nn::Parameter, Tensor)>,
}

impl Executor for Looking {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        self.inner.run(tasks)
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        self.inner.gradients()
    }

    fn train(&mut self, call: &mut Call) -> Result<()> {
        while let Some(mut turn) = call.next_turn()? {
            if turn.accumulate_and_reduce(self)? {
                turn.clip(self)?;
                turn.apply(self)?;
            }
            for (parameter, slow) in self.slow.iter_mut().filter(|_| turn.global_step() % 2 == 1) {
                *slow = ((&*slow + parameter.tensor().detach())? / 2.)?;
                parameter.tensor().set(slow)?;
            }
        }
        Ok(())
    }
}
