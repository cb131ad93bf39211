//! `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, by the rules of httpx, which
//! huggingface_hub uses.

use std::net::IpAddr;

use ops::{Result, error};
use ureq::Proxy;

use super::Origin;

/// The proxy that the environment names for this origin. One that cannot be used is an error, and
/// never a way round it.
pub fn proxy_for(origin: &Origin) -> Result<Option<Proxy>> {
    if variable("NO_PROXY")
        .is_some_and(|list| list.split(',').any(|entry| is_exempt(entry.trim(), origin)))
    {
        return Ok(None);
    }
    let own = if origin.is_https {
        "HTTPS_PROXY"
    } else {
        "HTTP_PROXY"
    };
    let Some((name, url)) = [own, "ALL_PROXY"]
        .into_iter()
        .find_map(|name| Some((name, variable(name)?)))
    else {
        return Ok(None);
    };
    // httpx leaves names for a SOCKS5 proxy to resolve, under either scheme.
    let url = url.trim().replacen("socks5://", "socks5h://", 1);
    let host = url
        .split("://")
        .last()
        .and_then(|rest| rest.split(['/', '?', '#']).next())
        .unwrap_or_default();
    let is_whole = host.contains('@') == url.contains('@');
    let proxy = Proxy::new(&url).ok().filter(|_| is_whole).ok_or_else(|| {
        error!(
            "bad-proxy",
            "{name} is not a proxy's URL, such as http://proxy:3128 or socks5://proxy:1080; \
             percent-encode its password"
        )
    })?;
    Ok(Some(proxy))
}

/// The lower-case name wins, even if its value is empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name.to_lowercase())
        .or_else(|_| std::env::var(name))
        .ok()
        .filter(|value| !value.trim().is_empty())
}

/// Whether an entry of `NO_PROXY` covers this origin.
fn is_exempt(entry: &str, origin: &Origin) -> bool {
    let entry = entry.to_ascii_lowercase();
    let (scheme, rest) = entry
        .split_once("://")
        .map_or((None, &*entry), |(scheme, rest)| (Some(scheme), rest));
    let own_scheme = if origin.is_https { "https" } else { "http" };
    if entry.is_empty() || scheme.is_some_and(|scheme| scheme != "all" && scheme != own_scheme) {
        return false;
    }
    // httpx reads 10.0.0.0/8 as that one address.
    let authority = rest.split('/').next().unwrap_or_default();
    let own_address = origin.host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let is_own_address = |text: &str| {
        text.trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .ok()
            .map(|ip| Some(ip) == own_address)
    };
    if let Some(is_same) = is_own_address(authority) {
        return is_same;
    }
    let pattern = match authority.rsplit_once(':') {
        Some((_, port)) if port.parse() != Ok(origin.port) => return false,
        Some((pattern, _)) => pattern,
        None => authority,
    };
    if let Some(is_same) = is_own_address(pattern) {
        return is_same;
    }
    let has_subdomains = pattern.starts_with('*') || (scheme.is_none() && pattern != "localhost");
    match pattern.trim_start_matches('*') {
        "" => pattern == "*" || scheme.is_some(),
        suffix if suffix.starts_with('.') => origin.host.ends_with(suffix),
        domain => {
            origin.host == domain
                || (has_subdomains && origin.host.ends_with(&format!(".{domain}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parse_url;

    #[test]
    fn no_proxy_covers_what_it_does_in_httpx() {
        let covers = |entry: &str, url| is_exempt(entry, &parse_url(url).unwrap().1);
        for (url, covering, others) in [
            (
                "https://a.test",
                "* a.test A.TEST test .test a.test:443 https://a.test",
                ".a.test est a.test:80 http://a.test",
            ),
            (
                "http://b.a.test:81",
                "a.test .a.test a.test:81 all://*a.test",
                "b.a a.test:8 http://a.test",
            ),
            (
                "http://127.0.0.1:81",
                "127.0.0.1 127.0.0.1:81",
                "localhost 127.0.0.2 127.0.0.0/8 127.0.0.1:82",
            ),
            ("http://[::1]:81", "::1 [::1] [::1]:81", "::2 [::1]:82"),
            ("http://a.localhost", ".localhost", "localhost"),
        ] {
            assert!(covering.split(' ').all(|entry| covers(entry, url)), "{url}");
            assert!(
                !others
                    .split(' ')
                    .chain([""])
                    .any(|entry| covers(entry, url)),
                "{url}"
            );
        }
    }
}
