//! One suite for the stand-in of every registry: push, pull, signatures, list and delete. The
//! failover writes and deletes, and the client that all controllers share reads.

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use kuik_core::{Digest, Reference};
use kuik_tests::{
    api::{condition, text},
    cosign::{self, Format},
    front::{
        Front,
        profile::{self, PASSWORD, Profile, Quirk},
    },
    image::Image,
    objects::{pod, pull_secret},
    registry::Registry,
};
use oci_registry::{
    Client, Config, Credential, Remote,
    signatures::{PublicKey, Unverified},
};
use serde_json::{Value, json};

use super::{SOURCE, World, source};

/// This is more than one page of any registry.
const MANY_TAGS: usize = 2_345;

/// The tags of the original, and what they stand for.
struct Originals {
    signed_under_tag: Image,
    signed_by_referrer: Image,
    unsigned: Image,
}

impl Originals {
    fn by_tag(&self) -> [(&'static str, &Image); 3] {
        [
            ("tag", &self.signed_under_tag),
            ("referrer", &self.signed_by_referrer),
            ("unsigned", &self.unsigned),
        ]
    }
}

struct StandIn {
    profile: Profile,
    front: Front,
    registry: Registry,
}

struct Suite<'a> {
    world: &'a World,
    originals: &'a Originals,
    stand_in: &'a StandIn,
}

impl Suite<'_> {
    fn has(&self, quirk: Quirk) -> bool {
        self.stand_in.profile.quirks.contains(&quirk)
    }

    fn name(&self) -> &str {
        self.stand_in.profile.name
    }

    fn remote(&self, path: &str) -> Result<Remote> {
        let host = &self.stand_in.front.host;
        let client = Client::new(Config {
            insecure_registries: vec![host.clone()],
            ..Config::default()
        })?;
        let login = Credential::basic("user", PASSWORD);
        Ok(client.remote(&format!("{host}/{path}").parse()?, vec![login]))
    }

    async fn until_it_says(&self, pointer: &str, part: &str) -> Result<Value> {
        let says = |source: &Value| {
            let field = source.pointer(pointer);
            field.is_some_and(|field| field.to_string().contains(part))
        };
        self.world.api.until(SOURCE, self.name(), says).await
    }

    async fn run(&self) -> Result<()> {
        self.push().await.context("push")?;
        self.pull().await.context("pull")?;
        self.verify().await.context("signatures")?;
        self.list().await.context("list")?;
        self.delete().await.context("delete")
    }

    async fn push(&self) -> Result<()> {
        let (api, name) = (&self.world.api, self.name());
        let host = &self.stand_in.front.host;
        let original = format!("{}/{name}", self.world.upstream.host);
        for (tag, image) in self.originals.by_tag() {
            let copy = [
                "copy",
                "--recursive",
                "--from-plain-http",
                "--to-plain-http",
                &format!("{}/signed@{}", self.world.upstream.host, image.digest),
                &format!("{original}:{tag}"),
            ];
            self.world.sandbox.run("oras", &copy).await?;
        }
        let digest = &self.originals.signed_under_tag.digest;
        let signed = format!("{original}@{digest}");
        cosign::sign(&self.world.sandbox, &signed, Format::Tag).await?;
        let images = ["tag", "referrer", "unsigned"].map(|tag| format!("{original}:{tag}"));
        let images = images.each_ref().map(String::as_str);
        api.create(pod(name, "elsewhere", &images)).await?;
        api.create(pull_secret(name, host, PASSWORD)).await?;

        let list = [original, format!("{host}/team/app")];
        let fill = json!({
            "repositories": [list[1]],
            "secretRef": {"name": name},
            "deleteUnusedAfter": "1s",
        });
        api.create(source(name, &[&list], json!({"fill": fill})))
            .await?;
        if self.has(Quirk::NeedsRepositories) {
            let missing = format!("the repository {} does not exist", list[1]);
            self.until_it_says("/status/unfilled", &missing).await?;
            self.stand_in.registry.create_repository("team/app")?;
        }
        if self.has(Quirk::TakesTagsForDigests) {
            let source = self
                .until_it_says("/status/unfilled", "cannot keep a list of referrers")
                .await?;
            let told = source["status"]["unfilled"].to_string();
            ensure!(!told.contains("delete"), "{told}");
            for (tag, _) in self.originals.by_tag() {
                self.until_copied(tag).await?;
            }
            return Ok(());
        }
        api.until_condition(SOURCE, name, "Filled", "Copied")
            .await
            .map(drop)
    }

    async fn until_copied(&self, tag: &str) -> Result<()> {
        let name = format!("{}/team/app:{tag}", self.stand_in.front.host);
        let is_copied = |source: &Value| source["status"]["copies"][&name]["digest"].is_string();
        let api = &self.world.api;
        api.until(SOURCE, self.name(), is_copied).await.map(drop)
    }

    async fn pull(&self) -> Result<()> {
        let remote = self.remote("team/app")?;
        let platforms = ["linux/amd64".parse()?, "linux/arm64".parse()?];
        for (tag, image) in self.originals.by_tag() {
            let tag = Reference::Tag(tag.into());
            let content = remote.check_image(&tag, &platforms).await?;
            ensure!(content.digest == image.digest);
            for layer in image.blobs() {
                let mut blob = remote.blob(&Digest::of(&layer), None).await?;
                while blob.chunk().await?.is_some() {}
            }
        }
        Ok(())
    }

    async fn verify(&self) -> Result<()> {
        let remote = self.remote("team/app")?;
        let pem = std::fs::read(self.world.sandbox.directory().join("cosign.pub"))?;
        let keys = [PublicKey::from_pem(&pem)?];
        let originals = self.originals;
        remote
            .verify(&originals.signed_under_tag.digest, &keys)
            .await?;
        if !self.has(Quirk::TakesTagsForDigests) {
            remote
                .verify(&originals.signed_by_referrer.digest, &keys)
                .await?;
        }
        let verdict = remote.verify(&originals.unsigned.digest, &keys).await;
        ensure!(verdict == Err(Unverified::Unsigned), "{verdict:?}");
        Ok(())
    }

    async fn list(&self) -> Result<()> {
        let expected: Vec<_> = (0..MANY_TAGS).map(|tag| format!("v{tag:04}")).collect();
        let registry = &self.stand_in.registry;
        registry.list_tags_without_content("team/many", &expected)?;
        let mut listed = Vec::new();
        let remote = self.remote("team/many")?;
        remote.tags(|tag| listed.push(tag.to_owned())).await?;
        listed.sort();
        ensure!(listed == expected, "{} tags were listed", listed.len());
        Ok(())
    }

    async fn delete(&self) -> Result<()> {
        let api = &self.world.api;
        let args = ["delete", "pod", self.name(), "--force", "--grace-period=0"];
        api.output("kubectl", &args).await?.success()?;
        if self.has(Quirk::CannotDelete) {
            let source = self
                .until_it_says("/status/conditions", "CleanUpFailed")
                .await?;
            let message = text(&condition(&source, "CleanUpFailed")["message"]);
            for part in ["cannot delete", "remove spec.fill.deleteUnusedAfter"] {
                ensure!(message.contains(part), "{message}");
            }
            return Ok(());
        }
        let has_no_copy = |source: &Value| {
            source["status"]["copies"]
                .as_object()
                .is_none_or(|copies| copies.is_empty())
        };
        api.until(SOURCE, self.name(), has_no_copy).await?;
        let remote = self.remote("team/app")?;
        for (tag, image) in self.originals.by_tag() {
            let found = remote.find(&Reference::Digest(image.digest.clone())).await;
            ensure!(found.into_answer()?.is_none(), "{tag} is still there");
        }
        Ok(())
    }
}

