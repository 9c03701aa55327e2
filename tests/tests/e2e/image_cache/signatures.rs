//! Signatures and attestations follow their image.

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    api::{condition, items},
    cache::object_name,
    cosign::{self, Format},
    eventually,
    front::Fault,
    image::{INDEX, Image, MANIFEST, descriptor},
};
use serde_json::{Value, json};

use super::World;
use crate::assert_mentions;

impl World {
    async fn count_referrers(&self, image: &str, content: &Image) -> Result<usize> {
        let path = format!("referrers/{}", content.digest);
        let listed: Value = self.get(image, &path).await?.json().await?;
        Ok(items(&listed["manifests"]).len())
    }

    /// Gives an image a signature and an attestation.
    async fn sign(&self, path: &str, content: &Image, format: Format) -> Result<()> {
        let image = format!("{}/{path}@{}", self.upstream.host, content.digest);
        cosign::sign(&self.sandbox, &image, format).await?;
        let predicate = self.sandbox.write("predicate.json", "{}")?;
        let attest = [
            "attest",
            "--key=cosign.key",
            "--predicate",
            &predicate,
            &image,
        ];
        cosign::attach(&self.sandbox, &attest, format).await
    }

    async fn verify(&self, command: &str, image: &str, key: &str) -> Result<String> {
        self.cosign(&[
            command,
            "--key",
            key,
            "--insecure-ignore-tlog",
            &self.cache.proxied(image),
        ])
        .await
    }
}

#[tokio::test]
async fn cosign_verifies_through_the_proxy_with_upstream_dead() -> Result<()> {
    let world = World::start(&[]).await?;
    world.cosign(&["generate-key-pair"]).await?;
    world
        .cosign(&["generate-key-pair", "--output-key-prefix=other"])
        .await?;
    let mut images = Vec::new();
    for (name, format) in [
        ("referrer", Format::Bundle),
        ("tag", Format::Tag),
        ("late", Format::Tag),
    ] {
        let content = Image::multi_platform(name);
        let image = world.publish(&format!("{name}:1"), &content).await?;
        if name == "late" {
            world.use_image(name, &image, "Ready").await?;
            assert!(world.verify("verify", &image, "cosign.pub").await.is_err());
            world.sign(name, &content, format).await?;
            eventually("the late signature", async || {
                world.verify("verify", &image, "cosign.pub").await
            })
            .await?;
        } else {
            world.sign(name, &content, format).await?;
            world.use_image(name, &image, "Ready").await?;
        }
        images.push((image, content));
    }

    world.upstream.stop();
    for (image, content) in &images {
        assert_mentions(
            world.verify("verify", image, "cosign.pub").await?,
            &[content.digest.hex()],
        );
        world
            .verify("verify-attestation", image, "cosign.pub")
            .await?;
        assert!(world.verify("verify", image, "other.pub").await.is_err());
    }
    Ok(())
}

