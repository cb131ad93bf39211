//! Requests to the Hub. Redirects are followed one at a time, so that each gets its own proxy, and
//! the token goes only to the Hub.

use std::fmt::Display;
use std::io::{self, ErrorKind, Read};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ops::{Result, bail, error};
use percent_encoding::percent_decode_str;
use ureq::http::{Method, Response};
use ureq::{Agent, Body, Timeout};
use url::{Position, Url};

use super::HubSettings;
use super::retry::{Attempt, AttemptError, Retry};
use crate::{HttpOrigin, HttpUrl, http_client, proxy_for, redact};

const MAX_REDIRECTS: usize = 20;
/// The token was issued by these hosts, so it may follow a mirror's redirect to them.
const HUB_HOSTS: [&str; 2] = ["huggingface.co", "hf.co"];

pub struct HubClient {
    name: String,
    revision: String,
    /// Without its user and password.
    endpoint: String,
    origin: HttpOrigin,
    basic: Option<String>,
    bearer: Option<String>,
    has_answered: AtomicBool,
    agent: Agent,
}

#[derive(Default)]
pub struct HubRequest<'a> {
    /// A GET unless it is HEAD.
    pub method: Method,
    /// What follows the endpoint.
    pub path: &'a str,
    pub range: Option<String>,
    pub timeout: Option<Duration>,
}

pub fn header<'a, B>(reply: &'a Response<B>, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

/// The `Authorization` header for a URL with a user or a password.
fn basic_authorization(url: &Url) -> Option<String> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let credentials: Vec<u8> = percent_decode_str(&credentials).collect();
    Some(format!("Basic {}", BASE64_STANDARD.encode(credentials)))
}

