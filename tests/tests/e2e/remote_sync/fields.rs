//! What becomes of an object's fields: those that are refused, left behind, or owned by others.

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use kuik_tests::{
    api::{Api, text},
    consistently, eventually,
    objects::{object, pod_spec, with, workload},
};
use serde_json::{Value, json};

use super::{SET, World, annotated, map, secrets, summary, target, uid};

fn deployment(label: &str) -> Value {
    let deployment = workload("Deployment", label, pod_spec(&["registry.example/web:1"]));
    with(deployment, "/metadata/name", "web")
}

fn service(label: &str) -> Value {
    object(
        "v1",
        "Service",
        "web",
        json!({"selector": {"app": label}, "ports": [{"port": 80}]}),
    )
}

fn job(image: &str) -> Value {
    let pod = with(pod_spec(&[image]), "/restartPolicy", "Never");
    object(
        "batch/v1",
        "Job",
        "migrate",
        json!({"ttlSecondsAfterFinished": 600, "template": {"spec": pod}}),
    )
}

pub async fn complete_job(api: &Api) -> Result<Value> {
    let time = "2026-01-01T00:00:00Z";
    let conditions =
        ["SuccessCriteriaMet", "Complete"].map(|kind| json!({"type": kind, "status": "True"}));
    let status = json!({"startTime": time, "completionTime": time, "succeeded": 1, "conditions": conditions});
    api.patch("Job", "default/migrate/status", json!({"status": status}))
        .await
}

impl World {
    /// Publishes a package, and waits until east has it. Nothing there makes a workload healthy.
    async fn apply_to_east(&self, objects: &[Value]) -> Result<Value> {
        let digest = self.publish("app", objects).await?;
        self.api
            .until(SET, "app", |set| target(set, "east")["digest"] == digest)
            .await
    }
}

#[tokio::test]
async fn one_refused_object_changes_nothing_on_either_target() -> Result<()> {
    let world = World::start().await?;
    world
        .sync("app", secrets(&["east", "west"]), json!({"prune": true}))
        .await?;
    world
        .apply_to_east(&[deployment("old"), service("old"), map("old", "1")])
        .await?;
    world.api.reason(SET, "app", "WaitingForReady").await?;
    world.west.api.until("Service", "web", |_| true).await?;

    world
        .publish(
            "app",
            &[
                deployment("new"),
                service("new"),
                map("new", "1"),
                super::namespace("new"),
            ],
        )
        .await?;
    for (name, plane) in [("east", &world.east), ("west", &world.west)] {
        let is_refused = |set: &Value| target(set, name).to_string().contains("field is immutable");
        world.api.until(SET, "app", is_refused).await?;
        assert_eq!(
            plane.api.get("Service", "web").await?["spec"]["selector"]["app"],
            "old"
        );
        assert_eq!(super::maps(plane).await?, ["old"]);
        assert!(plane.api.get("Namespace", "new").await.is_err());
    }
    Ok(())
}

#[tokio::test]
async fn the_fields_of_former_appliers_go_and_those_of_controllers_stay() -> Result<()> {
    let world = World::start().await?;
    let east = &world.east.api;
    let with_extra = |name| with(map(name, "1"), "/data/extra", "1");
    let file = world
        .sandbox
        .write("map.json", with_extra("client").to_string())?;
    east.kubectl(&["apply", "-f", &file]).await?;
    east.apply(&[with_extra("server"), deployment("web")])
        .await?;
    world.sync("former", secrets(&["east"]), json!({})).await?;
    world.roll_out("former", &[with_extra("renamed")]).await?;
    world.api.delete(SET, "former").await?;
    east.patch("ConfigMap", "client", json!({"data": {"operator": "1"}}))
        .await?;

    let scaled = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let autoscaler = object(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        "web",
        json!({"scaleTargetRef": scaled, "maxReplicas": 9}),
    );
    let recreated = with(deployment("web"), "/spec/strategy/type", "Recreate");
    let tuned = |value| with(map("tuned", value), "/data/other", value);
    let package = [
        map("client", "1"),
        map("server", "1"),
        map("renamed", "1"),
        tuned("1"),
        with(recreated, "/spec/replicas", 2),
        autoscaler,
    ];
    let ignored = json!([{"kind": "ConfigMap", "name": "tuned", "paths": ["/data/value"]}]);
    world
        .sync("app", secrets(&["east"]), json!({"ignoreDrift": ignored}))
        .await?;
    world.apply_to_east(&package).await?;
    for (name, data) in [
        ("client", json!({"value": "1", "operator": "1"})),
        ("server", json!({"value": "1"})),
        ("renamed", json!({"value": "1"})),
    ] {
        assert_eq!(east.get("ConfigMap", name).await?["data"], data, "{name}");
    }
    assert_eq!(
        east.get("Deployment", "web").await?["spec"]["strategy"],
        json!({"type": "Recreate"})
    );

    east.patch(
        "Deployment",
        "default/web/scale",
        json!({"spec": {"replicas": 7}}),
    )
    .await?;
    east.patch("ConfigMap", "tuned", json!({"data": tuned("2")["data"]}))
        .await?;
    let corrected = east
        .until("ConfigMap", "tuned", |map| map["data"]["other"] == "1")
        .await?;
    assert_eq!(corrected["data"]["value"], "2");
    consistently(3, "the autoscaler keeps the replicas", async || {
        Ok(east.get("Deployment", "web").await?["spec"]["replicas"] == 7)
    })
    .await
}

