//! Commands, outputs and exit statuses.

use crate::support::*;

#[test]
fn the_default_recipe_learns_the_sample() {
    let folder = Folder::new();
    let parts = [
        "built-in sample",
        "--data.download=true",
        "val_acc",
        "63 updates in 1 call,",
        "lightning_logs/version_0",
    ];
    folder.run("--data.sample --summary=summary.json", 0, &parts);
    let summary = folder.json("summary.json");
    assert!(
        summary["global_step"] == 63 && summary["samples_per_s"].as_f64() > Some(0.),
        "{summary}"
    );
    assert!(summary["metrics"]["val_acc"].as_f64() > Some(0.6), "{summary}");
}

#[test]
fn a_runs_configuration_alone_repeats_it() {
    let folder = Folder::new();
    folder.run(&format!("{SMALL} --trainer.seed=random --trainer.max_steps=3 --model.dropout=0.2 --export=weights"), 0, &[]);
    std::fs::rename(folder.path("weights"), folder.path("first")).unwrap();
    folder.run("--config lightning_logs/version_0/config.yaml", 0, &[]);
    assert!(
        std::fs::read(folder.path("first")).unwrap()
            == std::fs::read(folder.path("weights")).unwrap()
    );
}

#[test]
fn a_trained_model_validates_tests_and_predicts() {
    let folder = Folder::new();
    folder.run(&format!("{SMALL} --trainer.max_steps=9 --trainer.limit_val_batches=1.0 --export=weights --summary=fit"), 0, &[]);
    folder.run("validate --data.sample --resume=last --summary=validate", 0, &["val_acc"]);
    folder.run(
        "test --data.sample --model.channels=4 --weights=weights --summary=test",
        0,
        &["test_acc"],
    );
    let accuracy = |file, name| folder.json(file)["metrics"][name].as_f64().unwrap();
    assert_eq!(
        [accuracy("validate", "val_acc"), accuracy("test", "test_acc")],
        [accuracy("fit", "val_acc"); 2]
    );
    folder.run("predict --data.sample --resume=last", 0, &["predictions.csv"]);
    assert_eq!(folder.read("predictions.csv").lines().count(), 1001);
}

#[test]
fn help_lists_every_key_and_mistakes_have_their_status() {
    let folder = Folder::new();
    let keys = [
        "--strategy.device_iterations=300",
        "--optimizer.lr=0.01",
        "--data.batch_size=16",
        "--model.arch=cnn",
        "--checkpoint.every_n_minutes=30",
        "--resume=",
        // The types that are linked into this program.
        "data_parallel, fully_sharded, ipu",
        "adam, adamw, lamb",
        "constant, cosine",
    ];
    folder.run("--help", 0, &keys);
    std::fs::write(
        folder.path("printed.yaml"),
        folder.run("--print-config --model.arch vit", 0, &["arch: vit"]),
    )
    .unwrap();
    assert_eq!(
        folder.run("--config printed.yaml --print-config", 0, &[]),
        folder.read("printed.yaml")
    );
    folder.run("--strategy.replica=2", 2, &["did you mean strategy.replicas?"]);
    folder.run("--data.sample --data.batch_size=0", 2, &["data.batch_size"]);
    folder.run("--data.dir=nowhere", 1, &["nowhere", "train-images-idx3-ubyte"]);
    folder.run("--data.sample --resume=nothing.ckpt", 1, &["nothing.ckpt"]);
    assert!(!folder.path("lightning_logs").exists());
}

#[test]
fn the_gan_logs_both_losses_and_its_pictures() {
    let folder = Folder::new();
    let arguments = "--data.sample --model.channels=2 --trainer.max_steps=10";
    Running::start(&mut folder.command(env!("CARGO_BIN_EXE_gan"), arguments))
        .expect(0, &["g_loss", "d_loss", "10 updates"]);
    let files = std::fs::read_dir(folder.path("lightning_logs/version_0")).unwrap().flatten();
    let events = files
        .map(|entry| entry.path())
        .find(|path| path.to_str().unwrap().contains("tfevents"))
        .unwrap();
    assert!(std::fs::read(events).unwrap().windows(4).any(|bytes| bytes == b"\x89PNG"));
}

#[test]
fn the_loop_without_a_trainer_learns() {
    let output = Running::start(&mut Folder::new().command(env!("CARGO_BIN_EXE_own-loop"), ""))
        .expect(0, &["2 stages", "call 9"]);
    assert!(output.split_whitespace().last().unwrap().parse::<f64>().unwrap() > 0.6, "{output}");
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_be_one_of_several() {
    let folder = Folder::new();
    Running::start(folder.command(FASHION_MNIST, SMALL).env("OMPI_COMM_WORLD_SIZE", "2"))
        .expect(2, &["2 ranks", "`mpi` feature"]);
    assert!(!folder.path("lightning_logs").exists());
}
