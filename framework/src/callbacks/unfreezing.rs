use serde::{Deserialize, Serialize};

use super::Callback;
use crate::optim::{check_patterns, matches_name};
use crate::{Result, Run, console};

/// Keeps layers frozen until given epochs. Its type is `gradual_unfreezing`.
///
/// ```
/// use candle_lightning::callbacks::GradualUnfreezing;
///
/// let thaw = GradualUnfreezing::new().thaw("encoder.layer.5", 1).thaw("encoder", 3);
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GradualUnfreezing {
    stages: Vec<Stage>,
    train_bn: bool,
}

impl Default for GradualUnfreezing {
    fn default() -> Self {
        Self { stages: Vec::new(), train_bn: true }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stage {
    names: Vec<String>,
    epoch: usize,
}

impl GradualUnfreezing {
    /// Freezes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Freezes what matches this [pattern](crate::optim::ParamGroup::named) until `epoch` starts. A
    /// parameter that matches several thaws at the earliest.
    pub fn thaw(mut self, pattern: impl Into<String>, epoch: usize) -> Self {
        self.stages.push(Stage { names: vec![pattern.into()], epoch });
        self
    }

    /// With false, batch norms keep their running statistics, and normalise by those, until they thaw.
    pub fn train_bn(self, train_bn: bool) -> Self {
        Self { train_bn, ..self }
    }

    fn apply(&self, run: &Run) -> Result<()> {
        let parameters = run.store().parameters();
        self.stages.iter().try_for_each(|stage| check_patterns(&stage.names, &parameters))?;
        for parameter in parameters {
            let stages =
                self.stages.iter().filter(|stage| matches_name(&stage.names, parameter.name()));
            let Some(epoch) = stages.map(|stage| stage.epoch).min() else { continue };
            let is_thawed = run.current_epoch() >= epoch;
            parameter.set_trainable(is_thawed);
            if !self.train_bn {
                parameter.set_train_bn(is_thawed);
            }
        }
        Ok(())
    }
}

#[typetag::serde(name = "gradual_unfreezing")]
impl Callback for GradualUnfreezing {
    fn on_fit_start(&mut self, run: &mut Run) -> Result<()> {
        if self.stages.iter().all(|stage| stage.names.is_empty()) {
            console::warn_on_first_rank(
                "gradual_unfreezing has no effect without stages that name layers",
            );
        }
        self.apply(run)
    }

    fn on_train_epoch_start(&mut self, run: &mut Run) -> Result<()> {
        self.apply(run)
    }
}
