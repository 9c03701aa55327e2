//! Remote sync's group: a package of 500 objects, applied to one target and to fifty, the
//! largest packages that the limits allow, and many small resources.
//!
//! The objects are ConfigMaps of 500 bytes, and the fifty targets are one API server under fifty names. The
//! largest packages go to two waves. The second holds one of 60 MB, while the first is offered two more of
//! that size and one of many small maps, which its API server refuses.

mod many;

use std::time::Duration;

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use kuik_tests::{
    Local,
    api::{Api, condition, items},
    control_plane::ControlPlane,
    controller::Controller,
    eventually, eventually_within,
    front::Front,
    image::{Image, layer, noise},
    objects::{object, secret, with},
};
use serde_json::{Value, json};

use super::{
    report::Report,
    row::Row,
    timing::{RUNS, race},
};

const OBJECTS: usize = 500;
const FLEET: usize = 50;
const KIND: &str = "RemoteRootSyncSet";
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// The memory limit in `kustomize/base/remote-sync/controller.yaml`.
const SHIPPED_LIMIT_MIB: f64 = 512.0;

struct Bench<'a> {
    local: &'a Local,
    /// Every target is this one API server, under another name.
    target: Api,
    /// The registry of the packages.
    front: Front,
    controller: Controller,
}

pub async fn run(local: &Local, report: &mut Report) -> Result<()> {
    let target = ControlPlane::api_only(&local.sandbox).await?;
    let front = Front::new(&local.sandbox, &local.upstream)?;
    let mut controller = local.prepare("remote-sync").await?;
    controller
        .command
        .arg(format!("--insecure-registries={}", front.host));
    controller.start().await?;

    let kubeconfig = target.kubeconfig(&target.token, "default").to_string();
    for n in 0..FLEET {
        let secret = secret(&format!("target-{n}"), json!({"value": kubeconfig}));
        local
            .api
            .create(with(secret, "/metadata/labels/site", format!("site-{n}")))
            .await?;
    }
    let mut bench = Bench {
        local,
        target: target.api.clone(),
        front,
        controller,
    };
    report.push(bench.speed().await?);
    report.push(bench.at_rest().await?);
    report.push(bench.fleet_memory().await?);
    report.push(bench.largest_packages().await?);
    drop(bench);
    report.extend(many::run().await?);
    Ok(())
}

/// ConfigMaps whose names start with `prefix`, as one YAML file.
fn manifests(prefix: &str, count: usize) -> String {
    let mut yaml = String::new();
    for n in 0..count {
        let map = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": format!("{prefix}-{n}")},
            "data": {"value": "x".repeat(500)},
        });
        yaml += &format!("---\n{map}\n");
    }
    yaml
}

fn is_ready(resource: &Value) -> bool {
    condition(resource, "Ready")["status"] == "True"
}