#[tokio::test]
async fn referrers_of_a_registry_with_that_api_are_kept_filtered_and_removed_with_their_image()
-> Result<()> {
    let world = World::start(&[]).await?;
    let content = Image::new("app");
    let sbom = Image::new("sbom");
    let image = world.publish("app:1", &content).await?;
    world.publish("app:sbom", &sbom).await?;
    let descriptor = |digest: &Digest| {
        json!({
            "mediaType": MANIFEST,
            "digest": digest,
            "size": sbom.manifest.len(),
            "artifactType": "text/spdx",
        })
    };
    let listed = json!({
        "schemaVersion": 2,
        "mediaType": INDEX,
        "manifests": [descriptor(&sbom.digest), descriptor(&Digest::of("gone"))],
    });
    let route = format!("referrers/{}", content.digest);
    world
        .front
        .when_asked_for("/referrers/", || Fault::status(503));
    world.retain("app", &image).await?;
    let flawed = world.api.phase("CachedImage", "app", "Ready").await?;
    assert_eq!(condition(&flawed, "UpToDate")["reason"], "SignaturesFailed");
    world
        .front
        .when_asked_for(&route, move || Fault::reply(listed.to_string()));
    world
        .api
        .until("CachedImage", "app", |object| {
            object["status"]["upToDate"] == true
        })
        .await?;

    world.front.when(|_| Fault::status(503));
    for (query, count) in [
        ("", 1),
        ("?artifactType=text%2Fspdx", 1),
        ("?artifactType=other", 0),
    ] {
        let index: Value = world
            .get(&image, &format!("{route}{query}"))
            .await?
            .json()
            .await?;
        assert_eq!(
            items(&index["manifests"]),
            &[descriptor(&sbom.digest)][..count]
        );
    }
    assert_eq!(
        world
            .pull(&image.replace("app:1", &format!("app@{}", sbom.digest)))
            .await?,
        sbom.digest.as_str()
    );
    assert_eq!(
        world.api.list("CachedImage").await?.len(),
        1,
        "{} has no object of its own",
        object_name(&image)
    );
    world.api.delete("CachedImage", "app").await?;
    world.api.gone("CachedImage", "app").await?;
    assert!(!world.cache.stores(&sbom.layers[0]));
    Ok(())
}

#[tokio::test]
async fn only_a_true_none_drops_a_cached_signature() -> Result<()> {
    let world = World::start(&[]).await?;
    let [content, signature, sbom] = ["app", "signature", "sbom"].map(Image::new);
    let image = world.publish("app:1", &content).await?;
    let list_tag = format!("sha256-{}", content.digest.hex());
    let signature_tag = format!("{list_tag}.sig");
    world
        .publish(&format!("app:{signature_tag}"), &signature)
        .await?;
    world
        .publish(
            &format!("app:{list_tag}"),
            &Image::index(vec![sbom.clone()]),
        )
        .await?;
    world.retain("app", &image).await?;
    let size = world.api.phase("CachedImage", "app", "Ready").await?["status"]["size"].take();

    for code in [403, 500, 522, 200] {
        world.front.when(move |seen| match code {
            _ if !seen.uri.contains("/manifests/sha256-") && !seen.uri.contains("/referrers/") => {
                None
            }
            200 => Fault::web_page(),
            code => Fault::status(code),
        });
        let refreshed = world.force_update("app").await?;
        assert_eq!(refreshed["status"]["size"], size, "{code}");
        assert_eq!(
            condition(&refreshed, "UpToDate")["reason"],
            "SignaturesFailed"
        );
        assert_eq!(
            world
                .status_on("node-a", &image, &format!("manifests/{signature_tag}"))
                .await?,
            200
        );
    }

    world.front.when(|_| None);
    world.upstream.delete("app", &signature).await?;
    assert_eq!(world.force_update("app").await?["status"]["upToDate"], true);
    assert_eq!(
        world
            .status_on("node-a", &image, &format!("manifests/{signature_tag}"))
            .await?,
        404
    );
    let referrers: Value = world
        .get(&image, &format!("referrers/{}", content.digest))
        .await?
        .json()
        .await?;
    assert_eq!(referrers["manifests"][0]["digest"], sbom.digest.as_str());
    Ok(())
}

#[tokio::test]
async fn a_list_of_referrers_that_was_cached_in_part_is_completed_later() -> Result<()> {
    let world = World::start(&[]).await?;
    let [content, signature, sbom] = ["app", "signature", "sbom"].map(Image::new);
    let image = world.publish("app:1", &content).await?;
    let list = Image::index(vec![signature.clone(), sbom.clone()]);
    let list_name = format!("app:sha256-{}", content.digest.hex());
    world.publish(&list_name, &list).await?;

    world
        .front
        .when_asked_for(sbom.digest.as_str(), || Fault::status(412));
    world.retain("app", &image).await?;
    world.api.phase("CachedImage", "app", "Ready").await?;
    assert_eq!(world.count_referrers(&image, &content).await?, 1);

    world.front.when(|_| None);
    assert_eq!(world.force_update("app").await?["status"]["upToDate"], true);
    assert_eq!(world.count_referrers(&image, &content).await?, 2);
    Ok(())
}

