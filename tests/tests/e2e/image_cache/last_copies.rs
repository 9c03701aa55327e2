//! An image leaves the store for a reason, and for nothing else.

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    api::{condition, text},
    cache::object_name,
    consistently, controller, eventually,
    front::{Auth, Fault},
    image::{Image, noise},
    objects::{pod, retained, unused, with, with_secret},
};
use serde_json::{Value, json};

use super::World;
use crate::assert_mentions;

impl World {
    /// Caches an image under a CachedImage with this name and no pod. Gives its layer.
    async fn cache_unused(&self, name: &str, retain: bool) -> Result<bytes::Bytes> {
        let layer = noise(name, 100_000);
        let content = Image::with_layers(vec![layer.clone()]);
        let image = self.publish(&format!("{name}:1"), &content).await?;
        self.api
            .create(with(unused(name, &image), "/spec/retain", retain))
            .await?;
        self.api.phase("CachedImage", name, "Ready").await?;
        Ok(layer)
    }

    /// Waits until another object than `old` is Ready under its name.
    async fn until_restored(&self, old: &Value) -> Result<Value> {
        let is_back = |new: &Value| {
            new["metadata"]["uid"] != old["metadata"]["uid"]
                && new["status"]["phase"] == "Ready"
                && new["metadata"]["ownerReferences"].is_array()
        };
        self.api
            .until("CachedImage", text(&old["metadata"]["name"]), is_back)
            .await
    }

    async fn deletions(&self, reason: &str) -> Result<f64> {
        self.cache
            .controller
            .metric("kuik_image_cache_deletions_total", reason)
            .await
    }
}

