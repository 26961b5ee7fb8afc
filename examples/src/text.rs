//! What the text models share: tokenizers, and the hub's layout.

use std::path::{Path, PathBuf};

use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Pretrained};
use candle_lightning::{candle, ensure_config};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::{AddedToken, Tokenizer};

const TOKENIZER_FILES: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.txt"];

/// Reads a `tokenizer.json`, and turns its padding and truncation off.
pub(crate) fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_file(path)
        .map_err(|error| Error::Data(format!("cannot read the tokenizer {path:?}: {error}")))?;
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::other)?;
    Ok(tokenizer)
}

/// Many BERT models were published with only a `vocab.txt`.
pub(crate) fn tokenizer_of(pretrained: &Path) -> Result<Tokenizer> {
    let source = Pretrained::open(pretrained)?;
    if source.find("tokenizer.json")?.is_none()
        && let Some(vocabulary) = source.find("vocab.txt")?
    {
        let settings: Option<Value> = source
            .find("tokenizer_config.json")?
            .map(|_| source.json("tokenizer_config.json"))
            .transpose()?;
        return word_pieces(&vocabulary, &settings.unwrap_or_default()).map_err(|error| {
            Error::Data(format!("cannot read the tokenizer {vocabulary:?}: {error}"))
        });
    }
    read_tokenizer(&source.file("tokenizer.json")?)
}

/// What `transformers` makes of a vocabulary and the `settings` of its `tokenizer_config.json`.
fn word_pieces(vocabulary: &Path, settings: &Value) -> tokenizers::Result<Tokenizer> {
    let special = |key: &str, default: &str| {
        let given = settings[key].as_str().or(settings[key]["content"].as_str());
        given.unwrap_or(default).to_owned()
    };
    let unknown = special("unk_token", "[UNK]");
    let start = special("cls_token", "[CLS]");
    let end = special("sep_token", "[SEP]");
    let model = WordPiece::from_file(&vocabulary.to_string_lossy()).unk_token(unknown.clone());
    let mut tokenizer = Tokenizer::new(model.build()?);
    let with_id = |token: &String| {
        Ok::<_, String>((
            token.clone(),
            tokenizer.token_to_id(token).ok_or(format!("it has no {token}"))?,
        ))
    };
    let processing = BertProcessing::new(with_id(&end)?, with_id(&start)?);
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer)).with_post_processor(Some(processing));
    let is_on = |key: &str| settings[key] != false;
    let strips_accents = settings["strip_accents"].as_bool();
    let normalizer = BertNormalizer::new(
        true,
        is_on("tokenize_chinese_chars"),
        strips_accents,
        is_on("do_lower_case"),
    );
    tokenizer.with_normalizer(Some(normalizer))?;

    let specials =
        [unknown, start, end, special("pad_token", "[PAD]"), special("mask_token", "[MASK]")];
    let known = specials.into_iter().filter(|token| tokenizer.token_to_id(token).is_some());
    let tokens: Vec<_> = known.map(|token| AddedToken::from(token, true)).collect();
    tokenizer.add_special_tokens(tokens)?;
    Ok(tokenizer)
}

/// An export that is given as `weights` has all that its published model had, and needs no network.
pub(crate) fn prefer_folder(pretrained: &mut PathBuf, weights: Option<&Path>) {
    if let Some(folder) = weights.filter(|weights| weights.join("config.json").is_file()) {
        *pretrained = folder.to_owned();
    }
}

/// The `config.json` of a model, which must be of this `kind`.
pub(crate) fn config_of<T: DeserializeOwned>(pretrained: &Path, kind: &str) -> Result<T> {
    let source = Pretrained::open(pretrained)?;
    let found = source.json::<Value>("config.json")?["model_type"].take();
    ensure_config!(
        found == kind,
        "the model_type of {pretrained:?} is {found}, but this program trains {kind:?}"
    );
    source.json("config.json")
}

/// Makes `export` a folder that `transformers` loads as its class `architecture`.
pub(crate) fn export_folder(
    export: &mut Export,
    pretrained: &Path,
    architecture: &str,
    changes: Value,
) -> Result<()> {
    let source = Pretrained::open(pretrained)?;
    let mut config: Map<String, Value> = source.json("config.json")?;
    // These described the published weights, and not ours.
    config.retain(|key, _| {
        !["dtype", "torch_dtype", "_num_labels", "num_labels"].contains(&key.as_str())
    });
    config.insert("architectures".into(), [architecture].into());
    config.extend(changes.as_object().cloned().unwrap_or_default());
    export.add_file("config.json", format!("{:#}\n", Value::from(config)));
    export.copy_files(&source, &TOKENIZER_FILES)
}

/// The embeddings of the first `tokens` positions.
pub(crate) fn positions(table: &nn::Embedding, tokens: usize) -> candle::Result<Tensor> {
    Tensor::arange(0, tokens as u32, &Device::Cpu)?.apply(table)
}
