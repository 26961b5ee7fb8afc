//! Stops, signals, kills and full disks lose nothing.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use candle_lightning::checkpoint::Checkpoint;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use signal_hook::consts::SIGHUP;

use crate::support::*;

/// Everything that has state or draws random numbers.
const BUSY: &str = "--model.dropout=0.2 --data.augment --data.batch_size=3 --data.workers=2 --resume=last --scheduler.type=cosine --scheduler.warmup_steps=2";
const STRATEGIES: [&str; 5] = [
    "--strategy.replicas=1 --strategy.gradient_accumulation=4 --strategy.ipus_per_replica=2 --trainer.precision=16.16 --trainer.stochastic_rounding",
    "--strategy.type=single_device --strategy.gradient_accumulation=4",
    "--strategy.type=data_parallel --strategy.replicas=2 --strategy.gradient_accumulation=2",
    "--strategy.replicas=2 --strategy.gradient_accumulation=2 --strategy.device_iterations=3",
    "--strategy.replicas=2 --strategy.gradient_accumulation=2 --strategy.device_iterations=2 --strategy.strict",
];
const ENDLESS: &str = "--trainer.max_epochs=-1 --resume=last";

pub fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn send(signal: &str, process: u32) {
    let kill = Command::new("sh").args(["-c", &format!("kill -{signal} {process}")]).status();
    assert!(kill.unwrap().success());
}

pub fn wait_for_training(folder: &Folder) {
    wait_until(|| folder.read("lightning_logs/version_0/metrics.csv").contains("train_loss"));
}

/// An epoch has four or five updates, so the stops include the ends of epochs and of calls.
#[test]
fn stopping_at_every_update_changes_nothing() {
    for strategy in STRATEGIES {
        let arguments = format!(
            "{SMALL} {BUSY} {strategy} --scheduler.total_steps=10 --trainer.max_epochs=2 --trainer.limit_train_batches=18"
        );
        let (unbroken, broken) = (Folder::new(), Folder::new());
        unbroken.run(&arguments, 0, &[]);
        for stop in 1..=10 {
            broken.run(&format!("{arguments} --trainer.max_steps={stop}"), 0, &[]);
        }
        assert!(broken.state() == unbroken.state(), "{strategy}");
        assert_eq!(broken.column("train_loss"), unbroken.column("train_loss"));
        assert!(
            unbroken.column("val_loss").iter().all(|row| broken.column("val_loss").contains(row))
        );
    }
}

#[test]
fn fifty_kills_leave_whole_checkpoints_and_the_same_result() {
    let (unbroken, killed) = (Folder::new(), Folder::new());
    let arguments = format!(
        "{SMALL} {BUSY} --scheduler.total_steps=1000 --trainer.max_epochs=-1 --trainer.limit_train_batches=30"
    );
    let delays = prop::collection::vec(0..20_000u64, 50).new_tree(&mut TestRunner::deterministic());
    for delay in delays.unwrap().current() {
        let (before, running) = (
            killed.checkpoints(),
            killed.start(&format!("{arguments} --checkpoint.every_n_steps=1")),
        );
        wait_until(|| killed.checkpoints() != before);
        std::thread::sleep(Duration::from_micros(delay));
        drop(running);
        killed.checkpoints().iter().for_each(|path| drop(Checkpoint::read(path).unwrap()));
    }
    let to_the_end =
        format!("{arguments} --trainer.max_steps={}", killed.newest().global_step() + 3);
    unbroken.run(&to_the_end, 0, &[]);
    killed.run(&to_the_end, 0, &[]);
    assert!(killed.state() == unbroken.state());
    assert_eq!(killed.column("train_loss"), unbroken.column("train_loss"));
    assert_eq!(killed.column("val_loss"), unbroken.column("val_loss"));
}

/// Lightning saves nothing, and exits with 0 or 1. The call here would last for a million updates,
/// and in the second case most of the time goes into validation.
#[test]
fn signals_save_and_stop() {
    // A child inherits that a signal is ignored, but not a handler. With one, the tests also pass under `nohup`.
    signal_hook::flag::register(SIGHUP, Arc::new(AtomicBool::new(false))).unwrap();
    for (signal, status, more) in [
        ("INT", 130, ""),
        ("HUP", 129, ""),
        ("TERM", 143, "--trainer.val_check_interval=1 --trainer.limit_val_batches=1.0"),
    ] {
        let (unbroken, stopped) = (Folder::new(), Folder::new());
        let arguments = format!(
            "{SMALL} {ENDLESS} {more} --strategy.device_iterations=1000000 --checkpoint.every_n_epochs=0"
        );
        let running = stopped.start(&arguments);
        wait_for_training(&stopped);
        send(signal, running.id());
        running.expect(status, &["after saving", ".ckpt"]);
        let to_the_end =
            format!("{arguments} --trainer.max_steps={}", stopped.newest().global_step() + 2);
        unbroken.run(&to_the_end, 0, &[]);
        stopped.run(&to_the_end, 0, &[]);
        assert!(stopped.state() == unbroken.state());
        assert_eq!(stopped.column("val_loss"), unbroken.column("val_loss"));
    }
}

