//! The HTTP client.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use ureq::Body;
use ureq::http::{self, Method, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use crate::error::REDACTED;
use crate::{Error, Result, console};

/// For a connection, and for an answer to begin.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// How often a request is made, and the first and the longest wait between two.
const MOST_TRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const MOST_REDIRECTS: usize = 10;

pub(crate) type Answer = http::Response<Body>;

pub(crate) fn header<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// It trusts the system's certificates and heeds the proxy variables. Any status counts as an answer.
#[derive(Clone)]
pub(crate) struct Request {
    pub method: Method,
    pub url: String,
    /// Goes only to the scheme, host and port of `url`.
    pub token: Option<String>,
    /// Where in the file to start.
    pub first_byte: u64,
    /// For the answer to begin.
    pub patience: Duration,
    /// For all of the body.
    pub transfer_time: Duration,
}

impl Request {
    pub fn new(method: Method, url: &str) -> Self {
        Self {
            method,
            url: url.into(),
            token: None,
            first_byte: 0,
            patience: PATIENCE,
            transfer_time: Duration::from_secs(20 * 60),
        }
    }

    /// The successful answer at the end of any redirects.
    pub fn fetch(&self) -> Result<Answer, ureq::Error> {
        let answer = self.follow_until(|_| false)?;
        if !answer.status().is_success() {
            return Err(ureq::Error::StatusCode(answer.status().as_u16()));
        }
        Ok(answer)
    }

    /// The first answer that is no redirect, or that `is_final`.
    ///
    /// ureq can follow redirects, but passes a token on to any port of the same host or to none.
    pub fn follow_until(&self, is_final: impl Fn(&Answer) -> bool) -> Result<Answer, ureq::Error> {
        let first = parse(&self.url)?;
        let mut url = first.clone();
        for _ in 0..=MOST_REDIRECTS {
            let token = self.token.as_deref().filter(|_| origin(&url) == origin(&first));
            let answer = with_retries(|| self.send(&url, token))?;
            let goes_on = answer.status().is_redirection() && !is_final(&answer);
            match header(&answer, "location").filter(|_| goes_on) {
                Some(location) => url = parse(&resolve(&url, location))?,
                None => return Ok(answer),
            }
        }
        Err(ureq::Error::TooManyRedirects)
    }

    #[allow(deprecated, reason = "the default provider takes minutes to compile")]
    fn send(&self, url: &Uri, token: Option<&str>) -> Result<Answer, ureq::Error> {
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(PATIENCE))
            .timeout_recv_response(Some(self.patience))
            .timeout_recv_body(Some(self.transfer_time));
        let mut request = http::Request::builder().method(&self.method).uri(url);
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if self.first_byte > 0 {
            request = request.header("range", format!("bytes={}-", self.first_byte));
        }
        config.build().new_agent().run(request.body(())?)
    }
}

fn parse(url: &str) -> Result<Uri, ureq::Error> {
    Ok(url.parse().map_err(http::Error::from)?)
}

fn origin(url: &Uri) -> (Option<&str>, Option<String>, u16) {
    let scheme = url.scheme_str();
    let usual_port = if scheme == Some("https") { 443 } else { 80 };
    (scheme, url.host().map(str::to_lowercase), url.port_u16().unwrap_or(usual_port))
}

/// The URL that a redirect from `base` leads to.
fn resolve(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let authority = base.authority().map_or("", |authority| authority.as_str());
    let has_scheme = location.split(['/', '?']).next().is_some_and(|first| first.ends_with(':'));
    if has_scheme {
        location.into()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        let (folder, _) = base.path().rsplit_once('/').unwrap_or_default();
        format!("{scheme}://{authority}{folder}/{location}")
    }
}

/// Makes a request again if its connection is lost, or if the server says that it is busy.
fn with_retries(send: impl Fn() -> Result<Answer, ureq::Error>) -> Result<Answer, ureq::Error> {
    for tries in 0..MOST_TRIES - 1 {
        let (trouble, wait) = match send() {
            Ok(answer) if matches!(answer.status().as_u16(), 429 | 500 | 502 | 503 | 504) => {
                let asked = header(&answer, "retry-after").and_then(|value| value.parse().ok());
                let wait = Duration::from_secs(asked.unwrap_or(1 << tries)).min(LONGEST_WAIT);
                (format!("the server answered with status {}", answer.status().as_u16()), wait)
            }
            Err(error) if is_lost_connection(&error) => {
                (format!("the connection was lost ({error})"), FIRST_WAIT * (1 << tries))
            }
            outcome => return outcome,
        };
        console::warn(format_args!("{trouble}; trying again in {wait:?}"));
        std::thread::sleep(wait);
    }
    send()
}

/// A server that is unknown, refuses the connection or has a bad certificate would do so again.
fn is_lost_connection(error: &ureq::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};

    match error {
        ureq::Error::Io(error) => matches!(
            error.kind(),
            UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe | TimedOut
        ),
        other => matches!(other, ureq::Error::Timeout(_)),
    }
}

/// Fetches a file of at most `max_bytes` within 20 minutes: a small dataset in `prepare_data`, say.
pub fn download(url: &str, max_bytes: u64) -> Result<Vec<u8>> {
    let failure = |why: String| Error::Data(format!("cannot download {url}: {why}"));
    if url.contains(REDACTED) {
        return Err(failure("a stored configuration keeps no secrets; give the URL again".into()));
    }
    let answer = Request::new(Method::GET, url).fetch();
    let content = answer
        .and_then(|mut answer| answer.body_mut().with_config().limit(max_bytes).read_to_vec());
    content.map_err(|error| failure(error.to_string()))
}
