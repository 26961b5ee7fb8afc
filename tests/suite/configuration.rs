//! Flags and files, and users' own kinds of component in them.

use std::sync::Arc;

use candle_lightning::cli::{Cli, Command};
use candle_lightning::data::FileSet;
use candle_lightning::loggers::{LogRow, LogWriter, Logger, RunInfo};
use candle_lightning::nn::Gradients;
use candle_lightning::optim::{Optimizer, Shard, UpdateStep};
use candle_lightning::prelude::*;
use candle_lightning::strategy::{
    Batching, Collective, Executor, Instances, Outcome, Setup, Strategy, Task,
};
use candle_lightning::{Callback, console, typetag};
use candle_lightning_examples::fashion_mnist::FashionMnist;
use candle_lightning_examples::models::{Classifier, Gan};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::support::*;

/// The configuration after a file with this content, and then these flags.
pub fn resolve(file: impl AsRef<[u8]>, flags: &str) -> Result<Value> {
    let dir = temp_dir();
    let path = dir.path().join("run.yaml");
    std::fs::write(&path, file).unwrap();
    let arguments =
        ["--config", path.to_str().unwrap()].into_iter().chain(flags.split_whitespace());
    Cli::<Classifier, FashionMnist>::new(Trainer::builder()).parse(arguments)?.config()
}

#[test]
fn files_as_people_type_them_read_alike() -> Result<()> {
    let expected = resolve(
        "",
        "--optimizer.lr 0.002 --optimizer.eps=0.002 --trainer.max_steps=1000 --data.dir=2024 --data.shuffle=false",
    )?;
    assert_eq!(
        [&expected["optimizer"]["lr"], &expected["trainer"]["max_steps"], &expected["data"]["dir"]],
        [&json!(0.002), &json!(1000), &json!("2024")]
    );
    let plain = "optimizer:\n  lr: 2e-3\n  eps: .002\ntrainer:\n  max_steps: 1000\ndata:\n  dir: 2024\n  shuffle: false\n";
    let variants = [
        plain.as_bytes().to_vec(),
        format!("\u{feff}---\n# A run\n{plain}").replace("1000", "1_000  # updates").replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        b"x-small: &small 2E-3\noptimizer: {lr: *small, eps: *small}\ntrainer.max_steps: 1e3\nmodel:\ndata: {dir: '2024', shuffle: No}".to_vec(),
        b"{\n\t\"optimizer\": {\"lr\": \"2e-3\", \"eps\": 2e-3},\n\t\"trainer\": {\"max_steps\": 1000.0},\n\t\"data\": {\"dir\": \"2024\", \"shuffle\": false}\n}".to_vec(),
    ];
    for variant in variants {
        assert_eq!(resolve(&variant, "")?, expected, "{}", String::from_utf8_lossy(&variant));
    }
    Ok(())
}

#[test]
fn the_manuals_file_is_read() -> Result<()> {
    let yaml = include_str!("../../docs/configuration.md")
        .split("```yaml")
        .nth(1)
        .and_then(|rest| rest.split("```").next());
    assert_eq!(resolve(yaml.unwrap(), "")?["trainer"]["callbacks"][1]["monitor"], "val_loss");
    Ok(())
}

#[test]
fn later_values_win_and_a_new_type_resets_its_section() -> Result<()> {
    let file = "strategy:\n  gradient_accumulation: 3\n  type: ipu\n  replicas: 2\ntrainer:\n  callbacks: [timer]";
    let config = resolve(
        file,
        "--strategy.type=ipu --strategy.replicas=4 --trainer.callbacks+=early_stopping --trainer.callbacks.1.patience=7",
    )?;
    assert_eq!(
        [
            &config["strategy"]["gradient_accumulation"],
            &config["strategy"]["replicas"],
            &config["trainer"]["callbacks"][1]["patience"]
        ],
        [3, 4, 7]
    );
    assert_eq!(
        resolve(file, "--strategy.type=single_device")?["strategy"],
        json!({ "type": "single_device", "gradient_accumulation": 1, "device_iterations": 1, "recompute": false })
    );

    let gan = Cli::<Gan, FashionMnist>::new(Trainer::builder()).parse([
        "test",
        "--optimizer.lr=0.5",
        "--optimizers.1.optimizer.lr=0.25",
    ])?;
    let rate =
        |index: usize| gan.config().unwrap()["optimizers"][index]["optimizer"]["lr"].as_f64();
    assert_eq!((gan.command, rate(0), rate(1)), (Command::Test, Some(0.5), Some(0.25)));
    Ok(())
}

