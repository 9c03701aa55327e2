//! The kustomization that installs kuik on real nodes: the shipped overlays, as a user would adapt
//! them.

use std::{fs, os::unix::fs::symlink};

use anyhow::Result;
use serde_json::{Value, json};

use super::Version;
use crate::{CONTROLLERS, Mode, cache::REWRITE_ALWAYS, sandbox::Sandbox};

/// A node with this label gets no proxy.
pub const NO_PROXY_LABEL: &str = "e2e.kuik.dev/no-proxy";

/// Writes the kustomization, and gives its directory.
///
/// The first of `registries` holds kuik's images.
pub fn write(
    sandbox: &Sandbox,
    version: Version,
    mode: Mode,
    components: &[&str],
    registries: &[&str],
) -> Result<String> {
    let directory = sandbox.path("overlay");
    fs::create_dir(&directory)?;
    // kustomize takes no absolute path.
    symlink(
        version.checkout().join("kustomize"),
        directory.join("shipped"),
    )?;

    let container = "/spec/template/spec/containers/0";
    let add = |path: String, value: Value| json!({"op": "add", "path": path, "value": value});
    let add_flag = |flag: String| add(format!("{container}/args/-"), json!(flag));
    let patch = |target: Value, operations: Value| {
        json!({
            "target": target,
            "patch": operations.to_string(),
        })
    };
    let no_proxy =
        json!({"matchExpressions": [{"key": NO_PROXY_LABEL, "operator": "DoesNotExist"}]});
    let affinity = json!({
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [no_proxy]},
        },
    });
    let mut patches = vec![
        // Under emulation, a busy node takes seconds to answer anything.
        patch(
            json!({"kind": "Deployment|DaemonSet"}),
            json!([
                add_flag(format!("--insecure-registries={}", registries.join(","))),
                add(
                    format!("{container}/livenessProbe/timeoutSeconds"),
                    json!(30)
                ),
                add(
                    format!("{container}/livenessProbe/failureThreshold"),
                    json!(10)
                ),
                add(
                    format!("{container}/readinessProbe/timeoutSeconds"),
                    json!(30)
                ),
                add(
                    format!("{container}/readinessProbe/periodSeconds"),
                    json!(10)
                ),
                add(
                    format!("{container}/livenessProbe/periodSeconds"),
                    json!(60)
                ),
            ]),
        ),
        patch(
            json!({"kind": "MutatingWebhookConfiguration"}),
            json!([add("/webhooks/0/timeoutSeconds".into(), json!(30))]),
        ),
        patch(
            json!({"kind": "DaemonSet"}),
            json!([add("/spec/template/spec/affinity".into(), affinity)]),
        ),
    ];
    if mode == Mode::Always {
        let flag = add_flag(REWRITE_ALWAYS.into());
        patches.push(patch(
            json!({"kind": "Deployment", "name": "kuik-image-cache"}),
            json!([flag]),
        ));
    }

    let image = |name| {
        json!({
            "name": format!("kuik-{name}"),
            "newName": format!("{}/kuik-{name}", registries[0]),
            "newTag": version.tag(),
        })
    };
    let mut components = components.to_vec();
    match mode {
        Mode::OnFailure | Mode::Always => {}
        Mode::MirrorAndOnFailure => components.push("runtime-mirror"),
        Mode::Mirror => components.push("mirror"),
    }
    let components: Vec<_> = components
        .iter()
        .map(|name| format!("shipped/components/{name}"))
        .collect();
    let kustomization = json!({
        "resources": ["shipped/overlays/all"],
        "components": components,
        "images": CONTROLLERS.map(image),
        "patches": patches,
    });
    fs::write(
        directory.join("kustomization.yaml"),
        serde_yaml::to_string(&kustomization)?,
    )?;
    Ok(directory.display().to_string())
}
