//! The singular vectors of spectral norms and the statistics of instance norms are the same on every layout.

use std::path::Path;

use candle_lightning::candle::safetensors;
use candle_lightning::prelude::*;
use candle_lightning::{Tensors, TrainerBuilder};
use candle_lightning_strategies::{DataParallel, FullySharded, Ipu};

use crate::process::in_own_process;
use crate::ranks::on_two_ranks;
use crate::stateful::points;
use crate::support::*;

/// It calls its first layer twice in a step, as the critic of a GAN does.
struct Critic {
    first: nn::Block<nn::SpectralNorm<nn::Linear>>,
    norm: nn::InstanceNorm,
    last: nn::SpectralNorm<nn::Linear>,
    has_global_loss: bool,
}

impl LightningModule for Critic {
    /// Whether the last layer is part of a global loss.
    type Config = bool;
    type Batch = (Tensor, Tensor);

    fn new(&has_global_loss: &bool, vb: VarBuilder) -> Result<Self> {
        let linear = |name: &str, inputs, outputs| {
            nn::spectral_norm(Default::default(), vb.pp(name), |vb| nn::linear(inputs, outputs, vb))
        };
        let tracking =
            nn::InstanceNormConfig { track_running_stats: true, eps: 0.1, ..Default::default() };
        Ok(Self {
            first: nn::Block::new("first", linear("first", 3, 6)?),
            norm: nn::instance_norm1d(2, tracking, vb.pp("norm"))?,
            last: linear("last", 6, 2)?,
            has_global_loss,
        })
    }

    fn training_step(&self, (x, y): &Self::Batch, step: &mut Step) -> Result<Tensor> {
        let [plain, squared] = self.first.call([x], |layer, [x]| {
            Ok([layer.forward_t(x, true)?, layer.forward_t(&x.sqr()?, true)?])
        })?;
        let hidden = (plain + squared.tanh()?)?.reshape(((), 2, 3))?;
        let features = [hidden.apply_t(&self.norm, true)?.flatten_from(1)?, y.clone()];
        match self.has_global_loss {
            true => step.features(&features),
            false => self.global_loss(&features, step),
        }
    }

    fn has_global_loss(&self) -> bool {
        self.has_global_loss
    }

    fn global_loss(&self, features: &[Tensor], _: &mut Step) -> Result<Tensor> {
        let scores = features[0].apply_t(&self.last, true)?.sum_keepdim(1)?;
        Ok(nn::loss::mse(&scores, &features[1])?)
    }

    fn configure_optimizers(_: &bool) -> Optimizers {
        Sgd::new(0.05).into()
    }
}

/// What the first process exports after these `epochs`. The last update of each has one micro batch.
fn exported(
    builder: TrainerBuilder,
    has_global_loss: bool,
    epochs: usize,
    folder: &Path,
) -> Result<Tensors> {
    let path = folder.join("model.safetensors");
    let trainer = builder.max_epochs(epochs).export(&path).build()?;
    trainer.fit::<Critic>(&has_global_loss, &points(9).shuffle(true))?;
    Ok(safetensors::load(path, CPU)?.into_iter().collect())
}

fn alone(builder: TrainerBuilder) -> TrainerBuilder {
    builder.strategy(SingleDevice::new().gradient_accumulation(4))
}

/// Every tensor has moved, and as far as the `expected` one.
#[track_caller]
fn assert_same(found: &Tensors, expected: &Tensors) {
    let start = Model::<Critic>::new(&false, 0).unwrap().store().named_tensors();
    assert!(found.len() == 10 && start.len() == 10);
    for (name, start) in start {
        let drift = drift(&values(&found[&name]), &values(&expected[&name]), &values(&start));
        assert!(drift < 1e-3, "{name} has drifted by {drift}");
    }
}

#[test]
fn accumulation_replicas_and_recomputation_export_the_same_model() -> Result<()> {
    for has_global_loss in [false, true] {
        let run = |builder| exported(builder, has_global_loss, 2, temp_dir().path());
        let expected = run(alone(quiet()))?;
        let two = DataParallel::new().replicas(2).gradient_accumulation(2);
        for layout in [
            quiet().strategy(SingleDevice::new().gradient_accumulation(4).recompute(true)),
            quiet().strategy(DataParallel::new().replicas(4)),
            quiet().strategy(two.clone().share_parameters(false)),
            quiet().strategy(two.recompute(true)),
            quiet().strategy(FullySharded::new().replicas(2).gradient_accumulation(2)),
            quiet().strategy(Ipu::new().replicas(2).gradient_accumulation(2).device_iterations(3)),
        ] {
            assert_same(&run(layout)?, &expected);
        }
    }
    Ok(())
}

#[test]
fn two_ranks_export_the_same_model() {
    in_own_process(&[], || {
        for has_global_loss in [false, true] {
            let expected = exported(alone(quiet()), has_global_loss, 2, temp_dir().path())?;
            let folder = temp_dir();
            let found = on_two_ranks(quiet(), DataParallel::new().replicas(2), |builder| {
                Ok(exported(builder, has_global_loss, 2, folder.path()))
            });
            assert_same(&found.unwrap()?, &expected);
        }
        Ok(())
    });
}

#[test]
fn a_run_resumes_bit_for_bit() -> Result<()> {
    for strategy in [DataParallel::new().gradient_accumulation(4), DataParallel::new().replicas(4)]
    {
        let run = |builder: TrainerBuilder, epochs| {
            exported(builder.strategy(strategy.clone()), false, epochs, temp_dir().path())
        };
        let (expected, root) = (run(quiet(), 3)?, temp_dir());
        run(writing_to(root.path()), 1)?;
        let resumed = run(writing_to(root.path()).resume("last"), 3)?;
        for (name, expected) in &expected {
            assert_eq!(values(&resumed[name]), values(expected), "{name}");
        }
    }
    Ok(())
}
