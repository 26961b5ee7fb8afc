//! The `dataset-benchmark` program.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_lightning::data::{Cifar10, Image, ImageFolder, Normalize, SyntheticImages, Transform};
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use candle_lightning::{candle, check_count, console, ensure_config};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, ValueEnum};

use crate::fashion_mnist::{Source, Split, open_idx};

/// Measures how fast a dataset loads, with no model.
#[derive(Debug, clap::Parser)]
#[command(name = "dataset-benchmark", args_override_self = true)]
pub struct Benchmark {
    /// `imagenet` means any folder with a folder of images for each class
    #[arg(long, value_enum, default_value = "cifar10")]
    dataset: Kind,
    /// The dataset's folder [default: ., or for fashion-mnist wherever it is found]
    #[arg(long)]
    dataset_path: Option<PathBuf>,
    /// The samples in a batch
    #[arg(long, default_value_t = 8)]
    micro_batch_size: usize,
    /// The epochs to time; the first two are left out of the mean if there are more
    #[arg(long, default_value_t = 1)]
    num_epochs: usize,
    /// Training data is shuffled and augmented
    #[arg(long, value_enum, default_value = "train")]
    split: Split,
    /// The first number is the bits of the images that a model would get
    #[arg(long, default_value = "16.16", value_parser = ["16.16", "16.32", "32.32"])]
    precision: String,
    /// Hand over u8 images, and convert and normalise them on the device side
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, default_value_t = false, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    eight_bit_transfer: bool,
    /// Normalise on the device side
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, default_value_t = false, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    accelerator_side_preprocess: bool,
    /// The threads that load
    #[arg(long, default_value_t = 48)]
    pipeline_num_parallel: usize,
    /// Repeat one made-up image instead of reading any
    #[arg(long, value_parser = ["host", "ipu"])]
    synthetic_data: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Kind {
    Cifar10,
    Mnist,
    FashionMnist,
    Imagenet,
}

type Samples = Arc<dyn Dataset<Item = (Image, u32)>>;

impl Benchmark {
    /// Prints the arguments, each epoch's rate and the throughput.
    pub fn run(&self, out: &mut impl Write) -> Result<()> {
        let instances = candle_lightning_strategies::connect(Duration::from_secs(1800))?;
        let mut print = |line: String| {
            if instances.is_first() {
                writeln!(out, "{line}").map_err(Error::other)
            } else {
                Ok(())
            }
        };
        print(format!("{self:?}"))?;
        check_count("--micro-batch-size", self.micro_batch_size, 1 << 20)?;
        check_count("--num-epochs", self.num_epochs, 1_000_000)?;
        check_count("--pipeline-num-parallel", self.pipeline_num_parallel, 256)?;
        let (loader, mut rng) = (self.loader()?, Rng::new(0));
        let per_epoch = loader.batches_per_epoch().unwrap_or(0) / instances.count();
        ensure_config!(
            per_epoch > 0,
            "the dataset does not fill a batch of {} on each instance",
            self.micro_batch_size
        );

        let (mut start, mut rates) = (Instant::now(), Vec::new());
        let mut batches = loader.shard(instances.rank(), instances.count()).batches()?;
        for epoch in 1..=self.num_epochs {
            for (number, batch) in batches.epoch().enumerate() {
                let images = batch?.0;
                // Some ranks have one batch more, which does not count.
                if number < per_epoch {
                    std::hint::black_box(self.on_device(images, &mut rng)?);
                }
            }
            let seconds = std::mem::replace(&mut start, Instant::now()).elapsed().as_secs_f64();
            rates.push(
                instances
                    .gather((per_epoch * self.micro_batch_size) as f64 / seconds)?
                    .iter()
                    .sum::<f64>(),
            );
            print(format!(
                "Epoch {epoch}: {per_epoch} batches in {seconds:.3} s, {:.1} examples/sec",
                rates[epoch - 1]
            ))?;
        }
        let steady = &rates[2.min(self.num_epochs - 1)..];
        print(format!(
            "Throughput = {:.1} examples/sec",
            steady.iter().sum::<f64>() / steady.len() as f64
        ))
    }

    fn is_on_device(&self) -> bool {
        self.eight_bit_transfer || self.accelerator_side_preprocess
    }

