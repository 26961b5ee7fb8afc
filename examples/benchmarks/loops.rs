//! What `training.py` measures beside the programs. Each command prints one rate.

use std::hint::black_box;
use std::time::{Duration, Instant};

use candle_lightning::candle;
use candle_lightning::nn::Gradients;
use candle_lightning::nn::internal::parallel;
use candle_lightning::nn::internal::precision::{self, Half, Precision, Rounding};
use candle_lightning::nn::internal::update::AdamRule;
use candle_lightning::prelude::*;
use candle_lightning_examples::fashion_mnist::FashionMnist;
use candle_lightning_examples::models::{Classifier, Hparams};
use candle_lightning_strategies::Ipu;
use candle_nn::Optimizer;
use clap::Parser;

#[derive(Parser)]
enum Command {
    /// The GFLOP/s of multiply-adds on all cores.
    Peak,
    /// The GFLOP/s of the fastest of some products of square matrices in f32, on all cores.
    Product {
        size: usize,
        /// In `bf16-mixed`.
        #[arg(long)]
        bf16: bool,
    },
    /// The samples/s of `cnn` or `mlp` in a plain candle-nn loop.
    Stock { arch: String, batch: usize, seconds: f64 },
    /// The samples/s of `cnn` on our layers, without a Trainer.
    Bare { batch: usize, seconds: f64 },
    /// The updates/s of a model that has next to nothing to compute.
    Trivial { tensors: usize, steps: usize, device_iterations: usize, accumulation: usize },
}

struct MultiplyAdds;

impl pulp::WithSimd for MultiplyAdds {
    type Output = f64;

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, s: S) -> f64 {
        const ROUNDS: usize = 20_000_000;
        let (factor, term, start) =
            (s.splat_f32s(black_box(0.999)), s.splat_f32s(black_box(0.001)), Instant::now());
        // Enough independent sums to hide the latency.
        let mut sums = black_box([term; 12]);
        for _ in 0..ROUNDS {
            for sum in &mut sums {
                *sum = s.mul_add_e_f32s(*sum, factor, term);
            }
        }
        (2 * ROUNDS * size_of_val(&black_box(sums)) / size_of::<f32>()) as f64
            / start.elapsed().as_secs_f64()
            / 1e9
    }
}

fn peak() -> f64 {
    let on_all_cores = |_| {
        parallel::map(0..parallel::threads(), |_| pulp::Arch::new().dispatch(MultiplyAdds))
            .iter()
            .sum()
    };
    (0..5).map(on_all_cores).fold(0., f64::max)
}

fn product(size: usize, is_bf16: bool) -> Result<f64> {
    nn::tune_process();
    let x = nn::Rng::new(0).randn((size, size), &Device::Cpu)?;
    let layer = nn::Linear::new(x.clone(), None);
    let rounding = Rounding { format: Half::Bf16, key: None };
    let mixed = is_bf16.then_some(Precision { rounding, half_partials: false, is_emulated: false });
    let mut best = 0f64;
    for _ in 0..20 {
        let start = Instant::now();
        precision::with(mixed, || layer.forward(&x)).0?;
        best = best.max(2. * size.pow(3) as f64 / start.elapsed().as_secs_f64() / 1e9);
    }
    Ok(best)
}

fn samples_per_s(
    batch_size: usize,
    seconds: f64,
    mut update: impl FnMut(&Tensor, &Tensor) -> Result<()>,
) -> Result<f64> {
    let dir = std::env::var_os("FASHION_MNIST_DIR").map(Into::into);
    let mut batches = FashionMnist { dir, batch_size, ..FashionMnist::default() }
        .train_dataloader()?
        .batches()?;
    let (start, mut samples) = (Instant::now(), 0);
    loop {
        for batch in batches.epoch() {
            let (images, labels) = batch?;
            update(&images, &labels)?;
            samples += labels.elem_count();
            if start.elapsed() > Duration::from_secs_f64(seconds) {
                return Ok(samples as f64 / start.elapsed().as_secs_f64());
            }
        }
    }
}

fn stock_model(arch: &str, vb: &VarBuilder) -> candle::Result<candle_nn::Sequential> {
    let (mut net, widths) =
        (candle_nn::seq(), if arch == "cnn" { &[128, 256, 10][..] } else { &[784, 512, 512, 10] });
    for inputs in [1, 32].into_iter().filter(|_| arch == "cnn") {
        let norm = candle_nn::batch_norm(32, 1e-5, vb.pp("norm").pp(inputs))?;
        net = net.add(candle_nn::conv2d(
            inputs,
            32,
            3,
            Default::default(),
            vb.pp("conv").pp(inputs),
        )?);
        // Its pooling has no backward pass for a size that the window does not divide.
        net = net.add_fn(move |x| {
            let whole = x.dim(2)? / 3 * 3;
            x.apply_t(&norm, true)?.relu()?.narrow(2, 0, whole)?.narrow(3, 0, whole)?.max_pool2d(3)
        });
    }
    net = net.add_fn(|x| x.flatten_from(1));
    for (index, pair) in widths.windows(2).enumerate() {
        net = if index > 0 { net.add(candle_nn::Activation::Relu) } else { net };
        net = net.add(candle_nn::linear(pair[0], pair[1], vb.pp(index))?);
    }
    Ok(net)
}

