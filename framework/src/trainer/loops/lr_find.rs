//! A search for the learning rate.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::callbacks::Callback;
use crate::optim::{Constant, Optimizers};
use crate::run::Run;
use crate::trainer::config::TrainerBuilder;
use crate::trainer::report::Report;
use crate::values::NonFinite;
use crate::{Result, check_count, ensure_config, settings};

settings! {
    /// The settings of [`Trainer::lr_find`](crate::Trainer::lr_find).
    pub struct LrFind {
        /// The first rate; 1e-8 by default.
        min_lr: f64 = 1e-8,
        /// The last rate; 1 by default.
        max_lr: f64 = 1.,
        /// The updates over which the rate grows, exponentially; 100 by default.
        steps: usize = 100,
        /// The search ends when the smoothed loss is this many times its best; 4 by default.
        early_stop_threshold: f64 = 4.,
    }
}

/// What [`Trainer::lr_find`](crate::Trainer::lr_find) measured.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LrCurve {
    /// Each rate and the smoothed loss at it.
    pub points: Vec<(f64, f64)>,
    /// Where TensorBoard finds the curve, as `lr_find/lr` and `lr_find/loss`.
    pub log_dir: Option<PathBuf>,
}

/// The first rates are too small to tell anything.
const IGNORED_POINTS: usize = 10;

impl LrCurve {
    /// The rate at which the loss falls most steeply, leaving out the first ten points and the last.
    pub fn suggestion(&self) -> Option<f64> {
        let points = self.points.get(IGNORED_POINTS..self.points.len().checked_sub(1)?)?;
        if points.len() < 2 {
            return None;
        }
        let (rates, losses): (Vec<f64>, Vec<f64>) = points.iter().copied().unzip();
        let slope = |at: usize| {
            let before = at.saturating_sub(1);
            let after = (at + 1).min(losses.len() - 1);
            (losses[after] - losses[before]) / (after - before) as f64
        };
        let steepest = (0..losses.len()).min_by(|&a, &b| slope(a).total_cmp(&slope(b)))?;
        Some(rates[steepest])
    }
}

/// Sets the rate of each update, and records the loss.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Sweep {
    search: LrFind,
    /// Shared with the search, since the run works on a copy of its callbacks.
    #[serde(skip)]
    points: Arc<Mutex<Vec<(f64, f64)>>>,
    #[serde(skip)]
    average: f64,
}

impl Sweep {
    const SMOOTHING: f64 = 0.98;

    fn lr(&self, step: usize) -> f64 {
        let LrFind { min_lr, max_lr, steps, .. } = self.search;
        min_lr * (max_lr / min_lr).powf(step as f64 / (steps - 1).max(1) as f64)
    }
}

#[typetag::serde(name = "lr_find")]
impl Callback for Sweep {
    fn on_train_batch_start(&mut self, run: &mut Run) -> Result<()> {
        run.blend_lr(self.lr(run.global_step()), 1.);
        Ok(())
    }

    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        let Some(loss) = run.loss() else { return Ok(()) };
        let lr = self.lr(run.progress.rates_step);
        let mut points = self.points.lock();
        self.average = Self::SMOOTHING * self.average + (1. - Self::SMOOTHING) * loss;
        let smoothed = self.average / (1. - Self::SMOOTHING.powi(points.len() as i32 + 1));
        let best = points.iter().map(|&(_, loss)| loss).fold(smoothed, f64::min);
        let has_diverged = smoothed - best > (self.search.early_stop_threshold - 1.) * best.abs();
        if smoothed.is_finite() {
            points.push((lr, smoothed));
        }
        if has_diverged || !smoothed.is_finite() {
            run.stop();
        }
        run.log("lr_find/lr", lr)?;
        run.log("lr_find/loss", smoothed)
    }
}

impl LrFind {
    /// Has `fit` make the search, as a run with a changed `config`.
    pub(in crate::trainer) fn run(
        self,
        config: &TrainerBuilder,
        mut optimizers: Optimizers,
        fit: impl FnOnce(TrainerBuilder) -> Result<Report>,
    ) -> Result<LrCurve> {
        check_count("lr_find's steps", self.steps, 1_000_000)?;
        ensure_config!(
            0. < self.min_lr && self.min_lr < self.max_lr,
            "lr_find needs 0 < min_lr < max_lr"
        );
        ensure_config!(optimizers.0.len() == 1, "lr_find needs a module with one optimizer");
        let batching = config.strategy.batching()?;
        ensure_config!(
            !batching.is_strict() || batching.device_iterations() == 1,
            "lr_find changes the rate at every update, which strict forbids"
        );
        optimizers.0[0].scheduler = Box::new(Constant::new());

        let sweep = Sweep { search: self, points: Arc::default(), average: 0. };
        let config = config
            .side_run(sweep.search.steps)
            .optimizers(optimizers)
            .callback(sweep.clone())
            .log_every_n_steps(1)
            .on_non_finite(NonFinite::Skip);
        let log_dir = fit(config)?.log_dir;
        Ok(LrCurve { points: std::mem::take(&mut sweep.points.lock()), log_dir })
    }
}
