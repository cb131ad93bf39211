//! Flags for the HTTP server: its address, authentication, timeouts, CORS and TLS.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use server::{Cors, HttpServer, Listener, Settings, Sites, Tls};

use super::secrets::ApiKeyParser;
use super::values::count;

const DEFAULT_HOST: &str = "127.0.0.1";
const DEFAULT_PORT: u16 = 8000;

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct NetworkFlags {
    /// The address to listen on. 0.0.0.0 opens the server to the network
    #[arg(long, default_value = DEFAULT_HOST)]
    host: String,
    /// The port to listen on. 0 picks a free one
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Listen on this Unix domain socket, instead of --host and --port
    #[arg(long, value_name = "FILE")]
    uds: Option<PathBuf>,
    /// Also serve every route under this prefix, for a proxy that routes by path
    #[arg(long, value_name = "PATH", value_parser = root_path)]
    root_path: Option<String>,
    /// Require one of these keys on every route except /health, /metrics, the web page and the
    /// OpenAPI schema
    #[arg(long, value_name = "KEY", num_args = 1.., env = "VLLM_API_KEY", hide_env_values = true)]
    #[arg(value_parser = ApiKeyParser)]
    api_key: Vec<String>,
    /// The maximum number of waiting plus running requests. Further requests get status 429
    #[arg(long, value_name = "N", default_value_t = Settings::MAX_REQUESTS)]
    #[arg(value_parser = count::<{ 1 << 24 }>)]
    max_num_queued_reqs: usize,
    /// Disconnect a client that sends or reads nothing for this long
    #[arg(long, value_name = "SECONDS", default_value_t = Settings::CLIENT_SECONDS as f64)]
    #[arg(value_parser = positive_seconds)]
    client_timeout: f64,
    /// Make /health fail while an engine step has been running for longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = Settings::STALL_SECONDS as f64)]
    #[arg(value_parser = positive_seconds)]
    stall_timeout: f64,
    /// How long in-flight requests may continue after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 300.0, value_parser = seconds)]
    shutdown_timeout: f64,
    /// Disable the access log
    #[arg(long, alias = "disable-access-log")]
    disable_uvicorn_access_log: bool,
    /// The origins that CORS allows, as a JSON list or separated by commas. `*` allows any
    #[arg(long, value_name = "LIST", value_parser = list)]
    allowed_origins: Vec<Vec<String>>,
    /// The methods that CORS allows. The default is any
    #[arg(long, value_name = "LIST", value_parser = list)]
    allowed_methods: Vec<Vec<String>>,
    /// The headers that CORS allows. The default is any
    #[arg(long, value_name = "LIST", value_parser = list)]
    allowed_headers: Vec<Vec<String>>,
    /// Allow credentials, such as cookies, in CORS requests
    #[arg(long)]
    allow_credentials: bool,
    /// Additional Host header values to accept, as a JSON list or separated by commas. `*` accepts
    /// any. Host is checked only on a loopback address without --api-key
    #[arg(long, value_name = "LIST", value_parser = list)]
    allowed_hosts: Vec<Vec<String>>,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, value_name = "FILE")]
    ssl_certfile: Option<PathBuf>,
    /// The certificate's private key, if it is in a separate file
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_keyfile: Option<PathBuf>,
    /// The CA certificates that client certificates are verified against
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_ca_certs: Option<PathBuf>,
    /// Client certificates: 0 is not requested, 1 is optional, and 2 is required
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u8).range(..=2))]
    ssl_cert_reqs: u8,
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(seconds) if (0.0..1e8).contains(&seconds) => Ok(seconds),
        _ => Err("expected a number of seconds"),
    }
}

fn positive_seconds(text: &str) -> Result<f64, &'static str> {
    match seconds(text) {
        Ok(seconds) if seconds > 0.0 => Ok(seconds),
        _ => Err("expected a number of seconds above 0"),
    }
}

/// With a slash at its start and none at its end, or empty for `/`.
fn root_path(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._~%:@+=,".contains(c);
    let mut path = String::new();
    for segment in text.split('/').filter(|segment| !segment.is_empty()) {
        if text.contains("://") || matches!(segment, "." | "..") || !segment.chars().all(is_plain) {
            return Err("expected the path of a URL, such as /llm");
        }
        path += "/";
        path += segment;
    }
    Ok(path)
}

/// Docker and Podman each leave a file. Kubernetes, LXC and systemd-nspawn set a variable.
fn is_in_container() -> bool {
    let has_file = |path: &str| Path::new(path).exists();
    let has_variable = |name: &str| std::env::var_os(name).is_some();
    has_file("/.dockerenv")
        || has_file("/run/.containerenv")
        || has_variable("KUBERNETES_SERVICE_HOST")
        || has_variable("container")
}