#[tokio::test]
async fn a_job_counts_once_complete_runs_once_and_is_replaced_only_if_asked() -> Result<()> {
    let mut world = World::start().await?;
    let east = world.east.api.clone();
    world.sync("app", secrets(&["east"]), json!({})).await?;
    world
        .apply_to_east(&[job("registry.example/migrate:1")])
        .await?;
    east.patch(
        "Job",
        "default/migrate/status",
        json!({"status": {"startTime": "2026-01-01T00:00:00Z", "active": 0}}),
    )
    .await?;
    consistently(
        2,
        "a Job that has only started is not healthy",
        async || {
            Ok(summary(target(&world.api.get(SET, "app").await?, "east"))
                == "True Applied, False WaitingForReady")
        },
    )
    .await?;
    complete_job(&east).await?;
    world.api.reason(SET, "app", "Ready").await?;
    let first = uid(&east, "Job", "migrate").await?;

    let changed = job("registry.example/migrate:2");
    world.publish("app", std::slice::from_ref(&changed)).await?;
    world
        .says("app", &["Job default/migrate", "field is immutable"])
        .await?;
    let forced = with(
        changed,
        "/metadata/annotations",
        json!({"kustomize.toolkit.fluxcd.io/force": "enabled"}),
    );
    world.apply_to_east(&[forced]).await?;
    assert_ne!(text(&complete_job(&east).await?["metadata"]["uid"]), first);
    world.api.reason(SET, "app", "Ready").await?;

    east.kubectl(&["delete", "job/migrate"]).await?;
    world.controller.start().await?;
    consistently(3, "the Job is not made again", async || {
        Ok(east.list("Job").await?.is_empty())
    })
    .await?;
    world
        .apply_to_east(&[job("registry.example/migrate:3")])
        .await?;
    assert_eq!(east.list("Job").await?.len(), 1);
    Ok(())
}

