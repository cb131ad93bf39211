//! URLs, for clients that follow redirects one at a time.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ureq::http::Uri;

const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// Where a URL leads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub is_https: bool,
    /// In lower case. An IPv6 address has its brackets.
    pub host: String,
    pub port: u16,
}

/// Gives nothing unless it is a valid http or https URL.
pub fn parse_url(url: &str) -> Option<(Uri, Origin)> {
    let uri: Uri = utf8_percent_encode(url, UNSAFE).to_string().parse().ok()?;
    let is_https = uri
        .scheme_str()
        .filter(|scheme| matches!(*scheme, "http" | "https"))?
        == "https";
    let host = uri.host().filter(|host| !host.is_empty())?;
    // A slash in a password would otherwise make a host of the user's name.
    let port = match uri
        .authority()?
        .as_str()
        .rsplit('@')
        .next()?
        .strip_prefix(host)?
    {
        "" | ":" if is_https => 443,
        "" | ":" => 80,
        _ => uri.port_u16()?,
    };
    let origin = Origin {
        is_https,
        host: host.to_ascii_lowercase(),
        port,
    };
    Some((uri, origin))
}

/// The URL that a redirect from `base` means.
pub fn resolve_location(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let path = base.path();
    let origin = format!(
        "{scheme}://{}",
        base.authority().map_or("", |authority| authority.as_str())
    );
    match location
        .find([':', '/', '?'])
        .map(|at| (at, &location[at..]))
    {
        Some((_, rest)) if rest.starts_with(':') => location.into(),
        Some((0, rest)) if rest.starts_with("//") => format!("{scheme}:{location}"),
        Some((0, rest)) if rest.starts_with('/') => origin + location,
        Some((0, _)) => origin + path + location,
        _ => format!(
            "{origin}{}/{location}",
            path.rsplit_once('/').unwrap_or_default().0
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_are_resolved_against_their_page() {
        let base = Uri::from_static("https://a.test:1/b/c?d");
        let resolved = [
            "http://e.test/f",
            "//e.test",
            "/f",
            "?f",
            "f/g:h",
            "file:///f",
        ]
        .map(|to| resolve_location(&base, to));
        let own = ["/f", "/b/c?f", "/b/f/g:h"].map(|path| format!("https://a.test:1{path}"));
        assert_eq!(
            resolved,
            [
                "http://e.test/f",
                "https://e.test",
                &own[0],
                &own[1],
                &own[2],
                "file:///f"
            ]
        );
    }
}
