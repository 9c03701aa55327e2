//! The shipped alerts: their unit tests, their runbook, and a real Prometheus while things break.

use std::{collections::BTreeSet, fs};

use anyhow::{Result, ensure};
use kuik_core::ImageRef;
use kuik_tests::{
    Local,
    api::{items, text},
    cache::{ImageCache, point_webhook_at},
    controller::Controller,
    eventually,
    image::{Image, layer},
    objects::{object, pod, pod_spec, with, workload},
    sandbox::{self, Process, Sandbox},
    workspace,
};
use serde_json::{Value, json};

use crate::assert_mentions;

fn read(path: &str) -> Result<String> {
    Ok(fs::read_to_string(workspace().join(path))?)
}

#[tokio::test]
async fn each_alert_passes_a_test_of_its_own_and_has_a_runbook() -> Result<()> {
    let tests = workspace().join("deploy/alerts_test.yaml");
    let args = ["test", "rules", &tests.to_string_lossy()];
    assert_mentions(Sandbox::new()?.run("promtool", &args).await?, &["SUCCESS"]);

    let rules: Value = serde_yaml::from_str(&read("deploy/alerts.yaml")?)?;
    let mut alerts = items(&rules["groups"][0]["rules"]).to_vec();
    alerts.retain(|rule| rule["alert"].is_string());
    assert!(!alerts.is_empty());
    for rule in alerts {
        let name = text(&rule["alert"]);
        let expectation = format!("alertname=\"{name}\"");
        assert_mentions(read("deploy/alerts_test.yaml")?, &[&expectation]);
        assert_mentions(read("docs/alerts.md")?, &[&format!("\n### {name}\n")]);
        let link = format!("docs/alerts.md#{}", name.to_lowercase());
        assert_eq!(rule["annotations"]["runbook"], link);
        let url = format!("https://kuik.example/{link}");
        assert_eq!(rule["annotations"]["runbook_url"], url);
    }
    Ok(())
}

struct Prometheus {
    address: String,
    _process: Process,
}

