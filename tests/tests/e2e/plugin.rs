//! `kubectl kuik`, run by kubectl.

use std::{collections::BTreeMap, fs};

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    Local,
    api::{Api, items, text},
    cache::{ImageCache, object_name},
    eventually,
    front::{Auth, Front},
    image::{Image, host_arch},
    objects::{object, pod, pod_spec, pull_secret, source, with, workload},
    sandbox,
};
use serde_json::{Value, json};

use crate::assert_mentions;

/// The exit code, and the verdict on each workload.
async fn audit(api: &Api, args: &[&str]) -> Result<(i32, Value)> {
    let output = api.kuik(&[&["audit", "-o", "json"], args].concat()).await?;
    let report: Value = serde_json::from_str(&output.stdout)?;
    let verdicts = items(&report["items"]).iter().map(|item| {
        (
            format!("{}/{}", text(&item["kind"]), text(&item["name"])),
            &item["verdict"],
        )
    });
    Ok((output.code, json!(verdicts.collect::<BTreeMap<_, _>>())))
}

async fn fails(api: &Api, args: &[&str], parts: &[&str]) -> Result<()> {
    let output = api.kuik(args).await?;
    assert_eq!(output.code, 2, "{output:?}");
    assert_mentions(output.stderr, parts);
    Ok(())
}

#[tokio::test]
async fn audit_gives_a_first_look_without_kuik_and_follows_each_controller_that_is_added()
-> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let content = Image::new("app");
    let front = Front::new(&local.sandbox, &local.mirror)?;
    assert_mentions(
        api.kuik(&["audit"]).await?.success()?,
        &["No workloads found in the namespace default"],
    );
    let web = local.upstream.push("web:1", &content).await?;
    let legacy = local.upstream.push("legacy:1", &content).await?;
    let alternate = local.mirror.push("legacy:1", &content).await?;
    let private = format!("{}/legacy:1", front.host);
    front.require(Auth::token("sesame"));
    api.create(workload("Deployment", "web", pod_spec(&[&web])))
        .await?;
    let opted_out = json!({"tier": "old", kuik_core::rewrite::POLICY_LABEL: "ignore"});
    api.create(with(
        pod("legacy", "node-a", &[&legacy]),
        "/metadata/labels",
        opted_out,
    ))
    .await?;
    api.namespace("other").await?;
    let spec = with(
        with(
            pod_spec(&[&private.replace(":1", ":gone")]),
            "/restartPolicy",
            "Never",
        ),
        "/imagePullSecrets",
        json!([{"name": "login"}]),
    );
    let nightly = object(
        "batch/v1",
        "CronJob",
        "nightly",
        json!({"schedule": "0 0 30 2 *", "jobTemplate": {"spec": {"template": {"spec": spec}}}}),
    );
    for object in [pull_secret("login", &front.host, "sesame"), nightly] {
        api.create(with(object, "/metadata/namespace", "other"))
            .await?;
    }
    api.until("Deployment", "web", |web| {
        web["status"]["readyReplicas"] == 1
    })
    .await?;
    api.phase("Pod", "legacy", "Running").await?;

    let both = |web: &str, legacy: &str| json!({"Deployment/web": web, "Pod/legacy": legacy});
    assert_eq!(audit(api, &[]).await?, (1, both("at-risk", "at-risk")));
    assert_eq!(
        audit(api, &["--down", &front.host]).await?,
        (0, both("unaffected", "unaffected"))
    );
    assert_eq!(
        audit(api, &["-n", "other"]).await?,
        (1, json!({"CronJob/nightly": "gone"}))
    );
    assert_eq!(
        audit(api, &["-n", "other", "--no-probe"]).await?.1,
        json!({"CronJob/nightly": "at-risk"})
    );
    assert_eq!(
        audit(api, &["-A", "-l", "tier=old", "--context=local"])
            .await?
            .1,
        json!({"Pod/legacy": "at-risk"})
    );
    let wide = api.kuik(&["audit", "-A", "-o", "wide"]).await?.stdout;
    assert_mentions(
        &wide,
        &[
            "NAMESPACE",
            "cronjob/nightly",
            "it is not cached",
            "2 at-risk, 1 gone",
        ],
    );
    assert!(!wide.contains('\u{1b}'), "there is no colour in a pipe");
    let yaml: Value = serde_yaml::from_str(&api.kuik(&["audit", "-o", "yaml"]).await?.stdout)?;
    assert_eq!(yaml["summary"], json!({"at-risk": 2}));
    assert_eq!(
        api.kuik(&["status"])
            .await?
            .success()?
            .matches("not-installed")
            .count(),
        5
    );
    assert_mentions(
        api.kuik(&["why", "pod/legacy"]).await?.success()?,
        &["there is no image cache", "it needs its registry"],
    );
    fails(api, &["audit", "--context=absent"], &["kubeconfig"]).await?;
    fails(api, &["audit", "-l", "a in ("], &["cannot list"]).await?;
    fails(api, &["why", "absent"], &["not found"]).await?;
    fails(api, &["cache", "add", &web], &["not installed"]).await?;

    let mut installed = local
        .install(&["image-failover", "image-cache"], local.sandbox.port()?)
        .await?;
    api.create(source(
        "AlternateImageSource",
        "legacy",
        [&legacy, &alternate],
    ))
    .await?;
    eventually("both to be covered", async || {
        Ok(audit(api, &["--no-probe"]).await? == (0, both("cached", "alternate")))
    })
    .await?;
    assert_eq!(audit(api, &[]).await?, (0, both("cached", "alternate")));
    let down = format!("--down={},{}", local.upstream.host, local.mirror.host);
    assert_eq!(audit(api, &[&down]).await?, (1, both("cached", "at-risk")));
    local.mirror.push("legacy:1", &Image::new("other")).await?;
    assert_eq!(audit(api, &[]).await?, (1, both("cached", "at-risk")));

    if let Some(cache) = installed.controllers.last_mut() {
        cache.process()?.terminate().await?;
    }
    assert_eq!(audit(api, &[]).await?.1["Deployment/web"], "at-risk");
    let status: Value = serde_json::from_str(&api.kuik(&["status", "-o", "json"]).await?.stdout)?;
    let health: Vec<_> = items(&status["controllers"])
        .iter()
        .map(|controller| text(&controller["health"]))
        .collect();
    assert_eq!(
        health,
        [
            "down",
            "not-installed",
            "healthy",
            "not-installed",
            "not-installed"
        ]
    );
    Ok(())
}