#[tokio::test]
async fn edits_by_kubectl_are_undone_but_for_a_restart_and_what_is_ignored() -> Result<()> {
    let world = World::start().await?;
    let east = &world.east.api;
    let variables =
        json!([{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]);
    let mut web = deployment("web");
    web["spec"]["template"]["spec"]["containers"][0]["env"] = variables;
    let merged = annotated(
        map("merged", "1"),
        "kustomize.toolkit.fluxcd.io/ssa",
        "Merge",
    );
    let package = |value| [web.clone(), map("plain", value), merged.clone()];
    let ignored = json!([{"name": "plain", "paths": ["/data/tuned"]}]);
    world
        .sync("app", secrets(&["east"]), json!({"ignoreDrift": ignored}))
        .await?;
    world.apply_to_east(&package("1")).await?;
    let template =
        async || anyhow::Ok(east.get("Deployment", "web").await?["spec"]["template"].take());

    east.kubectl(&["rollout", "restart", "deployment/web"])
        .await?;
    let restarted = template().await?;
    let added = r#"--patch={"data": {"added": "1", "tuned": "1"}}"#;
    east.kubectl(&["patch", "configmap", "plain", "merged", added])
        .await?;
    east.kubectl(&["set", "env", "deployment/web", "NODE=fixed", "DEBUG=1"])
        .await?;
    eventually("the variables are restored", async || {
        Ok(template().await? == restarted)
    })
    .await?;

    world.apply_to_east(&package("2")).await?;
    let data = async |name| anyhow::Ok(east.get("ConfigMap", name).await?["data"].take());
    assert_eq!(data("plain").await?, json!({"value": "2", "tuned": "1"}));
    assert_eq!(data("merged").await?["added"], "1");
    assert_eq!(template().await?, restarted);
    Ok(())
}

#[tokio::test]
async fn a_list_with_repeats_ends_up_as_kubectl_apply_leaves_it() -> Result<()> {
    let mut world = World::start().await?;
    let (east, west) = (world.east.api.clone(), world.west.api.clone());
    let variables = |last: &str| json!([{"name": "PATH", "value": "/usr/bin"}, {"name": "PATH", "value": last}]);
    let with_repeats = |mut workload: Value, last: &str| {
        let pod = &mut workload["spec"]["template"]["spec"];
        pod["containers"][0]["env"] = variables(last);
        pod["containers"][0]["ports"] = json!([{"name": "http", "containerPort": 80}, {"name": "metrics", "containerPort": 80}]);
        pod["imagePullSecrets"] = json!([{"name": "login"}, {"name": "login"}]);
        let alias = |name| json!({"ip": "10.0.0.1", "hostnames": [name]});
        pod["hostAliases"] = json!([alias("a"), alias("b")]);
        workload["metadata"]["finalizers"] = json!(["orphan", "orphan"]);
        workload
    };
    let migration = with_repeats(job("registry.example/migrate:1"), "$(PATH):/opt/tools");
    world
        .sync("app", secrets(&["east"]), json!({"force": true}))
        .await?;

    let first = with_repeats(deployment("web"), "$(PATH):/opt/tools");
    let mut first_run = None;
    for web in [
        with(first, "/spec/template/spec/hostname", "dropped"),
        with_repeats(deployment("web"), "$(PATH):/opt/other"),
        deployment("web"),
        with_repeats(deployment("web"), "$(PATH):/opt/again"),
    ] {
        world
            .apply_to_east(&[web.clone(), migration.clone()])
            .await?;
        let file = world.sandbox.write("web.json", web.to_string())?;
        let dry_run = ["apply", "--dry-run=server", "-o=json", "-f", &file];
        let applied: Value = serde_json::from_str(&west.kubectl(&dry_run).await?)?;
        assert_eq!(
            east.get("Deployment", "web").await?["spec"],
            applied["spec"]
        );
        let run = uid(&east, "Job", "migrate").await?;
        assert_eq!(*first_run.get_or_insert(run.clone()), run);
    }

    let generation =
        async || anyhow::Ok(east.get("Deployment", "web").await?["metadata"]["generation"].take());
    let before = generation().await?;
    world.controller.restart().await?;
    consistently(3, "nothing is rolled or run again", async || {
        Ok(generation().await? == before && Some(uid(&east, "Job", "migrate").await?) == first_run)
    })
    .await
}

#[tokio::test]
async fn a_change_that_is_accepted_and_not_taken_is_reported_or_forced() -> Result<()> {
    let world = World::start().await?;
    let east = &world.east.api;
    let key = rcgen::KeyPair::generate()?;
    let request = rcgen::CertificateParams::default()
        .serialize_request(&key)?
        .pem()?;
    // The API server keeps the whole spec of this kind, whatever an update says.
    let package = |seconds: u32, cpu: &str| {
        let spec = json!({
            "request": BASE64_STANDARD.encode(&request),
            "signerName": "example.com/signer",
            "usages": ["client auth"],
            "expirationSeconds": seconds,
        });
        let quota = object("v1", "ResourceQuota", "all", json!({"hard": {"cpu": cpu}}));
        [
            object(
                "certificates.k8s.io/v1",
                "CertificateSigningRequest",
                "web",
                spec,
            ),
            quota,
        ]
    };
    world.sync("app", secrets(&["east"]), json!({})).await?;
    world.roll_out("app", &package(600, "500m")).await?;
    // This comes back in another spelling, which is no refusal.
    world.roll_out("app", &package(600, "0.5")).await?;

    world.publish("app", &package(900, "0.5")).await?;
    world
        .says("app", &["keeps the old value of /spec/expirationSeconds"])
        .await?;
    world
        .api
        .patch(SET, "app", json!({"spec": {"force": true}}))
        .await?;
    world.roll_out("app", &package(900, "0.5")).await?;
    let seconds = east.kubectl(&["get", "csr/web", "-o=jsonpath={.spec.expirationSeconds}"]);
    assert_eq!(seconds.await?, "900");
    Ok(())
}
