//! The proxy as the runtime's mirror.

use std::fs;

use anyhow::{Context, Result};
use kuik_core::Digest;
use kuik_tests::{
    Mode, consistently, controller::kustomize, eventually, front::Auth, image::Image, objects::pod,
    sandbox,
};

use super::World;
use crate::assert_mentions;

impl World {
    /// Gives the proxies the role that a mirror needs.
    pub(super) async fn allow_mirror(&self) -> Result<()> {
        let mut objects = kustomize(&self.sandbox, "kustomize/overlays/image-cache/mirror").await?;
        objects.retain(|object| object["metadata"]["name"] == "kuik-image-cache-mirror");
        self.api.apply(&objects).await
    }
}

#[tokio::test]
async fn pods_stay_untouched_and_the_runtime_s_files_come_back_as_they_were() -> Result<()> {
    let mut world = World::prepare().await?;
    let root = world.sandbox.path("certs.d");
    let theirs = "# by hand\r\nserver = \"https://r.example\"\r\n\r\n[host.\"https://m.example\"]\r\n  skip_verify = true";
    let files = [
        ("r.example/hosts.toml", theirs),
        ("broken.example/hosts.toml", "server = "),
        ("tls.example/ca.crt", "pem"),
    ];
    for (name, content) in files {
        fs::create_dir_all(root.join(name).parent().context("it has no directory")?)?;
        fs::write(root.join(name), content)?;
    }
    world.cache.controller.command.arg("--rewrite-images=false");
    world.cache.proxies[0]
        .command
        .arg("--containerd-hosts-dir")
        .arg(&root);
    world.cache.proxies[0].start().await?;
    // After kill -9 the files are found with the mirror in them.
    world.cache.proxies[0].start().await?;
    world.cache.controller.start().await?;

    let hosts = |directory: &str| {
        let file: toml_edit::DocumentMut =
            fs::read_to_string(root.join(directory).join("hosts.toml"))?.parse()?;
        anyhow::Ok(
            file["host"]
                .as_table()
                .context("no hosts")?
                .iter()
                .map(|(host, _)| host.to_owned())
                .collect::<Vec<_>>(),
        )
    };
    let mirror = hosts("_default")?.remove(0);
    assert_eq!(
        (hosts("r.example")?, hosts("tls.example")?),
        (
            vec![mirror.clone(), "https://m.example".into()],
            vec![mirror.clone()]
        )
    );
    assert_mentions(
        world.cache.proxies[0].process()?.log(),
        &["broken.example/hosts.toml is left as it is"],
    );

    let content = Image::new("app");
    let image = world.publish("team/app:1", &content).await?;
    let admitted = world.api.create(pod("web", "elsewhere", &[&image])).await?;
    assert_eq!(admitted["spec"]["containers"][0]["image"], image);
    assert!(
        admitted["metadata"]["labels"].is_null() && admitted["metadata"]["annotations"].is_null()
    );
    world.api.until_cached(&image).await?;
    world.upstream.stop();
    let get = |rest: String| {
        sandbox::http()
            .get(format!(
                "{mirror}/v2/team/app/{rest}?ns={}",
                world.front.host
            ))
            .send()
    };
    assert_eq!(
        get("manifests/1".into()).await?.bytes().await?,
        content.manifest
    );
    assert_eq!(
        get(format!("blobs/{}", Digest::of(&content.layers[0])))
            .await?
            .bytes()
            .await?,
        content.layers[0]
    );
    assert_eq!(
        get("manifests/unnamed".into()).await?.status(),
        404,
        "containerd then goes on to the next host"
    );

    world.cache.proxies[0].process()?.terminate().await?;
    for (name, content) in files {
        assert_eq!(fs::read_to_string(root.join(name))?, content);
    }
    assert!(!root.join("_default").exists() && !root.join("tls.example/hosts.toml").exists());
    Ok(())
}

