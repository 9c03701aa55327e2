//! Removes the finalizers of a controller that has stopped, and no others.

use controller_kit::{API_REQUESTS_AT_ONCE, has_code, if_found, watch::list_pages, write};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams},
};
use kuik_core::api::{cache, flux, sync};
use serde_json::json;

/// Each kind that the controller `name` holds, with the finalizer that it holds it by.
fn held_by(name: &str) -> Vec<(ApiResource, &'static str)> {
    let sync_sets = || ApiResource::erase::<sync::RemoteRootSyncSet>(&());
    match name {
        "kuik-image-cache" => vec![
            (
                ApiResource::erase::<cache::CachedImage>(&()),
                cache::CACHED_IMAGE_FINALIZER,
            ),
            (
                ApiResource::erase::<cache::Repository>(&()),
                cache::REPOSITORY_FINALIZER,
            ),
        ],
        "kuik-tag-policy" => vec![
            (
                ApiResource::erase::<flux::ImageRepository>(&()),
                flux::FINALIZER,
            ),
            (
                ApiResource::erase::<flux::ImagePolicy>(&()),
                flux::FINALIZER,
            ),
        ],
        "kuik-remote-sync" => vec![
            (sync_sets(), sync::FINALIZER),
            (sync_sets(), sync::OLD_FINALIZER),
        ],
        _ => Vec::new(),
    }
}

/// Gives the number of objects that were held.
pub async fn release(client: &Client, name: &str) -> kube::Result<usize> {
    let mut released = 0;
    for (kind, finalizer) in held_by(name) {
        let mut held = Vec::new();
        let keep_if_held = |object: DynamicObject| {
            if write::has_finalizer(&object, finalizer) {
                held.push((object.namespace(), object.name_any()));
            }
        };
        let api = Api::all_with(client.clone(), &kind);
        if_found(list_pages(&api, &ListParams::default(), keep_if_held).await)?;
        released += held.len();

        let release_one = async |(namespace, name): (Option<String>, String)| {
            let api = match namespace {
                Some(namespace) => Api::namespaced_with(client.clone(), &namespace, &kind),
                None => api.clone(),
            };
            release_from(&api, &name, finalizer).await
        };
        stream::iter(held)
            .map(Ok)
            .try_for_each_concurrent(API_REQUESTS_AT_ONCE, release_one)
            .await?;
    }
    Ok(released)
}

async fn release_from(api: &Api<DynamicObject>, name: &str, finalizer: &str) -> kube::Result<()> {
    const ATTEMPTS: usize = 5;

    let mut attempt = 1;
    while let Some(object) = api.get_opt(name).await?
        && let Some(finalizers) = write::without_finalizer(&object, finalizer)
    {
        let version = object.resource_version();
        let patch = json!({"metadata": {"resourceVersion": version, "finalizers": finalizers}});
        let patch = Patch::Merge(patch);
        match api.patch(name, &PatchParams::default(), &patch).await {
            Err(error) if has_code(&error, 409) && attempt < ATTEMPTS => attempt += 1,
            outcome => return if_found(outcome).map(drop),
        }
    }
    Ok(())
}
