//! An image that a pod uses throughout, and the check that its node is still served.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use kuik_core::{Digest, record::Attached};
use serde_json::Value;
use tokio::time::timeout;

use super::faults::FaultyRegistry;
use crate::{
    Local,
    api::items,
    cache::ImageCache,
    image::{Image, noise},
    objects::{pod, pulled_always, with_secret},
    sandbox,
};

/// How long a runtime waits for a reply.
const DEADLINE: Duration = Duration::from_secs(30);
/// How long a pull of a moved tag is given, so that a round does not wait for a registry that hangs.
const MOVED_TAG_DEADLINE: Duration = Duration::from_secs(11);
/// A request for a signature that is not cached waits for upstream, which is of no interest here.
const GLANCE: Duration = Duration::from_secs(1);

/// How an image is pulled.
#[derive(Clone, Copy)]
pub struct Variety {
    /// Its repository, less a number.
    path: &'static str,
    has_secret: bool,
    pub is_pulled_always: bool,
}

pub const VARIETIES: [Variety; 5] = [
    Variety {
        path: "open/plain",
        has_secret: false,
        is_pulled_always: false,
    },
    Variety {
        path: "open/with-secret",
        has_secret: true,
        is_pulled_always: false,
    },
    Variety {
        path: "open/always",
        has_secret: false,
        is_pulled_always: true,
    },
    Variety {
        path: "private/plain",
        has_secret: true,
        is_pulled_always: false,
    },
    Variety {
        path: "private/always",
        has_secret: true,
        is_pulled_always: true,
    },
];

pub struct Subject<'a> {
    pub image: String,
    pub variety: Variety,
    registry: &'a FaultyRegistry,
    path: String,
    /// All that its tag has stood for, the newest last.
    versions: Vec<Version>,
    /// The index of the version that the last whole pull has got.
    last_served: usize,
    http: reqwest::Client,
}

struct Version {
    content: Image,
    signature: Image,
    referrer: Image,
    /// Once this holds, the two must be served for as long as the version is.
    were_attachments_served: bool,
}

impl<'a> Subject<'a> {
    /// Pushes the image, and gives it a pod on the first node. `secret` is the registry's pull
    /// secret.
    pub async fn create(
        local: &Local,
        registry: &'a FaultyRegistry,
        secret: &str,
        variety: Variety,
    ) -> Result<Self> {
        let path = format!("{}-{secret}", variety.path);
        let mut subject = Self {
            image: format!("{}/{path}:1", registry.front.host),
            variety,
            registry,
            path,
            versions: Vec::new(),
            last_served: 0,
            http: sandbox::http(),
        };
        subject.move_tag(local).await?;

        let mut user = pod(&subject.path.replace('/', "-"), "node-a", &[&subject.image]);
        if variety.has_secret {
            user = with_secret(user, secret);
        }
        if variety.is_pulled_always {
            user = pulled_always(user);
        }
        local.api.create(user).await?;
        Ok(subject)
    }

    /// Pushes a new version, with a signature under cosign's tag and a referrer.
    pub async fn move_tag(&mut self, local: &Local) -> Result<()> {
        let path = &self.path;
        let seed = format!("{path} {}", self.versions.len());
        let version = Version {
            content: Image::with_layers(vec![noise("base", 50_000), noise(&seed, 20_000)]),
            signature: Image::new(&format!("{seed} signature")),
            referrer: Image::new(&format!("{seed} referrer")),
            were_attachments_served: false,
        };

        let digest = &version.content.digest;
        let signature_name = format!("{path}:{}", Attached::tag(digest, ".sig"));
        local
            .upstream
            .push(&signature_name, &version.signature)
            .await?;
        self.registry
            .attach(local, path, digest, &version.referrer)
            .await?;
        local
            .upstream
            .push(&format!("{path}:1"), &version.content)
            .await?;
        self.versions.push(version);
        Ok(())
    }

