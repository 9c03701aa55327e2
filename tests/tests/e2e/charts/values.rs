//! Each value works, or is refused by its name before anything is installed.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result, ensure};
use kuik_tests::{
    CONTROLLERS,
    api::{items, text},
    control_plane::ControlPlane,
    controller::Controller,
    helm::{self, chart},
    objects::with,
    sandbox::Sandbox,
};
use serde_json::{Value, json};

use super::{NO_KUBECONFIG, PUBLIC_KEY, complaint_of, in_registry};
use crate::assert_mentions;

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
    let on_cri_o = json!({"global": {"preset": "openshift"}, "imageCache": {"mode": "Mirror"}});
    let cases = [
        (json!({}), "global.imageRegistry"),
        (in_registry(json!({"imageCash": {}})), "imageCash"),
        (
            in_registry(json!({"imageCache": {"mode": "mirror"}})),
            "mode",
        ),
        (in_registry(json!({"tagPolicy": {"replica": 1}})), "replica"),
        (in_registry(json!({"global": {"preset": "EKS"}})), "preset"),
        (in_registry(on_cri_o), "needs rewriting behind it"),
        (
            in_registry(json!({"imageCache": {"autoPullAhead": true}})),
            "needs peers",
        ),
        (
            in_registry(json!({"imageCache": {"holdMovedTags": {"minimumAge": "1h"}}})),
            "holdMovedTags.repositories",
        ),
        (
            in_registry(json!({"global": {"presets": "eks"}})),
            "but global.preset is",
        ),
        (
            in_registry(json!({"global": {"tolerationss": [{}]}})),
            "global.tolerations is",
        ),
        (
            in_registry(json!({"global": {"httpsProxy": "p"}})),
            "global.https_proxy is",
        ),
        (in_registry(json!({"enabled": false})), "enabled: false"),
        (
            in_registry(json!({"imageCache": {"expiryDelay": "a week"}})),
            "expiryDelay",
        ),
        (
            in_registry(json!({"imageCache": {"ignoreImages": ["("]}})),
            "ignoreImages",
        ),
        (
            in_registry(json!({"nodeEraser": {"config": {"manager": {"dryrun": true}}}})),
            "dryrun",
        ),
    ];
    for (values, complaint) in cases {
        let refusal = helm::template(&sandbox, &chart(None), &values).await.err();
        let refusal = refusal.with_context(|| format!("{values} was taken"))?;
        assert_mentions(refusal.root_cause(), &[complaint]);
    }
    Ok(())
}

/// What people write, and what lies at the edge of each kind of flag.
const TEXTS: [&str; 22] = [
    "x",
    "7d",
    "1d12h",
    "30",
    "0s",
    "5ms",
    "0.5h",
    "9999999h",
    "7 days",
    "-1h",
    "20Mi",
    "1.5 GiB",
    "1e9",
    "50Gi",
    "info,kube=debug",
    "a=b",
    "linux/arm/v7",
    "ARM64",
    r"\Qa.b\E{,2}",
    "(",
    "a\nb: 'c",
    PUBLIC_KEY,
];

/// The path of each value of a schema, with that value's own schema.
fn leaves<'a>(schema: &'a Value, path: &str) -> Vec<(String, &'a Value)> {
    let Some(properties) = schema["properties"].as_object() else {
        return vec![(path.into(), schema)];
    };
    let children = properties.iter();
    children
        .flat_map(|(name, child)| leaves(child, &format!("{path}/{name}")))
        .collect()
}

fn schema_of(controller: &str) -> Result<Value> {
    let path = format!("{}/values.schema.json", chart(Some(controller)));
    Ok(serde_json::from_str(&fs::read_to_string(path)?)?)
}

fn samples(schema: &Value) -> Vec<Value> {
    match text(&schema["type"]) {
        _ if schema["enum"].is_array() => items(&schema["enum"]).iter().rev().cloned().collect(),
        "boolean" => vec![json!(true), json!(false)],
        "integer" | "number" => [2000, 0, 1, -1, 7441, 70_000].map(Value::from).into(),
        "array" => TEXTS.map(|sample| json!([sample])).into(),
        "object" => vec![json!({"x": "y"})],
        _ => TEXTS.map(Value::from).into(),
    }
}

