//! Keeping the secrets in URLs out of what is shown and stored.

/// What stands in for a secret.
pub(crate) const REDACTED: &str = "***";

/// A parameter of a query is secret if its name contains one of these.
const SECRET_NAMES: [&str; 7] = ["token", "key", "secret", "sig", "pass", "auth", "credential"];

/// `text` without the passwords and tokens of any URLs in it.
pub(crate) fn redact(text: &str) -> String {
    let mut pieces = text.split("://");
    let mut redacted = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let scheme = redacted.rsplit(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
        let is_http = ["http", "https"].contains(&scheme.to_lowercase().as_str());
        let end = piece.find(|c: char| c.is_whitespace() || c == '"').unwrap_or(piece.len());
        let (mut address, after) = piece.split_at(end);
        redacted.push_str("://");
        // Over HTTP a name without a password is a token. Elsewhere it is a name, as in `ssh://git@host`.
        if let Some(user) = user_of(address).filter(|user| is_http || user.contains(':')) {
            redacted.push_str(REDACTED);
            address = &address[user.len()..];
        }
        redacted.push_str(&without_secret_parameters(address));
        redacted.push_str(after);
    }
    redacted
}

/// What comes before the `@` in a URL without its scheme.
fn user_of(address: &str) -> Option<&str> {
    let authority = address.split(['/', '?', '#']).next()?;
    let host = authority.rsplit(['@', ']']).next()?;
    let has_bad_port = host.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
    // A password with a `/` that is not escaped makes no valid URL, but an error quotes it all the same.
    let searched = if has_bad_port { address } else { authority };
    Some(&address[..searched.rfind('@')?])
}

fn without_secret_parameters(address: &str) -> String {
    let Some((path, query)) = address.split_once('?') else { return address.into() };
    let is_secret = |name: &str| SECRET_NAMES.iter().any(|part| name.to_lowercase().contains(part));
    let parameters = query.split('&').map(|parameter| match parameter.split_once('=') {
        Some((name, _)) if is_secret(name) => format!("{name}={REDACTED}"),
        _ => parameter.into(),
    });
    format!("{path}?{}", parameters.collect::<Vec<_>>().join("&"))
}