impl Bench<'_> {
    async fn publish(&self, name: &str) -> Result<()> {
        self.push(name, &[manifests(name, OBJECTS)]).await
    }

    /// Pushes a package of these files.
    async fn push(&self, name: &str, texts: &[String]) -> Result<()> {
        let paths: Vec<_> = (0..texts.len()).map(|n| format!("{n}.yaml")).collect();
        let files: Vec<_> = paths
            .iter()
            .zip(texts)
            .map(|(path, text)| (path.as_str(), text.as_bytes()))
            .collect();
        let package = Image::with_layers(vec![layer(&files)]);
        self.local
            .upstream
            .push(&format!("{name}:v1"), &package)
            .await?;
        Ok(())
    }

    /// Creates a resource that applies the package of its name. `${site}` differs for each target.
    async fn create(&self, name: &str, targets: usize, interval: &str) -> Result<()> {
        let clusters: Vec<_> = (0..targets)
            .map(|n| json!({"kind": "Secret", "name": format!("target-{n}")}))
            .collect();
        self.create_for(name, &clusters, interval).await
    }

    async fn create_for(&self, name: &str, clusters: &[Value], interval: &str) -> Result<()> {
        let spec = json!({
            "clusterRefs": clusters,
            "template": {"oci": {"repository": format!("{}/{name}:v1", self.front.host)}},
            "interval": interval,
            "timeout": "20m",
            "values": [{"name": "site", "targetLabel": "site"}],
        });
        let resource = object("config.porch.kpt.dev/v1alpha1", KIND, name, spec);
        self.local.api.create(resource).await?;
        Ok(())
    }

    /// Each run creates new objects. Ours is timed from the resource's creation to Ready, the pull
    /// included.
    async fn speed(&self) -> Result<Row> {
        for run in 1..=RUNS + 1 {
            self.publish(&format!("ours-{run}")).await?;
        }
        let mut resources = self.local.api.watch(KIND).await?;
        let mut our_run = 0;
        let ours = async || {
            our_run += 1;
            let name = format!("ours-{our_run}");
            self.create(&name, 1, "1h").await?;
            resources
                .until(|resource| resource["metadata"]["name"] == name && is_ready(resource))
                .await
        };
        let mut peer_run = 0;
        let kubectl = async || {
            peer_run += 1;
            let yaml = manifests(&format!("theirs-{peer_run}"), OBJECTS);
            let file = self.local.sandbox.write("all.yaml", yaml)?;
            self.target
                .kubectl(&["apply", "--server-side", "-f", &file])
                .await
        };
        let rates = race(ours, kubectl).await?.rate_of(OBJECTS as f64);
        let name = "sync: 500 objects with their dry run, 16 at once, beside kubectl apply --server-side, 1 at once";
        Ok(Row::at_least(name, rates, "obj/s", 1.5))
    }

    async fn at_rest(&self) -> Result<Row> {
        self.publish("quiet").await?;
        self.create("quiet", 1, "1s").await?;
        self.local.api.reason(KIND, "quiet", "Ready").await?;
        let passes = async || {
            self.controller
                .metric("kuik_remote_sync_target_passes_total", "ok")
                .await
        };

        let objects_before = self.target.list("ConfigMap").await?;
        let downloads_before = self.front.seen("/blobs/").len();
        let passes_before = passes().await?;
        eventually("three more passes", async || {
            Ok(passes().await? >= passes_before + 3.0)
        })
        .await?;

        let objects = self.target.list("ConfigMap").await?;
        let changed = objects
            .iter()
            .zip(&objects_before)
            .filter(|(after, before)| after != before)
            .count();
        let downloads = self.front.seen("/blobs/").len() - downloads_before;
        let name = "sync: downloads and changed objects in passes at rest";
        Ok(Row::limit(name, (changed + downloads) as f64, "", 0.0))
    }

    /// The peak is that of a new process.
    async fn fleet_memory(&mut self) -> Result<Row> {
        let api = &self.local.api;
        self.push("fleet", &[manifests("fleet-${site}", OBJECTS)])
            .await?;
        api.kubectl(&["delete", KIND, "--all"]).await?;
        self.controller.start().await?;
        self.create("fleet", FLEET, "1h").await?;
        let is_rolled_out = async || {
            let resource = api.get(KIND, "fleet").await?;
            Ok(items(&resource["status"]["targets"]).len() == FLEET && is_ready(&resource))
        };
        eventually_within(LONGEST_WAIT, "the fleet", is_rolled_out).await?;
        let peak = self.controller.process()?.peak_mib()?;
        Ok(Row::limit(
            "sync: peak memory, 50 targets of 500 objects with their own values",
            peak,
            "MiB",
            96.0,
        ))
    }

    /// The second wave keeps the first package, and the canary the last that it has refused, while
    /// the next is pulled.
    async fn largest_packages(&mut self) -> Result<Row> {
        let api = &self.local.api;
        api.kubectl(&["delete", KIND, "--all"]).await?;
        self.controller.start().await?;

        let accepted = large_files("accepted", 15, 750_000);
        self.push("largest", &accepted).await?;
        let waves = [
            json!({"kind": "Secret", "name": "target-0"}),
            json!({"kind": "Secret", "name": "target-1", "wave": 1}),
        ];
        self.create_for("largest", &waves, "5s").await?;
        let is_rolled_out = async || Ok(is_ready(&api.get(KIND, "largest").await?));
        eventually_within(LONGEST_WAIT, "the first package", is_rolled_out).await?;

        // The API server reads each of these objects, and then refuses it.
        for (name, package) in [
            ("oversized", large_files("oversized", 5, 2_300_000)),
            ("outsized", large_files("outsized", 5, 2_300_000)),
            ("nested", deeply_nested_files()),
        ] {
            self.push("largest", &package).await?;
            let has_been_refused = async || {
                let resource = api.get(KIND, "largest").await?;
                let targets = resource["status"]["targets"].to_string();
                Ok(targets.contains("the dry run has failed") && targets.contains(name))
            };
            eventually_within(LONGEST_WAIT, "the dry run", has_been_refused).await?;
        }
        let peak = self.controller.process()?.peak_mib()?;
        Ok(Row::limit(
            "sync: peak memory with the largest packages",
            peak,
            "MiB",
            SHIPPED_LIMIT_MIB,
        ))
    }
}

/// Four files of ConfigMaps that hardly compress. Each ConfigMap has `noise_bytes` in base64.
fn large_files(prefix: &str, objects_per_file: usize, noise_bytes: usize) -> Vec<String> {
    let document = |name: String| {
        let text = BASE64_STANDARD.encode(noise(&name, noise_bytes));
        format!(
            "---\napiVersion: v1\nkind: ConfigMap\nmetadata: {{name: \"{name}-${{site}}\"}}\ndata: {{a: \"{text}\"}}\n"
        )
    };
    let file = |number| {
        (0..objects_per_file)
            .map(|n| document(format!("{prefix}-{number}-{n}")))
            .collect()
    };
    (0..4).map(file).collect()
}

/// Objects of nearly the most maps that one may have, which take the most memory as trees.
fn deeply_nested_files() -> Vec<String> {
    let maps = "{a: 1},".repeat(24_900);
    let document = |n| {
        format!(
            "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: nested-{n}}}, data: [{maps}]}}\n"
        )
    };
    vec![(0..80).map(document).collect()]
}