fn list(text: &str) -> Result<Vec<String>, &'static str> {
    if text.trim_start().starts_with('[') {
        serde_json::from_str(text)
            .map_err(|_| r#"expected a JSON list of strings, such as ["https://example.com"]"#)
    } else {
        Ok(text.split(',').map(|item| item.trim().into()).collect())
    }
}

/// Joins the lists from each use of a flag. Without any, everything is allowed.
fn concat_or_any(lists: &[Vec<String>]) -> Vec<String> {
    if lists.is_empty() {
        vec!["*".into()]
    } else {
        lists.concat()
    }
}

impl NetworkFlags {
    pub fn stall_timeout(&self) -> Duration {
        Duration::from_secs_f64(self.stall_timeout)
    }

    /// Binds the port and loads the certificates. It runs before the model loads, so that a mistake
    /// fails fast.
    pub fn listen(self, settings: Settings) -> Result<(HttpServer, Settings), String> {
        let tls = self.tls()?;
        let cors = self.cors()?;
        let listener = self.bind()?;
        let sites = self.sites(listener.is_loopback())?;
        let drain_timeout = Duration::from_secs_f64(self.shutdown_timeout);
        let settings = Settings {
            stall_timeout: self.stall_timeout(),
            api_keys: self.api_key,
            max_requests: self.max_num_queued_reqs,
            client_timeout: Duration::from_secs_f64(self.client_timeout),
            log_access: !self.disable_uvicorn_access_log,
            root_path: self.root_path.unwrap_or_default(),
            ..settings
        };
        let listening = HttpServer {
            listener,
            tls,
            cors,
            sites,
            drain_timeout,
        };
        Ok((listening, settings))
    }

    fn bind(&self) -> Result<Listener, String> {
        if let Some(path) = &self.uds {
            if self.host != DEFAULT_HOST || self.port != DEFAULT_PORT {
                tracing::info!("notice: --host and --port have no effect with --uds");
            }
            return Listener::bind_unix(path);
        }
        let listener = Listener::bind_tcp(&self.host, self.port)?;
        if listener.is_loopback() && is_in_container() {
            tracing::info!(
                "listening on loopback, which cannot be reached from outside this container; \
                 --host 0.0.0.0 opens the server to the network"
            );
        }
        Ok(listener)
    }

    fn sites(&self, is_loopback: bool) -> Result<Sites, String> {
        let mut hosts = self.allowed_hosts.concat();
        if !is_loopback || !self.api_key.is_empty() {
            if !hosts.is_empty() {
                tracing::info!(
                    "notice: --allowed-hosts has no effect: only a server with no key on loopback \
                     checks Host"
                );
            }
            hosts = vec!["*".into()];
        } else if !self.host.contains(':') {
            hosts.push(self.host.clone());
        }
        Sites::new(&self.allowed_origins.concat(), &hosts)
    }

    fn tls(&self) -> Result<Option<Tls>, String> {
        let client_auth = match (self.ssl_ca_certs.as_deref(), self.ssl_cert_reqs) {
            (None, 1..) => {
                return Err("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' \
                            certificates against"
                    .into());
            }
            (Some(_), 0) => {
                tracing::info!("notice: --ssl-ca-certs has no effect without --ssl-cert-reqs");
                None
            }
            (None, 0) => None,
            (Some(ca_certs), level) => {
                let is_required = level == 2;
                Some((ca_certs, is_required))
            }
        };
        let Some(certfile) = &self.ssl_certfile else {
            return Ok(None);
        };
        let keyfile = self.ssl_keyfile.as_ref().unwrap_or(certfile);
        Tls::load(certfile, keyfile, client_auth).map(Some)
    }

    fn cors(&self) -> Result<Option<Cors>, String> {
        if self.allowed_origins.is_empty() {
            if self.allow_credentials
                || !self.allowed_methods.is_empty()
                || !self.allowed_headers.is_empty()
            {
                tracing::info!(
                    "notice: --allowed-methods, --allowed-headers and --allow-credentials have no \
                     effect without --allowed-origins"
                );
            }
            return Ok(None);
        }
        let origins = concat_or_any(&self.allowed_origins);
        let methods = concat_or_any(&self.allowed_methods);
        let headers = concat_or_any(&self.allowed_headers);
        Cors::new([&origins, &methods, &headers], self.allow_credentials).map(Some)
    }
}
