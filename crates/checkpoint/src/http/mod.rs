//! The settings that all HTTP clients share.

mod proxy;
mod url;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

pub use self::proxy::proxy_for;
pub use self::url::{HttpOrigin, HttpUrl};

/// Trusts the system's certificates and sets the user agent. The caller checks the status, and sets
/// the proxy with [`proxy_for`].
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
