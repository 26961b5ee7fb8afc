use candle_lightning::check_count;
use candle_lightning::nn::Activation::{LeakyRelu, Relu, Sigmoid};
use candle_lightning::nn::{Conv2dConfig, ConvTranspose2dConfig, Rng, SequentialT, ops};
use candle_lightning::prelude::*;
use serde::{Deserialize, Serialize};

/// The side of the smallest feature maps: a quarter of an image's.
const SMALL: usize = crate::fashion_mnist::SIDE / 4;
const GENERATOR: usize = 0;

/// The `model` section of `gan`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GanHparams {
    /// The length of the noise that a picture is made from.
    pub latent: usize,
    /// Of the larger feature maps; the smaller have twice as many.
    pub channels: usize,
    /// The updates between two logged grids of pictures.
    pub pictures_every: usize,
}

impl Default for GanHparams {
    fn default() -> Self {
        Self { latent: 64, channels: 16, pictures_every: 100 }
    }
}

/// A small convolutional GAN, whose two optimizers take turns.
pub struct Gan {
    generator: SequentialT,
    discriminator: SequentialT,
    hparams: GanHparams,
    device: Device,
}

impl Gan {
    fn generate(&self, count: usize, mut rng: Rng, train: bool) -> Result<Tensor> {
        Ok(self
            .generator
            .forward_t(&rng.randn((count, self.hparams.latent), &self.device)?, train)?)
    }

    /// How wrong the discriminator is if `images` are real (a `target` of 1) or fake (0).
    fn judge(&self, images: &Tensor, target: f64) -> Result<Tensor> {
        let logits = self.discriminator.forward_t(images, true)?;
        Ok(nn::loss::binary_cross_entropy_with_logit(&logits, &(logits.ones_like()? * target)?)?)
    }

    /// Always from the same noise, so that the pictures can be compared over time.
    fn log_pictures(&self, run: &mut Run) -> Result<()> {
        run.log_image("generated", &nn::context::no_grad(|| self.generate(64, Rng::new(0), false))?)
    }
}

impl LightningModule for Gan {
    type Config = GanHparams;
    type Batch = (Tensor, Tensor);

    fn new(hparams: &GanHparams, vb: VarBuilder) -> Result<Self> {
        check_count("model.latent", hparams.latent, 4096)?;
        check_count("model.channels", hparams.channels, 512)?;
        check_count("model.pictures_every", hparams.pictures_every, u32::MAX as usize)?;
        let (narrow, wide) = (hparams.channels, 2 * hparams.channels);
        let (g, double) = (
            vb.pp("generator"),
            ConvTranspose2dConfig { stride: 2, padding: 1, ..Default::default() },
        );
        let generator = nn::seq_t()
            .add(nn::linear(hparams.latent, wide * SMALL * SMALL, g.pp("fc"))?)
            .add_fn(move |x| ops::reshape(x, ((), wide, SMALL, SMALL)))
            .add(nn::batch_norm(wide, 1e-5, g.pp("bn1"))?)
            .add(Relu)
            .add(nn::conv_transpose2d(wide, narrow, 4, double, g.pp("up1"))?)
            .add(nn::batch_norm(narrow, 1e-5, g.pp("bn2"))?)
            .add(Relu)
            .add(nn::conv_transpose2d(narrow, 1, 4, double, g.pp("up2"))?)
            .add(Sigmoid);
        let (d, halve) =
            (vb.pp("discriminator"), Conv2dConfig { stride: 2, padding: 1, ..Default::default() });
        let discriminator = nn::seq_t()
            .add(nn::conv2d(1, narrow, 4, halve, d.pp("down1"))?)
            .add(LeakyRelu(0.2))
            .add(nn::conv2d(narrow, wide, 4, halve, d.pp("down2"))?)
            .add(LeakyRelu(0.2))
            .add(nn::Flatten)
            .add(nn::linear(wide * SMALL * SMALL, 1, d.pp("fc"))?);
        Ok(Self { generator, discriminator, hparams: hparams.clone(), device: vb.device().clone() })
    }

    fn training_step(&self, (real, _): &Self::Batch, step: &mut Step) -> Result<Tensor> {
        let fake = self.generate(real.dim(0)?, step.rng(), true)?;
        let (name, loss) = match step.optimizer_idx() {
            GENERATOR => ("g_loss", self.judge(&fake, 1.)?),
            _ => ("d_loss", ((self.judge(real, 1.)? + self.judge(&fake, 0.)?)? / 2.)?),
        };
        step.log(name, &loss)?.prog_bar(true);
        Ok(loss)
    }

    fn configure_optimizers(_: &GanHparams) -> Optimizers {
        let adam = || OptimizerConfig::new(Adam::new(1e-3).betas((0.5, 0.999)));
        [adam().parameters(["generator"]), adam().parameters(["discriminator"])].into()
    }

    /// Its hooks change no field.
    fn follow(&self, _: &Self) -> Result<()> {
        Ok(())
    }

    fn on_train_batch_end(&self, run: &mut Run) -> Result<()> {
        if run.global_step().is_multiple_of(self.hparams.pictures_every) {
            self.log_pictures(run)
        } else {
            Ok(())
        }
    }

    fn on_train_end(&self, run: &mut Run) -> Result<()> {
        if run.global_step().is_multiple_of(self.hparams.pictures_every) {
            Ok(())
        } else {
            self.log_pictures(run)
        }
    }
}
