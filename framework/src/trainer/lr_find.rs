//! A search for the learning rate.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Count, Limit, NonFinite, Trainer};
use crate::data::DataModule;
use crate::optim::Constant;
use crate::settings;
use crate::{Callback, LightningModule, Result, Run, check_count, ensure_config};

settings! {
    /// The settings of [`Trainer::lr_find`].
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

/// What [`Trainer::lr_find`] measured.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LrCurve {
    /// Each rate and the smoothed loss at it.
    pub points: Vec<(f64, f64)>,
    /// Where TensorBoard finds the curve, as `lr_find/lr` and `lr_find/loss`.
    pub log_dir: Option<PathBuf>,
}

impl LrCurve {
    /// The rate at which the loss falls most steeply, leaving out the first ten points and the last.
    pub fn suggestion(&self) -> Option<f64> {
        let points = self
            .points
            .get(10..self.points.len().checked_sub(1)?)
            .filter(|points| points.len() >= 2)?;
        let slope = |at: usize| {
            let (before, after) = (at.saturating_sub(1), (at + 1).min(points.len() - 1));
            (points[after].1 - points[before].1) / (after - before) as f64
        };
        (0..points.len()).min_by(|&a, &b| slope(a).total_cmp(&slope(b))).map(|at| points[at].0)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Sweep {
    search: LrFind,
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
        let (lr, mut points) = (self.lr(run.progress.rates_step), self.points.lock());
        self.average = Self::SMOOTHING * self.average + (1. - Self::SMOOTHING) * loss;
        let smoothed = self.average / (1. - Self::SMOOTHING.powi(points.len() as i32 + 1));
        let best = points.iter().map(|point| point.1).fold(smoothed, f64::min);
        if !smoothed.is_finite()
            || smoothed - best > (self.search.early_stop_threshold - 1.) * best.abs()
        {
            run.stop();
        }
        points.extend(smoothed.is_finite().then_some((lr, smoothed)));
        run.log("lr_find/lr", lr)?;
        run.log("lr_find/loss", smoothed)
    }
}

impl Trainer {
    /// Trains a model of its own at a growing rate and records the loss, in a run of its own.
    pub fn lr_find<M: LightningModule>(
        &self,
        hparams: &M::Config,
        data: &impl DataModule<Batch = M::Batch>,
        search: LrFind,
    ) -> Result<LrCurve> {
        check_count("lr_find's steps", search.steps, 1_000_000)?;
        ensure_config!(
            0. < search.min_lr && search.min_lr < search.max_lr,
            "lr_find needs 0 < min_lr < max_lr"
        );
        let mut optimizers =
            self.config.optimizers.clone().unwrap_or_else(|| M::configure_optimizers(hparams));
        ensure_config!(optimizers.0.len() == 1, "lr_find needs a module with one optimizer");
        optimizers.0[0].scheduler = Box::new(Constant::new());
        let batching = self.config.batching()?;
        ensure_config!(
            !batching.strict || batching.device_iterations == 1,
            "lr_find changes the rate at every update, which strict forbids"
        );

        let sweep = Sweep { search: search.clone(), points: Arc::default(), average: 0. };
        let mut config = self
            .config
            .clone()
            .optimizers(optimizers)
            .max_steps(search.steps)
            .max_epochs(Count::UNLIMITED);
        (config.resume, config.export, config.summary) = (None, None, None);
        config = config
            .callbacks(vec![Box::new(sweep.clone())])
            .enable_checkpointing(false)
            .enable_model_summary(false);
        config = config
            .limit_val_batches(Limit::Batches(0))
            .log_every_n_steps(1)
            .on_non_finite(NonFinite::Skip)
            .fast_dev_run(0);
        let fitted = Self { config }.fit::<M>(hparams, data)?;
        Ok(LrCurve {
            points: std::mem::take(&mut sweep.points.lock()),
            log_dir: fitted.report.log_dir,
        })
    }
}
