//! Files from Hugging Face's hub.
//!
//! `hf-hub` 0.5 lays out the cache, and the transfer is ours. That version's client trusts only its
//! built-in certificates, which shuts out mirrors and company proxies, and never times out. The one of
//! 1.0 neither continues a plain download that breaks off nor checks its size and hash, and does not
//! heed `HF_HUB_OFFLINE`. It also cannot be built without tokio, reqwest and the Xet client.

mod environment;
mod transfer;

use std::collections::BTreeSet;
use std::path::PathBuf;

use hf_hub::{CacheRepo, Repo, RepoType};
use parking_lot::Mutex;
use transfer::{Expected, ask, download};

use crate::http::header;
use crate::{Error, Result, console, files};

/// The paths in the cache of the files that this process has found to be absent, though the hub has not said so for good.
static ABSENT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// Whether `transformers` fetches this file of any model that has it, but may leave no record of one that has not.
fn is_cached_if_present(name: &str) -> bool {
    name == "adapter_config.json" || name.starts_with("additional_chat_templates/")
}

/// The hash becomes a folder's name.
fn as_commit(text: &str) -> Option<String> {
    let text = text.trim();
    (text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| text.to_owned())
}

#[derive(Clone, Debug)]
pub(super) struct Repository {
    id: String,
    revision: String,
}

impl Repository {
    pub fn new(id: &str, revision: &str) -> Self {
        Self { id: id.into(), revision: revision.into() }
    }

    /// The cache's view of the model, and its folder there.
    fn cached(&self) -> (CacheRepo, PathBuf) {
        let cache = environment::cache();
        let repo = Repo::with_revision(self.id.clone(), RepoType::Model, self.revision.clone());
        (cache.repo(repo.clone()), cache.path().join(repo.folder_name()))
    }

    fn failure(&self, name: &str, why: impl std::fmt::Display) -> Error {
        Error::Data(format!("cannot fetch {name} of {:?} from the hub: {why}", self.id))
    }

    /// The file's path in the cache; `None` if the model has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let (cache, folder) = self.cached();
        // Once a model has been fetched it stays at that commit, so that its files belong together.
        let reference = std::fs::read_to_string(folder.join("refs").join(&self.revision));
        let pinned = as_commit(reference.as_ref().unwrap_or(&self.revision));
        let absence = |commit: &str| folder.join(".no_exist").join(commit).join(name);
        // Mirrors give no reason for a 404. Python's tools would believe a record of that for good, so
        // it is kept apart, and counts only when the hub cannot be asked.
        let likely_absence = |commit: &str| folder.join(".not_found").join(commit).join(name);
        if let Some(commit) = &pinned {
            let path = cache.pointer_path(commit).join(name);
            if path.is_file() || absence(commit).exists() || ABSENT.lock().contains(&path) {
                return Ok(path.is_file().then_some(path));
            }
        }
        let note_absence = |commit: &str| {
            ABSENT.lock().insert(cache.pointer_path(commit).join(name));
            Ok(None)
        };
        // To go without a file that the model may have, such as its preprocessing, would change the results.
        let cannot_ask = |why: String| match &pinned {
            Some(commit) if likely_absence(commit).exists() || is_cached_if_present(name) => {
                note_absence(commit)
            }
            Some(commit) => Err(self.failure(
                name,
                format!(
                    "{why}. If the cache has all of the model, give its folder {:?}",
                    cache.pointer_path(commit)
                ),
            )),
            None => Err(self.failure(name, why)),
        };
        if environment::is_offline() {
            return cannot_ask(
                "it is not in the cache, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set".into(),
            );
        }

        let endpoint = environment::endpoint();
        let url = |revision: &str| {
            format!("{endpoint}/{}/resolve/{}/{name}", self.id, revision.replace('/', "%2F"))
        };
        let answer = match ask(&url(pinned.as_ref().unwrap_or(&self.revision))) {
            Ok(answer) => answer,
            Err(error) => {
                return cannot_ask(format!(
                    "{endpoint} cannot be reached ({error}); check the network, or give a folder instead"
                ));
            }
        };
        let commit = pinned.or_else(|| as_commit(header(&answer, "x-repo-commit")?));
        let status = answer.status().as_u16();
        let why = match (status, header(&answer, "x-error-code"), commit) {
            (200..=399, _, Some(commit)) => {
                let path = cache.pointer_path(&commit).join(name);
                let title = format!("Downloading {name} of {}", self.id);
                console::info(&title);
                download(&url(&commit), &Expected::from(&answer), &path, &title)
                    .map_err(|error| self.failure(name, error))?;
                // Other threads may be reading the reference.
                if reference.as_deref().ok().and_then(as_commit).is_none() {
                    cache.create_ref(&commit).map_err(Error::io("write", &folder))?;
                }
                return Ok(Some(path));
            }
            (404, Some("EntryNotFound"), Some(commit)) => {
                return files::write_text(&absence(&commit), "").map(|()| None);
            }
            (404, None, Some(commit)) => {
                // The cache may be another user's, and the answer stands without a record.
                let _ = files::write_text(&likely_absence(&commit), "");
                return note_absence(&commit);
            }
            (404, Some("RevisionNotFound"), _) => format!("it has no revision {:?}", self.revision),
            (401 | 403 | 404, ..) => format!(
                "there is no such file or folder here, and there is no such model or no access to it (status {status}); \
                 check the name, and set HF_TOKEN for a private or gated model"
            ),
            (200..=399, _, None) => format!("{endpoint} names no commit, so it is not a hub"),
            _ => format!("the server answered with status {status}"),
        };
        Err(self.failure(name, why))
    }
}
