//! CachedImages and Repositories from creation to deletion.

use anyhow::Result;
use kuik_core::{
    Digest,
    api::cache::{CACHED_IMAGE_FINALIZER, REPOSITORY_FINALIZER},
};
use kuik_tests::{
    api::{condition, text},
    cache::object_name,
    consistently, eventually,
    front::Fault,
    image::{Image, noise},
    objects::pod,
};
use serde_json::{Value, json};

use super::World;
use crate::assert_mentions;

#[tokio::test]
async fn an_image_is_tracked_and_then_expires() -> Result<()> {
    let world = World::start(&["--expiry-delay=3s"]).await?;
    let content = Image::new("app");
    let image = world.publish("team/app:1", &content).await?;
    let name = object_name(&image);
    let repository = format!("{}-team-app", world.front.host.replace(':', "-"));
    world.use_image("one", &image, "Ready").await?;
    world
        .api
        .create(pod("two", "elsewhere", &[&image, &image]))
        .await?;
    let object = world
        .api
        .until("CachedImage", &name, |object| {
            object["status"]["usedBy"]["count"] == 2
        })
        .await?;
    let metadata = &object["metadata"];
    let status = &object["status"];
    assert_eq!(
        status["usedBy"]["pods"],
        json!([{"namespacedName": "default/one"}, {"namespacedName": "default/two"}])
    );
    assert_eq!(
        [&status["digest"], &status["upstreamDigest"]],
        [content.digest.hex(); 2]
    );
    assert_eq!(
        [
            &status["isCached"],
            &status["upToDate"],
            &status["availableUpstream"]
        ],
        [true; 3]
    );
    assert_eq!(
        metadata["finalizers"],
        json!(["cachedimage.kuik.enix.io/finalizer"])
    );
    assert_eq!(
        [
            &metadata["labels"]["kuik.enix.io/repository"],
            &metadata["ownerReferences"][0]["name"]
        ],
        [&*repository; 2]
    );
    let owner = world
        .api
        .until("Repository", &repository, |object| {
            object["status"]["phase"] == "Ready" && object["status"]["images"] == 1
        })
        .await?;
    assert_eq!(condition(&owner, "Ready")["reason"], "UpToDate");
    assert_eq!(
        owner["metadata"]["finalizers"],
        json!(["repository.kuik.enix.io/finalizer"])
    );
    world
        .api
        .kubectl(&[
            "wait",
            "--for=condition=Ready",
            &format!("ci/{name}"),
            &format!("repo/{repository}"),
        ])
        .await?;

    // One pod finishes, and the other stays Terminating, since no node confirms its end.
    world
        .api
        .patch(
            "Pod",
            "default/one/status",
            json!({"status": {"phase": "Succeeded"}}),
        )
        .await?;
    world
        .api
        .kubectl(&["delete", "pod", "two", "--wait=false"])
        .await?;
    world.api.gone("CachedImage", &name).await?;
    assert!(content.blobs().iter().all(|blob| !world.cache.stores(blob)));
    for reason in [
        "Caching",
        "Cached",
        "Expiring",
        "Expired",
        "CleaningUp",
        "CleanedUp",
    ] {
        world.api.event(&name, reason).await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_image_in_use_outlives_an_old_date_and_its_own_deletion() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let content = Image::new("app");
    let image = world.publish("app:1", &content).await?;
    let name = object_name(&image);
    world.use_image("before", &image, "Ready").await?;
    world.api.delete("Pod", "before").await?;
    let unused = world
        .api
        .until("CachedImage", &name, |object| {
            object["spec"]["expiresAt"].is_string()
        })
        .await?;
    let days = text(&unused["spec"]["expiresAt"])
        .parse::<jiff::Timestamp>()?
        .duration_since(jiff::Timestamp::now())
        .as_hours()
        / 24;
    assert_eq!(days, 29, "just under the default of 30 days");

    // The date passes while the controller is down, and a pod comes back.
    world.cache.controller.kill();
    world.upstream.stop();
    world
        .api
        .patch(
            "CachedImage",
            &name,
            json!({"spec": {"expiresAt": "2001-01-01T00:00:00Z"}}),
        )
        .await?;
    world
        .api
        .create(pod("after", "elsewhere", &[&image]))
        .await?;
    world.cache.controller.start().await?;
    let used = world
        .api
        .until("CachedImage", &name, |object| {
            object["spec"]["expiresAt"].is_null()
        })
        .await?;
    assert_eq!(used["metadata"]["uid"], unused["metadata"]["uid"]);

    let repository = text(&used["metadata"]["ownerReferences"][0]["name"]);
    for (kind, deleted) in [("CachedImage", &*name), ("Repository", repository)] {
        let uid = world.api.get("CachedImage", &name).await?["metadata"]["uid"].clone();
        world.api.delete(kind, deleted).await?;
        let is_back = |object: &Value| {
            object["metadata"]["uid"] != uid
                && object["status"]["phase"] == "Ready"
                && object["metadata"]["ownerReferences"].is_array()
        };
        world.api.until("CachedImage", &name, is_back).await?;
        assert_eq!(world.pull(&image).await?, content.digest.as_str());
    }
    Ok(())
}

/// Otherwise whoever deletes an object as soon as it is Ready may find it restored from the store.
#[tokio::test]
async fn an_object_has_its_finalizer_before_it_has_a_status() -> Result<()> {
    let world = World::start(&[]).await?;
    let image = world.publish("app:1", &Image::new("app")).await?;
    let cached_images = world.api.watch("CachedImage").await?;
    let repositories = world.api.watch("Repository").await?;
    world.retain("by-hand", &image).await?;

    let mut finalizers = Vec::new();
    for mut changes in [cached_images, repositories] {
        let has_status = |object: &Value| {
            let has_status = object["status"]["phase"].is_string();
            if has_status {
                finalizers.push(object["metadata"]["finalizers"].clone());
            }
            has_status
        };
        changes.until(has_status).await?;
    }
    assert_eq!(
        finalizers,
        [
            json!([CACHED_IMAGE_FINALIZER]),
            json!([REPOSITORY_FINALIZER])
        ]
    );
    Ok(())
}

#[tokio::test]
async fn deleting_an_image_spares_what_others_need_even_mid_fill() -> Result<()> {
    let world = World::start(&["--collect-interval=1s"]).await?;
    let [shared, own, slow] = ["shared", "own", "slow"].map(|seed| noise(seed, 100_000));
    let first = Image::with_layers(vec![shared.clone(), own.clone()]);
    let second = Image::with_layers(vec![shared.clone(), slow.clone()]);
    let first_name = world.publish("first:1", &first).await?;
    let second_name = world.publish("second:1", &second).await?;
    for name in ["by-hand", "twin"] {
        world.retain(name, &first_name).await?;
        world.api.phase("CachedImage", name, "Ready").await?;
    }
    world.api.delete("CachedImage", "twin").await?;
    world.api.gone("CachedImage", "twin").await?;
    assert_eq!(
        world.pull(&first_name).await?,
        first.digest.as_str(),
        "two objects share one copy"
    );

    let released = world.front.hold(Digest::of(slow).as_str());
    world.use_image("web", &second_name, "Pulling").await?;
    world.api.delete("CachedImage", "by-hand").await?;
    world.api.gone("CachedImage", "by-hand").await?;
    consistently(3, "only the shared layer stays", async || {
        Ok(world.cache.stores(&shared) && !world.cache.stores(&own))
    })
    .await?;
    released.cancel();
    world.api.until_cached(&second_name).await?;
    assert_eq!(world.front.seen(Digest::of(&shared).as_str()).len(), 1);
    world.upstream.stop();
    assert_eq!(world.pull(&second_name).await?, second.digest.as_str());
    Ok(())
}

#[tokio::test]
async fn tags_are_refreshed_and_a_failed_refresh_keeps_the_copy() -> Result<()> {
    let world = World::start(&["--collect-interval=1s"]).await?;
    let [first, second, third] = ["first", "second", "third"].map(Image::new);
    let moving = world.publish("app:moving", &first).await?;
    let fixed = world.publish("app:fixed", &first).await?;
    let moving_name = object_name(&moving);
    let fixed_name = object_name(&fixed);
    world.use_image("moving", &moving, "Ready").await?;
    world.use_image("fixed", &fixed, "Ready").await?;
    world.publish("app:moving", &second).await?;
    world.publish("app:fixed", &third).await?;

    let repository = moving_name.trim_end_matches("-moving");
    world
        .api
        .patch(
            "Repository",
            repository,
            json!({"spec": {"updateInterval": "1s", "updateFilters": ["("]}}),
        )
        .await?;
    assert_mentions(
        world
            .api
            .reason("Repository", repository, "InvalidSpec")
            .await?,
        &["spec.updateFilters"],
    );
    world
        .api
        .patch(
            "Repository",
            repository,
            json!({"spec": {"updateFilters": [":moving$"]}}),
        )
        .await?;
    world
        .api
        .until("CachedImage", &moving_name, |object| {
            object["status"]["digest"] == second.digest.hex()
        })
        .await?;
    world
        .api
        .until("Repository", repository, |object| {
            object["status"]["lastUpdate"].is_string()
        })
        .await?;
    let unfiltered = world.api.get("CachedImage", &fixed_name).await?;
    assert_eq!(unfiltered["status"]["digest"], first.digest.hex());
    assert_eq!(
        world.force_update(&fixed_name).await?["status"]["digest"],
        third.digest.hex()
    );
    eventually("the replaced image to be collected", async || {
        Ok(!world.cache.stores(&first.layers[0]))
    })
    .await?;

    world.upstream.delete("app", &third).await?;
    let deleted = world.force_update(&fixed_name).await?;
    assert_eq!(
        (
            &deleted["status"]["phase"],
            &deleted["status"]["availableUpstream"]
        ),
        (&"Ready".into(), &false.into())
    );
    assert_eq!(condition(&deleted, "UpToDate")["reason"], "NotFound");
    assert_eq!(world.pull(&fixed).await?, third.digest.as_str());

    world.front.when_asked_for("/blobs/", || Fault::status(500));
    world
        .publish("app:moving", &Image::new("half-published"))
        .await?;
    assert_mentions(
        world.api.event(&moving_name, "CacheFailed").await?,
        &["500", "still served"],
    );
    assert_eq!(
        world.api.get("CachedImage", &moving_name).await?["status"]["phase"],
        "Ready"
    );
    world.upstream.stop();
    assert_eq!(world.pull(&moving).await?, second.digest.as_str());
    Ok(())
}
