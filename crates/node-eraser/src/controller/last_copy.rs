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
use registry_access::pull_secrets::{self, PullIdentity};
use tokio::time::{Instant, timeout_at};

use crate::task;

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
}

impl LastCopies {
    /// Their names, or patterns as wide as it takes to fit in `room` bytes.
    pub async fn find(&self, room: usize) -> kube::Result<Vec<String>> {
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
        let probes = futures::stream::iter(named).map(|(image, identities)| async move {
            let is_upstream = self
                .is_upstream_by(deadline, &image, &identities, platforms)
                .await;
            (image, is_upstream)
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
    async fn is_upstream_by(
        &self,
        deadline: Instant,
        image: &ImageRef,
        identities: &BTreeSet<PullIdentity>,
        platforms: &[Platform],
    ) -> bool {
        let now = Instant::now();
        let until = deadline.min(now + PROBE_TIMEOUT);
        let asking = Box::pin(self.is_upstream(image, identities, platforms));
        now < until && timeout_at(until, asking).await == Ok(true)
    }

    /// Secrets are read only for an image that is not shown without them.
    async fn is_upstream(
        &self,
        image: &ImageRef,
        identities: &BTreeSet<PullIdentity>,
        platforms: &[Platform],
    ) -> bool {
        let ask = async |credentials: Vec<Credential>| {
            let remote = self.registry.remote(image.repo(), credentials);
            let remote = remote.with_retry(Retry::NEVER);
            Finding::from(remote.check_image(&image.reference(), platforms).await)
        };
        match ask(Vec::new()).await {
            Finding::Present(_) => return true,
            // A login has a rate limit of its own, but is of no help against an outage.
            Finding::Unknown(error) if error.is_transient() && !error.is_rate_limit() => {
                return false;
            }
            Finding::Unknown(_) | Finding::Absent(_) => {}
        }
        let mut credentials = Vec::new();
        for identity in identities.iter().take(MAX_IDENTITIES) {
            let found = pull_secrets::credentials(&self.client, identity, image.repo()).await;
            if found.is_incomplete {
                // Without the right login the answer is no, which keeps the image.
                tracing::warn!(%image, "{}", found.problems.join("; "));
            }
            credentials.extend(found.credentials);
        }
        !credentials.is_empty() && matches!(ask(credentials).await, Finding::Present(_))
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
