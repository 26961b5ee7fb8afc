//! Which steps of a run are searched how far for Candle's wrong results.

use std::sync::{Arc, Mutex};

use crate::nn::context::Checks;
use crate::step::{Place, Stage};

/// The first step of each kind gets the thorough checks, and all others the cheap ones.
#[derive(Clone)]
pub(crate) struct CheckPolicy {
    is_on: bool,
    /// The stages and loaders that have had a thorough check.
    evaluated: Arc<Mutex<Vec<(Stage, usize)>>>,
}

impl CheckPolicy {
    pub fn new(is_on: bool) -> Self {
        Self { is_on, evaluated: Arc::default() }
    }

    pub fn for_training(&self, is_first: bool) -> Checks {
        self.level(is_first)
    }

    pub fn for_evaluation(&self, stage: Stage, place: &Place) -> Checks {
        let mut evaluated = self.evaluated.lock().expect("nothing panics under this lock");
        let kind = (stage, place.dataloader_idx);
        let is_first = !place.is_compiling && !evaluated.contains(&kind);
        if is_first {
            evaluated.push(kind);
        }
        self.level(is_first)
    }

    fn level(&self, is_first: bool) -> Checks {
        match (self.is_on, is_first) {
            (false, _) => Checks::None,
            (true, false) => Checks::Layouts,
            (true, true) => Checks::Values,
        }
    }
}
