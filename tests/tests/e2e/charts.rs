//! The Helm charts, and what the release workflow makes of them.

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result};
use kuik_core::{Digest, rewrite::POLICY_LABEL};
use kuik_tests::{
    CONTROLLERS,
    api::{items, text},
    control_plane::ControlPlane,
    controller::{documents, kustomize_own},
    helm::{self, chart},
    objects::{pod, with},
    sandbox::{self, Sandbox},
    workspace,
};
use serde_json::{Value, json};

use crate::assert_mentions;

const REGISTRY: &str = "own.example";
const VERSION: &str = env!("CARGO_PKG_VERSION");

fn in_registry(values: Value) -> Value {
    with(values, "/global/imageRegistry", REGISTRY)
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
    // The component `mirror` includes this one.
    components.retain(|name| name != "runtime-mirror");
    components.sort();
    let components: Vec<_> = components.iter().map(String::as_str).collect();
    assert_same(&sandbox, None, every_component, &components).await?;

    let mirror = json!({"imageCache": {"mirror": true}});
    assert_same(&sandbox, None, mirror, &["runtime-mirror"]).await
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
        let values = json!({"global": {"preset": preset}});
        if preset == "openshift" {
            assert_same(&sandbox, None, values, &[&component]).await?;
            continue;
        }
        let mut values = with(values, "/peers", true);
        let mut components = vec!["peers"];
        if !["bottlerocket", "gke"].contains(&preset) {
            values["mode"] = json!("Mirror");
            components.push("mirror");
        }
        components.push(&component);
        assert_same(&sandbox, Some("image-cache"), values, &components).await?;
    }
    // Without those two, a preset has no host path to change.
    let values = json!({"global": {"preset": "k3s"}});
    assert_same(&sandbox, Some("image-cache"), values, &["presets/k3s"]).await
}

/// Helm takes a key without a value for null, and then drops the chart's own default too. An upgrade
/// would then delete the namespace, or turn off a protection, without a word.
#[tokio::test]
async fn a_setting_that_is_left_empty_is_refused_unless_that_is_its_default() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let render_without = async |path: &str| {
        let values = with(json!({}), &format!("/imageCache/{path}"), Value::Null);
        helm::template(&sandbox, &chart(None), &in_registry(values)).await
    };
    for path in [
        "mode",
        "createNamespace",
        "installCRDs",
        "networkPolicy",
        "proxy/port",
        "store",
        "store/size",
    ] {
        let refusal = render_without(path).await.err();
        let refusal = refusal.with_context(|| format!("an empty {path} was taken"))?;
        let name = path.rsplit('/').next().unwrap_or_default();
        assert_mentions(refusal.root_cause(), &["missing property", name]);
    }
    let by_default = helm::template(&sandbox, &chart(None), &in_registry(json!({}))).await?;
    for path in ["mirror", "expiryDelay", "store/limit", "ignoreImages"] {
        assert!(render_without(path).await? == by_default, "{path}");
    }
    Ok(())
}

#[tokio::test]
async fn a_value_that_cannot_work_is_refused_with_its_name() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let on_gke = json!({"global": {"preset": "gke"}, "imageCache": {"mode": "Mirror"}});
    let cases = [
        (json!({}), "global.imageRegistry"),
        (in_registry(json!({"imageCash": {}})), "imageCash"),
        (
            in_registry(json!({"imageCache": {"mode": "mirror"}})),
            "mode",
        ),
        (in_registry(json!({"tagPolicy": {"replica": 1}})), "replica"),
        (in_registry(json!({"global": {"preset": "EKS"}})), "preset"),
        (in_registry(on_gke), "has no mirror"),
        (
            in_registry(json!({"imageCache": {"autoPullAhead": true}})),
            "needs peers",
        ),
        (
            in_registry(json!({"imageCache": {"holdMovedTags": {"minimumAge": "1h"}}})),
            "holdMovedTags.repositories",
        ),
    ];
    for (values, complaint) in cases {
        let refusal = helm::template(&sandbox, &chart(None), &values).await.err();
        let refusal = refusal.with_context(|| format!("{values} was taken"))?;
        assert_mentions(refusal.root_cause(), &[complaint]);
    }
    Ok(())
}

/// A key whose private half was thrown away.
const PUBLIC_KEY: &str = "-----BEGIN PUBLIC KEY-----
MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAE4hCDQAc1xsHTDe3xxZnprp+1MmqH
t++EMUfQC05kFDnKPbatt42HqHBQ2JO3RQma63VbQf+Z3FhcSirYZCY/LA==
-----END PUBLIC KEY-----
";

