//! Asking the hub about a file, and downloading it whole.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use ureq::http::Method;

use super::environment::{patience, token};
use crate::console::Progress;
use crate::http::{Answer, Request, header};
use crate::{Error, Result, files};

/// A transfer slower than this counts as stalled.
const LEAST_BYTES_PER_SECOND: u64 = 50_000;
/// How often a transfer that breaks off is continued.
const MOST_BREAKS: usize = 5;

fn request(method: Method, url: &str) -> Request {
    Request { token: token(), patience: patience(), ..Request::new(method, url) }
}

/// The hub's own answer about a file, which names the commit. A renamed model redirects to that.
pub fn ask(url: &str) -> Result<Answer, ureq::Error> {
    request(Method::HEAD, url).follow_until(|answer| header(answer, "x-repo-commit").is_some())
}

/// What the hub has said of a file.
pub struct Expected {
    size: Option<u64>,
    /// In hex: the SHA-256 of a large file, and the git hash of another.
    hash: Option<String>,
}

impl Expected {
    pub fn from(answer: &Answer) -> Self {
        // The plain headers of a redirect describe the redirect.
        let of_file = |linked, plain| {
            header(answer, linked)
                .or(header(answer, plain).filter(|_| answer.status().is_success()))
        };
        let etag = of_file("x-linked-etag", "etag")
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let is_hash = |etag: &&str| {
            matches!(etag.len(), 40 | 64) && etag.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        Self {
            size: of_file("x-linked-size", "content-length").and_then(|size| size.parse().ok()),
            hash: etag.filter(is_hash).map(str::to_lowercase),
        }
    }

    fn check_size(&self, size: u64) -> io::Result<()> {
        match self.size.filter(|&expected| expected != size) {
            Some(expected) => {
                Err(io::Error::other(format!("{size} bytes arrived instead of {expected}")))
            }
            None => Ok(()),
        }
    }

    fn check_hash(&self, mut file: &File) -> io::Result<()> {
        let Some(expected) = &self.hash else { return Ok(()) };
        let mut hash = Context::new(&SHA256);
        if expected.len() == 40 {
            hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            hash.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
        }
        file.rewind()?;
        let mut buffer = vec![0; 1 << 16];
        while let len @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..len]);
        }
        let found: String =
            hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if found != *expected {
            return Err(io::Error::other(format!(
                "what arrived has the hash {found} instead of {expected}"
            )));
        }
        Ok(())
    }
}

/// A `body` whose bytes count as `progress`.
struct Watched<'a, R> {
    body: R,
    progress: Option<&'a mut Progress>,
}

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.body.read(buffer)?;
        if let Some(progress) = &mut self.progress {
            progress.advance(len as u64);
        }
        Ok(len)
    }
}

/// `url` names a commit, so every request gets a part of the same file.
pub fn download(url: &str, expected: &Expected, path: &Path, title: &str) -> Result<()> {
    let most_bytes = expected.size.unwrap_or(1 << 30).min(1 << 40);
    let transfer_time = patience() + Duration::from_secs(most_bytes / LEAST_BYTES_PER_SECOND);
    let read_from = |first_byte: u64| {
        let request = Request { first_byte, transfer_time, ..request(Method::GET, url) };
        let answer = request.fetch().map_err(ureq::Error::into_io)?;
        let is_rest = header(&answer, "content-range")
            .is_some_and(|range| range.starts_with(&format!("bytes {first_byte}-")));
        let mut body = answer.into_body().into_reader();
        // A server need not heed the range.
        if !is_rest {
            io::copy(&mut body.by_ref().take(first_byte), &mut io::sink())?;
        }
        io::Result::Ok(body)
    };
    files::check_writable(path)?;
    let mut body = read_from(0).map_err(Error::other)?;
    let mut progress = expected.size.map(|size| Progress::new(title, size));
    files::write_atomically(path, |file| {
        for breaks in 1.. {
            let copied = io::copy(&mut Watched { body, progress: progress.as_mut() }, file);
            let written = file.stream_position()?;
            // A body without a length ends without an error when its connection is lost.
            let Err(error) = copied.and_then(|_| expected.check_size(written)) else { break };
            body =
                (breaks <= MOST_BREAKS).then(|| read_from(written).ok()).flatten().ok_or(error)?;
        }
        file.flush()?;
        expected.check_hash(file.get_ref())
    })
}
