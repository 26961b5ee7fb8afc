//! Files from Hugging Face's hub.
//!
//! `hf-hub` lays out the cache. The transfer is ours, since that crate's blocking client trusts
//! only its built-in certificates, which shuts out mirrors and company proxies, and never times out.

mod environment;
mod transfer;

use std::path::PathBuf;

use hf_hub::{CacheRepo, Repo, RepoType};
use transfer::{Expected, ask, download, header};

use crate::{Error, Result, console, files};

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
        if let Some(commit) = &pinned {
            let path = cache.pointer_path(commit).join(name);
            if path.is_file() || absence(commit).exists() {
                return Ok(path.is_file().then_some(path));
            }
        }
        // As in `transformers`, a model that is in the cache makes do with the files that it has there.
        let do_without = |why: String| {
            if pinned.is_none() {
                return Err(self.failure(name, why));
            }
            console::warn(format_args!("going without {name} of {}: {why}", self.id));
            Ok(None)
        };
        if environment::is_offline() {
            return do_without(
                "it is not in the cache, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set".into(),
            );
        }

        let endpoint = environment::endpoint();
        let url = |revision: &str| {
            format!("{endpoint}/{}/resolve/{}/{name}", self.id, revision.replace('/', "%2F"))
        };
        let answer = match ask(&endpoint, &url(pinned.as_ref().unwrap_or(&self.revision))) {
            Ok(answer) => answer,
            Err(error) => {
                return do_without(format!(
                    "{endpoint} cannot be reached ({error}); check the network, or give a folder instead"
                ));
            }
        };
        let commit = pinned.or_else(|| as_commit(header(&answer, "x-repo-commit")?));
        let status = answer.status().as_u16();
        let why = match (status, header(&answer, "x-error-code"), commit) {
            (200..=399, _, Some(commit)) => {
                let path = cache.pointer_path(&commit).join(name);
                console::info(format_args!("Downloading {name} of {}", self.id));
                download(&url(&commit), &Expected::from(&answer), &path)
                    .map_err(|error| self.failure(name, error))?;
                cache.create_ref(&commit).map_err(Error::io("write", &folder))?;
                return Ok(Some(path));
            }
            (404, Some("EntryNotFound"), Some(commit)) => {
                return files::write_text(&absence(&commit), "").map(|()| None);
            }
            // Mirrors give no reason. Python's tools would believe a record for good, so none is made.
            (404, None, Some(_)) => return Ok(None),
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
