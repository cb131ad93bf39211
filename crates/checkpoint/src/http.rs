//! What every HTTP client of ours starts from.

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Trusts the system's certificates, names the program, and leaves a reply's status to the caller.
pub fn http_client() -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .http_status_as_error(false)
        .user_agent(concat!("tokenmill/", env!("CARGO_PKG_VERSION")))
}
