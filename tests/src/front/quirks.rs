//! Answers as a [`Profile`](super::profile::Profile) says, with docker-registry keeping the content.

use std::{collections::HashMap, fs, path::PathBuf};

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, Method, StatusCode};
use kuik_core::{Digest, record::Attached};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    Seen, Shared, forward,
    profile::{Link, Paging, Quirk},
};
use crate::image::{INDEX, descriptor};

pub(super) struct Imitation {
    quirks: &'static [Quirk],
    /// The directory in which the registry behind the front keeps its repositories.
    repositories: PathBuf,
    /// By repository and subject.
    referrers: Mutex<HashMap<(String, String), Vec<Value>>>,
}

/// What a path asks for: `/v2/<repository>/<kind>/<name>`.
struct Route {
    repository: String,
    kind: &'static str,
    name: String,
}

impl Route {
    fn of(uri: &str) -> Option<Self> {
        let path = uri.split('?').next()?.strip_prefix("/v2/")?;
        let kinds = ["manifests", "blobs", "tags", "referrers"];
        kinds.into_iter().find_map(|kind| {
            let (repository, name) = path.split_once(&format!("/{kind}/"))?;
            Some(Self {
                repository: repository.into(),
                kind,
                name: name.into(),
            })
        })
    }

    fn is_of_tag(&self) -> bool {
        self.kind == "manifests" && !self.name.contains(':')
    }
}

fn error(status: StatusCode, code: &str, message: &str) -> Response {
    let body = json!({"errors": [{"code": code, "message": message}]});
    (status, Json(body)).into_response()
}

impl Imitation {
    pub fn new(quirks: &'static [Quirk], repositories: PathBuf) -> Self {
        Self {
            quirks,
            repositories,
            referrers: Mutex::default(),
        }
    }

    pub async fn answer(&self, shared: &Shared, mut seen: Seen) -> Response {
        if !seen.uri.starts_with("/v2/") {
            return StatusCode::BAD_REQUEST.into_response();
        }
        let Some(route) = Route::of(&seen.uri) else {
            return forward(shared, seen).await;
        };
        let mut quirks = self.quirks.iter();
        if let Some(reply) = quirks.find_map(|quirk| self.own_reply(*quirk, &seen, &route)) {
            return reply;
        }

        let is_read = matches!(seen.method, Method::GET | Method::HEAD);
        if self.quirks.contains(&Quirk::TakesTagsForDigests)
            && is_read
            && route.is_of_tag()
            && let Some(subject) = Attached::subject(&route.name)
            && route.name == Attached::tag(&subject, "")
        {
            seen.uri = format!("/v2/{}/manifests/{subject}", route.repository);
        }
        let mut reply = forward(shared, seen.clone()).await;
        if self.quirks.contains(&Quirk::ListsReferrers) && reply.status() == StatusCode::CREATED {
            self.note_referrer(&seen, &route);
        }
        if self.quirks.contains(&Quirk::TellsQuota) && route.kind == "manifests" {
            for header in ["ratelimit-limit", "ratelimit-remaining"] {
                let hundred = HeaderValue::from_static("100;w=21600");
                reply.headers_mut().insert(header, hundred);
            }
        }
        reply
    }

    /// The reply that `quirk` gives in the registry's place, if it applies to this request.
    fn own_reply(&self, quirk: Quirk, seen: &Seen, route: &Route) -> Option<Response> {
        let has_repository = self.repositories.join(&route.repository).exists();
        let is_read = matches!(seen.method, Method::GET | Method::HEAD);
        let unauthorized = || error(StatusCode::UNAUTHORIZED, "UNAUTHORIZED", "not authorized");
        match quirk {
            Quirk::HidesMissingRepositories if !has_repository && !seen.is_logged_in() => {
                Some(unauthorized())
            }
            Quirk::NeedsRepositories if !has_repository => {
                let message = "the repository does not exist in the registry";
                Some(error(StatusCode::NOT_FOUND, "NAME_UNKNOWN", message))
            }
            Quirk::RefusesBlobHeads if seen.method == Method::HEAD && route.kind == "blobs" => {
                Some(unauthorized())
            }
            Quirk::RefusesMissingTags
                if is_read && route.is_of_tag() && !self.tags(route).contains(&route.name) =>
            {
                let message = "the client has no permission for the manifest";
                Some(error(StatusCode::FORBIDDEN, "UNAUTHORIZED", message))
            }
            Quirk::CannotDelete if seen.method == Method::DELETE => {
                let status = StatusCode::METHOD_NOT_ALLOWED;
                Some(error(status, "UNSUPPORTED", "the operation is unsupported"))
            }
            Quirk::KeepsTaggedManifests if seen.method == Method::DELETE => {
                self.delete_tag_or_refuse(route)
            }
            Quirk::ListsReferrers if route.kind == "referrers" => Some(self.list_referrers(route)),
            Quirk::PagesTags(paging) if route.kind == "tags" && has_repository => {
                Some(self.page(paging, seen, route))
            }
            _ => None,
        }
    }

