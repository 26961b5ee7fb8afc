//! A run says what it has read, and which of its settings do nothing.

use std::fs;

use crate::finetuning::{IMAGES, SMALL_IMAGES};
use crate::interruptions::{send, wait_until};
use crate::support::*;

#[test]
fn a_setting_without_effect_gets_a_warning() {
    let cases = [
        ("--fresh_layers=[fc]", "fresh_layers has no effect"),
        ("--unused_weights=[fc]", "unused_weights has no effect"),
        ("--strategy.min_shard_elements=9", "min_shard_elements has no effect"),
        ("--checkpoint.mode=max", "checkpoint.mode has no effect"),
        ("--trainer.gradient_clip_algorithm=value", "gradient_clip_algorithm has no effect"),
        (
            "--weight_decay_scheduler.type=cosine --optimizer.weight_decay=0",
            "weight_decay_scheduler has no effect",
        ),
        ("--trainer.callbacks+=gradual_unfreezing", "gradual_unfreezing has no effect"),
        ("--checkpoint.filename=a{val_los}", "\"val_los\", but no such metric"),
    ];
    for (flags, warning) in cases {
        Folder::new().run(&format!("{SMALL} --trainer.max_steps=1 {flags}"), 0, &[warning]);
    }
    let folder = Folder::new();
    let plain =
        folder.command(FASHION_MNIST, &format!("{SMALL} --trainer.max_steps=1")).output().unwrap();
    assert!(!String::from_utf8_lossy(&plain.stderr).contains("warning"), "{plain:?}");
    folder.run("validate --data.sample --resume=best", 2, &["had no checkpoint.monitor"]);
}

#[test]
fn a_run_is_told_that_its_schedule_is_stretched() {
    let folder = Folder::new();
    let arguments =
        format!("{SMALL} --resume=last --scheduler.type=cosine --trainer.limit_train_batches=4");
    folder.run(&format!("{arguments} --trainer.max_epochs=1"), 0, &[]);
    folder.run(
        &format!("{arguments} --trainer.max_epochs=2"),
        0,
        &["stretched from 1 to 2 updates"],
    );
}

#[test]
fn a_run_says_what_it_read_and_what_it_passed_over() {
    let folder = Folder::with_pictures();
    for name in ["dark/a.HEIC", "light/b.heic", "light/notes.txt", "light/.DS_Store"] {
        fs::write(folder.path("pictures").join(name), "").unwrap();
    }
    let parts = [
        "Training on 8 of 9 samples, validating on 3 samples; 2 classes: dark, light",
        "passed over 3 of the 15 files in \"pictures\": 2 .heic, 1 .txt",
    ];
    folder.run_program(
        IMAGES,
        &format!("{SMALL_IMAGES} --data.val_fraction=0.25 --trainer.max_steps=1"),
        0,
        &parts,
    );
}

#[test]
fn a_log_folder_that_is_deleted_is_missed() {
    let folder = Folder::new();
    let running =
        folder.start(&format!("{SMALL} --trainer.max_epochs=-1 --checkpoint.every_n_epochs=0"));
    // A new column would have the file rewritten, which is an error once its folder is gone.
    wait_until(|| folder.read("lightning_logs/version_0/metrics.csv").contains("\n2,"));
    fs::rename(folder.path("lightning_logs"), folder.path("trash")).unwrap();
    send("TERM", running.id());
    running.expect(143, &["metrics.csv", "has been deleted or moved", "after saving"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_tensor_beyond_the_memory_limit_is_named() {
    let run_within = |gibibytes: usize, flags: &str, parts: &[&str]| {
        let folder = Folder::new();
        let script = format!("ulimit -v {}; exec \"$0\" \"$@\"", gibibytes << 20);
        let mut limited = folder.command("sh", "-c");
        limited.args([&script, FASHION_MNIST]);
        limited.args(["--data.sample", "--strategy.type=single_device", "--trainer.threads=2"]);
        Running::start(limited.args(flags.split_whitespace())).expect(1, parts);
    };
    let result = ["conv2d", "[4000, 26, 26, 512]", "5.54 GB"];
    run_within(4, "--model.channels=512 --data.batch_size=4000", &result);
    let parameter = ["fc2.weight", "[16384, 16384]", "1.07 GB"];
    run_within(2, "--model.arch=mlp --model.hidden=16384", &parameter);
}
