//! Traps in users' own models.

use candle_lightning::nn::{RNN, ops};
use candle_lightning::prelude::*;
use candle_lightning::{candle, check_gradients};
use candle_lightning_examples::models::{Arch, Classifier, Gan, GanHparams, Hparams};
use candle_lightning_strategies::DataParallel;
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Trap {
    None,
    /// Sound, but it cannot run in f64.
    CastsToF32,
    /// Sound, and it runs in f64 but for one stretch.
    PassesThroughF32,
    Detaches,
    TensorMaxPool,
    UnseededNoise,
    WrongRule,
    StockSoftmax,
    StockLayerNorm,
}

/// A square whose rule lacks a factor of 2.
struct BadSquare;

impl nn::autograd::Function for BadSquare {
    fn forward(&self, inputs: &[Tensor]) -> candle::Result<Tensor> {
        inputs[0].sqr()
    }

    fn backward(
        &self,
        inputs: &[Tensor],
        _: &Tensor,
        dy: &Tensor,
    ) -> candle::Result<Vec<Option<Tensor>>> {
        Ok(vec![Some((dy * &inputs[0])?)])
    }
}

struct Trapped {
    conv: nn::Conv2d,
    norm: nn::LayerNorm,
    head: nn::Linear,
    trap: Trap,
}

impl LightningModule for Trapped {
    type Config = Trap;
    type Batch = (Tensor, Tensor);

    fn new(trap: &Trap, vb: VarBuilder) -> Result<Self> {
        let conv = nn::conv2d(
            1,
            2,
            7,
            nn::Conv2dConfig { stride: 7, ..Default::default() },
            vb.pp("conv"),
        )?;
        Ok(Self {
            conv,
            norm: nn::layer_norm(8, 1e-5, vb.pp("norm"))?,
            head: nn::linear(8, 10, vb.pp("head"))?,
            trap: *trap,
        })
    }

    fn training_step(&self, (images, labels): &Self::Batch, _: &mut Step) -> Result<Tensor> {
        let x = self.conv.forward(&if self.trap == Trap::CastsToF32 {
            images.to_dtype(DType::F32)?
        } else {
            images.clone()
        })?;
        let x = if self.trap == Trap::TensorMaxPool {
            x.max_pool2d(2)?
        } else {
            ops::max_pool2d(&x, 2)?
        }
        .flatten_from(1)?;
        let x = match self.trap {
            Trap::PassesThroughF32 => x.to_dtype(DType::F32)?.tanh()?.to_dtype(x.dtype())?,
            Trap::Detaches => (&x + (x.sin()? - &x)?.sqr()?.exp()?.detach())?,
            Trap::UnseededNoise => (&x + x.randn_like(0., 0.1)?)?,
            Trap::WrongRule => nn::autograd::apply(BadSquare, &[&x])?,
            Trap::StockSoftmax => {
                let tokens = x.reshape(((), 4, 2))?;
                let scores = (tokens.matmul(&tokens.t()?)? * 20.)?;
                candle_nn::ops::softmax_last_dim(&scores)?.matmul(&tokens)?.flatten_from(1)?
            }
            _ => x,
        };
        let stock = candle_nn::LayerNorm::new(
            self.norm.weight().clone(),
            self.norm.bias().unwrap().clone(),
            1e-5,
        );
        let normed = if self.trap == Trap::StockLayerNorm {
            stock.forward(&x)?
        } else {
            self.norm.forward(&x)?
        };
        Ok(nn::loss::cross_entropy(&self.head.forward(&(x + normed)?)?, labels)?)
    }

    fn configure_optimizers(_: &Trap) -> Optimizers {
        Sgd::new(0.1).into()
    }
}

fn batch() -> (Tensor, Tensor) {
    clothes(4, 4, 0.1).batches().unwrap().epoch().next().unwrap().unwrap()
}

