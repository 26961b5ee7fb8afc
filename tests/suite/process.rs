//! What belongs to a whole process: its messages, signals, environment and its peak memory.

use std::process::Command;
use std::sync::Arc;

use candle_lightning::prelude::*;
use candle_lightning::strategy::Instances;

use candle_lightning_examples::models::{Arch, Classifier, Hparams};

use crate::configuration::Rank;
use crate::parsers::MEMORY;
use crate::support::*;

const IS_CHILD: &str = "TEST_IN_OWN_PROCESS";

/// Runs `body` in a process that runs no other test, and expects these parts on its standard error.
pub fn in_own_process(messages: &[&str], body: impl FnOnce() -> Result<()>) {
    with_environment(&[], messages, body);
}

fn with_environment(
    variables: &[(&str, &str)],
    messages: &[&str],
    body: impl FnOnce() -> Result<()>,
) {
    if std::env::var_os(IS_CHILD).is_some() {
        return body().unwrap();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let output = Command::new(std::env::current_exe().unwrap())
        .args([&test, "--exact", "--nocapture"])
        .env(IS_CHILD, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(messages.iter().all(|part| said.contains(part)), "expected {messages:?} in: {said}");
}

#[cfg(unix)]
#[test]
fn usr1_while_data_is_prepared_is_answered_and_ends_nothing() {
    struct Signalled;

    impl DataModule for Signalled {
        type Batch = Tensor;

        fn prepare_data(&self) -> Result<()> {
            let kill = format!("kill -USR1 {}", std::process::id());
            assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
            Ok(())
        }

        fn train_dataloader(&self) -> Result<DataLoader<Tensor>> {
            Ok(numbers([1, 2, 3], 1))
        }
    }

    in_own_process(&["a signal asked for a checkpoint, but there is nothing to save"], || {
        let root = temp_dir();
        let fitted = script().fit(writing_to(root.path()).handle_signals(true), &Signalled)?;
        assert_eq!(fitted.model.weight(), -6.);
        Ok(())
    });
}

/// Recomputation keeps the activations of one block in twelve, also while the Trainer looks for blocks.
#[test]
fn recomputation_lowers_the_peak_from_the_first_batch_on() {
    in_own_process(&[], || {
        let hparams = Hparams { depth: 12, ..tiny(Arch::Vit) };
        let peak = |recompute| -> Result<usize> {
            let trainer = quiet().strategy(SingleDevice::new().recompute(recompute)).build()?;
            let data = clothes(59, 59, 0.);
            let before = MEMORY.current_usage();
            MEMORY.reset_peak_usage();
            trainer.fit::<Classifier>(&hparams, &data)?;
            Ok(MEMORY.peak_usage() - before)
        };
        let recomputing = peak(true)?;
        let keeping = peak(false)?;
        assert!(2 * recomputing < keeping, "{recomputing} and {keeping} bytes");
        Ok(())
    });
}

#[test]
fn a_rank_that_sees_only_its_own_gpus_counts_from_zero() {
    with_environment(&[("CUDA_VISIBLE_DEVICES", "2,3")], &[], || {
        let second_rank = Instances::new(Arc::new(Rank(1)));
        assert_eq!(second_rank.gpu_ordinal(0, 2), 0);
        assert_eq!(second_rank.gpu_ordinal(1, 2), 1);
        assert_eq!(second_rank.gpu_ordinal(0, 1), 1);
        Ok(())
    });
}
