//! Creates the CachedImage of an image in use, and the Repository of a CachedImage.

use cache_client::cached_images;
use controller_kit::{Process, queue::Action};
use kube::Api;
use kuik_core::{
    ImageRef, Repo,
    api::cache::{CachedImageSpec, Repository, RepositorySpec},
};

use crate::demand::{Demand, Use};

pub async fn reconcile(
    process: &Process,
    demand: &Demand,
    image: &ImageRef,
) -> anyhow::Result<Action> {
    if let Some(spec) = missing_cached_image(demand, image) {
        cached_images::create(&process.client, process.name, &spec).await?;
    }
    Ok(Action::await_change())
}

/// The spec of the CachedImage to create, if the image is in use and has none.
fn missing_cached_image(demand: &Demand, image: &ImageRef) -> Option<CachedImageSpec> {
    let key = Use::Image(image.clone());
    if demand.cached_images.contains(&key) {
        return None;
    }
    // Pods may spell one image in several ways. Taking the least gives the same result every time.
    let usages = demand.usages(&key);
    let spelling = usages
        .iter()
        .flat_map(|usage| &usage.images)
        .filter(|used| used.image == *image)
        .map(|used| &*used.written)
        .min()?;
    Some(CachedImageSpec {
        source_image: spelling.into(),
        ..Default::default()
    })
}

pub async fn create_repository(process: &Process, repo: &Repo) -> anyhow::Result<Repository> {
    let spec = RepositorySpec {
        name: repo.to_string(),
        ..Default::default()
    };
    let make = |name: &str| Repository::new(name, spec.clone());
    let is_for_repo = |existing: &Repository| existing.spec.name.parse().as_ref() == Ok(repo);
    let api = Api::all(process.client.clone());
    cached_images::create_named(&api, process.name, repo.as_str(), make, is_for_repo).await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::demand::testing::{add_cached_image, add_pod, demand};

    #[test]
    fn an_image_in_use_gets_one_object_however_it_is_spelled() {
        let demand = demand(Default::default());
        let image = "nginx:1".parse().unwrap();
        assert!(missing_cached_image(&demand, &image).is_none());

        for (name, spelling) in [("a", "nginx:1"), ("b", "library/nginx:1")] {
            add_pod(
                &demand,
                name,
                json!({"containers": [{"name": "c", "image": spelling}]}),
            );
        }
        let spec = missing_cached_image(&demand, &image).unwrap();
        assert_eq!(spec.source_image, "library/nginx:1");

        add_cached_image(&demand, json!({"sourceImage": "docker.io/library/nginx:1"}));
        assert!(missing_cached_image(&demand, &image).is_none());
    }
}
