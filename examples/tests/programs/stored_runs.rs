//! Run folders of earlier versions. Those of `text-classifier` have checkpoints of format 2, with no record of their batches.

use std::fs;

use crate::finetuning::{TEXTS, fixtures, stocked};
use crate::support::*;

/// The command that has made them, with two updates.
const COMMAND: &str = "--model.pretrained=distilbert --data.batch_size=2 --scheduler.type=plateau --trainer.loggers=[] \
    --trainer.max_steps=3 --resume=last";

fn with_run(name: &str) -> Folder {
    let folder = stocked();
    copy(&fixtures().join("../runs").join(name), &folder.path("lightning_logs/version_0"));
    folder
}

#[test]
fn a_stored_run_continues_in_its_folder_if_its_data_reads_the_same() {
    let folder = with_run("reviews");
    let parts = ["at step 2", "3 updates", "Logs: ./lightning_logs/version_0"];
    folder.run_program(TEXTS, &format!("{COMMAND} --data.file=reviews.csv"), 0, &parts);
}

#[test]
fn a_stored_run_whose_data_is_now_split_otherwise_is_refused_with_a_way_to_go_on() {
    let folder = with_run("twice");
    let reviews = folder.read("reviews.csv");
    fs::write(folder.path("twice.csv"), [&reviews, reviews.split_once('\n').unwrap().1].concat())
        .unwrap();
    let command = format!("{COMMAND} --data.file=twice.csv");
    folder.run_program(
        TEXTS,
        &command,
        2,
        &["splits its data differently", "give it as `weights`"],
    );
    let weights = folder.checkpoints()[0].display().to_string();
    let command = format!("{command} --weights={weights} --scheduler.type=constant");
    // It has been trained on copies of the rows that are now held out.
    folder.run_program(TEXTS, &command, 2, &["data.val_fraction=0"]);
    folder.run_program(TEXTS, &format!("{command} --data.val_fraction=0"), 0, &["3 updates"]);
}

/// That run has also had `--checkpoint.monitor=val_acc`, when lower was better by default.
#[test]
fn a_stored_run_that_has_kept_its_worst_checkpoint_does_not_pass_it_off_as_its_best() {
    let folder = with_run("worst");
    let arguments = "--model.pretrained=distilbert --data.file=reviews.csv --data.batch_size=2";
    folder.run_program(
        TEXTS,
        &format!("validate {arguments} --resume=best"),
        2,
        &["lowest val_acc"],
    );
    let ranking = "--checkpoint.monitor=val_acc --export_from=best --export=best";
    let command = format!("{COMMAND} {arguments} {ranking} --trainer.max_steps=2");
    folder.run_program(TEXTS, &command, 0, &["step=2", "the highest val_acc"]);
}

/// Three ranks of `fully_sharded` have made its two updates, without accumulation.
#[test]
fn a_sharded_run_of_format_3_goes_on_on_one_device() {
    let command = "--data.sample --data.batch_size=2 --model.arch=vit --model.width=4 --model.depth=2 --model.heads=2 \
        --optimizer.type=sgd --optimizer.lr=0.02 --optimizer.momentum=0.9 --trainer.limit_val_batches=0 --trainer.loggers=[] \
        --strategy.type=single_device --strategy.gradient_accumulation=3 --export=weights --resume=last";
    let [start, unbroken, resumed] = [Folder::new(), Folder::new(), with_run("sharded")];
    start.run(&format!("{command} --trainer.max_steps=0"), 0, &[]);
    unbroken.run(&format!("{command} --trainer.max_steps=4"), 0, &[]);
    resumed.run(&format!("{command} --trainer.max_steps=4"), 0, &["at step 2"]);
    let drift = resumed.drift(&unbroken, &start);
    assert!(drift < 1e-3, "it drifts by {drift}");
}