    fn dtype(&self) -> DType {
        if self.precision.starts_with("16") { DType::F16 } else { DType::F32 }
    }

    fn flips_on_device(&self) -> bool {
        self.is_on_device() && self.dataset == Kind::Cifar10 && self.split == Split::Train
    }

    fn normalize(&self) -> Normalize {
        match self.dataset {
            Kind::Cifar10 => Normalize::per_image(),
            Kind::Mnist | Kind::FashionMnist => Normalize::unit(),
            Kind::Imagenet => Normalize::imagenet(),
        }
    }

    fn loader(&self) -> Result<DataLoader<(Tensor, Tensor)>> {
        let crop = Transform::RandomCrop { size: (32, 32), padding: 4 };
        let steps = match (self.dataset, self.split) {
            (Kind::Cifar10, Split::Train) if self.flips_on_device() => vec![crop],
            (Kind::Cifar10, Split::Train) => vec![crop, Transform::RandomHorizontalFlip],
            (Kind::Imagenet, Split::Train) => {
                vec![Transform::random_resized_crop(224), Transform::RandomHorizontalFlip]
            }
            (Kind::Imagenet, Split::Test) => {
                vec![Transform::ResizeShorter(256), Transform::CenterCrop(224, 224)]
            }
            _ => Vec::new(),
        };
        let samples = self
            .samples()?
            .augment(move |(image, label), rng| Ok((image.transform(&steps, rng)?, label)));
        let loader = DataLoader::new(samples, self.micro_batch_size)
            .shuffle(self.split == Split::Train)
            .drop_last(true);
        let normalize = (!self.is_on_device()).then(|| self.normalize());
        let dtype = if self.eight_bit_transfer { DType::U8 } else { self.dtype() };
        let on_host = move |(images, labels): (Tensor, Tensor)| {
            Ok((images.apply(&normalize.as_ref())?.to_dtype(dtype)?, labels))
        };
        Ok(loader.workers(self.pipeline_num_parallel).map_batch(on_host))
    }

    fn on_device(&self, mut images: Tensor, rng: &mut Rng) -> candle::Result<Tensor> {
        if self.flips_on_device() {
            let is_flipped = rng.rand((images.dim(0)?, 1, 1, 1), images.device())?.lt(0.5)?;
            images = is_flipped
                .broadcast_as(images.shape())?
                .where_cond(&images.flip(&[3])?, &images)?;
        }
        if self.is_on_device() {
            images.apply(&self.normalize())?.to_dtype(self.dtype())
        } else {
            Ok(images)
        }
    }

    fn samples(&self) -> Result<Samples> {
        let (dir, is_train) =
            (self.dataset_path.as_deref().unwrap_or(Path::new(".")), self.split == Split::Train);
        if let Some(place) = &self.synthetic_data {
            if place == "ipu" {
                console::warn(
                    "data made on the device leaves nothing to measure, so it is made on the host",
                );
            }
            let (sizes, dims, classes) = match self.dataset {
                Kind::Cifar10 => ([10_000, 50_000], [3, 32, 32], 10),
                Kind::Mnist | Kind::FashionMnist => ([10_000, 60_000], [1, 28, 28], 10),
                Kind::Imagenet => ([50_000, 1_281_167], [3, 224, 224], 1000),
            };
            return Ok(Arc::new(SyntheticImages::new(
                sizes[usize::from(is_train)],
                dims,
                classes,
            )?));
        }
        Ok(match self.dataset {
            Kind::Cifar10 => {
                Arc::new(if is_train { Cifar10::train(dir) } else { Cifar10::test(dir) }?)
            }
            Kind::FashionMnist if self.dataset_path.is_none() => {
                let source = Source::find();
                if source == Source::Sample {
                    console::info(
                        "Using the built-in sample of Zalando's Fashion-MNIST; for all of it, pass --dataset-path.",
                    );
                }
                Arc::new(source.open(self.split)?)
            }
            Kind::Mnist | Kind::FashionMnist => Arc::new(open_idx(dir, self.split)?),
            Kind::Imagenet => {
                let names: &[&str] =
                    if is_train { &["train"] } else { &["val", "validation", "test"] };
                let split = names.iter().map(|name| dir.join(name)).find(|split| split.is_dir());
                Arc::new(ImageFolder::open(split.as_deref().unwrap_or(dir))?)
            }
        })
    }
}
