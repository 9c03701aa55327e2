//! Names that look alike and are not, and names that differ and are one.

use anyhow::{Result, ensure};
use kuik_tests::{
    api::text, eventually, front::Front, image::Image, objects::pod, pki::Authority, tunnel::Tunnel,
};
use serde_json::Value;

use super::World;

impl World {
    /// Runs a pod with the images, and gives the digest that the node pulled for each.
    async fn run(&self, name: &str, images: &[&str]) -> Result<Vec<String>> {
        self.api.create(pod(name, "node-a", images)).await?;
        let running = self.api.phase("Pod", name, "Running").await?;
        let digest = |status: &Value| {
            text(&status["imageID"])
                .rsplit('@')
                .next()
                .unwrap_or_default()
                .to_owned()
        };
        Ok(
            kuik_tests::api::items(&running["status"]["containerStatuses"])
                .iter()
                .map(digest)
                .collect(),
        )
    }

    /// Waits until there are exactly `count` CachedImages, all Ready.
    async fn ready_images(&self, count: usize) -> Result<Vec<Value>> {
        eventually("the CachedImages", async || {
            let all = self.api.list("CachedImage").await?;
            ensure!(
                all.len() == count
                    && all
                        .iter()
                        .all(|object| object["status"]["phase"] == "Ready"),
                "{}",
                Value::from(all)
            );
            Ok(all)
        })
        .await
    }
}

/// Docker Hub and two named registries are played on loopback, behind `HTTPS_PROXY` and a private
/// authority.
#[tokio::test]
async fn hosts_ports_and_hub_users_reach_the_right_upstream() -> Result<()> {
    let mut world = World::prepare().await?;
    let authority = Authority::new()?;
    let tls = authority
        .issue(&["registry-1.docker.io", "registry", "reg.example"])?
        .acceptor(None)?;
    let hub = Front::start(&world.sandbox, Some(&world.upstream), Some(tls.clone()))?;
    let private = Front::start(&world.sandbox, Some(&world.mirror), Some(tls))?;
    let routes = [
        ("registry-1.docker.io:443", &hub),
        ("registry:5000", &private),
        ("reg.example:5000", &private),
    ];
    let tunnel = Tunnel::start(&world.sandbox, &routes)?;
    let trust = world.sandbox.write("ca.pem", authority.pem())?;
    for process in world
        .cache
        .proxies
        .iter_mut()
        .chain([&mut world.cache.controller])
    {
        process
            .command
            .envs([("HTTPS_PROXY", &tunnel.url), ("HTTP_PROXY", &tunnel.url)])
            .env_remove("NO_PROXY");
        process
            .command
            .args(["--root-certificate-authorities", &trust]);
    }
    world.launch().await?;
    let [nginx, user, dotless, untagged] = ["nginx", "user", "dotless", "untagged"].map(Image::new);
    world.upstream.push("library/nginx:latest", &nginx).await?;
    world.upstream.push("reg-1/app:1", &user).await?;
    world.upstream.push("registry-5000/app:1", &user).await?;
    world.mirror.push("app:1", &dotless).await?;
    world.mirror.push("app:latest", &untagged).await?;

    let spellings = [
        "nginx",
        "library/nginx:latest",
        "docker.io/nginx",
        "index.docker.io/library/nginx",
    ];
    assert_eq!(
        world.run("nginx", &spellings).await?,
        [nginx.digest.as_str(); 4]
    );
    assert_eq!(
        world.ready_images(1).await?[0]["metadata"]["name"],
        "docker.io-library-nginx-latest"
    );
    let pulled = world
        .run(
            "dashes",
            &["registry:5000/app:1", "reg-1/app:1", "reg.example:5000/app"],
        )
        .await?;
    assert_eq!(
        pulled,
        [
            dotless.digest.as_str(),
            user.digest.as_str(),
            untagged.digest.as_str()
        ]
    );
    assert_eq!(
        world
            .api
            .get("CachedImage", "reg.example-5000-app-latest")
            .await?["spec"]["sourceImage"],
        "reg.example:5000/app"
    );

    let lookalike = world
        .api
        .create(pod("lookalike", "elsewhere", &["registry-5000/app:1"]))
        .await?;
    assert_eq!(
        lookalike["spec"]["containers"][0]["image"],
        "registry-5000/app:1"
    );
    world.ready_images(5).await?;
    crate::audit::expect(&world.api, "lookalike", "at-risk", "has the same name").await?;
    assert_eq!(
        world.pull("registry:5000/app:1").await?,
        dotless.digest.as_str(),
        "a lookalike cannot take over a name"
    );
    assert!(
        tunnel
            .requests()
            .iter()
            .all(|head| !head.contains("127.0.0.1")),
        "the API server and the cache are dialled directly"
    );
    Ok(())
}

#[tokio::test]
async fn lookalike_long_and_pinned_names_are_kept_apart() -> Result<()> {
    let world = World::start(&[]).await?;
    let long = format!("{}:{}", "a".repeat(200), "t".repeat(100));
    let mut images = Vec::new();
    let mut digests = Vec::new();
    for name in [
        "team/a-b:1",
        "team/a_b:1",
        "team-a/b:1",
        "team/a-b:RC1",
        "team/a-b:rc1",
        &long,
        "pinned:1",
    ] {
        let content = Image::new(name);
        images.push(world.publish(name, &content).await?);
        digests.push(content.digest.to_string());
    }
    images[6] = format!(
        "{}@{}",
        images[6].replace("pinned:1", "pinned:no-such-tag"),
        digests[6]
    );
    assert_eq!(
        world
            .run(
                "web",
                &images.iter().map(String::as_str).collect::<Vec<_>>()
            )
            .await?,
        digests
    );
    world.ready_images(7).await?;
    assert_eq!(world.api.list("Repository").await?.len(), 5);
    world.upstream.stop();
    for (image, digest) in images.iter().zip(digests) {
        assert_eq!(world.pull(image).await?, digest);
    }

    // Their rewritten names would be invalid, so they start from upstream.
    let near_the_limit = world
        .mirror
        .push(&format!("{}:1", "b".repeat(235)), &Image::new("long"))
        .await?;
    world.run("near-the-limit", &[&near_the_limit]).await?;
    let as_written = [
        "[2001:db8::1]:5000/app:1",
        "Reg.Example/app:1",
        "localhost:5001/app:1",
    ];
    let admitted = world
        .api
        .create(pod("as-written", "elsewhere", &as_written))
        .await?;
    assert_eq!(
        [0, 1, 2].map(|n| text(&admitted["spec"]["containers"][n]["image"])),
        as_written
    );
    Ok(())
}
