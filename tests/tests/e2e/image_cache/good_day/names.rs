//! Who sees a rewritten name, and when none is given.

use std::time::Duration;

use anyhow::Result;
use kuik_tests::{
    Mode,
    api::text,
    cache::point_webhook_at,
    eventually,
    front::Fault,
    image::Image,
    node::Client,
    objects::{pod, with},
    sandbox::Signal,
    webhook,
};
use serde_json::{Value, json};

use super::{World, run};

impl World {
    async fn admitted_name(&self, pod: &Value) -> Result<String> {
        let admitted = self.api.dry_run(pod).await?;
        assert!(admitted["metadata"]["annotations"]["kuik.enix.io/rewrite-pending"].is_null());
        Ok(text(&admitted["spec"]["containers"][0]["image"]).into())
    }
}

#[tokio::test]
async fn the_very_next_pod_after_an_outage_keeps_its_name_also_when_a_router_admits_it()
-> Result<()> {
    let mut world = World::prepare_in(Mode::OnFailure).await?;
    world.launch().await?;
    let router = world.cache.add_router(&world.local).await?;
    point_webhook_at(&world.api, &router.host).await?;
    let image = world.publish("app:1", &Image::new("app")).await?;
    world.use_image("first", &image, "Ready").await?;

    world.front.when(|_| Fault::status(503));
    run(&world.api, pod("rescued", "node-a", &[&image])).await?;
    let next = pod("next", "node-b", &[&image]);
    let proxied = world.cache.proxied(&image);
    eventually("a rewrite", async || {
        Ok(world.admitted_name(&next).await? == proxied)
    })
    .await?;

    world.front.when(|_| None);
    assert_eq!(world.admitted_name(&next).await?, image);
    // The router still knows of the rescue, and a controller that is too slow confirms no outage.
    world.cache.controller.process()?.signal(Signal::STOP)?;
    assert_eq!(world.admitted_name(&next).await?, image);
    Ok(())
}

#[tokio::test]
async fn a_webhook_that_sorts_after_the_caches_first_sees_the_original_name() -> Result<()> {
    let world = World::start(&[]).await?;
    let image = world.publish("app:1", &Image::new("app")).await?;
    let other = webhook::register(&world.api, "vault", "pods", Duration::from_secs(30)).await?;
    other.when(|seen| webhook::admit(serde_json::from_slice(&seen.body).ok()?));

    let labelled = with(pod("any", "", &[&image]), "/metadata/labels/vault", "yes");
    eventually("a rewrite that the other webhook has seen", async || {
        let is_rewritten = world.admitted_name(&labelled).await? == world.cache.proxied(&image);
        Ok(is_rewritten && !other.seen("").is_empty())
    })
    .await?;
    for seen in other.seen("") {
        let review: Value = serde_json::from_slice(&seen.body)?;
        let shown = &review["request"]["object"]["spec"]["containers"][0]["image"];
        assert_eq!(*shown, image);
    }
    Ok(())
}

#[tokio::test]
async fn ci_jobs_are_rewritten_only_when_served_and_operators_and_virtual_nodes_never() -> Result<()>
{
    let world = World::start(&[]).await?;
    let cached = world.publish("cached:1", &Image::new("cached")).await?;
    world.use_image("first", &cached, "Ready").await?;
    let uncached = cached.replace("cached", "uncached");
    let is_rewritten = async |image: &str, path: &str, value: &Value| {
        let pod = with(pod("any", "", &[image]), path, value.clone());
        anyhow::Ok(world.admitted_name(&pod).await? != image)
    };

    let labels = "/metadata/labels";
    assert!(is_rewritten(&uncached, labels, &json!({"application": "shop"})).await?);
    for (path, mark) in [
        (
            "/metadata/annotations",
            json!({"job.runner.gitlab.com/id": "7"}),
        ),
        (labels, json!({"tekton.dev/taskRun": "build"})),
        (labels, json!({"jenkins/label-digest": "0a"})),
    ] {
        // The webhook learns that the image is Ready from a watch, which can be later than this test.
        let is_served = async || is_rewritten(&cached, path, &mark).await;
        eventually(&format!("a rewrite for {mark}"), is_served).await?;
        assert!(!is_rewritten(&uncached, path, &mark).await?, "{mark}");
    }
    for (path, mark) in [
        (labels, json!({"application": "spilo"})),
        (labels, json!({"olm.catalogSource": "community"})),
        (labels, json!({"kubevirt.io": "virt-launcher"})),
        (
            labels,
            json!({"app.kubernetes.io/managed-by": "percona-server-mongodb-operator"}),
        ),
        (labels, json!({"aerospike.com/cr": "store"})),
        ("/spec/schedulerName", json!("fargate-scheduler")),
        ("/spec/nodeSelector", json!({"type": "virtual-kubelet"})),
        (
            "/spec/tolerations",
            json!([{"key": "virtual-kubelet.io/provider", "operator": "Exists"}]),
        ),
    ] {
        assert!(!is_rewritten(&cached, path, &mark).await?, "{mark}");
    }
    Ok(())
}

#[tokio::test]
async fn behind_the_mirror_a_pod_is_moved_on_a_node_that_does_not_read_it() -> Result<()> {
    let mut world = World::prepare_in(Mode::MirrorAndOnFailure).await?;
    world.allow_mirror().await?;
    *world.nodes.get("node-a")?.client.lock() = Client::Containerd;
    let hosts = world.sandbox.path("certs.d");
    world.cache.proxies[0]
        .command
        .arg("--containerd-hosts-dir")
        .arg(hosts);
    world.launch().await?;
    let image = world.publish("app:1", &Image::new("app")).await?;
    world.use_image("first", &image, "Ready").await?;
    let other = world.publish("other:1", &Image::new("other")).await?;
    run(&world.api, pod("past-the-mirror", "node-a", &[&other])).await?;
    world
        .doctor_finds(&["proxies: no proxy is ready on node-a", "pulls:"])
        .await?;

    world.upstream.stop();
    for (node, expected) in [
        ("node-a", world.cache.proxied(&image)),
        ("node-b", image.clone()),
    ] {
        run(&world.api, pod(node, node, &[&image])).await?;
        assert_eq!(
            world.api.get("Pod", node).await?["spec"]["containers"][0]["image"],
            expected
        );
    }
    Ok(())
}
