//! The image failover controller.

mod clean_up;
mod coverage;
mod fill;
mod following;
mod left_out;
mod registries;
mod withdrawals;

use anyhow::{Context, Result, ensure};
use kuik_tests::{
    Local,
    api::{condition, items, text},
    consistently,
    controller::Controller,
    eventually,
    front::{Auth, Fault, Front},
    image::{Image, host_arch},
    objects::{object, pod, pod_spec, pull_secret, with, workload},
};
use serde_json::{Value, json};

use crate::assert_mentions;

const SOURCE: &str = "AlternateImageSource";

/// A cluster with the controller, and two fronts before the mirror registry.
#[derive(derive_more::Deref)]
struct World {
    controller: Controller,
    second: Front,
    third: Front,
    #[deref]
    local: Local,
}

fn source(name: &str, lists: &[&[String]], settings: Value) -> Value {
    let lists: Vec<_> = lists
        .iter()
        .map(|list| json!({"equivalentRepositories": list}))
        .collect();
    object(
        "saffire.fairwinds.com/v1alpha1",
        SOURCE,
        name,
        with(settings, "/imageSourceReplacements", lists),
    )
}

fn image_of(pod: &Value) -> &str {
    text(&pod["spec"]["containers"][0]["image"])
}

impl World {
    async fn start(flags: &[&str]) -> Result<Self> {
        let local = Local::start().await?;
        let second = Front::new(&local.sandbox, &local.mirror)?;
        let third = Front::new(&local.sandbox, &local.mirror)?;
        let mut controller = local.prepare("image-failover").await?;
        controller.command.arg(format!(
            "{},{},{}",
            local.insecure_flag(),
            second.host,
            third.host
        ));
        controller.command.arg("--probe-interval=1s").args(flags);
        controller.start().await?;
        Ok(Self {
            controller,
            second,
            third,
            local,
        })
    }

    /// Pushes `path:1` to both registries, and gives the repository's three names.
    async fn publish(&self, path: &str) -> Result<[String; 3]> {
        for registry in [&self.upstream, &self.mirror] {
            registry
                .push(&format!("{path}:1"), &Image::new(path))
                .await?;
        }
        Ok([&self.upstream.host, &self.second.host, &self.third.host]
            .map(|host| format!("{host}/{path}")))
    }

    /// Waits until `count` pods whose names start with `prefix` run `image`.
    async fn running(&self, prefix: &str, count: usize, image: &str) -> Result<Vec<Value>> {
        eventually(&format!("{count} of {prefix} to run {image}"), async || {
            let mut pods = self.api.list("Pod").await?;
            let runs = |pod: &Value| {
                pod["status"]["phase"] == "Running"
                    && pod["status"]["containerStatuses"][0]["image"] == image
            };
            pods.retain(|pod| text(&pod["metadata"]["name"]).starts_with(prefix) && runs(pod));
            ensure!(pods.len() == count, "{} do", pods.len());
            Ok(pods)
        })
        .await
    }

    /// Waits until a source lists `count` switches, and gives them.
    async fn switches(&self, name: &str, count: usize) -> Result<Vec<Value>> {
        let listed = self
            .api
            .until(SOURCE, name, |source| {
                items(&source["status"]["switches"]).len() == count
            })
            .await?;
        Ok(items(&listed["status"]["switches"]).into())
    }

    /// Runs one pod of a Deployment, from the primary, on the first node.
    async fn deploy(&self, name: &str, image: &str) -> Result<()> {
        let always = with(
            pod_spec(&[image]),
            "/containers/0/imagePullPolicy",
            "Always",
        );
        self.api
            .create(workload("Deployment", name, always))
            .await?;
        self.running(name, 1, image).await.map(drop)
    }

    async fn scale(&self, name: &str, replicas: u32) -> Result<()> {
        self.api
            .patch("Deployment", name, json!({"spec": {"replicas": replicas}}))
            .await
            .map(drop)
    }

    /// Waits until a source's Blocked condition says all of `parts`.
    async fn blocked(&self, name: &str, parts: &[&str]) -> Result<()> {
        let says = |source: &Value| {
            parts
                .iter()
                .all(|part| text(&condition(source, "Blocked")["message"]).contains(part))
        };
        self.api.until(SOURCE, name, says).await.map(drop)
    }
}