#[tokio::test]
async fn an_outdated_list_under_a_tag_does_not_stand_in_for_a_failing_referrers_api() -> Result<()>
{
    let world = World::start(&[]).await?;
    let [content, signature, sbom] = ["app", "signature", "sbom"].map(Image::new);
    let image = world.publish("app:1", &content).await?;
    let current = Image::index(vec![signature.clone(), sbom]);
    world.publish("app:referrers", &current).await?;
    let list_name = format!("app:sha256-{}", content.digest.hex());
    world
        .publish(&list_name, &Image::index(vec![signature]))
        .await?;

    world.front.when_asked_for("/referrers/", move || {
        Fault::reply(current.manifest.clone())
    });
    world.retain("app", &image).await?;
    world.api.phase("CachedImage", "app", "Ready").await?;

    // docker-registry itself answers that API with 404.
    world.front.when(|_| None);
    for _ in 0..2 {
        let refreshed = world.force_update("app").await?;
        assert_eq!(
            condition(&refreshed, "UpToDate")["reason"],
            "SignaturesFailed"
        );
        assert_eq!(world.count_referrers(&image, &content).await?, 2);
    }
    Ok(())
}

#[tokio::test]
async fn no_attachment_fails_its_image_and_the_image_is_never_taken_for_one() -> Result<()> {
    let world = World::start(&[]).await?;

    // GitLab answers the tag of the referrers' list with the image that it spells.
    let content = Image::multi_platform("gitlab");
    let image = world.publish("gitlab:1", &content).await?;
    world
        .publish(&format!("gitlab:sha256-{}", content.digest.hex()), &content)
        .await?;
    world.use_image("gitlab", &image, "Ready").await?;
    let stored = content
        .children
        .iter()
        .filter(|child| world.cache.stores(&child.layers[0]));
    assert_eq!(stored.count(), 1);

    for code in [412, 429] {
        let name = format!("attested-{code}");
        let platform = Image::new(&name);
        let attestation = Image::for_platform(&name, "unknown/unknown");
        let annotations = json!({"vnd.docker.reference.digest": platform.digest});
        let content = Image::index(vec![platform, attestation.clone()])
            .edited(|index| index["manifests"][1]["annotations"] = annotations);
        world
            .front
            .when_asked_for(attestation.digest.as_str(), move || match code {
                429 => Fault::rate_limit(600),
                code => Fault::status(code),
            });

        let image = world.publish(&format!("{name}:1"), &content).await?;
        let object = world.use_image(&name, &image, "Ready").await?;
        assert_eq!(condition(&object, "UpToDate")["reason"], "SignaturesFailed");
    }
    Ok(())
}

#[tokio::test]
async fn of_too_many_referrers_the_signatures_are_kept_and_the_rest_is_counted() -> Result<()> {
    const SIGNATURE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";
    let world = World::start(&[]).await?;
    let content = Image::new("app");
    let image = world.publish("app:1", &content).await?;
    let mut descriptors = Vec::new();
    for index in 0..70 {
        let referrer = Image::new(&format!("referrer-{index}"));
        world.publish("app:referrer", &referrer).await?;
        let mut listed = descriptor(MANIFEST, &referrer.manifest);
        listed["artifactType"] = json!(if index == 69 { SIGNATURE } else { "text/spdx" });
        descriptors.push(listed);
    }
    let listed = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": descriptors});
    let route = format!("referrers/{}", content.digest);
    world
        .front
        .when_asked_for(&route, move || Fault::reply(listed.to_string()));
    world.retain("app", &image).await?;
    let is_counted = |object: &Value| object["status"]["referrersLeftOut"] == 6;
    world.api.until("CachedImage", "app", is_counted).await?;

    world.front.when(|_| Fault::status(503));
    let served = world.get(&image, &route).await?.text().await?;
    assert_mentions(served, &[SIGNATURE]);
    assert_eq!(world.count_referrers(&image, &content).await?, 64);
    Ok(())
}
