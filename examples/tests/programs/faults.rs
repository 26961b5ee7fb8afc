//! At each of its file operations in turn a run fails, is killed or loses a folder, by the library in `faults.c`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::weights::Pretrained;

use crate::finetuning::{TEXTS, stocked};
use crate::support::*;

const RECIPE: &str = "--model.pretrained=distilbert --data.file=reviews.csv --data.batch_size=4 --trainer.threads=1 \
    --resume=last --scheduler.type=constant --trainer.val_check_interval=1 --trainer.num_sanity_val_steps=0 \
    --checkpoint.monitor=val_loss --checkpoint.save_top_k=2 --checkpoint.dirpath=saved";
const RUN_FOLDER: &str = "lightning_logs/version_0";

/// A program, and the folder that it starts in.
struct Scene {
    library: PathBuf,
    before: Folder,
    arguments: String,
    /// The files and folders that must be either as they were, or as an unbroken run leaves them.
    outputs: &'static [&'static str],
}

impl Scene {
    /// After two updates, and with an older export that differs in every file that it can.
    fn new(arguments: &str, outputs: &'static [&'static str]) -> Self {
        let before = stocked();
        let library = before.path("faults.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/faults.c");
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", source, "-ldl", "-o"]).arg(&library);
        assert!(compiler.status().unwrap().success());

        fs::write(before.path("stars.csv"), "text,label\nfine,3\nbad,1\ngood,2\n").unwrap();
        let older = "--model.pretrained=distilbert --data.file=stars.csv --trainer.root_dir=older";
        before.run_program(
            TEXTS,
            &format!("{older} --export=tuned --summary=summary.json"),
            0,
            &[],
        );
        for file in ["predictions.csv", "predictions.safetensors"] {
            let predict = "predict --model.pretrained=tuned --data.file=stars.csv";
            before.run_program(TEXTS, &format!("{predict} --predictions={file}"), 0, &[]);
        }
        fs::remove_dir_all(before.path("older")).unwrap();
        fs::write(before.path("tuned/README.md"), "The user's own.").unwrap();
        before.run_program(TEXTS, &format!("{RECIPE} --trainer.max_steps=2"), 0, &[]);
        Self { library, before, arguments: arguments.into(), outputs }
    }

    fn command(&self, folder: &Folder) -> Command {
        let mut command = folder.command(TEXTS, &self.arguments);
        command.env("LD_PRELOAD", &self.library);
        command
    }

    fn finish(&self, folder: &Folder) {
        Running::start(&mut self.command(folder)).expect(0, &[]);
    }

    fn outputs_in(&self, folder: &Folder) -> Vec<Files> {
        self.outputs.iter().map(|name| files_at(&folder.path(name))).collect()
    }

    /// Returns the number of operations. After each spoilt run, `inspect` sees what it has left, and
    /// then the same command must end as an unbroken run does.
    fn spoil_each_operation(&self, kind: &str, inspect: impl Fn(&Spoilt)) -> usize {
        let unbroken = self.before.copy();
        self.finish(&unbroken);
        let old = self.outputs_in(&self.before);
        let new = self.outputs_in(&unbroken);
        let earlier = Saved::in_folder(&self.before);
        for number in 1.. {
            let folder = self.before.copy();
            let mut command = self.command(&folder);
            command.env("FAULT_KIND", kind).env("FAULT_AT", number.to_string());
            let ending = Running::start(&mut command).output();
            let said = String::from_utf8_lossy(&ending.stderr);
            if !said.contains("injected a fault") {
                return number - 1;
            }
            let context = format!("{kind} at operation {number}, with {}:\n{said}", ending.status);
            assert!(!said.contains("panicked"), "{context}");
            let is_whole =
                self.outputs_in(&folder).into_iter().enumerate().all(|(index, found)| {
                    found == new[index] || (!ending.status.success() && found == old[index])
                });
            inspect(&Spoilt {
                folder: &folder,
                status: ending.status,
                said: &said,
                is_whole,
                context: &context,
            });
            let saved = Saved::in_folder(&folder);
            assert!(saved.newest_step >= earlier.newest_step, "{context}");
            assert!(saved.best_loss <= earlier.best_loss, "{context}");

            self.finish(&folder);
            assert!(self.outputs_in(&folder) == new, "{context}");
            assert_eq!(Saved::in_folder(&folder), Saved::in_folder(&unbroken), "{context}");
            // A run whose own folder is gone when it starts goes on in a new one.
            if kind == RUN_FOLDER && folder.path("lightning_logs/version_1").exists() {
                continue;
            }
            assert_eq!(lasting_names(&folder), lasting_names(&unbroken), "{context}");
            assert_eq!(folder.column("val_loss"), unbroken.column("val_loss"), "{context}");
        }
        unreachable!()
    }
}

/// A run that has met a fault.
struct Spoilt<'a> {
    folder: &'a Folder,
    status: ExitStatus,
    said: &'a str,
    /// Whether each output is as an unbroken run leaves it or, after a failure, as it was.
    is_whole: bool,
    context: &'a str,
}

fn assert_whole(run: &Spoilt) {
    assert!(run.is_whole, "{}", run.context);
}

