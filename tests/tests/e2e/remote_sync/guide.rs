//! Follows `docs/releasing.md` on three clusters.

use anyhow::{Context, Result};
use kuik_tests::{
    api::{Api, condition, items, text},
    cache::ImageCache,
    control_plane::ControlPlane,
    image::{Image, host_arch},
    manual,
    node::Nodes,
    objects::secret,
};
use serde_json::{Value, json};

use super::{SET, World, target};
use crate::assert_mentions;

const GUIDE: &str = include_str!("../../../../docs/releasing.md");

/// The tags of every image that a cluster's Deployment has had, in order of their names.
async fn tags_seen(api: &Api) -> Result<Vec<String>> {
    let mut tags = Vec::new();
    for set in api.list("ReplicaSet").await? {
        tags.push(tag_of(&set)?);
    }
    tags.sort();
    Ok(tags)
}

fn tag_of(workload: &Value) -> Result<String> {
    let image = text(&workload["spec"]["template"]["spec"]["containers"][0]["image"]);
    let (named, _) = image.split_once('@').context("it has no digest")?;
    Ok(named.rsplit(':').next().unwrap_or_default().into())
}

async fn add_target(world: &World, name: &str, plane: &ControlPlane) -> Result<()> {
    let kubeconfig = plane.kubeconfig(&plane.token, "default").to_string();
    let secret = secret(name, json!({"value": kubeconfig}));
    world.api.create(secret).await.map(drop)
}

#[tokio::test]
async fn a_good_tag_reaches_the_fleet_and_a_bad_one_only_the_canary() -> Result<()> {
    let world = World::start_with_controllers().await?;
    let _policy = world.install(&["tag-policy"], 0).await?;
    let _cache = ImageCache::start(&world, &[], &[]).await?;
    let nodes = [&world.east, &world.west].map(|plane| Nodes::start(&plane.api));
    let canary_node = nodes[0].add("node-a", host_arch()).await?;
    nodes[1].add("node-a", host_arch()).await?;
    add_target(&world, "canary", &world.east).await?;
    add_target(&world, "prod-1", &world.west).await?;
    add_target(&world, "prod-2", &world.plane).await?;
    let (canary, fleet) = (&world.east.api, [&world.west.api, &world.api]);

    let guide = GUIDE
        .replace("registry.example", &world.upstream.host)
        .replace("soak: 30m", "soak: 3s")
        .replace("rollbackAfter: 10m", "rollbackAfter: 15s")
        .replace("interval: 5m", "interval: 1s");
    let blocks = manual::blocks(&guide);
    let [package, labels, resources, ..] = &blocks[..] else {
        anyhow::bail!("the guide has lost its blocks");
    };
    let push = async |tag: &str| {
        world
            .upstream
            .push(&format!("shop/web:{tag}"), &Image::new(tag))
            .await
    };
    let until_ready_with = async |tag: &str| {
        for api in fleet {
            api.until("Deployment", "web", |web| {
                tag_of(web).is_ok_and(|found| found == tag)
            })
            .await?;
        }
        world
            .api
            .until(SET, "web", |set| {
                condition(set, "Ready")["status"] == "True"
            })
            .await
    };

    push("1.0.0").await?;
    world.publish_text("packages/web", package.content).await?;
    for line in labels.content.lines() {
        world
            .api
            .kubectl(&line.split(' ').skip(1).collect::<Vec<_>>())
            .await?;
    }
    let file = world.sandbox.write("release.yaml", resources.content)?;
    world.api.kubectl(&["apply", "-f", &file]).await?;
    until_ready_with("1.0.0").await?;
    assert_eq!(
        canary.get("Deployment", "web").await?["spec"]["replicas"],
        1
    );
    assert_eq!(
        fleet[0].get("Deployment", "web").await?["spec"]["replicas"],
        2
    );

    let mut changes = world.api.watch_named(SET, "web").await?;
    let image = push("1.1.0").await?;
    let mut soaking = Value::Null;
    let is_soaking = |set: &Value| {
        soaking = set.clone();
        condition(set, "Ready")["reason"] == "Soaking"
    };
    changes.until(is_soaking).await?;
    assert_eq!(items(&target(&soaking, "prod-1")["history"]).len(), 1);
    assert_eq!(
        world.api.cached_image(&image).await?["status"]["phase"],
        "Ready"
    );
    let is_one_at_a_time = |set: &Value| {
        let is_changing = |name: &&str| target(set, name)["attempt"].is_object();
        assert!(!["prod-1", "prod-2"].iter().all(is_changing), "{set}");
        condition(set, "Ready")["status"] == "True"
    };
    changes.until(is_one_at_a_time).await?;

    for reference in [":1.2.0".into(), format!("@{}", Image::new("1.2.0").digest)] {
        canary_node.block(&format!("{}/shop/web{reference}", world.upstream.host));
    }
    push("1.2.0").await?;
    world
        .says(
            "web",
            &["has failed on Secret canary", "last good revision"],
        )
        .await?;
    assert_eq!(tag_of(&canary.get("Deployment", "web").await?)?, "1.1.0");
    let facts = [
        "default/web",
        "web:1.2.0",
        "Secret canary",
        "Deployment default/web",
        "the container web is in",
    ];
    let status = world.api.kuik(&["status"]).await?;
    assert_eq!(status.code, 1);
    assert_mentions(status.stdout, &facts);
    let failed_series = async || -> Result<String> {
        let page = world.controller.admin("/metrics").await?.body;
        let series = page
            .lines()
            .filter(|line| line.starts_with("kuik_remote_sync_failed_revision"));
        Ok(series.collect())
    };
    assert_mentions(failed_series().await?, &facts);

    push("1.3.0").await?;
    until_ready_with("1.3.0").await?;
    assert_eq!(failed_series().await?, "");
    for api in fleet {
        assert_eq!(tags_seen(api).await?, ["1.0.0", "1.1.0", "1.3.0"]);
    }
    Ok(())
}
