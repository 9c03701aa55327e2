//! What is shipped beside the binaries: overlays, samples, GitOps examples, alerts and the
//! dashboard.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result};
use http::Method;
use kuik_tests::{
    CONTROLLERS, Local,
    api::{items, text},
    control_plane::ControlPlane,
    controller::{kustomize, kustomize_own},
    objects::with,
    sandbox::{self, Sandbox},
    story, workspace,
};
use serde_json::{Value, json};

use crate::assert_mentions;

fn path(relative: &str) -> String {
    workspace().join(relative).display().to_string()
}

fn read(relative: &str) -> Result<Value> {
    Ok(serde_yaml::from_str(&fs::read_to_string(path(relative))?)?)
}

fn workloads(objects: &[Value]) -> impl Iterator<Item = &Value> {
    objects
        .iter()
        .filter(|object| matches!(text(&object["kind"]), "Deployment" | "DaemonSet"))
}

/// Only an API server runs, and every pod here carries the label that keeps it from the webhook's
/// Service.
#[tokio::test]
async fn every_overlay_and_sample_is_accepted_and_no_two_controllers_share_an_object() -> Result<()>
{
    let sandbox = Sandbox::new()?;
    let plane = ControlPlane::api_only(&sandbox).await?;
    let api = &plane.api;
    let restricted = json!({
        "name": "restricted",
        "labels": {"pod-security.kubernetes.io/enforce": "restricted"},
    });
    api.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": restricted}))
        .await?;
    api.kubectl(&[
        "create",
        "serviceaccount",
        "default",
        "--namespace=restricted",
    ])
    .await?;

    let mut all = BTreeSet::new();
    let identity = |object: &Value| {
        json!([
            object["kind"],
            object["metadata"]["namespace"],
            object["metadata"]["name"]
        ])
        .to_string()
    };
    for (controller, variant) in ["dev", "prod"]
        .into_iter()
        .flat_map(|variant| CONTROLLERS.map(|controller| (controller, variant)))
    {
        let objects = kustomize(
            &sandbox,
            &format!("kustomize/overlays/{controller}/{variant}"),
        )
        .await?;
        api.apply(&objects).await?;
        // No controller runs here to count what a quota has used, and until that is known it admits
        // no pod.
        for quota in objects
            .iter()
            .filter(|object| object["kind"] == "ResourceQuota")
        {
            let name = format!(
                "{}/{}/status",
                text(&quota["metadata"]["namespace"]),
                text(&quota["metadata"]["name"])
            );
            let status = json!({"hard": quota["spec"]["hard"], "used": {"pods": "0"}});
            api.patch("ResourceQuota", &name, json!({"status": status}))
                .await?;
        }
        assert!(
            variant == "dev" || objects.iter().all(|object| all.insert(identity(object))),
            "{controller} shares an object"
        );
        assert!(
            !objects
                .iter()
                .any(|object| object["rules"].to_string().contains('*')),
            "{controller} has a wildcard"
        );
        for workload in workloads(&objects) {
            let template = &workload["spec"]["template"];
            assert_eq!(
                template["metadata"]["labels"][kuik_core::rewrite::POLICY_LABEL],
                "ignore"
            );
            let pod = json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": with(template["metadata"].clone(), "/name", "trial"),
                "spec": template["spec"],
            });
            let admit = async |namespace: &str, pod: &Value| {
                api.request(
                    Method::POST,
                    &format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"),
                    "application/json",
                    pod,
                )
                .await
            };
            admit(text(&workload["metadata"]["namespace"]), &pod).await?;
            let class = text(&template["spec"]["priorityClassName"]);
            let has_quota = objects
                .iter()
                .any(|object| object["spec"]["scopeSelector"].to_string().contains(class));
            assert!(
                !class.starts_with("system-") || has_quota,
                "GKE admits {class} only under a quota for it"
            );
            let is_restricted = admit(
                "restricted",
                &with(pod, "/spec/serviceAccountName", "default"),
            )
            .await
            .is_ok();
            assert_eq!(
                is_restricted,
                workload["kind"] == "Deployment",
                "only the proxy has host access"
            );
        }
    }
    assert_eq!(
        kustomize(&sandbox, "kustomize/overlays/all")
            .await?
            .iter()
            .map(identity)
            .collect::<BTreeSet<_>>(),
        all
    );
    api.until_established().await?;
    api.kubectl(&["apply", "--validate=strict", "-f", &path("deploy/samples")])
        .await?;

    api.kubectl(&[
        "delete",
        "--wait=false",
        "-k",
        &path("kustomize/overlays/tag-policy/prod"),
    ])
    .await?;
    for controller in CONTROLLERS
        .into_iter()
        .filter(|controller| *controller != "tag-policy")
    {
        api.kubectl(&[
            "diff",
            "--server-side",
            "-k",
            &path(&format!("kustomize/overlays/{controller}/prod")),
        ])
        .await?;
    }

    api.apply(&kustomize(&sandbox, "kustomize/overlays/image-cache/mirror").await?)
        .await?;
    api.apply(&kustomize(&sandbox, "kustomize/overlays/image-cache/peers").await?)
        .await?;
    let on_s3 = kustomize(&sandbox, "kustomize/overlays/image-cache/s3").await?;
    assert!(
        on_s3
            .iter()
            .all(|object| object["kind"] != "PersistentVolumeClaim")
    );
    api.apply(&on_s3).await?;
    assert_eq!(
        api.get("Deployment", "kuik-image-cache/kuik-image-cache")
            .await?["spec"]["replicas"],
        3
    );
    Ok(())
}

