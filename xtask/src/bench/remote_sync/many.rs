//! Many resources of a few objects each, which is how Flux measures itself.
//!
//! Each has a package of its own, and one target. They are timed from the controller's start until all are
//! Ready.

use std::{collections::HashSet, time::Duration};

use anyhow::Result;
use kuik_tests::{
    Local,
    api::{Api, text},
    control_plane::ControlPlane,
    eventually_within,
    image::{Image, layer},
    objects::{object, secret},
};
use serde_json::{Value, json};

use super::{KIND, LONGEST_WAIT, is_ready, manifests};
use crate::bench::{
    api_server::{count_writes, for_each},
    on_own_cluster,
    row::Row,
    timing::{Pair, seconds},
};

const FEW: usize = 100;
const MANY: usize = 1000;
const OBJECTS_EACH: usize = 10;
/// The last events and copies are written just after Ready.
const SETTLING: Duration = Duration::from_secs(3);

/// What one run has measured.
struct Figures {
    seconds: Pair,
    peak_mib: f64,
    writes_at_rest: f64,
}

pub async fn run() -> Result<Vec<Row>> {
    let few = on_own_cluster(async |local| measure(local, FEW).await).await?;
    let many = on_own_cluster(async |local| measure(local, MANY).await).await?;
    let growth = Pair {
        ours: many.seconds.ours,
        peer: few.seconds.ours,
    };
    Ok(vec![
        Row::at_most(
            "sync: 1,000 resources of 10 objects, beside one kubectl apply --server-side",
            many.seconds,
            "s",
            1.0,
        ),
        Row::at_most("sync: the same, beside 100 resources", growth, "s", 12.0),
        Row::limit(
            "sync: peak memory with those 1,000",
            many.peak_mib,
            "MiB",
            128.0,
        ),
        Row::limit(
            "sync: their writes in a pass at rest",
            many.writes_at_rest,
            "",
            0.0,
        ),
    ])
}

/// Each run has new API servers. The resources exist before the controller starts, as the peer's file
/// does, and each has a package of its own.
async fn measure(local: &Local, count: usize) -> Result<Figures> {
    let target = ControlPlane::api_only(&local.sandbox).await?;
    let mut controller = local.prepare("remote-sync").await?;
    controller.command.arg(local.insecure_flag());
    let kubeconfig = target.kubeconfig(&target.token, "default").to_string();
    let credentials = secret("target", json!({"value": kubeconfig}));
    local.api.create(credentials).await?;

    let names: Vec<_> = (0..count).map(|n| format!("app-{n}")).collect();
    let prepare = async |name: &String| {
        let yaml = manifests(name, OBJECTS_EACH);
        let package = Image::with_layers(vec![layer(&[("all.yaml", yaml.as_bytes())])]);
        let repository = local.upstream.push(&format!("{name}:v1"), &package).await?;
        let spec = json!({
            "clusterRefs": [{"kind": "Secret", "name": "target"}],
            "template": {"oci": {"repository": repository}},
        });
        let resource = object("config.porch.kpt.dev/v1alpha1", KIND, name, spec);
        local.api.create(resource).await
    };
    for_each(&names, prepare).await?;

    let theirs = |name: &String| manifests(&format!("peer-{name}"), OBJECTS_EACH);
    let yaml: String = names.iter().map(theirs).collect();
    let file = local.sandbox.write("all.yaml", yaml)?;
    let apply = ["apply", "--server-side", "-f", &file];
    let peer = seconds(target.api.kubectl(&apply)).await?;

    let mut changes = local.api.watch(KIND).await?;
    let mut pending: HashSet<&str> = names.iter().map(String::as_str).collect();
    let are_all_ready = |resource: &Value| {
        if is_ready(resource) {
            pending.remove(text(&resource["metadata"]["name"]));
        }
        pending.is_empty()
    };
    controller.spawn()?;
    let ours = seconds(changes.until(are_all_ready)).await?;

    tokio::time::sleep(SETTLING).await;
    let writes = async || anyhow::Ok(writes_to(&local.api).await? + writes_to(&target.api).await?);
    let passes = async || {
        controller
            .metric("kuik_remote_sync_target_passes_total", "ok")
            .await
    };
    let (writes_before, passes_before) = (writes().await?, passes().await?);
    if count == MANY {
        let has_passed = async || Ok(passes().await? >= passes_before + count as f64);
        eventually_within(LONGEST_WAIT, "another pass of each", has_passed).await?;
    }
    let writes_at_rest = writes().await? - writes_before;
    Ok(Figures {
        seconds: Pair { ours, peer },
        peak_mib: controller.process()?.peak_mib()?,
        writes_at_rest,
    })
}

/// The requests other than reads that an API server has had for what remote sync writes, dry runs too.
async fn writes_to(api: &Api) -> Result<f64> {
    let resources = ["configmaps", "secrets", "events", "remoterootsyncsets"];
    let is_counted = |labels: &str| {
        let has = |resource| labels.contains(&format!(",resource=\"{resource}\""));
        resources.into_iter().any(has)
    };
    count_writes(api, is_counted).await
}
