//! Clusters that differ, the order between packages, and `diff`.

use std::fs;

use anyhow::Result;
use kuik_tests::{
    api::{condition, items, text},
    consistently,
    controller::install,
    objects::{object, pod_spec, secret, with, workload},
};
use serde_json::json;

use super::{SET, World, map, maps, namespace, secrets, target};
use crate::assert_mentions;

#[tokio::test]
async fn each_target_gets_its_own_values_and_a_missing_one_changes_nothing() -> Result<()> {
    const HOSTILE: &str = "hunter2\", \"injected\": \"${region}\nkey: value";

    let world = World::start().await?;
    let api = &world.api;
    install(api, "tag-policy", None).await?;
    let choice =
        json!({"imageRepositoryRef": {"name": "web"}, "policy": {"semver": {"range": "*"}}});
    api.create(object(
        "image.toolkit.fluxcd.io/v1",
        "ImagePolicy",
        "web",
        choice,
    ))
    .await?;
    let choose = async |tag: &str| {
        let status = json!({"latestRef": {"name": "registry.example/web", "tag": tag}});
        api.patch(
            "ImagePolicy",
            "default/web/status",
            json!({"status": status}),
        )
        .await
    };
    choose("1").await?;
    api.create(with(map("common", "shared"), "/data/size", "small"))
        .await?;
    api.create(secret("logins", json!({"password": HOSTILE})))
        .await?;
    let label = async |name: &str, region: Option<&str>| {
        api.patch(
            "Secret",
            name,
            json!({"metadata": {"labels": {"region": region}}}),
        )
        .await
    };
    label("east", Some("eu")).await?;

    let settings = json!({
        "targetNamespace": "shop",
        "valuesFrom": [
            {"kind": "ConfigMap", "name": "common"},
            {"kind": "Secret", "name": "logins"},
            {"kind": "Secret", "name": "absent", "optional": true},
        ],
        "values": [
            {"name": "size", "value": "large"},
            {"name": "region", "targetLabel": "region"},
            {"name": "image", "imagePolicy": {"name": "web"}},
        ],
    });
    let package = [
        namespace("web"),
        map("a", "${region} ${size} ${value} ${image}"),
        map("b", "${password}"),
    ];
    world.publish("app", &package).await?;
    world
        .sync("app", secrets(&["east", "west"]), settings)
        .await?;
    world
        .says("app", &["Secret west", "${region} has no value"])
        .await?;
    assert!(world.east.api.get("Namespace", "shop").await.is_err());

    label("west", Some("us")).await?;
    api.reason(SET, "app", "Ready").await?;
    choose("2").await?;
    for (plane, region) in [(&world.east, "eu"), (&world.west, "us")] {
        let expected = format!("{region} large shared registry.example/web:2");
        plane
            .api
            .until("ConfigMap", "shop/a", |map| {
                map["data"]["value"] == expected
            })
            .await?;
        assert_eq!(
            plane.api.get("ConfigMap", "shop/b").await?["data"],
            json!({"value": HOSTILE})
        );
    }
    let set = api
        .until(SET, "app", |set| {
            items(&target(set, "west")["history"]).len() == 2
        })
        .await?;
    let history = &target(&set, "west")["history"];
    assert_eq!(history[0]["digest"], history[1]["digest"]);
    assert_ne!(history[0]["values"], history[1]["values"]);

    let refused = with(map("c", "1"), "/metadata/labels/login", "${password}");
    world.publish("app", &[namespace("web"), refused]).await?;
    let set = world
        .says("app", &["ConfigMap shop/c", "metadata.labels"])
        .await?;
    assert!(!set.to_string().contains("hunter2"));

    world.sync("plain", secrets(&["east"]), json!({})).await?;
    world
        .roll_out("plain", &[map("plain", "${region} $${a}")])
        .await?;
    assert_eq!(
        world.east.api.get("ConfigMap", "plain").await?["data"]["value"],
        "${region} $${a}"
    );
    Ok(())
}

