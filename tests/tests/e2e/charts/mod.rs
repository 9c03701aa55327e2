//! The Helm charts render what kustomize does.

mod releases;
mod values;

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result};
use kuik_tests::{
    CONTROLLERS,
    api::{items, text},
    controller::kustomize_own,
    helm::{self, chart},
    objects::with,
    sandbox::{self, Sandbox},
    workspace,
};
use serde_json::{Value, json};

const REGISTRY: &str = "own.example";
const VERSION: &str = env!("CARGO_PKG_VERSION");

fn in_registry(values: Value) -> Value {
    with(values, "/global/imageRegistry", REGISTRY)
}

/// A key whose private half was thrown away.
const PUBLIC_KEY: &str = "-----BEGIN PUBLIC KEY-----
MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAE4hCDQAc1xsHTDe3xxZnprp+1MmqH
t++EMUfQC05kFDnKPbatt42HqHBQ2JO3RQma63VbQf+Z3FhcSirYZCY/LA==
-----END PUBLIC KEY-----
";

/// A binary gets this far only if it has accepted all its flags.
const NO_KUBECONFIG: &str = "cannot read the kubeconfig";

/// What a container's binary says when it is started with its flags, and finds no kubeconfig.
async fn complaint_of(sandbox: &Sandbox, container: &Value) -> Result<String> {
    let image = text(&container["image"]);
    let binary = image.split(['/', ':']).nth(1).context("it has no path")?;
    let mut command = sandbox.command(binary)?;
    command.args(items(&container["args"]).iter().map(text));
    command.envs([("KUIK_NODE_NAME", "node"), ("KUIK_POD_NAME", "pod")]);
    command.env("KUIK_NODE_IP", "127.0.0.1");
    command.env("KUBECONFIG", sandbox.path("absent"));
    Ok(sandbox::output(command).await?.stderr)
}

/// The objects by their identity, without the differences that change nothing in a cluster.
fn comparable(objects: Vec<Value>) -> BTreeMap<String, Value> {
    let mut by_identity = BTreeMap::new();
    for mut object in objects {
        if let Some(annotations) = object.pointer_mut("/metadata/annotations")
            && let Some(annotations) = annotations.as_object_mut()
        {
            annotations.remove("helm.sh/resource-policy");
        }
        normalize(&mut object);
        let name = text(&object["metadata"]["name"]);
        let identity = format!("{} {name}", text(&object["kind"]));
        assert_eq!(by_identity.insert(identity, object), None);
    }
    by_identity
}

fn normalize(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(normalize),
        Value::Object(fields) => {
            for key in ["annotations", "volumes", "volumeMounts"] {
                if [Some(&json!({})), Some(&json!([]))].contains(&fields.get(key)) {
                    fields.remove(key);
                }
            }
            if fields.get("strategy").is_some_and(|strategy| {
                let usual = json!({"maxSurge": "25%", "maxUnavailable": "25%"});
                strategy["type"] == "RollingUpdate"
                    && [usual, Value::Null].contains(&strategy["rollingUpdate"])
            }) {
                fields.remove("strategy");
            }
            for key in ["args", "env", "volumes", "volumeMounts"] {
                if let Some(Value::Array(items)) = fields.get_mut(key) {
                    // A subcommand must stay in front.
                    let fixed = usize::from(key == "args");
                    items[fixed..].sort_by_key(Value::to_string);
                }
            }
            fields.values_mut().for_each(normalize);
        }
        _ => {}
    }
}

