//! Two processes under `mpirun`, each with a device.

use std::process::Command;

use candle_lightning::callbacks::Ema;
use candle_lightning::prelude::*;
use candle_lightning::strategy::Instances;
use candle_lightning_strategies::DataParallel;

use crate::gpu::{gpu, own_test};
use crate::models::base;
use crate::support::{drift, temp_dir, writing_to};
use crate::workloads::*;

#[test]
fn every_model_gives_the_cpus_weights_and_resumes_under_mpi() {
    if Instances::launched() > 1 {
        return on_each_rank(&std::env::var("SHARED_FOLDER").unwrap());
    }
    let _gpu = gpu();
    let shared = temp_dir();
    for (number, workload) in ALL.into_iter().enumerate() {
        let alone = on_cpu(base()).strategy(SingleDevice::new().gradient_accumulation(2));
        let weights = [workload.first_weights(), workload.fit(alone).unwrap().weights()];
        std::fs::write(
            shared.path().join(format!("{number}.json")),
            serde_json::to_vec(&weights).unwrap(),
        )
        .unwrap();
    }
    let output = Command::new("mpirun")
        .args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"])
        .arg(std::env::current_exe().unwrap())
        .args(own_test())
        // MPI wants the main thread.
        .arg("--test-threads=1")
        .env("SHARED_FOLDER", shared.path())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.matches("1 passed").count() == 2, "{text}");
}

fn on_each_rank(shared: &str) {
    let shared = std::path::Path::new(shared);
    for (number, workload) in ALL.into_iter().enumerate() {
        let saved = std::fs::read(shared.join(format!("{number}.json"))).unwrap();
        let [start, expected]: [Vec<f64>; 2] = serde_json::from_slice(&saved).unwrap();
        let found = workload.fit(on_cuda(base()).strategy(DataParallel::new())).unwrap();
        let drift = drift(&found.weights(), &expected, &start);
        assert!(drift < 1e-3, "{workload:?} drifts by {drift}");

        let fit = |name: &str, steps: usize| {
            let builder =
                on_cuda(writing_to(&shared.join(format!("{name}-{number}")))).max_epochs(100);
            let builder =
                builder.max_steps(steps).strategy(DataParallel::new()).callback(Ema::new(0.5));
            workload.fit(builder.resume("last")).unwrap().weights_and_buffers()
        };
        fit("halves", 1);
        assert!(fit("halves", 2) == fit("whole", 2), "{workload:?}");
    }
}
