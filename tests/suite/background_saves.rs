//! Checkpoints are written while training goes on.

use std::fs;
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use candle_lightning::callbacks::ModelCheckpoint;
use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::prelude::*;
use candle_lightning::trainer::Count;

use crate::process::in_own_process;
use crate::support::*;

/// A logger that holds up whoever announces a checkpoint, until its channel is closed.
struct Gate(Mutex<mpsc::Receiver<()>>);

impl log::Log for Gate {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        if record.args().to_string().starts_with("Saved") {
            let _ = self.0.lock().unwrap().recv_timeout(Duration::from_secs(30));
        }
    }

    fn flush(&self) {}
}

/// Makes five updates that each lower the weight by 1, and saves after each. The writer gets no further than the first
/// checkpoint until the third update is over and `meanwhile` has run.
fn fit_with_slow_disk(
    folder: &Path,
    checkpoint: ModelCheckpoint,
    meanwhile: impl Fn(&Path) + Send + Sync + 'static,
) -> Result<()> {
    let (key, gate) = mpsc::channel();
    log::set_logger(Box::leak(Box::new(Gate(Mutex::new(gate))))).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    let (key, watched) = (Mutex::new(Some(key)), folder.to_owned());
    let opening = script().hooks(move |hook, run| {
        if hook == "on_train_batch_end" {
            run.log("parity", (run.global_step() % 2) as f64)?;
            if run.global_step() == 3 {
                meanwhile(&watched);
                key.lock().unwrap().take();
            }
        }
        Ok(())
    });
    let root = temp_dir();
    let checkpoint = checkpoint.dirpath(folder).every_n_steps(1).every_n_epochs(0).verbose(true);
    opening.fit(writing_to(root.path()).checkpoint(checkpoint), &numbers([1; 5], 1)).map(drop)
}

fn weight_in(path: &Path) -> f64 {
    Model::<Probe>::load_from_checkpoint(path).unwrap().weight()
}

#[test]
fn a_checkpoint_holds_its_own_update_although_it_is_written_later() {
    in_own_process(&[], || {
        let folder = temp_dir();
        let all = ModelCheckpoint::new().filename("{step}").save_top_k(Count::UNLIMITED);
        fit_with_slow_disk(folder.path(), all, |folder| {
            assert!(!folder.join("step=2.ckpt").exists(), "training waited for the disk");
        })?;
        let weight = |step| weight_in(&folder.path().join(format!("step={step}.ckpt")));
        assert_eq!([1, 2, 3, 4, 5].map(weight), [-1., -2., -3., -4., -5.]);
        Ok(())
    });
}

#[test]
fn a_failed_write_ends_the_run_and_spares_the_checkpoint_that_it_would_replace() {
    in_own_process(&[], || {
        let folder = temp_dir();
        let newest = ModelCheckpoint::new().filename("{step}").save_top_k(1);
        let result = fit_with_slow_disk(folder.path(), newest, |folder| {
            fs::create_dir(folder.join("step=2.ckpt")).unwrap();
        });
        assert_fails(result, &["cannot write", "step=2.ckpt"]);
        assert_eq!(file_names(folder.path()), ["step=1.ckpt", "step=2.ckpt"]);
        assert_eq!(weight_in(&folder.path().join("step=1.ckpt")), -1.);
        Ok(())
    });
}

#[test]
fn a_name_is_free_again_while_its_removal_is_pending() {
    in_own_process(&[], || {
        let folder = temp_dir();
        let newest = ModelCheckpoint::new().filename("{parity}").save_top_k(1);
        fit_with_slow_disk(folder.path(), newest, |_| {})?;
        assert_eq!(file_names(folder.path()), ["parity=1.ckpt"]);
        assert_eq!(weight_in(&folder.path().join("parity=1.ckpt")), -5.);
        Ok(())
    });
}

#[test]
fn hooks_find_what_they_asked_to_save_and_at_the_end_all_checkpoints() -> Result<()> {
    let root = temp_dir();
    let own = root.path().join("own.ckpt");
    let steps = Notes::default();
    let found = steps.clone();
    let reading = script().hooks(move |hook, run| {
        let path = match (hook, run.global_step()) {
            ("on_train_batch_end", 1) => {
                run.save_checkpoint(&own);
                return Ok(());
            }
            ("on_train_batch_start", 1) => own.clone(),
            ("on_train_end", _) => run.log_dir().unwrap().join("checkpoints/epoch=0-step=2.ckpt"),
            _ => return Ok(()),
        };
        found.push(Checkpoint::read(path)?.global_step());
        Ok(())
    });
    reading.fit(writing_to(root.path()), &numbers([1, 1], 1))?;
    assert_eq!(steps.take(), [1, 2]);
    Ok(())
}
