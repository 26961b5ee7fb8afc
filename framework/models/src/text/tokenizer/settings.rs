//! What `transformers` makes of a `tokenizer_config.json`, and of the older files that say the same.
//!
//! It builds some classes of tokenizer anew from their settings. Here a `tokenizer.json` keeps all that no setting
//! speaks of, such as the way in which SmolLM splits digits, since that is what its model was trained with.

use std::collections::BTreeMap;
use std::path::Path;

use candle_lightning::Result;
use candle_lightning::weights::Pretrained;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use crate::config;
use crate::folder::json_if_any;

pub(super) const FILE: &str = "tokenizer_config.json";
pub(super) const ADDED_TOKENS: &str = "added_tokens_decoder";
/// In the order in which they get their ids.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Bert,
    Gpt2,
    Llama,
    Qwen2,
    Roberta,
    /// One that takes the file as it is.
    Generic,
    Other,
}

impl Class {
    fn of(name: Option<&str>, model_type: &str) -> Self {
        match (name.map(|name| name.trim_end_matches("Fast")), model_type) {
            (Some("PreTrainedTokenizer" | "TokenizersBackend"), _) | (Some(_), "mistral") => {
                Self::Generic
            }
            (Some("BertTokenizer" | "DistilBertTokenizer"), _) | (None, "bert" | "distilbert") => {
                Self::Bert
            }
            (Some("GPT2Tokenizer"), _) | (None, "gpt2") => Self::Gpt2,
            (Some("LlamaTokenizer"), _) => Self::Llama,
            (Some("Qwen2Tokenizer"), _) | (None, "qwen2" | "qwen3") => Self::Qwen2,
            (Some("RobertaTokenizer"), _) | (None, "roberta") => Self::Roberta,
            (None, _) => Self::Generic,
            (Some(_), _) => Self::Other,
        }
    }

    /// For each of the [`ROLES`].
    fn usual_tokens(self) -> [&'static str; 7] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Bert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::Gpt2 => [END, END, END, "", "", "", ""],
            Self::Llama => ["<s>", "</s>", "<unk>", "", "", "", ""],
            Self::Qwen2 => ["", END, END, "", END, "", ""],
            Self::Roberta => ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Generic | Self::Other => [""; 7],
        }
    }
}

pub(super) struct Settings {
    keys: Value,
    class: Class,
    /// The ids of an `added_tokens.json`, by their texts.
    listed_apart: BTreeMap<String, u32>,
}

impl Settings {
    pub fn of(source: &Pretrained) -> Result<Self> {
        let object = |name| {
            Ok::<_, candle_lightning::Error>(json_if_any(source, name)?.as_object().cloned())
        };
        let mut keys = object(FILE)?.unwrap_or_default();
        let mut listed_apart = BTreeMap::new();
        if !keys.contains_key(ADDED_TOKENS) {
            keys.extend(object("special_tokens_map.json")?.unwrap_or_default());
            if source.find("added_tokens.json")?.is_some() {
                listed_apart = source.json("added_tokens.json")?;
            }
        }
        let (keys, model) = (Value::from(keys), json_if_any(source, config::FILE)?);
        let name = keys["tokenizer_class"].as_str().or(model["tokenizer_class"].as_str());
        let class = Class::of(name, model["model_type"].as_str().unwrap_or_default());
        Ok(Self { keys, class, listed_apart })
    }

    /// Other tokenizers have a `vocab.txt` too, such as that of Japanese BERT.
    pub fn may_be_bert(&self) -> bool {
        matches!(self.class, Class::Bert | Class::Generic)
    }

    /// The names of the roles that have a token, with its text.
    pub fn roles(&self) -> Vec<(String, String)> {
        self.roles_in(self.class)
    }

