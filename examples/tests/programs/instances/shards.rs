//! `fully_sharded`, and its checkpoints.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use candle_lightning::checkpoint::Checkpoint;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::{OPTIONS, mpirun, ranks_of};
use crate::interruptions::{send, wait_until};
use crate::language::{CHATS, LANGUAGE, PLAIN_SGD, with_models};
use crate::support::*;

/// Twelve micro batches to an update, with a last one in each epoch that leaves some ranks without a batch.
const VIT: &str = "--data.sample --model.arch=vit --model.width=12 --model.depth=3 --model.heads=3 --model.dropout=0.2 \
    --data.batch_size=2 --trainer.limit_train_batches=37 --trainer.limit_val_batches=7 --trainer.max_epochs=-1 \
    --trainer.gradient_clip_val=1 --trainer.threads=1 \
    --export=weights --resume=last";

fn layout(strategy: &str, ranks: usize) -> String {
    format!("--strategy.type={strategy} --strategy.gradient_accumulation={}", 12 / ranks)
}

fn vit(folder: &Folder, strategy: &str, ranks: usize, more: &str) -> Running {
    let sgd = "--optimizer.type=sgd --optimizer.lr=0.02 --optimizer.momentum=0.9";
    let optimizer = if more.contains("--optimizer") { "" } else { sgd };
    mpirun(
        folder,
        ranks,
        FASHION_MNIST,
        &format!("{VIT} {optimizer} {} {more}", layout(strategy, ranks)),
    )
}

fn single_device(steps: usize) -> Folder {
    let folder = Folder::new();
    vit(&folder, "single_device", 1, &format!("--trainer.max_steps={steps}")).expect(0, &[]);
    folder
}

fn shard_folders(folder: &Folder) -> Vec<PathBuf> {
    let names = folder.names().into_iter().filter(|name| name.ends_with(".shards"));
    names.map(|name| folder.path(&name)).collect()
}

#[test]
fn the_vit_gets_the_weights_of_one_device() {
    let (start, expected) = (single_device(0), single_device(8));
    for ranks in 2..=4 {
        let found = Folder::new();
        vit(&found, "fully_sharded", ranks, "--trainer.max_steps=8").expect(0, &[]);
        let drift = found.drift(&expected, &start);
        assert!(drift < 1e-3, "on {ranks} ranks it drifts by {drift}");
    }
}

#[test]
fn a_llama_gets_the_weights_of_one_device_with_and_without_adapters() {
    let lora = "--model.lora.rank=2 --model.lora.targets=all-linear";
    for model in
        [String::new(), lora.into(), format!("{lora} --model.base_format=q4 --strategy.recompute")]
    {
        let train = |strategy, ranks, more| {
            let folder = with_models();
            let own = "--model.pretrained=llama --data.batch_size=1 --trainer.max_epochs=9 --trainer.threads=1 --export=tuned";
            // A validation generates text, on the first rank alone.
            let validation = "--data.val_fraction=0.2";
            let layout = layout(strategy, ranks);
            let arguments =
                format!("{CHATS} {PLAIN_SGD} {own} {validation} {model} {layout} {more}");
            mpirun(&folder, ranks, LANGUAGE, &arguments).expect(0, &[]);
            fs::copy(folder.path("tuned/model.safetensors"), folder.path("weights")).unwrap();
            folder
        };
        let start = train("single_device", 1, "--trainer.max_steps=0");
        let expected = train("single_device", 1, "");
        for ranks in 2..=4 {
            let drift = train("fully_sharded", ranks, "").drift(&expected, &start);
            assert!(drift < 1e-3, "{model} on {ranks} ranks drifts by {drift}");
        }
    }
}

#[test]
fn a_run_moves_between_layouts_by_its_checkpoints() {
    let folder = Folder::new();
    let legs = [
        ("fully_sharded", 3),
        ("fully_sharded", 2),
        ("single_device", 1),
        ("fully_sharded", 4),
        ("data_parallel", 2),
    ];
    for (leg, (strategy, ranks)) in (1..).zip(legs) {
        let resumed = format!("at step {}", 2 * leg - 2);
        let parts = if leg > 1 { vec![resumed.as_str()] } else { Vec::new() };
        vit(&folder, strategy, ranks, &format!("--trainer.max_steps={}", 2 * leg))
            .expect(0, &parts);
    }
    let drift = folder.drift(&single_device(10), &single_device(0));
    assert!(drift < 1e-3, "it drifts by {drift}");
    assert_eq!((folder.checkpoints().len(), shard_folders(&folder).len()), (2, 1));
}

