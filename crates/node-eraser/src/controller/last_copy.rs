//! Which images exist only on nodes: a workload names them, and neither their registry nor the
//! image cache has them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cache_client::cached_images;
use futures::StreamExt;
use image_usage::{images, in_use, nodes, pods::Pod, resources::Rules};
use kube::{ResourceExt, api::ListParams};
use kuik_core::{ImageRef, Platform};
use oci_registry::{Credential, Finding, Retry};
use registry_access::{
    clouds::{Clouds, logins_for},
    pull_secrets::PullIdentity,
};
use tokio::time::{Instant, timeout_at};

use crate::{names::Names, task};

const PROBES_AT_ONCE: usize = 32;
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// Other jobs wait meanwhile. What has not been asked about by then counts as a last copy.
const TOTAL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_IDENTITIES: usize = 4;
const EVERYTHING: &str = "*";

/// Each image, with the pull secrets of those who name it.
type Named = BTreeMap<ImageRef, BTreeSet<PullIdentity>>;

pub struct LastCopies {
    pub client: kube::Client,
    pub registry: oci_registry::Client,
    pub clouds: Clouds,
}

/// What a registry is asked about one image.
struct Question<'a> {
    image: ImageRef,
    identities: BTreeSet<PullIdentity>,
    /// The platforms that it must serve whole. An image that the job does not list can be removed only
    /// as another name of one that it does, which is checked whole. So for it a HEAD is enough.
    platforms: Option<&'a [Platform]>,
}

impl LastCopies {
    /// Their names, or patterns as wide as it takes to fit in `room` bytes. `listed` is what the job is
    /// to remove.
    pub async fn find(&self, listed: &[String], room: usize) -> kube::Result<Vec<String>> {
        let rules = Rules::read(&self.client).await?;
        // Any image may be one that an invalid rule was meant to find.
        if let Some(problem) = rules.problems().first() {
            tracing::warn!("every image counts as a last copy, since a rule is invalid: {problem}");
            return Ok(vec![EVERYTHING.into()]);
        }
        let mut named = self.named_images(&rules).await?;
        let cached = cached_images::list(&self.client, &ListParams::default()).await?;
        for summary in cached.unwrap_or_default() {
            // A copy that only a node has vouched for is served to few pods.
            if summary.is_ready && !summary.is_unconfirmed {
                named.remove(&summary.image);
            }
        }

        let platforms = &nodes::list_platforms(&self.client).await?;
        let deadline = Instant::now() + TOTAL_TIMEOUT;
        // An invalid list fails its job, which then removes nothing.
        let listed = &Names::parse("images", listed).unwrap_or_default();
        let probes = futures::stream::iter(named).map(|(image, identities)| async move {
            let question = Question {
                platforms: listed.may_cover(&image).then_some(platforms),
                image,
                identities,
            };
            let is_upstream = self.is_upstream_by(deadline, &question).await;
            (question.image, is_upstream)
        });
        let mut answers = probes.buffer_unordered(PROBES_AT_ONCE);
        let mut last_copies = Vec::new();
        while let Some((image, is_upstream)) = answers.next().await {
            if !is_upstream {
                last_copies.push(image);
            }
        }
        Ok(fit(&last_copies, room))
    }

    async fn named_images(&self, rules: &Rules) -> kube::Result<Named> {
        let mut named = Named::new();
        let add = |pod: &Pod| add_images(&mut named, pod);
        for unread in in_use::list(&self.client, rules, None, add).await? {
            tracing::warn!("keepLastCopy does not see the images of {unread}");
        }
        Ok(named)
    }

    /// Only a clear yes lets an image be removed. Any other answer, or none in time, keeps it.
    async fn is_upstream_by(&self, deadline: Instant, question: &Question<'_>) -> bool {
        let now = Instant::now();
        let until = deadline.min(now + PROBE_TIMEOUT);
        let asking = Box::pin(self.is_upstream(question));
        now < until && timeout_at(until, asking).await == Ok(true)
    }

    /// Secrets are read only for an image that is not shown without them.
    async fn is_upstream(&self, question: &Question<'_>) -> bool {
        let image = &question.image;
        let ask = async |credentials: Vec<Credential>| {
            let remote = self.registry.remote(image.repo(), credentials);
            let remote = remote.with_retry(Retry::NEVER).in_background();
            let reference = image.reference();
            Finding::from(match question.platforms {
                Some(platforms) => remote.check_image(&reference, platforms).await.map(drop),
                None => remote.find(&reference).await.into_result().map(drop),
            })
        };
        match ask(Vec::new()).await {
            Finding::Present(()) => return true,
            // A login has a rate limit of its own, but is of no help against an outage.
            Finding::Unknown(error) if error.is_transient() && !error.is_rate_limit() => {
                return false;
            }
            Finding::Unknown(_) | Finding::Absent(_) => {}
        }
        let identities: Vec<_> = question.identities.iter().take(MAX_IDENTITIES).collect();
        let found = logins_for(&self.client, &identities, Some(&self.clouds), image.repo()).await;
        if found.is_incomplete {
            // Without the right login the answer is no, which keeps the image.
            tracing::warn!(%image, "{}", found.problems.join("; "));
        }
        !found.credentials.is_empty()
            && matches!(ask(found.credentials).await, Finding::Present(()))
    }
}

fn add_images(named: &mut Named, pod: &Pod) {
    let identity = pod.spec.pull_identity(&pod.namespace().unwrap_or_default());
    for image in images::named_by(pod).filter_map(|image| image.parse().ok()) {
        named.entry(image).or_default().insert(identity.clone());
    }
}

/// Lists the images, or else their repositories, or else their registries, or else everything.
fn fit(images: &[ImageRef], room: usize) -> Vec<String> {
    let spellings: [fn(&ImageRef) -> String; 3] = [
        |image| image.to_string(),
        |image| format!("{}:*", image.repo()),
        |image| format!("{}/*", image.repo().registry()),
    ];
    for spell in spellings {
        let names: BTreeSet<String> = images.iter().map(spell).collect();
        if task::json_len(&names) <= room {
            return names.into_iter().collect();
        }
    }
    vec![EVERYTHING.into()]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::names::Names;

    #[test]
    fn a_list_that_does_not_fit_keeps_more_and_never_less() {
        let images =
            ["r.example/a:1", "r.example/a:2", "r.example/b:1"].map(|image| image.parse().unwrap());
        let lists = [48, 47, 31, 13].map(|room| fit(&images, room));
        assert_eq!(
            lists.each_ref().map(|list| &*list[0]),
            ["r.example/a:1", "r.example/a:*", "r.example/*", "*"]
        );
        assert!(
            lists
                .iter()
                .all(|list| Names::parse("lastCopies", list).is_ok())
        );
        assert!(fit(&[], 0).is_empty());
    }
}
