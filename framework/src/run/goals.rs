//! Which way each logged metric is better.

use std::collections::HashMap;

use crate::metrics::Goal;

/// What this process has logged, by the name that it was given, with its goal if it has one.
#[derive(Default)]
pub(crate) struct Goals(HashMap<String, Option<Goal>>);

impl Goals {
    pub fn note(&mut self, name: &str, goal: Option<Goal>) {
        if self.0.get(name).is_none_or(|known| known.is_none() && goal.is_some()) {
            self.0.insert(name.to_owned(), goal);
        }
    }

    /// What was noted for the metric that is reported as `name`; `None` if it has not been logged.
    pub fn of(&self, name: &str) -> Option<Option<Goal>> {
        let plain = name.rsplit_once("/dataloader_idx_").map_or(name, |(plain, _)| plain);
        let names =
            [Some(name), Some(plain), plain.strip_suffix("_epoch"), plain.strip_suffix("_step")];
        names.into_iter().flatten().find_map(|name| self.0.get(name).copied())
    }
}
