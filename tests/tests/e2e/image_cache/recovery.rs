//! A store outlives its cluster, and can be shared with another.

use std::time::Duration;

use anyhow::Result;
use http::{Method, StatusCode};
use kuik_core::Digest;
use kuik_tests::{
    Local,
    api::{condition, text},
    bucket::Bucket,
    cache::{ImageCache, object_name},
    consistently, cosign, eventually,
    front::{Auth, Fault, Front, Seen},
    image::{Image, noise},
    objects::{retained, unused},
    recovery::{self, PrivateRegistry},
    story::Plain,
};
use object_store::ObjectStoreExt;
use serde_json::Value;

use super::World;
use crate::assert_mentions;

impl World {
    /// Destroys the cluster, and prepares a cache with the shipped flags in a new one. A store in a
    /// directory stays.
    pub(super) async fn lose_cluster(&mut self) -> Result<()> {
        self.cache.kill();
        self.local.replace_cluster().await?;
        let insecure = format!("--insecure-registries={}", self.front.host);
        let mut cache = ImageCache::prepare(&self.local, self.cache.port, &[&insecure]).await?;
        cache.store.clone_from(&self.cache.store);
        cache.controller.command.env("KUIK_STORE", &cache.store);
        self.cache = cache;
        Ok(())
    }

    pub(super) async fn launch_on(&mut self, bucket: Option<&Bucket>) -> Result<()> {
        let command = &mut self.cache.controller.command;
        command.envs(bucket.into_iter().flat_map(Bucket::env));
        command.arg("--collect-interval=1s");
        self.launch().await
    }
}

async fn recover(world: &mut World, bucket: Option<&Bucket>) -> Result<()> {
    world.front.require(Auth::Basic("sesame"));
    world.launch_on(bucket).await?;
    let private = PrivateRegistry {
        host: &world.front.host,
        password: "sesame",
    };
    let lost = recovery::prepare(&world.local, &world.upstream, private).await?;

    world.upstream.stop();
    world.front.require(Auth::Open);
    world.lose_cluster().await?;
    world.launch_on(bucket).await?;
    // Nothing names any image yet.
    let deletes_nothing = async || {
        let removed = "kube_image_keeper_controller_image_removed_from_cache_total";
        Ok(world.cache.controller.metric(removed, "").await? == 0.0)
    };
    consistently(3, "nothing is deleted", deletes_nothing).await?;
    lost.recover(&world.local, world.cache.port, &Plain).await?;
    cosign::verify(&world.sandbox, &world.cache.proxied(&lost.used[2].image)).await
}

#[tokio::test]
async fn a_new_cluster_starts_its_workloads_from_the_old_volume() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    recover(&mut world, None).await?;
    assert_eq!(world.cache.read_all("clusters")?.len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_new_cluster_starts_its_workloads_from_the_old_bucket() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    let bucket = Bucket::start(&world.sandbox).await?;
    let lost = world.id().await?;
    recover(&mut world, Some(&bucket)).await?;

    // The old cluster may only be cut off, so its images stay until it is declared dead.
    let flag = format!("--forget-clusters={lost}");
    assert_mentions(
        world.api.event("kuik-image-cache", "ClusterSilent").await?,
        &[&flag],
    );
    let name = "for-the-next-release";
    world.api.delete("CachedImage", name).await?;
    assert_mentions(world.api.event(name, "CopyKept").await?, &[&lost]);
    assert_eq!(bucket.read_all("images").await?.len(), 4);

    world.cache.controller.command.arg(flag);
    world.cache.controller.restart().await?;
    world
        .api
        .event("kuik-image-cache", "ClusterForgotten")
        .await?;
    assert_eq!(bucket.read_all("images").await?.len(), 3);
    assert_eq!(world.api.list("CachedImage").await?.len(), 3);
    Ok(())
}

