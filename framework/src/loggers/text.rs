use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::log_file::LogFile;
use super::{LogRow, LogWriter, Logger, Media, RunInfo};
use crate::{Result, console};

/// `log.txt`, with a timestamped line for each row of metrics and each text. Its type is `text`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TextLogger {}

impl TextLogger {
    /// Writes into the run's folder.
    pub fn new() -> Self {
        Self {}
    }
}

#[typetag::serde(name = "text")]
impl Logger for TextLogger {
    fn open(&self, run: &RunInfo) -> Result<Box<dyn LogWriter>> {
        let len = run.resumed.and_then(Value::as_u64).unwrap_or(0);
        Ok(Box::new(Writer(LogFile::open(&run.dir.join("log.txt"), len)?)))
    }
}

struct Writer(LogFile);

impl Writer {
    /// Line ends are escaped, so that logged text cannot pass for an entry.
    fn line(&mut self, text: &str) -> Result<()> {
        let (time, text) = (
            humantime::format_rfc3339_millis(SystemTime::now()),
            console::escape_controls(text, &[]),
        );
        self.0.append(format!("{time} {text}\n").as_bytes())
    }
}

impl LogWriter for Writer {
    fn log_metrics(&mut self, row: &LogRow) -> Result<()> {
        let metrics: Vec<_> = row
            .metrics
            .iter()
            .map(|(name, value)| format!("{name}={}", console::number(*value)))
            .collect();
        self.line(&format!("epoch={} step={} {}", row.epoch, row.step, metrics.join(" ")))
    }

    fn log_media(&mut self, name: &str, step: usize, media: &Media) -> Result<()> {
        let Media::Text(text) = media else { return Ok(()) };
        self.line(&format!("step={step} {name}: {text}"))
    }

    fn flush(&mut self) -> Result<Value> {
        self.0.write_out().map(Value::from)
    }
}