#[tokio::test]
async fn every_kind_of_pod_runs_from_the_alternate_and_nothing_else_changes() -> Result<()> {
    let world = World::start(&[]).await?;
    let web = world.publish("web").await?;
    let admin = world.publish("web-admin").await?;
    let primary = format!("{}:1", web[0]);
    let alternate = format!("{}:1", web[1]);
    let healthy = format!("{}:1", web[2]);
    world
        .api
        .create(source("first", &[&web], json!({})))
        .await?;
    world
        .api
        .create(source(
            "second",
            &[&[web[0].clone(), web[2].clone()]],
            json!({}),
        ))
        .await?;
    world.deploy("deployment", &primary).await?;

    let before = world.running("deployment", 1, &primary).await?;
    world.upstream.stop();

    let spec = with(
        pod_spec(&[&primary]),
        "/containers/0/imagePullPolicy",
        "Always",
    );
    let bare = |name| {
        with(
            object("v1", "Pod", name, spec.clone()),
            "/spec/nodeName",
            "node-a",
        )
    };
    let owned = |name, api_version, kind| {
        with(
            bare(name),
            "/metadata/ownerReferences",
            json!([{
                "apiVersion": api_version,
                "kind": kind,
                "name": "gone",
                "uid": name,
                "controller": true,
            }]),
        )
    };
    let init = json!([{"name": "init", "image": primary, "imagePullPolicy": "Always"}]);
    let pinned = format!("{primary}@{}", Image::new("web").digest);
    // The node may hold this digest already, from the Deployment's pod.
    let two = pod(
        "two",
        "node-a",
        &[&healthy, &pinned, &format!("{}:1", admin[0])],
    );
    let two = with(two, "/spec/containers/1/imagePullPolicy", "Always");
    for object in [
        workload("StatefulSet", "stateful", spec.clone()),
        workload("DaemonSet", "daemon", spec.clone()),
        object(
            "batch/v1",
            "Job",
            "job",
            json!({"template": {"spec": with(spec.clone(), "/restartPolicy", "Never")}}),
        ),
        bare("bare"),
        owned("custom", "example.com/v1", "Widget"),
        with(
            pod("init", "node-a", &[&healthy]),
            "/spec/initContainers",
            init,
        ),
        with(two, "/metadata/annotations", json!({"kept": "yes"})),
    ] {
        world.api.create(object).await?;
    }
    world.scale("deployment", 3).await?;
    for (prefix, count) in [
        ("deployment", 2),
        ("stateful", 1),
        ("daemon", 2),
        ("job", 1),
        ("bare", 1),
        ("custom", 1),
    ] {
        world.running(prefix, count, &alternate).await?;
    }
    assert_eq!(
        world.running("init", 1, &healthy).await?[0]["spec"]["initContainers"][0]["image"],
        alternate
    );
    let two = world
        .api
        .until("Pod", "two", |pod| {
            pod["status"]["containerStatuses"][1]["ready"] == true
        })
        .await?;
    let expected = [
        healthy,
        pinned.replace(&web[0], &web[1]),
        format!("{}:1", admin[0]),
    ];
    assert_eq!(
        [0, 1, 2].map(|n| text(&two["spec"]["containers"][n]["image"]).to_owned()),
        expected
    );
    assert_eq!(two["metadata"]["annotations"]["kept"], "yes");

    assert_eq!(
        world.running("deployment", 1, &primary).await?,
        before,
        "the running pod is untouched"
    );
    for (kind, name, generation) in [
        ("Deployment", "deployment", 2),
        ("StatefulSet", "stateful", 1),
        ("DaemonSet", "daemon", 1),
    ] {
        assert_eq!(
            world.api.get(kind, name).await?["metadata"]["generation"],
            generation,
            "{kind}"
        );
    }
    let switches = world.switches("first", 8).await?;
    let deployment = switches
        .iter()
        .find(|switch| switch["target"]["name"] == "deployment")
        .context("the top owner")?;
    assert_eq!(
        deployment["target"]["type"],
        json!({"group": "apps", "kind": "Deployment"})
    );
    assert_eq!(
        [
            &deployment["oldImage"],
            &deployment["newImage"],
            &deployment["target"]["container"]
        ],
        [&*primary, &alternate, "c0"]
    );
    assert!(
        switches
            .iter()
            .any(|switch| switch["target"]["type"]["kind"] == "Widget")
    );
    world.switches("second", 0).await?;
    for name in ["bare", "first"] {
        assert_mentions(world.api.event(name, "ImageSwitched").await?, &[&web[1]]);
    }

    // A second owner keeps the garbage collector from removing the pod of one that is gone.
    let orphan = with(
        owned("orphan", "apps/v1", "ReplicaSet"),
        "/metadata/ownerReferences",
        {
            let keeper = world.api.get("Pod", "bare").await?["metadata"]["uid"].clone();
            json!([
                {
                    "apiVersion": "apps/v1",
                    "kind": "ReplicaSet",
                    "name": "gone",
                    "uid": "1",
                    "controller": true,
                },
                {"apiVersion": "v1", "kind": "Pod", "name": "bare", "uid": keeper},
            ])
        },
    );
    world.api.create(orphan).await?;
    world.running("orphan", 1, &alternate).await.map(drop)
}