    fn roles_in(&self, class: Class) -> Vec<(String, String)> {
        let usual = ROLES.into_iter().zip(class.usual_tokens());
        let mut roles: Map<_, _> = usual.map(|(role, text)| (role.into(), json!(text))).collect();
        let named = [&self.keys, &self.keys["extra_special_tokens"]].map(Value::as_object);
        let named =
            named.into_iter().flatten().flatten().filter(|(key, _)| key.ends_with("_token"));
        roles.extend(named.map(|(role, token)| (role.clone(), token.clone())));
        let with_text = |(role, token): (String, Value)| Some((role, special(&token)?.content));
        roles.into_iter().filter_map(with_text).collect()
    }

    /// The tokenizer of a `vocab.txt`.
    pub fn word_pieces(&self, vocabulary: &Path) -> tokenizers::Result<Tokenizer> {
        let roles = BTreeMap::from_iter(self.roles_in(Class::Bert));
        let text = |role: &str| roles.get(role).cloned().ok_or(format!("it has no {role}"));
        let model =
            WordPiece::from_file(&vocabulary.to_string_lossy()).unk_token(text("unk_token")?);
        let mut tokenizer = Tokenizer::new(model.build()?);
        let with_id = |role| {
            let token = text(role)?;
            let id = tokenizer.token_to_id(&token).ok_or(format!("it has no {token}"))?;
            Ok::<_, String>((token, id))
        };
        let processing = BertProcessing::new(with_id("sep_token")?, with_id("cls_token")?);
        tokenizer.with_pre_tokenizer(Some(BertPreTokenizer)).with_post_processor(Some(processing));
        tokenizer.with_normalizer(Some(BertNormalizer::default()))?;
        self.apply(Class::Bert, tokenizer)
    }

    /// `add_bos_token` and `add_eos_token` change nothing in a `tokenizer.json`, in `transformers` either.
    pub fn applied_to(&self, tokenizer: Tokenizer) -> tokenizers::Result<Tokenizer> {
        self.apply(self.class, tokenizer)
    }

    fn apply(&self, class: Class, mut tokenizer: Tokenizer) -> tokenizers::Result<Tokenizer> {
        match class {
            Class::Bert => self.set_normalizer(&mut tokenizer)?,
            Class::Gpt2 | Class::Qwen2 | Class::Roberta => self.set_prefix_space(&mut tokenizer)?,
            Class::Llama => self.set_spaces(&mut tokenizer)?,
            Class::Generic | Class::Other => {}
        }
        let missing = self.missing_tokens(class, &tokenizer)?;
        if !missing.is_empty() {
            tokenizer.add_tokens(missing)?;
        }
        tokenizer.set_encode_special_tokens(self.keys["split_special_tokens"] == true);
        Ok(tokenizer)
    }

    fn set_normalizer(&self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        let Some(&NormalizerWrapper::BertNormalizer(mut own)) = tokenizer.get_normalizer() else {
            return Ok(());
        };
        let flag = |key: &str| self.keys[key].as_bool();
        own.lowercase = flag("do_lower_case").unwrap_or(own.lowercase);
        own.handle_chinese_chars =
            flag("tokenize_chinese_chars").unwrap_or(own.handle_chinese_chars);
        own.strip_accents =
            self.keys.get("strip_accents").map_or(own.strip_accents, Value::as_bool);
        tokenizer.with_normalizer(Some(own)).map(drop)
    }

    fn set_prefix_space(&self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        let Some(adds_space) = self.keys["add_prefix_space"].as_bool() else { return Ok(()) };
        let mut own = serde_json::to_value(tokenizer.get_pre_tokenizer())?;
        if let Some(step) = step_to_bytes(&mut own) {
            step["add_prefix_space"] = adds_space.into();
            tokenizer.with_pre_tokenizer(Some(part::<PreTokenizerWrapper>(&own)?));
        }
        Ok(())
    }

