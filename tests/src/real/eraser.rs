//! What the eraser must keep in a real containerd.

use std::fs;

use anyhow::{Context, Result, ensure};
use kuik_core::Digest;
use serde_json::{Value, json};

use super::{Machines, Real, TAG};
use crate::{
    Cluster, Power,
    api::{items, text},
    cache::object_name,
    eventually,
    image::{Image, archive},
    objects::{object, opted_out, pod, retained, with},
    story::Narrator,
    tools,
};

/// Trivy gets no database here, so it looks for secrets, which needs none. It is linked
/// dynamically, and runs with the node's libraries.
const TRIVY_SCRIPT: &str = r#"#!/tools/busybox sh
case "$*" in *--download-db-only*) exit 0 ;; esac
exec /node-lib/ld-linux-x86-64.so.2 --library-path /node-lib /tools/trivy-program "$@"
"#;

fn report_of<'a>(object: &'a Value, node: &str) -> Result<&'a Value> {
    let mut reports = items(&object["status"]["report"]["nodes"]).iter();
    let report = reports.find(|report| report["name"] == node);
    report.with_context(|| format!("{node} has no report in {}", object["status"]))
}

/// The kubelet pulls the image of every volume. containerd 1.7 cannot mount one, so no container
/// does that here.
pub async fn keep_the_image_of_a_volume<M: Machines>(
    real: &Real<M>,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step("Start a pod with an image volume in an outage, and try to erase that image");
    let api = real.api();
    let node = &real.nodes()[1];
    let (app, _) = real.push_runnable("volume/app:1").await?;
    let (content, _) = real.push_runnable("volume/content:1").await?;
    for image in [&app, &content] {
        api.create(retained(&object_name(image), image)).await?;
        api.until_cached(image).await?;
    }
    real.switch_upstream(Power::Off).await?;
    let volumes = json!([{"name": "content", "image": {"reference": content}}]);
    api.create(with(
        pod("mounting", node, &[&app]),
        "/spec/volumes",
        volumes,
    ))
    .await?;
    let started = api.phase("Pod", "mounting", "Running").await?;
    real.switch_upstream(Power::On).await?;

    let spec = json!({"images": [content]});
    api.create(object("eraser.sh/v1", "ImageList", "mounted", spec))
        .await?;
    let list = api
        .until_condition("ImageList", "mounted", "Ready", "Completed")
        .await?;
    let pulled = text(&started["spec"]["volumes"][0]["image"]["reference"]);
    let report = report_of(&list, node)?;
    ensure!(
        report["kept"][pulled] == "NamedByPod",
        "the report is {report}"
    );
    narrator.show(&format!("the node has pulled {pulled}, and keeps it"));
    api.delete("Pod", "mounting").await
}

pub async fn keep_what_cannot_be_scanned<M: Machines>(
    real: &Real<M>,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step("Scan an unused image with Trivy, where containerd discards unpacked layers");
    let api = real.api();
    let discarding = &real.machines.nodes()[1];
    let content = Image::runnable(&real.busybox, "unscanned");
    let image = real.push("unscanned/app:1", &content).await?;
    for node in real.nodes() {
        api.create(opted_out(pod(&node, &node, &[&image]))).await?;
    }
    for node in real.nodes() {
        api.phase("Pod", &node, "Running").await?;
        api.delete("Pod", &node).await?;
    }
    let own_layer = Digest::of(content.layers.last().context("it has no layer")?);
    let is_unused_and_discarded = async || {
        let script = "ctr -n k8s.io containers list; ctr -n k8s.io content list --quiet";
        let listed = real.machines.shell(discarding, script).await?;
        Ok(!listed.contains(&image) && !listed.contains(own_layer.as_str()))
    };
    eventually("containerd to let go", is_unused_and_discarded).await?;

    api.create(scanning_template(real, &image).await?).await?;
    let job =
        json!({"apiVersion": "eraser.sh/v1", "kind": "ImageJob", "metadata": {"name": "scan"}});
    api.create(job).await?;

    // A job that succeeds is deleted at once, so its event tells how it went.
    let outcome = api.event("scan", "Completed").await?;
    let unscanned = format!("{discarding}: 1 images were kept unscanned");
    ensure!(
        outcome.contains("2 succeeded") && outcome.contains(&unscanned),
        "the job says: {outcome}"
    );
    for node in real.nodes() {
        let script = "ctr -n k8s.io images list --quiet";
        let listed = real.machines.shell(&node, script).await?;
        ensure!(listed.contains(&image), "{node} has lost {image}");
    }
    narrator.show(&outcome);
    Ok(())
}

/// The template of a job whose agents scan `image`, and remove it if that fails.
async fn scanning_template<M: Machines>(real: &Real<M>, image: &str) -> Result<Value> {
    let trivy = fs::read(tools::find("trivy")?)?;
    let files: [(&str, &[u8]); 3] = [
        ("busybox", &real.busybox),
        ("trivy", TRIVY_SCRIPT.as_bytes()),
        ("trivy-program", &trivy),
    ];
    let tools = Image::of_archives(vec![archive(&files, 0o755)]);
    real.system.push("scanner:1", &tools).await?;

    let scanner =
        json!({"cacheDir": "/tmp/cache", "vulnerabilities": {"securityChecks": ["secret"]}});
    let task = json!({"images": [image], "scanner": scanner});
    let mount = |name: &str| json!({"name": name, "mountPath": format!("/{name}")});
    let spec = json!({
        "serviceAccountName": "kuik-node-eraser-agent",
        "enableServiceLinks": false,
        "securityContext": {"runAsUser": 0},
        "initContainers": [{
            "name": "trivy",
            "image": format!("{}/scanner:1", real.system_host),
            "command": ["/busybox", "cp", "/busybox", "/trivy", "/trivy-program", "/tools"],
            "volumeMounts": [mount("tools")],
        }],
        "containers": [{
            "name": "agent",
            "image": format!("{}/kuik-node-eraser:{TAG}", real.system_host),
            "args": ["agent", "--trivy=/tools/trivy", "--task", task.to_string()],
            "volumeMounts": [mount("tools"), mount("tmp"), mount("node-lib")],
        }],
        "volumes": [
            {"name": "tools", "emptyDir": {}},
            {"name": "tmp", "emptyDir": {}},
            {"name": "node-lib", "hostPath": {"path": "/usr/lib/x86_64-linux-gnu"}},
        ],
    });
    Ok(json!({
        "apiVersion": "v1",
        "kind": "PodTemplate",
        "metadata": {"namespace": "kuik-node-eraser", "name": "scan"},
        "template": {"spec": spec},
    }))
}
