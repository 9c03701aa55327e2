//! Getting a set of images ready to be carried elsewhere: `cache add -f`, `cache list`, `export -n`,
//! and importing what other tools have saved.

use std::fs::File;

use anyhow::{Context, Result};
use kuik_tests::{
    Local,
    api::{Api, items, text},
    cache::ImageCache,
    cosign::{self, Format},
    eventually,
    image::{Image, layer},
    manual,
    objects::{pod, pod_spec, with, workload},
    sandbox,
};
use serde_json::Value;

use crate::assert_mentions;

/// The exit code of a command, and the images that it has printed.
async fn images(api: &Api, args: &[&str]) -> Result<(i32, Vec<String>)> {
    let output = api.kuik(&[args, &["-o", "json"]].concat()).await?;
    let report: Value = serde_json::from_str(&output.stdout)?;
    let names = items(&report["items"])
        .iter()
        .map(|item| text(&item["image"]).into());
    Ok((output.code, names.collect()))
}

#[tokio::test]
async fn files_are_cached_and_a_namespace_is_listed_and_exported() -> Result<()> {
    let local = Local::start().await?;
    let api = &local.api;
    let _cache = ImageCache::start(&local, &[], &[]).await?;
    let job = local.upstream.push("job:1", &Image::new("job")).await?;
    let web = local.upstream.push("web:1", &Image::new("web")).await?;
    let at_zero = |name: &str, image: &str| {
        let deployment = with(
            workload("Deployment", name, pod_spec(&[image])),
            "/spec/replicas",
            0,
        );
        with(deployment, "/metadata/namespace", "shop")
    };

    let mistyped = local
        .sandbox
        .write("mistyped", format!("{job}\nNot An Image\n"))?;
    let refused = api.kuik(&["cache", "add", "-f", &mistyped]).await?;
    assert_mentions(refused.stderr, &["mistyped", "line 2"]);
    assert!(api.list("CachedImage").await?.is_empty());

    let names = local
        .sandbox
        .write("names", format!("# Jobs\r\n{job}\r\n"))?;
    api.kuik(&["cache", "retain", "--wait", "-f", &names])
        .await?
        .success()?;
    let manifests = serde_yaml::to_string(&at_zero("web", &web))?;
    let manifests = local.sandbox.write("manifests", manifests)?;
    let mut piped = local.sandbox.command("kubectl-kuik")?;
    piped
        .args(["cache", "add", "--wait", "-f", "-"])
        .env("KUBECONFIG", &api.kubeconfig)
        .stdin(File::open(manifests)?);
    sandbox::output(piped).await?.success()?;
    assert_eq!(
        images(api, &["cache", "list"]).await?,
        (0, vec![job.clone(), web.clone()])
    );

    api.namespace("shop").await?;
    api.create(at_zero("web", &web)).await?;
    eventually("the list to show each use", async || {
        let table = api.kuik(&["cache", "list"]).await?.success()?;
        Ok(["retained", "workload", "KiB", "Ready"]
            .iter()
            .all(|word| table.contains(word)))
    })
    .await?;
    assert_eq!(
        images(api, &["cache", "list", "-n", "shop"]).await?,
        (0, vec![web.clone()])
    );

    let directory = local.sandbox.path("export").display().to_string();
    let of_shop = ["export", &directory, "-n", "shop"];
    assert_eq!(images(api, &of_shop).await?, (0, vec![web.clone()]));
    let absent = format!("{}/absent:1", local.upstream.host);
    api.create(at_zero("absent", &absent)).await?;
    assert_eq!(images(api, &of_shop).await?, (1, vec![web]));
    let both = api.kuik(&["export", &directory, &job, "-l", "a=b"]).await?;
    assert_mentions(both.stderr, &["not both"]);
    Ok(())
}

/// How each tool saves `IMAGE` to `PATH`. The flags say whether that has the image's whole name, and
/// whether it has the registry's own manifest.
const WRITERS: [(&str, bool, bool); 9] = [
    (
        "crane pull --format=oci --annotate-ref IMAGE PATH",
        true,
        true,
    ),
    ("crane pull --format=oci IMAGE PATH", false, true),
    ("crane pull IMAGE PATH", true, false),
    ("SKOPEO oci:PATH:1", false, true),
    ("SKOPEO oci:PATH", false, true),
    ("SKOPEO oci-archive:PATH:IMAGE", true, true),
    ("SKOPEO docker-archive:PATH:IMAGE", true, false),
    (
        "SKOPEO docker-archive:PATH.tar:IMAGE && gzip <PATH.tar >PATH",
        true,
        false,
    ),
    (
        "oras copy --recursive --from-plain-http --to-oci-layout IMAGE PATH:1",
        false,
        true,
    ),
];

#[tokio::test]
async fn what_other_tools_have_saved_is_imported_and_starts_a_pod() -> Result<()> {
    let local = Local::start().await?;
    let (api, directory) = (&local.api, local.sandbox.directory());
    let cache = ImageCache::start(&local, &[], &[]).await?;
    let mut saved = Vec::new();
    for (number, (line, _, _)) in WRITERS.into_iter().enumerate() {
        let path = format!("saved-{number}");
        let is_oras = line.starts_with("oras");
        let mut content = Image::with_layers(vec![layer(&[(&path, b"content")])]);
        if is_oras {
            content = Image::index(vec![content]);
        }
        let image = local.upstream.push(&format!("{path}:1"), &content).await?;
        if is_oras {
            cosign::sign(&local.sandbox, &image, Format::Bundle).await?;
        }
        let line = line
            .replace(
                "SKOPEO",
                "skopeo copy --insecure-policy --src-tls-verify=false docker://IMAGE",
            )
            .replace("IMAGE", &image)
            .replace("PATH", &path);
        manual::run(api, directory, &line).await?.success()?;
        saved.push((directory.join(path).display().to_string(), image, content));
    }

    local.upstream.stop();
    for (number, (path, image, content)) in saved.iter().enumerate() {
        let (writer, has_name, has_manifest) = WRITERS[number];
        let mut import = vec!["import", path, "--public", "--wait"];
        if !has_name {
            assert_mentions(api.kuik(&import).await?.stderr, &["no whole name"]);
            import.push(image);
        }
        api.kuik(&import).await?.success().context(writer)?;
        let name = format!("pod-{number}");
        api.create(pod(&name, "node-a", &[image])).await?;
        let running = api.phase("Pod", &name, "Running").await?;
        let pulled = text(&running["status"]["containerStatuses"][0]["imageID"]);
        assert!(
            !has_manifest || pulled.ends_with(content.digest.as_str()),
            "{writer}"
        );
    }
    cosign::verify(&local.sandbox, &cache.proxied(&saved[8].1)).await?;

    let whole = std::fs::read(&saved[2].0)?;
    let cut = local.sandbox.write("cut.tar", &whole[..whole.len() / 3])?;
    let refusal = api.kuik(&["import", &cut, "--public"]).await?;
    assert_eq!(refusal.code, 2);
    assert_mentions(refusal.stderr, &["cut.tar"]);
    Ok(())
}
