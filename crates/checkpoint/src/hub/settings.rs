//! The environment variables that huggingface_hub reads.

use std::path::PathBuf;
use std::sync::Arc;

use regex_lite::{Captures, Regex};

use crate::decode_text;

/// Called with a file's name, the bytes downloaded so far, and its size.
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
            endpoint: env_var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: env_path("HF_HUB_CACHE")
                .or_else(|| env_path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or(home().join("hub")),
            token: if env_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
                None
            } else {
                Self::implicit_token()
            },
            offline: env_flag("HF_HUB_OFFLINE") || env_flag("TRANSFORMERS_OFFLINE"),
            revision: "main".into(),
            progress: None,
        }
    }

    /// The environment's token, or else the one that `hf auth login` saved.
    pub fn implicit_token() -> Option<String> {
        let given = env_var("HF_TOKEN").or_else(|| env_var("HUGGING_FACE_HUB_TOKEN"));
        given.as_deref().and_then(Self::clean_token).or_else(|| {
            let bytes =
                std::fs::read(env_path("HF_TOKEN_PATH").unwrap_or(home().join("token"))).ok()?;
            Self::clean_token(&decode_text("the token", bytes).ok()?)
        })
    }

    /// Removes the whitespace that pasting adds. Returns `None` for a blank token.
    pub fn clean_token(text: &str) -> Option<String> {
        Some(text.trim().replace(['\r', '\n'], "")).filter(|token| !token.is_empty())
    }
}

fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn env_flag(name: &str) -> bool {
    env_var(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Expands `~` and `$NAME`, since container and service settings do not.
fn env_path(name: &str) -> Option<PathBuf> {
    let given = env_var(name)?;
    let value_of = |found: &Captures| {
        std::env::var(found[1].trim_matches(['{', '}'])).unwrap_or(found[0].into())
    };
    let path = PathBuf::from(
        &*Regex::new(r"\$(\w+|\{[^}]*\})")
            .ok()?
            .replace_all(&given, value_of),
    );
    Some(expand_home(path))
}

/// Replaces a leading `~`, for a path that no shell has seen.
pub fn expand_home(path: PathBuf) -> PathBuf {
    match path.strip_prefix("~") {
        Ok(rest) => std::env::home_dir().unwrap_or_default().join(rest),
        Err(_) => path,
    }
}

fn home() -> PathBuf {
    let caches = || {
        env_path("XDG_CACHE_HOME")
            .unwrap_or(std::env::home_dir().unwrap_or_default().join(".cache"))
    };
    env_path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}
