//! Images that a pod names in a volume or in its annotation.

use anyhow::Result;
use kuik_tests::{
    Local,
    api::text,
    cache::{ImageCache, REWRITE_ALWAYS},
    image::Image,
    objects::{object, pod, source, with, with_image_volume},
};
use serde_json::{Value, json};

use crate::{assert_mentions, audit::verdict};

fn volume_of(pod: &Value) -> &str {
    text(&pod["spec"]["volumes"][0]["image"]["reference"])
}

async fn publish(local: &Local) -> Result<[String; 3]> {
    let push = async |name: &str| {
        local
            .upstream
            .push(&format!("{name}:1"), &Image::new(name))
            .await
    };
    Ok([
        push("app").await?,
        push("model").await?,
        push("helper").await?,
    ])
}

#[tokio::test]
async fn a_volume_is_rewritten_once_it_is_cached_and_is_then_safe_from_outage_and_eraser()
-> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let _cache = ImageCache::start(&local, &[], &[REWRITE_ALWAYS]).await?;
    let _eraser = local.install(&["node-eraser"], 0).await?;
    let [app, model, helper] = publish(&local).await?;
    let mounting = |name, node| {
        let listed = json!({"kuik.dev/images": helper});
        with(
            with_image_volume(pod(name, node, &[&app]), &model),
            "/metadata/annotations",
            listed,
        )
    };

    assert_eq!(
        volume_of(&api.create(mounting("first", "node-a")).await?),
        model
    );
    for image in [&model, &helper] {
        api.until_cached(image).await?;
        verdict(api, image, "cached").await?;
    }
    api.phase("Pod", "first", "Running").await?;

    local.upstream.stop();
    let second = api.create(mounting("second", "node-b")).await?;
    assert!(volume_of(&second).starts_with("localhost:"));
    api.phase("Pod", "second", "Running").await?;
    assert_mentions(
        api.kuik(&["why", "second"]).await?.success()?,
        &[&format!("content: {model}"), volume_of(&second)],
    );

    api.create(object(
        "eraser.sh/v1",
        "ImageList",
        "all",
        json!({"images": ["*"]}),
    ))
    .await?;
    api.reason("ImageList", "all", "Completed").await?;
    for (node, name) in [("node-a", model.as_str()), ("node-b", volume_of(&second))] {
        assert_mentions(
            local.nodes.get(node)?.runtime.state().tags().join(" "),
            &[name],
        );
    }
    Ok(())
}

#[tokio::test]
async fn where_only_a_move_could_save_a_volume_the_audit_says_so() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let _cache = ImageCache::start(&local, &[], &[]).await?;
    let _failover = local.install(&["image-failover"], 0).await?;
    let [app, model, _] = publish(&local).await?;
    api.create(with_image_volume(pod("web", "node-a", &[&app]), &model))
        .await?;

    let copy = format!("{}/model:1", local.mirror.host);
    let listing = source("AlternateImageSource", "model", [&model, &copy]);
    api.create(listing).await?;
    api.until_condition("AlternateImageSource", "model", "Covered", "Uncovered")
        .await?;
    let fill = json!({"repositories": [format!("{}/model", local.mirror.host)]});
    api.patch(
        "AlternateImageSource",
        "model",
        json!({"spec": {"fill": fill}}),
    )
    .await?;
    api.until_condition("AlternateImageSource", "model", "Covered", "AlternatesWork")
        .await?;

    api.until_cached(&model).await?;
    verdict(api, &app, "cached").await?;
    assert_mentions(
        verdict(api, &model, "at-risk").await?,
        &["cannot be moved", "cannot move"],
    );
    Ok(())
}
