//! Follows redirects one at a time, so that every host on the way is checked.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use budget::Budget;
use ops::{Result, bail, error};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ureq::Agent;
use ureq::http::Uri;

use crate::access::read_within_limit;

const TIME_LIMIT: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 5;
const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

static AGENT: LazyLock<Agent> = LazyLock::new(|| checkpoint::http_client().max_redirects(0).build().into());

pub fn download(url: &str, budget: &Budget, check: impl Fn(&str, u16) -> Result<()>) -> Result<Vec<u8>> {
    let (mut url, deadline) = (url.to_owned(), Instant::now() + TIME_LIMIT);
    for _ in 0..=MAX_REDIRECTS {
        // The value that is checked is the one that is connected to, so no second parser can read it otherwise.
        let uri = utf8_percent_encode(&url, UNSAFE).to_string().parse::<Uri>().unwrap_or_default();
        let (host, port) = match (uri.scheme_str(), uri.host()) {
            (Some("http"), Some(host)) => (host, uri.port_u16().unwrap_or(80)),
            (Some("https"), Some(host)) => (host, uri.port_u16().unwrap_or(443)),
            _ => bail!("bad-image", "it is not, or redirects to what is not, a valid http or https URL"),
        };
        check(host, port)?;
        let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        let reply = AGENT.get(&uri).config().timeout_global(Some(left)).build().call();
        let reply = reply.map_err(|cause| error!("bad-image", "it cannot be fetched from {host}: {cause}"))?;
        match reply.headers().get("location").filter(|_| reply.status().is_redirection()) {
            Some(location) => url = resolve(&uri, &String::from_utf8_lossy(location.as_bytes())),
            None if reply.status().is_success() => return read_within_limit(reply.into_body().into_reader(), budget),
            None => bail!("bad-image", "it cannot be fetched: {host} answered {}", reply.status()),
        }
    }
    bail!("bad-image", "it redirects more than {MAX_REDIRECTS} times")
}

fn resolve(base: &Uri, location: &str) -> String {
    let (scheme, path) = (base.scheme_str().unwrap_or_default(), base.path());
    let origin = format!("{scheme}://{}", base.authority().map_or("", |authority| authority.as_str()));
    match location.find([':', '/', '?']).map(|at| (at, &location[at..])) {
        Some((_, rest)) if rest.starts_with(':') => location.into(),
        Some((0, rest)) if rest.starts_with("//") => format!("{scheme}:{location}"),
        Some((0, rest)) if rest.starts_with('/') => origin + location,
        Some((0, _)) => origin + path + location,
        _ => format!("{origin}{}/{location}", path.rsplit_once('/').unwrap_or_default().0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_are_resolved_against_their_page() {
        let base = Uri::from_static("https://a.test:1/b/c?d");
        let resolved = ["http://e.test/f", "//e.test", "/f", "?f", "f/g:h", "file:///f"].map(|to| resolve(&base, to));
        let own = ["/f", "/b/c?f", "/b/f/g:h"].map(|path| format!("https://a.test:1{path}"));
        assert_eq!(resolved, ["http://e.test/f", "https://e.test", &own[0], &own[1], &own[2], "file:///f"]);
    }
}
