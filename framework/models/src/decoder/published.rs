//! What a decoder's weights and its adapters say of it, beyond its `config.json`.

use std::path::{Path, PathBuf};

use candle_lightning::nn::lora::Adapters;
use candle_lightning::weights::{Pretrained, Weights};
use candle_lightning::{Result, ensure_config};

use super::config::{DecoderConfig, HEAD, Vocabulary};
use super::feed_forward::Mlp;
use crate::folder::{ADAPTER_FILE, json_if_any};

const ALL_LINEAR: &str = "all-linear";

impl DecoderConfig {
    /// That of a folder or a hub id. A key that asks for other arithmetic than the model's is refused.
    ///
    /// As in `transformers`, a head is not tied if the weights have one that differs from the embedding. An adapter
    /// may untie it too, and change the number of tokens.
    pub fn read(source: impl AsRef<Path>) -> Result<Self> {
        let source = source.as_ref();
        let mut config = Self::read_file(source)?;
        if !config.is_tied_at(source)? {
            config = config.untied();
        }
        let model = Pretrained::open(source)?;
        let Some(adapters) = model.adapters()? else { return Ok(config) };
        let task = json_if_any(&model, ADAPTER_FILE)?["task_type"].take();
        ensure_config!(
            task != "SEQ_CLS" && task != "TOKEN_CLS",
            "{source:?} is an adapter for the task {task}, and a decoder has no head but that for the next token"
        );
        config.adapted_by(&adapters).resized_by(&adapters, source)
    }

    /// The weights of `source`, whether they were saved with the output layer or without.
    pub fn weights(&self, source: impl Into<PathBuf>) -> Weights {
        let source = source.into();
        // What is wrong with the source is said when its weights are read.
        let is_tied = self.has_tied_head()
            || Self::read_file(&source).and_then(|own| own.is_tied_at(&source)).unwrap_or(false);
        let mut weights = self.renamed(&source);
        if is_tied {
            let [embedding, head] = self.tied_weights();
            weights = weights.tied(embedding, head);
        }
        // Old files hold constants: GPT-2's causal mask, and Llama's frequencies.
        let constants = ["*.attn.bias", "*.attn.masked_bias", "*.rotary_emb.inv_freq"];
        weights.unused(constants).unused(self.has_tied_head().then_some(HEAD))
    }

    /// The model that these `adapters` make of it. As in PEFT, they untie the head if they treat it and the embedding
    /// differently.
    #[must_use]
    pub fn adapted_by(self, adapters: &Adapters) -> Self {
        let embedding = self.embedding();
        let changes_one = adapters.changes(embedding) || adapters.changes(HEAD);
        let rows_of = |layer| adapters.trained_rows(layer).filter(|ids| !ids.is_empty());
        let has_own_rows = rows_of(HEAD).is_some() && rows_of(HEAD) != rows_of(embedding);
        if (changes_one && !adapters.ensure_weight_tying) || has_own_rows {
            self.untied()
        } else {
            self
        }
    }

    /// The `adapters` with its own layers: PEFT's usual ones if there are no targets, those of `all-linear`, and the
    /// embedding in place of a tied head. A layer with an empty list of ids gets no trained rows.
    pub fn spelled_out(&self, adapters: &Adapters) -> Adapters {
        let spell = |name: &String| match name.as_str() {
            ALL_LINEAR => self.all_lora_targets().iter().map(|&layer| layer.into()).collect(),
            HEAD if self.has_tied_head() => vec![self.embedding().into()],
            _ => vec![name.clone()],
        };
        let mut spelled = adapters.clone();
        spelled.targets = adapters.targets.iter().flat_map(spell).collect();
        spelled.modules_to_save = adapters.modules_to_save.iter().flat_map(spell).collect();
        if adapters.targets.is_empty() && adapters.rank > 0 {
            spelled.targets = self.usual_lora_targets().iter().map(|&layer| layer.into()).collect();
        }
        if let Some(rows) = &mut spelled.trainable_token_indices {
            rows.retain(|layer, ids| !(ids.is_empty() || (layer == HEAD && self.has_tied_head())));
        }
        spelled
    }

    /// Whether these `adapters` change any expert.
    pub(crate) fn has_adapted_experts(&self, adapters: &Adapters) -> bool {
        let Self::Llama(config) = self else { return false };
        let mut layers = (0..config.num_hidden_layers).flat_map(|layer| {
            let experts = config.experts(layer).map_or(0, |experts| experts.num_experts);
            (0..experts).map(move |expert| format!("model.layers.{layer}.mlp.experts.{expert}"))
        });
        layers.any(|expert| {
            Mlp::USUAL_NAMES.iter().any(|name| adapters.changes(&format!("{expert}.{name}")))
        })
    }

    fn untied(self) -> Self {
        let vocabulary = Vocabulary { is_tied: false, ..self.vocabulary() };
        self.with_vocabulary(vocabulary)
    }

    fn tied_weights(&self) -> [String; 2] {
        [self.embedding(), HEAD].map(|layer| format!("{layer}.weight"))
    }

    fn renamed(&self, source: &Path) -> Weights {
        let (prefix, layers) = match self {
            Self::Llama(_) => ("model", &["embed_tokens.", "layers.", "norm."][..]),
            Self::Gpt2(_) => ("transformer", &["wte.", "wpe.", "h.", "ln_f."][..]),
        };
        let rename =
            |weights: Weights, layer: &&str| weights.rename(*layer, format!("{prefix}.{layer}"));
        layers.iter().fold(Weights::new(source), rename)
    }

    /// Whether it ties the head, and the weights of `source` do not speak against that.
    fn is_tied_at(&self, source: &Path) -> Result<bool> {
        if !self.has_tied_head() {
            return Ok(false);
        }
        let has_weights = match Pretrained::open(source)?.has_weights() {
            // They have a name that is not read, and so will be given as `weights`.
            Err(_) if source.is_dir() => false,
            found => found?,
        };
        let [embedding, head] = self.tied_weights();
        Ok(!has_weights || !self.renamed(source).differ(&embedding, &head)?)
    }

    /// An adapter has its own tables if they were resized, unless it has trained all the new rows.
    fn resized_by(self, adapters: &Adapters, source: &Path) -> Result<Self> {
        let weights = self.weights(source);
        let mut sizes = Vec::new();
        for table in self.tables() {
            let weight = weights.tensor(&format!("{table}.weight"))?;
            sizes.extend(weight.and_then(|weight| weight.dims().first().copied()));
        }
        let published = self.vocabulary();
        let size =
            sizes.iter().copied().find(|&size| size != published.size).unwrap_or(published.size);
        let ids = adapters.trainable_token_indices.iter().flatten().flat_map(|(_, ids)| ids);
        let size = ids.map(|&id| id as usize + 1).fold(size, usize::max);
        let resized_from = sizes.into_iter().find(|&stored| stored != size);
        Ok(self.with_vocabulary(Vocabulary { size, resized_from, ..published }))
    }
}