#[tokio::test]
async fn a_proxy_that_the_runtime_goes_past_is_not_ready_and_says_what_to_set() -> Result<()> {
    let mut world = World::prepare().await?;
    world.allow_mirror().await?;
    let root = world.sandbox.path("certs.d");
    world.cache.controller.command.arg("--rewrite-images=false");
    world.cache.proxies[0]
        .command
        .arg("--containerd-hosts-dir")
        .arg(&root);
    for process in world
        .cache
        .proxies
        .iter_mut()
        .chain([&mut world.cache.controller])
    {
        process.start().await?;
    }
    let proxy = &world.cache.proxies[0];

    // The simulated node reads no hosts.toml, like a containerd without config_path. Starting what
    // it holds is no pull.
    let held = world.publish("held:1", &Image::new("held")).await?;
    world.nodes.get("node-a")?.runtime.state().add(&[&held]);
    world.api.create(pod("held", "node-a", &[&held])).await?;
    world.api.phase("Pod", "held", "Running").await?;
    consistently(5, "it stays ready", async || {
        Ok(proxy.admin("/readyz").await?.status == 200)
    })
    .await?;
    eventually("the audit to pass", async || {
        world.api.kuik(&["audit", "--no-probe"]).await?.success()
    })
    .await?;

    let pulled = world.publish("pulled:1", &Image::new("pulled")).await?;
    world
        .api
        .create(pod("pulled", "node-a", &[&pulled]))
        .await?;
    eventually("it to notice", async || {
        Ok(proxy.admin("/readyz").await?.status == 503)
    })
    .await?;
    assert_mentions(
        proxy.admin("/readyz").await?.body,
        &["default/pulled", "config_path", &root.to_string_lossy()],
    );
    eventually("the audit to fail", async || {
        Ok(world.api.kuik(&["audit", "--no-probe"]).await?.code == 1)
    })
    .await?;
    let findings = [
        "proxies: no proxy is ready on node-a",
        "pulls: the runtime ignores the mirror on node-a, node-b.",
    ];
    world.doctor_finds(&findings).await?;

    let as_mirror = format!(
        "http://127.0.0.1:{}/v2/pulled/manifests/1?ns={}",
        world.cache.port, world.front.host
    );
    sandbox::http().get(as_mirror).send().await?;
    proxy.ready().await
}

#[tokio::test]
async fn cri_o_s_file_follows_the_repositories_and_skopeo_pulls_by_it_in_an_outage() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    world.allow_mirror().await?;
    let root = world.sandbox.path("containers");
    let drop_in = root.join("registries.conf.d/zz-kuik.conf");
    fs::create_dir_all(root.join("registries.conf.d"))?;
    let theirs = format!(
        "[[registry]]\r\nlocation = {:?}\r\ninsecure = true\r\n",
        world.front.host
    );
    fs::write(root.join("registries.conf"), theirs)?;
    world.cache.controller.command.arg("--runtime-mirror");
    let proxy = &mut world.cache.proxies[0].command;
    proxy.arg("--crio-registries-dir").arg(&root);
    proxy.arg("--crio-config-dir").arg(root.join("absent"));
    world.launch().await?;

    let content = Image::new("app");
    let image = world.publish("team/app:1", &content).await?;
    world.use_image("web", &image, "Ready").await?;
    eventually("the repository's entry", async || {
        Ok(fs::read_to_string(&drop_in)?.contains("team/app"))
    })
    .await?;
    world.upstream.stop();
    // skopeo reads these files with the library that CRI-O does.
    let mut copy = world.sandbox.command("skopeo")?;
    let copied = world.sandbox.path("copied");
    copy.arg("--registries-conf").arg(&drop_in);
    copy.args(["copy", "--insecure-policy", &format!("docker://{image}")]);
    copy.arg(format!("dir:{}", copied.display()));
    sandbox::output(copy).await?.success()?;
    assert_eq!(fs::read(copied.join("manifest.json"))?, content.manifest);

    world.cache.proxies[0].process()?.terminate().await?;
    assert!(!drop_in.exists());
    Ok(())
}

#[tokio::test]
async fn an_error_that_the_mirror_s_not_found_has_hidden_is_told() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    world.allow_mirror().await?;
    let controller = &mut world.cache.controller.command;
    controller.args(["--runtime-mirror", "--ignore-images=left-alone"]);
    world.cache.proxies[0].command.arg("--platform-mirror");
    Mode::MirrorAndOnFailure.set_up_nodes(&world)?;
    world.launch().await?;

    let image = world.publish("left-alone:1", &Image::new("app")).await?;
    world.front.require(Auth::Basic("sesame"));
    world.api.create(pod("web", "node-a", &[&image])).await?;
    let told = world.api.event("web", "PullRefusalHidden").await?;
    assert_mentions(told, &[&image, "wants a login"]);
    let story = world.api.kuik(&["why", "web"]).await?.stdout;
    assert_mentions(story, &["not found", "the pod has no pull secret"]);
    Ok(())
}
