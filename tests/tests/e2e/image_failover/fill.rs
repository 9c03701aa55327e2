//! A source that fills its alternates.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use axum::Json;
use http::Method;
use kuik_core::Digest;
use kuik_tests::{
    api::{condition, items, text},
    cache::ImageCache,
    consistently,
    cosign::{self, Format},
    eventually,
    front::{Auth, Fault, Front, Seen},
    image::{Image, MANIFEST, descriptor, host_arch, noise},
    objects::{pod, pod_spec, pull_secret, with, with_secret, workload},
};
use serde_json::{Value, json};

use super::{SOURCE, World, source};
use crate::assert_mentions;

impl World {
    /// A source that copies everything of `origin` to the mirror, through the second front.
    pub(super) fn filling(&self, origin: &str, mut fill: Value) -> Value {
        let list = [origin, &self.second.host].map(|host| format!("{host}/*"));
        fill["repositories"] = json!([list[1]]);
        source("all", &[&list], json!({"fill": fill}))
    }

    /// Puts a front before the upstream registry, and restarts the controller to accept it.
    pub(super) async fn add_origin(&mut self) -> Result<Front> {
        let origin = Front::new(&self.sandbox, &self.upstream)?;
        self.accept_registry(&origin.host).await?;
        Ok(origin)
    }

    /// Restarts the controller, so that it speaks plain HTTP to one more registry.
    pub(super) async fn accept_registry(&mut self, host: &str) -> Result<()> {
        self.controller.process()?.terminate().await?;
        self.controller
            .command
            .args(["--insecure-registries", host]);
        self.controller.start().await
    }

    pub(super) async fn filled(&self, reason: &str) -> Result<Value> {
        self.api
            .until_condition(SOURCE, "all", "Filled", reason)
            .await
    }

    /// What a name stands for in the mirror.
    pub(super) async fn in_mirror(&self, name: &str) -> Result<Option<Digest>> {
        let name = format!("{}/{name}", self.mirror.host);
        let output = self.api.output("crane", &["digest", &name]).await?;
        if output.code == 0 {
            return Ok(Some(output.stdout.trim().parse()?));
        }
        ensure!(output.stderr.contains("_UNKNOWN"), "{}", output.stderr);
        Ok(None)
    }

    pub(super) async fn until_in_mirror(&self, name: &str, digest: Option<&Digest>) -> Result<()> {
        let holds = async || Ok(self.in_mirror(name).await?.as_ref() == digest);
        eventually(&format!("{name} to be {digest:?}"), holds)
            .await
            .map(drop)
    }

    /// Fails unless every platform and layer of a name can be pulled from the mirror.
    pub(super) async fn pull_whole(&self, name: &str) -> Result<()> {
        let name = format!("{}/{name}", self.mirror.host);
        let layout = self.sandbox.path("layout").display().to_string();
        let args = ["pull", "--format=oci", &name, &layout];
        self.sandbox.run("crane", &args).await.map(drop)
    }

    /// Pushes an image, and has a Deployment without pods name it.
    pub(super) async fn name_in_template(&self, name: &str, content: &Image) -> Result<()> {
        let image = self.upstream.push(name, content).await?;
        let deployment = workload("Deployment", &name.replace(':', "-"), pod_spec(&[&image]));
        self.api
            .create(with(deployment, "/spec/replicas", 0))
            .await
            .map(drop)
    }
}

#[tokio::test]
async fn with_only_a_source_applied_a_pod_starts_from_a_signed_copy() -> Result<()> {
    let mut world = World::start(&[]).await?;
    world.second.require(Auth::token("push-password"));
    let web = Image::multi_platform("web");
    let pinned = Image::multi_platform("pinned");
    for (path, content, format) in [
        ("web", &web, Format::Bundle),
        ("pinned", &pinned, Format::Tag),
    ] {
        world.upstream.push(&format!("{path}:1"), content).await?;
        let name = format!("{}/{path}@{}", world.upstream.host, content.digest);
        cosign::sign(&world.sandbox, &name, format).await?;
    }
    let by_digest = format!("pinned@{}", pinned.digest);
    let images = ["web:1", &by_digest].map(|name| format!("{}/{name}", world.upstream.host));
    let new_pod = |name, node| with_secret(pod(name, node, &[&images[0], &images[1]]), "mirror");
    world.api.create(new_pod("first", "node-a")).await?;
    world.api.phase("Pod", "first", "Running").await?;

    let fill = json!({"secretRef": {"name": "mirror"}});
    world
        .api
        .create(world.filling(&world.upstream.host, fill))
        .await?;
    assert_mentions(
        &world.filled("CopyFailed").await?["status"],
        &["Secret default/mirror does not exist"],
    );
    world
        .api
        .create(pull_secret("mirror", &world.second.host, "push-password"))
        .await?;
    world.filled("Copied").await?;
    let filled = world
        .api
        .until_condition(SOURCE, "all", "Covered", "AlternatesWork")
        .await?;
    assert_eq!(world.in_mirror("web:1").await?, Some(web.digest));

    world.upstream.stop();
    world.api.create(new_pod("second", "node-b")).await?;
    world
        .running("second", 1, &format!("{}/web:1", world.second.host))
        .await?;

    world.api.delete(SOURCE, "all").await?;
    world.api.gone(SOURCE, "all").await?;
    for name in ["web:1", &by_digest] {
        world.pull_whole(name).await?;
        cosign::verify(&world.sandbox, &format!("{}/{name}", world.mirror.host)).await?;
    }
    let told = format!("{filled} {}", world.controller.process()?.log());
    assert!(!told.contains("push-password"));
    Ok(())
}

