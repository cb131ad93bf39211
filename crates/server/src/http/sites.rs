//! Rejects cross-site requests (CSRF) and DNS rebinding. CORS alone only keeps a page from reading
//! the response.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method};

pub struct Sites {
    /// The origins that may send requests, besides the server's own. `*` is any.
    origins: Vec<String>,
    /// The allowed values of Host, besides loopback's names. With `None`, any.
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
        let hosts = if hosts.iter().any(|host| host == "*") {
            None
        } else {
            Some(hosts.iter().map(parse).collect::<Result<_, _>>()?)
        };
        let origins = origins
            .iter()
            .map(|origin| origin.trim_end_matches('/').into());
        Ok(Self {
            origins: origins.collect(),
            hosts,
        })
    }

    pub(crate) fn check(&self, method: &Method, headers: &HeaderMap) -> Result<(), &'static str> {
        let header = |name: &str| {
            headers
                .get(name)
                .map(|value| value.to_str().unwrap_or_default())
        };
        let host = header("host");
        if host.is_some_and(|host| !self.is_allowed_host(host)) {
            return Err(
                "the server has no API key, and so answers only to loopback's names; start it \
                 with --api-key, or with this request's Host in --allowed-hosts",
            );
        }
        let origin = header("origin");
        let is_same_origin = match header("sec-fetch-site") {
            // The browser's header is right even behind a proxy that rewrites Host.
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
        if is_same_origin || self.origins.iter().any(is_listed) {
            return Ok(());
        }
        Err(
            "the request comes from another site's page; start the server with its Origin in \
             --allowed-origins",
        )
    }

    fn is_allowed_host(&self, host: &str) -> bool {
        let Some(allowed) = &self.hosts else {
            return true;
        };
        let Ok(given) = host.parse::<Authority>() else {
            return false;
        };
        let name = given.host().trim_end_matches('.').to_ascii_lowercase();
        let is_listed = |listed: &Authority| {
            let has_name = listed
                .host()
                .trim_end_matches('.')
                .eq_ignore_ascii_case(&name);
            let has_port = listed
                .port_u16()
                .is_none_or(|port| given.port_u16() == Some(port));
            has_name && has_port
        };
        !host.contains('@') && (is_loopback(&name) || allowed.iter().any(is_listed))
    }
}

/// Whether the name means this machine, whatever any DNS server says.
fn is_loopback(name: &str) -> bool {
    match name.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => name == "localhost" || name.ends_with(".localhost"),
    }
}

/// Either scheme will do, since a proxy may have terminated TLS.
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