#[tokio::test]
async fn cache_commands_wait_for_the_cache_and_status_and_why_name_what_fails() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let _cache = ImageCache::start(&local, &[], &[]).await?;
    let image = local.upstream.push("app:1", &Image::new("first")).await?;
    let absent = format!("{}/absent:1", local.upstream.host);
    let name = object_name(&image);
    let second = Image::new("second");
    let run = async |change: &str| {
        assert_mentions(
            api.kuik(&["cache", change, &image, "--wait"])
                .await?
                .success()?,
            &[&name],
        );
        api.get("CachedImage", &name).await
    };
    assert_eq!(run("add").await?["status"]["phase"], "Ready");
    assert_eq!(run("retain").await?["spec"]["retain"], true);
    assert!(run("release").await?["spec"]["retain"].is_null());
    local.upstream.push("app:1", &second).await?;
    assert_eq!(
        run("refresh").await?["status"]["digest"],
        second.digest.hex()
    );
    assert_mentions(
        api.kuik(&["status"]).await?.success()?,
        &["image-cache      healthy"],
    );

    fails(
        api,
        &["cache", "release", &image, &absent],
        &[&absent, "nothing was changed"],
    )
    .await?;
    fails(api, &["cache", "add", "Not An Image"], &["lowercase"]).await?;
    let missing = api
        .kuik(&["cache", "add", &absent, &image, "--wait"])
        .await?;
    assert_eq!(
        (missing.code, missing.stdout.matches("failed").count()),
        (1, 1),
        "{missing:?}"
    );
    eventually(
        "an image that nothing uses to need no attention",
        async || Ok(api.kuik(&["status"]).await?.code == 0),
    )
    .await?;

    api.create(pod("web", "node-a", &[&image, &absent])).await?;
    let finding = format!("CachedImage {}: NotFound", object_name(&absent));
    eventually("it to need attention once a pod uses it", async || {
        let status = api.kuik(&["status"]).await?;
        Ok(status.code == 1 && status.stdout.contains(&finding))
    })
    .await?;
    api.until("Pod", "web", |pod| {
        pod["status"]["containerStatuses"][1]["state"]["waiting"]["message"].is_string()
    })
    .await?;
    let story: Value =
        serde_json::from_str(&api.kuik(&["why", "web", "-o", "json"]).await?.success()?)?;
    assert_mentions(
        &story["containers"][0],
        &[
            second.digest.as_str(),
            "a pod keeps its name",
            "is Ready",
            "nothing: ",
        ],
    );
    assert_mentions(
        &story["containers"][1],
        &["cannot pull", "ErrImagePull", "check the tag"],
    );
    assert_mentions(
        api.kuik(&["completion", "bash"]).await?.success()?,
        &["complete ", "audit"],
    );
    Ok(())
}

/// Access as a ServiceAccount that has one ClusterRole.
async fn holder_of(local: &Local, role: &str) -> Result<Api> {
    local
        .api
        .kubectl(&["create", "serviceaccount", role])
        .await?;
    local
        .api
        .kubectl(&[
            "create",
            "clusterrolebinding",
            role,
            "--clusterrole",
            role,
            &format!("--serviceaccount=default:{role}"),
        ])
        .await?;
    Api::connect(
        &local.sandbox,
        local.plane.kubeconfig_of("default", role).await?,
    )
    .await
}

