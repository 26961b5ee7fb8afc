//! Traps in users' own models.

use candle_lightning::check_gradients;
use candle_lightning::nn::{RNN, ops};
use candle_lightning::prelude::*;
use candle_lightning_examples::models::{Arch, Classifier, Gan, GanHparams, Hparams};
use candle_lightning_strategies::DataParallel;
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Trap {
    None,
    /// Sound, but it cannot run in f64.
    CastsToF32,
    TensorMaxPool,
    StockLayerNorm,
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
    check_gradients::<Trapped>(&Trap::None, batch())?;
    check_gradients::<Trapped>(&Trap::CastsToF32, batch())?;
    assert_fails(
        check_gradients::<Trapped>(&Trap::TensorMaxPool, batch()),
        &["2 parameters", "conv.weight", "conv.bias"],
    );
    assert_fails(
        check_gradients::<Trapped>(&Trap::StockLayerNorm, batch()),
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
            .fit::<Trapped>(&Trap::TensorMaxPool, &clothes(8, 4, 0.))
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

/// The warning goes to standard error, so the test runs itself to read that.
#[test]
fn a_batch_norm_that_never_trains_and_a_dead_matrix_get_warnings() -> Result<()> {
    struct Normed(nn::BatchNorm, bool, Tensor);
    impl LightningModule for Normed {
        type Config = bool;
        type Batch = Tensor;

        fn new(&train: &bool, vb: VarBuilder) -> Result<Self> {
            Ok(Self(nn::batch_norm(1, 1e-5, vb.pp("norm"))?, train, vb.get((1, 1), "table")?))
        }

        fn training_step(&self, x: &Tensor, _: &mut Step) -> Result<Tensor> {
            Ok(self.0.forward_t(x, self.1)?.broadcast_add(&self.2.sqr()?)?.sqr()?.mean_all()?)
        }

        fn configure_optimizers(_: &bool) -> Optimizers {
            Sgd::new(0.1).into()
        }
    }
    if let Ok(train) = std::env::var("TRAINING_MODE") {
        let data = DataLoader::repeating(Tensor::new(&[[0f32], [5.]], CPU)?, 1);
        return quiet().build()?.fit::<Normed>(&(train == "true"), &data).map(drop);
    }
    for train in [false, true] {
        let mut itself = std::process::Command::new(std::env::current_exe().unwrap());
        let output = itself
            .arg("a_batch_norm_that_never_trains")
            .env("TRAINING_MODE", train.to_string())
            .output()
            .unwrap();
        let warns = String::from_utf8_lossy(&output.stderr).contains("will never change: norm.");
        assert!(String::from_utf8_lossy(&output.stderr).contains("so is their gradient: table."));
        assert!(output.status.success() && warns != train, "{output:?}");
    }
    Ok(())
}
