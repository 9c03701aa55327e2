//! A source deletes only its own copies, and only when it is asked to.

use anyhow::Result;
use axum::Json;
use http::Method;
use kuik_tests::{
    api::condition,
    consistently,
    cosign::{self, Format},
    front::Fault,
    image::Image,
    objects::{pod, pod_spec, with, workload},
};
use serde_json::{Value, json};

use super::{SOURCE, World};
use crate::assert_mentions;

#[tokio::test]
async fn only_an_own_copy_that_nothing_needs_is_deleted() -> Result<()> {
    let world = World::start(&[]).await?;
    let tags = [
        "used",
        "unused",
        "by-hand",
        "aliased",
        "listed",
        "replaced",
        "elsewhere",
    ];
    let content = |tag: &str| Image::new(tag);
    let digest = |tag: &str| content(tag).digest;
    world
        .mirror
        .push("app:by-hand", &content("by-hand"))
        .await?;
    for tag in tags {
        world
            .name_in_template(&format!("app:{tag}"), &content(tag))
            .await?;
    }
    let signature = |tag| format!("app:sha256-{}.sig", digest(tag).hex());
    for tag in ["used", "unused", "aliased"] {
        let image = format!("{}/app@{}", world.upstream.host, digest(tag));
        cosign::sign(&world.sandbox, &image, Format::Tag).await?;
    }
    let fill = json!({"interval": "1s"});
    world
        .api
        .create(world.filling(&world.upstream.host, fill))
        .await?;
    world.filled("Copied").await?;

    // Others come to rely on four of the copies, each in a way of its own.
    world
        .mirror
        .tag("app", &content("aliased"), &["their-alias"])
        .await?;
    world
        .mirror
        .push("app:their-index", &Image::index(vec![content("listed")]))
        .await?;
    world
        .mirror
        .push("app:replaced", &content("theirs"))
        .await?;
    world.api.namespace("other").await?;
    let on_mirror = format!("{}/app:elsewhere", world.second.host);
    world
        .api
        .create(with(
            pod("user", "elsewhere", &[&on_mirror]),
            "/metadata/namespace",
            "other",
        ))
        .await?;
    for tag in &tags[1..] {
        world
            .api
            .delete("Deployment", &format!("app-{tag}"))
            .await?;
    }
    let name = format!("{}/app:unused", world.second.host);
    let is_unused = |source: &Value| source["status"]["copies"][&name]["unusedSince"].is_string();
    world.api.until(SOURCE, "all", is_unused).await?;

    let retain = async |retention: &str| {
        let patch = json!({"spec": {"fill": {"deleteUnusedAfter": retention}}});
        world.api.patch(SOURCE, "all", patch).await
    };
    let deletes_nothing = async || {
        Ok(world
            .second
            .seen("")
            .iter()
            .all(|seen| seen.method != Method::DELETE))
    };
    consistently(2, "by default nothing is deleted", deletes_nothing).await?;
    retain("1h").await?;
    consistently(2, "the retention holds", deletes_nothing).await?;

    // Without the whole list of tags, nothing is known to be safe.
    world
        .second
        .when_asked_for("/tags/list", || Fault::reply(Json(json!({"tags": []}))));
    retain("1s").await?;
    world
        .api
        .until_condition(SOURCE, "all", "CleanUpFailed", "NotDeleted")
        .await?;
    assert!(deletes_nothing().await?);
    world
        .second
        .when(|seen| Fault::status(409).filter(|_| seen.method == Method::DELETE));
    let is_refused = |source: &Value| {
        condition(source, "CleanUpFailed")
            .to_string()
            .contains("409")
    };
    world.api.until(SOURCE, "all", is_refused).await?;

    world.second.when(|_| None);
    let is_done = |source: &Value| {
        let copies = source["status"]["copies"].as_object();
        copies.is_some_and(|copies| copies.len() == 3)
            && condition(source, "CleanUpFailed").is_null()
    };
    let source = world.api.until(SOURCE, "all", is_done).await?;
    assert_mentions(
        &source["status"]["copies"],
        &["app:used", "app:elsewhere", &signature("used")],
    );
    for name in ["app:unused", &signature("unused")] {
        assert_eq!(world.in_mirror(name).await?, None);
    }
    for tag in ["used", "by-hand", "aliased", "listed", "elsewhere"] {
        assert_eq!(
            world.in_mirror(&format!("app:{tag}")).await?,
            Some(digest(tag)),
            "{tag}"
        );
    }
    assert_eq!(
        world.in_mirror("app:replaced").await?,
        Some(digest("theirs"))
    );
    for tag in ["used", "aliased"] {
        assert!(world.in_mirror(&signature(tag)).await?.is_some(), "{tag}");
    }

    // What a tag stood for before it moved goes too, with its signature.
    world.upstream.push("app:used", &content("newer")).await?;
    world
        .until_in_mirror(&format!("app@{}", digest("used")), None)
        .await?;
    world.until_in_mirror(&signature("used"), None).await?;
    assert_eq!(world.in_mirror("app:used").await?, Some(digest("newer")));
    Ok(())
}

#[tokio::test]
async fn the_copy_that_a_rollback_needs_stays() -> Result<()> {
    let world = World::start(&[]).await?;
    let fill = json!({"interval": "1s", "deleteUnusedAfter": "1s"});
    let source = world.filling(&world.upstream.host, fill);
    world.api.create(source).await?;
    let content = |tag: &str| Image::new(tag);
    for tag in ["1", "2", "3"] {
        let name = format!("app:{tag}");
        let image = world.upstream.push(&name, &content(tag)).await?;
        let deployment = workload("Deployment", "web", pod_spec(&[&image]));
        world
            .api
            .apply(&[with(deployment, "/spec/replicas", 0)])
            .await?;
        world
            .until_in_mirror(&name, Some(&content(tag).digest))
            .await?;
    }

    world.until_in_mirror("app:1", None).await?;
    let is_kept = async || Ok(world.in_mirror("app:2").await?.is_some());
    consistently(3, "the previous revision keeps its copy", is_kept).await
}
