//! The variables that huggingface_hub reads.

use std::path::PathBuf;
use std::sync::Arc;

use regex_lite::{Captures, Regex};

use crate::decode_text;

/// Told a file's name, the bytes so far and its size.
pub type Progress = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

#[derive(Clone)]
pub struct HubSettings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub revision: String,
    pub progress: Option<Progress>,
}

impl HubSettings {
    pub fn from_env() -> Self {
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or(home().join("hub")),
            token: if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
                None
            } else {
                Self::implicit_token()
            },
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            revision: "main".into(),
            progress: None,
        }
    }

    /// The environment's token, or else the one that `hf auth login` saved.
    pub fn implicit_token() -> Option<String> {
        let given = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
        given.as_deref().and_then(Self::clean_token).or_else(|| {
            let bytes =
                std::fs::read(path("HF_TOKEN_PATH").unwrap_or(home().join("token"))).ok()?;
            Self::clean_token(&decode_text("the token", bytes).ok()?)
        })
    }

    /// Without the line ends and spaces that come with pasting. A blank token is none.
    pub fn clean_token(text: &str) -> Option<String> {
        Some(text.trim().replace(['\r', '\n'], "")).filter(|token| !token.is_empty())
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// With `~` and `$NAME` expanded, which a container's or a service's settings leave as they are.
fn path(name: &str) -> Option<PathBuf> {
    let given = variable(name)?;
    let value_of = |found: &Captures| {
        std::env::var(found[1].trim_matches(['{', '}'])).unwrap_or(found[0].into())
    };
    let path = PathBuf::from(
        &*Regex::new(r"\$(\w+|\{[^}]*\})")
            .ok()?
            .replace_all(&given, value_of),
    );
    Some(path.strip_prefix("~").map_or(path.clone(), |rest| {
        std::env::home_dir().unwrap_or_default().join(rest)
    }))
}

fn home() -> PathBuf {
    let caches = || {
        path("XDG_CACHE_HOME").unwrap_or(std::env::home_dir().unwrap_or_default().join(".cache"))
    };
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}
