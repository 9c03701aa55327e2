//! Jobs and their nodes.

use anyhow::{Context, Result};
use kuik_tests::{
    api::{condition, text},
    consistently, eventually,
    objects::{pod, with},
};
use serde_json::{Value, json};

use super::{NAMESPACE, World, report};
use crate::assert_mentions;

#[tokio::test]
async fn each_troubled_node_is_counted_with_its_reason_while_the_others_go_on() -> Result<()> {
    let long = format!("{}.{}", vec!["n".repeat(62); 3].join("."), "n".repeat(64));
    let names = [
        "filtered", "unknown", "full", "down", "hangs", "deleted", "k3s", &long,
    ];
    let manager = json!({
        "imageJob": {"nodeDeadline": "12s"},
        "pullSecrets": ["login"],
        "priorityClassName": "system-node-critical",
        "additionalPodLabels": {"team": "platform"},
    });
    let world = World::start(&names, manager).await?;
    let runtime =
        |version: &str| json!({"status": {"nodeInfo": {"containerRuntimeVersion": version}}});
    for (name, patch) in [
        (
            "filtered",
            json!({"metadata": {"labels": {"eraser.sh/cleanup.filter": "yes"}}}),
        ),
        (
            "node-b",
            json!({"spec": {"taints": [{"key": "dedicated", "effect": "NoExecute"}]}}),
        ),
        ("unknown/status", runtime("rkt://1")),
        ("k3s/status", runtime("containerd://2.0.5-k3s1")),
        (
            "down/status",
            json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
        ),
    ] {
        world.api.patch("Node", name, patch).await?;
    }
    *world.nodes.get("k3s")?.socket_path.lock() = "/run/k3s/containerd/containerd.sock".into();
    world
        .api
        .create(with(
            pod("greedy", "full", &["app"]),
            "/spec/containers/0/resources/requests/memory",
            "16380Mi",
        ))
        .await?;
    for name in ["hangs", "deleted"] {
        world.nodes.get(name)?.agent_env.lock().clear();
    }

    world.list("all", json!({"images": ["*"]})).await?;
    let spec = world.pods(6).await?.remove(0);
    assert_eq!(
        [
            &spec["metadata"]["labels"]["eraser.sh/type"],
            &spec["metadata"]["labels"]["team"],
            &spec["spec"]["priorityClassName"]
        ],
        ["manual", "platform", "system-node-critical"]
    );
    assert_eq!(
        (
            &spec["spec"]["imagePullSecrets"],
            &spec["spec"]["tolerations"]
        ),
        (
            &json!([{"name": "login"}]),
            &json!([{"operator": "Exists"}])
        )
    );
    assert_mentions(
        &spec["spec"]["containers"][0]["env"],
        &[&json!({"name": "NODE_NAME", "value": spec["spec"]["nodeName"]}).to_string()],
    );
    world.api.delete("Node", "deleted").await?;

    let status = world.outcome("all").await?;
    let reasons = [
        "Filtered",
        "UnknownRuntime",
        "DoesNotFit",
        "NotReady",
        "DeadlineExceeded",
        "NodeDeleted",
        "Succeeded",
        "Succeeded",
    ];
    assert_eq!(
        names.map(|name| text(&report(&status, name)["reason"])),
        reasons
    );
    let job = world.api.list("ImageJob").await?.remove(0)["status"].take();
    assert_eq!(
        [
            &job["desired"],
            &job["succeeded"],
            &job["failed"],
            &job["skipped"]
        ],
        [10, 4, 5, 1]
    );
    assert!(job["phase"] == "Failed" && job["deleteAfter"].is_string());
    world.pods(4).await.map(drop)
}

#[tokio::test]
async fn the_ratio_decides_the_phase() -> Result<()> {
    let world = World::start(
        &["c", "d", "e", "f", "g", "h", "i", "j"],
        json!({"imageJob": {"successRatio": 0.9}}),
    )
    .await?;
    for (name, phase, succeeded) in [("c", "Completed", 9), ("d", "Failed", 8)] {
        world
            .api
            .patch(
                "Node",
                &format!("{name}/status"),
                json!({"status": {"conditions": []}}),
            )
            .await?;
        assert_eq!(
            world.erase(name, json!({"images": ["*"]})).await?["success"],
            succeeded
        );
        world.api.reason("ImageList", name, phase).await?;
    }
    world.api.kubectl(&["delete", "nodes", "--all"]).await?;
    world.erase("nowhere", json!({"images": ["*"]})).await?;
    assert_mentions(
        world
            .api
            .reason("ImageList", "nowhere", "Completed")
            .await?,
        &["of 0 nodes"],
    );

    world
        .api
        .apply(&[json!({
            "apiVersion": "eraser.sh/v1alpha1",
            "kind": "ImageJob",
            "metadata": {"name": "by-hand"},
        })])
        .await?;
    let failed = world.api.phase("ImageJob", "by-hand", "Failed").await?;
    assert_mentions(
        condition(&failed, "Ready"),
        &["PodTemplate kuik-node-eraser/by-hand does not exist"],
    );
    Ok(())
}

