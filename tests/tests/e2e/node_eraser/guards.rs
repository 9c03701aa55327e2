//! Guards that depend on what lies beyond the node: the image cache, and registries.

use anyhow::Result;
use http::Method;
use kuik_tests::{
    cache::ImageCache,
    controller::withhold,
    front::{Fault, Front},
    image::Image,
    objects::{pod_spec, with, workload},
};
use serde_json::json;

use super::{World, report};

#[tokio::test]
async fn names_behind_an_unusual_proxy_port_are_excluded_and_listed() -> Result<()> {
    let world = World::start(&[], json!({})).await?;
    let cache = ImageCache::start(&world.local, &[], &[]).await?;
    let [excluded, listed] = ["r.example/web:1", "r.example/old:1"].map(|name| cache.proxied(name));
    // This port is a registry of the user's, and its image is another one.
    let unrelated = "localhost:5000/r.example/old:1";
    for name in [&excluded, &listed, unrelated] {
        world.a.runtime.state().add(&[name]);
    }
    let list = json!({"list.json": r#"{"excluded": ["r.example/web:*"]}"#});
    world.exclude("excluded", list).await?;

    let status = world
        .erase("listed", json!({"images": ["r.example/old:1"]}))
        .await?;
    assert_eq!(
        report(&status, "node-a")["removed"],
        json!({&listed: "Listed"})
    );
    world.erase("all", json!({"images": ["*"]})).await?;
    assert_eq!(world.a.runtime.state().tags(), [excluded]);
    Ok(())
}

#[tokio::test]
async fn an_image_whose_registry_serves_no_blob_is_a_last_copy() -> Result<()> {
    let mut world = World::prepare(&[]).await?;
    let front = Front::new(&world.sandbox, &world.upstream)?;
    world.configure(json!({}), json!({"collector": {"enabled": false}}))?;
    world
        .controller
        .command
        .args(["--insecure-registries", &front.host]);
    world.controller.start().await?;

    world
        .upstream
        .push("app:1", &Image::multi_platform("app"))
        .await?;
    let image = format!("{}/app:1", front.host);
    let at_zero = with(
        workload("Deployment", "app", pod_spec(&[&image])),
        "/spec/replicas",
        0,
    );
    world.api.create(at_zero).await?;
    world.a.runtime.state().add(&[&image]);
    let guarded = json!({"images": ["*"], "keepLastCopy": true});

    front.when_asked_for("/blobs/", || Fault::status(403));
    let status = world.erase("refusing", guarded.clone()).await?;
    assert_eq!(
        report(&status, "node-a")["kept"],
        json!({&image: "LastCopy"})
    );
    front.when(|_| None);
    world.erase("well", guarded).await?;
    assert!(world.a.runtime.state().tags().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_job_waits_while_the_rules_for_images_may_not_be_read() -> Result<()> {
    let world = World::start(&[], json!({})).await?;
    world.a.runtime.state().add(&["r.example/old:1"]);
    let role = withhold(&world.api, "kuik-node-eraser", "kuik-image-rules").await?;
    let everything = json!({"images": ["*"], "keepLastCopy": true});
    world.list("withdrawn", everything.clone()).await?;
    world.controller.unready_for("kuik-image-rules").await?;
    world.api.delete("ImageList", "withdrawn").await?;
    world.controller.ready().await?;

    world.list("all", everything).await?;
    world.controller.unready_for("kuik-image-rules").await?;
    assert_eq!(world.a.runtime.state().tags(), ["r.example/old:1"]);

    world
        .api
        .patch("ClusterRole", "kuik-node-eraser", role)
        .await?;
    world.outcome("all").await?;
    assert!(world.a.runtime.state().tags().is_empty());
    world.controller.ready().await
}

#[tokio::test]
async fn last_copies_are_found_with_one_get_for_each_manifest_that_a_list_may_remove() -> Result<()>
{
    let mut world = World::prepare(&[]).await?;
    let front = Front::new(&world.sandbox, &world.upstream)?;
    world
        .controller
        .command
        .args(["--insecure-registries", &front.host]);
    world.configure(
        json!({"keepLastCopy": true}),
        json!({"collector": {"enabled": false}}),
    )?;
    world.controller.start().await?;
    let mut images = Vec::new();
    for index in 0..50 {
        let name = format!("app-{index}");
        world
            .upstream
            .push(&format!("{name}:1"), &Image::new(&name))
            .await?;
        let image = format!("{}/{name}:1", front.host);
        let deployment = workload("Deployment", &name, pod_spec(&[&image]));
        world
            .api
            .create(with(deployment, "/spec/replicas", 0))
            .await?;
        world.a.runtime.state().add(&[&image]);
        images.push(image);
    }
    let gets = || {
        let requests = front.seen("/manifests/");
        requests
            .iter()
            .filter(|seen| seen.method == Method::GET)
            .count()
    };
    let left = || world.a.runtime.state().tags().len();

    world.erase("one", json!({"images": [images[0]]})).await?;
    assert_eq!((gets(), left()), (1, 49));

    // What cannot be checked without the quota that pods need is kept.
    front.when(|_| Fault::quota(100, 10));
    world
        .erase("short-of-quota", json!({"images": ["*"]}))
        .await?;
    assert_eq!((gets(), left()), (1, 49));

    front.when(|_| Fault::quota(1000, 1000));
    for name in ["all", "again"] {
        world.erase(name, json!({"images": ["*"]})).await?;
        assert_eq!((gets(), left()), (50, 0));
    }
    Ok(())
}