#[tokio::test]
async fn every_registry_is_pushed_to_pulled_from_verified_listed_and_cleaned_up() -> Result<()> {
    let mut world = World::start(&[]).await?;
    world.controller.process()?.terminate().await?;
    let mut stand_ins = Vec::new();
    for profile in profile::ALL {
        let registry = Registry::start(&world.sandbox).await?;
        let front = Front::new(&world.sandbox, &registry)?;
        front.imitate(&profile, &registry);
        let insecure = ["--insecure-registries", &front.host];
        world.controller.command.args(insecure);
        stand_ins.push(StandIn {
            profile,
            front,
            registry,
        });
    }
    world.controller.start().await?;

    let originals = Originals {
        signed_under_tag: Image::multi_platform("tag"),
        signed_by_referrer: Image::multi_platform("referrer"),
        unsigned: Image::multi_platform("unsigned"),
    };
    for (tag, image) in originals.by_tag() {
        world.upstream.push(&format!("signed:{tag}"), image).await?;
    }
    let digest = &originals.signed_by_referrer.digest;
    let signed = format!("{}/signed@{digest}", world.upstream.host);
    cosign::sign(&world.sandbox, &signed, Format::Bundle).await?;

    let runs = stand_ins.iter().map(async |stand_in| {
        let suite = Suite {
            world: &world,
            originals: &originals,
            stand_in,
        };
        let failure = suite.run().await.err()?;
        Some(format!("{}: {failure:#}", suite.name()))
    });
    let failures: Vec<_> = join_all(runs).await.into_iter().flatten().collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
