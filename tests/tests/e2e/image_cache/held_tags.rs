//! A tag that is held does not follow its registry until the new digest is released.

use anyhow::Result;
use kuik_tests::{
    Mode,
    api::{condition, text},
    cache::{object_name, point_webhook_at},
    consistently,
    cosign::{self, Format},
    eventually,
    front::Auth,
    image::{Image, host_arch},
    node::Client,
    objects::{pod, pulled_always, with, with_secret},
};
use serde_json::{Value, json};

use super::World;
use crate::assert_mentions;

const HELD_TAGS: &str = "kuik_image_cache_held_tags";

impl World {
    async fn until_hold(&self, image: &str, reason: &str) -> Result<Value> {
        let name = object_name(image);
        self.api
            .until_condition("CachedImage", &name, "TagHeld", reason)
            .await
    }

    /// Waits until new pods get `content` for a tag.
    async fn until_pinned(&self, image: &str, content: &Image) -> Result<()> {
        let pinned = format!("@{}", content.digest);
        eventually(&format!("{image} to be pinned {pinned}"), async || {
            let admitted = self
                .api
                .dry_run(&pod("probe", "elsewhere", &[image]))
                .await?;
            Ok(text(&admitted["spec"]["containers"][0]["image"]).ends_with(&pinned))
        })
        .await
        .map(drop)
    }

    /// Adds a node that has no image, and gives the digest that a new pod runs there.
    async fn digest_on_new_node(&mut self, name: &str, mode: Mode, image: &str) -> Result<String> {
        let node = self.nodes.add(name, host_arch()).await?;
        mode.set_up_nodes(self)?;
        if *node.client.lock() == Client::ContainerdWithMirror || mode == Mode::Always {
            let mut proxy = self.cache.prepare_proxy(&self.local, name).await?;
            proxy.start().await?;
            self.cache.proxies.push(proxy);
        }
        self.digest_run_by(pulled_always(pod(name, name, &[image])))
            .await
    }

    /// Caches `app:1` with `known`, and gives its Repository this hold.
    async fn hold_by_repository(&self, known: &Image, hold: Value) -> Result<String> {
        let image = self.publish("app:1", known).await?;
        self.retain(&object_name(&image), &image).await?;
        let is_owned = |object: &Value| object["metadata"]["ownerReferences"].is_array();
        let cached = self.api.until_image(&image, is_owned).await?;
        let repository = text(&cached["metadata"]["ownerReferences"][0]["name"]);
        let patch = json!({"spec": {"holdMovedTags": hold}});
        self.api.patch("Repository", repository, patch).await?;
        self.until_pinned(&image, known).await?;
        Ok(image)
    }

    /// Moves `app:1`, and has the cache ask about it.
    async fn move_tag(&self, content: &Image) -> Result<Value> {
        let image = self.publish("app:1", content).await?;
        self.force_update(&object_name(&image)).await
    }
}

