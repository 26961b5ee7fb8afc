mod name;
mod ranking;

use std::any::Any;
use std::path::{Path, PathBuf};
use std::time::Instant;

use ranking::{Kept, Ranking};
use serde::{Deserialize, Serialize};

use super::{Callback, CallbackState, of_type};
use crate::checkpoint::file::read_header;
use crate::checkpoint::writer::Save;
use crate::json::{self, Float};
use crate::metrics::Goal;
use crate::progress::Milestone;
use crate::tensors::{defer_all, hash_values, kept_weights, values_of};
use crate::values::Count;
use crate::{Error, Result, Run, console, ensure_config, files, settings};

settings! {
    /// Saves checkpoints: periodically, when a signal asks, and when training ends. Its type is
    /// `model_checkpoint`, and every Trainer has one under the key `checkpoint`.
    ///
    /// Without a monitor it keeps the newest. With one it keeps the best, and the newest as
    /// `last.ckpt`. A score that beats all earlier ones is saved whatever the rhythm.
    pub struct ModelCheckpoint {
        /// Saves after every so many updates.
        every_n_steps: Option<usize> => usize = None,
        /// Saves at the end of every so many epochs; 0 never does.
        every_n_epochs: usize = 1,
        /// Saves when this long has passed without a save; 0 never does.
        every_n_minutes: f64 = 30.,
        /// The metric that ranks the checkpoints.
        monitor: Option<String> => &str = None,
        /// Which way is better, min or max, if [the metric does not say](crate::Logged::goal).
        mode: Option<Goal> => Goal = None,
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
        /// Whether the monitor had its value for this step before the latest validation began.
        had_score: bool,
        has_checked_filename: bool,
    }
}

/// The state in which a run was last saved, or else started.
#[derive(Clone, Copy, Debug)]
struct LastSave {
    milestone: Milestone,
    renews_batch_norms: bool,
    time: Instant,
    /// Whether a run can be resumed from it, which it cannot from weights alone.
    is_whole: bool,
}

impl LastSave {
    fn of(run: &Run) -> Self {
        Self {
            milestone: run.progress.milestone(),
            renews_batch_norms: run.requests.renews_batch_norms(),
            time: Instant::now(),
            is_whole: true,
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
    /// What it is the best by, such as "the lowest val_loss".
    pub merit: Option<String>,
}

/// The best by the last monitor among the `callbacks` or, if none has ranked any, the newest.
pub(crate) fn best_checkpoint(callbacks: &[Box<dyn Callback>]) -> Option<Best> {
    let leaders = || {
        let savers = of_type::<ModelCheckpoint>(callbacks);
        savers.filter_map(|saver| Some((saver, saver.files.kept.best()?)))
    };
    let ranked = leaders().filter(|(_, kept)| kept.score.is_some()).last();
    let (saver, best) = ranked.or_else(|| leaders().max_by_key(|(_, kept)| kept.step))?;
    let extreme = if saver.files.goal == Goal::Max { "highest" } else { "lowest" };
    Some(Best {
        path: best.path.clone(),
        score: best.score.map(|score| score.0),
        merit: saver.monitor.as_ref().map(|monitor| format!("the {extreme} {monitor}")),
    })
}

/// Has all of the `callbacks` that save checkpoints save one now, since an error ends the run.
pub(crate) fn save_before_exit(callbacks: &mut [Box<dyn Callback>], run: &mut Run) -> Result<()> {
    for callback in callbacks {
        if let Some(checkpoint) =
            (&mut **callback as &mut dyn Any).downcast_mut::<ModelCheckpoint>()
        {
            checkpoint.save(run, Occasion::Ending)?;
        }
    }
    Ok(())
}

/// Why a save is considered.
#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    /// One of the rhythms asks for it.
    Rhythm,
    /// There is a new score, which is saved only if it is the best.
    Score,
    /// The run is about to end, so a whole checkpoint must result.
    Ending,
}

/// What checkpoints hold of this callback.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Files {
    kept: Ranking,
    /// What they are ranked by.
    #[serde(default)]
    goal: Goal,
    last: Option<PathBuf>,
    /// What the latest ranking has pushed out. If the run was killed, these may still be there.
    #[serde(default)]
    displaced: Vec<PathBuf>,
    validated: Option<Validated>,
}

/// The weights that the latest validation has scored.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Validated {
    step: usize,
    weights_hash: u64,
}

