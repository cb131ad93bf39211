//! The flags of the server's network side.

use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use server::{Cors, Listening, Settings, Sites, Tls};

use super::secrets::ApiKeyParser;
use super::values::count;

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct NetworkFlags {
    /// The address to listen on; 0.0.0.0 opens the server to the network
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Require one of these keys on every route but /health, /metrics, the page and the schema
    #[arg(long, value_name = "KEY", num_args = 1.., env = "VLLM_API_KEY", hide_env_values = true)]
    #[arg(value_parser = ApiKeyParser)]
    api_key: Vec<String>,
    /// The most requests that wait and run together; more get a 429
    #[arg(long, value_name = "N", default_value_t = Settings::MAX_REQUESTS, value_parser = count::<{ 1 << 24 }>)]
    max_num_queued_reqs: usize,
    /// Drop a client that sends or reads nothing for this long
    #[arg(long, value_name = "SECONDS", default_value_t = Settings::CLIENT_SECONDS as f64, value_parser = positive_seconds)]
    client_timeout: f64,
    /// Fail /health while one step has taken longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = Settings::STALL_SECONDS as f64, value_parser = positive_seconds)]
    stall_timeout: f64,
    /// How long open requests may go on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 300.0, value_parser = seconds)]
    shutdown_timeout: f64,
    /// Log no line for each request
    #[arg(long, alias = "disable-access-log")]
    disable_uvicorn_access_log: bool,
    /// The web pages that may call the server, as a JSON list or with commas; * is any
    #[arg(long, value_name = "LIST", value_parser = list)]
    allowed_origins: Vec<Vec<String>>,
    /// The methods that they may use, by default any
    #[arg(long, value_name = "LIST", value_parser = list)]
    allowed_methods: Vec<Vec<String>>,
    /// The headers that they may send, by default any
    #[arg(long, value_name = "LIST", value_parser = list)]
    allowed_headers: Vec<Vec<String>>,
    /// Let them send cookies
    #[arg(long)]
    allow_credentials: bool,
    /// More names that a server with no key on loopback answers to, as a JSON list or with commas;
    /// * is any
    #[arg(long, value_name = "LIST", value_parser = list)]
    allowed_hosts: Vec<Vec<String>>,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, value_name = "FILE")]
    ssl_certfile: Option<PathBuf>,
    /// Its private key, if that is in another file
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_keyfile: Option<PathBuf>,
    /// The authorities of clients' certificates
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_ca_certs: Option<PathBuf>,
    /// Whether clients are asked for a certificate: 0 no, 1 if they have one, 2 always
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=2))]
    ssl_cert_reqs: u8,
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|seconds| (0.0..1e8).contains(seconds))
        .ok_or("expected a number of seconds")
}

fn positive_seconds(text: &str) -> Result<f64, &'static str> {
    seconds(text)
        .ok()
        .filter(|&seconds| seconds > 0.0)
        .ok_or("expected a number of seconds above 0")
}

fn list(text: &str) -> Result<Vec<String>, &'static str> {
    match text.trim_start().starts_with('[') {
        true => serde_json::from_str(text)
            .map_err(|_| r#"expected a JSON list of strings, such as ["https://example.com"]"#),
        false => Ok(text.split(',').map(|item| item.trim().into()).collect()),
    }
}

impl NetworkFlags {
    pub fn stall_timeout(&self) -> Duration {
        Duration::from_secs_f64(self.stall_timeout)
    }

    /// Does all that can fail, so that a taken port or a wrong key file costs no wait for the
    /// model.
    pub fn listen(self, settings: Settings) -> Result<(Listening, Settings), String> {
        let tls = self.tls()?;
        let cors = self.cors()?;
        let host = self.host.trim_matches(['[', ']']);
        let port = self.port;
        let listener = TcpListener::bind((host, port)).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::AddrInUse => {
                format!(
                    "port {port} on {host} is already in use; stop what listens there, or choose \
                     another --port"
                )
            }
            _ => {
                format!("cannot listen on {host:?}, port {port} ({cause}); check --host and --port")
            }
        })?;
        let is_loopback = listener
            .local_addr()
            .is_ok_and(|address| address.ip().to_canonical().is_loopback());
        let sites = self.sites(is_loopback)?;
        let drain_timeout = Duration::from_secs_f64(self.shutdown_timeout);
        let settings = Settings {
            stall_timeout: self.stall_timeout(),
            api_keys: self.api_key,
            max_requests: self.max_num_queued_reqs,
            client_timeout: Duration::from_secs_f64(self.client_timeout),
            log_access: !self.disable_uvicorn_access_log,
            ..settings
        };
        Ok((
            Listening {
                listener,
                tls,
                cors,
                sites,
                drain_timeout,
            },
            settings,
        ))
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
        let clients = match (self.ssl_ca_certs.as_deref(), self.ssl_cert_reqs) {
            (None, 1..) => {
                return Err("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' \
                            certificates against"
                    .into());
            }
            (Some(_), 0) => {
                tracing::info!("notice: --ssl-ca-certs has no effect without --ssl-cert-reqs");
                None
            }
            (authorities, requirement) => {
                authorities.map(|authorities| (authorities, requirement == 2))
            }
        };
        let load = |certificate: &PathBuf| {
            Tls::load(
                certificate,
                self.ssl_keyfile.as_ref().unwrap_or(certificate),
                clients,
            )
        };
        self.ssl_certfile.as_ref().map(load).transpose()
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
        let lists = [
            &self.allowed_origins,
            &self.allowed_methods,
            &self.allowed_headers,
        ];
        let lists = lists.map(|lists| {
            if lists.is_empty() {
                vec!["*".into()]
            } else {
                lists.concat()
            }
        });
        Cors::new(lists.each_ref().map(Vec::as_slice), self.allow_credentials).map(Some)
    }
}
