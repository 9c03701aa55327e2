//! Images that only a custom resource names. The operators' kinds are stand-ins without a schema.

use anyhow::Result;
use kuik_tests::{
    Local,
    api::{Api, items},
    controller::{apply_roles_with, establish},
    eventually,
    image::{Image, layer},
    objects::{object, pod, secret, source, with},
};
use serde_json::{Value, json};

use crate::{assert_mentions, audit::verdict};

const RULES: &str =
    "\u{feff}# Ours\r\n- group: example.com\r\n  kinds: [Widget]\r\n  images: [$.spec.runner]\r\n";

async fn define(api: &Api, group: &str, kind: &str, plural: &str) -> Result<()> {
    let name = format!("{plural}.{group}");
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
    let spec = json!({
        "group": group,
        "names": {"kind": kind, "plural": plural},
        "scope": "Namespaced",
        "versions": [version],
    });
    api.create(object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        &name,
        spec,
    ))
    .await?;
    establish(api, &name).await
}

async fn set_rules(api: &Api, rules: &str) -> Result<()> {
    let metadata = json!({"namespace": "kube-public", "name": "kuik-image-rules"});
    let data = json!({"rules.yaml": rules});
    api.apply(&[
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}),
    ])
    .await
}

/// Applies the ClusterRoles as the shipped component leaves them.
async fn allow_shipped_kinds(api: &Api) -> Result<()> {
    apply_roles_with(api, "overlays/all", "custom-resources").await
}

#[tokio::test]
async fn each_controller_sees_a_shipped_kind_once_it_may_read_it() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    define(api, "monitoring.coreos.com", "Prometheus", "prometheuses").await?;
    define(api, "argoproj.io", "Rollout", "rollouts").await?;
    let server = local
        .upstream
        .push("server:1", &Image::new("server"))
        .await?;
    let only_on_node = format!("{}/canary:1", local.upstream.host);
    let template = json!({"spec": {"containers": [{"name": "c", "image": only_on_node}]}});
    // No parser here takes this one, which must not hide the other.
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    api.apply(&[
        object(
            "monitoring.coreos.com/v1",
            "Prometheus",
            "main",
            json!({"image": server}),
        ),
        object(
            "argoproj.io/v1",
            "Rollout",
            "canary",
            json!({"template": template}),
        ),
        object("argoproj.io/v1", "Rollout", "deep", json!({"steps": deep})),
    ])
    .await?;

    // Each of them is ready, although it may read neither kind.
    let controllers = ["image-cache", "image-failover", "node-eraser"];
    let _installed = local.install(&controllers, local.sandbox.port()?).await?;
    assert_mentions(verdict(api, &server, "at-risk").await?, &["not cached"]);
    allow_shipped_kinds(api).await?;

    let cached = api.until_cached(&server).await?;
    assert_eq!(
        cached["status"]["usedBy"]["workloads"],
        json!(["Prometheus default/main"])
    );
    verdict(api, &server, "cached").await?;
    assert_mentions(
        api.kuik(&["audit"]).await?.stdout,
        &["prometheus/main", "Not read: Rollout default/deep"],
    );

    let copy = format!("{}/server:1", local.mirror.host);
    api.create(source("AlternateImageSource", "server", [&server, &copy]))
        .await?;
    api.until_condition("AlternateImageSource", "server", "Covered", "Uncovered")
        .await?;

    let node = local.nodes.get("node-a")?;
    node.runtime.state().add(&[&only_on_node]);
    node.runtime.state().add(&["r.example/unnamed:1"]);
    let erase = async |name| {
        let spec = json!({"images": ["*"], "keepLastCopy": true});
        api.create(object("eraser.sh/v1", "ImageList", name, spec))
            .await?;
        api.reason("ImageList", name, "Completed").await?;
        anyhow::Ok(node.runtime.state().tags())
    };
    set_rules(api, "- group: [").await?;
    assert_eq!(erase("with-invalid-rules").await?.len(), 2);
    set_rules(api, "").await?;
    assert_eq!(erase("with-valid-rules").await?, [only_on_node]);

    api.kubectl(&["delete", "prometheus", "main"]).await?;
    api.until_condition(
        "AlternateImageSource",
        "server",
        "Covered",
        "AlternatesWork",
    )
    .await?;
    let is_unused = |cached: &Value| items(&cached["status"]["usedBy"]["workloads"]).is_empty();
    api.until_image(&server, is_unused).await.map(drop)
}

