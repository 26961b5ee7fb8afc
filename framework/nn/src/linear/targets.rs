//! Choosing, by name, the linear layers that get an adapter as they are built.

use std::cell::Cell;
use std::collections::BTreeSet;

use candle_core::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::context::{peek, scoped};

/// The size and strength of an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LoraConfig {
    /// Of the correction; 0 leaves the layer as it is.
    pub rank: usize,
    /// The correction is multiplied by `alpha / rank`.
    pub alpha: f64,
    /// Of the correction's input.
    pub dropout: f32,
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self::new(0)
    }
}

impl LoraConfig {
    /// With an alpha of 16 and no dropout.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 16., dropout: 0. }
    }

    /// Whether it adds anything to a layer.
    pub(crate) fn is_on(self) -> Result<bool> {
        if self.rank == 0 && self != Self::default() {
            bail!("lora: an alpha or a dropout needs a rank above 0")
        }
        if !(0.0..1.).contains(&self.dropout) {
            bail!("lora: the dropout must be at least 0 and below 1, got {}", self.dropout)
        }
        Ok(self.rank > 0)
    }
}

/// Adapters for the linear layers of a model, chosen by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Adapters {
    /// Of each correction; 0 means no adapters.
    pub rank: usize,
    /// Corrections are multiplied by `alpha / rank`.
    pub alpha: f64,
    /// Of their inputs, in a Trainer's training steps.
    pub dropout: f32,
    /// The layers' dotted names or the last parts of those, as PEFT's `target_modules`.
    pub targets: Vec<String>,
}

impl Default for Adapters {
    fn default() -> Self {
        LoraConfig::default().on::<&str>([])
    }
}

impl LoraConfig {
    /// Such an adapter for each layer that one of the `targets` names.
    pub fn on<T: Into<String>>(self, targets: impl IntoIterator<Item = T>) -> Adapters {
        let Self { rank, alpha, dropout } = self;
        Adapters { rank, alpha, dropout, targets: targets.into_iter().map(Into::into).collect() }
    }
}

/// The layers that have been built inside [`Adapters::add_to`].
struct Search {
    adapters: Adapters,
    layers: Vec<String>,
}

thread_local! {
    static SEARCH: Cell<Option<Search>> = const { Cell::new(None) };
}

fn names(target: &str, layer: &str) -> bool {
    layer.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

impl Adapters {
    fn config(&self) -> LoraConfig {
        LoraConfig { rank: self.rank, alpha: self.alpha, dropout: self.dropout }
    }

    /// Runs `build`, in which each targeted layer that [`linear`](super::linear) or one of its like makes
    /// gets an adapter. A target that names no layer is an error.
    pub fn add_to<M, E: From<candle_core::Error>>(
        &self,
        build: impl FnOnce() -> std::result::Result<M, E>,
    ) -> std::result::Result<M, E> {
        if !self.is_on()? {
            return build();
        }
        let search = Search { adapters: self.clone(), layers: Vec::new() };
        scoped(&SEARCH, Some(search), || {
            let model = build()?;
            self.check_targets(&SEARCH.take().expect("it was set above").layers)?;
            Ok(model)
        })
    }

    fn is_on(&self) -> Result<bool> {
        let is_on = self.config().is_on()?;
        if is_on == self.targets.is_empty() {
            bail!("lora: give both a rank above 0 and targets, or neither")
        }
        Ok(is_on)
    }

    fn check_targets(&self, layers: &[String]) -> Result<()> {
        let is_idle = |target: &&String| !layers.iter().any(|layer| names(target, layer));
        if let Some(target) = self.targets.iter().find(is_idle) {
            let known: BTreeSet<_> =
                layers.iter().filter_map(|layer| layer.rsplit('.').next()).collect();
            bail!("lora: the target {target:?} names no linear layer; the model has {known:?}")
        }
        Ok(())
    }
}

/// The adapter for the layer that is being built under this name, if it is to have one.
pub(super) fn adapter_for(layer: String) -> Option<LoraConfig> {
    peek(&SEARCH, |search| {
        let Search { adapters, layers } = search.as_mut()?;
        let is_target = adapters.targets.iter().any(|target| names(target, &layer));
        layers.push(layer);
        is_target.then(|| adapters.config())
    })
}
