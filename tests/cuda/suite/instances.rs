//! Two processes under `mpirun`, each with a device.

use std::process::{Command, Output};
use std::time::Duration;

use candle_lightning::callbacks::Ema;
use candle_lightning::nn::flat::Exchange;
use candle_lightning::prelude::*;
use candle_lightning::strategy::{Group, Instances, Strategy};
use candle_lightning_examples::models::Arch;
use candle_lightning_strategies::{DataParallel, FullySharded, connect};

use crate::counts::{BATCH, CALL, second_call};
use crate::gpu::{gpu, is_stand_in, needs_stand_in, own_test, path_without_nccl};
use crate::models::base;
use crate::sharded::{Habit, assert_same_training};
use crate::support::{drift, quiet, temp_dir, writing_to};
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
    assert_passes(on_two_ranks(&[("SHARED_FOLDER", shared.path().to_str().unwrap())]));
}

/// Runs the current test again on two ranks, with these variables.
fn on_two_ranks(variables: &[(&str, &str)]) -> Output {
    Command::new("mpirun")
        .args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"])
        .arg(std::env::current_exe().unwrap())
        .args(own_test())
        // MPI wants the main thread.
        .arg("--test-threads=1")
        .envs(variables.iter().copied())
        .output()
        .unwrap()
}

fn text_of(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

#[track_caller]
fn assert_passes(output: Output) -> String {
    let text = text_of(&output);
    assert!(output.status.success() && text.matches("1 passed").count() == 2, "{text}");
    text
}

fn on_each_rank(shared: &str) {
    let shared = std::path::Path::new(shared);
    for (number, workload) in ALL.into_iter().enumerate() {
        let saved = std::fs::read(shared.join(format!("{number}.json"))).unwrap();
        let [start, expected]: [Vec<f64>; 2] = serde_json::from_slice(&saved).unwrap();
        for strategy in strategies() {
            let found = workload.fit(on_cuda(base()).strategy(strategy.clone())).unwrap();
            let drift = drift(&found.weights(), &expected, &start);
            assert!(drift < 1e-3, "{workload:?} drifts by {drift} on {strategy:?}");
        }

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

fn strategies() -> [Box<dyn Strategy>; 2] {
    [DataParallel::new().into(), FullySharded::new().into()]
}

/// Two processes with two devices each, and with one, by every route.
#[test]
fn shards_travel_through_nccl_or_the_host() {
    if Instances::launched() > 1 {
        let replicas = candle_lightning::nn::device::cuda_count().div_ceil(2);
        let whole = on_cpu(quiet()).strategy(DataParallel::new().replicas(replicas));
        let sharded = on_cuda(quiet()).strategy(FullySharded::new().replicas(replicas));
        assert_same_training(Habit::SkipsBlocks, whole.clone(), sharded);
        let parallel = on_cuda(quiet()).strategy(DataParallel::new().replicas(replicas));
        return assert_same_training(Habit::SkipsBlocks, whole, parallel);
    }
    let _gpu = gpu();
    if !is_stand_in() {
        assert_passes(on_two_ranks(&[]));
        return;
    }
    let four = ("CUDA_VISIBLE_DEVICES", "0,1,2,3");
    assert!(!assert_passes(on_two_ranks(&[four])).contains("libnccl"));
    let without = assert_passes(on_two_ranks(&[four, ("LD_LIBRARY_PATH", &path_without_nccl())]));
    assert!(without.contains("libnccl.so.2 cannot be loaded"), "{without}");
    // NCCL refuses two ranks on one GPU.
    assert_passes(on_two_ranks(&[("CUDA_VISIBLE_DEVICES", "0")]));
}

#[test]
fn an_update_waits_once_and_its_gradients_stay_on_the_devices() {
    if Instances::launched() == 1 {
        let _gpu = gpu();
        if needs_stand_in() {
            println!("{}", assert_passes(on_two_ranks(&[("STAND_IN_DRY_RUN", "1")])));
        }
        return;
    }
    for arch in [Arch::Cnn, Arch::Vit] {
        for strategy in strategies() {
            let counts = second_call(arch, |builder| builder.strategy(strategy.clone()));
            println!("{arch:?}, {CALL} updates on {strategy:?}: {counts:?}");
            assert!(counts.uploads <= 3 * CALL as u64 && counts.waits == CALL as u64, "{counts:?}");
            // The batches, and the statistics of batch norms.
            let batches = (CALL * BATCH * (28 * 28 + 4)) as u64;
            assert!(counts.uploaded_bytes < batches + CALL as u64 * 4096, "{counts:?}");
        }
    }
}

#[test]
fn the_stand_in_faults_on_calls_that_do_not_match() {
    if Instances::launched() > 1 {
        let processes = connect(Duration::from_secs(60)).unwrap();
        let device = candle_lightning::nn::device::open_cuda(processes.rank()).unwrap();
        let group = Group::new(&processes, &[device]).unwrap();
        let exchange = [Exchange::AllGather, Exchange::ReduceScatter][processes.rank()];
        return drop(group.start(exchange, vec![group.buffer(0, 8).unwrap()]));
    }
    let _gpu = gpu();
    if needs_stand_in() {
        let output = on_two_ranks(&[]);
        let text = text_of(&output);
        assert!(
            output.status.code() == Some(70) && text.contains("the calls do not match"),
            "{text}"
        );
    }
}
