//! The image cache as the other controllers and the plugin see it: through its CachedImages.
//!
//! The cache need not be installed, so each list here tells that case apart from an empty one.

use std::collections::BTreeMap;

use controller_kit::{
    has_code,
    watch::{Watchable, list_if_installed},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams, PostParams},
};
use kuik_core::{
    Digest, ImageRef, Repo,
    api::{
        cache::{CachedImage, CachedImageSpec, REPOSITORY_LABEL, Request},
        pull_ahead::{PullAhead, PullAheadState, PullAheadStatus},
    },
    names,
};
use serde::Serialize;
use serde_json::{Value, json};

/// Creates an object under the first name for `text` that no other has, or finds that it exists.
pub async fn create_named<K: Watchable + Serialize>(
    api: &Api<K>,
    manager: &str,
    text: &str,
    make: impl Fn(&str) -> K,
    is_ours: impl Fn(&K) -> bool,
) -> anyhow::Result<K> {
    let params = PostParams {
        field_manager: Some(manager.into()),
        ..Default::default()
    };
    for name in names::candidates(text) {
        let object = match api.create(&params, &make(&name)).await {
            Err(error) if has_code(&error, 409) => api.get(&name).await?,
            created => created?,
        };
        if is_ours(&object) {
            return Ok(object);
        }
    }
    anyhow::bail!("every name for {text} is taken by another {}", K::kind(&()))
}

/// Creates the CachedImage that the cache would create for `spec.source_image`, or finds that it
/// exists.
pub async fn create(
    client: &Client,
    manager: &str,
    spec: &CachedImageSpec,
) -> anyhow::Result<CachedImage> {
    let image: ImageRef = spec.source_image.parse()?;
    let is_ours = |other: &CachedImage| other.image() == Some(image.pulled());
    let make = |name: &str| CachedImage::new(name, spec.clone());
    create_named(
        &Api::all(client.clone()),
        manager,
        &image.to_string(),
        make,
        is_ours,
    )
    .await
}

/// Has an image cached and kept on behalf of `by`, and gives its CachedImage.
pub async fn request(
    client: &Client,
    manager: &str,
    image: &ImageRef,
    by: &str,
    request: &Request,
) -> anyhow::Result<CachedImage> {
    let requests = [(by.to_owned(), request.clone())].into();
    let spec = CachedImageSpec {
        source_image: image.to_string(),
        requests,
        ..Default::default()
    };
    let object = create(client, manager, &spec).await?;
    if object.spec.requests.get(by) == Some(request) {
        return Ok(object);
    }
    Ok(set_request(client, manager, &object.name_any(), by, Some(request)).await?)
}

/// Replaces or withdraws the request of `by`. Those of others stay.
pub async fn set_request(
    client: &Client,
    manager: &str,
    name: &str,
    by: &str,
    request: Option<&Request>,
) -> kube::Result<CachedImage> {
    let params = PatchParams {
        field_manager: Some(manager.into()),
        ..Default::default()
    };
    let patch = json!({"spec": {"requests": {by: request.map(with_every_field)}}});
    let api = Api::all(client.clone());
    api.patch(name, &params, &Patch::Merge(patch)).await
}

/// A merge patch keeps a field that it does not mention, so those that are unset must be null.
fn with_every_field(request: &Request) -> Value {
    let secrets = &request.pull_secret_names;
    json!({
        "namespace": request.namespace,
        "pullSecretNames": if secrets.is_empty() { None } else { Some(secrets) },
        "serviceAccountName": request.service_account_name,
        "until": request.until,
        "pullAhead": request.pull_ahead.as_ref().map(PullAhead::as_patch),
    })
}

/// The CachedImages that the cache has filed under a repository, or `None` in a cluster without the
/// cache.
pub async fn of_repository(client: &Client, repo: &Repo) -> kube::Result<Option<Vec<CachedImage>>> {
    let values: Vec<_> = names::candidates(repo.as_str())
        .iter()
        .map(|name| names::label_value(name))
        .collect();
    let selector = format!("{REPOSITORY_LABEL} in ({})", values.join(","));
    let params = ListParams::default().labels(&selector);
    list_if_installed(&Api::all(client.clone()), &params, Some).await
}

/// Every CachedImage that `params` selects, or `None` in a cluster without the cache.
pub async fn list(client: &Client, params: &ListParams) -> kube::Result<Option<Vec<Summary>>> {
    let api = Api::all(client.clone());
    list_if_installed(&api, params, |object| Summary::of(&object)).await
}

/// What another controller needs of a CachedImage.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    /// The object's name.
    pub name: String,
    /// Its image, as a registry sees it.
    pub image: ImageRef,
    /// Whether it is served without its registry.
    pub is_ready: bool,
    /// Whether only a node has said what its tag means, so that few pods are served it.
    pub is_unconfirmed: bool,
    /// Whether the cache has taken on a pod or a workload that names it.
    pub is_used: bool,
    /// The digest that is served, or else the one that upstream last gave.
    pub digest: Option<Digest>,
    /// The digest that its tag has moved to, and that is held back.
    pub held_back: Option<Digest>,
    /// Why its last fill failed, while it is not ready.
    pub failure: Option<String>,
    /// Who has asked for it.
    pub requests: Vec<(String, Request)>,
    /// How far each request to pull ahead has come, once the cache has seen the present requests.
    pub pull_ahead: BTreeMap<String, PullAheadStatus>,
}

/// How far the cache has come with one request.
#[derive(Debug, PartialEq)]
pub enum Readiness {
    /// The image is cached, and on the nodes that the request has chosen.
    Ready,
    /// It is not cached yet.
    Caching,
    /// It is cached. The text says how many nodes have it.
    PullingAhead(String),
    /// The text says what has failed. The cache keeps trying.
    Failed(String),
}

impl Summary {
    /// How far the cache has come with `request`, which `by` has made.
    pub fn readiness_for(&self, by: &str, request: &Request) -> Readiness {
        if self.is_unconfirmed {
            let why = "its registry does not supply it, and the cache has only a node's copy";
            return Readiness::Failed(why.into());
        }
        if !self.is_ready {
            return self
                .failure
                .clone()
                .map_or(Readiness::Caching, Readiness::Failed);
        }
        if request.pull_ahead.is_none() {
            return Readiness::Ready;
        }
        let Some(progress) = self.pull_ahead.get(by) else {
            return Readiness::PullingAhead("the cache has not begun to pull it ahead".into());
        };
        match progress.state {
            PullAheadState::Done => Readiness::Ready,
            PullAheadState::Pulling => Readiness::PullingAhead(progress.message.clone()),
            PullAheadState::Failed => Readiness::Failed(progress.message.clone()),
        }
    }

    /// Gives `None` for an object whose image is invalid.
    pub fn of(object: &CachedImage) -> Option<Self> {
        let status = object.status.as_ref();
        let used_by = status.and_then(|status| status.used_by.as_ref());
        let pull_ahead = match status {
            Some(status) if status.observed_generation == object.metadata.generation => {
                status.pull_ahead.clone()
            }
            _ => BTreeMap::new(),
        };
        Some(Self {
            name: object.name_any(),
            is_used: used_by
                .is_some_and(|used_by| used_by.count > 0 || !used_by.workloads.is_empty()),
            image: object.image()?,
            is_ready: object.is_ready(),
            is_unconfirmed: status.is_some_and(|status| status.unconfirmed),
            pull_ahead,
            digest: object.known_digest(),
            held_back: object.held_back_digest(),
            failure: object.failure().map(Into::into),
            requests: object.spec.requests.clone().into_iter().collect(),
        })
    }
}