#[tokio::test]
async fn what_kubernetes_deletes_comes_back_and_what_a_person_deletes_goes() -> Result<()> {
    let mut world = World::start(&["--collect-interval=1s"]).await?;
    let layer = world.cache_unused("kept", true).await?;
    let label = json!({"metadata": {"labels": {"app.kubernetes.io/managed-by": "Helm"}}});
    let first = world.api.patch("CachedImage", "kept", label).await?;
    world.upstream.stop();

    let mut object = first.clone();
    for definition in ["cachedimages.kuik.enix.io", "repositories.kuik.enix.io"] {
        let definitions =
            controller::kustomize(&world.sandbox, "kustomize/base/image-cache").await?;
        let definition = definitions
            .into_iter()
            .find(|object| object["metadata"]["name"] == definition)
            .unwrap();
        let name = text(&definition["metadata"]["name"]);
        world.api.delete("CustomResourceDefinition", name).await?;
        world.api.gone("CustomResourceDefinition", name).await?;
        assert!(world.cache.stores(&layer), "it has gone with {name}");
        world.api.apply(std::slice::from_ref(&definition)).await?;
        object = world.until_restored(&object).await?;
    }

    // A backup tool puts the object back with its finalizer, and with an owner that no longer exists.
    world.cache.controller.kill();
    let orphaned = json!({"metadata": {"ownerReferences": [
        with(object["metadata"]["ownerReferences"][0].clone(), "/uid", "00000000-0000-0000-0000-000000000000")
    ]}});
    world.api.patch("CachedImage", "kept", orphaned).await?;
    let is_collected = |object: &Value| object["metadata"]["deletionTimestamp"].is_string();
    world.api.until("CachedImage", "kept", is_collected).await?;
    world.cache.controller.start().await?;
    object = world.until_restored(&object).await?;

    world.cache.controller.kill();
    world
        .api
        .patch(
            "CachedImage",
            "kept",
            json!({"metadata": {"finalizers": null}}),
        )
        .await?;
    world.api.delete("CachedImage", "kept").await?;
    world.cache.controller.start().await?;
    object = world.until_restored(&object).await?;
    for path in [
        "/spec",
        "/metadata/labels",
        "/status/lastUsed",
        "/status/digest",
    ] {
        assert_eq!(object.pointer(path), first.pointer(path), "{path}");
    }

    // The image that an object had before an edit stays too, and is no longer retained.
    let image = text(&first["spec"]["sourceImage"]);
    let edit = json!({"spec": {"sourceImage": image.replace(":1", ":2")}});
    world.api.patch("CachedImage", "kept", edit).await?;
    let expires = |object: &Value| object["spec"]["expiresAt"].is_string();
    world.api.until_image(image, expires).await?;
    assert!(world.cache.stores(&layer));

    world.api.delete("CachedImage", &object_name(image)).await?;
    world.api.gone("CachedImage", &object_name(image)).await?;
    assert!(!world.cache.stores(&layer));
    assert_eq!(world.deletions("deleted").await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn an_older_etcd_learns_from_the_store_what_has_happened_since() -> Result<()> {
    let mut world = World::start(&["--collect-interval=1s"]).await?;
    let earlier = world.cache_unused("earlier", false).await?;
    world.cache.controller.kill();
    let overdue = json!({"spec": {"expiresAt": "2001-01-01T00:00:00Z"}});
    world.api.patch("CachedImage", "earlier", overdue).await?;
    let backup = world.local.plane.back_up().await?;

    let retain = json!({"spec": {"retain": true}});
    world.api.patch("CachedImage", "earlier", retain).await?;
    world.cache.controller.start().await?;
    let has_no_date = |object: &Value| object["spec"]["expiresAt"].is_null();
    world
        .api
        .until("CachedImage", "earlier", has_no_date)
        .await?;
    let later = world.cache_unused("later", true).await?;

    world.cache.controller.kill();
    world.local.plane.restore(&backup).await?;
    assert_eq!(world.api.list("CachedImage").await?.len(), 1);
    world.cache.controller.start().await?;
    for name in ["earlier", "later"] {
        let is_retained = |object: &Value| {
            object["spec"]["retain"] == true && object["status"]["phase"] == "Ready"
        };
        world.api.until("CachedImage", name, is_retained).await?;
    }
    assert!(world.cache.stores(&earlier) && world.cache.stores(&later));
    Ok(())
}

#[tokio::test]
async fn an_image_outlives_its_date_until_its_registry_is_known_to_have_it() -> Result<()> {
    let world = World::start(&["--upstream-check-interval=1s", "--expiry-delay=1s"]).await?;
    let mut layers = Vec::new();
    for name in ["refused", "failing"] {
        layers.push(world.cache_unused(name, true).await?);
    }
    world.front.when(|seen| {
        Fault::status(if seen.uri.contains("refused") {
            403
        } else {
            503
        })
    });
    for (name, reason) in [("refused", "Unauthorized"), ("failing", "RegistryError")] {
        world
            .api
            .patch("CachedImage", name, json!({"spec": {"retain": false}}))
            .await?;
        let is_settled = |object: &Value| condition(object, "ExpiryDeferred")["reason"] == reason;
        world.api.until("CachedImage", name, is_settled).await?;
        assert_mentions(
            world.api.event(name, "ExpiryDeferred").await?,
            &["not known to have it"],
        );
    }
    let both_stay = async || Ok(layers.iter().all(|layer| world.cache.stores(layer)));
    consistently(3, "they outlive their notice too", both_stay).await?;

    world.front.when(|_| None);
    for name in ["refused", "failing"] {
        world.api.gone("CachedImage", name).await?;
    }
    assert_eq!(world.deletions("expired").await?, 2.0);
    Ok(())
}

#[tokio::test]
async fn an_unused_private_image_expires_only_if_its_repository_has_a_user_with_a_login()
-> Result<()> {
    let mut world = World::start(&["--expiry-delay=1s"]).await?;
    world.front.require(Auth::Basic("sesame"));
    world.set_password("login", "sesame").await?;
    let mut names = Vec::new();
    for (pod_name, name) in [("old", "app:1"), ("new", "app:2"), ("alone", "other:1")] {
        let image = world.publish(name, &Image::new(name)).await?;
        world
            .api
            .create(with_secret(pod(pod_name, "elsewhere", &[&image]), "login"))
            .await?;
        world.api.until_cached(&image).await?;
        names.push(object_name(&image));
    }
    // A controller remembers the pods that it has just admitted, and their secrets with them.
    world.cache.controller.kill();
    for pod_name in ["old", "alone"] {
        world.api.delete("Pod", pod_name).await?;
    }
    world.cache.controller.start().await?;

    world.api.gone("CachedImage", &names[0]).await?;
    let kept = world
        .api
        .until_condition("CachedImage", &names[2], "ExpiryDeferred", "NoLogin");
    assert_eq!(kept.await?["status"]["phase"], "Ready");
    Ok(())
}

#[tokio::test]
async fn a_fill_that_fails_has_evicted_nothing() -> Result<()> {
    let world = World::start(&["--store-limit=450k", "--collect-interval=1s"]).await?;
    let mut layers = Vec::new();
    for number in 0..4 {
        layers.push(
            world
                .cache_unused(&format!("unused-{number}"), false)
                .await?,
        );
    }
    let large = Image::with_layers(vec![noise("comes", 200_000), noise("fails", 200_000)]);
    let image = world.publish("large:1", &large).await?;
    let failing = Digest::of(&large.layers[1]);
    for fault in [|| Fault::status(404), || Some(Fault::Corrupt)] {
        world.front.when_asked_for(failing.as_str(), fault);
        world.api.apply(&[retained("large", &image)]).await?;
        assert_eq!(
            world.force_update("large").await?["status"]["phase"],
            "ErrImagePull"
        );
        let all_stay = async || Ok(layers.iter().all(|layer| world.cache.stores(layer)));
        consistently(2, "the unused images stay", all_stay).await?;
    }

    world.front.when(|_| None);
    world.force_update("large").await?;
    eventually("four evictions", async || {
        Ok(world.deletions("evicted").await? == 4.0)
    })
    .await?;
    assert!(world.cache.content_bytes()? <= 450_000);
    Ok(())
}
