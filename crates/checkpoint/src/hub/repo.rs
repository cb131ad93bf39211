//! One commit of one repository on the Hub.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use ops::Result;
use ureq::Body;
use ureq::http::{Method, Response};

use super::client::{Client, Request, header};
use super::retry::{Attempt, Retry, retrying};
use super::snapshot::{Names, Snapshot, is_setting};
use super::{HubSettings, Kind, encode_segment, is_hash, is_relative};
use crate::Config;

pub struct Repo {
    pub(super) client: Client,
    kind: Kind,
    pub(super) name: String,
    pub(super) snapshot: Snapshot,
    pub files: Names,
    pub(super) settings: HubSettings,
    /// Each request counts against the rate limit.
    described: Mutex<HashMap<String, Description>>,
}

pub struct Listing {
    commit: String,
    files: Names,
}

#[derive(Clone)]
pub struct Description {
    pub len: u64,
    pub(super) etag: String,
    /// Whether that is the Hub's `X-Linked-Etag`, and so certainly a hash of the file.
    pub(super) is_linked: bool,
}

pub fn list(
    client: &Client,
    kind: Kind,
    name: &str,
    revision: &str,
    timeout: Duration,
) -> Attempt<Listing> {
    let path = &format!(
        "/api/{}/{name}/revision/{}",
        kind.plural(),
        encode_segment(revision)
    );
    let mut reply = client.send(&Request {
        path,
        timeout: Some(timeout),
        ..Request::default()
    })?;
    let text = reply
        .body_mut()
        .read_to_string()
        .map_err(|cause| client.unreachable(cause, Retry::Resume))?;
    let listing = Config::parse("the Hub's reply", &text)
        .map_err(|_| client.unreachable("its reply is not JSON", Retry::Never))?;
    let commit = listing
        .get("sha")?
        .filter(|sha: &String| is_hash(sha))
        .ok_or(listing.invalid("sha", "a commit"))?;
    let files = listing.raw("siblings").and_then(|files| files.as_array());
    let files = files.ok_or(listing.invalid("siblings", "a list of files"))?;
    let names = files.iter().filter_map(|file| file["rfilename"].as_str());
    Ok(Listing {
        commit,
        files: names
            .filter(|name| is_relative(name))
            .map(String::from)
            .collect(),
    })
}

impl Repo {
    pub(super) fn new(
        client: Client,
        kind: Kind,
        name: &str,
        root: PathBuf,
        listing: Listing,
        settings: &HubSettings,
    ) -> Self {
        let repo = Self {
            client,
            kind,
            name: name.into(),
            snapshot: Snapshot {
                root,
                commit: listing.commit,
            },
            files: listing.files,
            settings: settings.clone(),
            described: Mutex::default(),
        };
        if repo.folder().is_dir() {
            repo.note_snapshot();
        }
        repo
    }

    pub fn folder(&self) -> PathBuf {
        self.snapshot.path()
    }

    /// Records what a run without the Hub has to know of the snapshot so far.
    pub(super) fn note_snapshot(&self) {
        self.snapshot.note_listing(&self.files);
        self.snapshot
            .become_revision(&self.settings.revision, false);
    }

    pub fn mark_absent(&self, file: &str) {
        self.snapshot.mark_absent(file);
    }

    /// Fetches the small files that this command has not read and another would.
    pub fn fetch_settings(&self) -> Result<()> {
        let mut missing = self
            .files
            .iter()
            .filter(|file| is_setting(file) && !self.folder().join(file).exists());
        missing.try_for_each(|file| self.download(file).map(drop))
    }

    /// Makes this the commit that the revision means offline. All that is needed must have been
    /// fetched.
    pub fn remember_revision(&self) {
        self.snapshot.become_revision(&self.settings.revision, true);
    }

    fn path(&self, file: &str) -> String {
        let segments: Vec<String> = file.split('/').map(encode_segment).collect();
        let prefix = if self.kind == Kind::Dataset {
            "/datasets"
        } else {
            ""
        };
        format!(
            "{prefix}/{}/resolve/{}/{}",
            self.name,
            self.snapshot.commit,
            segments.join("/")
        )
    }

    pub fn describe(&self, file: &str) -> Result<Description> {
        let described = || {
            self.described
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        if let Some(known) = described().get(file) {
            return Ok(known.clone());
        }
        let description = retrying(|| self.head(file))?;
        described().insert(file.into(), description.clone());
        Ok(description)
    }

    fn head(&self, file: &str) -> Attempt<Description> {
        // A file's own hash and size come with the redirect to its storage, whose ETag is something
        // else.
        let mut linked_etag = None;
        let mut linked_size = None;
        let request = Request {
            method: Method::HEAD,
            path: &self.path(file),
            ..Request::default()
        };
        let reply = self.client.send_until(&request, |reply| {
            linked_etag = linked_etag
                .take()
                .or(header(reply, "x-linked-etag").map(String::from));
            linked_size = linked_size
                .take()
                .or(header(reply, "x-linked-size").map(String::from));
            linked_etag.is_some() && linked_size.is_some()
        })?;
        let len = linked_size
            .as_deref()
            .or(header(&reply, "content-length"))
            .and_then(|len| len.parse().ok());
        let etag = linked_etag.as_deref().or(header(&reply, "etag"));
        let etag = etag.map(|etag| encode_segment(etag.trim_start_matches("W/").trim_matches('"')));
        match (etag.filter(|etag| is_relative(etag)), len) {
            (Some(etag), Some(len)) => Ok(Description {
                len,
                etag,
                is_linked: linked_etag.is_some(),
            }),
            _ => Err(self
                .client
                .unreachable(format!("it gave no size or ETag for {file}"), Retry::Never)),
        }
    }

    /// Asks for a file from `first` to `last` or its end. Gives the reply and where it begins,
    /// since a server may send all.
    pub(super) fn get(
        &self,
        file: &str,
        first: u64,
        last: Option<u64>,
    ) -> Attempt<(Response<Body>, u64)> {
        let range = match last {
            Some(last) => Some(format!("bytes={first}-{last}")),
            None => (first > 0).then(|| format!("bytes={first}-")),
        };
        let reply = self.client.send(&Request {
            path: &self.path(file),
            range,
            ..Request::default()
        })?;
        if reply.status() != 206 {
            return Ok((reply, 0));
        }
        if header(&reply, "content-range")
            .is_some_and(|range| !range.starts_with(&format!("bytes {first}-")))
        {
            return Err(self
                .client
                .unreachable(format!("it sent the wrong part of {file}"), Retry::Never));
        }
        Ok((reply, first))
    }

    pub fn read_range(&self, file: &str, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        if len > 0 {
            retrying(|| {
                let (reply, start) = self.get(file, offset, Some(offset + len as u64 - 1))?;
                let mut body = reply.into_body().into_reader();
                io::copy(&mut body.by_ref().take(offset - start), &mut io::sink())
                    .and_then(|_| body.read_exact(&mut bytes))
                    .map_err(|cause| self.client.unreachable(cause, Retry::Resume))
            })?;
        }
        Ok(bytes)
    }
}