#[test]
fn mistakes_get_their_file_key_and_line() {
    let cases: [(&str, &str, &[&str]); 11] = [
        (
            "trainer:\n  seed: 1\n  max_epoch: 3",
            "",
            &["run.yaml", "line 3", "trainer.max_epoch", "did you mean trainer.max_epochs?"],
        ),
        ("\ndata:\n  batch_size: many", "", &["run.yaml", "line 3", "data.batch_size", "many"]),
        (
            "trainer:\n  callbacks:\n    - timer\n    - type: early_stoping",
            "",
            &["line 4", "early_stoping", "early_stopping"],
        ),
        ("trainer:\n  seed: [1\n", "", &["run.yaml", "not valid YAML", "line"]),
        ("trainer:\n  seed: 1\n  seed: 2", "", &["run.yaml", "seed", "line 3"]),
        ("", "--optimiser.lr=1", &["--optimiser.lr=1", "did you mean optimizer.lr?"]),
        ("", "--strategy.strict", &["strategy.strict", "single_device"]),
        ("", "--trainer.accumulate_grad_batches=2", &["strategy.gradient_accumulation"]),
        ("", "--data.batch_size=-1", &["data.batch_size", "-1"]),
        ("", "--trainer.limit_val_batches=1.5", &["trainer.limit_val_batches", "1.5"]),
        ("", "fitt", &["did you mean fit?"]),
    ];
    for (file, flags, parts) in cases {
        assert_eq!(assert_fails(resolve(file, flags), parts).exit_code(), 2);
    }
}

#[test]
fn a_mistake_is_traced_to_its_own_key() {
    let cases: [(&str, &str, &[&str]); 6] = [
        ("", "--fresh_layers=[a,[b]]", &["bad value for fresh_layers.1"]),
        ("", "--optimizer=adamm", &["optimizer.type", "adamm", "adamw"]),
        ("strategy:\n  type: backwards", "", &["line 2", "incomplete", "batches"]),
        (
            "strategy:\n  type: backwards\n  batches: many",
            "",
            &["line 3", "bad value for strategy.batches"],
        ),
        // Until the strategy is complete, serde does not get as far as the checkpoint.
        (
            "strategy: backwards\ncheckpoint:\n  monitor: [1]",
            "--strategy.batches=2",
            &["line 3", "bad value for checkpoint.monitor"],
        ),
        (
            "strategy: backwards\ncheckpoint:\n  monitr: loss",
            "--strategy.batches=2",
            &["line 3", "unknown key checkpoint.monitr"],
        ),
    ];
    for (file, flags, parts) in cases {
        assert_eq!(assert_fails(resolve(file, flags), parts).exit_code(), 2);
    }
    let latin1 = assert_fails(resolve(b"data:\n  dir: caf\xe9", ""), &["line 2", "not UTF-8"]);
    assert_eq!(latin1.exit_code(), 2);
}

/// A rank whose peers never hear from it.
pub struct Rank(pub usize);

impl Collective for Rank {
    fn rank(&self) -> usize {
        self.0
    }

    fn machines(&self) -> &[usize] {
        &[0, 0]
    }

    fn gather(&self, _: &[u8]) -> Result<Vec<Vec<u8>>> {
        unreachable!()
    }

    fn broadcast(&self, _: &mut Vec<u8>) -> Result<()> {
        unreachable!()
    }

    fn abort(&self, _: u8) -> ! {
        unreachable!()
    }
}

struct FilteringLogger(log::LevelFilter);

impl log::Log for FilteringLogger {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.level() <= self.0
    }

    fn log(&self, record: &log::Record) {
        eprintln!("[{} {}] {}", record.level(), record.target(), record.args());
    }

    fn flush(&self) {}
}