/// Without TensorBoard's files, of which each start of a run adds one that is named after the time.
fn lasting_names(folder: &Folder) -> Vec<String> {
    let mut names = folder.names();
    names.retain(|name| !name.contains("events.out.tfevents"));
    names
}

type Files = BTreeMap<PathBuf, Vec<u8>>;

fn files_at(root: &Path) -> Files {
    let paths = walkdir::WalkDir::new(root).into_iter().map(|entry| entry.unwrap().into_path());
    let read = |path: PathBuf| (path.strip_prefix(root).unwrap().into(), fs::read(path).unwrap());
    // These are left for the next run to tidy away.
    let is_partial = |path: &PathBuf| path.to_string_lossy().contains("/.partial-");
    paths.filter(|path| path.is_file() && !is_partial(path)).map(read).collect()
}

/// What the checkpoints hold, all of which must be whole.
#[derive(Debug, PartialEq)]
struct Saved {
    newest_step: usize,
    best_loss: f64,
}

impl Saved {
    fn in_folder(folder: &Folder) -> Self {
        let mut saved = Self { newest_step: 0, best_loss: f64::INFINITY };
        for name in folder.names().iter().filter(|name| name.ends_with(".ckpt")) {
            let checkpoint = Checkpoint::read(folder.path(name)).unwrap();
            saved.newest_step = saved.newest_step.max(checkpoint.global_step());
            saved.best_loss = saved.best_loss.min(checkpoint.metrics()["val_loss"]);
        }
        saved
    }
}

fn fitting() -> Scene {
    let arguments = format!("{RECIPE} --trainer.max_steps=4 --export=tuned --export_from=best");
    Scene::new(&arguments, &["tuned"])
}

#[test]
fn a_kill_while_saving_ranking_or_exporting_loses_nothing() {
    assert!(fitting().spoil_each_operation("kill", assert_whole) > 50);
}

#[test]
fn a_failure_while_saving_ranking_or_exporting_loses_nothing() {
    assert!(fitting().spoil_each_operation("fail", assert_whole) > 50);
}

#[test]
fn a_kill_or_a_failure_while_predicting_loses_nothing() {
    for outputs in [&["predictions.csv"], &["predictions.safetensors"]] {
        let model = "--model.pretrained=tuned --data.file=reviews.csv";
        let scene = Scene::new(&format!("predict {model} --predictions={}", outputs[0]), outputs);
        for kind in ["kill", "fail"] {
            assert!(scene.spoil_each_operation(kind, assert_whole) > 3);
        }
    }
}

#[test]
fn a_folder_that_becomes_a_file_is_named_and_loses_nothing() {
    let scene = fitting();
    for name in ["saved", "tuned", "lightning_logs", RUN_FOLDER] {
        let operations = scene.spoil_each_operation(name, |run| {
            let is_named = matches!(run.status.code(), Some(1 | 2)) && run.said.contains(name);
            assert!(run.status.success() || is_named, "{}", run.context);
            assert!(run.folder.path(name).is_file(), "{}", run.context);
            fs::remove_file(run.folder.path(name)).unwrap();
            fs::rename(run.folder.path("aside"), run.folder.path(name)).unwrap();
        });
        assert!(operations > 50);
    }
}

#[test]
fn an_export_into_a_folder_that_cannot_be_swapped_never_loads_as_a_mixture() {
    let scene = Scene::new(&format!("{RECIPE} --trainer.max_steps=2 --export=tuned"), &["tuned"]);
    fs::create_dir(scene.before.path("tuned/.git")).unwrap();
    for kind in ["kill", "fail"] {
        let refusals = std::cell::Cell::new(0);
        scene.spoil_each_operation(kind, |run| {
            if run.is_whole {
                return;
            }
            let predict = "predict --model.pretrained=tuned --data.file=reviews.csv";
            run.folder.run_program(TEXTS, predict, 1, &["was stopped", ".incoming"]);
            refusals.set(refusals.get() + 1);
            // Other programs do not look for that folder. They find the old files, or no weights.
            let tensors =
                Pretrained::open(run.folder.path("tuned/model.safetensors")).unwrap().names();
            let mut files = files_at(&run.folder.path("tuned"));
            files.retain(|name, _| !name.starts_with(".incoming"));
            let is_old = files == files_at(&scene.before.path("tuned"));
            assert!(is_old || tensors.is_err(), "{}", run.context);
        });
        assert!(refusals.get() > 4);
    }
}

#[test]
fn the_next_run_removes_what_a_kill_during_the_first_save_has_left() {
    let scene = fitting();
    let arguments = format!("{SMALL} --trainer.max_steps=1 --resume=last");
    let has_partial =
        |folder: &Folder| folder.names().iter().any(|name| name.contains(".partial-"));
    let mut leftovers = 0;
    for number in 1.. {
        let folder = Folder::new();
        let mut command = folder.command(FASHION_MNIST, &arguments);
        command.env("LD_PRELOAD", &scene.library).env("FAULT_KIND", "kill");
        if Running::start(command.env("FAULT_AT", number.to_string())).status() == Some(0) {
            break;
        }
        if has_partial(&folder) {
            leftovers += 1;
            folder.run(&arguments, 0, &[]);
            assert!(!has_partial(&folder), "{:?}", folder.names());
        }
    }
    assert!(leftovers > 5);
}
