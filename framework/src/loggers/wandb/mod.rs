mod records;

use std::time::{SystemTime, UNIX_EPOCH};

use records::{Exit, History, Integer, Item, Items, Record};
use serde_json::Value;

use super::log_file::LogFile;
use super::{LogRow, LogWriter, Logger, RunInfo};
use crate::settings;
use crate::{Error, Result, console, ensure_config, json};

settings! {
    /// An offline Weights & Biases run with the configuration and the metrics, to upload with
    /// `wandb sync`. It never touches the network. Its type is `wandb`.
    pub struct WandbLogger {
        /// The project.
        project: String => impl Into<String> = "lightning_logs".into(),
        /// The run's name; by default that of its folder.
        name: Option<String> => &str = None,
        /// The user or team; by default whoever uploads it.
        entity: Option<String> => &str = None,
    }
}

impl WandbLogger {
    /// Logs to `project`.
    pub fn new(project: impl Into<String>) -> Self {
        Self::default().project(project)
    }
}

#[typetag::serde(name = "wandb")]
impl Logger for WandbLogger {
    fn open(&self, run: &RunInfo) -> Result<Box<dyn LogWriter>> {
        const FORBIDDEN: [char; 6] = ['/', '\\', '#', '?', '%', ':'];
        let is_valid = (1..=128).contains(&self.project.len()) && !self.project.contains(FORBIDDEN);
        ensure_config!(
            is_valid,
            "a W&B project has 1 to 128 characters and none of {FORBIDDEN:?}, got {:?}",
            self.project
        );
        let dir = run.dir.join("wandb").join(format!("offline-run-{}", run.id));
        std::fs::create_dir_all(&dir).map_err(Error::io("create", &dir))?;
        let (len, records, rows) =
            run.resumed.map(json::from_value).transpose()?.unwrap_or_default();
        let file = LogFile::open(&dir.join(format!("run-{}.wandb", run.id)), len)?;
        let mut writer = Writer { file, records, rows };
        if writer.file.len() == 0 {
            let config = json::leaves(run.config)
                .into_iter()
                .map(|(key, value)| Item { key, json: value.to_string() });
            let folder = || run.dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let record = records::Run {
                id: run.id.to_owned(),
                entity: self.entity.clone().unwrap_or_default(),
                project: self.project.clone(),
                config: Some(Items { items: config.collect() }),
                name: self.name.clone().unwrap_or_else(folder),
                start_time: Some(Integer { value: now() as i64 }),
            };
            writer.file.append(records::FILE_HEADER)?;
            writer.write(Record { run: Some(record), ..Record::default() })?;
        }
        console::info(format_args!("To upload this run, give `wandb sync` the folder {dir:?}"));
        Ok(Box::new(writer))
    }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

struct Writer {
    file: LogFile,
    records: i64,
    /// W&B's own step, which must grow with every row; ours is `trainer/global_step`.
    rows: i64,
}

impl Writer {
    fn write(&mut self, record: Record) -> Result<()> {
        self.records += 1;
        self.file
            .append(&records::frame(&Record { number: self.records, ..record }, self.file.len()))
    }
}

impl LogWriter for Writer {
    fn log_metrics(&mut self, row: &LogRow) -> Result<()> {
        let own = [
            ("trainer/global_step", row.step as f64),
            ("epoch", row.epoch as f64),
            ("_step", self.rows as f64),
            ("_timestamp", now()),
        ];
        let metrics = row.metrics.iter().map(|(name, value)| (name.as_str(), *value)).chain(own);
        // W&B's JSON has JavaScript's names for what is not finite.
        let items = metrics.map(|(key, value)| Item {
            key: key.into(),
            json: value.to_string().replace("inf", "Infinity"),
        });
        let history = History { items: items.collect(), step: Some(Integer { value: self.rows }) };
        self.rows += 1;
        let summary = Items { items: history.items.clone() };
        self.write(Record { history: Some(history), ..Record::default() })?;
        self.write(Record { summary: Some(summary), ..Record::default() })
    }

    fn flush(&mut self) -> Result<Value> {
        json::to_value(&(self.file.write_out()?, self.records, self.rows))
    }

    fn close(&mut self, exit_code: u8) -> Result<()> {
        self.write(Record { exit: Some(Exit { code: exit_code.into() }), ..Record::default() })?;
        self.flush().map(drop)
    }
}
