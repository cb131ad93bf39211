//! TLS, with optional client certificates (mutual TLS).

use std::path::Path;
use std::sync::Arc;

use checkpoint::decode_text;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

#[derive(Clone)]
pub struct Tls(pub(super) TlsAcceptor);

impl Tls {
    /// The files are PEM. `client_auth` has the CA certificates for clients, and whether each
    /// client must have a certificate.
    pub fn load(
        certfile: &Path,
        keyfile: &Path,
        client_auth: Option<(&Path, bool)>,
    ) -> Result<Self, String> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|cause| cause.to_string())?;
        let builder = match client_auth {
            None => builder.with_no_client_auth(),
            Some((ca_certs, is_required)) => {
                builder.with_client_cert_verifier(client_verifier(ca_certs, is_required, provider)?)
            }
        };
        let chain = read_pem(certfile, "certificate")?;
        let key =
            read_pem::<PrivateKeyDer>(keyfile, "private key without a password")?.swap_remove(0);
        let config = builder.with_single_cert(chain, key).map_err(|cause| {
            format!(
                "{} and {} cannot be used together ({cause}); give the key that the certificate \
                 was made for",
                certfile.display(),
                keyfile.display()
            )
        })?;
        Ok(Self(Arc::new(config).into()))
    }
}

fn client_verifier(
    ca_certs: &Path,
    is_required: bool,
    provider: Arc<CryptoProvider>,
) -> Result<Arc<dyn ClientCertVerifier>, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(read_pem::<CertificateDer>(ca_certs, "certificate")?);
    let mut builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
    if !is_required {
        builder = builder.allow_unauthenticated();
    }
    builder
        .build()
        .map_err(|cause| format!("{}: {cause}", ca_certs.display()))
}

/// Gives at least one item.
fn read_pem<T: PemObject>(path: &Path, description: &str) -> Result<Vec<T>, String> {
    let name = path.display().to_string();
    let bytes = std::fs::read(path).map_err(|cause| format!("cannot read {name}: {cause}"))?;
    let text = decode_text(&name, bytes).unwrap_or_default();
    match T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, pem::Error>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        _ => Err(format!(
            "{name} holds no {description} in PEM form; check --ssl-certfile and --ssl-keyfile, \
             or convert it with openssl"
        )),
    }
}
