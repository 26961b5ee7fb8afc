//! The HTTP client.

use std::sync::Arc;
use std::time::Duration;

use ureq::Body;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};

use crate::{Error, Result, console};

/// For a connection, and for an answer to begin.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// The requests that a busy server gets, and the longest wait between two.
const MOST_TRIES: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// Makes a request again while the server says that it is busy, after as long as it asks for.
pub(crate) fn with_retries(
    request: impl Fn() -> Result<Response<Body>, ureq::Error>,
) -> Result<Response<Body>, ureq::Error> {
    for tries in 1..MOST_TRIES {
        let answer = request()?;
        let status = answer.status().as_u16();
        if !matches!(status, 429 | 500 | 502 | 503 | 504) {
            return Ok(answer);
        }
        let asked =
            answer.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
        let wait = Duration::from_secs(asked.unwrap_or(1 << (tries - 1))).min(LONGEST_WAIT);
        console::warn(format_args!(
            "the server answered with status {status}; trying again in {wait:?}"
        ));
        std::thread::sleep(wait);
    }
    request()
}

pub(crate) fn require_success(answer: Response<Body>) -> Result<Response<Body>, ureq::Error> {
    if answer.status().is_success() {
        Ok(answer)
    } else {
        Err(ureq::Error::StatusCode(answer.status().as_u16()))
    }
}

/// It trusts the system's certificates and heeds the proxy variables. Any status counts as an answer.
#[allow(deprecated, reason = "the default provider takes minutes to compile")]
pub(crate) fn agent(patience: Duration) -> ureq::Agent {
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider);
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost);
    config.timeout_connect(Some(PATIENCE)).timeout_recv_response(Some(patience)).build().new_agent()
}

/// Fetches a file of at most `max_bytes` within 20 minutes: a small dataset in `prepare_data`, say.
pub fn download(url: &str, max_bytes: u64) -> Result<Vec<u8>> {
    let time = Some(Duration::from_secs(20 * 60));
    let content =
        with_retries(|| agent(PATIENCE).get(url).config().timeout_global(time).build().call())
            .and_then(require_success)
            .and_then(|mut answer| answer.body_mut().with_config().limit(max_bytes).read_to_vec());
    content.map_err(|error| Error::Data(format!("cannot download {url}: {error}")))
}
