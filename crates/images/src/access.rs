//! Where an image may come from.

use std::io::Read;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use budget::Budget;
use ops::{Bytes, Result, bail, error};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::download::download;

pub const MAX_FILE_BYTES: u64 = 64 << 20;
const READ_BYTES: usize = 256 << 10;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Data URLs are always allowed.
#[derive(Clone, Debug)]
pub enum MediaAccess {
    /// For the user's own command line.
    Any,
    Only {
        /// Host names, each with or without a port.
        domains: Vec<String>,
        /// A canonical path, without symbolic links.
        folder: Option<PathBuf>,
    },
}

impl Default for MediaAccess {
    fn default() -> Self {
        Self::Only {
            domains: Vec::new(),
            folder: None,
        }
    }
}

impl MediaAccess {
    pub fn only(domains: Vec<String>, folder: Option<&Path>) -> Result<Self> {
        if let Some(invalid) = domains
            .iter()
            .find(|domain| domain.is_empty() || domain.contains(['/', '*', ',', ' ', '@']))
        {
            bail!(
                "bad-flag",
                "--allowed-media-domains has {invalid:?}; give whole host names, such as \
                 example.org cdn.example.org"
            );
        }
        let resolve = |folder: &Path| {
            let resolved = folder.canonicalize().ok().filter(|path| path.is_dir());
            resolved.ok_or_else(|| {
                error!(
                    "bad-flag",
                    "--allowed-local-media-path {} is not a folder",
                    folder.display()
                )
            })
        };
        Ok(Self::Only {
            domains,
            folder: folder.map(resolve).transpose()?,
        })
    }

    /// The bytes stay charged to the budget.
    pub fn read(&self, url: &str, budget: &Budget) -> Result<Vec<u8>> {
        let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
        match scheme.to_ascii_lowercase().as_str() {
            "data" => read_data_url(rest, budget),
            "http" | "https" => {
                download(url.trim(), budget, |host, port| self.check_host(host, port))
            }
            "file" => self.read_file(&file_url_path(url)?, budget),
            _ if url.starts_with('/') || matches!(self, Self::Any) => {
                self.read_file(Path::new(url), budget)
            }
            _ => bail!(
                "bad-image",
                "it must be a data, http, https or file URL, such as data:image/png;base64,iVBOR…"
            ),
        }
    }

    fn check_host(&self, host: &str, port: u16) -> Result<()> {
        let Self::Only { domains, .. } = self else {
            return Ok(());
        };
        let bare_host = host.trim_matches(['[', ']']);
        let host_and_port = format!("{host}:{port}");
        let is_allowed = domains.iter().any(|domain| {
            domain.eq_ignore_ascii_case(bare_host) || domain.eq_ignore_ascii_case(&host_and_port)
        });
        if !is_allowed {
            bail!(
                "forbidden-image",
                "the server's --allowed-media-domains does not list {host:?}; send the image \
                 as a data URL"
            );
        }
        Ok(())
    }

    fn read_file(&self, path: &Path, budget: &Budget) -> Result<Vec<u8>> {
        let path = match self {
            Self::Any => path.into(),
            Self::Only { folder: None, .. } => {
                bail!(
                    "forbidden-image",
                    "the server reads no files without --allowed-local-media-path; send the image \
                     as a data URL"
                )
            }
            // Every refusal has the same message, so that it reveals nothing about other files.
            Self::Only {
                folder: Some(folder),
                ..
            } => path
                .canonicalize()
                .ok()
                .filter(|path| path.starts_with(folder) && path.is_file())
                .ok_or_else(|| {
                    error!(
                        "forbidden-image",
                        "it is not a file within the server's --allowed-local-media-path"
                    )
                })?,
        };
        let file = std::fs::File::open(path)
            .map_err(|cause| error!("bad-image", "it cannot be opened: {cause}"))?;
        read_within_limit(file, budget)
    }
}

fn file_url_path(url: &str) -> Result<PathBuf> {
    let path = Url::parse(url.trim())
        .ok()
        .and_then(|url| url.to_file_path().ok());
    path.ok_or_else(|| {
        error!(
            "bad-image",
            "a file URL must have an absolute path and no host, as in file:///images/cat.png"
        )
    })
}

pub fn read_within_limit(mut source: impl Read, budget: &Budget) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        budget.check_cancelled()?;
        budget.charge(READ_BYTES)?;
        let read = source
            .by_ref()
            .take(READ_BYTES as u64)
            .read_to_end(&mut bytes);
        let len = read.map_err(|cause| error!("bad-image", "it cannot be read: {cause}"))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            bail!(
                "bad-image",
                "it is over the limit of {}; save it smaller",
                Bytes(MAX_FILE_BYTES)
            );
        }
        if len < READ_BYTES {
            budget.refund(READ_BYTES - len);
            return Ok(bytes);
        }
    }
}

/// Ignores the media type, since clients often call everything a JPEG.
fn read_data_url(rest: &str, budget: &Budget) -> Result<Vec<u8>> {
    let Some((_, data)) = rest
        .split_once(',')
        .filter(|(media_type, _)| media_type.to_ascii_lowercase().ends_with(";base64"))
    else {
        bail!(
            "bad-image",
            "a data URL must be in base64, as in data:image/png;base64,iVBOR…"
        );
    };
    budget.lease(data.len() / 4 * 3)?.keep();
    let _encoded_memory = budget.lease(data.len())?;
    // Tools wrap lines, and some use the URL-safe alphabet.
    let encoded = percent_decode_str(data)
        .filter(|byte| !byte.is_ascii_whitespace())
        .map(|byte| match byte {
            b'-' => b'+',
            b'_' => b'/',
            byte => byte,
        });
    BASE64
        .decode(encoded.collect::<Vec<_>>())
        .map_err(|cause| error!("bad-image", "its base64 is broken: {cause}"))
}
