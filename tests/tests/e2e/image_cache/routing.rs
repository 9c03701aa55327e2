//! Which pods are rewritten, and how those that fail to pull are moved.

use anyhow::{Result, ensure};
use kuik_core::rewrite::POLICY_LABEL;
use kuik_tests::{
    api::text,
    cache::point_webhook_at,
    consistently,
    controller::withhold,
    eventually,
    image::Image,
    objects::{pod, pod_spec, with, workload},
    sandbox::{self, Signal},
};
use serde_json::{Value, json};

use super::World;
use crate::assert_mentions;

fn image_of(pod: &Value) -> &str {
    text(&pod["spec"]["containers"][0]["image"])
}

fn in_namespace(object: Value, namespace: &str) -> Value {
    with(object, "/metadata/namespace", namespace)
}

impl World {
    /// Publishes an image, and waits until it is cached.
    async fn cached(&self, name: &str) -> Result<String> {
        let image = self
            .publish(&format!("{name}:1"), &Image::new(name))
            .await?;
        self.retain(name, &image).await?;
        self.api.phase("CachedImage", name, "Ready").await?;
        Ok(image)
    }

    /// Whether admission would rewrite a pod.
    async fn rewrites(&self, pod: &Value) -> Result<bool> {
        Ok(image_of(&self.api.dry_run(pod).await?) != image_of(pod))
    }

    /// Waits until a pod's container is up, and gives the pod.
    async fn started(&self, name: &str) -> Result<Value> {
        self.api
            .until("Pod", name, |pod| {
                pod["status"]["containerStatuses"][0]["ready"] == true
            })
            .await
    }

    /// Fails if a pod that cannot pull is given another name.
    async fn stays_stuck(&self, name: &str, image: &str) -> Result<()> {
        let is_failing = |pod: &Value| {
            pod["status"]["containerStatuses"][0]["state"]["waiting"]["message"].is_string()
        };
        self.api.until("Pod", name, is_failing).await?;
        consistently(3, "it is not moved", async || {
            Ok(image_of(&self.api.get("Pod", name).await?) == image)
        })
        .await
    }
}

#[tokio::test]
async fn what_a_node_needs_and_kube_system_are_rescued_but_never_rewritten_at_admission()
-> Result<()> {
    let world = World::start(&["--protect-kube-system"]).await?;
    let api = &world.api;
    api.until("ServiceAccount", "kube-system/default", |_| true)
        .await?;
    let publish = async |name: &str| world.publish(&format!("{name}:1"), &Image::new(name)).await;
    let dns = publish("dns").await?;
    let csi = publish("csi").await?;
    let cni = publish("cni").await?;

    let of_kube_system = |name, node| in_namespace(pod(name, node, &[&dns]), "kube-system");
    let critical = |name, node| {
        with(
            pod(name, node, &[&csi]),
            "/spec/priorityClassName",
            "system-node-critical",
        )
    };
    assert_eq!(
        image_of(&api.create(of_kube_system("dns-1", "node-a")).await?),
        dns
    );
    assert_eq!(
        image_of(&api.create(critical("csi-1", "node-a")).await?),
        csi
    );
    let spec = with(pod_spec(&[&cni]), "/hostNetwork", true);
    api.create(workload("DaemonSet", "cni", spec)).await?;
    api.until("DaemonSet", "cni", |daemons| {
        daemons["status"]["numberReady"] == 2
    })
    .await?;
    assert_eq!(
        api.list("Pod")
            .await?
            .iter()
            .filter(|pod| image_of(pod) == cni)
            .count(),
        2
    );
    for image in [&dns, &csi, &cni] {
        api.until_cached(image).await?;
    }
    assert_mentions(
        api.kuik(&["audit", "--no-probe", "-n", "kube-system"])
            .await?
            .success()?,
        &["1 cached"],
    );

    world.upstream.stop();
    assert_eq!(
        image_of(&api.create(of_kube_system("dns-2", "node-b")).await?),
        dns
    );
    assert_eq!(
        image_of(&api.create(critical("csi-2", "node-b")).await?),
        csi
    );
    assert_eq!(
        image_of(&world.started("kube-system/dns-2").await?),
        world.cache.proxied(&dns)
    );
    assert_eq!(
        image_of(&world.started("csi-2").await?),
        world.cache.proxied(&csi)
    );
    assert_mentions(
        api.event("csi-2", "MovedToCache").await?,
        &["node-b", "it is cached"],
    );
    Ok(())
}

