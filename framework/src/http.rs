//! The HTTP client.

use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

use crate::{Error, Result};

/// For a connection, and for an answer to begin.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// It trusts the system's certificates and heeds the proxy variables.
#[allow(deprecated, reason = "the default provider takes minutes to compile")]
pub(crate) fn agent(patience: Duration) -> ureq::Agent {
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider);
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .redirect_auth_headers(RedirectAuthHeaders::SameHost);
    config.timeout_connect(Some(PATIENCE)).timeout_recv_response(Some(patience)).build().new_agent()
}

/// Fetches a file of at most `max_bytes` within 20 minutes: a small dataset in `prepare_data`, say.
pub fn download(url: &str, max_bytes: u64) -> Result<Vec<u8>> {
    let request = agent(PATIENCE)
        .get(url)
        .config()
        .timeout_global(Some(Duration::from_secs(20 * 60)))
        .build();
    let content = request
        .call()
        .and_then(|mut response| response.body_mut().with_config().limit(max_bytes).read_to_vec());
    content.map_err(|error| Error::Data(format!("cannot download {url}: {error}")))
}