#[tokio::test]
async fn arguments_parse_and_probes_and_services_point_at_open_ports() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let components = [
        "prometheus",
        "cert-manager",
        "s3",
        "mirror",
        "peers",
        "credential-providers",
        "custom-resources",
        "kube-system",
        "workload-identity",
        "presets/gke",
    ]
    .map(|name| format!("shipped/components/{name}"));
    let components = json!({"resources": ["shipped/overlays/all"], "components": components});
    let mut installations = vec![kustomize_own(&sandbox, &components).await?];
    for controller in CONTROLLERS {
        let overlay = format!("kustomize/overlays/{controller}/dev");
        installations.push(kustomize(&sandbox, &overlay).await?);
    }

    for objects in installations {
        for workload in workloads(&objects) {
            let container = &workload["spec"]["template"]["spec"]["containers"][0];
            let binary = text(&container["image"]);
            let args: Vec<_> = items(&container["args"]).iter().map(text).collect();
            let mut command = sandbox.command(binary)?;
            command
                .args(&args)
                .envs(items(&container["env"]).iter().map(|variable| {
                    (
                        text(&variable["name"]),
                        variable["value"].as_str().unwrap_or("127.0.0.1"),
                    )
                }));
            command.env("KUBECONFIG", sandbox.path("absent"));
            assert_mentions(
                sandbox::output(command).await?.stderr,
                &["error: cannot read the kubeconfig"],
            );

            let help = sandbox.run(binary, &[args[0], "-h"]).await?;
            let port_of = |name: &str| {
                let flag = format!("--{name}-addr");
                let given = args.iter().find_map(|arg| arg.strip_prefix(&flag));
                let (_, after_flag) = help.split_once(&flag)?;
                let (_, default) = after_flag.split_once("[default: ")?;
                let default = default.lines().next()?.strip_suffix(']');
                given.or(default)?.rsplit(':').next()?.parse::<u64>().ok()
            };
            let ports = items(&container["ports"]);
            assert!(
                ports
                    .iter()
                    .all(|port| port["containerPort"].as_u64() == port_of(text(&port["name"]))),
                "{binary}"
            );
            let labels = &workload["spec"]["template"]["metadata"]["labels"];
            let selects = |service: &&Value| {
                service["kind"] == "Service"
                    && service["spec"]["selector"]
                        .as_object()
                        .is_some_and(|all| all.iter().all(|(key, value)| labels[key] == *value))
            };
            let targets = objects
                .iter()
                .filter(selects)
                .flat_map(|service| items(&service["spec"]["ports"]))
                .map(|port| &port["targetPort"])
                // The cache's Service selects all its pods, and each port finds those that have its
                // name.
                .filter(
                    |target| match text(&labels["app.kubernetes.io/component"]) {
                        "proxy" => false,
                        "router" => *target != "pull",
                        _ => true,
                    },
                );
            for target in ["livenessProbe", "readinessProbe"]
                .map(|probe| &container[probe]["httpGet"]["port"])
                .into_iter()
                .chain(targets)
            {
                assert!(
                    ports.iter().any(|port| port["name"] == *target),
                    "{binary} has no port {target}"
                );
            }
        }
    }
    Ok(())
}

/// These are patches as the first release's own overlays and components wrote them, which users
/// will have copied.
#[tokio::test]
async fn an_overlay_that_patches_every_deployment_fits_the_router_too() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let pod = "/spec/template/spec";
    let patch = json!([
        {
            "op": "add",
            "path": format!("{pod}/containers/0/args/-"),
            "value": "--ignore-images=:dev$",
        },
        {
            "op": "add",
            "path": format!("{pod}/containers/0/volumeMounts/-"),
            "value": {"name": "ca", "mountPath": "/ca"},
        },
        {
            "op": "add",
            "path": format!("{pod}/volumes/-"),
            "value": {"name": "ca", "configMap": {"name": "ca"}},
        },
    ]);
    let patches = json!([{"target": {"kind": "Deployment"}, "patch": patch.to_string()}]);
    let theirs = json!({"resources": ["shipped/overlays/image-cache/prod"], "patches": patches});

    let objects = kustomize_own(&sandbox, &theirs).await?;
    let router =
        workloads(&objects).find(|object| object["metadata"]["name"] == "kuik-image-cache-router");
    let router = router.context("there is no router")?;
    assert_eq!(router["spec"]["replicas"], 2);
    let mut command = sandbox.command("kuik-image-cache")?;
    command.args(
        items(&router["spec"]["template"]["spec"]["containers"][0]["args"])
            .iter()
            .map(text),
    );
    command.env("KUBECONFIG", sandbox.path("absent"));
    assert_mentions(
        sandbox::output(command).await?.stderr,
        &["error: cannot read the kubeconfig"],
    );
    Ok(())
}