async fn hijack_and_move_back(mode: Mode) -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    let flags = ["--hold-moved-tags=.*/app", "--hold-minimum-age=1h"];
    world
        .cache
        .controller
        .command
        .args(mode.flags())
        .args(flags);
    world.allow_mirror().await?;
    world.launch().await?;
    let known = Image::multi_platform("known");
    // The date within an image is its author's to choose.
    let hijacked = Image::new("hijacked").built_at("2001-01-01T00:00:00Z");
    let image = world.publish("app:1", &known).await?;
    let unheld = world.publish("other:1", &known).await?;
    for image in [&image, &unheld] {
        world.retain(&object_name(image), image).await?;
        world.api.until_cached(image).await?;
    }
    world.until_pinned(&image, &known).await?;

    // The first pod comes before the cache has noticed.
    world.publish("app:1", &hijacked).await?;
    let mut digests = vec![world.digest_on_new_node("unnoticed", mode, &image).await?];
    world.force_update(&object_name(&image)).await?;
    world.until_hold(&image, "Moved").await?;
    digests.push(world.digest_on_new_node("noticed", mode, &image).await?);
    digests.push(world.pull(&image).await?);
    world.cache.controller.restart().await?;
    world.until_pinned(&image, &known).await?;
    digests.push(world.digest_on_new_node("restarted", mode, &image).await?);

    let both = [known.digest.as_str(), hijacked.digest.as_str()];
    assert_mentions(
        world.api.event(&object_name(&image), "TagHeld").await?,
        &both,
    );
    let status = world.api.kuik(&["status"]).await?;
    assert_mentions(&status.stdout, &both);
    assert_eq!(status.code, 1);
    assert_eq!(world.cache.controller.metric(HELD_TAGS, "").await?, 1.0);

    world.move_tag(&known).await?;
    world.until_hold(&image, "Pinned").await?;
    digests.push(world.digest_on_new_node("moved-back", mode, &image).await?);
    assert_eq!(digests, [known.digest.as_str(); 5]);
    let layer = kuik_core::Digest::of(&hijacked.layers[0]);
    assert!(world.front.seen(layer.as_str()).is_empty());

    world.publish("other:1", &hijacked).await?;
    let followed = world.digest_on_new_node("unheld", mode, &unheld).await?;
    assert_eq!(followed, hijacked.digest.as_str());
    Ok(())
}

#[tokio::test]
async fn a_hijacked_tag_that_moves_back_has_run_nowhere_by_default() -> Result<()> {
    hijack_and_move_back(Mode::OnFailure).await
}

#[tokio::test]
async fn a_hijacked_tag_that_moves_back_has_run_nowhere_with_every_pod_rewritten() -> Result<()> {
    hijack_and_move_back(Mode::Always).await
}

#[tokio::test]
async fn a_hijacked_tag_that_moves_back_has_run_nowhere_with_the_mirror_alone() -> Result<()> {
    hijack_and_move_back(Mode::Mirror).await
}

#[tokio::test]
async fn a_digest_is_released_by_its_age_which_a_restart_keeps_and_another_move_resets()
-> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    world.launch().await?;
    let [known, first, second] = ["known", "first", "second"].map(Image::new);
    let image = world
        .hold_by_repository(&known, json!({"minimumAge": "20s"}))
        .await?;
    let hold_on = async |world: &World, content: &Image| {
        let is_held =
            |object: &Value| object["status"]["tagHold"]["newDigest"] == content.digest.as_str();
        let mut object = world.api.until_image(&image, is_held).await?;
        anyhow::Ok(object["status"]["tagHold"].take())
    };

    // Nothing asks for a refresh here, and no pod pulls the tag.
    world.publish("app:1", &first).await?;
    let earlier = hold_on(&world, &first).await?;
    world.publish("app:1", &second).await?;
    let hold = hold_on(&world, &second).await?;
    assert!(text(&hold["firstSeen"]) > text(&earlier["firstSeen"]));
    world.cache.controller.restart().await?;
    let after_restart = world.force_update(&object_name(&image)).await?["status"]["tagHold"].take();
    let until: jiff::Timestamp = text(&hold["until"]).parse()?;
    assert!(
        after_restart == hold || jiff::Timestamp::now() >= until,
        "{after_restart}"
    );

    world.until_pinned(&image, &second).await?;
    assert!(jiff::Timestamp::now() >= until);
    assert_mentions(
        world.api.event(&object_name(&image), "TagReleased").await?,
        &[second.digest.as_str()],
    );
    assert!(!world.cache.stores(&first.manifest));
    Ok(())
}

