//! TensorBoard's event files. tensorboard-rs frames the records and builds the summaries; its own
//! writer is not used, because it panics on errors and loses data.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use protobuf::Message;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tensorboard_proto::event::{Event, SessionLog_SessionStatus};
use tensorboard_proto::summary::{Summary, Summary_Value};
use tensorboard_proto::types::DataType;
use tensorboard_rs::record_writer::RecordWriter;
use tensorboard_rs::summary::{histogram_raw, scalar};

use super::log_file::LogFile;
use super::{LogRow, LogWriter, Logger, Media, RunInfo};
use crate::{Error, Result, json};

const FILE_PREFIX: &str = "events.out.tfevents.";

/// Scalars, histograms, images, text and hyperparameters for TensorBoard. Its type is `tensorboard`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TensorBoardLogger {}

impl TensorBoardLogger {
    /// Writes event files into the run's folder.
    pub fn new() -> Self {
        Self {}
    }
}

#[typetag::serde(name = "tensorboard")]
impl Logger for TensorBoardLogger {
    /// A resumed run gets a new file, so that a TensorBoard that is watching notices.
    fn open(&self, run: &RunInfo) -> Result<Box<dyn LogWriter>> {
        let earlier: BTreeMap<String, u64> =
            run.resumed.map(json::from_value).transpose()?.unwrap_or_default();
        if run.resumed.is_some() {
            rewind(run.dir, &earlier)?;
        }
        let name = format!("{FILE_PREFIX}{:010}.{}.{:04}", now() as u64, run.id, earlier.len());
        let mut writer = Writer {
            file: LogFile::open(&run.dir.join(&name), 0)?,
            name,
            earlier,
            last_step: None,
        };
        writer.write(0, |event| event.set_file_version("brain.Event:2".into()))?;
        // Tells it to forget what it has read from this step on. It passes over a run's first such
        // event, so a new run needs one too.
        writer.write(run.global_step, |event| {
            event.mut_session_log().set_status(SessionLog_SessionStatus::START)
        })?;
        if run.resumed.is_some() {
            writer.last_step = run.global_step.checked_sub(1);
        } else {
            writer.write(0, |event| event.set_summary(hyperparameters(run.config)))?;
            // Lightning's placeholder for the hyperparameters tab.
            writer.write(0, |event| event.set_summary(scalar("hp_metric", -1.)))?;
        }
        Ok(Box::new(writer))
    }
}

/// Brings the event files in `dir` back to these `lengths`.
fn rewind(dir: &Path, lengths: &BTreeMap<String, u64>) -> Result<()> {
    for entry in std::fs::read_dir(dir).map_err(Error::io("list", dir))?.flatten() {
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        match lengths.get(&name) {
            _ if !name.starts_with(FILE_PREFIX) => {}
            Some(&len) => drop(LogFile::open(&path, len)?),
            None => std::fs::remove_file(&path).map_err(Error::io("remove", &path))?,
        }
    }
    Ok(())
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

struct Writer {
    file: LogFile,
    name: String,
    /// The lengths of the run's earlier files.
    earlier: BTreeMap<String, u64>,
    last_step: Option<usize>,
}

impl Writer {
    fn write(&mut self, step: usize, fill: impl FnOnce(&mut Event)) -> Result<()> {
        let mut event = Event { wall_time: now(), step: step as i64, ..Event::default() };
        fill(&mut event);
        let (message, mut record) = (event.write_to_bytes().map_err(Error::other)?, Vec::new());
        RecordWriter::new(&mut record).write(&message).map_err(Error::other)?;
        self.file.append(&record)
    }
}

impl LogWriter for Writer {
    fn log_metrics(&mut self, row: &LogRow) -> Result<()> {
        let epoch = (self.last_step.replace(row.step) != Some(row.step))
            .then_some(("epoch", row.epoch as f64));
        let metrics = row.metrics.iter().map(|(name, value)| (name.as_str(), *value)).chain(epoch);
        let values = metrics.flat_map(|(name, value)| scalar(name, value as f32).value).collect();
        self.write(row.step, |event| event.mut_summary().value = values)
    }

    fn log_media(&mut self, name: &str, step: usize, media: &Media) -> Result<()> {
        let summary = match media {
            Media::Histogram(h) => {
                let width = (h.max - h.min) / h.counts.len() as f64;
                let limits: Vec<_> =
                    (1..=h.counts.len()).map(|bucket| h.min + bucket as f64 * width).collect();
                histogram_raw(
                    name,
                    h.min,
                    h.max,
                    h.counts.iter().sum(),
                    h.sum,
                    h.sum_of_squares,
                    &limits,
                    &h.counts,
                )
            }
            Media::Image { png, height, width } => summary_of(name, |value| {
                let image = value.mut_image();
                (image.height, image.width, image.encoded_image_string) =
                    (*height as i32, *width as i32, png.clone());
            }),
            Media::Text(text) => summary_of(name, |value| {
                value.mut_metadata().mut_plugin_data().set_plugin_name("text".into());
                value.mut_tensor().set_dtype(DataType::DT_STRING);
                value.mut_tensor().string_val.push(text.clone().into_bytes());
            }),
        };
        self.write(step, |event| event.set_summary(summary))
    }

    fn flush(&mut self) -> Result<Value> {
        let mut lengths = self.earlier.clone();
        lengths.insert(self.name.clone(), self.file.write_out()?);
        json::to_value(&lengths)
    }
}

fn summary_of(tag: &str, fill: impl FnOnce(&mut Summary_Value)) -> Summary {
    let mut value = Summary_Value { tag: tag.to_owned(), ..Summary_Value::default() };
    fill(&mut value);
    Summary { value: vec![value].into(), ..Summary::default() }
}

fn hyperparameters(config: &Value) -> Summary {
    const SECTIONS: [&str; 6] =
        ["model", "data", "optimizer", "scheduler", "strategy", "trainer.seed"];
    let leaves = json::leaves(config)
        .into_iter()
        .filter(|(key, value)| !value.is_null() && SECTIONS.iter().any(|s| key.starts_with(s)));
    let convert = |(key, value): (String, &Value)| {
        let text = (!value.is_number() && !value.is_boolean())
            .then(|| value.as_str().map_or_else(|| value.to_string(), String::from));
        (key, hparams::Scalar { number: value.as_f64(), text, flag: value.as_bool() })
    };
    let start = hparams::SessionStartInfo { hparams: leaves.map(convert).collect() };
    summary_of("_hparams_/session_start_info", |value| {
        let plugin = value.mut_metadata().mut_plugin_data();
        plugin.set_plugin_name("hparams".into());
        plugin.set_content(prost::Message::encode_to_vec(&hparams::PluginData {
            session_start_info: Some(start),
        }));
    })
}

/// The parts of the hyperparameter plugin's messages that we write.
mod hparams {
    #[derive(prost::Message)]
    pub struct PluginData {
        #[prost(message, optional, tag = "3")]
        pub session_start_info: Option<SessionStartInfo>,
    }

    #[derive(prost::Message)]
    pub struct SessionStartInfo {
        #[prost(btree_map = "string, message", tag = "1")]
        pub hparams: std::collections::BTreeMap<String, Scalar>,
    }

    #[derive(PartialEq, prost::Message)]
    pub struct Scalar {
        #[prost(double, optional, tag = "2")]
        pub number: Option<f64>,
        #[prost(string, optional, tag = "3")]
        pub text: Option<String>,
        #[prost(bool, optional, tag = "4")]
        pub flag: Option<bool>,
    }
}