#[test]
fn check_gradients_names_what_a_trap_spoils() -> Result<()> {
    use Trap::*;
    for sound in [None, CastsToF32, PassesThroughF32, Detaches, TensorMaxPool] {
        check_gradients::<Trapped>(&sound, batch())?;
    }
    assert_fails(check_gradients::<Trapped>(&UnseededNoise, batch()), &["unseeded", "step.rng()"]);
    assert_fails(
        check_gradients::<Trapped>(&WrongRule, batch()),
        &["2 parameters", "conv.weight", "conv.bias", "BadSquare does not fit"],
    );
    assert_fails(
        check_gradients::<Trapped>(&StockSoftmax, batch()),
        &["conv.weight", "softmax_last_dim"],
    );
    assert_fails(
        check_gradients::<Trapped>(&StockLayerNorm, batch()),
        &["conv.weight", "norm.weight", "norm.bias"],
    );
    Ok(())
}

#[test]
fn check_gradients_passes_the_example_models() -> Result<()> {
    for arch in [Arch::Cnn, Arch::Mlp, Arch::Vit] {
        check_gradients::<Classifier>(&Hparams { dropout: 0.2, ..tiny(arch) }, batch())?;
    }
    check_gradients::<Gan>(&GanHparams { latent: 4, channels: 2, ..Default::default() }, batch())
}

#[test]
fn fast_dev_run_checks_gradients_unless_told_not_to() -> Result<()> {
    let fit = |check| {
        quiet()
            .fast_dev_run(1)
            .check_gradients(check)
            .build()?
            .fit::<Trapped>(&Trap::WrongRule, &clothes(8, 4, 0.))
    };
    assert_fails(fit(true), &["conv.weight", "trainer.check_gradients"]);
    fit(false).map(drop)
}

#[test]
fn parameters_without_a_gradient_are_an_error_unless_allowed() {
    on_every_strategy(2, |strategy| {
        let fit = |allow| {
            strategy(quiet())
                .allow_unused_parameters(allow)
                .build()?
                .fit::<Trapped>(&Trap::StockLayerNorm, &clothes(8, 4, 0.))
        };
        assert_fails(
            fit(false),
            &["parameters: norm.weight, norm.bias.", "LayerNorm", "allow_unused_parameters"],
        );
        assert_eq!(values(fit(true).unwrap().model.norm.weight()), [1.; 8]);
    });
}

struct Recurrent(nn::LSTM);

impl LightningModule for Recurrent {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        Ok(Self(nn::lstm(1, 2, Default::default(), vb)?))
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        let input = batch.unsqueeze(1)?;
        let last =
            (0..10_000).try_fold(self.0.zero_state(1)?, |state, _| self.0.step(&input, &state))?;
        Ok(last.h().sum_all()?)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(0.1).into()
    }
}

#[test]
fn a_recurrence_of_ten_thousand_steps_fits_every_stack() -> Result<()> {
    let fitted = quiet()
        .strategy(DataParallel::new().replicas(2))
        .build()?
        .fit::<Recurrent>(&(), &numbers([1, 2], 1))?;
    assert_ne!(
        flat_parameters(fitted.model.store()),
        flat_parameters(Model::<Recurrent>::new(&(), 0)?.store())
    );
    Ok(())
}

/// What a test writes to standard error when it is run alone, with this `setting`.
fn stderr_of(test: &str, setting: &str) -> String {
    let mut itself = std::process::Command::new(std::env::current_exe().unwrap());
    let output = itself.arg(test).env("SETTING", setting).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn the_profiler_names_faster_calls() -> Result<()> {
    if std::env::var("SETTING").is_ok() {
        let script = script().train(|weight, _, _| {
            let x = weight.tanh()?.broadcast_as((2, 64, 32))?.contiguous()?.gelu_erf()?;
            let weights = ops::softmax(&(x.matmul(&x.t()?)? / 2.)?, 2)?;
            Ok(weights.matmul(&x)?.sum_all()?)
        });
        return script.fit(quiet().profiler(true), &numbers(0..2, 1)).map(drop);
    }
    let report = stderr_of("the_profiler_names_faster_calls", "on");
    let row = |start: &str| report.lines().find(|line| line.starts_with(start)).expect(&report);
    assert!(row("Tensor::gelu_erf").ends_with("ops::gelu_erf"));
    // A call of ours would be slower on one number.
    assert!(!report.contains("ops::tanh"));
    assert!(row("attention from Tensor methods").ends_with("ops::Attention"));
    assert_eq!(row("softmax").split_whitespace().nth(1), Some("1"));
    Ok(())
}