/// Of those that this process keeps, which change with the others.
fn hash_weights(run: &Run) -> Result<u64> {
    hash_values(&defer_all(values_of(kept_weights(run.store()))))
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
        if self.monitor.is_none() && self.mode == Some(Goal::Max) {
            console::warn_on_first_rank(
                "checkpoint.mode has no effect without a checkpoint.monitor",
            );
        }
        name::expand(&self.filename, true, |_| None).map(drop)
    }

    /// Whether its settings are the default ones. Without a monitor, a mode of `min` says nothing.
    pub(crate) fn is_default(&self) -> Result<bool> {
        let own = Self { mode: self.mode.filter(|&mode| mode != Goal::Min), ..self.clone() };
        Ok(json::to_value(&own)? == json::to_value(&Self::new())?)
    }

    /// Ranks by the monitor's goal, as soon as that is known. Returns whether that has ended a ranking by the
    /// opposite one, which has kept the worst files.
    fn learn_goal(&mut self, run: &Run) -> Result<bool> {
        let Some(monitor) = &self.monitor else { return Ok(false) };
        let Some(goal) = run.goal(monitor, self.mode)? else { return Ok(false) };
        let Files { goal: earlier, kept, .. } = &mut self.files;
        let has_turned = std::mem::replace(earlier, goal) != goal && kept.best().is_some();
        if has_turned {
            kept.retain(|_| false);
        }
        Ok(has_turned)
    }

    fn capacity(&self) -> usize {
        self.save_top_k.map_or(if self.monitor.is_some() { 1 } else { 2 }, Count::or_max)
    }

    fn folder(&self, run: &Run) -> Result<PathBuf> {
        let folder = self
            .dirpath
            .clone()
            .unwrap_or_else(|| run.log_dir().unwrap_or(Path::new(".")).join("checkpoints"));
        std::path::absolute(&folder).map_err(Error::io("find", &folder))
    }

    fn is_step_due(&self, run: &Run) -> bool {
        self.every_n_steps.is_some_and(|steps| steps > 0 && run.global_step().is_multiple_of(steps))
    }

    fn is_epoch_due(&self, run: &Run) -> bool {
        (run.current_epoch() + 1).is_multiple_of(self.every_n_epochs)
    }

    fn keeps_last(&self) -> bool {
        let by_default = self.monitor.is_some() || self.save_weights_only;
        self.save_last.unwrap_or(by_default) || self.files.last.is_some()
    }

    /// The monitor's value, if it is of this step.
    fn score(&self, run: &Run) -> Option<f64> {
        let (score, step) = run.metrics().with_step(self.monitor.as_ref()?)?;
        (step == run.global_step()).then_some(score)
    }

    fn save(&mut self, run: &mut Run, occasion: Occasion) -> Result<()> {
        let is_needed = |last: LastSave| {
            last.is_outdated(run) || (occasion == Occasion::Ending && !last.is_whole)
        };
        if !self.last_save.is_some_and(is_needed) || run.is_sanity_checking() {
            return Ok(());
        }
        if let Some(monitor) = self.monitor.as_ref().filter(|_| occasion != Occasion::Score) {
            run.monitored(monitor)?;
        }
        self.learn_goal(run)?;
        let is_ranked = self.is_worth_ranking(run, occasion)? && self.save_ranked(run, occasion)?;
        self.finish_save(run, occasion, is_ranked)
    }

    /// Follows the ranked file, if there is one, with `last.ckpt`.
    fn finish_save(&mut self, run: &mut Run, occasion: Occasion, is_ranked: bool) -> Result<()> {
        let has_whole = is_ranked && !self.save_weights_only;
        let saves_last = match occasion {
            Occasion::Score => is_ranked && self.keeps_last(),
            Occasion::Rhythm => self.keeps_last(),
            Occasion::Ending => self.keeps_last() || !has_whole,
        };
        if saves_last {
            self.save_as_last(run)?;
        }
        if is_ranked || saves_last {
            self.last_save =
                Some(LastSave { is_whole: has_whole || saves_last, ..LastSave::of(run) });
        }
        Ok(())
    }

    /// A validation's score has been ranked when it came, and belongs to the weights of that moment.
    /// Its file is written again only to get a new name, or to be the run's final state.
    fn is_worth_ranking(&mut self, run: &Run, occasion: Occasion) -> Result<bool> {
        let step = run.global_step();
        let Some(validated) = self.files.validated.filter(|validated| validated.step == step)
        else {
            return Ok(true);
        };
        let must_be_final = occasion == Occasion::Ending && !self.keeps_last();
        let is_needed = match self.files.kept.at_step(step).map(|kept| kept.name.clone()) {
            Some(name) => must_be_final || name != self.name(run)?,
            None => occasion != Occasion::Score && self.has_place(run, occasion),
        };
        let are_weights_about_to_change = run.requests.renews_batch_norms();
        Ok(is_needed
            && !are_weights_about_to_change
            && validated.weights_hash == hash_weights(run)?)
    }

    fn has_place(&self, run: &Run, occasion: Occasion) -> bool {
        let score = self.score(run);
        let places =
            if occasion == Occasion::Score { self.capacity().min(1) } else { self.capacity() };
        score.is_some() == self.monitor.is_some()
            && self.files.kept.place_of(score, self.files.goal) < places
    }

    fn name(&mut self, run: &Run) -> Result<String> {
        let mut unknown = Vec::new();
        let value_of = |key: &str| match key {
            "epoch" => Some(run.current_epoch() as f64),
            "step" => Some(run.global_step() as f64),
            _ => run.metrics().get(key).or_else(|| {
                unknown.push(key.to_owned());
                None
            }),
        };
        let name = name::expand(&self.filename, self.auto_insert_metric_name, value_of)?;
        if !self.has_checked_filename && run.has_had_all_metrics() {
            self.has_checked_filename = true;
            for key in unknown {
                console::warn(format_args!(
                    "checkpoint.filename has the field {key:?}, but no such metric is logged, so it is 0"
                ));
            }
        }
        Ok(name)
    }

    /// Saves under the template's name if the checkpoint earns a place, and says whether it did.
    fn save_ranked(&mut self, run: &mut Run, occasion: Occasion) -> Result<bool> {
        let step = run.global_step();
        let score = self.score(run);
        let earlier = self.files.kept.at_step(step).map(|kept| kept.path.clone());
        if earlier.is_none() && !self.has_place(run, occasion)
            || score.is_some() != self.monitor.is_some()
        {
            return Ok(false);
        }
        let Files { kept, displaced, .. } = &mut self.files;
        displaced.retain(|path| !kept.contains(path) && run.owns_checkpoint(path));
        displaced.extend(earlier);
        kept.retain(|kept| kept.step != step);
        let others = self.capacity().saturating_sub(1);
        let pushed_out = self.files.kept.truncate(others);
        self.files.displaced.extend(pushed_out);

        let name = self.name(run)?;
        let path = self.ask_to_save(run, &name, &self.files.displaced, self.save_weights_only)?;
        self.files.kept.insert(Kept { path, step, score: score.map(Float), name }, self.files.goal);
        self.forget_what_stays_anyway(step);
        self.remove_displaced(run);
        Ok(true)
    }

    /// If all are kept, a list of them in each would make the checkpoints grow with their number.
    fn forget_what_stays_anyway(&mut self, step: usize) {
        if self.save_top_k == Some(Count::UNLIMITED) {
            let best = self.files.kept.best().map(|best| best.step);
            self.files.kept.retain(|kept| kept.step == step || Some(kept.step) == best);
        }
    }

    fn remove_displaced(&self, run: &mut Run) {
        let Files { kept, displaced, .. } = &self.files;
        run.requests
            .ask_to_remove(displaced.iter().filter(|path| !kept.contains(path)).cloned().collect());
    }

    fn save_as_last(&mut self, run: &mut Run) -> Result<()> {
        self.files.last = Some(self.ask_to_save(run, "last", self.files.last.as_slice(), false)?);
        Ok(())
    }

    /// Saves as `name`, with a version added if need be, and returns the path. It overwrites nothing
    /// but those of the `replaceable` files that are this run's.
    fn ask_to_save(
        &self,
        run: &mut Run,
        name: &str,
        replaceable: &[PathBuf],
        is_weights_only: bool,
    ) -> Result<PathBuf> {
        let folder = self.folder(run)?;
        let mut path = folder.join(format!("{name}.ckpt"));
        let mut reservation = None;
        for version in 1.. {
            if !run.requests.will_save(&path) {
                reservation = run.reserve_checkpoint(&path)?;
                if reservation.is_some()
                    || (replaceable.contains(&path) && run.owns_checkpoint(&path))
                {
                    break;
                }
            }
            path = folder.join(format!("{name}-v{version}.ckpt"));
        }
        run.requests.ask_to_save(Save {
            path: path.clone(),
            is_weights_only,
            is_announced: self.verbose,
            is_awaited: false,
            _reservation: reservation,
        });
        Ok(path)
    }

    /// Holds what a checkpoint has recorded against the files. The run may have been killed between
    /// two of them, its folder may have moved, and its monitor may have changed.
    fn reconcile(&mut self, run: &mut Run, folder: &Path) -> Result<()> {
        let step = run.global_step();
        let has_turned = self.learn_goal(run)?;
        self.forget_what_stays_anyway(step);
        let Files { kept, last, displaced, .. } = &mut self.files;
        for path in kept.paths_mut().chain(last.iter_mut()).chain(displaced.iter_mut()) {
            let here = folder.join(path.file_name().unwrap_or_default());
            if run.owns_checkpoint(&here) {
                *path = here;
            }
        }
        let had_score = kept.at_step(step).is_some_and(|kept| kept.score.is_some());
        // A file that has been overwritten since is no longer displaced, whichever monitor it was for.
        displaced.retain(|path| !kept.holds_file_at(path));
        kept.retain(|kept| kept.is_true(self.monitor.as_deref()));
        last.take_if(|last| {
            !last.starts_with(folder) || (last.exists() && !run.owns_checkpoint(last))
        });

        if (had_score || has_turned) && kept.at_step(step).is_none() && self.monitor.is_some() {
            self.save_ranked(run, Occasion::Rhythm)?;
        }
        self.remove_displaced(run);
        let is_current = |path: &Path| {
            let header = read_header(path).ok().flatten();
            header.is_some_and(|saved| saved.progress.milestone() == run.progress.milestone())
        };
        if self.files.last.as_deref().is_some_and(|last| !is_current(last)) {
            self.save_as_last(run)?;
        }
        Ok(())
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
        files::check_writable(&folder.join("last.ckpt"))?;
        self.last_save = Some(LastSave::of(run));
        self.reconcile(run, &folder)
    }

    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        let is_overdue =
            |last: LastSave| last.time.elapsed().as_secs_f64() >= 60. * self.every_n_minutes;
        let by_time = self.every_n_minutes > 0. && self.last_save.is_some_and(is_overdue);
        if by_time || self.is_step_due(run) { self.save(run, Occasion::Rhythm) } else { Ok(()) }
    }

    fn on_validation_start(&mut self, run: &mut Run) -> Result<()> {
        self.had_score = self.score(run).is_some();
        Ok(())
    }

    /// A score is ranked at once, before later hooks can change the weights that earned it.
    fn on_validation_end(&mut self, run: &mut Run) -> Result<()> {
        if !run.is_fitting() {
            return Ok(());
        }
        self.learn_goal(run)?;
        if run.is_sanity_checking() {
            return Ok(());
        }
        let is_in_mid_epoch = !run.is_at_epoch_end() && !run.is_closing();
        let is_own_rhythm = is_in_mid_epoch && self.every_n_epochs > 0;
        if self.had_score || self.score(run).is_none() {
            return if is_own_rhythm { self.save(run, Occasion::Rhythm) } else { Ok(()) };
        }
        self.files.validated =
            Some(Validated { step: run.global_step(), weights_hash: hash_weights(run)? });
        let has_save_to_follow =
            run.is_closing() || (run.is_at_epoch_end() && self.is_epoch_due(run));
        let is_rhythm = is_own_rhythm || has_save_to_follow || self.is_step_due(run);
        let occasion = if is_rhythm { Occasion::Rhythm } else { Occasion::Score };
        let is_ranked = self.save_ranked(run, occasion)?;
        // Weights alone cannot be resumed, so they never go without `last.ckpt`.
        if has_save_to_follow && !(is_ranked && self.save_weights_only) {
            return Ok(());
        }
        self.finish_save(run, occasion, is_ranked)
    }

    fn on_train_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        if self.is_epoch_due(run) {
            self.save(run, Occasion::Rhythm)
        } else if self.monitor.is_some() {
            self.save(run, Occasion::Score)
        } else {
            Ok(())
        }
    }

    fn on_train_end(&mut self, run: &mut Run) -> Result<()> {
        self.save(run, Occasion::Ending)
    }

    fn on_signal(&mut self, run: &mut Run) -> Result<()> {
        self.save(run, Occasion::Ending)
    }

    fn on_save_checkpoint(&self, state: &mut CallbackState) -> Result<()> {
        // JSON can hold only paths that are text.
        let is_text = |path: &PathBuf| path.to_str().is_some();
        let mut files = self.files.clone();
        files.kept.retain(|kept| is_text(&kept.path));
        files.last.take_if(|last| !is_text(last));
        files.displaced.retain(is_text);
        state.set(&files)
    }

    fn on_load_checkpoint(&mut self, state: &mut CallbackState) -> Result<()> {
        state.get().map(|files| self.files = files)
    }
}
