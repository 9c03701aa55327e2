//! Helm installs, upgrades and uninstalls the charts, and the release workflow packages them.

use std::fs;

use anyhow::{Context, Result};
use kuik_core::{Digest, rewrite::POLICY_LABEL};
use kuik_tests::{
    CONTROLLERS,
    api::{items, text},
    control_plane::ControlPlane,
    controller::documents,
    helm::{self, chart},
    objects::{pod, with},
    sandbox::{self, Sandbox},
    workspace,
};
use serde_json::{Value, json};

use super::{NO_KUBECONFIG, PUBLIC_KEY, REGISTRY, VERSION, complaint_of, in_registry};
use crate::assert_mentions;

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
        "expiryDelay": "7d",
        "updateInterval": "1h",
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
        "proxy": {"port": 7000, "updateStrategy": {"rollingUpdate": {"maxUnavailable": "10%"}}, "extraArgs": ["--peer-port=7001"]},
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
async fn run_hooks(plane: &ControlPlane, values: &Value) -> Result<()> {
    let sandbox = &plane.api.sandbox;
    let mut hooks = helm::hooks(sandbox, &chart(None), values).await?;
    let jobs: Vec<_> = hooks.extract_if(.., |hook| hook["kind"] == "Job").collect();
    plane.api.apply(&hooks).await?;
    assert_eq!(jobs.len(), CONTROLLERS.len());
    for job in jobs {
        let spec = &job["spec"]["template"]["spec"];
        let account = text(&spec["serviceAccountName"]);
        let mut command = sandbox.command(account.trim_end_matches("-uninstall"))?;
        command.args(items(&spec["containers"][0]["args"]).iter().map(text));
        let namespace = text(&job["metadata"]["namespace"]);
        command.env("KUBECONFIG", plane.kubeconfig_of(namespace, account).await?);
        sandbox::output(command).await?.success()?;
    }
    Ok(())
}

/// No pod starts here, so whatever Helm waits for fails halfway.
async fn undo_each_failure(helm: &str) -> Result<()> {
    let sandbox = Sandbox::new()?;
    let plane = ControlPlane::api_only(&sandbox).await?;
    let api = &plane.api;
    let run = async |args: &[&str]| api.output(helm, args).await;
    let deploy = async |verb: &str, values: &Value, flags: &[&str]| {
        let values = sandbox.write("values.json", values.to_string())?;
        run(&[&[verb, "kuik", &chart(None), "--values", &values], flags].concat()).await
    };
    let values = in_registry(json!({
        "imageCache": {"namespace": "platform", "store": {"s3": {"enabled": true}}},
        "remoteSync": {"namespace": "platform"},
    }));
    let refusal = deploy("install", &values, &[]).await?.stderr;
    assert_mentions(refusal, &["namespace: platform, which does not exist"]);
    for namespace in ["platform", "kuik-tag-policy"] {
        api.kubectl(&["create", "namespace", namespace]).await?;
    }

    let failed = deploy("install", &values, &["--wait", "--timeout=3s"]).await?;
    assert_ne!(failed.code, 0);
    deploy("upgrade", &values, &[]).await?.success()?;
    let mut on_a_volume = with(values.clone(), "/imageCache/store/s3/enabled", false);
    on_a_volume["tagPolicy"] = json!({"strategy": {"type": "Recreate"}});
    deploy("upgrade", &on_a_volume, &[]).await?.success()?;
    let impossible = with(on_a_volume.clone(), "/imageCache/store/size", "1Gi");
    assert_mentions(
        deploy("upgrade", &impossible, &[]).await?.stderr,
        &["immutable"],
    );
    run(&["rollback", "kuik", "3"]).await?.success()?;

    let names = async |kinds: &str| api.kubectl(&["get", kinds, "-A", "-o=name"]).await;
    assert_ne!(run(&["uninstall", "kuik", "--timeout=3s"]).await?.code, 0);
    let left =
        names("jobs,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings").await?;
    assert!(!left.contains("-uninstall"), "{left}");
    let replicas = [
        "get",
        "deployments",
        "-A",
        "-o=jsonpath={.items[*].spec.replicas}",
    ];
    let before = api.kubectl(&replicas).await?;
    run_hooks(&plane, &on_a_volume).await?;
    assert_eq!(api.kubectl(&replicas).await?, "0 0 0 0 0 0");
    run(&["rollback", "kuik", "3"]).await?.success()?;
    assert_eq!(api.kubectl(&replicas).await?, before);

    run(&["uninstall", "kuik", "--no-hooks"]).await?.success()?;
    assert_eq!(names("deployments,daemonsets").await?, "");
    Ok(())
}

#[tokio::test]
async fn helm_4_undoes_an_install_an_upgrade_and_an_uninstall_that_have_failed() -> Result<()> {
    undo_each_failure("helm").await
}

#[tokio::test]
async fn helm_3_does_the_same() -> Result<()> {
    undo_each_failure("helm3").await
}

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
        "--update-interval=1h",
        "10%",
        "/authorities/ca.crt",
        "keepNewest: 2",
        "own-login",
        "role-arn",
        "\"fast\"",
    ];
    assert_mentions(&installed, &expected);
    for workload in items(&installed["items"]) {
        if let Some(container) = workload.pointer("/spec/template/spec/containers/0") {
            assert_mentions(complaint_of(&sandbox, container).await?, &[NO_KUBECONFIG]);
        }
    }
    let refusal = api.kuik(&["uninstall", "--yes"]).await?;
    assert_mentions(refusal.stderr, &["run helm uninstall kuik"]);

    run_hooks(&plane, &values).await?;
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

    let args = [
        &chart(None),
        "9.8.7-rc.1",
        "released.example/org",
        &directory,
        "https://forge.example/docs",
    ];
    let package = run_script("package-chart", &args).await?;
    let rendered = json!(helm::template(&sandbox, &package, &json!({})).await?);
    for controller in CONTROLLERS {
        let image = format!("released.example/org/kuik-{controller}:9.8.7-rc.1");
        assert_mentions(&rendered, &[&image]);
    }
    // The aliases must hold for a pre-release too.
    let values = json!({"imageCache": {"mode": "Always"}, "monitoring": {"enabled": true}});
    let rendered = json!(helm::template(&sandbox, &package, &values).await?);
    assert_mentions(
        rendered,
        &[
            "--rewrite-policy=Always",
            "https://forge.example/docs/alerts.md#kuik",
        ],
    );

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