impl Prometheus {
    /// It has the shipped rules, with half a second for each minute. Each target is a process, with
    /// the namespace and the container that the PodMonitor would label it with.
    fn start(sandbox: &Sandbox, targets: &[(&Controller, &str, &str)]) -> Result<Self> {
        let mut rules = read("deploy/alerts.yaml")?;
        for (written, minutes) in [("5m", 5), ("10m", 10), ("15m", 15), ("30m", 30), ("1h", 60)] {
            let short = format!("{}ms", minutes * 500);
            rules = rules.replace(&format!("for: {written}"), &format!("for: {short}"));
            rules = rules.replace(&format!("[{written}]"), &format!("[{short}]"));
        }
        let targets = targets.iter().map(|(process, namespace, container)| {
            let labels = json!({"namespace": namespace, "container": container});
            json!({"targets": [process.admin_address()], "labels": labels})
        });
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [sandbox.write("alerts.yaml", rules)?],
            "scrape_configs": [{"job_name": "kuik", "static_configs": Value::from_iter(targets)}],
        });
        let config = sandbox.write("prometheus.yaml", config.to_string())?;
        let address = sandbox.address()?;
        let mut command = sandbox.command("prometheus")?;
        command.args(["--config.file", &config, "--web.listen-address", &address]);
        command.arg("--storage.tsdb.path").arg(sandbox.path("tsdb"));
        Ok(Self {
            _process: sandbox.spawn("prometheus", &mut command)?,
            address,
        })
    }

    async fn query(&self, expression: &str) -> Result<Vec<Value>> {
        let request = sandbox::http().post(format!("http://{}/api/v1/query", self.address));
        let reply = request.form(&[("query", expression)]).send().await?;
        let reply: Value = reply.error_for_status()?.json().await?;
        Ok(items(&reply["data"]["result"]).into())
    }

    async fn firing(&self) -> Result<BTreeSet<String>> {
        let alerts = self.query("ALERTS{alertstate='firing'}").await?;
        let name = |alert: &Value| text(&alert["metric"]["alertname"]).into();
        Ok(alerts.iter().map(name).collect())
    }

    /// Waits until all of `alerts` fire, and does `meanwhile` all along.
    async fn until_firing(&self, alerts: &[&str], meanwhile: impl AsyncFn()) -> Result<()> {
        eventually(&format!("{alerts:?}"), async || {
            meanwhile().await;
            let firing = self.firing().await?;
            ensure!(
                alerts.iter().all(|name| firing.contains(*name)),
                "{firing:?}"
            );
            Ok(())
        })
        .await
    }

    /// Waits until the annotations of an alert have all of `parts`.
    async fn until_it_says(&self, alert: &str, parts: &[&str]) -> Result<()> {
        eventually(&format!("{alert} to say {parts:?}"), async || {
            let request = sandbox::http().get(format!("http://{}/api/v1/alerts", self.address));
            let reply: Value = request.send().await?.json().await?;
            let mut alerts = items(&reply["data"]["alerts"]).iter();
            let found = alerts.find(|found| found["labels"]["alertname"] == alert);
            let said = found.map(|found| found["annotations"].to_string());
            let said = said.unwrap_or_default();
            ensure!(parts.iter().all(|part| said.contains(part)), "{said}");
            Ok(())
        })
        .await
    }

    /// Waits for an answer to the dashboard's first question: `0` is yes, and `1` is no.
    async fn until_dashboard_says(&self, answer: Option<&str>) -> Result<()> {
        let dashboard: Value = serde_json::from_str(&read("deploy/dashboard.json")?)?;
        let panel = &dashboard["panels"][0];
        assert_eq!(panel["title"], "Would we survive an outage now?");
        eventually(&format!("the dashboard to say {answer:?}"), async || {
            let samples = self.query(text(&panel["targets"][0]["expr"])).await?;
            let found = samples.first().map(|sample| text(&sample["value"][1]));
            ensure!(found == answer, "it says {found:?}");
            Ok(())
        })
        .await
    }
}

/// Gives each of the three controllers something that needs the registry.
async fn add_work(local: &Local, image: &str) -> Result<()> {
    let api = &local.api;
    let web = workload("Deployment", "web", pod_spec(&[image]));
    api.create(with(web, "/spec/replicas", 3)).await?;
    let scanned = json!({"image": ImageRef::split(image).0, "interval": "2s"});
    api.create(object(
        "image.toolkit.fluxcd.io/v1",
        "ImageRepository",
        "web",
        scanned,
    ))
    .await?;

    let manifest = b"{apiVersion: v1, kind: ConfigMap, metadata: {name: synced}}";
    let package = Image::with_layers(vec![layer(&[("map.yaml", manifest)])]);
    let package = local.upstream.push("package:1", &package).await?;
    let binding = "create rolebinding sync --clusterrole=edit --serviceaccount=default:default";
    api.kubectl(&Vec::from_iter(binding.split(' '))).await?;
    let spec = json!({
        "clusterRefs": [{"kind": "ServiceAccount", "name": "default"}],
        "template": {"oci": {"repository": package}},
        "interval": "2s",
    });
    api.create(object(
        "config.porch.kpt.dev/v1alpha1",
        "RemoteRootSyncSet",
        "web",
        spec,
    ))
    .await?;
    api.reason("RemoteRootSyncSet", "web", "Ready").await?;
    api.until_cached(image).await.map(drop)
}