#[tokio::test]
async fn windows_pods_operators_and_namespaces_that_opt_out_are_left_alone() -> Result<()> {
    let world = World::start(&["--ignore-namespaces=legacy", "--restore-delay=1s"]).await?;
    let api = &world.api;
    let image = world.cached("app").await?;
    for namespace in ["legacy", "shy"] {
        api.namespace(namespace).await?;
    }
    api.until("ServiceAccount", "kube-system/default", |_| true)
        .await?;
    let plain = |name| pod(name, "node-a", &[&image]);
    assert!(world.rewrites(&in_namespace(plain("any"), "shy")).await?);
    assert!(
        !world
            .rewrites(&with(plain("any"), "/spec/os/name", "windows"))
            .await?
    );
    assert!(
        !world
            .rewrites(&with(
                plain("any"),
                "/spec/nodeSelector",
                json!({"kubernetes.io/os": "windows"})
            ))
            .await?
    );

    // A namespace's label counts for the workloads that are there already.
    let own = world.publish("own:1", &Image::new("own")).await?;
    api.create(in_namespace(
        with(
            workload("Deployment", "own", pod_spec(&[&own])),
            "/spec/replicas",
            0,
        ),
        "shy",
    ))
    .await?;
    api.until_cached(&own).await?;
    api.patch(
        "Namespace",
        "shy",
        json!({"metadata": {"labels": {POLICY_LABEL: "ignore"}}}),
    )
    .await?;
    api.until_image(&own, |object| object["spec"]["expiresAt"].is_string())
        .await?;

    world.upstream.stop();
    let left_alone = [
        (
            "database",
            with(
                plain("database"),
                "/metadata/labels",
                json!({"cnpg.io/cluster": "shop"}),
            ),
        ),
        ("legacy/old", in_namespace(plain("old"), "legacy")),
        ("shy/quiet", in_namespace(plain("quiet"), "shy")),
        ("kube-system/dns", in_namespace(plain("dns"), "kube-system")),
    ];
    for (_, pod) in &left_alone {
        api.create(pod.clone()).await?;
    }
    futures::future::try_join_all(
        left_alone
            .iter()
            .map(|(name, _)| world.stays_stuck(name, &image)),
    )
    .await
    .map(drop)
}

#[tokio::test]
async fn nothing_is_rewritten_for_a_node_without_a_proxy_and_nothing_at_all_without_any()
-> Result<()> {
    let mut world = World::start(&[]).await?;
    let image = world.cached("app").await?;
    let on = |node| pod("any", node, &[&image]);
    world.cache.proxies[1].stop().await?;
    eventually("node-b to be spared", async || {
        Ok(!world.rewrites(&on("node-b")).await?)
    })
    .await?;
    assert!(world.rewrites(&on("node-a")).await? && world.rewrites(&on("")).await?);
    world.cache.proxies[0].stop().await?;
    eventually("every pod to be spared", async || {
        Ok(!world.rewrites(&on("")).await?)
    })
    .await
    .map(drop)
}

#[tokio::test]
async fn a_container_that_has_run_is_restored_from_a_proxy_that_is_ready_and_yet_unusable()
-> Result<()> {
    let world = World::start(&["--restore-delay=1s"]).await?;
    let image = world.cached("app").await?;
    world
        .api
        .create(with(
            pod("web", "node-a", &[&image]),
            "/spec/containers/0/imagePullPolicy",
            "Always",
        ))
        .await?;
    assert_eq!(
        image_of(&world.started("web").await?),
        world.cache.proxied(&image)
    );

    let node = world.nodes.get("node-a")?;
    node.block("localhost:");
    node.restart_containers();
    assert_mentions(
        world.api.event("web", "OriginalImageRestored").await?,
        &["yet the node cannot pull"],
    );
    let restarted = world
        .api
        .until("Pod", "web", |pod| {
            pod["status"]["containerStatuses"][0]["restartCount"] == 1
        })
        .await?;
    assert_eq!(image_of(&restarted), image);
    Ok(())
}

