//! HTTP URLs, for clients that follow redirects one at a time.

use ureq::http::{HeaderValue, Uri};
use url::Url;

/// The scheme, host and port of a URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpOrigin {
    pub is_https: bool,
    /// In lower case. An IPv6 address has its brackets.
    pub host: String,
    pub port: u16,
}

/// A valid http or https URL.
pub struct HttpUrl {
    pub(crate) url: Url,
    /// What to request. It has the host and port of `origin`.
    pub uri: Uri,
    pub origin: HttpOrigin,
}

impl HttpUrl {
    pub fn parse(text: &str) -> Option<Self> {
        Self::new(Url::parse(text).ok()?)
    }

    /// Resolves a redirect's `Location` header against this URL.
    pub fn redirect(&self, location: &HeaderValue) -> Option<Self> {
        let location = str::from_utf8(location.as_bytes()).ok()?;
        Self::new(self.url.join(location).ok()?)
    }

    fn new(url: Url) -> Option<Self> {
        let is_https = match url.scheme() {
            "http" => false,
            "https" => true,
            _ => return None,
        };
        let origin = HttpOrigin {
            is_https,
            host: url.host_str()?.into(),
            port: url.port_or_known_default()?,
        };
        // Access rules check `origin` and the client connects to `uri`, so the parsers must agree.
        let uri: Uri = url.as_str().parse().ok()?;
        if uri.host() != url.host_str() || uri.port_u16() != url.port() {
            return None;
        }
        Some(Self { url, uri, origin })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_are_resolved_against_their_page() {
        let base = HttpUrl::parse("https://a.test:1/b/c?d").unwrap();
        let cases = [
            ("http://e.test/f", Some("http://e.test/f")),
            ("//e.test", Some("https://e.test/")),
            ("/f", Some("https://a.test:1/f")),
            ("?f", Some("https://a.test:1/b/c?f")),
            ("f/g:h", Some("https://a.test:1/b/f/g:h")),
            ("../f g", Some("https://a.test:1/f%20g")),
            ("file:///f", None),
        ];
        for (location, expected) in cases {
            let resolved = base.redirect(&HeaderValue::from_static(location));
            assert_eq!(resolved.map(|url| url.uri.to_string()).as_deref(), expected);
        }
    }

    #[test]
    fn the_checked_host_is_the_requested_one() {
        let cases = [
            ("http://A.test", "a.test"),
            ("http://a.test@b.test/", "b.test"),
            (r"http://a.test\@b.test/", "a.test"),
            ("http://a.test#@b.test/", "a.test"),
            ("http://[::1]:81/", "[::1]"),
        ];
        for (text, host) in cases {
            let url = HttpUrl::parse(text).unwrap();
            assert_eq!(url.origin.host, host);
            assert_eq!(url.uri.host(), Some(host));
        }
        // A slash in a password must not make a host of the user's name.
        assert!(HttpUrl::parse("http://me:pass/word@a.test").is_none());
    }
}