/// The containers that a controller's chart renders, each as its image and its flags. Gives `None` if
/// the values are refused.
async fn containers(sandbox: &Sandbox, controller: &str, values: &Value) -> Option<Vec<Value>> {
    let objects = helm::render(sandbox, "helm", &chart(Some(controller)), values)
        .await
        .ok()?;
    let containers = objects
        .iter()
        .filter_map(|object| object.pointer("/spec/template/spec/containers/0"));
    let image = format!("own.example/kuik-{controller}");
    Some(
        containers
            .map(|container| json!({"image": image, "args": container["args"]}))
            .collect(),
    )
}

/// `extraArgs` are passed on as they are, and so are the only values that the chart cannot judge.
#[tokio::test]
async fn every_value_that_renders_is_accepted_by_the_binary() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let mut tried = BTreeSet::new();
    let mut started = 0;
    for controller in CONTROLLERS {
        let mut base = in_registry(json!({"installCRDs": false}));
        if controller == "image-cache" {
            // Other values count only with these.
            base["peers"] = json!(true);
            base["mirror"] = json!(true);
            base["holdMovedTags"] = json!({"repositories": ["shop"]});
            base["global"]["rootCertificateAuthorities"] = json!({"secretName": "ours"});
        }
        let mut known = containers(&sandbox, controller, &base)
            .await
            .context("no base")?;
        let schema = schema_of(controller)?;
        for (path, leaf) in leaves(&schema, "") {
            if path.ends_with("extraArgs") || !tried.insert(path.clone()) {
                continue;
            }
            let mut is_flag = leaf["enum"].is_array() || leaf["type"] == "boolean";
            for sample in samples(leaf) {
                let values = with(base.clone(), &path, sample.clone());
                let Some(mut new) = containers(&sandbox, controller, &values).await else {
                    continue;
                };
                new.retain(|container| !known.contains(container));
                is_flag |= !new.is_empty();
                if !is_flag {
                    break;
                }
                for container in new {
                    let complaint = complaint_of(&sandbox, &container).await?;
                    // The hook takes its flags before it looks for a cluster, too.
                    ensure!(
                        complaint.contains(NO_KUBECONFIG),
                        "{path} is {sample}: {complaint}"
                    );
                    known.push(container);
                    started += 1;
                }
            }
        }
    }
    assert!(started > 100, "only {started} sets of flags were tried");
    Ok(())
}

#[tokio::test]
async fn every_configuration_of_the_eraser_that_renders_is_accepted_by_it() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let plane = ControlPlane::api_only(&sandbox).await?;
    kuik_tests::controller::install(&plane.api, "node-eraser", None).await?;
    let schema = schema_of("node-eraser")?;
    let manager = &schema["properties"]["config"]["else"]["properties"]["manager"];
    let mut config = json!({});
    // Each round sets every field to one more of the samples that its schema has let through.
    let mut accepted = Vec::new();
    for (path, leaf) in leaves(manager, "/manager") {
        // What a selector or a label may be is beyond a schema, and the controller names the field.
        if path.ends_with("selectors") {
            continue;
        }
        let mut samples = samples(leaf);
        samples.retain(|sample| fits(leaf, sample));
        accepted.push((path, samples));
    }
    let rounds = accepted.iter().map(|(_, samples)| samples.len()).max();
    for round in 0..rounds.unwrap_or_default() {
        for (path, samples) in &accepted {
            if let Some(sample) = samples.get(round) {
                config = with(config, path, sample.clone());
            }
        }
        let values = in_registry(json!({"installCRDs": false, "config": config}));
        let objects = helm::template(&sandbox, &chart(Some("node-eraser")), &values).await?;
        let map = objects.iter().find(|object| object["kind"] == "ConfigMap");
        let file = text(&map.context("it is not there")?["data"]["controller_manager_config.yaml"]);
        let mut eraser = Controller::new(&plane, "node-eraser").await?;
        eraser.replace_args(&[
            "controller",
            "--agent-image=agent",
            "--config",
            &sandbox.write("config.yaml", file)?,
        ])?;
        eraser.start().await.context(file.to_owned())?;
    }
    Ok(())
}

/// Whether a sample meets the few keywords that the schema of the eraser's fields has. Helm then judges
/// the whole.
fn fits(schema: &Value, sample: &Value) -> bool {
    let has_pattern = |pattern: &Value| {
        regex::Regex::new(text(pattern)).is_ok_and(|pattern| pattern.is_match(text(sample)))
    };
    let is_within = |number: f64| {
        schema["minimum"]
            .as_f64()
            .is_none_or(|least| number >= least)
            && schema["maximum"].as_f64().is_none_or(|most| number <= most)
    };
    sample.as_f64().is_none_or(is_within)
        && schema.get("pattern").is_none_or(has_pattern)
        && schema.get("not").is_none_or(|not| !fits(not, sample))
        && items(&schema["allOf"])
            .iter()
            .all(|part| fits(part, sample))
}