#[tokio::test]
async fn fifty_images_send_their_shared_layer_once_and_then_only_heads() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let origin = world.add_origin().await?;
    let base = noise("base", 1 << 20);
    for number in 0..50 {
        let content = Image::with_layers(vec![base.clone(), noise(&number.to_string(), 1024)]);
        world
            .upstream
            .push(&format!("app-{number}:1"), &content)
            .await?;
    }
    let images: Vec<_> = (0..50)
        .map(|number| format!("{}/app-{number}:1", origin.host))
        .collect();
    let images: Vec<_> = images.iter().map(String::as_str).collect();
    world.api.create(pod("all", "elsewhere", &images)).await?;
    let source = world.filling(&origin.host, json!({"interval": "3s"}));
    world
        .api
        .create(with(source, "/spec/checkInterval", "0"))
        .await?;
    let is_filled =
        |source: &Value| text(&condition(source, "Filled")["message"]).starts_with("each of 50");
    let filled = world.api.until(SOURCE, "all", is_filled).await?;

    let uploads = world.second.seen("/blobs/uploads/");
    assert_eq!(uploads.iter().filter(|seen| seen.body == base).count(), 1);
    assert_eq!(origin.seen(Digest::of(&base).as_str()).len(), 1);
    world.pull_whole("app-49:1").await?;

    let fronts = [&origin, &world.second];
    let before = fronts.map(|front| front.seen("").len());
    let has_passed = async || Ok(world.second.seen("").len() >= before[1] + 100);
    eventually("two more passes", has_passed).await?;
    for (front, before) in fronts.into_iter().zip(before) {
        for seen in &front.seen("")[before..] {
            assert_eq!(seen.method, Method::HEAD, "{}", seen.uri);
        }
    }
    assert_eq!(world.api.get(SOURCE, "all").await?, filled);
    Ok(())
}

#[tokio::test]
async fn a_copy_follows_its_tag_and_leaves_the_tags_of_others_alone() -> Result<()> {
    let world = World::start(&[]).await?;
    let [old, new, theirs] = ["old", "new", "theirs"].map(Image::new);
    let web = world.upstream.push("web:1", &old).await?;
    world.deploy("web", &web).await?;
    world.name_in_template("taken:1", &old).await?;
    world.mirror.push("taken:1", &theirs).await?;
    world.name_in_template("by-hand:1", &old).await?;
    world.mirror.push("by-hand:1", &old).await?;
    world.name_in_template("replaced:1", &old).await?;
    let fill = json!({"interval": "1s"});
    world
        .api
        .create(world.filling(&world.upstream.host, fill))
        .await?;
    for name in ["web:1", "replaced:1"] {
        world.until_in_mirror(name, Some(&old.digest)).await?;
    }

    world.mirror.push("replaced:1", &theirs).await?;
    for name in ["web:1", "by-hand:1", "replaced:1"] {
        world.upstream.push(name, &new).await?;
    }
    world.until_in_mirror("web:1", Some(&new.digest)).await?;
    let has_three = |source: &Value| items(&source["status"]["unfilled"]).len() == 3;
    let source = world.api.until(SOURCE, "all", has_three).await?;
    for unfilled in items(&source["status"]["unfilled"]) {
        assert_mentions(&unfilled["message"], &["which this source did not write"]);
    }
    for (name, content) in [
        ("taken:1", &theirs),
        ("by-hand:1", &old),
        ("replaced:1", &theirs),
    ] {
        assert_eq!(world.in_mirror(name).await?.as_ref(), Some(&content.digest));
    }
    assert_eq!(world.api.kuik(&["status"]).await?.code, 1);

    // A signature that comes later is copied too.
    let signed = format!("{}/web@{}", world.upstream.host, new.digest);
    cosign::sign(&world.sandbox, &signed, Format::Tag).await?;
    let copy = format!("{}/web:1", world.mirror.host);
    eventually("the signature", async || {
        cosign::verify(&world.sandbox, &copy).await
    })
    .await?;

    // The first pod still runs the old content, which must not keep a new one from the copy.
    world.upstream.stop();
    let audit = world.api.kuik(&["audit", "-o=json"]).await?;
    let audit: Value = serde_json::from_str(&audit.stdout)?;
    let of_web = items(&audit["items"])
        .iter()
        .find(|item| item["name"] == "web");
    assert_eq!(
        of_web.map(|item| text(&item["verdict"])),
        Some("alternate"),
        "{audit}"
    );
    world.scale("web", 2).await?;
    world
        .running("web", 1, &format!("{}/web:1", world.second.host))
        .await
        .map(drop)
}

