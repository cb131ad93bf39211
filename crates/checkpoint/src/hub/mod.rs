//! The Hugging Face Hub, and the cache that its other clients share.

mod dataset;
mod download;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ops::{Error, Result, bail, error};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::{Agent, Body};

pub use self::dataset::dataset_files;
use crate::{Config, http_client};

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
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let user = std::env::home_dir().unwrap_or_default();
        let path = |name: &str| {
            variable(name).map(|path| path.strip_prefix("~/").map_or((&path).into(), |rest| user.join(rest)))
        };
        let home = path("HF_HOME")
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or(user.join(".cache")).join("huggingface"));
        let is_on =
            |name| variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok();
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into(),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            revision: "main".into(),
            progress: None,
        }
    }
}

pub fn is_repo_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

/// Whether a path stays inside the folder that it is joined to.
pub fn is_relative(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn escape(text: &str, keep: &[u8]) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) || keep.contains(&byte);
    text.bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") })
        .collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Model,
    Dataset,
}

impl Kind {
    fn plural(self) -> &'static str {
        if self == Self::Model { "models" } else { "datasets" }
    }
}

pub enum Found {
    Cached(PathBuf),
    Online(Arc<Repo>, BTreeSet<String>),
}

/// One commit of one repository.
pub struct Repo {
    kind: Kind,
    name: String,
    commit: String,
    root: PathBuf,
    settings: HubSettings,
    agent: Agent,
}

pub struct Description {
    pub len: u64,
    etag: String,
}

/// Asks the Hub what the revision holds, and falls back on the cache when it cannot say.
pub fn find(kind: Kind, name: &str, settings: &HubSettings) -> Result<Found> {
    let revision = &settings.revision;
    if !is_relative(revision) {
        bail!("bad-flag", "--revision {revision:?} is not a branch, tag or commit");
    }
    let root = settings.cache.join(format!("{}--{}", kind.plural(), name.replace('/', "--")));
    let commit =
        std::fs::read_to_string(root.join("refs").join(revision)).unwrap_or(revision.clone()).trim().to_owned();
    let cached = Some(root.join("snapshots").join(&commit)).filter(|snapshot| is_hash(&commit) && snapshot.is_dir());
    if settings.offline {
        return cached.map(Found::Cached).ok_or_else(|| {
            let cache = settings.cache.display();
            error!("hub-offline", "{name} ({revision}) is not a folder here or in {cache}, and HF_HUB_OFFLINE is set; unset it to download")
        });
    }
    let mut repo = Repo { kind, name: name.into(), commit, root, settings: settings.clone(), agent: agent() };
    match (repo.list(Duration::from_secs(if cached.is_some() { 3 } else { 60 })), cached) {
        (Ok(names), _) => Ok(Found::Online(Arc::new(repo), names)),
        (Err(error), Some(snapshot)) => {
            tracing::warn!("using the cached copy of {name}: {error}");
            Ok(Found::Cached(snapshot))
        }
        (Err(error), None) => Err(error),
    }
}

fn agent() -> Agent {
    http_client()
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(15)))
        .timeout_recv_response(Some(Duration::from_secs(300)))
        .timeout_per_read(Some(Duration::from_secs(300)))
        .build()
        .into()
}

impl Repo {
    pub fn snapshot(&self) -> PathBuf {
        self.root.join("snapshots").join(&self.commit)
    }

    fn url(&self, file: &str) -> String {
        let prefix = if self.kind == Kind::Dataset { "datasets/" } else { "" };
        format!("{}/{prefix}{}/resolve/{}/{}", self.settings.endpoint, self.name, self.commit, escape(file, b"/"))
    }

