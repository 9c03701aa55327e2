//! Finds out which digest a tag means. Its registry may be down, or may have lost it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, bail};
use cache_client::cached_images::Summary;
use controller_kit::watch::list_pages;
use image_usage::{images, pods::Pod};
use kube::{ResourceExt, api::ListParams};
use kuik_core::{Digest, ImageRef, Repo, text::some_of};
use registry_access::pull_secrets::PullIdentity;

use crate::{
    cluster::Cluster,
    flags::ProbeFlags,
    probe::{self, Depth, Question},
    sources::Sources,
};

/// The pull secrets of so many users are tried on a registry.
const MAX_IDENTITIES: usize = 8;

/// What the cache and the failover say of images.
pub struct Known {
    pub cached: Vec<Summary>,
    pub sources: Sources,
}

/// What the pods say of a repository.
pub struct Users {
    /// The digests that run under each name.
    running: BTreeSet<(ImageRef, Digest)>,
    identities: BTreeSet<Arc<PullIdentity>>,
}

impl Users {
    pub async fn of(cluster: &Cluster, repo: &Repo) -> anyhow::Result<Self> {
        let mut running = BTreeSet::new();
        let mut identities = BTreeSet::new();
        let add = |pod: Pod| {
            for named in images::named_by(&pod).filter(|_| !pod.has_finished()) {
                if let Ok(image) = named.parse()
                    && image.repo() == repo
                {
                    let digest = named.slot.status(&pod).and_then(|status| status.digest());
                    running.extend(digest.map(|digest| (image, digest)));
                    let namespace = pod.namespace().unwrap_or_default();
                    identities.insert(Arc::new(pod.spec.pull_identity(&namespace)));
                }
            }
        };
        let listed = list_pages(&cluster.everywhere(), &ListParams::default(), add).await;
        listed.context("cannot list pods")?;
        if identities.is_empty() {
            let of_context = Pod::default().spec.pull_identity(&cluster.namespace);
            identities.insert(Arc::new(of_context));
        }
        Ok(Self {
            running,
            identities,
        })
    }

    /// A HEAD for an image, with the pull secrets of some of them.
    pub fn questions(&self, image: &ImageRef) -> impl Iterator<Item = Question> {
        let identities = self.identities.iter().take(MAX_IDENTITIES);
        identities.map(|identity| Question {
            image: image.clone(),
            identity: identity.clone(),
            depth: Depth::Name,
        })
    }
}

impl Known {
    /// Fails unless all who know the tag agree. After a hijack they do not, and to guess might
    /// withdraw the good release.
    pub async fn resolve(
        &self,
        cluster: &Cluster,
        flags: &ProbeFlags,
        image: &ImageRef,
    ) -> anyhow::Result<Digest> {
        if let Some(digest) = image.digest() {
            return Ok(digest.clone());
        }
        let mut meanings = BTreeMap::<Digest, BTreeSet<String>>::new();
        let mut add = |digest: &Digest, whose: &str| {
            meanings
                .entry(digest.clone())
                .or_default()
                .insert(whose.into());
        };
        for summary in self.cached.iter().filter(|summary| summary.image == *image) {
            summary
                .digest
                .iter()
                .for_each(|digest| add(digest, "the cache"));
            summary
                .held_back
                .iter()
                .for_each(|digest| add(digest, "its registry"));
        }
        for source in self.sources.iter() {
            for alternate in source.lists.alternates(image) {
                if let Some(copy) = source.status.copies.get(&alternate.image.to_string())
                    && let Some(digest) = copy.cut_from.as_ref().or(copy.digest.as_ref())
                    && let Ok(digest) = digest.parse()
                {
                    add(&digest, &alternate.image.to_string());
                }
            }
        }
        let users = Users::of(cluster, image.repo()).await?;
        for (_, digest) in users.running.iter().filter(|(name, _)| name == image) {
            add(digest, "running pods");
        }
        let mut failure = None;
        let answers = probe::ask_all(cluster, flags, users.questions(image).collect()).await?;
        for answer in answers.into_values() {
            match answer {
                Ok(content) => add(&content.digest, "its registry"),
                Err(error) => failure = Some(error),
            }
        }

        if meanings.len() > 1 {
            let describe = |(digest, whose): (Digest, BTreeSet<String>)| {
                format!("{image}@{digest} for {}", some_of(whose, 5))
            };
            bail!(
                "nothing was withdrawn, because the tag has several meanings; name one of them: {}",
                Vec::from_iter(meanings.into_iter().map(describe)).join("; ")
            );
        }
        let cause = failure
            .map(|error| format!(": {error}"))
            .unwrap_or_default();
        meanings.into_keys().next().with_context(|| {
            format!("nothing was withdrawn, because no pod, cache, mirror or registry knows what {image} is{cause}")
        })
    }
}