#[tokio::test]
async fn a_ready_object_is_in_the_store_or_says_that_it_is_not() -> Result<()> {
    let mut world = World::prepare().await?;
    let bucket = Bucket::start(&world.sandbox).await?;
    let s3 = Front::of_bucket(&world.sandbox, &bucket)?;
    let command = &mut world.cache.controller.command;
    command.envs(bucket.env()).env("AWS_ENDPOINT_URL", s3.url());
    world.launch().await?;
    let api = &world.api;
    let image = world
        .publish("web:1", &Image::with_layers(vec![noise("web", 1000)]))
        .await?;
    api.create(retained("first", &image)).await?;
    api.phase("CachedImage", "first", "Ready").await?;
    let is_in_store = async |name: &str| {
        let hold: Value = serde_json::from_slice(&bucket.read_all("holds").await?.concat())?;
        anyhow::Ok(hold["objects"][name]["spec"]["retain"] == true)
    };
    let writes_a_hold = |seen: &Seen| seen.method == Method::PUT && seen.uri.contains("/holds/");

    // The image is stored already, so nothing but its hold keeps a further object from being Ready.
    s3.when(move |seen| writes_a_hold(seen).then_some(Fault::Delay(Duration::from_secs(2))));
    api.create(retained("slow", &image)).await?;
    let slow = api.phase("CachedImage", "slow", "Ready").await?;
    assert!(is_in_store("slow").await?, "{slow}");
    assert!(condition(&slow, "Recorded").is_null(), "{slow}");

    let refusal = (StatusCode::FORBIDDEN, "<Code>AccessDenied</Code>");
    s3.when(move |seen| Fault::reply(refusal).filter(|_| writes_a_hold(seen)));
    api.create(retained("refused", &image)).await?;
    let refused = api.phase("CachedImage", "refused", "Ready").await?;
    assert!(!is_in_store("refused").await?);
    let recorded = condition(&refused, "Recorded");
    assert_eq!(recorded["status"], "False", "{refused}");
    assert_mentions(text(&recorded["message"]), &["AccessDenied"]);
    let status = api.kuik(&["status"]).await?;
    assert_mentions(&status.stdout, &["refused", "AccessDenied"]);

    s3.when(|_| None);
    let has_no_complaint = |object: &Value| condition(object, "Recorded").is_null();
    api.until("CachedImage", "refused", has_no_complaint)
        .await?;
    assert!(is_in_store("refused").await?);
    Ok(())
}

#[tokio::test]
async fn two_clusters_share_a_bucket_and_an_image_goes_with_the_last_of_them() -> Result<()> {
    let mut first = World::prepare().await?;
    let bucket = Bucket::start(&first.sandbox).await?;
    first.launch_on(Some(&bucket)).await?;
    let content = |name: &str| Image::with_layers(vec![noise(name, 100_000)]);
    let mut images = Vec::new();
    for name in ["own", "expired", "evicted", "deleted", "new"] {
        images.push(first.publish(&format!("{name}:1"), &content(name)).await?);
    }
    for (number, image) in images[..4].iter().enumerate() {
        first
            .use_image(&format!("pod-{number}"), image, "Ready")
            .await?;
    }

    let second = Local::start().await?;
    let insecure = format!("--insecure-registries={}", first.front.host);
    let mut cache = ImageCache::prepare(&second, second.sandbox.port()?, &[&insecure]).await?;
    let flags = ["--store-limit=250k", "--collect-interval=1s"];
    cache.controller.command.envs(bucket.env()).args(flags);
    cache.controller.start().await?;
    let api = &second.api;
    let mut overdue = unused("expired", &images[1]);
    overdue["spec"]["expiresAt"] = "2001-01-01T00:00:00Z".into();
    api.create(overdue).await?;
    api.gone("CachedImage", "expired").await?;
    api.create(unused("evicted", &images[2])).await?;
    for (name, image) in [("deleted", &images[3]), ("new", &images[4])] {
        api.create(retained(name, image)).await?;
        api.phase("CachedImage", name, "Ready").await?;
    }
    api.gone("CachedImage", "evicted").await?;
    api.delete("CachedImage", "deleted").await?;
    assert_mentions(
        api.event("deleted", "CopyKept").await?,
        &[&first.id().await?],
    );

    // A cluster may store an image before it has written its hold on that.
    let key_of = |image: &str| format!("images/{}.json", Digest::of(image).hex());
    let mut record: Value = serde_json::from_slice(&bucket.read(&key_of(&images[4])).await?)?;
    let unheld = format!("{}/new:2", first.front.host);
    record["image"] = unheld.clone().into();
    let path = Bucket::path(&key_of(&unheld));
    bucket.s3.put(&path, record.to_string().into()).await?;

    // This is longer than it takes to find a cluster silent.
    let each_has_its_own = async || {
        let counts = [&first.api, api].map(|api| api.list("CachedImage"));
        let [of_first, of_second] = counts;
        let stored = bucket.read_all("images").await?;
        Ok((of_first.await?.len(), of_second.await?.len(), stored.len()) == (4, 1, 6))
    };
    eventually("the deletion", each_has_its_own).await?;
    consistently(
        20,
        "each cluster has its own CachedImages",
        each_has_its_own,
    )
    .await?;

    first.api.delete("Pod", "pod-3").await?;
    let name = object_name(&images[3]);
    first
        .api
        .until("CachedImage", &name, |object| {
            object["status"]["lastUsed"].is_string()
        })
        .await?;
    first.api.delete("CachedImage", &name).await?;
    let layer = format!(
        "blobs/sha256/{}",
        Digest::of(noise("deleted", 100_000)).hex()
    );
    eventually("the content to go", async || {
        Ok(!bucket.keys().await?.contains(&layer))
    })
    .await?;
    first.upstream.stop();
    for image in &images[..3] {
        first.pull(image).await?;
    }
    Ok(())
}
