//! The read-only pull API.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{self, Request},
    response::{IntoResponse, Response},
};
use http::{
    Method, StatusCode,
    header::{ACCEPT_RANGES, CONTENT_RANGE, RANGE},
    request::Parts,
};
use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, Reference, Repo};
use oci_registry::Retry;
use oci_spec::distribution::ErrorCode;
use tokio::time::{Instant, timeout, timeout_at};

use super::State;
use crate::{
    fill::FillError,
    http::{
        range::{self, Part},
        reply::{self, Refusal},
        route::{self, Pull, Wanted},
    },
    store::{Held, Role, read},
    usage::{self, Use},
};

/// How long a request for an unknown image waits for the watch to show its pod.
const WATCH_LAG: Duration = Duration::from_secs(2);
/// How long upstream has to say that a cached tag has moved.
const CHECK_DEADLINE: Duration = Duration::from_secs(2);
/// How long a miss waits for upstream's manifests. Runtimes give up on a reply's headers at 30 seconds.
const MISS_DEADLINE: Duration = Duration::from_secs(20);

pub fn router(state: Arc<State>) -> Router {
    Router::new().fallback(handle).with_state(state)
}

async fn handle(extract::State(state): extract::State<Arc<State>>, request: Request) -> Result<Response, Refusal> {
    let (request, _) = request.into_parts();
    let Some(pull) = route::parse(&request.method, &request.uri, &state.rules.proxy)? else {
        return Ok(reply::version_check());
    };
    let repo = locate(&state, &pull).await?;
    let mut answer = Answer { state: &state, request: &request, repo, hit: true };
    let mut response = match &pull.wanted {
        Wanted::Manifest(reference) => answer.manifest(reference).await,
        Wanted::Blob(digest) => answer.blob(digest).await,
    }
    .into_response();
    reply::set(&mut response, reply::CACHE, if answer.hit { "hit" } else { "miss" });
    reply::set(&mut response, reply::REGISTRY, repo.registry());
    Ok(response)
}

/// The repository that is meant, if what is asked of it is stored, or named by a pod or a CachedImage.
async fn locate<'a>(state: &State, pull: &'a Pull) -> Result<&'a Repo, Refusal> {
    let find = || {
        let is_used = |key: &Use| matches!(key, Use::Repo(repo) if state.store.has_repo(repo)) || state.is_used(key);
        let repo = usage::meant(&pull.readings, is_used).filter(|repo| state.rules.can_reach(repo))?;
        let knows = |role, digest| state.store.describe(repo, role, digest).is_some();
        let found = match &pull.wanted {
            Wanted::Blob(digest) => knows(Role::Blob, digest),
            Wanted::Manifest(Reference::Digest(digest))
                if knows(Role::Manifest, digest) || knows(Role::Skipped, digest) =>
            {
                true
            }
            Wanted::Manifest(reference) => {
                let image = repo.image(reference.clone());
                state.store.image(&image).is_some() || (state.is_synced() && state.is_used(&Use::Image(image)))
            }
        };
        found.then_some(repo)
    };
    if let Some(repo) = find() {
        return Ok(repo);
    }
    if !state.is_synced() {
        return Err(Refusal::failed(StatusCode::SERVICE_UNAVAILABLE, "the cache has not yet read the cluster's pods"));
    }
    // A blob is known through its manifest, so no pod will make it appear.
    let deadline = Instant::now() + if matches!(pull.wanted, Wanted::Blob(_)) { Duration::ZERO } else { WATCH_LAG };
    loop {
        let named = state.named.notified();
        if let Some(repo) = find() {
            return Ok(repo);
        }
        if Instant::now() >= deadline || timeout_at(deadline, named).await.is_err() {
            return Err(pull.unknown());
        }
    }
}

struct Answer<'a> {
    state: &'a State,
    request: &'a Parts,
    repo: &'a Repo,
    hit: bool,
}