    /// Older files put a space after every special token, whatever `legacy` says.
    fn set_spaces(&self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        // Some models name this class for a tokenizer of bytes.
        if step_to_bytes(&mut serde_json::to_value(tokenizer.get_pre_tokenizer())?).is_some() {
            return Ok(());
        }
        let adds_space = self.keys["add_prefix_space"] != false;
        let scheme = match (adds_space, self.keys["legacy"] == true) {
            (false, _) => "never",
            (true, false) => "first",
            (true, true) => "always",
        };
        let spaces = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
        let mut decoders = vec![
            json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " }),
            json!({ "type": "ByteFallback" }),
            json!({ "type": "Fuse" }),
        ];
        decoders.extend(
            adds_space.then(|| json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 })),
        );
        let decoder: DecoderWrapper = part(&json!({ "type": "Sequence", "decoders": decoders }))?;
        tokenizer
            .with_pre_tokenizer(Some(part::<PreTokenizerWrapper>(&spaces)?))
            .with_decoder(Some(decoder));
        tokenizer.with_normalizer(None::<NormalizerWrapper>).map(drop)
    }

    /// The added tokens that the `tokenizer` lacks, or has with other options, in the order of their ids.
    fn missing_tokens(
        &self,
        class: Class,
        tokenizer: &Tokenizer,
    ) -> tokenizers::Result<Vec<AddedToken>> {
        let own = tokenizer.get_added_vocabulary();
        // A class's usual token is none if the vocabulary lacks it.
        let roles = self.roles_in(class).into_iter().filter_map(|(role, text)| {
            special(&self.keys[&role]).or_else(|| {
                let is_named = self.keys["extra_special_tokens"][&role] == text;
                (is_named || tokenizer.token_to_id(&text).is_some())
                    .then(|| AddedToken::from(text, true))
            })
        });
        let lists = ["extra_special_tokens", "additional_special_tokens"]
            .map(|key| self.keys[key].as_array());
        let mut specials = Vec::from_iter(roles);
        specials.extend(lists.into_iter().flatten().flatten().filter_map(special));

        let mut listed = BTreeMap::new();
        for (text, &id) in
            self.listed_apart.iter().filter(|(text, _)| !own.get_vocab().contains_key(*text))
        {
            listed.insert(
                id,
                AddedToken::from(text, specials.iter().any(|token| token.content == *text)),
            );
        }
        for (id, token) in self.keys[ADDED_TOKENS].as_object().into_iter().flatten() {
            let unreadable = || format!("the {ADDED_TOKENS} of its {FILE} has {id:?}: {token}");
            let token = added_token(token, token["special"] == true).ok_or_else(unreadable)?;
            listed.insert(id.parse().map_err(|_| unreadable())?, token);
        }
        specials.retain(|token| {
            !own.get_vocab().contains_key(&token.content)
                && listed.values().all(|other| other.content != token.content)
        });
        listed.retain(|id, token| own.get_added_tokens_decoder().get(id) != Some(token));
        Ok(listed.into_values().chain(specials).collect())
    }
}

/// Older files have a special token as an object.
fn special(setting: &Value) -> Option<AddedToken> {
    added_token(setting, true).filter(|token| !token.content.is_empty())
}

fn added_token(setting: &Value, is_special: bool) -> Option<AddedToken> {
    let token = AddedToken::from(setting.as_str().or(setting["content"].as_str())?, is_special);
    let is_on = |key: &str| setting[key] == true;
    let token =
        token.single_word(is_on("single_word")).lstrip(is_on("lstrip")).rstrip(is_on("rstrip"));
    Some(token.normalized(setting["normalized"].as_bool().unwrap_or(!is_special)))
}

/// The step of a `pre_tokenizer` that turns characters into bytes.
fn step_to_bytes(pre_tokenizer: &mut Value) -> Option<&mut Value> {
    if pre_tokenizer["type"] == "ByteLevel" {
        return Some(pre_tokenizer);
    }
    pre_tokenizer.get_mut("pretokenizers")?.as_array_mut()?.iter_mut().find_map(step_to_bytes)
}

/// The library's types borrow from the text that they are read from.
fn part<T: DeserializeOwned>(description: &Value) -> serde_json::Result<T> {
    serde_json::from_str(&description.to_string())
}