#[tokio::test]
async fn the_audit_says_what_it_could_not_see_and_follows_a_users_rules() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    define(api, "example.com", "Widget", "widgets").await?;
    let runner = local
        .upstream
        .push("runner:1", &Image::new("runner"))
        .await?;
    api.apply(&[object(
        "example.com/v1",
        "Widget",
        "first",
        json!({"runner": runner}),
    )])
    .await?;
    let uid = api
        .kubectl(&["get", "widget", "first", "-o=jsonpath={.metadata.uid}"])
        .await?;
    let owner =
        json!([{"apiVersion": "example.com/v1", "kind": "Widget", "name": "first", "uid": uid}]);
    let never_pulled = with(
        pod("made", "elsewhere", &["local:1"]),
        "/spec/containers/0/imagePullPolicy",
        "Never",
    );
    api.create(with(never_pulled, "/metadata/ownerReferences", owner))
        .await?;
    let without_rule = api.kuik(&["audit"]).await?.success()?;
    assert_mentions(
        without_rule,
        &["Note: Widget.example.com makes pods, and has no rule"],
    );

    set_rules(api, RULES).await?;
    verdict(api, &runner, "at-risk").await?;
    api.kubectl(&["delete", "widget", "first"]).await?;
    assert!(!api.kuik(&["audit"]).await?.success()?.contains("Note"));
    set_rules(api, &format!("{RULES}- kinds: [Gadget]")).await?;
    let invalid = api.kuik(&["audit"]).await?;
    assert_eq!(invalid.code, 1);
    assert_mentions(invalid.stdout, &["key rules.yaml, rule 2", "group"]);

    // This account may list the usual workloads, and nothing else.
    set_rules(api, "").await?;
    define(api, "tekton.dev", "Task", "tasks").await?;
    let workloads = "--resource=pods,deployments,statefulsets,daemonsets,replicasets,jobs,cronjobs";
    for args in [
        &["serviceaccount", "viewer"][..],
        &["clusterrole", "viewer", "--verb=list", workloads],
        &[
            "clusterrolebinding",
            "viewer",
            "--clusterrole=viewer",
            "--serviceaccount=default:viewer",
        ],
    ] {
        api.kubectl(&[&["create"], args].concat()).await?;
    }
    let of_kuik = json!({"apiGroups": ["kuik.enix.io", "saffire.fairwinds.com", "failover.kuik.dev"], "resources": ["*"], "verbs": ["list"]});
    let patch = json!([{"op": "add", "path": "/rules/-", "value": of_kuik}]).to_string();
    api.kubectl(&[
        "patch",
        "clusterrole",
        "viewer",
        "--type=json",
        "-p",
        &patch,
    ])
    .await?;
    let kubeconfig = local.plane.kubeconfig_of("default", "viewer").await?;
    let limited = eventually("the viewer's audit", async || {
        let output = api
            .kuik(&["audit", "-o=json", "--kubeconfig", &kubeconfig])
            .await?;
        Ok(serde_json::from_str::<Value>(&output.stdout)?)
    });
    let limited = limited.await?;
    assert_eq!(limited["covered"], false);
    assert_mentions(&limited["unread"], &["tasks.tekton.dev", "forbidden"]);
    assert_mentions(&limited["caveats"], &["only the shipped rules"]);
    Ok(())
}

#[tokio::test]
async fn the_pre_flight_and_render_follow_a_users_rules() -> Result<()> {
    const SET: &str = "RemoteRootSyncSet";
    let local = Local::start().await?;
    let api = &local.api;
    define(api, "example.com", "Widget", "widgets").await?;
    set_rules(api, RULES).await?;
    let _sync = local.install(&["remote-sync"], 0).await?;
    let kubeconfig = local.plane.kubeconfig(&local.plane.token, "default");
    api.create(secret("target", json!({"value": kubeconfig.to_string()})))
        .await?;

    let runner = format!("{}/runner:1", local.upstream.host);
    let widget = object(
        "example.com/v1",
        "Widget",
        "first",
        json!({"runner": runner}),
    )
    .to_string();
    let content = Image::with_layers(vec![layer(&[("widget.yaml", widget.as_bytes())])]);
    let package = local.upstream.push("package:v1", &content).await?;
    let spec = json!({
        "clusterRefs": [{"kind": "Secret", "name": "target"}],
        "template": {"oci": {"repository": package}},
        "preflight": true,
    });
    api.create(object("config.porch.kpt.dev/v1alpha1", SET, "app", spec))
        .await?;
    assert_mentions(api.reason(SET, "app", "MissingImage").await?, &[&runner]);

    let rules = local.sandbox.write("rules.yaml", RULES)?;
    let args = [
        "render",
        &package,
        "-o=images",
        "--image-rules",
        &rules,
        &local.insecure_flag(),
    ];
    assert_eq!(
        local.sandbox.run("kuik-remote-sync", &args).await?.trim(),
        runner
    );
    Ok(())
}
