//! A module's fields and buffers have one meaning on every strategy.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use candle_lightning::callbacks::{Ema, Swa};
use candle_lightning::candle::Var;
use candle_lightning::nn::Init;
use candle_lightning::optim::follow;
use candle_lightning::prelude::*;
use candle_lightning::strategy::Strategy;
use candle_lightning::{TrainerBuilder, trainer::Accelerator};
use candle_lightning_strategies::{DataParallel, Ipu, LocalSgd};
use serde::{Deserialize, Serialize};

use crate::support::*;

/// Every way to have two micro batches in an update that gives the weights of one device.
fn synchronous_layouts() -> Vec<TrainerBuilder> {
    let strategies: [Box<dyn Strategy>; 4] = [
        SingleDevice::new().gradient_accumulation(2).into(),
        DataParallel::new().replicas(2).into(),
        DataParallel::new().replicas(2).share_parameters(false).into(),
        Ipu::new().replicas(2).device_iterations(3).into(),
    ];
    let mut layouts = Vec::from(strategies.map(|strategy| quiet().strategy(strategy)));
    layouts.push(layouts[1].clone().accelerator(Accelerator::Generic));
    layouts
}

fn local_sgd() -> TrainerBuilder {
    quiet().strategy(LocalSgd::new().replicas(2))
}

/// Its gradient is a field, which is 0 until the hook of the configured name sets it to 1.
struct Switched {
    weight: Tensor,
    gradient: AtomicU32,
    hook: String,
    calls: AtomicU32,
}

macro_rules! switching_hooks {
    ($($hook:ident),*) => {$(
        fn $hook(&self, _: &mut Run) -> Result<()> {
            if self.hook == stringify!($hook) {
                self.gradient.store(1, SeqCst);
                self.calls.fetch_add(1, SeqCst);
            }
            Ok(())
        }
    )*};
}

impl LightningModule for Switched {
    type Config = String;
    type Batch = Tensor;

    fn new(hook: &String, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            weight: vb.get((), "weight")?,
            gradient: 0.into(),
            hook: hook.clone(),
            calls: 0.into(),
        })
    }

    fn training_step(&self, _: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok((&self.weight * f64::from(self.gradient.load(SeqCst)))?)
    }

    fn validation_step(&self, _: &Tensor, _: &mut Step) -> Result<()> {
        Ok(())
    }

    fn configure_optimizers(_: &String) -> Optimizers {
        Sgd::new(1.).into()
    }

    switching_hooks!(
        setup,
        on_fit_start,
        on_validation_end,
        on_train_start,
        on_train_batch_start,
        on_before_optimizer_step,
        on_after_optimizer_step
    );
}

