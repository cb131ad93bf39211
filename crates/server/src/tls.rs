use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

#[derive(Clone)]
pub struct Tls(pub(crate) TlsAcceptor);

impl Tls {
    /// The files are PEM. `clients` names the authorities of clients' certificates, and says
    /// whether each must have one.
    pub fn load(
        certificate: &Path,
        key: &Path,
        clients: Option<(&Path, bool)>,
    ) -> Result<Self, String> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let builder = ServerConfig::builder_with_provider(provider.clone());
        let builder = builder
            .with_safe_default_protocol_versions()
            .map_err(|cause| cause.to_string())?;
        let builder = match clients {
            None => builder.with_no_client_auth(),
            Some((authorities, is_required)) => {
                let mut roots = RootCertStore::empty();
                roots
                    .add_parsable_certificates(read::<CertificateDer>(authorities, "certificate")?);
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
                let verifier = if is_required {
                    verifier
                } else {
                    verifier.allow_unauthenticated()
                }
                .build();
                builder.with_client_cert_verifier(
                    verifier.map_err(|cause| format!("{}: {cause}", authorities.display()))?,
                )
            }
        };
        let chain = read(certificate, "certificate")?;
        let mut keys = read::<PrivateKeyDer>(key, "private key without a password")?;
        let config = builder
            .with_single_cert(chain, keys.swap_remove(0))
            .map_err(|cause| {
                format!(
                    "{} and {} cannot be used together ({cause}); give the key that the \
                     certificate was made for",
                    certificate.display(),
                    key.display()
                )
            })?;
        Ok(Self(Arc::new(config).into()))
    }
}

/// At least one.
fn read<T: PemObject>(path: &Path, what: &str) -> Result<Vec<T>, String> {
    let name = path.display().to_string();
    let bytes = std::fs::read(path).map_err(|cause| format!("cannot read {name}: {cause}"))?;
    let text = engine::decode_text(&name, bytes).unwrap_or_default();
    let items = T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, pem::Error>>();
    items.ok().filter(|items| !items.is_empty()).ok_or(format!(
        "{name} holds no {what} in PEM form; check --ssl-certfile and --ssl-keyfile, or convert \
         it with openssl"
    ))
}
