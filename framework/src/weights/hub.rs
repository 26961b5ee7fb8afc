//! Files from Hugging Face's hub.
//!
//! `hf-hub` lays out the cache. The transfer is ours, since that crate's blocking client trusts
//! only its built-in certificates, which shuts out mirrors and company proxies, and never times out.

use std::io::Seek;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{Cache, CacheRepo, Repo, RepoType};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::http::Response;
use ureq::{Body, RequestBuilder};

use crate::{Error, Result, console, files, http};

/// A transfer slower than this counts as stalled.
const LEAST_BYTES_PER_SECOND: u64 = 50_000;
/// How often a transfer that breaks off is continued.
const MOST_BREAKS: usize = 5;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Cache {
    match variable("XDG_CACHE_HOME").filter(|_| variable("HF_HOME").is_none()) {
        Some(caches) => Cache::new(PathBuf::from(caches).join("huggingface/hub")),
        None => Cache::from_env(),
    }
}

fn with_token<B>(request: RequestBuilder<B>) -> RequestBuilder<B> {
    let from_file = || match variable("HF_TOKEN_PATH") {
        Some(path) => std::fs::read_to_string(path).ok(),
        None => home().token(),
    };
    match variable("HF_TOKEN").or_else(from_file) {
        Some(token) => request.header("authorization", format!("Bearer {}", token.trim())),
        None => request,
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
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
        let cache = variable("HF_HUB_CACHE").map_or_else(home, |dir| Cache::new(dir.into()));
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
        let pinned = as_commit(
            &std::fs::read_to_string(folder.join("refs").join(&self.revision))
                .unwrap_or_else(|_| self.revision.clone()),
        );
        let absence = |commit: &str| folder.join(".no_exist").join(commit).join(name);
        if let Some(commit) = &pinned {
            let path = cache.pointer_path(commit).join(name);
            if path.is_file() || absence(commit).exists() {
                return Ok(path.is_file().then_some(path));
            }
        }
        let is_on =
            |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        if variable("HF_HUB_OFFLINE").is_some_and(is_on) {
            return match pinned {
                Some(_) => {
                    console::warn(format_args!(
                        "{name} of {} is not in the cache, and HF_HUB_OFFLINE is set",
                        self.id
                    ));
                    Ok(None)
                }
                None => {
                    Err(self.failure(name, "it is not in the cache, and HF_HUB_OFFLINE is set"))
                }
            };
        }

        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/');
        let url = |revision: &str| format!("{endpoint}/{}/resolve/{revision}/{name}", self.id);
        let unreachable = |error| {
            self.failure(name, format!("{endpoint} cannot be reached ({error}); check the network, or give a folder instead"))
        };
        let answer =
            ask(endpoint, &url(pinned.as_ref().unwrap_or(&self.revision))).map_err(unreachable)?;
        let commit = pinned.or_else(|| as_commit(header(&answer, "x-repo-commit")?));
        match (answer.status().as_u16(), commit) {
            (200..=399, Some(commit)) => {
                let path = cache.pointer_path(&commit).join(name);
                let size = header(&answer, "x-linked-size").or(header(&answer, "content-length")).and_then(|size| size.parse().ok());
                console::info(format_args!("Downloading {name} of {}", self.id));
                download(&url(&commit), size, &path).map_err(|error| self.failure(name, error))?;
                cache.create_ref(&commit).map_err(Error::io("write", &folder))?;
                Ok(Some(path))
            }
            (404, Some(commit)) => files::write_text(&absence(&commit), "").map(|()| None),
            (status @ (401 | 403 | 404), _) => Err(self.failure(
                name,
                format!("there is no such model, or no access to it (status {status}); check the id, and set HF_TOKEN for a private or gated model"),
            )),
            (200..=399, None) => Err(self.failure(name, format!("{endpoint} names no commit, so it is not a hub"))),
            (status, _) => Err(self.failure(name, format!("the server answered with status {status}"))),
        }
    }
}

fn patience() -> Duration {
    let seconds =
        variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
    seconds.map_or(http::PATIENCE, |seconds| Duration::from_secs(seconds.into()))
}

/// The hub's own answer about a file: only the redirects of a renamed model are followed.
fn ask(endpoint: &str, url: &str) -> Result<Response<Body>, ureq::Error> {
    let mut url = url.to_owned();
    for _ in 0..5 {
        let request = with_token(http::agent(patience()).head(&url));
        let answer =
            request.config().max_redirects(0).http_status_as_error(false).build().call()?;
        match header(&answer, "location")
            .filter(|to| to.starts_with('/') && header(&answer, "x-repo-commit").is_none())
        {
            Some(to) => url = format!("{endpoint}{to}"),
            None => return Ok(answer),
        }
    }
    Err(ureq::Error::TooManyRedirects)
}

/// `url` names a commit, so every request gets a part of the same file.
fn download(url: &str, size: Option<u64>, path: &Path) -> Result<()> {
    let time = patience()
        + Duration::from_secs(size.unwrap_or(1 << 30).min(1 << 40) / LEAST_BYTES_PER_SECOND);
    let request = || {
        with_token(http::agent(patience()).get(url)).config().timeout_recv_body(Some(time)).build()
    };
    let rest_from = |first: u64| {
        let answer = request().header("range", format!("bytes={first}-")).call().ok()?;
        header(&answer, "content-range")?
            .starts_with(&format!("bytes {first}-"))
            .then(|| answer.into_body())
    };
    let mut body = request().call().map_err(Error::other)?.into_body();
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")
        .map_err(Error::other)?;
    let bar = body
        .content_length()
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    files::write_atomically(path, |file| {
        let mut breaks = 0;
        while let Err(error) = std::io::copy(&mut bar.wrap_read(body.into_reader()), file) {
            let written = file.stream_position()?;
            breaks += 1;
            body = (breaks <= MOST_BREAKS).then(|| rest_from(written)).flatten().ok_or(error)?;
            bar.set_position(written);
        }
        Ok(())
    })
}
