//! The link to the image cache: a policy has the image that it chose cached, and keeps it there.
//!
//! The two controllers meet only in the CachedImage, whose `spec.requests` has an entry for each
//! policy that wants it.

use cache_client::cached_images::{self, Readiness, Summary};
use controller_kit::{
    Process, explain, if_found,
    watch::{Cache, Key},
};
use kube::{Api, ResourceExt, api::Patch, core::DeserializeGuard};
use kuik_core::{
    ImageRef, Repo,
    api::{
        cache::{CachedImage, FORCE_UPDATE_ANNOTATION, Request},
        flux::{Chosen, ImageRepository},
        pull_ahead::PullAhead,
    },
    failure::Failure,
};
use serde_json::json;

const REQUESTER_PREFIX: &str = "ImagePolicy ";

pub struct CacheLink {
    process: Process,
    /// The CachedImages that policies have asked for, indexed by those policies.
    pub requested: Cache<Summary, Key>,
}

impl CacheLink {
    pub fn new(process: Process) -> Self {
        Self {
            process,
            requested: Cache::indexed(requesters),
        }
    }

    pub fn watch(&self) {
        let keep = |guarded: DeserializeGuard<CachedImage>| {
            let warn = |error: &_| tracing::warn!("skipping a CachedImage: {error}");
            let summary = Summary::of(&guarded.0.inspect_err(warn).ok()?)?;
            (!requesters(&summary).is_empty()).then_some(summary)
        };
        // This controller may run under Flux's own role, which knows nothing of CachedImages.
        let client = self.process.client.clone();
        let watch = self.requested.clone().watching_if_allowed(client, (), keep);
        self.process.spawn("cachedimages", watch);
    }

    /// Asks for the choice with the repository's credentials. The error says why it is not cached
    /// yet.
    pub async fn request(
        &self,
        policy: &Key,
        repository: &ImageRepository,
        chosen: &Chosen,
        pull_ahead: Option<PullAhead>,
    ) -> Result<(), Failure> {
        let request = request_for(repository, pull_ahead);
        let mut outcome = Ok(());
        // The digest comes first. If it is new, the tag has moved, and the cache's copy of the tag
        // is behind.
        let mut tag_has_moved = false;
        for image in images(chosen) {
            let existing = self.existing_request(policy, &image, &request);
            let is_new = existing.is_none();
            let summary = if is_new || tag_has_moved {
                let moved_to = if tag_has_moved {
                    chosen.digest.as_deref()
                } else {
                    None
                };
                let asked = self.ask(policy, &image, &request, moved_to).await;
                asked.map_err(|error| cannot_be_cached(&image, &explain(&error)))?
            } else {
                existing
            };
            tag_has_moved = is_new;
            let readiness = summary.map_or(Readiness::Caching, |summary| {
                summary.readiness_for(&requester(policy), &request)
            });
            outcome = outcome.and(progress(&image, readiness));
        }
        outcome
    }

    /// The CachedImage, if it has this very request of the policy's already.
    fn existing_request(
        &self,
        policy: &Key,
        image: &ImageRef,
        request: &Request,
    ) -> Option<Summary> {
        let entry = (requester(policy), request.clone());
        let summaries = self.requested.find(policy);
        let found = summaries
            .iter()
            .find(|summary| summary.image == *image && summary.requests.contains(&entry))?;
        Some(Summary::clone(found))
    }

    /// Writes the request. If the cache serves another digest than `moved_to`, it is told to look
    /// upstream again.
    async fn ask(
        &self,
        policy: &Key,
        image: &ImageRef,
        request: &Request,
        moved_to: Option<&str>,
    ) -> anyhow::Result<Option<Summary>> {
        let Process { client, name, .. } = &self.process;
        let object =
            cached_images::request(client, name, image, &requester(policy), request).await?;
        let served = object.known_digest().map(|digest| digest.to_string());
        if moved_to.is_some() && object.is_ready() && served.as_deref() != moved_to {
            let patch = json!({"metadata": {"annotations": {FORCE_UPDATE_ANNOTATION: "true"}}});
            let api = Api::<CachedImage>::all(client.clone());
            api.patch(
                &object.name_any(),
                &Default::default(),
                &Patch::Merge(patch),
            )
            .await?;
        }
        Ok(Summary::of(&object))
    }

    /// Withdraws the policy's requests, except those for the `kept` choices. The images then expire
    /// like any unused one.
    pub async fn release_all_but(&self, policy: &Key, kept: &[&Chosen]) -> kube::Result<()> {
        let Process { client, name, .. } = &self.process;
        let kept: Vec<_> = kept.iter().flat_map(|chosen| images(chosen)).collect();
        for key in self.requested.find_keys(policy) {
            if let Some(summary) = self.requested.get(&key)
                && !kept.contains(&summary.image)
            {
                if_found(
                    cached_images::set_request(client, name, key.name(), &requester(policy), None)
                        .await,
                )?;
            }
        }
        Ok(())
    }
}

fn requester(policy: &Key) -> String {
    format!("{REQUESTER_PREFIX}{policy}")
}

/// The policies that have asked for an image.
pub fn requesters(summary: &Summary) -> Vec<Key> {
    let policy_of = |requester: &str| {
        let (namespace, name) = requester.strip_prefix(REQUESTER_PREFIX)?.split_once('/')?;
        Some(Key::new(namespace, name))
    };
    summary
        .requests
        .iter()
        .filter_map(|(requester, _)| policy_of(requester))
        .collect()
}

/// The names that a rollout may pull a choice by: its digest if it has one, and then its tag.
fn images(chosen: &Chosen) -> Vec<ImageRef> {
    let Ok(repo) = chosen.name.parse::<Repo>() else {
        return Vec::new();
    };
    let references = chosen.digest.iter().chain([&chosen.tag]);
    references
        .filter_map(|reference| Some(repo.image(reference.parse().ok()?)))
        .collect()
}

fn request_for(repository: &ImageRepository, pull_ahead: Option<PullAhead>) -> Request {
    let spec = &repository.spec;
    Request {
        namespace: repository.namespace().unwrap_or_default(),
        pull_secret_names: spec
            .secret_ref
            .iter()
            .map(|secret| secret.name.clone())
            .collect(),
        service_account_name: match spec.service_account_name.as_str() {
            "" => None,
            name => Some(name.into()),
        },
        until: None,
        pull_ahead,
    }
}

fn progress(image: &ImageRef, readiness: Readiness) -> Result<(), Failure> {
    let message = match readiness {
        Readiness::Ready => return Ok(()),
        Readiness::Failed(why) => return Err(cannot_be_cached(image, &why)),
        Readiness::Caching => format!("{image} is chosen, and is being cached"),
        Readiness::PullingAhead(progress) => {
            format!("{image} is chosen, and is being pulled ahead: {progress}")
        }
    };
    Err(Failure::waiting("WaitingForCache", message))
}

fn cannot_be_cached(image: &ImageRef, why: &str) -> Failure {
    Failure::retrying("CacheFailed", format!("{image} cannot be cached: {why}"))
}