/// The logger and the rank belong to a process, so this runs itself again for each case.
#[test]
fn messages_go_to_a_logger_or_else_to_standard_error() {
    if let Ok(rank) = std::env::var("TEST_RANK") {
        if let Ok(rank) = rank.parse() {
            Instances::new(Arc::new(Rank(rank)));
        }
        if let Ok(level) = std::env::var("TEST_LOG_LEVEL").unwrap().parse() {
            log::set_logger(Box::leak(Box::new(FilteringLogger(level)))).unwrap();
            log::set_max_level(level);
        }
        console::info("saved\x1b");
        console::warn("mine");
        console::warn_on_first_rank("ours");
        console::error(&Error::other("failed"));
        return;
    }
    let messages = |rank: &str, level: &str| {
        let output = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["messages_go_to_a_logger", "--nocapture"])
            .env("TEST_RANK", rank)
            .env("TEST_LOG_LEVEL", level)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    assert_eq!(
        messages("none", "none"),
        "saved\\u{1b}\nwarning: mine\nwarning: ours\nerror: failed\n"
    );
    assert_eq!(
        messages("0", "none"),
        "saved\\u{1b}\nwarning: mine\nwarning: ours\nerror on rank 0: failed\n"
    );
    assert_eq!(messages("1", "none"), "warning on rank 1: mine\nerror on rank 1: failed\n");
    assert_eq!(
        messages("none", "info"),
        "[INFO candle_lightning] saved\\u{1b}\n[WARN candle_lightning] mine\n\
         [WARN candle_lightning] ours\n[ERROR candle_lightning] failed\n"
    );
    assert_eq!(
        messages("1", "info"),
        "[WARN candle_lightning] rank 1: mine\n[ERROR candle_lightning] rank 1: failed\n"
    );
    assert_eq!(messages("none", "error"), "[ERROR candle_lightning] failed\n");
    assert_eq!(messages("none", "off"), "error: failed\n");
}

/// Runs each update's micro batches from the last to the first, each as a replica.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Backwards {
    batches: usize,
}

#[typetag::serde(name = "backwards")]
impl Strategy for Backwards {
    fn batching(&self) -> Result<Batching> {
        Batching::new(1, self.batches)
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        Ok(Box::new(Reversed([Gradients::new(setup.parameters)?])))
    }
}

struct Reversed([Gradients; 1]);

impl Executor for Reversed {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        let tasks: Vec<_> = tasks.collect();
        let outcomes: Vec<_> = tasks.into_iter().rev().map(|task| task.run(&self.0[0])).collect();
        outcomes.into_iter().rev().collect()
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        &mut self.0
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SignDescent {
    lr: f64,
}

#[typetag::serde(name = "sign_descent")]
impl Optimizer for SignDescent {
    fn base_lr(&self) -> f64 {
        self.lr
    }

    fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
        shard
            .weights
            .iter_mut()
            .zip(&*shard.gradient)
            .for_each(|(weight, gradient)| *weight -= step.lr as f32 * gradient.signum());
        None
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct LogWeight {
    name: String,
}

#[typetag::serde(name = "log_weight")]
impl Callback for LogWeight {
    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        run.log(&self.name, flat_parameters(run.store())[0])
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Lines {
    file: String,
}

#[typetag::serde(name = "lines")]
impl Logger for Lines {
    fn open(&self, run: &RunInfo) -> Result<Box<dyn LogWriter>> {
        Ok(Box::new(LineWriter(
            std::fs::File::create(run.dir.join(&self.file)).map_err(Error::other)?,
        )))
    }
}

struct LineWriter(std::fs::File);

impl LogWriter for LineWriter {
    fn log_metrics(&mut self, row: &LogRow) -> Result<()> {
        std::io::Write::write_all(&mut self.0, format!("{:?}\n", row.metrics).as_bytes())
            .map_err(Error::other)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Sixes {}

impl DataModule for Sixes {
    type Batch = Tensor;

    fn train_dataloader(&self) -> Result<DataLoader<Tensor>> {
        Ok(numbers([6; 6], 1))
    }
}

#[test]
fn users_own_components_load_from_yaml() -> Result<()> {
    let root = temp_dir();
    let path = root.path().join("own.yaml");
    let yaml = "
strategy: {type: backwards, batches: 3}
optimizer: {type: sign_descent, lr: 0.25}
trainer:
  callbacks:
    - type: log_weight
      name: w
  loggers:
    - {type: lines, file: rows.txt}
";
    std::fs::write(&path, yaml).unwrap();
    Cli::<Probe, Sixes>::new(writing_to(root.path()))
        .parse(["--config".as_ref(), path.as_os_str()])?
        .run()?;
    let recorded = version(&root, 0).join("config.yaml");
    Cli::<Probe, Sixes>::new(Trainer::builder())
        .parse(["--config".as_ref(), recorded.as_os_str()])?
        .run()?;
    for run in [0, 1] {
        assert_eq!(
            std::fs::read_to_string(version(&root, run).join("rows.txt")).unwrap(),
            "[(\"w\", -0.25)]\n[(\"w\", -0.5)]\n"
        );
    }
    Ok(())
}

/// Its dataset has no hash of its own.
#[derive(Default, Serialize, Deserialize)]
struct Shards {
    file: Option<FileSet>,
    notes: Option<String>,
}

impl DataModule for Shards {
    type Batch = Tensor;

    fn train_dataloader(&self) -> Result<DataLoader<Tensor>> {
        Ok(numbers([1, 2], 1))
    }
}

#[test]
fn flags_for_a_set_of_files_add_up_and_replace_a_configurations() -> Result<()> {
    let data = |flags: &str| {
        let cli = Cli::<Probe, Shards>::new(Trainer::builder()).preset("p", "data: {file: [p, q]}");
        Ok::<_, Error>(cli.parse(flags.split(' '))?.config()?["data"].take())
    };
    let cases = [
        ("--data.file=2024", json!("2024")),
        ("--data.file=a --data.file 1 --data.file=[b,c]", json!(["a", "1", "b", "c"])),
        ("--config p", json!(["p", "q"])),
        ("--config p --data.file=a", json!("a")),
        ("--config p --data.file+=a", json!(["p", "q", "a"])),
        ("--data.file=a --config p --data.file=b --data.file=c", json!(["b", "c"])),
        ("--data.file=a --data.file=null --data.file=b", json!("b")),
    ];
    for (flags, expected) in cases {
        assert_eq!(data(flags)?["file"], expected, "{flags}");
    }
    assert_eq!(data("--data.notes=a --data.notes=b")?["notes"], "b");
    assert_fails(data("--data.file"), &["data.file", "a pattern or a list"]);
    Ok(())
}

#[test]
fn a_resume_knows_a_set_of_files_by_their_content() -> Result<()> {
    let root = temp_dir();
    for (folder, last) in [("first", "2"), ("copy", "2"), ("other", "3")] {
        let folder = root.path().join(folder);
        std::fs::create_dir(&folder).unwrap();
        std::fs::write(folder.join("a.txt"), "1").unwrap();
        std::fs::write(folder.join("b.txt"), last).unwrap();
    }
    let run_folder = |files: &str, epochs: usize| {
        let flags = [
            format!("--data.file={}", root.path().join(files).display()),
            format!("--trainer.max_epochs={epochs}"),
        ];
        let cli = Cli::<Probe, Shards>::new(writing_to(root.path()).resume("last"));
        Ok::<_, Error>(cli.parse(flags)?.run()?.unwrap().log_dir.unwrap())
    };
    assert_eq!(run_folder("first", 1)?, version(&root, 0));
    assert_eq!(run_folder("copy/*.txt", 2)?, version(&root, 0));
    assert_eq!(run_folder("other", 3)?, version(&root, 1));
    Ok(())
}

/// Its keys have the names of local ones, and decide what is learned.
#[derive(Default, Serialize, Deserialize)]
struct Sizes {
    file: String,
    mode: String,
}

impl DataModule for Sizes {
    type Batch = Tensor;

    fn train_dataloader(&self) -> Result<DataLoader<Tensor>> {
        let size = std::fs::read(&self.file).unwrap()[0].into();
        Ok(numbers([size, self.mode.len() as u32], 1))
    }
}

#[test]
fn a_resume_notices_a_users_own_file_and_mode() -> Result<()> {
    let root = temp_dir();
    for (name, content) in [("first", "1"), ("copy", "1"), ("other", "2")] {
        std::fs::write(root.path().join(name), content).unwrap();
    }
    let run_folder = |file: &str, mode: &str, epochs: usize| {
        let flags = [
            format!("--data.file={}", root.path().join(file).display()),
            format!("--data.mode={mode}"),
            format!("--trainer.max_epochs={epochs}"),
        ];
        let cli = Cli::<Probe, Sizes>::new(writing_to(root.path()).resume("last"));
        Ok::<_, Error>(cli.parse(flags)?.run()?.unwrap().log_dir.unwrap())
    };
    assert_eq!(run_folder("first", "fine", 1)?, version(&root, 0));
    assert_eq!(run_folder("copy", "fine", 2)?, version(&root, 0));
    assert_eq!(run_folder("other", "fine", 3)?, version(&root, 1));
    assert_eq!(run_folder("other", "coarse", 4)?, version(&root, 2));
    Ok(())
}