#[tokio::test]
async fn alternates_are_probed_in_order_until_one_recovers() -> Result<()> {
    let world = World::start(&[]).await?;
    let web = world.publish("web").await?;
    let other = world.publish("other").await?;
    let private = world.publish("private").await?;
    world
        .api
        .create(source("all", &[&web, &other, &private[..2]], json!({})))
        .await?;
    world
        .api
        .create(pod("typo", "node-a", &[&format!("{}:typo", web[0])]))
        .await?;
    assert_mentions(
        world.api.event("typo", "NoAlternate").await?,
        &["mistyped", &web[1], &web[2]],
    );
    world.api.delete("Pod", "typo").await?;

    world.upstream.stop();
    world.second.when(|_| Fault::status(503));
    world
        .api
        .create(pod("third", "node-a", &[&format!("{}:1", web[0])]))
        .await?;
    world.running("third", 1, &format!("{}:1", web[2])).await?;

    world.third.when(|_| Fault::status(502));
    let created = world
        .api
        .create(pod("down", "node-a", &[&format!("{}:1", other[0])]))
        .await?;
    world
        .blocked("all", &[&other[1], "503", &other[2], "502"])
        .await?;
    assert_mentions(
        world.api.event("all", "NoAlternate").await?,
        &["cannot be moved"],
    );
    assert_eq!(world.api.get("Pod", "down").await?["spec"], created["spec"]);
    world.switches("all", 1).await?;
    world.third.when(|_| None);
    world.running("down", 1, &format!("{}:1", other[2])).await?;
    world
        .api
        .until(SOURCE, "all", |source| {
            condition(source, "Blocked").is_null()
        })
        .await?;

    world.second.when(|_| None);
    world.second.require(Auth::token("right"));
    world
        .api
        .create(pull_secret("login", &world.second.host, "right"))
        .await?;
    let image = format!("{}:1", private[0]);
    world
        .api
        .create(with(
            pod("with-secret", "node-a", &[&image]),
            "/spec/imagePullSecrets",
            json!([{"name": "login"}]),
        ))
        .await?;
    world
        .running("with-secret", 1, &format!("{}:1", private[1]))
        .await?;
    world
        .api
        .create(pod("without", "node-a", &[&image]))
        .await?;
    assert_mentions(
        world.api.event("without", "NoAlternate").await?,
        &[&format!(
            "no pull secret that {} accepts",
            world.second.host
        )],
    );
    world
        .api
        .patch(SOURCE, "all", json!({"spec": {"skipProbe": true}}))
        .await?;
    world
        .running("without", 1, &format!("{}:1", private[1]))
        .await
        .map(drop)
}