#[tokio::test]
async fn a_crash_an_edit_and_a_second_job_neither_repeat_nor_lose_a_node() -> Result<()> {
    let manager =
        json!({"imageJob": {"maxConcurrentNodes": 2, "cleanup": {"delayOnSuccess": "1h"}}});
    let mut world = World::start(&["node-c"], manager).await?;
    let nodes = [world.a.clone(), world.b.clone(), world.nodes.get("node-c")?];
    for node in &nodes {
        node.pause();
        for tag in ["first:1", "edited:1", "newest:1", "other:1"] {
            node.runtime.state().add(&[tag]);
        }
    }
    world.list("list", json!({"images": ["first:1"]})).await?;
    world.pods(2).await?;
    world.list("other", json!({"images": ["other:1"]})).await?;
    for image in ["edited:1", "newest:1"] {
        world
            .api
            .patch("ImageList", "list", json!({"spec": {"images": [image]}}))
            .await?;
    }
    consistently(2, "two nodes are at work at most", async || {
        Ok(world.pods_now().await?.len() == 2)
    })
    .await?;

    world.controller.kill();
    world.a.resume();
    eventually("one node to finish", async || {
        Ok(world
            .pods(2)
            .await?
            .iter()
            .any(|pod| pod["status"]["phase"] == "Succeeded"))
    })
    .await?;
    world.a.pause();
    world.controller.start().await?;
    let pods = world.pods(3).await?;
    let at_work: Vec<_> = pods
        .iter()
        .filter(|pod| pod["status"]["phase"] != "Succeeded")
        .map(|pod| &pod["spec"]["nodeName"])
        .collect();
    assert!(
        at_work.len() == 2 && at_work[0] != at_work[1],
        "jobs take turns on a node"
    );
    for node in &nodes {
        node.resume();
    }
    for name in ["list", "other"] {
        world.outcome(name).await?;
    }
    let jobs = world.api.list("ImageJob").await?;
    let counts = |job: &Value| {
        [
            &job["status"]["succeeded"],
            &job["status"]["report"]["imagesRemoved"],
        ] == [3, 3]
    };
    assert!(jobs.len() == 3 && jobs.iter().all(counts), "{jobs:?}");
    for node in &nodes {
        let node = node.runtime.state();
        assert_eq!((node.lists, node.tags()), (3, vec!["edited:1".into()]));
    }
    world.pods(9).await.map(drop)
}

#[tokio::test]
async fn the_schedule_is_a_dry_run_until_it_is_configured() -> Result<()> {
    let mut world = World::prepare(&[]).await?;
    world
        .a
        .agent_env
        .lock()
        .push(("KUIK_TRIVY".into(), super::scanning::stand_in(&world)?));
    world.a.runtime.state().add(&["r.example/vulnerable:1"]);
    world.controller.start().await?;
    let completed = async || {
        let events = world.api.list("Event").await?;
        events
            .into_iter()
            .find(|event| event["reason"] == "Completed")
            .context("no job has")
    };
    assert_mentions(
        eventually("the first run", completed).await?,
        &["1 images of 1 MiB would be removed"],
    );
    world.controller.restart().await?;
    consistently(3, "a restart starts no run", async || {
        Ok(world.a.runtime.state().lists == 1)
    })
    .await?;

    world.configure(json!({"nodeFilter": {"selectors": ["pool in"]}}), json!({}))?;
    eventually("the error", async || {
        Ok(world
            .controller
            .admin("/readyz")
            .await?
            .body
            .contains("manager.nodeFilter.selectors[0]"))
    })
    .await?;
    assert_mentions(
        world.controller.start().await.unwrap_err(),
        &["manager.nodeFilter.selectors[0]"],
    );
    world.configure(
        json!({
            "scheduling": {"repeatInterval": "1h", "beginImmediately": false},
            "profile": {"enabled": true},
        }),
        json!({}),
    )?;
    world.controller.start().await?;
    assert_mentions(
        world.controller.process()?.log(),
        &["manager.profile does not apply"],
    );
    assert_eq!(world.a.runtime.state().tags().len(), 1);

    world.configure(
        json!({"scheduling": {"repeatInterval": "2s"}}),
        json!({"scanner": {"enabled": false}}),
    )?;
    for _ in 0..2 {
        world.a.runtime.state().add(&["r.example/clean:1"]);
        eventually("a scheduled run", async || {
            Ok(world.a.runtime.state().tags().is_empty())
        })
        .await?;
    }
    world
        .api
        .get(
            "ConfigMap",
            &format!("{NAMESPACE}/kuik-node-eraser-schedule"),
        )
        .await
        .map(drop)
}