#[test]
fn a_run_under_nohup_outlives_its_terminal() {
    let folder = Folder::new();
    let mut command = folder.command("nohup", "");
    command.arg(FASHION_MNIST);
    command.args(format!("{SMALL} {ENDLESS} --checkpoint.every_n_epochs=0").split_whitespace());
    let running = Running::start(&mut command);
    wait_for_training(&folder);
    send("HUP", running.id());
    send("USR1", running.id());
    wait_until(|| !folder.checkpoints().is_empty());
    send("TERM", running.id());
    running.expect(143, &["Saved", "after saving"]);
}

/// The first update here would take half a minute.
#[test]
fn a_second_signal_ends_at_once() {
    let folder = Folder::new();
    let running = folder.start("--data.sample --model.channels=1024 --strategy.gradient_accumulation=60 --trainer.limit_val_batches=0");
    wait_until(|| folder.path("lightning_logs/version_0/metrics.csv").exists());
    for signal in ["INT", "TERM"] {
        std::thread::sleep(Duration::from_millis(300));
        send(signal, running.id());
    }
    let status = running.status();
    assert!(status == Some(143) && folder.checkpoints().is_empty(), "{status:?}");
}

#[test]
fn usr1_saves_and_can_requeue_the_job() {
    let folder = Folder::new();
    let arguments = format!("{SMALL} {ENDLESS} --checkpoint.every_n_epochs=0");
    let running = folder.start(&arguments);
    wait_for_training(&folder);
    send("USR1", running.id());
    wait_until(|| !folder.checkpoints().is_empty());
    folder.run(&arguments, 1, &["another process is training"]);
    send("TERM", running.id());
    running.expect(143, &["Saved"]);

    let folder = Folder::new();
    fs::write(folder.path("scontrol"), "#!/bin/sh\necho \"$@\" > asked").unwrap();
    fs::set_permissions(folder.path("scontrol"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut command =
        folder.command(FASHION_MNIST, &format!("{arguments} --trainer.slurm_requeue"));
    let running = Running::start(command.env("PATH", folder.path("")).env("SLURM_JOB_ID", "42"));
    wait_for_training(&folder);
    send("USR1", running.id());
    running.expect(143, &["after saving"]);
    assert_eq!((folder.read("asked").as_str(), folder.checkpoints().len()), ("requeue 42\n", 1));
}

/// The program waits for its pipe to be read, which gives the test its moment.
#[test]
fn usr1_ends_no_command() {
    let folder = Folder::new();
    folder.run(&format!("{SMALL} --trainer.max_steps=1"), 0, &[]);
    assert!(Command::new("mkfifo").arg(folder.path("pipe")).status().unwrap().success());
    let running = folder.start("test --data.sample --resume=last --summary=pipe");
    wait_until(|| folder.path("lightning_logs/version_1").exists());
    send("USR1", running.id());
    assert!(folder.read("pipe").contains("test_acc"));
    running.expect(0, &[]);
}

#[test]
fn a_full_disk_or_a_damaged_file_costs_only_the_newest_checkpoint() {
    let folder = Folder::new();
    let until = |step| {
        format!("{SMALL} --resume=last --checkpoint.every_n_steps=1 --trainer.max_steps={step}")
    };
    folder.run(&until(2), 0, &[]);
    let (saved, state) = (folder.checkpoints(), folder.state());

    // A limit on the size of files fails writes as a full disk does, and needs no privilege.
    let mut limited = folder.command("sh", "-c");
    limited
        .args(["trap '' XFSZ; ulimit -f 32; exec \"$0\" \"$@\"", FASHION_MNIST])
        .args(until(3).split_whitespace());
    Running::start(&mut limited).expect(1, &["cannot write", "epoch=0-step=3.ckpt"]);
    assert_eq!(fs::read_dir(saved[0].parent().unwrap()).unwrap().count(), 2);
    assert!(folder.state() == state);

    let mut bytes = fs::read(&saved[1]).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&saved[1], bytes).unwrap();
    folder.run(&until(3), 0, &["warning", "step=2.ckpt", "checksum", "Resuming from", "step 1"]);
    assert_eq!((folder.newest().global_step(), folder.column("train_loss").len()), (3, 3));
}