#[tokio::test]
async fn an_old_failure_does_not_move_a_pod_whose_pull_is_under_way() -> Result<()> {
    let mut world = World::start(&["--restore-delay=1s"]).await?;
    let image = world.cached("app").await?;
    let released = world.front.hold("/blobs/");
    world.cache.proxies[1].stop().await?;
    world
        .api
        .create(pod("web", "node-b", &[&world.cache.proxied(&image)]))
        .await?;
    world.api.event("web", "OriginalImageRestored").await?;

    // The proxy's name is now the better one, and the node still reports the failure from before
    // the move.
    world.cache.proxies[1].start().await?;
    world.stays_stuck("web", &image).await?;
    released.cancel();
    let started = world.started("web").await?;
    assert_eq!(image_of(&started), image);
    assert_eq!(started["status"]["containerStatuses"][0]["restartCount"], 0);
    Ok(())
}

#[tokio::test]
async fn a_retry_through_the_proxy_that_outlasts_the_restore_delay_is_not_interrupted() -> Result<()>
{
    let world = World::start(&["--restore-delay=1s"]).await?;
    let image = world.cached("app").await?;
    let released = world.nodes.get("node-a")?.fail_once_and_slow_down();
    world.api.create(pod("web", "node-a", &[&image])).await?;
    world
        .stays_stuck("web", &world.cache.proxied(&image))
        .await?;
    released.cancel();
    assert_eq!(world.started("web").await?["metadata"]["generation"], 1);
    Ok(())
}

#[tokio::test]
async fn a_pod_that_the_webhook_missed_is_rescued_once_the_cache_is_back() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let image = world.cached("app").await?;
    world.upstream.stop();
    world.cache.controller.stop().await?;
    assert_eq!(
        image_of(&world.api.create(pod("web", "node-a", &[&image])).await?),
        image
    );
    world.stays_stuck("web", &image).await?;
    world.cache.controller.start().await?;
    assert_eq!(
        image_of(&world.started("web").await?),
        world.cache.proxied(&image)
    );
    assert_eq!(
        world
            .cache
            .controller
            .metric("kuik_image_cache_moves_total", "proxy")
            .await?,
        1.0
    );
    assert_mentions(
        world.api.kuik(&["why", "web"]).await?.success()?,
        &["since the node cannot pull it", "MovedToCache"],
    );
    Ok(())
}

#[tokio::test]
async fn on_failure_one_rescue_spares_later_pods_their_failed_pull() -> Result<()> {
    let world = World::start(&["--rewrite-policy=OnFailure"]).await?;
    let first = world.cached("first").await?;
    let second = world.cached("second").await?;
    let uncached = pod(
        "any",
        "node-a",
        &[&format!("{}/uncached:1", world.front.host)],
    );
    assert!(!world.rewrites(&pod("any", "node-a", &[&second])).await?);

    world.upstream.stop();
    assert_eq!(
        image_of(&world.api.create(pod("web", "node-a", &[&first])).await?),
        first
    );
    world.started("web").await?;
    assert!(world.rewrites(&pod("any", "node-a", &[&second])).await?);
    assert!(!world.rewrites(&uncached).await?);
    Ok(())
}