#[tokio::test]
async fn a_target_waits_for_its_own_dependency_and_a_cycle_is_reported() -> Result<()> {
    let mut world = World::start().await?;
    let held = with(
        map("base", "1"),
        "/metadata/finalizers",
        json!(["example.com/hold"]),
    );
    world.publish("base", &[map("base", "1")]).await?;
    world
        .publish("app", &[with(held, "/metadata/name", "app")])
        .await?;
    let settings = json!({"dependsOn": [{"name": "base"}], "deletionPolicy": "Delete"});
    world
        .sync("app", secrets(&["east", "west"]), settings)
        .await?;
    world
        .says("app", &["waiting for default/base, which does not exist"])
        .await?;

    // The Namespace of the dependency is missing on west.
    world.east.api.create(namespace("system")).await?;
    world
        .publish(
            "base",
            &[with(map("base", "1"), "/metadata/namespace", "system")],
        )
        .await?;
    world
        .sync(
            "base",
            secrets(&["east", "west"]),
            json!({"deletionPolicy": "Delete"}),
        )
        .await?;
    world.east.api.until("ConfigMap", "app", |_| true).await?;
    world
        .says("app", &["Secret west", "not Ready on this target"])
        .await?;
    assert!(maps(&world.west).await?.is_empty());
    world.west.api.create(namespace("system")).await?;
    world.api.reason(SET, "app", "Ready").await?;

    world
        .api
        .patch(
            SET,
            "base",
            json!({"spec": {"dependsOn": [{"name": "app"}]}}),
        )
        .await?;
    assert_mentions(
        world.api.reason(SET, "app", "DependencyCycle").await?,
        &["default/app needs default/base needs default/app"],
    );
    world
        .api
        .patch(SET, "base", json!({"spec": {"dependsOn": null}}))
        .await?;
    world.api.reason(SET, "app", "Ready").await?;

    world.controller.kill();
    world
        .api
        .kubectl(&["delete", SET, "--all", "--wait=false"])
        .await?;
    world.controller.start().await?;
    world.says("app", &["finalizer example.com/hold"]).await?;
    consistently(2, "the dependency stays", async || {
        world.east.api.get("ConfigMap", "system/base").await
    })
    .await?;
    for plane in [&world.east, &world.west] {
        plane
            .api
            .patch(
                "ConfigMap",
                "app",
                json!({"metadata": {"finalizers": null}}),
            )
            .await?;
    }
    world.api.gone(SET, "base").await?;
    world.east.api.gone("ConfigMap", "system/base").await
}

#[tokio::test]
async fn diff_shows_a_change_without_making_it_or_telling_a_secret() -> Result<()> {
    let world = World::start().await?;
    let settings = json!({"prune": true, "values": [{"name": "tag", "value": "2"}]});
    world
        .sync("app", secrets(&["east", "west"]), settings)
        .await?;
    let login = |password| secret("login", json!({"password": password}));
    world
        .roll_out(
            "app",
            &[
                map("changed", "1"),
                map("dropped", "1"),
                map("same", "1"),
                login("hunter2"),
            ],
        )
        .await?;
    let insecure = world.insecure_flag();
    let diff = async |more: &[&str]| {
        let args = [&["diff", "app", &insecure], more].concat();
        world.api.output("kuik-remote-sync", &args).await
    };
    let unchanged = diff(&["--target=east"]).await?;
    assert_eq!(
        (unchanged.code, unchanged.stdout, unchanged.stderr),
        (0, String::new(), String::new())
    );
    assert_mentions(diff(&[]).await?.stderr, &["Secret/east", "Secret/west"]);

    let web = workload(
        "Deployment",
        "web",
        pod_spec(&["registry.example/web:${tag}"]),
    );
    let next = [
        map("changed", "${tag}"),
        map("same", "1"),
        login("swordfish"),
        namespace("new"),
        with(web, "/metadata/namespace", "new"),
    ];
    let directory = world.write_package("next", &next)?;
    let before = world.east.api.list("ConfigMap").await?;
    let changes = diff(&["--target=east", "--package", &directory]).await?;
    assert_eq!(changes.code, 1, "{}", changes.stderr);
    assert_mentions(
        &changes.stdout,
        &[
            "-  value: '1'\n+  value: '2'",
            "+  password: '*** (after)'",
            "ConfigMap default/dropped: deleted",
            "+++ Deployment new/web",
        ],
    );
    for hidden in [
        "default/same",
        "hunter2",
        "aHVudGVyMg",
        "swordfish",
        "c3dvcmRmaXNo",
    ] {
        assert!(!changes.stdout.contains(hidden), "{}", changes.stdout);
    }
    assert_eq!(world.east.api.list("ConfigMap").await?, before);
    let images = world
        .sandbox
        .run(
            "kuik-remote-sync",
            &["render", &directory, "--set=tag=3", "-o=images"],
        )
        .await?;
    assert_eq!(images.trim(), "registry.example/web:3");

    fs::write(
        format!("{directory}/bad.yaml"),
        with(map("bad", "1"), "/data", json!({"a b": ""})).to_string(),
    )?;
    let refused = diff(&["--target=east", "--package", &directory]).await?;
    assert_eq!(refused.code, 2);
    assert_mentions(refused.stderr, &["ConfigMap default/bad"]);

    let set = world.api.get(SET, "app").await?;
    assert_mentions(
        world.api.kubectl(&["get", SET]).await?,
        &[
            "AGE",
            &text(&set["status"]["digest"])[7..19],
            text(&condition(&set, "Ready")["message"]),
        ],
    );
    Ok(())
}
