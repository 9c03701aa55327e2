//! The failover neither keeps nor offers what is withdrawn. No other controller is installed.

use anyhow::Result;
use http::Method;
use kuik_tests::{
    api::condition,
    consistently,
    cosign::{self, Format},
    front::Fault,
    image::Image,
    objects::pod,
    withdrawal::{KIND, REASON, until_reported, withdraw},
};
use serde_json::json;

use super::{World, image_of, source};
use crate::assert_mentions;

const REMOVED: &str = "RemovedFromMirrors";

#[tokio::test]
async fn its_copy_is_deleted_with_its_platforms_and_is_not_made_again() -> Result<()> {
    let world = World::start(&[]).await?;
    let api = &world.api;
    let shared = Image::for_platform("shared", "linux/s390x");
    let bad = Image::index(vec![Image::new("bad"), shared.clone()]);
    let good = Image::index(vec![Image::new("good"), shared]);
    world.name_in_template("app:bad", &bad).await?;
    world.name_in_template("app:good", &good).await?;
    let pinned = format!("{}/app@{}", world.upstream.host, bad.digest);
    cosign::sign(&world.sandbox, &pinned, Format::Tag).await?;
    api.create(world.filling(&world.upstream.host, json!({"interval": "1s"})))
        .await?;
    world.filled("Copied").await?;
    let signature = format!("app:sha256-{}.sig", bad.digest.hex());
    assert!(world.in_mirror(&signature).await?.is_some());

    // Only the mirror can say what the tag is, and it refuses to delete.
    world.upstream.stop();
    world
        .second
        .when(|seen| Fault::status(405).filter(|_| seen.method == Method::DELETE));
    let name = withdraw(api, &format!("{}/app:bad", world.upstream.host)).await?;
    let failed = until_reported(api, &name, REMOVED, "DeletionFailed").await?;
    assert_mentions(condition(&failed, REMOVED), &["405"]);
    assert_mentions(&failed["status"]["mirrors"], &["app:bad"]);

    world.second.when(|_| None);
    until_reported(api, &name, REMOVED, "Removed").await?;
    let by_digest = |content: &Image| format!("app@{}", content.digest);
    for gone in [
        "app:bad",
        &by_digest(&bad),
        &by_digest(&bad.children[0]),
        &signature,
    ] {
        assert_eq!(world.in_mirror(gone).await?, None, "{gone}");
    }
    world.pull_whole("app:good").await?;

    world.upstream.resume().await?;
    let source = world.filled("Copied").await?;
    consistently(3, "no copy is made", async || {
        Ok(world.in_mirror("app:bad").await?.is_none())
    })
    .await?;
    assert_mentions(&source["status"], &[REASON]);
    api.delete(KIND, &name).await?;
    world.until_in_mirror("app:bad", Some(&bad.digest)).await
}

#[tokio::test]
async fn no_pod_is_moved_to_it_and_what_others_have_pushed_stays() -> Result<()> {
    let world = World::start(&[]).await?;
    let api = &world.api;
    let repositories = world.publish("app").await?;
    let [primary, alternate, _] = repositories.clone().map(|repo| format!("{repo}:1"));
    api.create(source("app", &[&repositories[..2]], json!({})))
        .await?;
    let args = ["withdraw", &primary, "--dry-run"];
    assert_mentions(
        api.kuik(&args).await?.success()?,
        &[&repositories[1], "Delete it there"],
    );
    let name = withdraw(api, &primary).await?;
    until_reported(api, &name, REMOVED, "Removed").await?;

    world.upstream.stop();
    api.create(pod("web", "node-a", &[&primary])).await?;
    world.blocked("app", &[REASON]).await?;
    assert_eq!(image_of(&api.get("Pod", "web").await?), primary);
    assert!(world.in_mirror("app:1").await?.is_some());

    api.delete(KIND, &name).await?;
    world.running("web", 1, &alternate).await.map(drop)
}