#[tokio::test]
async fn a_router_follows_the_controllers_flags_and_certificate_and_passes_transfers_on()
-> Result<()> {
    let mut world = World::start(&["--ignore-images=:dev$", "--webhook-cert-lifetime=15s"]).await?;
    let router = world.cache.add_router(&world.local).await?;
    point_webhook_at(&world.api, &router.host).await?;
    let image = world.cached("app").await?;
    let plain = pod("any", "node-a", &[&image]);
    let filtered = pod("any", "node-a", &[&image.replace("app:1", "app:dev")]);
    assert!(!world.rewrites(&filtered).await?);
    consistently(
        16,
        "it admits past the first certificate's end",
        async || world.rewrites(&plain).await,
    )
    .await?;

    let directory = world.sandbox.path("export").display().to_string();
    assert_mentions(
        world.api.kuik(&["export", &directory]).await?.success()?,
        &[&image],
    );
    world
        .api
        .kuik(&["import", &directory, "--wait"])
        .await?
        .success()?;

    world
        .cache
        .controller
        .command
        .arg("--ignore-images=/app:1$");
    world.cache.controller.start().await?;
    eventually("the new filter", async || {
        Ok(!world.rewrites(&plain).await?)
    })
    .await?;
    world.cache.controller.stop().await?;
    let refused = world.api.kuik(&["export", &directory]).await?;
    assert_mentions(
        refused.stderr,
        &["no controller of the image cache is ready"],
    );
    Ok(())
}

#[tokio::test]
async fn a_router_takes_the_repair_over_from_a_controller_that_hangs() -> Result<()> {
    let mut world = World::start(&["--restore-delay=1s"]).await?;
    let router = world.cache.add_router(&world.local).await?;
    point_webhook_at(&world.api, &router.host).await?;
    let image = world.cached("app").await?;
    assert_eq!(
        router
            .process
            .metric("kuik_image_cache_router_leader", "")
            .await?,
        0.0
    );
    world.cache.controller.process()?.signal(Signal::STOP)?;
    world.nodes.get("node-a")?.block("localhost:");
    let admitted = world.api.create(pod("web", "node-a", &[&image])).await?;
    assert_eq!(image_of(&admitted), world.cache.proxied(&image));
    assert_eq!(image_of(&world.started("web").await?), image);
    Ok(())
}

#[tokio::test]
async fn a_missing_permission_is_named_and_routing_works_once_it_is_given() -> Result<()> {
    let mut world = World::prepare().await?;
    let api = world.api.clone();
    let role = withhold(&api, "kuik-image-cache", "namespaces").await?;
    world.cache.controller.spawn()?;
    world.cache.controller.unready_for("namespaces").await?;
    api.patch("ClusterRole", "kuik-image-cache", role).await?;
    world.cache.controller.ready().await?;

    world.launch().await?;
    let image = world.cached("app").await?;
    world.upstream.stop();
    api.create(pod("web", "node-a", &[&image])).await?;
    world.started("web").await.map(drop)
}

#[tokio::test]
async fn every_server_answers_on_both_ip_families_by_default() -> Result<()> {
    let world = World::prepare().await?;
    for binary in kuik_tests::CONTROLLERS.map(|name| format!("kuik-{name}")) {
        let help = world
            .sandbox
            .run(&binary, &["controller", "--help"])
            .await?;
        ensure!(
            help.contains("[default: [::]:8080]") && !help.contains("0.0.0.0"),
            "{binary}: {help}"
        );
    }

    let port = world.sandbox.port()?;
    let mut command = world.sandbox.command("kuik-image-failover")?;
    command.args([
        "controller",
        &format!("--admin-addr=[::]:{port}"),
        "--kubeconfig",
        &world.api.kubeconfig,
    ]);
    let _running = world.sandbox.spawn("kuik-image-failover", &mut command)?;
    // On a machine without IPv6, what is shown is that the same address falls back to IPv4.
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let hosts: &[&str] = if has_ipv6 {
        &["127.0.0.1", "[::1]"]
    } else {
        &["127.0.0.1"]
    };
    for host in hosts {
        let url = format!("http://{host}:{port}/healthz");
        eventually(&url, async || {
            Ok(sandbox::http()
                .get(&url)
                .send()
                .await?
                .status()
                .is_success())
        })
        .await?;
    }
    Ok(())
}