    /// Fails unless the cache serves some whole version, with its attachments if it ever has.
    ///
    /// A registry that names a new version and then withholds it fails the pull, as it does without
    /// kuik. The cache must then still hold a version for the rescue.
    pub async fn check_served(&mut self, cache: &ImageCache) -> Result<()> {
        if self.last_served == self.versions.len() - 1 {
            return self.pull_by_tag(cache).await;
        }
        if let Ok(Ok(())) = timeout(MOVED_TAG_DEADLINE, self.pull_by_tag(cache)).await {
            return Ok(());
        }
        let mut failures = Vec::new();
        for index in self.last_served..self.versions.len() {
            match self.check_version(cache, index).await {
                Ok(()) => return Ok(()),
                Err(error) => failures.push(format!("version {index}: {error:#}")),
            }
        }
        bail!("no version of {} is whole: {failures:?}", self.image)
    }

    async fn pull_by_tag(&mut self, cache: &ImageCache) -> Result<()> {
        let mut index = self.served_version(cache).await?;
        while let Err(error) = self.check_version(cache, index).await {
            // A version that was replaced during the pull may have made room already. A node starts
            // over too.
            let now_served = self.served_version(cache).await?;
            if now_served == index {
                return Err(error.context(format!("version {index} of {}", self.image)));
            }
            index = now_served;
        }
        self.last_served = index;
        Ok(())
    }

    /// Fails unless the cache serves the newest version, with its attachments.
    pub async fn check_current(&mut self, cache: &ImageCache) -> Result<()> {
        let newest = self.versions.len() - 1;
        ensure!(
            self.served_version(cache).await? == newest,
            "{} is not the newest",
            self.image
        );
        self.versions[newest].were_attachments_served = true;
        self.pull_by_tag(cache).await
    }

    async fn served_version(&self, cache: &ImageCache) -> Result<usize> {
        let manifest = self.get(cache, "manifests/1", DEADLINE).await?;
        let mut versions = self.versions.iter();
        versions
            .position(|version| version.content.manifest == manifest)
            .context("the manifest is none of ours")
    }

    async fn check_version(&mut self, cache: &ImageCache, index: usize) -> Result<()> {
        let version = &self.versions[index];
        self.check_content(cache, &version.content, DEADLINE)
            .await?;
        if version.were_attachments_served {
            return self.check_attachments(cache, version, DEADLINE).await;
        }
        let glance = self.check_attachments(cache, version, GLANCE).await;
        self.versions[index].were_attachments_served = glance.is_ok();
        Ok(())
    }

    async fn check_attachments(
        &self,
        cache: &ImageCache,
        version: &Version,
        deadline: Duration,
    ) -> Result<()> {
        let subject = &version.content.digest;
        let signature = self
            .get(
                cache,
                &format!("manifests/{}", Attached::tag(subject, ".sig")),
                deadline,
            )
            .await?;
        ensure!(
            signature == version.signature.manifest,
            "the signature is wrong"
        );

        let listed = self
            .get(cache, &format!("referrers/{subject}"), deadline)
            .await?;
        let listed: Value = serde_json::from_slice(&listed)?;
        let digests: Vec<_> = items(&listed["manifests"])
            .iter()
            .map(|entry| &entry["digest"])
            .collect();
        ensure!(
            digests == [version.referrer.digest.as_str()],
            "the referrers are {listed}"
        );

        self.check_content(cache, &version.signature, deadline)
            .await?;
        self.check_content(cache, &version.referrer, deadline).await
    }

    async fn check_content(
        &self,
        cache: &ImageCache,
        content: &Image,
        deadline: Duration,
    ) -> Result<()> {
        let blobs = content.blobs().into_iter().map(|blob| ("blobs", blob));
        for (collection, bytes) in blobs.chain([("manifests", content.manifest.clone())]) {
            let rest = format!("{collection}/{}", Digest::of(&bytes));
            ensure!(
                self.get(cache, &rest, deadline).await? == bytes,
                "{rest} has wrong bytes"
            );
        }
        Ok(())
    }

    /// A reply that the proxy has got from upstream instead does not count.
    async fn get(&self, cache: &ImageCache, rest: &str, deadline: Duration) -> Result<Bytes> {
        let url = cache.url(&self.image, rest);
        let reply = self.http.get(&url).timeout(deadline).send().await?;
        let status = reply.status();
        let is_from_cache = reply.headers().contains_key("kuik-cache");
        let body = reply.bytes().await?;
        ensure!(
            status.is_success(),
            "{url}: {status}: {}",
            String::from_utf8_lossy(&body)
        );
        ensure!(is_from_cache, "{url} has come from upstream");
        Ok(body)
    }
}