#[tokio::test]
async fn other_content_is_refused_and_a_partial_copy_is_taken() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let forged = world.publish("forged").await?;
    let partial = world.publish("partial").await?;
    world
        .mirror
        .push("forged:1", &Image::new("something else"))
        .await?;
    world
        .upstream
        .push("partial:1", &Image::multi_platform("partial"))
        .await?;
    world
        .mirror
        .push(
            "partial:1",
            &Image::index(vec![Image::for_platform(
                "partial",
                &format!("linux/{}", host_arch()),
            )]),
        )
        .await?;
    world
        .api
        .create(source("all", &[&forged[..2], &partial[..2]], json!({})))
        .await?;
    world.deploy("forged", &format!("{}:1", forged[0])).await?;
    world
        .deploy("partial", &format!("{}:1", partial[0]))
        .await?;

    // A check from before a pod had its node knows no platform, and so refuses the partial copy too.
    let is_checked = |source: &Value| {
        let status = &source["status"];
        let indexes = status["indexes"].as_object();
        indexes.is_some_and(|indexes| indexes.len() == 2) && items(&status["uncovered"]).len() == 1
    };
    let checked = world.api.until(SOURCE, "all", is_checked).await?;
    assert_eq!(condition(&checked, "Covered")["status"], "False");
    assert_mentions(
        &checked["status"]["uncovered"][0],
        &[&forged[0], "other content"],
    );

    world.upstream.stop();
    world.controller.restart().await?;
    world.scale("forged", 2).await?;
    world.scale("partial", 2).await?;
    world
        .running("partial", 1, &format!("{}:1", partial[1]))
        .await?;
    world.blocked("all", &[&forged[1], "other content"]).await?;
    world.nodes.add("foreign", "s390x").await?;
    world
        .api
        .create(pod("foreign", "foreign", &[&format!("{}:1", partial[0])]))
        .await?;
    assert_mentions(
        world.api.event("foreign", "NoAlternate").await?,
        &["nothing for linux/s390x"],
    );
    world
        .api
        .patch(
            SOURCE,
            "all",
            json!({"spec": {"allowDifferentContent": true}}),
        )
        .await?;
    world
        .running("forged", 1, &format!("{}:1", forged[1]))
        .await
        .map(drop)
}

#[tokio::test]
async fn a_target_backs_off_alone_and_across_a_restart() -> Result<()> {
    let mut world = World::start(&["--switch-backoff=12s"]).await?;
    let web = world.publish("web").await?;
    let [primary, second, third] = web.each_ref().map(|repo| format!("{repo}:1"));
    world.api.create(source("web", &[&web], json!({}))).await?;
    world.upstream.stop();
    world.nodes.get("node-a")?.block(&world.second.host);
    world
        .api
        .create(pod("walled", "node-a", &[&primary]))
        .await?;
    world
        .api
        .until("Pod", "walled", |pod| image_of(pod) == second)
        .await?;
    world.controller.start().await?;

    // This node reports the old failure, and then nothing more.
    let slow = world
        .api
        .create(pod("slow", "elsewhere", &[&primary]))
        .await?;
    let waiting = json!({"waiting": {"reason": "ErrImagePull", "message": "timeout"}});
    let status = json!([{
        "name": "c0",
        "image": image_of(&slow),
        "imageID": "",
        "ready": false,
        "restartCount": 0,
        "state": waiting,
    }]);
    world
        .api
        .patch(
            "Pod",
            "default/slow/status",
            json!({"status": {"containerStatuses": status}}),
        )
        .await?;
    world.api.create(pod("free", "node-b", &[&primary])).await?;
    world.running("free", 1, &second).await?;
    world.running("walled", 1, &third).await?;

    let switches = world.switches("web", 4).await?;
    let times: Vec<jiff::Timestamp> = switches
        .iter()
        .filter(|switch| switch["target"]["name"] == "walled")
        .filter_map(|switch| text(&switch["time"]).parse().ok())
        .collect();
    assert!(
        times[1].duration_since(times[0]).as_secs() >= 12,
        "{times:?}"
    );
    consistently(8, "a stale status moves nothing", async || {
        Ok(image_of(&world.api.get("Pod", "slow").await?) == second)
    })
    .await
}