impl HubClient {
    pub fn new(name: &str, settings: &HubSettings) -> Result<Self> {
        let given = settings.endpoint.trim().trim_end_matches('/');
        let Some(HttpUrl { url, origin, .. }) = HttpUrl::parse(given) else {
            bail!(
                "bad-flag",
                "HF_ENDPOINT is not a URL such as https://huggingface.co; percent-encode its \
                 password"
            );
        };
        if settings
            .token
            .as_ref()
            .is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            bail!(
                "bad-flag",
                "the Hub token has a space or a character that is not ASCII; copy it again"
            );
        }
        let host_and_path = url[Position::BeforeHost..Position::AfterPath].trim_end_matches('/');
        let agent = http_client()
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_recv_response(Some(Duration::from_secs(300)))
            .timeout_per_read(Some(Duration::from_secs(300)));
        Ok(Self {
            name: name.into(),
            revision: settings.revision.clone(),
            endpoint: format!("{}://{host_and_path}", url.scheme()),
            origin,
            basic: basic_authorization(&url),
            bearer: settings
                .token
                .as_ref()
                .map(|token| format!("Bearer {token}")),
            has_answered: false.into(),
            agent: agent.build().into(),
        })
    }

    pub fn unreachable(&self, cause: impl Display, retry: Retry) -> AttemptError {
        let Self { name, endpoint, .. } = self;
        let message = redact(&format!("cannot get {name} from {endpoint} ({cause})"));
        let error = error!(
            "hub-unreachable",
            "{message}; check the network and HF_ENDPOINT, or give a folder"
        );
        AttemptError { error, retry }
    }

    pub fn send(&self, request: &HubRequest) -> Attempt<Response<Body>> {
        self.send_until(request, |_| false)
    }

    /// Shows each reply to `is_last`, and follows redirects until that accepts one.
    pub fn send_until(
        &self,
        request: &HubRequest,
        mut is_last: impl FnMut(&Response<Body>) -> bool,
    ) -> Attempt<Response<Body>> {
        let mut next = HttpUrl::parse(&format!("{}{}", self.endpoint, request.path));
        let mut has_left_hub = false;
        for _ in 0..=MAX_REDIRECTS {
            let Some(url) = next else {
                return Err(self.unreachable(
                    "it redirects to what is not an http or https URL",
                    Retry::Never,
                ));
            };
            // After a redirect away from the Hub, another server chooses the path, so no token is
            // sent again.
            let authorization = self.authorization(&url.origin).filter(|_| !has_left_hub);
            has_left_hub = authorization.is_none();
            let reply = self.accept(self.call(request, &url, authorization)?)?;
            if is_last(&reply) || !reply.status().is_redirection() {
                return Ok(reply);
            }
            let Some(location) = reply.headers().get("location") else {
                return Err(self.unreachable("it redirects to nowhere", Retry::Never));
            };
            next = url.redirect(location);
            // A connection is used again only if its reply was read.
            io::copy(
                &mut reply.into_body().into_reader().take(1 << 16),
                &mut io::sink(),
            )
            .ok();
        }
        Err(self.unreachable(
            format!("it redirects more than {MAX_REDIRECTS} times"),
            Retry::Never,
        ))
    }

    fn authorization(&self, to: &HttpOrigin) -> Option<&String> {
        let endpoint = &self.origin;
        let is_default_https = to.is_https && to.port == 443;
        let is_upgrade = is_default_https
            && to.host == endpoint.host
            && !endpoint.is_https
            && endpoint.port == 80;
        if to == endpoint || is_upgrade {
            return self.basic.as_ref().or(self.bearer.as_ref());
        }
        self.bearer
            .as_ref()
            .filter(|_| is_default_https && HUB_HOSTS.contains(&&*to.host))
    }

    fn call(
        &self,
        request: &HubRequest,
        url: &HttpUrl,
        authorization: Option<&String>,
    ) -> Attempt<Response<Body>> {
        let mut builder = if request.method == Method::HEAD {
            self.agent.head(&url.uri)
        } else {
            self.agent.get(&url.uri)
        };
        // Sizes and ranges must refer to the uncompressed file.
        builder = builder.header("Accept-Encoding", "identity");
        if let Some(authorization) = authorization {
            builder = builder.header("Authorization", authorization);
        }
        if let Some(range) = &request.range {
            builder = builder.header("Range", range);
        }
        let proxy = proxy_for(&url.origin)?;
        let reply = builder
            .config()
            .proxy(proxy.clone())
            .timeout_global(request.timeout)
            .build()
            .call();
        let reply = reply.map_err(|cause| {
            let retry = self.retry_after(&cause);
            let mut cause = cause.to_string();
            if url.origin != self.origin {
                cause += &format!(", at {}", url.origin.host);
            }
            if let Some(proxy) = proxy {
                cause += &format!(", through the proxy {}:{}", proxy.host(), proxy.port());
            }
            self.unreachable(cause, retry)
        })?;
        self.has_answered.store(true, Ordering::Relaxed);
        Ok(reply)
    }

    fn retry_after(&self, cause: &ureq::Error) -> Retry {
        use ureq::Error as Cause;
        let no_connection = if self.has_answered.load(Ordering::Relaxed) {
            Retry::Backoff
        } else {
            Retry::Unreachable
        };
        match cause {
            Cause::Io(cause) => match cause.kind() {
                // Such as a certificate that is not trusted.
                ErrorKind::InvalidData => Retry::Never,
                ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => {
                    Retry::Backoff
                }
                _ => no_connection,
            },
            Cause::Timeout(Timeout::Resolve | Timeout::Connect) => no_connection,
            Cause::HostNotFound | Cause::ConnectionFailed | Cause::ConnectProxyFailed(_) => {
                no_connection
            }
            Cause::Timeout(_) | Cause::Protocol(_) => Retry::Backoff,
            _ => Retry::Never,
        }
    }

    fn accept(&self, reply: Response<Body>) -> Attempt<Response<Body>> {
        let Self { name, revision, .. } = self;
        let status = reply.status().as_u16();
        let retry = Retry::of_reply(&reply);
        Err(match (status, retry) {
            (..=399, _) => return Ok(reply),
            (401 | 403, _) => AttemptError::from(error!(
                "hub-refused",
                "{name} is not a folder here, and the Hub refused it ({status}). Check the name; \
                 for a private or gated model, accept its terms and set HF_TOKEN or --hf-token"
            )),
            (404, _) => AttemptError::from(error!(
                "hub-not-found",
                "{name} is not a folder here, and the Hub has no such model at revision \
                 {revision}; check both"
            )),
            (407, _) => AttemptError::from(error!(
                "bad-proxy",
                "the proxy wants a user and password (407); put them into its URL in HTTP_PROXY \
                 or ALL_PROXY"
            )),
            (_, Retry::After(seconds)) => {
                self.unreachable(format!("status {status}, busy for {seconds} s"), retry)
            }
            _ => self.unreachable(format!("status {status}"), retry),
        })
    }
}