#[test]
fn what_any_hook_sets_reaches_every_replica() -> Result<()> {
    let cases = [
        ("setup", -4., 1),
        ("on_fit_start", -4., 1),
        ("on_validation_end", -4., 2),
        ("on_train_start", -4., 1),
        ("on_train_batch_start", -4., 4),
        ("on_after_optimizer_step", -3., 4),
    ];
    for layout in synchronous_layouts().into_iter().chain([local_sgd()]) {
        for (hook, weight, calls) in cases {
            let data = (numbers([0; 8], 1), numbers([0], 1));
            let model = layout.clone().build()?.fit::<Switched>(&hook.into(), &data)?.model;
            assert_eq!(
                (values(&model.weight)[0], model.calls.load(SeqCst)),
                (weight, calls),
                "{hook}"
            );
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Use {
    /// The loss is (w - 1 - buffer)² / 2, and a hook moves the buffer half of the way to w.
    Teacher,
    /// The gradient is the buffer, to which each step adds 1 from this update on.
    CarriedFrom(usize),
    /// The same from the start, with a buffer for each replica that a hook sets to 10 in the second epoch.
    CarriedPerReplica,
}

struct Buffered {
    weight: Tensor,
    buffer: Var,
    usage: Use,
}

impl LightningModule for Buffered {
    type Config = Use;
    type Batch = Tensor;

    fn new(&usage: &Use, vb: VarBuilder) -> Result<Self> {
        let get = if usage == Use::CarriedPerReplica { nn::replica_buffer } else { nn::buffer };
        Ok(Self {
            weight: vb.get((), "weight")?,
            buffer: get(&vb, (), "buffer", Init::Const(0.))?,
            usage,
        })
    }

    fn training_step(&self, _: &Tensor, step: &mut Step) -> Result<Tensor> {
        let buffer = nn::snapshot(&self.buffer)?;
        match self.usage {
            Use::Teacher => return Ok(((((&self.weight - 1.)? - buffer)?).sqr()? / 2.)?),
            Use::CarriedFrom(first) if step.global_step() < first => {}
            _ => self.buffer.set(&(&buffer + 1.)?)?,
        }
        Ok((&self.weight * buffer)?)
    }

    fn on_train_epoch_start(&self, run: &mut Run) -> Result<()> {
        if self.usage == Use::CarriedPerReplica && run.current_epoch() == 1 {
            self.buffer.set(&Tensor::new(10f32, CPU)?)?;
        }
        Ok(())
    }

    fn on_after_optimizer_step(&self, _: &mut Run) -> Result<()> {
        if self.usage == Use::Teacher { follow(&self.buffer, &self.weight, 0.5) } else { Ok(()) }
    }

    fn configure_optimizers(_: &Use) -> Optimizers {
        Sgd::new(1.).into()
    }
}

/// The weight and the buffer after epochs of this many micro batches.
fn fit_buffered(builder: TrainerBuilder, usage: Use, batches: usize) -> Result<[f64; 2]> {
    let model = builder.build()?.fit::<Buffered>(&usage, &numbers(vec![0; batches], 1))?.model;
    Ok([values(&model.weight)[0], values(&model.buffer)[0]])
}

#[test]
fn a_teacher_in_a_buffer_teaches_every_replica() -> Result<()> {
    // Each update puts the weight 1 above the teacher, which then gains 0.5.
    for layout in synchronous_layouts().into_iter().chain([local_sgd()]) {
        assert_eq!(fit_buffered(layout, Use::Teacher, 8)?, [2.5, 2.]);
    }
    Ok(())
}

#[test]
fn carried_state_goes_from_each_micro_batch_to_the_next() -> Result<()> {
    for layout in synchronous_layouts() {
        // The updates have the mean gradients 0.5, 2.5 and 4.5, or the first two of those later.
        assert_eq!(fit_buffered(layout.clone(), Use::CarriedFrom(0), 6)?, [-7.5, 6.]);
        assert_eq!(fit_buffered(layout, Use::CarriedFrom(2), 8)?, [-3., 4.]);
    }
    Ok(())
}

#[test]
fn each_replica_carries_what_is_declared_its_own_and_resumes_with_it() -> Result<()> {
    // The third micro batch of each epoch goes to the first replica alone: the gradients are 0 and 1, then 10 and 11.
    let two =
        |builder: TrainerBuilder| builder.strategy(DataParallel::new().replicas(2)).max_epochs(2);
    assert_eq!(fit_buffered(two(quiet()), Use::CarriedPerReplica, 3)?, [-22., 12.]);

    // After 12 and 11 in the second epoch, the third has (12 + 11) / 2 and 13.
    let root = temp_dir();
    let resumed = || two(writing_to(root.path())).resume("last");
    fit_buffered(resumed(), Use::CarriedPerReplica, 3)?;
    assert_eq!(fit_buffered(resumed().max_epochs(3), Use::CarriedPerReplica, 3)?, [-46.5, 14.]);
    Ok(())
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Norm {
    Ours,
    Candles,
    /// Ours, whose running statistics also make the step's target from this update on.
    ReadFrom(usize),
}

struct Normalised {
    layer: Box<dyn ModuleT + Send + Sync>,
    norm: Norm,
}

impl LightningModule for Normalised {
    type Config = Norm;
    type Batch = Tensor;

    fn new(&norm: &Norm, vb: VarBuilder) -> Result<Self> {
        let layer: Box<dyn ModuleT + Send + Sync> = match norm {
            Norm::Candles => Box::new(candle_nn::batch_norm(1, 1e-5, vb)?),
            _ => Box::new(nn::batch_norm(1, 1e-5, vb)?),
        };
        Ok(Self { layer, norm })
    }

    fn training_step(&self, batch: &Tensor, step: &mut Step) -> Result<Tensor> {
        let x = batch.unsqueeze(1)?;
        let target = match self.norm {
            Norm::ReadFrom(first) if step.global_step() >= first => {
                self.layer.forward_t(&x, false)?.detach()
            }
            _ => x.clone(),
        };
        Ok(nn::loss::mse(&self.layer.forward_t(&x, true)?, &target)?)
    }

    fn configure_optimizers(_: &Norm) -> Optimizers {
        Sgd::new(0.001).into()
    }
}

#[test]
fn running_statistics_take_every_micro_batch_in_order() -> Result<()> {
    // The nth micro batch holds 0 and 2n, with a mean of n and a variance of 2n².
    let data = numbers((1..=7).flat_map(|n| [0, 2 * n]), 2);
    let (mut mean, mut variance) = (0., 1.);
    for n in (1..=7).map(f64::from) {
        (mean, variance) = (0.9 * mean + 0.1 * n, 0.9 * variance + 0.1 * 2. * n * n);
    }
    for norm in [Norm::Ours, Norm::Candles, Norm::ReadFrom(0), Norm::ReadFrom(2)] {
        let mut weights = Vec::new();
        for layout in synchronous_layouts().into_iter().chain([local_sgd()]) {
            let model = layout.build()?.fit::<Normalised>(&norm, &data)?.model;
            let found: Vec<_> =
                model.store().buffers(0).iter().flat_map(|(_, buffer)| values(buffer)).collect();
            assert_close("statistics", &found, &[mean, variance], 1e-6);
            weights.push(flat_parameters(model.store()));
        }
        for found in &weights[..synchronous_layouts().len()] {
            assert_close("weights", found, &weights[0], 1e-6);
        }
    }
    Ok(())
}

#[test]
fn averages_see_what_evaluation_sees() -> Result<()> {
    let data = numbers([1; 14], 1);
    let newest = script().fit(local_sgd().callback(Ema::new(0.)), &data)?.model.weight();
    assert_close("EMA", &[newest], &[-7.], 1e-6);
    // The epochs end at -7, -14 and -21.
    let swa = Swa::new(1.).epoch_start(0.);
    let mean = script().fit(local_sgd().max_epochs(3).callback(swa), &data)?.model.weight();
    assert_close("SWA", &[mean], &[-14.], 1e-6);
    Ok(())
}

#[test]
fn weights_that_a_hook_clips_are_clipped_on_every_replica() -> Result<()> {
    for layout in synchronous_layouts().into_iter().chain([local_sgd()]) {
        let seen = Notes::default();
        let notes = seen.clone();
        let clipping = script()
            .train(move |weight, batch, step| {
                if !step.is_compiling() {
                    notes.push(values(weight)[0]);
                }
                mean_gradient(weight, batch)
            })
            .hooks(|hook, run| {
                let weight = run.store().parameters()[0].tensor().clone();
                if hook == "on_after_optimizer_step" {
                    weight.set(&weight.detach().maximum(-1.5)?)?;
                }
                Ok(())
            });
        assert_eq!(clipping.fit(layout, &numbers([1; 8], 1))?.model.weight(), -1.5);
        assert_eq!(seen.take(), [0., 0., -1., -1., -1.5, -1.5, -1.5, -1.5]);
    }
    Ok(())
}