impl Answer<'_> {
    async fn manifest(&mut self, reference: &Reference) -> Result<Response, Refusal> {
        let image = self.repo.image(reference.clone());
        let held = match reference {
            Reference::Tag(_) => self.current(&image).await,
            Reference::Digest(_) => None,
        };
        if let Some(digest) = image.digest().or(held.as_ref().map(|held| &held.root))
            && let Some(response) = self.stored(Role::Manifest, digest)?
        {
            return Ok(response);
        }
        self.hit = false;
        if let Some(error) = self.asked_to_wait(&image) {
            return Err(error.into());
        }
        let resolved = timeout(MISS_DEADLINE, self.state.fill(&image, true).resolved()).await;
        let held =
            resolved.map_err(|_| Refusal::failed(StatusCode::GATEWAY_TIMEOUT, "upstream is slow to answer"))??;
        self.stored(Role::Manifest, &held.root)?.ok_or_else(vanished)
    }

    /// Nodes that retry must not keep a rate-limited registry from recovering.
    fn asked_to_wait(&self, image: &ImageRef) -> Option<FillError> {
        let last = self.state.filler.observe(image).1?;
        last.error.filter(|error| Timestamp::now() < last.finished + error.retry_after())
    }

    /// The stored image of a tag, or the newer one if a pod wants upstream checked and upstream answers in time.
    async fn current(&mut self, image: &ImageRef) -> Option<Arc<Held>> {
        let state = self.state;
        let stored = state.store.image(image)?;
        let is_failing = || state.filler.observe(image).1.is_some_and(|last| Timestamp::now() < last.retry_at);
        if !state.is_used(&Use::Always(image.clone())) || is_failing() {
            return Some(stored);
        }
        let check = async {
            let remote = state.access(image.repo(), &Use::Image(image.clone())).await.remote;
            remote.with_retry(Retry::NEVER).digest(&image.reference()).await
        };
        if matches!(timeout(CHECK_DEADLINE, check).await, Ok(Ok(digest)) if digest != stored.root)
            && let Ok(Ok(newer)) = timeout(CHECK_DEADLINE * 2, state.fill(image, true).resolved()).await
        {
            self.hit = false;
            return Some(newer);
        }
        Some(stored)
    }

    async fn blob(&mut self, digest: &Digest) -> Result<Response, Refusal> {
        if let Some(response) = self.stored(Role::Blob, digest)? {
            return Ok(response);
        }
        self.hit = false;
        let size = self.state.store.describe(self.repo, Role::Blob, digest).ok_or_else(vanished)?.size;
        if self.request.method == Method::HEAD {
            return Ok(reply::content(digest, reply::BLOB_TYPE, Some(size), Body::empty()));
        }
        let remote = match self.state.filler.remote(self.repo) {
            Some(remote) => remote,
            None => self.state.access(self.repo, &Use::Repo(self.repo.clone())).await.remote,
        };
        if let Some((download, _)) = self.state.filler.downloads.join_or_start(&remote, digest, size) {
            if self.part(size) == Part::Whole {
                let body = Body::from_stream(download.follow(size).await?);
                return Ok(reply::content(digest, reply::BLOB_TYPE, Some(size), body));
            }
            // A part cannot be checked against the digest, so it waits for the whole.
            download.finished().await?;
        }
        self.stored(Role::Blob, digest)?.ok_or_else(vanished)
    }

    fn part(&self, size: u64) -> Part {
        let header = self.request.headers.get(RANGE).filter(|_| self.request.method == Method::GET);
        range::requested(header.and_then(|range| range.to_str().ok()), size)
    }

    /// The reply for content that is in the store.
    fn stored(&self, role: Role, digest: &Digest) -> Result<Option<Response>, Refusal> {
        let store = &self.state.store;
        let Some(described) = store.describe(self.repo, role, digest) else { return Ok(None) };
        let size = described.size;
        let Some(file) = store.disk.open_blob(digest, size).map_err(FillError::from)? else { return Ok(None) };
        let (status, range) = match self.part(size) {
            Part::Whole => (StatusCode::OK, 0..size),
            Part::Bytes(range) => (StatusCode::PARTIAL_CONTENT, range),
            Part::Unsatisfiable => {
                let refusal = Refusal::new(
                    StatusCode::RANGE_NOT_SATISFIABLE,
                    ErrorCode::SizeInvalid,
                    "the range starts past the end",
                );
                return Ok(Some(([(CONTENT_RANGE, format!("bytes */{size}"))], refusal).into_response()));
            }
        };
        let media_type = described.media_type.as_deref().unwrap_or(reply::BLOB_TYPE);
        let body = Body::from_stream(read::stream(Arc::new(file), range.clone()));
        let mut response = reply::content(digest, media_type, Some(range.end - range.start), body);
        *response.status_mut() = status;
        reply::set(&mut response, ACCEPT_RANGES, "bytes");
        if status == StatusCode::PARTIAL_CONTENT {
            reply::set(&mut response, CONTENT_RANGE, &format!("bytes {}-{}/{size}", range.start, range.end - 1));
        }
        Ok(Some(response))
    }
}

fn vanished() -> Refusal {
    Refusal::failed(StatusCode::SERVICE_UNAVAILABLE, "the image was removed during the request")
}
