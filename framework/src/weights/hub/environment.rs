//! The variables that Python's `huggingface_hub` heeds.

use std::path::PathBuf;
use std::time::Duration;

use hf_hub::Cache;

use crate::http;

/// The first of these variables that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(names: &[&str]) -> bool {
    variable(names)
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn home() -> Cache {
    match variable(&["XDG_CACHE_HOME"]).filter(|_| variable(&["HF_HOME"]).is_none()) {
        Some(caches) => Cache::new(PathBuf::from(caches).join("huggingface/hub")),
        None => Cache::from_env(),
    }
}

pub fn cache() -> Cache {
    variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
        .map_or_else(home, |dir| Cache::new(dir.into()))
}

pub fn endpoint() -> String {
    let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
    endpoint.trim_end_matches('/').to_owned()
}

pub fn token() -> Option<String> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    let from_file = || match variable(&["HF_TOKEN_PATH"]) {
        Some(path) => std::fs::read_to_string(path).ok(),
        None => home().token(),
    };
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(from_file)?;
    Some(token.trim().to_owned())
}

pub fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub fn patience() -> Duration {
    let seconds =
        variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse::<u32>().ok());
    seconds.map_or(http::PATIENCE, |seconds| Duration::from_secs(seconds.into()))
}
