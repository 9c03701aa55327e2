//! Creates the CachedImage of an image in use, and the Repository of a CachedImage.

use controller_kit::{has_code, queue::Next, watch::Watchable};
use kube::{Api, api::PostParams};
use kuik_core::{
    ImageRef, Repo,
    api::cache::{CachedImage, CachedImageSpec, Repository, RepositorySpec},
    names,
};
use serde::Serialize;

use super::State;
use crate::usage::Use;

pub async fn reconcile(state: &State, image: &ImageRef) -> Next {
    let users = Use::Image(image.clone());
    if state.images.count(&users) > 0 {
        return Ok(None);
    }
    let pods = state.pods.find(&users);
    let spellings = pods.iter().flat_map(|usage| &usage.images).filter(|used| used.image == *image);
    let Some(written) = spellings.map(|used| &*used.written).min() else { return Ok(None) };
    let spec = CachedImageSpec { source_image: written.into(), ..Default::default() };
    let is_ours =
        |other: &CachedImage| other.spec.source_image.parse::<ImageRef>().is_ok_and(|other| other.pulled() == *image);
    let name = written.parse::<ImageRef>()?.to_string();
    create(state, &name, |name| CachedImage::new(name, spec.clone()), is_ours).await?;
    Ok(None)
}

pub async fn create_repository(state: &State, repo: &Repo) -> anyhow::Result<Repository> {
    let spec = RepositorySpec { name: repo.to_string(), ..Default::default() };
    let is_ours = |other: &Repository| other.spec.name.parse::<Repo>().is_ok_and(|other| other == *repo);
    create(state, repo.as_str(), |name| Repository::new(name, spec.clone()), is_ours).await
}

/// Creates an object under the first name for `text` that no other has, or finds that it exists.
async fn create<K: Watchable + Serialize>(
    state: &State,
    text: &str,
    make: impl Fn(&str) -> K,
    is_ours: impl Fn(&K) -> bool,
) -> anyhow::Result<K> {
    let api = Api::<K>::all(state.process.client.clone());
    let params = PostParams { field_manager: Some(state.process.name.into()), ..Default::default() };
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
