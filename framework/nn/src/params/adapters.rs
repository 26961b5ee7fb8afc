//! Choosing, by name, what is trained of a model's layers as they are built.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{Result, bail};
use serde::{Deserialize, Deserializer, Serialize};

use super::building::Building;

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

/// Adapters for the linear layers and embeddings of a model, and what is trained beside them. A layer is chosen by its
/// dotted name or the last parts of that, and the keys mean what they do in PEFT.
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
    /// The layers that get one: PEFT's `target_modules`.
    #[serde(deserialize_with = "one_or_more")]
    pub targets: Vec<String>,
    /// Layers that are trained in full, even inside [`hold`](crate::frozen::hold). They get no adapter.
    #[serde(deserialize_with = "one_or_more")]
    pub modules_to_save: Vec<String>,
    /// For an embedding or an output layer, the ids whose rows are trained. A tied head shares its embedding's.
    pub trainable_token_indices: Option<BTreeMap<String, Vec<u32>>>,
    /// Whether a tied head also shares its embedding's adapter, or its training in full.
    pub ensure_weight_tying: bool,
}

fn one_or_more<'de, D: Deserializer<'de>>(from: D) -> std::result::Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a layer's name or a list of them")]
    enum Names {
        One(String),
        More(Vec<String>),
    }
    Ok(match Names::deserialize(from)? {
        Names::One(name) => vec![name],
        Names::More(names) => names,
    })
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
        Adapters {
            rank,
            alpha,
            dropout,
            targets: targets.into_iter().map(Into::into).collect(),
            modules_to_save: Vec::new(),
            trainable_token_indices: None,
            ensure_weight_tying: false,
        }
    }
}

/// What a linear layer or an embedding is to have beside its weight.
#[derive(Default)]
pub(crate) struct Additions {
    pub adapter: Option<LoraConfig>,
    pub trained_rows: Option<Vec<u32>>,
    pub is_adapter_tied: bool,
}

/// What has been built inside [`Adapters::add_to`].
pub(super) struct Search {
    adapters: Adapters,
    /// The linear layers and embeddings.
    layers: Vec<String>,
    tensors: Vec<String>,
}

fn names(target: &str, layer: &str) -> bool {
    layer.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// The layers that hold `a.b.weight` are `a` and `a.b`.
fn holders(tensor: &str) -> impl Iterator<Item = &str> + Clone {
    tensor.match_indices('.').map(|(dot, _)| &tensor[..dot])
}

impl Adapters {
    fn config(&self) -> LoraConfig {
        LoraConfig { rank: self.rank, alpha: self.alpha, dropout: self.dropout }
    }

    /// Whether the `layer` of this dotted name is among the `targets`, or is trained in full.
    pub fn changes(&self, layer: &str) -> bool {
        self.is_target(layer) || self.trains_in_full(&format!("{layer}.weight"))
    }

    /// Whether `modules_to_save` names a layer that holds the `tensor` of this dotted name.
    pub fn trains_in_full(&self, tensor: &str) -> bool {
        holders(tensor).any(|layer| self.modules_to_save.iter().any(|saved| names(saved, layer)))
    }

    /// The ids that `trainable_token_indices` has for the `layer` of this dotted name.
    pub fn trained_rows(&self, layer: &str) -> Option<&[u32]> {
        let mut entries = self.trainable_token_indices.iter().flatten();
        entries.find(|(target, _)| names(target, layer)).map(|(_, ids)| ids.as_slice())
    }

    fn is_target(&self, layer: &str) -> bool {
        self.targets.iter().any(|target| names(target, layer))
    }

    fn layers_with_rows(&self) -> impl Iterator<Item = &String> {
        self.trainable_token_indices.iter().flat_map(BTreeMap::keys)
    }

    /// Runs `build`, in which each targeted layer that [`linear`](crate::linear()), [`embedding`](crate::embedding())
    /// or one of their like makes gets an adapter. A name that fits no layer is an error.
    pub fn add_to<M, E: From<candle_core::Error>>(
        &self,
        build: impl FnOnce() -> std::result::Result<M, E>,
    ) -> std::result::Result<M, E> {
        if !self.is_on()? {
            return build();
        }
        let search = Search { adapters: self.clone(), layers: Vec::new(), tensors: Vec::new() };
        let build_and_check = || {
            let model = build()?;
            Building::access(|building| building.search.take()).expect("it is set").check()?;
            Ok(model)
        };
        Building::with(|building| &mut building.search, Some(search), build_and_check)
    }

    fn is_on(&self) -> Result<bool> {
        let is_on = self.config().is_on()?;
        if is_on == self.targets.is_empty() {
            bail!("lora: give both a rank above 0 and targets, or neither")
        }
        let has_rows = self.layers_with_rows().next().is_some();
        if !is_on && (has_rows || self.ensure_weight_tying || !self.modules_to_save.is_empty()) {
            bail!(
                "lora: modules_to_save, trainable_token_indices and ensure_weight_tying need a rank above 0"
            )
        }
        Ok(is_on)
    }
}

impl Search {
    fn check(&self) -> Result<()> {
        let adapters = &self.adapters;
        let layers = self.layers.iter().map(String::as_str);
        let targets = adapters.targets.iter().chain(adapters.layers_with_rows());
        check_names(targets, layers.clone(), "linear layer or embedding")?;
        let all_layers = self.tensors.iter().flat_map(|tensor| holders(tensor));
        check_names(adapters.modules_to_save.iter(), all_layers, "layer")?;
        for layer in layers {
            if adapters.trained_rows(layer).is_some() && adapters.changes(layer) {
                bail!(
                    "lora: {layer} is in trainable_token_indices, and also in targets or modules_to_save; choose one"
                )
            }
        }
        Ok(())
    }
}

fn check_names<'a>(
    mut targets: impl Iterator<Item = &'a String>,
    layers: impl Iterator<Item = &'a str> + Clone,
    kind: &str,
) -> Result<()> {
    if let Some(idle) = targets.find(|target| !layers.clone().any(|layer| names(target, layer))) {
        let known: BTreeSet<_> = layers.filter_map(|layer| layer.rsplit('.').next()).collect();
        bail!("lora: {idle:?} names no {kind}; the model has {known:?}")
    }
    Ok(())
}

/// For the linear layer or the embedding that is being built under this name.
pub(crate) fn additions_for(layer: String) -> Additions {
    Building::access(|Building { search, .. }| {
        let Some(Search { adapters, layers, .. }) = search else { return Additions::default() };
        let is_whole = adapters.trains_in_full(&format!("{layer}.weight"));
        let additions = Additions {
            adapter: (adapters.is_target(&layer) && !is_whole).then(|| adapters.config()),
            trained_rows: adapters.trained_rows(&layer).map(Vec::from),
            is_adapter_tied: adapters.ensure_weight_tying,
        };
        layers.push(layer);
        additions
    })
}

/// Whether the `tensor` that a model is asking for is of a layer that is trained in full.
pub(crate) fn is_trained_in_full(tensor: &str) -> bool {
    Building::access(|Building { search, .. }| {
        search.as_mut().is_some_and(|search| {
            search.tensors.push(tensor.into());
            search.adapters.trains_in_full(tensor)
        })
    })
}