#[tokio::test]
async fn an_export_is_read_by_other_tools_and_brings_a_wiped_store_back_with_upstream_dead()
-> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let sandbox = &local.sandbox;
    let front = Front::new(&local.sandbox, &local.upstream)?;
    let mut cache = ImageCache::start(
        &local,
        &[&format!("--insecure-registries={}", front.host)],
        &[],
    )
    .await?;
    let partial = Image::multi_platform("public");
    let secret = Image::new("private");
    let signature = Image::new("signature");
    let public = local.upstream.push("public:1", &partial).await?;
    let private = format!("{}/private:1", front.host);
    let signed = format!("public:sha256-{}.sig", partial.digest.hex());
    let signed = local.upstream.push(&signed, &signature).await?;
    local.upstream.push("private:1", &secret).await?;
    front.require(Auth::token("sesame"));
    api.create(pull_secret("login", &front.host, "sesame"))
        .await?;
    let user = |name, node| {
        with(
            pod(name, node, &[&public, &private]),
            "/spec/imagePullSecrets",
            json!([{"name": "login"}]),
        )
    };
    api.create(user("before", "elsewhere")).await?;
    for image in [&public, &private] {
        api.until_cached(image).await?;
    }
    local.upstream.stop();

    let exporter = holder_of(&local, "kuik-image-cache-export").await?;
    let importer = holder_of(&local, "kuik-image-cache-import").await?;
    let [backup, single, copy] =
        ["backup", "single", "copy"].map(|name| sandbox.path(name).display().to_string());
    fails(
        &importer,
        &["export", &backup],
        &["ClusterRole kuik-image-cache-export", "forbidden"],
    )
    .await?;
    let exported = exporter.kuik(&["export", &backup]).await?;
    assert_mentions(
        &exported.stderr,
        &[&format!("{public} is cached without linux/")],
    );
    assert_mentions(exported.success()?, &[&public, &private]);
    exporter
        .kuik(&["export", &single, &private])
        .await?
        .success()?;
    assert_mentions(
        sandbox
            .run(
                "crane",
                &["push", &single, &format!("{}/copy:1", local.mirror.host)],
            )
            .await?,
        &[secret.digest.as_str()],
    );
    let policy = sandbox.write(
        "policy.json",
        r#"{"default": [{"type": "insecureAcceptAnything"}]}"#,
    )?;
    let from = format!("oci:{backup}:{public}");
    let to = format!("oci:{copy}:r.example/foreign:1");
    sandbox
        .run(
            "skopeo",
            &[
                "--policy",
                &policy,
                "copy",
                "--preserve-digests",
                &from,
                &to,
            ],
        )
        .await?;

    // The right token for the other direction is refused by the cache itself.
    let configuration = api
        .get("MutatingWebhookConfiguration", "kuik-image-cache")
        .await?;
    let url = text(&configuration["webhooks"][0]["clientConfig"]["url"])
        .replace("/mutate", "/transfer/image");
    let token = api
        .token(
            "kuik-image-cache/kuik-image-cache-export",
            json!({"audiences": ["kuik-image-cache"]}),
        )
        .await?;
    let http = reqwest::Client::builder()
        .no_proxy()
        .tls_danger_accept_invalid_certs(true)
        .build()?;
    assert_eq!(
        http.post(&url)
            .header("kuik-token", token)
            .send()
            .await?
            .status(),
        403
    );
    assert_eq!(
        http.get(format!("{url}?image={private}"))
            .send()
            .await?
            .status(),
        403
    );

    cache.controller.kill();
    fs::remove_dir_all(&cache.store)?;
    cache.controller.start().await?;
    api.phase("CachedImage", &object_name(&public), "ErrImagePull")
        .await?;
    fails(
        &exporter,
        &["import", &backup],
        &["ClusterRole kuik-image-cache-import"],
    )
    .await?;
    let layer = format!(
        "{single}/blobs/sha256/{}",
        Digest::of(&secret.layers[0]).hex()
    );
    fs::write(&layer, vec![0; secret.layers[0].len()])?;
    fails(&importer, &["import", &single], &["corrupt"]).await?;
    fs::remove_file(&layer)?;
    fails(&importer, &["import", &single], &[&layer, "missing"]).await?;
    fails(&importer, &["import", &copy], &["--public"]).await?;
    importer
        .kuik(&["import", &backup, "--wait"])
        .await?
        .success()?;
    importer
        .kuik(&["import", &copy, "--public", "--wait"])
        .await?
        .success()?;

    api.create(user("after", "node-b")).await?;
    let pulled = api.phase("Pod", "after", "Running").await?;
    assert_mentions(
        &pulled["status"]["containerStatuses"],
        &[partial.digest.as_str(), secret.digest.as_str()],
    );
    assert_eq!(
        sandbox
            .run("crane", &["digest", &cache.proxied(&signed)])
            .await?,
        signature.digest.as_str()
    );
    let own = &partial.children[if host_arch() == "amd64" { 0 } else { 1 }];
    assert_eq!(
        sandbox
            .run("crane", &["digest", &cache.proxied("r.example/foreign:1")])
            .await?,
        own.digest.as_str()
    );
    assert_eq!(
        sandbox::http()
            .get(cache.url(&private, "manifests/1"))
            .send()
            .await?
            .status(),
        403,
        "it is still private"
    );
    Ok(())
}