#[tokio::test]
async fn each_gitops_example_builds_its_overlay() -> Result<()> {
    let sandbox = Sandbox::new()?;
    for controller in CONTROLLERS {
        let file = format!("deploy/flux/{controller}.yaml");
        let name = format!("kuik-{controller}");
        let overlay = format!("kustomize/overlays/{controller}/prod");
        let flux = read(&file)?;
        assert_eq!(flux["spec"]["path"], format!("./{overlay}"));
        // flux edits the kustomization that it builds, so it gets a copy.
        let copy = sandbox.path("checkout");
        fs::create_dir(&copy)?;
        anyhow::ensure!(
            std::process::Command::new("cp")
                .args(["-r", &path("kustomize"), &path("deploy")])
                .arg(&copy)
                .status()?
                .success()
        );
        let args = [
            "build",
            "kustomization",
            &name,
            "--dry-run",
            "--kustomization-file",
            &path(&file),
            "--path",
            &copy.join(&overlay).to_string_lossy(),
        ]
        .map(str::to_owned);
        let built = sandbox
            .run("flux", &args.each_ref().map(String::as_str))
            .await?;
        assert_mentions(&built, &[&format!("image: registry.example/{name}:")]);
        assert!(
            !built.contains("caBundle"),
            "a field that is not declared cannot drift"
        );

        let objects = kustomize(&sandbox, &overlay).await?;
        let checked: Vec<_> = items(&flux["spec"]["healthChecks"])
            .iter()
            .map(|check| &check["name"])
            .collect();
        assert_eq!(
            checked,
            workloads(&objects)
                .map(|workload| &workload["metadata"]["name"])
                .collect::<Vec<_>>()
        );
        assert_eq!(
            read(&format!("deploy/argocd/{controller}.yaml"))?["spec"]["source"]["path"],
            overlay
        );
    }
    Ok(())
}

#[tokio::test]
async fn all_five_work_side_by_side_and_export_every_metric_that_is_charted_or_alerted_on()
-> Result<()> {
    let local = Local::start().await?;
    let mut installed = local.install(&CONTROLLERS, local.sandbox.port()?).await?;
    story::all(&local, &story::Plain).await?;

    // These have a series only while something has failed. Other scenarios read them then.
    let mut exported = BTreeSet::from(
        [
            "kuik_remote_sync_failed_revision",
            "kuik_image_cache_outage_start_seconds",
            "kuik_image_cache_outage_workloads",
        ]
        .map(str::to_owned),
    );
    for process in installed.processes() {
        exported.extend(
            process
                .admin("/metrics")
                .await?
                .body
                .lines()
                .filter_map(|line| line.split(['{', ' ']).next())
                .map(str::to_owned),
        );
    }
    let alerts = read("deploy/alerts.yaml")?;
    let dashboard = read("deploy/dashboard.json")?;
    let panels = items(&dashboard["panels"])
        .iter()
        .flat_map(|panel| items(&panel["targets"]));
    let rules = items(&alerts["groups"][0]["rules"]);
    exported.extend(rules.iter().map(|rule| text(&rule["record"]).to_owned()));
    for query in rules
        .iter()
        .chain(panels)
        .map(|holder| text(&holder["expr"]))
    {
        let words = query.split(|c: char| !c.is_ascii_alphanumeric() && !"_:".contains(c));
        let names: Vec<_> = words
            .filter(|word| word.matches('_').count() >= 2 || word.starts_with("kuik"))
            .filter(|word| !word.ends_with("_over_time") && *word != "app_kubernetes_io_name")
            .collect();
        names
            .first()
            .with_context(|| format!("{query} names no metric"))?;
        assert!(names.iter().all(|name| exported.contains(*name)), "{query}");
    }

    let tables = [
        ("cachedimages", ["/shop/web:1.0 ", "Ready", "Cached"]),
        (
            "repositories.kuik.enix.io",
            ["/shop/web ", "Ready", "is cached"],
        ),
        ("imagerepositories", ["/shop/api ", "True", "3 tags"]),
        ("imagepolicies", ["1.10.0", "True", "resolved"]),
        (
            "alternateimagesources",
            ["/gone/worker ", "True", "Watching"],
        ),
        ("imagelists", ["Completed", "MESSAGE", "removed"]),
        ("remoterootsyncsets", ["REVISION", "Ready", "are ready"]),
    ];
    for (kind, parts) in tables {
        assert_mentions(local.api.kubectl(&["get", kind]).await?, &parts);
    }
    Ok(())
}
