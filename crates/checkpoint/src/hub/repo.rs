//! One commit of one repository on the Hub.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use ops::Result;
use ureq::Body;
use ureq::http::{Method, Response};

use super::client::{HubClient, HubRequest, header};
use super::retry::{Attempt, Retry, with_retries};
use super::snapshot::{FileNames, Snapshot, config_files};
use super::{HubSettings, RepoType, encode_segment, is_hash, is_relative};
use crate::Config;

pub struct Repo {
    pub(super) client: HubClient,
    repo_type: RepoType,
    pub(super) name: String,
    pub(super) snapshot: Snapshot,
    pub files: FileNames,
    pub(super) settings: HubSettings,
    /// Cached, since each request counts against the rate limit.
    metadata_cache: Mutex<HashMap<String, FileMetadata>>,
}

pub struct Listing {
    commit: String,
    files: FileNames,
}

#[derive(Clone)]
pub struct FileMetadata {
    pub len: u64,
    pub(super) etag: String,
    /// Whether `etag` is the Hub's `X-Linked-Etag`, which is always a hash of the file.
    pub(super) is_linked: bool,
}

pub fn list(
    client: &HubClient,
    repo_type: RepoType,
    name: &str,
    revision: &str,
    timeout: Duration,
) -> Attempt<Listing> {
    let path = &format!(
        "/api/{}/{name}/revision/{}",
        repo_type.plural(),
        encode_segment(revision)
    );
    let mut reply = client.send(&HubRequest {
        path,
        timeout: Some(timeout),
        ..HubRequest::default()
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
        client: HubClient,
        repo_type: RepoType,
        name: &str,
        root: PathBuf,
        listing: Listing,
        settings: &HubSettings,
    ) -> Self {
        let repo = Self {
            client,
            repo_type,
            name: name.into(),
            snapshot: Snapshot {
                root,
                commit: listing.commit,
            },
            files: listing.files,
            settings: settings.clone(),
            metadata_cache: Mutex::default(),
        };
        if repo.folder().is_dir() {
            repo.record_snapshot();
        }
        repo
    }

    pub fn folder(&self) -> PathBuf {
        self.snapshot.path()
    }

    /// Records what an offline run needs to know about the snapshot so far.
    pub(super) fn record_snapshot(&self) {
        self.snapshot.save_listing(&self.files);
        self.snapshot.update_ref(&self.settings.revision, false);
    }

    pub fn mark_absent(&self, file: &str) {
        self.snapshot.mark_absent(file);
    }

    /// Downloads the config files that this command has not read, but another may.
    pub fn fetch_config_files(&self) -> Result<()> {
        for file in &config_files(&self.files) {
            if !self.folder().join(file).exists() {
                self.download(file)?;
            }
        }
        Ok(())
    }

    /// Points the revision's ref at this commit. Call it only when all needed files are downloaded.
    pub fn remember_revision(&self) {
        self.snapshot.update_ref(&self.settings.revision, true);
    }

    fn path(&self, file: &str) -> String {
        let segments: Vec<String> = file.split('/').map(encode_segment).collect();
        let prefix = if self.repo_type == RepoType::Dataset {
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

    pub fn file_metadata(&self, file: &str) -> Result<FileMetadata> {
        let metadata_cache = || {
            self.metadata_cache
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        if let Some(known) = metadata_cache().get(file) {
            return Ok(known.clone());
        }
        let metadata = with_retries(|| self.head(file))?;
        metadata_cache().insert(file.into(), metadata.clone());
        Ok(metadata)
    }

    fn head(&self, file: &str) -> Attempt<FileMetadata> {
        // The file's hash and size come with the redirect to its storage, which has an unrelated
        // ETag.
        let mut linked_etag = None;
        let mut linked_size = None;
        let request = HubRequest {
            method: Method::HEAD,
            path: &self.path(file),
            ..HubRequest::default()
        };
        let reply = self.client.send_until(&request, |reply| {
            if linked_etag.is_none() {
                linked_etag = header(reply, "x-linked-etag").map(String::from);
            }
            if linked_size.is_none() {
                linked_size = header(reply, "x-linked-size").map(String::from);
            }
            linked_etag.is_some() && linked_size.is_some()
        })?;
        let len = linked_size
            .as_deref()
            .or(header(&reply, "content-length"))
            .and_then(|len| len.parse().ok());
        let etag = linked_etag.as_deref().or(header(&reply, "etag"));
        let etag = etag.map(|etag| encode_segment(etag.trim_start_matches("W/").trim_matches('"')));
        match (etag.filter(|etag| is_relative(etag)), len) {
            (Some(etag), Some(len)) => Ok(FileMetadata {
                len,
                etag,
                is_linked: linked_etag.is_some(),
            }),
            _ => Err(self
                .client
                .unreachable(format!("it gave no size or ETag for {file}"), Retry::Never)),
        }
    }

    /// Requests the bytes from `first` to `last`, or to the end. Also returns the offset at which
    /// the body starts, since a server may ignore the range.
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
        let reply = self.client.send(&HubRequest {
            path: &self.path(file),
            range,
            ..HubRequest::default()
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
            with_retries(|| {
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
