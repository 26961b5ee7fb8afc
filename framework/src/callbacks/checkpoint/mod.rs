mod name;

use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Callback, CallbackState, of_type};
use crate::json::Float;
use crate::metrics::Goal;
use crate::progress::Milestone;
use crate::run::Save;
use crate::settings;
use crate::values::Count;
use crate::{Result, Run, ensure_config};

settings! {
    /// Saves checkpoints: periodically, when a signal asks, and when training ends. Its type is
    /// `model_checkpoint`, and every Trainer has one under the key `checkpoint`.
    ///
    /// Without a monitor it keeps the newest. With one it keeps the best, and the newest as
    /// `last.ckpt`.
    pub struct ModelCheckpoint {
        /// Saves after every so many updates.
        every_n_steps: Option<usize> => usize = None,
        /// Saves at the end of every so many epochs; 0 never does.
        every_n_epochs: usize = 1,
        /// Saves when this long has passed without a save; 0 never does.
        every_n_minutes: f64 = 30.,
        /// The metric that ranks the checkpoints.
        monitor: Option<String> => &str = None,
        /// Which way is better: min or max.
        mode: Goal = Goal::Min,
        /// How many to keep, or -1 for all. By default the best one or, without a monitor, the newest
        /// two, so that a damaged file has a fallback.
        save_top_k: Option<Count> => impl Into<Count> = None,
        /// Whether every save also writes last.ckpt; by default only if the others may not hold the
        /// newest state.
        save_last: Option<bool> => bool = None,
        /// Leaves everything but the weights out of all files but last.ckpt.
        save_weights_only: bool = false,
        /// The folder; by default `checkpoints` in the run's own.
        dirpath: Option<PathBuf> => impl Into<PathBuf> = None,
        /// The name, with fields such as {epoch:02d} and {val_loss:.2f}.
        filename: String => impl Into<String> = "{epoch}-{step}".into(),
        /// Whether fields are written as NAME=VALUE.
        auto_insert_metric_name: bool = true,
        /// Whether to print the path of each file that is saved.
        verbose: bool = false,
        ;
        files: Files,
        /// `None` until training starts.
        last_save: Option<LastSave>,
    }
}

/// The state in which a run was last saved, or else started.
#[derive(Clone, Copy, Debug)]
struct LastSave {
    milestone: Milestone,
    renews_batch_norms: bool,
    time: Instant,
}

impl LastSave {
    fn of(run: &Run) -> Self {
        Self {
            milestone: run.progress.milestone(),
            renews_batch_norms: run.requests.renews_batch_norms(),
            time: Instant::now(),
        }
    }

    fn is_outdated(&self, run: &Run) -> bool {
        self.milestone != run.progress.milestone()
            || self.renews_batch_norms != run.requests.renews_batch_norms()
    }
}

/// A run's best checkpoint.
pub(crate) struct Best {
    pub path: PathBuf,
    /// `None` if it is merely the newest.
    pub score: Option<f64>,
}

/// The best by the last monitor among the `callbacks` or, if none has ranked any, the newest.
pub(crate) fn best_checkpoint(callbacks: &[Box<dyn Callback>]) -> Option<Best> {
    let leaders = || of_type::<ModelCheckpoint>(callbacks).filter_map(|one| one.files.kept.first());
    let ranked = leaders().filter(|kept| kept.score.is_some()).last();
    let best = ranked.or_else(|| leaders().max_by_key(|kept| kept.step))?;
    Some(Best { path: best.path.clone(), score: best.score.map(|score| score.0) })
}