/// The mirror stops answering for each image after another number of requests, and then the
/// controller is killed.
#[tokio::test]
async fn a_copy_that_ends_at_any_point_leaves_no_half_image_and_finishes_later() -> Result<()> {
    const POINTS: usize = 30;
    let mut world = World::start(&[]).await?;
    let names: Vec<_> = (0..POINTS).map(|point| format!("cut-{point}:1")).collect();
    for name in &names {
        world
            .name_in_template(name, &Image::multi_platform(name))
            .await?;
    }
    let mut counts = HashMap::<usize, usize>::new();
    world.second.when(move |seen| {
        let point: usize = seen
            .uri
            .strip_prefix("/v2/cut-")?
            .split('/')
            .next()?
            .parse()
            .ok()?;
        let count = counts.entry(point).or_default();
        *count += 1;
        match point % 3 {
            _ if *count <= point => None,
            0 => Fault::status(503),
            1 => Fault::status(403),
            _ => Fault::web_page(),
        }
    });
    let source = world.filling(&world.upstream.host, json!({}));
    world
        .api
        .create(with(source, "/spec/checkInterval", "0"))
        .await?;
    let has_tried_all = |source: &Value| {
        let status = &source["status"];
        let copies = status["copies"].as_object().into_iter().flatten();
        let done = copies
            .filter(|(_, copy)| copy["digest"].is_string())
            .count();
        done > 0 && done + items(&status["unfilled"]).len() >= POINTS
    };
    world.api.until(SOURCE, "all", has_tried_all).await?;
    world.controller.kill();

    let stored = world.api.get(SOURCE, "all").await?;
    let mut unconfirmed = 0;
    for name in &names {
        if world.in_mirror(name).await?.is_some() {
            world.pull_whole(name).await?;
            let record = &stored["status"]["copies"][format!("{}/{name}", world.second.host)];
            unconfirmed += usize::from(record["digest"].is_null());
        }
    }
    assert!(
        unconfirmed > 0,
        "no copy was cut between its tag and its record"
    );

    // Each tag moves, so one that the source had lost track of would stay behind.
    let moved = Image::multi_platform("moved");
    for name in &names {
        world.upstream.push(name, &moved).await?;
    }
    world.second.when(|_| None);
    world.controller.start().await?;
    for name in &names {
        world.until_in_mirror(name, Some(&moved.digest)).await?;
    }
    world.filled("Copied").await.map(drop)
}