    fn tags_directory(&self, route: &Route) -> PathBuf {
        let repository = self.repositories.join(&route.repository);
        repository.join("_manifests/tags")
    }

    fn tags(&self, route: &Route) -> Vec<String> {
        let entries = fs::read_dir(self.tags_directory(route)).into_iter();
        let mut tags: Vec<String> = entries
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        tags.sort();
        tags
    }

    /// docker-registry 2.8 cannot delete a tag, so that is done in its storage.
    fn delete_tag_or_refuse(&self, route: &Route) -> Option<Response> {
        let directory = self.tags_directory(route);
        if route.is_of_tag() {
            let status = match fs::remove_dir_all(directory.join(&route.name)) {
                Ok(()) => StatusCode::ACCEPTED,
                Err(_) => StatusCode::NOT_FOUND,
            };
            return Some(status.into_response());
        }
        let stands_for_it = |tag: &String| {
            let link = fs::read_to_string(directory.join(tag).join("current/link"));
            link.is_ok_and(|digest| digest == route.name)
        };
        self.tags(route).iter().any(stands_for_it).then(|| {
            let code = "GOOGLE_MANIFEST_DANGLING_TAG";
            error(
                StatusCode::BAD_REQUEST,
                code,
                "a tag refers to the manifest",
            )
        })
    }

    fn note_referrer(&self, seen: &Seen, route: &Route) {
        let manifest: Value = serde_json::from_slice(&seen.body).unwrap_or_default();
        let Some(subject) = manifest["subject"]["digest"].as_str() else {
            return;
        };
        let mut listed = descriptor(seen.header("content-type"), &seen.body);
        listed["artifactType"] = match &manifest["artifactType"] {
            Value::Null => manifest["config"]["mediaType"].clone(),
            stated => stated.clone(),
        };
        let mut referrers = self.referrers.lock();
        let key = (route.repository.clone(), subject.to_owned());
        let of_subject = referrers.entry(key).or_default();
        of_subject.retain(|other| other["digest"] != Digest::of(&seen.body).as_str());
        of_subject.push(listed);
    }

    fn list_referrers(&self, route: &Route) -> Response {
        let key = (route.repository.clone(), route.name.clone());
        let listed = self.referrers.lock().get(&key).cloned().unwrap_or_default();
        let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": listed});
        ([("content-type", INDEX)], index.to_string()).into_response()
    }

    fn page(&self, paging: Paging, seen: &Seen, route: &Route) -> Response {
        let asked_for = seen.param("n").and_then(|size| size.parse().ok());
        let size = asked_for.unwrap_or(usize::MAX).min(paging.largest);
        let after = seen.param("last").unwrap_or_default();
        let mut tags = self.tags(route);
        tags.retain(|tag| *tag > after);
        let has_more = tags.len() > size;
        tags.truncate(size);

        let repository = &route.repository;
        let path = match paging.link {
            Link::Missing => None,
            Link::Right => Some(format!("/v2/{repository}")),
            Link::Prefixed(prefix) => Some(format!("{prefix}/v2/{repository}")),
            Link::Shortened => repository
                .split_once('/')
                .map(|(_, rest)| format!("/v2/{rest}")),
        };
        let link = path
            .zip(tags.last())
            .filter(|_| has_more)
            .map(|(path, last)| {
                let link = format!(r#"<{path}/tags/list?n={size}&last={last}>; rel="next""#);
                [("link", link)]
            });
        (link, Json(json!({"name": repository, "tags": tags}))).into_response()
    }
}
