//! `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, by the rules of httpx, which
//! huggingface_hub uses.

use std::net::IpAddr;

use ops::{Result, error};
use ureq::Proxy;

use super::HttpOrigin;

/// The proxy that the environment names for this origin. An invalid one is an error, so that a
/// request never bypasses it.
pub fn proxy_for(origin: &HttpOrigin) -> Result<Option<Proxy>> {
    if env_var("NO_PROXY")
        .is_some_and(|list| list.split(',').any(|entry| is_exempt(entry.trim(), origin)))
    {
        return Ok(None);
    }
    let scheme_variable = if origin.is_https {
        "HTTPS_PROXY"
    } else {
        "HTTP_PROXY"
    };
    let Some((name, url)) = [scheme_variable, "ALL_PROXY"]
        .into_iter()
        .find_map(|name| Some((name, env_var(name)?)))
    else {
        return Ok(None);
    };
    // httpx leaves names for a SOCKS5 proxy to resolve, under either scheme.
    let url = url.trim().replacen("socks5://", "socks5h://", 1);
    // An unescaped `/`, `?` or `#` in a password would make a host of the user's name.
    let after_scheme = url.split("://").last().unwrap_or_default();
    let authority = after_scheme
        .split(['/', '?', '#'])
        .next()
        .unwrap_or_default();
    let is_valid = authority.contains('@') == url.contains('@');
    let proxy = Proxy::new(&url).ok().filter(|_| is_valid).ok_or_else(|| {
        error!(
            "bad-proxy",
            "{name} is not a proxy's URL, such as http://proxy:3128 or socks5://proxy:1080; \
             percent-encode its password"
        )
    })?;
    Ok(Some(proxy))
}

/// The lower-case name wins, even if its value is empty.
fn env_var(name: &str) -> Option<String> {
    std::env::var(name.to_lowercase())
        .or_else(|_| std::env::var(name))
        .ok()
        .filter(|value| !value.trim().is_empty())
}

/// Whether an entry of `NO_PROXY` covers this origin.
fn is_exempt(entry: &str, origin: &HttpOrigin) -> bool {
    let entry = entry.to_ascii_lowercase();
    let (scheme, rest) = entry
        .split_once("://")
        .map_or((None, &*entry), |(scheme, rest)| (Some(scheme), rest));
    let origin_scheme = if origin.is_https { "https" } else { "http" };
    if entry.is_empty() || scheme.is_some_and(|scheme| scheme != "all" && scheme != origin_scheme) {
        return false;
    }
    // httpx reads 10.0.0.0/8 as that one address.
    let authority = rest.split('/').next().unwrap_or_default();
    let origin_address = origin.host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let is_origin_address = |text: &str| {
        text.trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .ok()
            .map(|ip| Some(ip) == origin_address)
    };
    if let Some(is_same) = is_origin_address(authority) {
        return is_same;
    }
    let pattern = match authority.rsplit_once(':') {
        Some((_, port)) if port.parse() != Ok(origin.port) => return false,
        Some((pattern, _)) => pattern,
        None => authority,
    };
    if let Some(is_same) = is_origin_address(pattern) {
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
    use crate::HttpUrl;

    #[test]
    fn no_proxy_covers_what_it_does_in_httpx() {
        let covers = |entry: &str, url| is_exempt(entry, &HttpUrl::parse(url).unwrap().origin);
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
