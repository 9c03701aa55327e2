//! The marks and the hooks that packages bring from Flux, Argo CD, Helm and kpt.

use anyhow::Result;
use kuik_tests::{
    api::text,
    consistently, eventually,
    objects::{object, pod_spec, with},
};
use serde_json::{Value, json};

use super::{
    SET, World, annotated, fields::complete_job, is_ready_with, map, maps, namespace, secrets,
    target, uid,
};
use crate::assert_mentions;

const FLUX: &str = "kustomize.toolkit.fluxcd.io";

fn hook(name: &str, events: &str) -> Value {
    let pod = with(
        pod_spec(&["registry.example/tool:1"]),
        "/restartPolicy",
        "Never",
    );
    let job = object("batch/v1", "Job", name, json!({"template": {"spec": pod}}));
    annotated(job, "helm.sh/hook", events)
}

#[tokio::test]
async fn what_is_marked_to_stay_outlives_its_package_its_namespace_and_force() -> Result<()> {
    let mut world = World::start().await?;
    let east = world.east.api.clone();
    let marks = [
        (format!("{FLUX}/prune"), "disabled"),
        (
            "argocd.argoproj.io/sync-options".into(),
            "Validate=false, Prune=false",
        ),
        ("argocd.argoproj.io/sync-options".into(), "Delete=false"),
        ("argocd.argoproj.io/sync-options".into(), "Prune=confirm"),
        ("helm.sh/resource-policy".into(), "keep"),
    ];
    let mut package = vec![namespace("shop"), map("by-hand", "1"), map("plain", "1")];
    for (index, (key, value)) in marks.iter().enumerate() {
        package.push(annotated(map(&format!("kept-{index}"), "1"), key, value));
    }
    let labelled = |value| {
        let metadata =
            json!({"name": "data", "namespace": "shop", "labels": {&marks[0].0: "disabled"}});
        with(
            with(map("data", value), "/metadata", metadata),
            "/immutable",
            true,
        )
    };
    let settings = json!({"prune": true, "force": true});
    world.sync("app", secrets(&["east"]), settings).await?;
    world
        .roll_out("app", &[package.clone(), vec![labelled("1")]].concat())
        .await?;
    world
        .publish("app", &[package, vec![labelled("2")]].concat())
        .await?;
    world
        .says("app", &["ConfigMap shop/data", "immutable"])
        .await?;

    east.kubectl(&[
        "annotate",
        "configmap/by-hand",
        "helm.sh/resource-policy=keep",
    ])
    .await?;
    world
        .roll_out("app", &[namespace("shop"), map("by-hand", "2")])
        .await?;
    world.controller.restart().await?;
    world.roll_out("app", &[map("last", "1")]).await?;
    assert_eq!(
        maps(&world.east).await?,
        [
            "by-hand", "kept-0", "kept-1", "kept-2", "kept-3", "kept-4", "last"
        ]
    );
    assert_eq!(
        east.get("ConfigMap", "shop/data").await?["data"]["value"],
        "1"
    );
    assert_eq!(
        east.get("Namespace", "shop").await?["status"]["phase"],
        "Active"
    );
    Ok(())
}

#[tokio::test]
async fn what_is_marked_not_to_be_applied_or_only_once_is_left_as_it_is() -> Result<()> {
    let world = World::start().await?;
    let east = &world.east.api;
    let (ssa, reconcile) = (format!("{FLUX}/ssa"), format!("{FLUX}/reconcile"));
    let package = |value| {
        vec![
            annotated(map("ignored", value), &ssa, "Ignore"),
            annotated(map("skipped", value), "argocd.argoproj.io/hook", "Skip"),
            annotated(map("once", value), &ssa, "IfNotPresent"),
            annotated(
                map("seed", value),
                "client.lifecycle.config.k8s.io/mutation",
                "ignore",
            ),
            map("paused", value),
            map("plain", value),
        ]
    };
    let handed_over = annotated(map("handed-over", "2"), &reconcile, "disabled");
    world
        .sync("app", secrets(&["east"]), json!({"prune": true}))
        .await?;
    world
        .roll_out(
            "app",
            &[package("1"), vec![map("handed-over", "1")]].concat(),
        )
        .await?;

    let pause =
        json!({"metadata": {"annotations": {&reconcile: "disabled"}}, "data": {"value": null}});
    east.patch("ConfigMap", "paused", pause).await?;
    world
        .roll_out("app", &[package("2"), vec![handed_over]].concat())
        .await?;
    consistently(2, "only the plain one changes", async || {
        let listed = east.list("ConfigMap").await?;
        let describe = |map: &Value| {
            format!(
                "{}={}",
                text(&map["metadata"]["name"]),
                text(&map["data"]["value"])
            )
        };
        let found: Vec<_> = listed.iter().map(describe).collect();
        Ok(found == ["handed-over=1", "once=1", "paused=", "plain=2", "seed=1"])
    })
    .await?;
    let set = world.api.get(SET, "app").await?;
    assert_mentions(
        target(&set, "east").to_string(),
        &["ConfigMap default/paused"],
    );

    east.kubectl(&["annotate", "configmap/paused", &format!("{reconcile}-")])
        .await?;
    east.until("ConfigMap", "paused", |map| map["data"]["value"] == "2")
        .await?;
    Ok(())
}