#[tokio::test]
async fn a_real_prometheus_is_silent_until_something_breaks() -> Result<()> {
    const CACHE: &str = "kuik-image-cache";

    let local = Local::start().await?;
    let api = &local.api;
    let mut cache = ImageCache::start(&local, &[], &["--upstream-check-interval=2s"]).await?;
    let others = local.install(&["tag-policy", "remote-sync"], 0).await?;
    let prometheus = Prometheus::start(
        &local.sandbox,
        &[
            (&cache.controller, CACHE, "controller"),
            (&cache.proxies[0], CACHE, "proxy"),
            (&cache.proxies[1], CACHE, "proxy"),
            (&others.controllers[0], "kuik-tag-policy", "controller"),
            (&others.controllers[1], "kuik-remote-sync", "controller"),
        ],
    )?;
    let content = Image::new("web");
    let image = local.upstream.push("web:1", &content).await?;
    add_work(&local, &image).await?;
    prometheus.until_dashboard_says(Some("0")).await?;
    eventually("a Deployment and its pods to count once", async || {
        let workloads = cache
            .controller
            .metric("kuik_image_cache_workloads", "cached");
        Ok(workloads.await? == 1.0 && prometheus.firing().await?.is_empty())
    })
    .await?;

    local.upstream.delete_digest("web", &content.digest).await?;
    point_webhook_at(api, &local.sandbox.address()?).await?;
    eventually("the webhook to be lost", async || {
        Ok(ImageCache::check_webhook(api).await.is_err())
    })
    .await?;
    api.create(pod("missed", "elsewhere", &[&image])).await?;
    let expected = ["KuikAdmissionsNotArriving", "KuikCacheHoldsLastCopy"];
    prometheus.until_firing(&expected, async || {}).await?;

    local.upstream.stop();
    let uncached = image.replace("web:1", "new:1");
    api.create(pod("new", "elsewhere", &[&uncached])).await?;
    let pull = async || {
        let request = sandbox::http().head(cache.url(&uncached, "manifests/1"));
        let _ = request.send().await;
    };
    let expected = [
        "KuikPackageUnavailable",
        "KuikProxyPullsFailing",
        "KuikTagScanStale",
        "KuikWorkloadsAtRisk",
    ];
    prometheus.until_firing(&expected, pull).await?;
    let down = format!("{} has been down since 20", local.upstream.host);
    for (alert, parts) in [
        ("KuikRegistryDown", &[&*down, "Not covered: 1."][..]),
        ("KuikOutageNotCovered", &[&down, "default/new"]),
        ("KuikWorkloadsAtRisk", &["default/new"]),
        ("KuikCacheHoldsLastCopy", &[&image]),
        ("KuikTagScanStale", &["default/web"]),
        ("KuikPackageUnavailable", &["default/web", "package:1"]),
    ] {
        prometheus.until_it_says(alert, parts).await?;
    }
    prometheus.until_dashboard_says(Some("1")).await?;

    cache.proxies.iter_mut().for_each(Controller::kill);
    let expected = ["KuikNodesWithoutProxy", "KuikProxiesAbsent"];
    prometheus.until_firing(&expected, async || {}).await?;
    prometheus
        .until_it_says(expected[0], &["node-a, node-b"])
        .await?;
    cache.controller.kill();
    let expected = ["KuikControllerAbsent", "KuikProxiesAbsent"];
    prometheus.until_firing(&expected, async || {}).await?;
    prometheus.until_dashboard_says(None).await
}

#[tokio::test]
async fn a_cron_job_and_its_pods_count_as_one_workload() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let cache = ImageCache::start(&local, &[], &[]).await?;
    let image = local.upstream.push("report:1", &Image::new("app")).await?;
    let never = "--schedule=0 0 30 2 *";
    api.kubectl(&["create", "cronjob", "report", never, "--image", &image])
        .await?;
    api.kubectl(&["create", "job", "now", "--from=cronjob/report"])
        .await?;
    let has_user = |object: &Value| object["status"]["usedBy"]["count"] == 1;
    api.until_image(&image, has_user).await?;
    eventually("one workload", async || {
        let workloads = cache
            .controller
            .metric("kuik_image_cache_workloads", "cached");
        Ok(workloads.await? == 1.0)
    })
    .await
    .map(drop)
}
