//! Making room for a tokenizer's new tokens, and finding the tokens that adapters alone could not teach.

use std::collections::{BTreeMap, BTreeSet};

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::prelude::*;
use candle_lightning::weights::Pretrained;
use candle_lightning::{console, ensure_config};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::LanguageHparams;
use crate::decoder::{DecoderConfig, HEAD};
use crate::text::{ChatTemplate, Formatter, tokenizer_of};

/// A row is untrained if another is nearer to it than this share of the rows' spread. For the markers of a chat
/// it is 0.02 to 0.03 in SmolLM2-135M, and 0.16 to 0.19 in its instruction-tuned model.
const NEAR: f64 = 0.07;
/// This many columns tell a distance well enough.
const COLUMNS: usize = 128;

impl LanguageHparams {
    /// For `fit`, grows the model to the tokenizer's size, and chooses the rows to train beside any adapters.
    pub(in crate::language_model) fn fit_to(
        &mut self,
        formatter: &Formatter,
        invocation: Invocation,
    ) -> Result<()> {
        let published = self.architecture()?;
        let (rows, tokens) = (published.vocab_size(), size_of(formatter.tokenizer()));
        if invocation.command != Command::Fit {
            // A model's own tokenizer may have a token too many that no text uses, such as one for padding.
            ensure_config!(
                tokens <= rows || (self.tokenizer.is_none() && self.added_tokens.is_empty()),
                "the tokenizer of {:?} has {tokens} tokens, but the model's vocab_size is {rows}; only `fit` adds rows",
                self.tokenizer_source()
            );
            return Ok(());
        }

        let earlier = self.run_to_resume(invocation)?;
        let earlier_rows = earlier.as_ref().and_then(|run| run.architecture.as_ref());
        if tokens > rows && earlier_rows.is_none_or(|earlier| earlier.vocab_size() > rows) {
            console::info(format_args!("The vocabulary grows from {rows} to {tokens} tokens."));
            self.architecture = Some(published.clone().grown_to(tokens));
        }
        if self.lora.rank == 0 {
            return Ok(());
        }
        if self.lora.trainable_token_indices.is_none() {
            self.lora.trainable_token_indices = match earlier {
                Some(run) => run.lora.trainable_token_indices,
                None => self.rows_to_train(&published, formatter)?,
            };
        }
        self.announce_rows(formatter, rows..tokens)
    }

    /// The hyperparameters of a run that this one may continue. Its choices stand, whatever has become of its weights.
    fn run_to_resume(&self, invocation: Invocation) -> Result<Option<Self>> {
        let sections = invocation.sections_to_resume("model")?;
        let mut runs = sections.iter().filter_map(|section| Self::deserialize(section).ok());
        Ok(runs.find(|run| {
            let has_moved = self.pretrained.is_dir() && !run.pretrained.exists();
            let mut lora = run.lora.clone();
            lora.trainable_token_indices.clone_from(&self.lora.trainable_token_indices);
            (run.pretrained == self.pretrained || has_moved)
                && run.files_hash == self.files_hash
                && lora == self.lora
        }))
    }

    /// The unknown tokens, for each of the tables in which nothing else would tell them apart.
    fn rows_to_train(
        &self,
        published: &DecoderConfig,
        formatter: &Formatter,
    ) -> Result<Option<BTreeMap<String, Vec<u32>>>> {
        let adapters = published.spelled_out(&self.lora);
        let mut tables = published.tables();
        tables.retain(|table| !adapters.changes(table));
        // PEFT gives the embedding's rows to a head that the base ties, and so cannot adapt that head too.
        if adapters.changes(HEAD) && DecoderConfig::read_file(&self.pretrained)?.has_tied_head() {
            tables.clear();
        }
        if tables.is_empty() {
            return Ok(None);
        }
        let ids = Vec::from_iter(self.unknown_tokens(published, formatter)?);
        let names = tables.into_iter().filter_map(|table| table.rsplit('.').next());
        Ok((!ids.is_empty()).then(|| names.map(|name| (name.into(), ids.clone())).collect()))
    }