/// A path for a checkpoint called `name` that overwrites nothing but, if it is the run's, `reusable`.
fn free_path(run: &Run, folder: &Path, name: &str, reusable: Option<&Path>) -> PathBuf {
    let mut path = folder.join(format!("{name}.ckpt"));
    for version in 1.. {
        let may_replace = reusable == Some(&path) && run.owns_checkpoint(&path);
        if !run.requests.will_save(&path) && (may_replace || !path.exists()) {
            break;
        }
        path = folder.join(format!("{name}-v{version}.ckpt"));
    }
    path
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Files {
    /// From the best, or the newest, on.
    kept: Vec<Kept>,
    last: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Kept {
    path: PathBuf,
    step: usize,
    score: Option<Float>,
}

impl ModelCheckpoint {
    /// Saves at each epoch's end and every 30 minutes, and keeps the newest two.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn validate(&self) -> Result<()> {
        ensure_config!(
            self.every_n_minutes >= 0.,
            "checkpoint.every_n_minutes must be at least 0, got {}",
            self.every_n_minutes
        );
        name::expand(&self.filename, true, |_| None).map(drop)
    }

    fn capacity(&self) -> usize {
        self.save_top_k.map_or(if self.monitor.is_some() { 1 } else { 2 }, Count::or_max)
    }

    fn folder(&self, run: &Run) -> Result<PathBuf> {
        let folder = self
            .dirpath
            .clone()
            .unwrap_or_else(|| run.log_dir().unwrap_or(Path::new(".")).join("checkpoints"));
        std::path::absolute(&folder).map_err(crate::Error::io("find", &folder))
    }

    /// `is_needed` means that the run is about to end, so a whole checkpoint must result.
    fn save(&mut self, run: &mut Run, is_needed: bool) -> Result<()> {
        let has_news = self.last_save.is_some_and(|last| last.is_outdated(run));
        if !has_news || run.is_sanity_checking() {
            return Ok(());
        }
        self.last_save = Some(LastSave::of(run));
        let has_whole = self.save_ranked(run)? && !self.save_weights_only;
        let by_default = self.monitor.is_some() || self.save_weights_only;
        if self.save_last.unwrap_or(by_default)
            || (is_needed && !has_whole)
            || self.files.last.is_some()
        {
            let path = free_path(run, &self.folder(run)?, "last", self.files.last.as_deref());
            self.files.last = Some(path.clone());
            let is_announced = self.verbose;
            run.requests.ask_to_save(Save { path, is_weights_only: false, is_announced });
        }
        Ok(())
    }

    /// Saves under the template's name if the checkpoint earns a place, and says whether it did.
    fn save_ranked(&mut self, run: &mut Run) -> Result<bool> {
        let step = run.global_step();
        let score = match &self.monitor {
            None => None,
            Some(monitor) => match run.monitored(monitor)? {
                Some((score, logged_at)) if logged_at == step => Some(Float(score)),
                _ => return Ok(false),
            },
        };
        let earlier = self
            .files
            .kept
            .iter()
            .position(|kept| kept.step == step)
            .map(|at| self.files.kept.remove(at).path);
        let beats = |kept: &Kept| {
            score.zip(kept.score).is_none_or(|(new, old)| self.mode.improves(new.0, old.0, 0.))
        };
        let place = self.files.kept.iter().position(beats).unwrap_or(self.files.kept.len());
        let mut obsolete: Vec<_> = earlier.into_iter().collect();
        let has_place = place < self.capacity();
        if has_place {
            let value_of = |key: &str| match key {
                "epoch" => Some(run.current_epoch() as f64),
                "step" => Some(step as f64),
                _ => run.metrics().get(key),
            };
            let name = name::expand(&self.filename, self.auto_insert_metric_name, value_of)?;
            let staying = self.capacity() - 1;
            obsolete.extend(
                self.files.kept.drain(staying.min(self.files.kept.len())..).map(|kept| kept.path),
            );
            let reusable = obsolete
                .iter()
                .find(|path| path.file_stem().is_some_and(|stem| *stem == *name))
                .or(obsolete.first());
            let path = free_path(run, &self.folder(run)?, &name, reusable.map(PathBuf::as_path));
            obsolete.retain(|old| *old != path);
            run.requests.ask_to_save(Save {
                path: path.clone(),
                is_weights_only: self.save_weights_only,
                is_announced: self.verbose,
            });
            self.files.kept.insert(place, Kept { path, step, score });
        }
        run.requests.ask_to_remove(obsolete);
        Ok(has_place)
    }
}

#[typetag::serde(name = "model_checkpoint")]
impl Callback for ModelCheckpoint {
    fn changes_weights(&self) -> bool {
        false
    }

    fn is_monitor(&self) -> bool {
        true
    }

    fn on_train_start(&mut self, run: &mut Run) -> Result<()> {
        let folder = self.folder(run)?;
        crate::files::check_writable(&folder.join("last.ckpt"))?;
        // The run's folder may have been moved or copied since the paths were saved.
        let kept = self.files.kept.iter_mut().map(|kept| &mut kept.path);
        for path in kept.chain(&mut self.files.last) {
            let here = folder.join(path.file_name().unwrap_or_default());
            if run.owns_checkpoint(&here) {
                *path = here;
            }
        }
        self.files.last.take_if(|last| !last.starts_with(&folder) || !run.owns_checkpoint(last));
        self.files
            .kept
            .retain(|kept| kept.path.exists() && kept.score.is_some() == self.monitor.is_some());
        self.last_save = Some(LastSave::of(run));
        Ok(())
    }

    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        let by_steps = self
            .every_n_steps
            .is_some_and(|steps| steps > 0 && run.global_step().is_multiple_of(steps));
        let is_overdue =
            |last: LastSave| last.time.elapsed().as_secs_f64() >= 60. * self.every_n_minutes;
        let by_time = self.every_n_minutes > 0. && self.last_save.is_some_and(is_overdue);
        if by_steps || by_time { self.save(run, false) } else { Ok(()) }
    }

    /// A validation at the end of an epoch is followed by that epoch's save.
    fn on_validation_end(&mut self, run: &mut Run) -> Result<()> {
        let is_own_rhythm = run.is_fitting() && !run.is_at_epoch_end() && !run.is_closing();
        if is_own_rhythm && self.every_n_epochs > 0 { self.save(run, false) } else { Ok(()) }
    }

    fn on_train_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        if (run.current_epoch() + 1).is_multiple_of(self.every_n_epochs) {
            self.save(run, false)
        } else {
            Ok(())
        }
    }

    fn on_train_end(&mut self, run: &mut Run) -> Result<()> {
        self.save(run, true)
    }

    fn on_signal(&mut self, run: &mut Run) -> Result<()> {
        self.save(run, true)
    }

    fn on_save_checkpoint(&self, state: &mut CallbackState) -> Result<()> {
        let is_text = |path: &PathBuf| path.to_str().is_some();
        let kept = self.files.kept.iter().filter(|kept| is_text(&kept.path)).cloned().collect();
        state.set(&Files { kept, last: self.files.last.clone().filter(is_text) })
    }

    fn on_load_checkpoint(&mut self, state: &mut CallbackState) -> Result<()> {
        state.get().map(|files| self.files = files)
    }
}