/// Values that no component stands for.
fn unusual_values() -> Value {
    let cache = json!({
        "mode": "Always",
        "mirror": true,
        "serveRefusedLogins": true,
        "backgroundBandwidth": "20Mi",
        "peers": true,
        "autoPullAhead": true,
        "namespaceLimit": "20Gi",
        "holdMovedTags": {"repositories": ["shop/.*"], "minimumAge": "72h", "publicKeys": [PUBLIC_KEY]},
        "store": {"size": "1Ti", "storageClass": "fast"},
        "expiryDelay": "48h",
        "architectures": ["amd64", "arm64"],
        "ignoreNamespaces": ["scratch"],
        "ignoreImages": ["^a{1,2}: #\"b\\d$"],
        "acceptImages": ["shop"],
        "ignorePullPolicyAlways": true,
        "logLevel": "debug",
        "extraArgs": ["--restore-delay=5s"],
        "env": [{"name": "NO_PROXY", "value": "*"}],
        "serviceAccountAnnotations": {"eks.amazonaws.com/role-arn": "role"},
        "image": {"tag": "1", "digest": Digest::of("image"), "pullPolicy": "Always"},
        "webhook": {"matchExpressions": [{"key": "cached", "operator": "Exists"}]},
        "proxy": {"port": 7000, "extraArgs": ["--peer-port=7001"]},
    });
    let tags = json!({
        "replicas": 1,
        "priorityClassName": "theirs",
        "podLabels": {"team": "platform"},
        "podAnnotations": {"note": "true"},
        "tolerations": [{"operator": "Exists"}],
        "livenessProbe": {"timeoutSeconds": 9},
        "rootCertificateAuthorities": {"secretName": "our-authority"},
    });
    in_registry(json!({
        "global": {"imagePullSecrets": ["own-login"], "insecureRegistries": ["plain.example"]},
        "imageCache": cache,
        "tagPolicy": tags,
        "nodeEraser": {"config": {"manager": {"keepNewest": 2}}},
    }))
}

fn sample_resources() -> Result<Vec<Value>> {
    let mut resources = Vec::new();
    for entry in fs::read_dir(workspace().join("deploy/samples"))? {
        resources.extend(documents(&fs::read_to_string(entry?.path())?)?);
    }
    resources.retain(|object| object["kind"] != "ConfigMap");
    Ok(resources)
}

#[tokio::test]
async fn helm_takes_over_an_install_by_kustomize_and_replaces_no_object() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let plane = ControlPlane::api_only(&sandbox).await?;
    let api = &plane.api;
    let overlay = workspace().join("kustomize/overlays/all");
    api.kubectl(&["apply", "-k", &overlay.to_string_lossy()])
        .await?;
    api.until_established().await?;
    api.apply(&sample_resources()?).await?;
    let kinds = "deploy,ds,pvc,crd,cachedimages,imagepolicies";
    let list = async |field: &str| {
        let output = format!("-o=custom-columns=:.metadata.name,:{field}");
        api.kubectl(&["get", kinds, "-A", &output]).await
    };
    let before = list(".metadata.uid").await?;

    let values = sandbox.write("values.json", in_registry(json!({})).to_string())?;
    let chart = chart(None);
    let mut install = vec!["install", "kuik", &chart, "--values", &values];
    install.extend(["--namespace=kuik", "--create-namespace"]);
    let refusal = api.output("helm", &install).await?;
    assert_mentions(refusal.stderr, &["cannot be imported"]);
    install.extend(["--take-ownership", "--force-conflicts"]);
    api.output("helm", &install).await?.success()?;

    assert_eq!(list(".metadata.uid").await?, before);
    let images = list(".spec.template.spec.containers[*].image").await?;
    for controller in CONTROLLERS {
        let image = format!("{REGISTRY}/kuik-{controller}:{VERSION}");
        assert_mentions(&images, &[&image]);
    }
    Ok(())
}

