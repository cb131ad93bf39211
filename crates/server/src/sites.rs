//! Refuses cross-site requests (CSRF) and DNS rebinding. CORS alone only keeps a page from reading
//! the reply.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method};

pub struct Sites {
    /// The pages that may call, besides the server's own. `*` is any.
    origins: Vec<String>,
    /// The names that the server answers to, besides loopback's. With `None`, any.
    hosts: Option<Vec<Authority>>,
}

impl Sites {
    /// In each list, `*` allows any. A host without a port stands for all of its ports.
    pub fn new(origins: &[String], hosts: &[String]) -> Result<Self, String> {
        let parse = |host: &String| {
            let authority = host.parse().ok().filter(|_| !host.contains(['*', '@']));
            authority.ok_or(format!(
                "--allowed-hosts cannot hold {host:?}; give whole names, such as llm.example.org"
            ))
        };
        let is_limited = hosts.iter().all(|host| host != "*");
        Ok(Self {
            origins: origins
                .iter()
                .map(|origin| origin.trim_end_matches('/').into())
                .collect(),
            hosts: is_limited
                .then(|| hosts.iter().map(parse).collect())
                .transpose()?,
        })
    }

    pub(crate) fn check(&self, method: &Method, headers: &HeaderMap) -> Result<(), &'static str> {
        let header = |name: &str| {
            headers
                .get(name)
                .map(|value| value.to_str().unwrap_or_default())
        };
        let host = header("host");
        if host.is_some_and(|host| !self.answers_to(host)) {
            return Err(
                "the server has no API key, and so answers only to loopback's names; start it \
                 with --api-key, or with this request's Host in --allowed-hosts",
            );
        }
        let origin = header("origin");
        let is_own = match header("sec-fetch-site") {
            // The browser's word holds also behind a proxy that rewrites Host.
            Some("same-origin") => true,
            // The user's own navigation has no Origin, and an extension's request has.
            Some("none") => origin.is_none(),
            // A link from elsewhere may open the page.
            Some(_) => {
                origin.is_none()
                    && method == Method::GET
                    && header("sec-fetch-mode") == Some("navigate")
            }
            None => origin.is_none_or(|origin| host.is_some_and(|host| is_origin_of(origin, host))),
        };
        let is_listed = |listed: &String| {
            listed == "*" || origin.is_some_and(|origin| origin.eq_ignore_ascii_case(listed))
        };
        if is_own || self.origins.iter().any(is_listed) {
            return Ok(());
        }
        Err(
            "the request comes from another site's page; start the server with its Origin in \
             --allowed-origins",
        )
    }

    fn answers_to(&self, host: &str) -> bool {
        let Some(allowed) = &self.hosts else {
            return true;
        };
        let Ok(given) = host.parse::<Authority>() else {
            return false;
        };
        let name = given.host().trim_end_matches('.').to_ascii_lowercase();
        let is_listed = |listed: &Authority| {
            listed
                .host()
                .trim_end_matches('.')
                .eq_ignore_ascii_case(&name)
                && listed
                    .port_u16()
                    .is_none_or(|port| given.port_u16() == Some(port))
        };
        !host.contains('@') && (is_loopback(&name) || allowed.iter().any(is_listed))
    }
}

/// Whether no one else's DNS decides where this name leads.
fn is_loopback(name: &str) -> bool {
    match name.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => name == "localhost" || name.ends_with(".localhost"),
    }
}

/// Either scheme will do, since a proxy may have ended TLS.
fn is_origin_of(origin: &str, host: &str) -> bool {
    let (authority, default_port) = match origin.split_once("://") {
        Some(("http", authority)) => (authority, ":80"),
        Some(("https", authority)) => (authority, ":443"),
        _ => return false,
    };
    authority
        .trim_end_matches(default_port)
        .eq_ignore_ascii_case(host.trim_end_matches(default_port))
}
