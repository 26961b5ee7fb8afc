//! Times the library's calls for `stages.py`, and prints the outcome as JSON.
//!
//! ```text
//! stages PROGRAM EXPORT                            loads that export, and exports it again
//! stages PROGRAM EXPORT validate|predict FLAG...   the Trainer's call, with that program's flags
//! stages read FILE COLUMN...                       opens a table, and makes one shuffled pass
//! ```

use std::path::Path;
use std::time::{Duration, Instant};

use candle_lightning::cli::{Cli, Command, DataConfig};
use candle_lightning::data::{CsvDataset, NpyDataset, Records};
use candle_lightning::prelude::*;
use candle_lightning_examples::fashion_mnist::FashionMnist;
use candle_lightning_examples::image_classifier::{ImageClassifier, ImageData};
use candle_lightning_examples::models::Classifier;
use candle_lightning_examples::text_classifier::{TextClassifier, TextData};
use candle_lightning_models::text_embedder::{EmbedderData, TextEmbedder};
use serde_json::{Value, json};

/// As in `stages_peer.py`.
const REPEAT_FOR: Duration = Duration::from_millis(500);
const ROWS_IN_BATCH: usize = 256;

fn timed<T>(call: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let started = Instant::now();
    Ok((call()?, started.elapsed().as_secs_f64()))
}

fn least_seconds<T>(call: impl Fn() -> Result<T>) -> Result<f64> {
    let (started, mut least) = (Instant::now(), f64::INFINITY);
    while started.elapsed() < REPEAT_FOR {
        least = least.min(timed(&call)?.1);
    }
    Ok(least)
}

fn calls<M, D>(cli: Cli<M, D>, export: &str, arguments: &[String]) -> Result<Value>
where
    M: LightningModule<Config: Default>,
    D: DataConfig<Batch = M::Batch>,
{
    if arguments.is_empty() {
        let (model, loading) = timed(|| Model::<M>::load(export))?;
        let ((), exporting) = timed(|| model.export("exported"))?;
        return Ok(json!({ "load": loading, "export": exporting }));
    }
    let mut program = cli.parse([arguments, &[format!("--weights={export}")]].concat())?;
    // This links the data to the model, warms up, and gives the results to check.
    let report = program.run()?;
    let (model, trainer, data) = (Model::<M>::load(export)?, &program.trainer, &program.data);
    let seconds = match program.command {
        Command::Validate => least_seconds(|| trainer.validate(&model, data)),
        _ => least_seconds(|| trainer.predict(&model, data)),
    }?;
    let loss = report.and_then(|report| report.metrics.get("val_loss"));
    Ok(json!({ "seconds": seconds, "val_loss": loss }))
}

/// The sum of all numbers in the file.
fn read(path: &Path, columns: Vec<String>) -> Result<f64> {
    let loader: DataLoader<Tensor> = match path.extension().and_then(|name| name.to_str()) {
        Some("npy") => DataLoader::new(NpyDataset::open(path)?, ROWS_IN_BATCH),
        Some("csv") => {
            let rows = CsvDataset::open(path, &Vec::from_iter(columns.iter().map(String::as_str)))?;
            DataLoader::new(rows.map(move |row| row.features(&columns)), ROWS_IN_BATCH)
        }
        _ => {
            let rows = Records::open(path)?;
            DataLoader::new(rows.map(move |row| row.features(&columns)), ROWS_IN_BATCH)
        }
    };
    let mut batches = loader.shuffle(true).workers(nn::parallel::available_cores()).batches()?;
    batches.epoch().map(|batch| Ok(f64::from(batch?.sum_all()?.to_scalar::<f32>()?))).sum()
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [program, file, rest @ ..] = &arguments[..] else {
        return Err(Error::Config("stages.py runs this".into()));
    };
    let defaults = Trainer::builder();
    let outcome = match program.as_str() {
        "fashion-mnist" => calls(Cli::<Classifier, FashionMnist>::new(defaults), file, rest)?,
        "image-classifier" => {
            calls(Cli::<ImageClassifier, _>::new(defaults).link(ImageData::link), file, rest)?
        }
        "text-classifier" => {
            calls(Cli::<TextClassifier, _>::new(defaults).link(TextData::link), file, rest)?
        }
        "text-embedder" => {
            calls(Cli::<TextEmbedder, _>::new(defaults).link(EmbedderData::link), file, rest)?
        }
        "read" => {
            nn::tune_process();
            let pass = || read(Path::new(file), rest.to_vec());
            json!({ "sum": pass()?, "seconds": least_seconds(pass)? })
        }
        other => return Err(Error::Config(format!("there is no program {other:?}"))),
    };
    println!("{outcome}");
    Ok(())
}