/// Compares one controller's chart, or that of all five, with its `prod` overlay and components.
async fn assert_same(
    sandbox: &Sandbox,
    controller: Option<&str>,
    values: Value,
    components: &[&str],
) -> Result<()> {
    let overlay = match controller {
        Some(controller) => format!("shipped/overlays/{controller}/prod"),
        None => "shipped/overlays/all".into(),
    };
    let images = CONTROLLERS.map(|name| {
        let name = format!("kuik-{name}");
        json!({"name": name, "newName": format!("{REGISTRY}/{name}"), "newTag": VERSION})
    });
    let components = components.iter();
    let components: Vec<_> = components
        .map(|name| format!("shipped/components/{name}"))
        .collect();
    let kustomization = json!({"resources": [overlay], "components": components, "images": images});
    let expected = comparable(kustomize_own(sandbox, &kustomization).await?);
    let rendered = helm::template(sandbox, &chart(controller), &in_registry(values)).await?;
    let rendered = comparable(rendered);

    let names = |objects: &BTreeMap<String, Value>| objects.keys().cloned().collect::<Vec<_>>();
    assert_eq!(names(&rendered), names(&expected), "with {components:?}");
    for (identity, object) in &expected {
        let difference = json_patch::diff(object, &rendered[identity]);
        assert!(
            difference.0.is_empty(),
            "with {components:?}, Helm's {identity} differs by {difference}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn each_chart_passes_the_linter_and_renders_the_objects_of_its_overlay() -> Result<()> {
    let sandbox = Sandbox::new()?;
    for controller in CONTROLLERS.map(Some).into_iter().chain([None]) {
        let lint = ["lint", "--strict", &chart(controller)];
        sandbox.run("helm", &lint).await?;
        assert_same(&sandbox, controller, json!({}), &[]).await?;
    }

    let every_component = json!({
        "monitoring": {"enabled": true},
        "imageCache": {
            "mode": "Mirror",
            "peers": true,
            "store": {"s3": {"enabled": true}},
            "protectKubeSystem": true,
            "customResources": true,
            "credentialProviders": {"enabled": true},
            "webhook": {"certManager": true},
        },
        "tagPolicy": {"workloadIdentity": true},
        "imageFailover": {"customResources": true},
        "nodeEraser": {"customResources": true},
    });
    let mut components = Vec::new();
    for entry in fs::read_dir(workspace().join("kustomize/components"))? {
        components.push(entry?.file_name().to_string_lossy().into_owned());
    }
    // The overlay has the routers already.
    components.retain(|name| !["presets", "router"].contains(&name.as_str()));
    // The others of these are compared below.
    components.retain(|name| !name.ends_with("-mirror"));
    components.sort();
    let components: Vec<_> = components.iter().map(String::as_str).collect();
    assert_same(&sandbox, None, every_component, &components).await?;

    for (setup, component) in [
        ("", "runtime-mirror"),
        ("cri-o", "crio-mirror"),
        ("platform", "platform-mirror"),
    ] {
        let values = json!({"mirror": true, "mirrorSetup": setup});
        assert_same(&sandbox, Some("image-cache"), values, &[component]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn each_preset_is_the_same_as_a_value_and_as_a_component() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let schema = fs::read_to_string(format!("{}/values.schema.json", chart(None)))?;
    let schema: Value = serde_json::from_str(&schema)?;
    let presets = items(&schema["properties"]["global"]["properties"]["preset"]["enum"]);
    assert_eq!(presets.len(), 11);
    for preset in presets.iter().map(text).filter(|name| !name.is_empty()) {
        let component = format!("presets/{preset}");
        let (cache, components) = match preset {
            "openshift" => (json!({"mirror": true}), vec!["crio-mirror"]),
            "bottlerocket" | "gke" => (
                json!({"mirror": true, "peers": true}),
                vec!["peers", "platform-mirror"],
            ),
            _ => (
                json!({"mode": "Mirror", "peers": true}),
                vec!["peers", "mirror"],
            ),
        };
        let values = json!({"global": {"preset": preset}, "imageCache": cache});
        assert_same(
            &sandbox,
            None,
            values,
            &[&components[..], &[&component]].concat(),
        )
        .await?;
    }
    // Without those two, a preset has no host path to change.
    let values = json!({"global": {"preset": "k3s"}});
    assert_same(&sandbox, Some("image-cache"), values, &["presets/k3s"]).await
}
