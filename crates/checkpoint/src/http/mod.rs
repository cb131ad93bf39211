//! What every HTTP client of ours starts from.

mod proxy;
mod url;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

pub use self::proxy::proxy_for;
pub use self::url::{Origin, parse_url, resolve_location};

/// Trusts the system's certificates, names the program, and leaves a reply's status and
/// [`proxy_for`] to the caller.
pub fn http_client() -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .tls_config(
            TlsConfig::builder()
                .root_certs(RootCerts::PlatformVerifier)
                .build(),
        )
        .proxy(None)
        .http_status_as_error(false)
        .user_agent(concat!("tokenmill/", env!("CARGO_PKG_VERSION")))
}