/// Every update is saved in the background, so most signals come during a save.
#[test]
fn signals_and_kills_of_any_rank_change_nothing() {
    let busy = "--optimizer.type=adamw --optimizer.lr=0.001 --checkpoint.every_n_steps=1";
    let broken = Folder::new();
    let blows = prop::collection::vec(
        (prop::sample::select(&["KILL", "TERM", "INT"][..]), 0..3usize, 0..60_000u64),
        12,
    );
    for (signal, rank, delay) in blows.new_tree(&mut TestRunner::deterministic()).unwrap().current()
    {
        let (before, job) = (broken.checkpoints(), vit(&broken, "fully_sharded", 3, busy));
        wait_until(|| broken.checkpoints() != before);
        std::thread::sleep(Duration::from_micros(delay));
        send(signal, ranks_of(&job)[rank]);
        assert_ne!(job.status(), Some(0));
        broken.checkpoints().iter().for_each(|path| drop(Checkpoint::read(path).unwrap()));
    }
    let (unbroken, to_the_end) = (
        Folder::new(),
        format!("{busy} --trainer.max_steps={}", broken.newest().global_step() + 2),
    );
    for folder in [&broken, &unbroken] {
        vit(folder, "fully_sharded", 3, &to_the_end).expect(0, &[]);
    }
    assert!(broken.state() == unbroken.state());
    assert_eq!(shard_folders(&broken).len(), broken.checkpoints().len());
    assert_eq!(broken.column("train_loss"), unbroken.column("train_loss"));
}

#[test]
fn a_checkpoint_is_whole_only_with_all_of_its_shards() {
    let saved = Folder::new();
    vit(&saved, "fully_sharded", 2, "--trainer.max_steps=2 --checkpoint.every_n_steps=1")
        .expect(0, &[]);
    let remove = |path: PathBuf| fs::remove_file(path).unwrap();
    let flip = |path: PathBuf| {
        let mut bytes = fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(path, bytes).unwrap();
    };
    for (damage, cause) in [(remove as fn(PathBuf), "is missing"), (flip, "checksum")] {
        let folder = saved.copy();
        damage(shard_folders(&folder).last().unwrap().join("rank-1.safetensors"));
        vit(&folder, "fully_sharded", 2, "--trainer.max_steps=3")
            .expect(0, &["rank-1.safetensors", cause, "at step 1"]);
    }

    // A copy that the user has made keeps its shards when the run removes the original.
    let kept = saved.checkpoints()[0].with_file_name("kept.bin");
    fs::copy(&saved.checkpoints()[0], &kept).unwrap();
    std::os::unix::fs::symlink("nowhere", kept.with_file_name("link")).unwrap();
    vit(&saved, "fully_sharded", 2, "--trainer.max_steps=5 --checkpoint.every_n_steps=1")
        .expect(0, &[]);
    assert_eq!(
        (Checkpoint::read(kept).unwrap().global_step(), shard_folders(&saved).len()),
        (1, 3)
    );
}

#[test]
fn a_rank_without_the_shared_disk_is_refused_before_training() {
    let folder = Folder::new();
    // The second rank sees an empty disk in the place of the run's folder.
    let hide =
        format!("mount -t tmpfs none {} && exec \"$@\"", folder.path("lightning_logs").display());
    fs::create_dir(folder.path("lightning_logs")).unwrap();
    if !folder
        .command("unshare", "--mount sh -c")
        .args([&hide, "sh", "true"])
        .status()
        .is_ok_and(|end| end.success())
    {
        let notice = b"skipped: cannot mount a disk of its own for a rank, which takes root\n";
        return std::io::Write::write_all(&mut std::io::stderr(), notice).unwrap();
    }
    let arguments = format!("{FASHION_MNIST} {VIT} {}", layout("fully_sharded", 2));
    let mut command = folder
        .command("mpirun", &format!("{OPTIONS} -n 1 {arguments} : -n 1 unshare --mount sh -c"));
    command.args([&hide, "sh"]).args(arguments.split_whitespace());
    Running::start(&mut command).expect(2, &["rank 1 does not share", "checkpoints"]);
}