#[tokio::test]
async fn deleting_the_resource_spares_the_namespace_of_what_was_forgotten_or_never_applied()
-> Result<()> {
    let world = World::start().await?;
    let marked = |namespace: &str, mark: &str| {
        let object = annotated(map("data", "1"), &format!("{FLUX}/{mark}"), "disabled");
        with(object, "/metadata/namespace", namespace)
    };
    let mut package = ["forgotten", "ignored", "plain"].map(namespace).to_vec();
    package.extend([marked("ignored", "reconcile"), marked("forgotten", "prune")]);
    world
        .sync(
            "app",
            secrets(&["east"]),
            json!({"deletionPolicy": "Delete"}),
        )
        .await?;
    world.roll_out("app", &package).await?;
    world.roll_out("app", &package[..4]).await?;

    world.api.delete(SET, "app").await?;
    // Nothing on this target finishes the deletion of a Namespace.
    let east = &world.east.api;
    east.phase("Namespace", "plain", "Terminating").await?;
    for name in ["forgotten", "ignored"] {
        assert_eq!(
            east.get("Namespace", name).await?["status"]["phase"],
            "Active"
        );
    }
    Ok(())
}

#[tokio::test]
async fn hooks_run_in_their_order_on_their_occasion_and_for_nothing_else() -> Result<()> {
    let mut world = World::start().await?;
    let east = world.east.api.clone();
    let jobs = async || -> Result<Vec<String>> {
        let listed = east.list("Job").await?;
        Ok(listed
            .iter()
            .map(|job| text(&job["metadata"]["name"]).into())
            .collect())
    };
    let package = |value| {
        [
            map("main", value),
            annotated(map("password", value), "helm.sh/hook", "pre-install"),
            hook("migrate", "post-install,pre-upgrade"),
            hook("wipe", "pre-delete,post-delete"),
            hook("undo", "pre-rollback"),
            hook("smoke", "test"),
            annotated(hook("page", ""), "argocd.argoproj.io/hook", "SyncFail"),
        ]
    };
    let value = async |name| anyhow::Ok(east.get("ConfigMap", name).await?["data"]["value"].take());

    world.publish("app", &package("1")).await?;
    world
        .sync("app", secrets(&["east"]), json!({"prune": true}))
        .await?;
    world.says("app", &["Job default/migrate"]).await?;
    assert_eq!(jobs().await?, ["migrate"]);
    assert_eq!(value("main").await?, "1");
    complete_job(&east).await?;
    world
        .says(
            "app",
            &["all 1 targets", "passed over", "Job wipe", "Job page"],
        )
        .await?;
    let first_run = uid(&east, "Job", "migrate").await?;

    let digest = world.publish("app", &package("2")).await?;
    world
        .says("app", &["waits for a hook", "Job default/migrate"])
        .await?;
    let second_run = uid(&east, "Job", "migrate").await?;
    assert_ne!(second_run, first_run);
    world.controller.restart().await?;
    consistently(2, "the release waits for its migration", async || {
        Ok(value("main").await? == "1")
    })
    .await?;
    complete_job(&east).await?;
    world
        .api
        .until(SET, "app", |set| is_ready_with(set, &digest))
        .await?;
    assert_eq!([value("main").await?, value("password").await?], ["2", "1"]);

    world.release(&["rollback", "app"]).await?;
    eventually("the rollback", async || Ok(value("main").await? == "1")).await?;
    world.says("app", &["last good revision"]).await?;
    assert_eq!(uid(&east, "Job", "migrate").await?, second_run);

    world.publish("app", &[hook("odd", "pre-flight")]).await?;
    world
        .says("app", &["Job odd", "\"pre-flight\" is not known"])
        .await?;
    Ok(())
}

#[tokio::test]
async fn after_an_install_that_is_stuck_diff_shows_the_hooks_that_are_then_applied() -> Result<()> {
    let world = World::start().await?;
    let stuck = [hook("prepare", "pre-install"), map("main", "1")];
    world.publish("app", &stuck).await?;
    world.sync("app", secrets(&["east"]), json!({})).await?;
    world
        .says("app", &["waits for a hook", "Job default/prepare"])
        .await?;

    let mended = [
        annotated(map("on-install", "1"), "helm.sh/hook", "pre-install"),
        annotated(map("on-upgrade", "1"), "helm.sh/hook", "pre-upgrade"),
        map("main", "1"),
    ];
    let package_flag = format!("--package={}", world.write_package("mended", &mended)?);
    let args = ["diff", "app", &package_flag];
    let shown = world.api.output("kuik-remote-sync", &args).await?.stdout;
    assert_mentions(&shown, &["+++ ConfigMap default/on-install"]);
    assert!(!shown.contains("on-upgrade"), "{shown}");

    world.roll_out("app", &mended).await?;
    assert_eq!(maps(&world.east).await?, ["main", "on-install"]);
    Ok(())
}