/// No kubelet runs here, so each hook's Job is run as a process, with the rights that it would have.
#[tokio::test]
async fn an_upgrade_and_an_uninstall_lose_no_resource_and_leave_no_finalizer() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let plane = ControlPlane::api_only(&sandbox).await?;
    let api = &plane.api;
    let helm = async |verb: &str, values: &Value| {
        let values = sandbox.write("values.json", values.to_string())?;
        let args = [verb, "kuik", &chart(None), "--values", &values];
        api.output("helm", &args).await?.success()
    };
    let values = unusual_values();
    let first = with(values.clone(), "/tagPolicy/replicas", 3);
    assert_mentions(helm("install", &first).await?, &["kubectl kuik doctor"]);
    api.until_established().await?;

    let mut resources = sample_resources()?;
    for resource in &mut resources {
        let ours = match text(&resource["kind"]) {
            "CachedImage" => "cachedimage.kuik.enix.io/finalizer",
            "Repository" => "repository.kuik.enix.io/finalizer",
            "ImageRepository" | "ImagePolicy" => "finalizers.fluxcd.io",
            "RemoteRootSyncSet" => "config.porch.kpt.dev/finalizer",
            _ => "example.com/theirs",
        };
        resource["metadata"]["finalizers"] = json!([ours]);
    }
    api.apply(&resources).await?;
    api.kubectl(&["create", "serviceaccount", "default"])
        .await?;
    let waiting = pod("waiting", "elsewhere", &["localhost:7439/nginx:1"]);
    api.create(with(
        waiting,
        "/metadata/labels",
        json!({POLICY_LABEL: "ignore"}),
    ))
    .await?;

    helm("upgrade", &values).await?;
    let installed = api.kubectl(&["get", "deploy,ds,cm,sa,pvc", "-A", "-o=json"]);
    let installed: Value = serde_json::from_str(&installed.await?)?;
    let expected = [
        "--store-limit=921Gi",
        "--rewrite-policy=Always",
        "--background-bandwidth=20Mi",
        "--proxy-port=7000",
        "/authorities/ca.crt",
        "keepNewest: 2",
        "own-login",
        "role-arn",
        "\"fast\"",
    ];
    assert_mentions(&installed, &expected);
    for workload in items(&installed["items"]) {
        if let Some(container) = workload.pointer("/spec/template/spec/containers/0") {
            assert_flags_parse(&sandbox, container).await?;
        }
    }
    let refusal = api.kuik(&["uninstall", "--yes"]).await?;
    assert_mentions(refusal.stderr, &["run helm uninstall kuik"]);

    let mut hooks = helm::hooks(&sandbox, &chart(None), &values).await?;
    let jobs: Vec<_> = hooks.extract_if(.., |hook| hook["kind"] == "Job").collect();
    api.apply(&hooks).await?;
    assert_eq!(jobs.len(), CONTROLLERS.len());
    for job in jobs {
        let namespace = text(&job["metadata"]["namespace"]);
        let spec = &job["spec"]["template"]["spec"];
        let account = text(&spec["serviceAccountName"]);
        let mut command = sandbox.command(namespace)?;
        command.args(items(&spec["containers"][0]["args"]).iter().map(text));
        command.env("KUBECONFIG", plane.kubeconfig_of(namespace, account).await?);
        sandbox::output(command).await?.success()?;
    }
    let uninstall = ["uninstall", "kuik", "--no-hooks"];
    api.output("helm", &uninstall).await?.success()?;

    for resource in &resources {
        let name = text(&resource["metadata"]["name"]);
        let kept = api.get(text(&resource["kind"]), name).await?;
        let mut theirs = items(&resource["metadata"]["finalizers"]).to_vec();
        theirs.retain(|finalizer| finalizer == "example.com/theirs");
        assert_eq!(items(&kept["metadata"]["finalizers"]), theirs);
        assert!(kept["metadata"]["deletionTimestamp"].is_null());
    }
    let restored = api.get("Pod", "waiting").await?;
    assert_eq!(restored["spec"]["containers"][0]["image"], "nginx:1");
    let left = [
        "get",
        "deploy,ds,pvc,mutatingwebhookconfigurations",
        "-A",
        "-o=name",
    ];
    assert_eq!(
        api.kubectl(&left).await?,
        "persistentvolumeclaim/kuik-image-cache"
    );
    // What was kept must not stand in the way of the next install.
    helm("install", &values).await.map(drop)
}

async fn assert_flags_parse(sandbox: &Sandbox, container: &Value) -> Result<()> {
    let image = text(&container["image"]);
    let binary = image.split(['/', ':']).nth(1).context("it has no path")?;
    let mut command = sandbox.command(binary)?;
    command.args(items(&container["args"]).iter().map(text));
    command.envs([("KUIK_NODE_NAME", "node"), ("KUIK_POD_NAME", "pod")]);
    command.env("KUIK_NODE_IP", "127.0.0.1");
    command.env("KUBECONFIG", sandbox.path("absent"));
    let complaint = sandbox::output(command).await?.stderr;
    assert_mentions(complaint, &["cannot read the kubeconfig"]);
    Ok(())
}

#[tokio::test]
async fn a_release_has_a_chart_that_needs_no_value_and_a_manifest_for_krew() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let directory = sandbox.directory().to_string_lossy();
    let run_script = async |name: &str, args: &[&str]| {
        let mut command = sandbox.command("bash")?;
        let helm = kuik_tests::tools::find("helm")?;
        let tools = helm.parent().context("helm has no directory")?.display();
        command.env("PATH", format!("{tools}:{}", std::env::var("PATH")?));
        command.arg(workspace().join("deploy/release").join(name));
        command.args(args);
        sandbox::output(command).await?.success()
    };

    let args = [&chart(None), "9.8.7", "released.example/org", &directory];
    let package = run_script("package-chart", &args).await?;
    let rendered = json!(helm::template(&sandbox, &package, &json!({})).await?);
    for controller in CONTROLLERS {
        let image = format!("released.example/org/kuik-{controller}:9.8.7");
        assert_mentions(&rendered, &[&image]);
    }

    let archive = "kubectl-kuik-darwin-arm64.tar.gz";
    fs::write(sandbox.directory().join(archive), "archive")?;
    let args = ["v9.8.7", "https://forge.example/kuik", &directory];
    let manifest: Value = serde_yaml::from_str(&run_script("krew-manifest", &args).await?)?;
    let expected = json!([{
        "selector": {"matchLabels": {"os": "darwin", "arch": "arm64"}},
        "uri": format!("https://forge.example/kuik/releases/download/v9.8.7/{archive}"),
        "sha256": Digest::of("archive").hex(),
        "bin": "kubectl-kuik",
    }]);
    assert_eq!(manifest["spec"]["platforms"], expected);
    Ok(())
}