fn stock(arch: &str, batch: usize, seconds: f64) -> Result<f64> {
    let variables = candle_nn::VarMap::new();
    let net = stock_model(arch, &VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu))?;
    let mut adam = candle_nn::AdamW::new_lr(variables.all_vars(), 1e-3)?;
    samples_per_s(batch, seconds, |images, labels| {
        Ok(adam.backward_step(&candle_nn::loss::cross_entropy(&net.forward(images)?, labels)?)?)
    })
}

fn bare(batch: usize, seconds: f64) -> Result<f64> {
    nn::tune_process();
    let model = Model::<Classifier>::new(&Hparams::default(), 0)?;
    let parameters = model.store().parameters();
    let weights: Vec<_> =
        parameters.iter().map(|parameter| parameter.tensor().as_tensor()).collect();
    let mut moments: Vec<_> =
        weights.iter().map(|weight| [(); 2].map(|()| vec![0.; weight.elem_count()])).collect();
    let (mut gradients, mut count, betas) = (Gradients::new(&parameters)?, 0, (0.9f64, 0.999f64));
    samples_per_s(batch, seconds, |images, labels| {
        gradients.restart(Default::default());
        gradients.backward(&nn::loss::cross_entropy(&model.logits(images, true)?, labels)?, 1.)?;
        count += 1;
        let corrections = (1. - betas.0.powi(count), 1. - betas.1.powi(count));
        let adam =
            AdamRule { betas, corrections, eps: 1e-8, coupled_decay: 0., decoupled_decay: 0. };
        Ok(nn::with_slices_mut(&weights, |weights| {
            let tensors = weights.into_iter().zip(gradients.iter_mut().flatten()).zip(&mut moments);
            parallel::for_each_part(tensors, |((weights, gradient), [first, second])| {
                adam.apply(1e-2, weights, gradient, [first, second])
            });
        })?)
    })
}

/// The sum of its parameters, which are single numbers.
struct Trivial(Vec<Tensor>);

impl LightningModule for Trivial {
    type Config = usize;
    type Batch = Tensor;

    fn new(&tensors: &usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self(
            (0..tensors).map(|index| vb.get((), &index.to_string())).collect::<Result<_, _>>()?,
        ))
    }

    fn training_step(&self, _: &Tensor, step: &mut Step) -> Result<Tensor> {
        let loss =
            self.0[1..].iter().try_fold(self.0[0].clone(), |sum, term| nn::ops::add(&sum, term))?;
        step.log("train_loss", &loss)?;
        Ok(loss)
    }

    fn configure_optimizers(_: &usize) -> Optimizers {
        Sgd::new(1e-6).into()
    }
}

fn trivial(tensors: usize, steps: usize, ipu: Ipu, accumulation: usize) -> Result<f64> {
    let root = tempfile::tempdir().map_err(Error::other)?;
    let trainer =
        Trainer::builder().root_dir(root.path()).max_epochs(1).enable_model_summary(false);
    let batches = DataLoader::repeating(Tensor::new(&[0f32], &Device::Cpu)?, steps * accumulation);
    let fitted = trainer
        .strategy(ipu.gradient_accumulation(accumulation))
        .build()?
        .fit::<Trivial>(&tensors, &batches)?;
    Ok(fitted.report.samples_per_s / accumulation as f64)
}

fn main() -> Result<()> {
    // `cargo bench` passes `--bench`, and by itself no command.
    let arguments: Vec<_> = std::env::args().filter(|word| word != "--bench").collect();
    let rate = match if arguments.len() > 1 {
        Command::parse_from(arguments)
    } else {
        Command::Peak
    } {
        Command::Peak => peak(),
        Command::Product { size, bf16 } => product(size, bf16)?,
        Command::Stock { arch, batch, seconds } => stock(&arch, batch, seconds)?,
        Command::Bare { batch, seconds } => bare(batch, seconds)?,
        Command::Trivial { tensors, steps, device_iterations, accumulation } => {
            trivial(tensors, steps, Ipu::new().device_iterations(device_iterations), accumulation)?
        }
    };
    println!("{rate}");
    Ok(())
}