    /// Those that are new, and those that the template writes and the model has never learnt.
    fn unknown_tokens(
        &self,
        published: &DecoderConfig,
        formatter: &Formatter,
    ) -> Result<BTreeSet<u32>> {
        let tokenizer = formatter.tokenizer();
        let source = Pretrained::open(&self.pretrained)?;
        // Many models have spare rows, which new tokens take first.
        let mut known = published.vocab_size();
        let is_own = self.tokenizer.is_none() && self.added_tokens.is_empty();
        if !is_own && source.find("tokenizer.json")?.is_some() {
            known = known.min(size_of(&tokenizer_of(&self.pretrained)?));
        }
        let mut unknown = BTreeSet::from_iter(known as u32..size_of(tokenizer) as u32);

        let mut markers = markers_of_template(formatter);
        if self.chat_template.is_some() && matches!(ChatTemplate::of(&self.pretrained), Ok(None)) {
            // A model that has no template has seen no chats.
            let of_texts = [formatter.start_of_text(), formatter.end_of_text()];
            unknown.extend(markers.iter().filter(|&&id| !of_texts.contains(&Some(id))));
        }
        markers.retain(|id| !unknown.contains(id));
        if markers.is_empty() || !source.has_weights().unwrap_or(false) {
            return Ok(unknown);
        }
        let weights = published.weights(&self.pretrained);
        for table in published.tables() {
            if let Some(table) = weights.tensor(&format!("{table}.weight"))? {
                unknown.extend(untrained_among(&markers, &table)?);
            }
        }
        Ok(unknown)
    }

    /// Says which rows are trained, and refuses a choice that leaves out a `new` token.
    fn announce_rows(&self, formatter: &Formatter, new: std::ops::Range<usize>) -> Result<()> {
        const SHOWN: usize = 8;
        let layers = self.lora.trainable_token_indices.iter().flatten();
        let ids = BTreeSet::from_iter(layers.flat_map(|(_, ids)| ids.iter().copied()));
        if ids.is_empty() {
            return Ok(());
        }
        let text = |id: u32| formatter.tokenizer().id_to_token(id).unwrap_or(id.to_string());
        if let Some(id) = new.map(|id| id as u32).find(|id| !ids.contains(id)) {
            return Err(Error::Config(format!(
                "the new token {:?} has the id {id}, which is not among the model.lora.trainable_token_indices; \
                 add it or, if those are an adapter's, start from a merged export",
                text(id)
            )));
        }
        let mut shown = Vec::from_iter(ids.iter().take(SHOWN).map(|&id| text(id)));
        shown.extend((ids.len() > SHOWN).then(|| format!("and {} more", ids.len() - SHOWN)));
        console::info(format_args!(
            "The rows of these tokens are trained beside the adapters: {}",
            shown.join(" ")
        ));
        Ok(())
    }
}

fn size_of(tokenizer: &Tokenizer) -> usize {
    tokenizer.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1)
}

/// The added tokens that the template has in its text, or puts together in a plain chat.
fn markers_of_template(formatter: &Formatter) -> BTreeSet<u32> {
    let Some(template) = formatter.template() else { return BTreeSet::new() };
    let texts = [template.text(), template.tool_use_text().unwrap_or_default()];
    let chat = ["user", "assistant"].map(|role| json!({ "role": role, "content": "Hello" }));
    let written = formatter.chat(&chat, &Value::Null).map(|sample| sample.ids).unwrap_or_default();
    let added = formatter.tokenizer().get_added_vocabulary().get_vocab().iter();
    let is_written = |(token, id): &(&String, &u32)| {
        !token.trim().is_empty()
            && (written.contains(id) || texts.iter().any(|text| text.contains(*token)))
    };
    added.filter(is_written).map(|(_, &id)| id).collect()
}

/// Those of the `ids` whose row in the `table` is nearly another's. Tokens that training never saw all get the same
/// gradients, and so end up alike. No change to the other layers can then make the model prefer one of them.
fn untrained_among(ids: &BTreeSet<u32>, table: &Tensor) -> Result<Vec<u32>> {
    let (rows, width) = table.dims2()?;
    let table = table.narrow(1, 0, width.min(COLUMNS))?.to_dtype(DType::F32)?.to_vec2::<f32>()?;
    let distance = |first: &[f32], second: &[f32]| {
        f64::from(first.iter().zip(second).map(|(a, b)| (a - b) * (a - b)).sum::<f32>())
    };
    let mut mean = vec![0.; width.min(COLUMNS)];
    for row in &table {
        mean.iter_mut().zip(row).for_each(|(sum, value)| *sum += value / rows as f32);
    }
    let variance = table.iter().map(|row| distance(row, &mean)).sum::<f64>() / rows as f64;
    let is_untrained = |&id: &u32| {
        let Some(own) = table.get(id as usize) else { return true };
        let mut others = table.iter().enumerate().filter(|&(other, _)| other != id as usize);
        others.any(|(_, row)| distance(row, own) <= NEAR * NEAR * variance)
    };
    Ok(ids.iter().copied().filter(is_untrained).collect())
}