#[tokio::test]
async fn templates_are_switched_and_switched_back_unless_edited() -> Result<()> {
    let world = World::start(&["--switch-backoff=1s"]).await?;
    let web = world.publish("web").await?;
    let [primary, alternate, edited] = web.each_ref().map(|repo| format!("{repo}:1"));
    world
        .api
        .create(source(
            "web",
            &[&web[..2]],
            json!({"strategy": "Workload", "switchBackAfter": "2s"}),
        ))
        .await?;
    world.upstream.stop();
    let spec = pod_spec(&[&primary]);
    let job = json!({"template": {"spec": with(spec.clone(), "/restartPolicy", "Never")}});
    for object in [
        with(
            workload("Deployment", "deployment", spec.clone()),
            "/spec/replicas",
            2,
        ),
        with(
            workload("StatefulSet", "stateful", spec.clone()),
            "/spec/replicas",
            2,
        ),
        workload("DaemonSet", "daemon", spec),
        object(
            "batch/v1",
            "CronJob",
            "cron",
            json!({"schedule": "0 0 29 2 *", "jobTemplate": {"spec": job}}),
        ),
        object("batch/v1", "Job", "job", job),
    ] {
        world.api.create(object).await?;
    }
    world
        .api
        .kubectl(&["create", "job", "cron-now", "--from=cronjob/cron"])
        .await?;
    let template_is = async |kind, name, image: &str| {
        let is = |object: &Value| {
            [&object["spec"], &object["spec"]["jobTemplate"]["spec"]]
                .iter()
                .any(|spec| image_of(&spec["template"]) == image)
        };
        world.api.until(kind, name, is).await
    };
    let kinds = [
        ("Deployment", "deployment"),
        ("StatefulSet", "stateful"),
        ("CronJob", "cron"),
        ("DaemonSet", "daemon"),
    ];
    for ((kind, name), count) in kinds.into_iter().zip([2, 2, 1, 2]) {
        template_is(kind, name, &alternate).await?;
        world.running(name, count, &alternate).await?;
    }
    world.running("job", 1, &alternate).await?;
    world.switches("web", 5).await?;

    world
        .api
        .kubectl(&["set", "image", "daemonset/daemon", &format!("c0={edited}")])
        .await?;
    world.upstream.resume().await?;
    for (kind, name) in &kinds[..3] {
        assert!(template_is(kind, name, &primary).await?["metadata"]["labels"].is_null());
    }
    world
        .api
        .until("DaemonSet", "daemon", |object| {
            object["metadata"]["labels"].is_null()
        })
        .await?;
    template_is("DaemonSet", "daemon", &edited).await?;
    world.switches("web", 8).await.map(drop)
}

#[tokio::test]
async fn bad_lists_are_reported_while_a_cluster_wide_prefix_works() -> Result<()> {
    let world = World::start(&[]).await?;
    let web = world.publish("team/web").await?;
    // The alternate's image states no platform, like one that `crane append` began.
    let layer = world
        .sandbox
        .write("layer.tgz", kuik_tests::image::layer(&[("file", b"text")]))?;
    world
        .sandbox
        .run(
            "crane",
            &[
                "append",
                "-f",
                &layer,
                "-t",
                &format!("{}/team/web:1", world.mirror.host),
            ],
        )
        .await?;
    for (name, list, why) in [
        ("single", vec![web[0].clone()], "needs 2 to"),
        (
            "twice",
            vec!["nginx".into(), "docker.io/library/nginx".into()],
            "duplicate",
        ),
        (
            "invalid",
            vec![web[0].clone(), "Not Valid".into()],
            "not a repository",
        ),
    ] {
        world.api.create(source(name, &[&list], json!({}))).await?;
        assert_mentions(
            world.api.reason(SOURCE, name, "InvalidSpec").await?,
            &["imageSourceReplacements[0]", why],
        );
    }
    let prefixes = [&world.upstream.host, &world.third.host].map(|host| format!("{host}/*"));
    let cluster_wide = with(
        source("everywhere", &[&prefixes], json!({})),
        "/apiVersion",
        "failover.kuik.dev/v1alpha1",
    );
    world
        .api
        .create(with(cluster_wide, "/kind", "ClusterAlternateImageSource"))
        .await?;
    world.api.namespace("other").await?;
    world
        .api
        .create(with(
            source("own", &[&web[..2]], json!({})),
            "/metadata/namespace",
            "other",
        ))
        .await?;
    world.upstream.stop();

    let failing = pod("web", "node-a", &[&format!("{}:1", web[0])]);
    world.api.create(failing.clone()).await?;
    world
        .api
        .create(with(failing, "/metadata/namespace", "other"))
        .await?;
    assert_eq!(
        image_of(&world.api.phase("Pod", "web", "Running").await?),
        format!("{}:1", web[2])
    );
    assert_eq!(
        image_of(&world.api.phase("Pod", "other/web", "Running").await?),
        format!("{}:1", web[1])
    );
    let lists_it =
        |source: &Value| source["status"]["switches"][0]["target"]["namespace"] == "default";
    world
        .api
        .until("ClusterAlternateImageSource", "everywhere", lists_it)
        .await
        .map(drop)
}