#[tokio::test]
async fn what_only_the_cache_has_is_copied_from_there_for_those_who_may_have_it() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let origin = world.add_origin().await?;
    origin.require(Auth::Hub(&["sesame"]));
    let insecure = format!("--insecure-registries={}", origin.host);
    let own_arch = format!("--arch={}", host_arch());
    let _cache = ImageCache::start(&world.local, &[&insecure], &[&own_arch]).await?;

    let [plain, private] = ["plain", "private"].map(Image::new);
    let wide = Image::multi_platform("wide");
    world
        .api
        .create(pull_secret("login", &origin.host, "sesame"))
        .await?;
    for (name, content) in [
        ("plain:1", &plain),
        ("wide:1", &wide),
        ("private/app:1", &private),
    ] {
        world.upstream.push(name, content).await?;
    }
    let signed = format!("{}/plain@{}", world.upstream.host, plain.digest);
    cosign::sign(&world.sandbox, &signed, Format::Bundle).await?;
    let images =
        ["plain:1", "wide:1", "private/app:1"].map(|name| format!("{}/{name}", origin.host));
    let user = pod("user", "node-a", &images.each_ref().map(String::as_str));
    world.api.create(with_secret(user, "login")).await?;
    world.api.phase("Pod", "user", "Running").await?;
    for image in &images {
        world.api.until_cached(image).await?;
    }
    world.upstream.stop();

    world.api.namespace("other").await?;
    let elsewhere = |object| with(object, "/metadata/namespace", "other");
    world
        .api
        .create(elsewhere(pod("stranger", "elsewhere", &[&images[2]])))
        .await?;
    world
        .api
        .create(elsewhere(world.filling(&origin.host, json!({}))))
        .await?;
    let refused = world
        .api
        .until_condition(SOURCE, "other/all", "Filled", "CopyFailed")
        .await?;
    assert_mentions(&refused["status"]["unfilled"], &["the image is private"]);
    assert!(world.second.seen("/uploads/").is_empty());
    world.api.delete(SOURCE, "other/all").await?;

    world
        .api
        .create(world.filling(&origin.host, json!({})))
        .await?;
    world
        .until_in_mirror("plain:1", Some(&plain.digest))
        .await?;
    assert_mentions(world.api.event("all", "LeftOut").await?, &["private/app:1"]);
    let include = json!({"spec": {"fill": {"includePrivate": true}}});
    world.api.patch(SOURCE, "all", include).await?;
    world
        .until_in_mirror("private/app:1", Some(&private.digest))
        .await?;
    cosign::verify(&world.sandbox, &format!("{}/plain:1", world.mirror.host)).await?;
    world
        .api
        .until_condition(SOURCE, "all", "Covered", "AlternatesWork")
        .await?;
    assert_mentions(
        &world.filled("CopyFailed").await?["status"]["unfilled"],
        &["wide:1", "only the platforms"],
    );
    world.pull_whole("wide:1").await?;

    world.upstream.resume().await?;
    world.until_in_mirror("wide:1", Some(&wide.digest)).await?;
    world.filled("Copied").await?;
    world.upstream.stop();
    let stays_filled =
        async || Ok(condition(&world.api.get(SOURCE, "all").await?, "Filled")["status"] == "True");
    world
        .api
        .patch(SOURCE, "all", json!({"spec": {"fill": {"interval": "1s"}}}))
        .await?;
    world.filled("Copied").await?;
    consistently(3, "an outage changes nothing", stays_filled).await
}

/// The second front plays the registry of the image here, with the referrers API.
#[tokio::test]
async fn referrers_are_listed_under_a_tag_where_the_mirror_has_no_api() -> Result<()> {
    let world = World::start(&[]).await?;
    let [app, sbom] = ["app", "sbom"].map(Image::new);
    world.mirror.push("app:1", &app).await?;
    world.mirror.push("app:sbom", &sbom).await?;
    let listed = json!([with(
        descriptor(MANIFEST, &sbom.manifest),
        "/artifactType",
        "text/spdx"
    )]);
    let index = json!({"schemaVersion": 2, "manifests": listed});
    world
        .second
        .when_asked_for("/referrers/", move || Fault::reply(Json(index.clone())));
    world
        .api
        .create(pod(
            "app",
            "elsewhere",
            &[&format!("{}/app:1", world.second.host)],
        ))
        .await?;

    let list = [&world.second.host, &world.upstream.host].map(|host| format!("{host}/app"));
    let fill = json!({"fill": {"repositories": [list[1], "r.example/unlisted"]}});
    world.api.create(source("all", &[&list], fill)).await?;
    assert_mentions(
        world.api.reason(SOURCE, "all", "InvalidSpec").await?,
        &["r.example/unlisted", "in no list"],
    );
    let copy = format!("{}:1", list[1]);
    let discover = async || {
        world
            .sandbox
            .run("oras", &["discover", "--plain-http", &copy])
            .await
    };
    assert_mentions(
        eventually("the copy", discover).await?,
        &["text/spdx", sbom.digest.as_str()],
    );
    world.filled("InvalidSpec").await.map(drop)
}

#[tokio::test]
async fn a_chunk_that_the_mirror_refuses_is_read_again_from_its_own_start() -> Result<()> {
    let mut world = World::start(&[]).await?;
    let origin = world.add_origin().await?;
    let content = Image::with_layers(vec![noise("large", 33 << 20)]);
    world.upstream.push("app:1", &content).await?;
    let mut fault = Fault::status(503);
    let is_second_chunk = |seen: &Seen| seen.header("content-range").starts_with("16777216-");
    world
        .second
        .when(move |seen| fault.take_if(|_| is_second_chunk(seen)));
    let image = format!("{}/app:1", origin.host);
    world.api.create(pod("web", "elsewhere", &[&image])).await?;
    world
        .api
        .create(world.filling(&origin.host, json!({})))
        .await?;

    world.filled("Copied").await?;
    world.pull_whole("app:1").await?;
    let reads = origin.seen(Digest::of(&content.layers[0]).as_str());
    let ranges: Vec<_> = reads.iter().map(|seen| seen.header("range")).collect();
    assert_eq!(ranges, ["", "bytes=16777215-"]);
    Ok(())
}
