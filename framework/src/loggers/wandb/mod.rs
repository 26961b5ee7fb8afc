mod records;

use std::io::ErrorKind;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use records::{Exit, History, Integer, Item, Items, Metric, MetricOptions, Record};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::log_file::LogFile;
use super::{LogRow, LogWriter, Logger, RunInfo};
use crate::settings;
use crate::{Error, Result, console, ensure_config, json};

const STEP: &str = "trainer/global_step";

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
        // `wandb sync` would skip what is added to a run that it has marked.
        let marker = dir.join(format!("run-{}.wandb.synced", run.id));
        match std::fs::remove_file(&marker) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(Error::io("remove", &marker)(error));
            }
            _ => {}
        }
        let Position(len, records, rows, earlier_seconds) =
            run.resumed.map(json::from_value).transpose()?.unwrap_or_default();
        let file = LogFile::open(&dir.join(format!("run-{}.wandb", run.id)), len)?;
        let mut writer = Writer { file, records, rows, earlier_seconds, opened: Instant::now() };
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
        writer.chart_by_step()?;
        console::info(format_args!("To upload this run, give `wandb sync` the folder {dir:?}"));
        Ok(Box::new(writer))
    }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// The file's length, its records and its rows, and the run's seconds.
#[derive(Default, Serialize, Deserialize)]
struct Position(u64, i64, i64, #[serde(default)] f64);

struct Writer {
    file: LogFile,
    records: i64,
    /// W&B's own step, which must grow with every row; ours is `trainer/global_step`.
    rows: i64,
    /// What the run had taken before this process.
    earlier_seconds: f64,
    opened: Instant,
}

impl Writer {
    fn runtime(&self) -> f64 {
        self.earlier_seconds + self.opened.elapsed().as_secs_f64()
    }

    /// Has every chart drawn against the step, and not against the number of the row.
    fn chart_by_step(&mut self) -> Result<()> {
        let defined =
            || Metric { options: Some(MetricOptions { defined: true }), ..Metric::default() };
        let step = Metric { name: STEP.into(), ..defined() };
        let all = Metric { glob_name: "*".into(), step_metric: STEP.into(), ..defined() };
        self.write(Record { metric: Some(step), ..Record::default() })?;
        self.write(Record { metric: Some(all), ..Record::default() })
    }

    fn write(&mut self, record: Record) -> Result<()> {
        self.records += 1;
        self.file
            .append(&records::frame(&Record { number: self.records, ..record }, self.file.len()))
    }
}

impl LogWriter for Writer {
    fn log_metrics(&mut self, row: &LogRow) -> Result<()> {
        let own = [
            (STEP, row.step as f64),
            ("epoch", row.epoch as f64),
            ("_step", self.rows as f64),
            ("_timestamp", now()),
            ("_runtime", self.runtime()),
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
        json::to_value(&Position(self.file.write_out()?, self.records, self.rows, self.runtime()))
    }

    fn close(&mut self, exit_code: u8) -> Result<()> {
        let exit = Exit { code: exit_code.into(), runtime: self.runtime() as i32 };
        self.write(Record { exit: Some(exit), ..Record::default() })?;
        self.flush().map(drop)
    }
}