    fn signed<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        match &self.settings.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        let Self { name, settings, .. } = self;
        error!(
            "hub-unreachable",
            "cannot get {name} from {} ({cause}); check the network and HF_ENDPOINT, or give a folder",
            crate::redact(&settings.endpoint)
        )
    }

    fn accept(&self, reply: std::result::Result<Response<Body>, ureq::Error>) -> Result<Response<Body>> {
        let (reply, name, revision) =
            (reply.map_err(|cause| self.unreachable(cause))?, &self.name, &self.settings.revision);
        match reply.status().as_u16() {
            status @ (401 | 403) => bail!(
                "hub-refused",
                "{name} is not a folder here, and the Hub refused it ({status}). Check the name; for a private or gated \
                 model, accept its terms and set HF_TOKEN"
            ),
            404 => bail!(
                "hub-not-found",
                "{name} is not a folder here, and the Hub has no such model at revision {revision}; check both"
            ),
            status @ 400.. => Err(self.unreachable(format!("status {status}"))),
            _ => Ok(reply),
        }
    }

    /// Tries again, a few times, while the Hub says that it is busy.
    fn patiently(&self, call: impl Fn() -> std::result::Result<Response<Body>, ureq::Error>) -> Result<Response<Body>> {
        let mut reply = call();
        for seconds in [1, 2, 4] {
            let Some(busy) = reply.as_ref().ok().filter(|reply| matches!(reply.status().as_u16(), 429 | 500..)) else {
                break;
            };
            let asked = busy.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
            std::thread::sleep(Duration::from_secs(asked.unwrap_or(seconds).min(30)));
            reply = call();
        }
        self.accept(reply)
    }

    fn list(&mut self, timeout: Duration) -> Result<BTreeSet<String>> {
        let url = format!(
            "{}/api/{}/{}/revision/{}",
            self.settings.endpoint,
            self.kind.plural(),
            self.name,
            escape(&self.settings.revision, b"")
        );
        let request = self.signed(self.agent.get(url)).config().timeout_global(Some(timeout)).build();
        let text = self.accept(request.call())?.body_mut().read_to_string().map_err(|cause| self.unreachable(cause))?;
        let listing = Config::parse("the Hub's reply", &text).map_err(|_| self.unreachable("its reply is not JSON"))?;
        self.commit =
            listing.get("sha")?.filter(|sha: &String| is_hash(sha)).ok_or(listing.invalid("sha", "a commit"))?;
        let files = listing.raw("siblings").and_then(|files| files.as_array()).into_iter().flatten();
        Ok(files
            .filter_map(|file| file["rfilename"].as_str())
            .filter(|name| is_relative(name))
            .map(String::from)
            .collect())
    }

    pub fn describe(&self, file: &str) -> Result<Description> {
        let head = |redirects| {
            self.patiently(|| {
                self.signed(self.agent.head(self.url(file))).config().max_redirects(redirects).build().call()
            })
        };
        let header = |reply: &Response<Body>, name: &str| Some(reply.headers().get(name)?.to_str().ok()?.to_owned());
        // A large file's own size and hash come with the redirect to its storage.
        let mut reply = head(0)?;
        let (etag, mut len) = (header(&reply, "x-linked-etag"), header(&reply, "x-linked-size"));
        if reply.status().is_redirection() && (etag.is_none() || len.is_none()) {
            reply = head(10)?;
        }
        len = len.or_else(|| header(&reply, "content-length"));
        let etag = etag
            .or_else(|| header(&reply, "etag"))
            .map(|etag| escape(etag.trim_start_matches("W/").trim_matches('"'), b""));
        match (etag.filter(|etag| is_relative(etag)), len.and_then(|len| len.parse().ok())) {
            (Some(etag), Some(len)) => Ok(Description { len, etag }),
            _ => Err(self.unreachable(format!("it gave no size or ETag for {file}"))),
        }
    }

    pub fn read_range(&self, file: &str, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        if len > 0 {
            let range = format!("bytes={offset}-{}", offset + len as u64 - 1);
            let reply =
                self.patiently(|| self.signed(self.agent.get(self.url(file))).header("Range", &range).call())?;
            let skip = if reply.status() == 206 { 0 } else { offset };
            let mut body = reply.into_body().into_reader();
            std::io::copy(&mut body.by_ref().take(skip), &mut std::io::sink())
                .and_then(|_| body.read_exact(&mut bytes))
                .map_err(|cause| self.unreachable(cause))?;
        }
        Ok(bytes)
    }
}
