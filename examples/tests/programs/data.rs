//! Fetching data, and `dataset-benchmark`.

use std::io::Write;
use std::sync::Mutex;

use candle_lightning_examples::fashion_mnist::download::{Download, fetch_missing};

use crate::support::*;

/// Answers one request with "abc", gzipped, and refuses the rest.
fn mirror() -> String {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let body = Mutex::new(encoder.write_all(b"abc").and_then(|()| encoder.finish()).ok());
    serve(move |_, _| {
        body.lock()
            .unwrap()
            .take()
            .map_or(("410 Gone".into(), Vec::new()), |body| ("200 OK".into(), body))
    })
}

#[test]
fn a_download_is_checked_and_made_once() {
    // The digest of "abc" in the SHA-2 standard.
    let files = [Download {
        name: "abc.gz",
        sha256: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    }];
    let (folder, mirror) = (Folder::new(), mirror());
    for _ in 0..2 {
        fetch_missing(&mirror, &files, &folder.path("data")).unwrap();
    }
    std::fs::write(folder.path("data/abc.gz"), "damaged").unwrap();
    let error = fetch_missing(&mirror, &files, &folder.path("data")).unwrap_err();
    assert!(error.to_string().contains("remove it to fetch it again"), "{error}");
}

#[test]
fn a_wrong_download_is_not_kept() {
    let folder = Folder::new();
    let arguments = format!("--data.download=true --data.dir=data --data.mirror={}", mirror());
    folder.run(&arguments, 1, &["train-images-idx3-ubyte.gz", "checksum ba7816bf"]);
    assert_eq!(std::fs::read_dir(folder.path("data")).unwrap().count(), 0);
}

#[test]
fn the_benchmark_averages_the_epochs_after_the_second() {
    let folder = Folder::new();
    let run = |arguments: &str, status, parts: &[&str]| {
        Running::start(&mut folder.command(env!("CARGO_BIN_EXE_dataset-benchmark"), arguments))
            .expect(status, parts)
    };
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/data");
    let mut command = folder.command(
        env!("CARGO_BIN_EXE_dataset-benchmark"),
        "--dataset fashion-mnist --micro-batch-size 48 --num-epochs 4 --eight-bit-transfer",
    );
    let output = Running::start(command.args(["--dataset-path", sample]))
        .expect(0, &["micro_batch_size: 48", "Epoch 4: 83 batches"]);
    let rates: Vec<f64> = output
        .lines()
        .skip(1)
        .map(|line| line.rsplit(' ').nth(1).unwrap().parse().unwrap())
        .collect();
    assert!((rates[4] - (rates[2] + rates[3]) / 2.).abs() <= 0.1, "{output}");
    assert_eq!(
        output.lines().last().unwrap(),
        format!("Throughput = {:.1} examples/sec", rates[4])
    );

    run(
        "--synthetic-data ipu --split test --accelerator-side-preprocess False --pipeline-num-parallel 2",
        0,
        &["made on the host", "1250 batches"],
    );
    run("--dataset cifar10", 1, &["data_batch_1.bin"]);
    run("--dataset imagenet", 1, &["no folders"]);
    run("--micro-batch-size 0", 2, &["--micro-batch-size"]);
}