#[tokio::test]
async fn a_digest_is_released_by_the_right_key_or_by_a_person() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    world.launch().await?;
    let [known, forged, signed, accepted, later] =
        ["known", "forged", "signed", "accepted", "later"].map(Image::new);
    let sign = async |content: &Image| {
        world.publish("app:candidate", content).await?;
        let pinned = format!("{}/app@{}", world.upstream.host, content.digest);
        cosign::sign(&world.sandbox, &pinned, Format::Bundle).await
    };
    sign(&forged).await?;
    for file in ["cosign.key", "cosign.pub"] {
        std::fs::remove_file(world.sandbox.directory().join(file))?;
    }
    sign(&signed).await?;
    let key = std::fs::read_to_string(world.sandbox.directory().join("cosign.pub"))?;
    let image = world
        .hold_by_repository(&known, json!({"publicKeys": [key]}))
        .await?;

    let refused = world.move_tag(&forged).await?;
    assert_eq!(refused["status"]["digest"], known.digest.hex());
    assert_mentions(&condition(&refused, "UpToDate")["message"], &["signature"]);
    world.move_tag(&signed).await?;
    world.until_pinned(&image, &signed).await?;

    let accept = ["cache", "accept", &image, "--wait"];
    world.until_hold(&image, "Pinned").await?;
    assert_mentions(world.api.kuik(&accept).await?.stderr, &["no new digest"]);
    world.move_tag(&accepted).await?;
    world.until_hold(&image, "Moved").await?;
    world.api.kuik(&accept).await?.success()?;
    world.until_pinned(&image, &accepted).await?;
    let held_again = world.move_tag(&later).await?;
    assert_eq!(held_again["status"]["digest"], accepted.digest.hex());
    Ok(())
}

#[tokio::test]
async fn a_pod_that_could_get_around_the_hold_is_named() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    world.launch().await?;
    let image = world.publish("app:1", &Image::new("known")).await?;
    world
        .run_pod(pulled_always(pod("earlier", "node-a", &[&image])))
        .await?;
    world
        .cache
        .controller
        .command
        .args(["--hold-moved-tags=.*", "--keep-names-label=compares-images"]);
    world.cache.controller.restart().await?;
    let message_of = |object: Value| condition(&object, "TagHeld")["message"].clone();
    assert_mentions(
        message_of(world.until_hold(&image, "NotPinned").await?),
        &["default/earlier"],
    );
    assert_eq!(world.api.kuik(&["status"]).await?.code, 1);

    // A pinned pod keeps the tag in use, or else it would expire and be forgotten.
    world.until_pinned(&image, &Image::new("known")).await?;
    world
        .digest_run_by(pod("pinned", "node-b", &[&image]))
        .await?;
    world.api.delete("Pod", "earlier").await?;
    world.until_hold(&image, "Pinned").await?;
    consistently(2, "the tag does not expire", async || {
        Ok(world.api.cached_image(&image).await?["spec"]["expiresAt"].is_null())
    })
    .await?;

    let labels = json!({"compares-images": "true"});
    let kept = with(
        pod("kept", "elsewhere", &[&image]),
        "/metadata/labels",
        labels,
    );
    assert_eq!(
        world.api.create(kept).await?["spec"]["containers"][0]["image"],
        image
    );
    assert_mentions(
        message_of(world.until_hold(&image, "NotPinned").await?),
        &["default/kept"],
    );
    Ok(())
}

#[tokio::test]
async fn a_pinned_pod_starts_although_the_hijacker_has_deleted_the_known_digest() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    Mode::OnFailure.set_up_nodes(&world)?;
    world.cache.controller.command.arg("--hold-moved-tags=.*");
    world.launch().await?;
    let router = world.cache.add_router(&world.local).await?;
    point_webhook_at(&world.api, &router.host).await?;
    world.front.require(Auth::Basic("sesame"));
    world.set_password("login", "sesame").await?;
    let known = Image::multi_platform("known");
    let image = world.publish("app:1", &known).await?;
    let pod_on = |node: &str| with_secret(pod(node, node, &[&image]), "login");
    world.run_pod(pod_on("node-a")).await?;
    world.until_pinned(&image, &known).await?;

    world.upstream.delete("app", &known).await?;
    world.publish("app:1", &Image::new("hijacked")).await?;
    assert_eq!(
        world.digest_run_by(pod_on("node-b")).await?,
        known.digest.as_str()
    );
    Ok(())
}