#[tokio::test]
async fn what_is_set_once_reaches_every_object_and_every_pod() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let toleration = json!({"key": "platform", "operator": "Exists"});
    let values = in_registry(json!({
        "global": {
            "commonLabels": {"team": "true", "app.kubernetes.io/name": "theirs"},
            "commonAnnotations": {"note": "a\n---\nb"},
            "tolerations": [toleration],
            "https_proxy": "http://proxy.example:3128",
            "imagePullSecrets": ["one", {"name": "two"}],
            "rootCertificateAuthorities": {"configMapName": "bundle"},
        },
        "monitoring": {"enabled": true, "dashboard": {"enabled": true}},
        "imageCache": {"namespace": "platform", "peers": true, "mirror": true, "webhook": {"certManager": true}},
        "tagPolicy": {"securityContext": {"runAsUser": 1000}, "containerSecurityContext": {"runAsNonRoot": true}},
    }));
    let objects = helm::render(&sandbox, "helm", &chart(None), &values).await?;
    let by_helm_3 = helm::render(&sandbox, "helm3", &chart(None), &values).await?;
    assert_eq!(by_helm_3.len(), objects.len());
    assert!(by_helm_3.iter().all(|object| objects.contains(object)));
    let mut pods = 0;
    for object in &objects {
        let name = format!("{} {}", object["kind"], object["metadata"]["name"]);
        let template = object.pointer("/spec/template");
        for owner in template.into_iter().chain([object]) {
            assert_eq!(owner["metadata"]["labels"]["team"], "true", "{name}");
            assert_eq!(
                owner["metadata"]["annotations"]["note"], "a\n---\nb",
                "{name}"
            );
        }
        let as_text = object.to_string();
        for old in [
            r#""namespace":"kuik-image-cache""#,
            "kuik-image-cache.svc",
            "kuik-image-cache/kuik",
        ] {
            assert!(!as_text.contains(old), "{name} has {old}");
        }
        let Some(template) = template else { continue };
        let spec = &template["spec"];
        assert!(items(&spec["tolerations"]).contains(&toleration), "{name}");
        assert_eq!(
            spec["imagePullSecrets"],
            json!([{"name": "one"}, {"name": "two"}])
        );
        if object["kind"] != "Job" {
            assert_ne!(
                template["metadata"]["labels"]["app.kubernetes.io/name"],
                "theirs"
            );
            assert_mentions(spec, &["proxy.example", "bundle", "=/authorities/ca.crt"]);
            pods += 1;
        }
    }
    assert_eq!(pods, 7);
    let find = |kind: &str, name: &str| {
        let mut objects = objects.iter();
        let found =
            objects.find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
        found.cloned().unwrap_or_default()
    };
    let contexts = [
        r#""runAsUser":1000"#,
        "RuntimeDefault",
        "readOnlyRootFilesystem",
    ];
    assert_mentions(find("Deployment", "kuik-tag-policy"), &contexts);
    assert_mentions(
        find("DaemonSet", "kuik-image-cache-proxy"),
        &["kuik-image-cache.platform.svc"],
    );
    assert_mentions(find("PodMonitor", "kuik"), &["platform"]);
    let dashboard = fs::read_to_string(kuik_tests::workspace().join("deploy/dashboard.json"))?;
    assert_eq!(
        find("ConfigMap", "kuik-dashboard")["data"]["kuik.json"],
        dashboard
    );
    Ok(())
}

#[tokio::test]
async fn a_parent_chart_keeps_its_condition_and_its_own_globals() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let parent = sandbox.path("parent");
    fs::create_dir_all(parent.join("charts"))?;
    let dependency = json!({"name": "kuik", "version": "*", "condition": "kuik.enabled"});
    let metadata = json!({"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]});
    fs::write(parent.join("Chart.yaml"), metadata.to_string())?;
    let charts = parent.join("charts").display().to_string();
    sandbox
        .run("helm", &["package", &chart(None), "--destination", &charts])
        .await?;

    let parent = parent.display().to_string();
    let global = json!({"storageClass": "fast", "httpProxy": "theirs", "proxy": {}, "image": {}});
    for is_enabled in [true, false] {
        let values = in_registry(json!({"global": global, "kuik": {"enabled": is_enabled}}));
        let objects = helm::template(&sandbox, &parent, &values).await?;
        assert_eq!(objects.is_empty(), !is_enabled);
    }
    Ok(())
}
