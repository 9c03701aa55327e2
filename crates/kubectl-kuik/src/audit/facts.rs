//! Gathers the facts about one image of one workload, from what was read and what was asked.

use cache_client::route::Cover;
use kuik_core::ImageRef;
use registry_access::pull_secrets::PullIdentity;

use super::{
    uses::{Details, Use, Uses},
    verdict::{self, Alternate, Answer, Facts, Offer, Verdict},
};
use crate::{
    cluster::{Cluster, Leader},
    probe::{Answers, Depth, Question},
    routing::CacheView,
    sources::Sources,
};

/// What the cluster says, before any registry is asked.
pub struct Observed<'a> {
    /// The registries that are supposed down. If there are none, each image's own is.
    pub down: &'a [String],
    pub cache: &'a CacheView,
    pub failover: Failover,
}

/// The image failover's sources, and whether it runs.
pub struct Failover {
    sources: Sources,
    leader: Leader,
}

impl Failover {
    pub async fn read(cluster: &Cluster) -> anyhow::Result<Self> {
        let (sources, leader) = tokio::join!(
            Sources::list(cluster),
            cluster.leader("kuik-image-failover")
        );
        Ok(Self {
            sources: sources?,
            leader,
        })
    }

    /// What the caller was not allowed to see of it.
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = self.sources.unseen.clone();
        if self.leader == Leader::Unknown && !self.sources.is_empty() {
            let caveat =
                "the image failover's Lease was not to be seen, so it is taken to be running";
            caveats.push(caveat.into());
        }
        caveats
    }
}

impl Observed<'_> {
    pub fn facts<'a>(
        &'a self,
        used: &Use,
        details: &'a Details,
        cover: &'a Cover,
        answers: &Answers,
    ) -> Facts<'a> {
        let mut facts = Facts {
            details,
            cover,
            cached_digest: None,
            upstream_state: None,
            is_failover_down: self.failover.leader == Leader::Gone,
            is_registry_down: false,
            upstream: None,
            offer: None,
        };
        if let Some(image) = &details.image {
            if let Some(object) = self.cache.objects.get(image) {
                facts.cached_digest = object.known_digest();
                facts.upstream_state = object.upstream_state();
            }
            facts.is_registry_down = self.is_down(image, image);
            facts.upstream = answer(answers, image, details, Depth::Name);
            facts.offer = self.offer(&used.namespace, image, details, answers);
        }
        facts
    }

    /// Whether the registry of `image` is down, in the outage that is supposed for `audited`.
    fn is_down(&self, image: &ImageRef, audited: &ImageRef) -> bool {
        let registry = image.repo().registry();
        if self.down.is_empty() {
            return registry == audited.repo().registry();
        }
        self.down.iter().any(|down| down == registry)
    }

    fn offer(
        &self,
        namespace: &str,
        image: &ImageRef,
        details: &Details,
        answers: &Answers,
    ) -> Option<Offer<'_>> {
        let source = self.failover.sources.deciding(namespace, image)?;
        let mut alternates = Vec::new();
        let mut is_any_down = false;
        for alternate in source.lists.alternates(image) {
            if self.is_down(&alternate.image, image) {
                is_any_down = true;
            } else {
                let answer = answer(answers, &alternate.image, details, Depth::Whole);
                let content = answer.as_ref().and_then(|answer| answer.as_ref().ok());
                let withdrawals = &self.cache.withdrawals;
                alternates.push(Alternate {
                    is_withdrawn: content
                        .is_some_and(|content| withdrawals.of_content(content).is_some()),
                    answer,
                    image: alternate.image,
                });
            }
        }
        // The failover checks the images of pods, and not those of templates.
        let is_running = !details.running.is_empty();
        Some(Offer {
            alternates,
            spec: &source.spec,
            status: &source.status,
            is_vouched_for: is_running && !is_any_down && source.vouches_for(namespace, image),
            failed_check: source.failed_check(namespace, image).map(Into::into),
        })
    }

    /// The images whose registries could change the verdict.
    pub fn questions(&self, used: &Use, details: &Details, cover: &Cover) -> Vec<Question> {
        let facts = self.facts(used, details, cover, &Answers::new());
        let verdict = verdict::judge(&facts).verdict;
        if !details.is_pulled || matches!(verdict, Verdict::Cached | Verdict::OnNodes) {
            return Vec::new();
        }
        let mut questions = Vec::new();
        if let Some(image) = &details.image {
            questions.push(question(image, details, Depth::Name));
        }
        for alternate in facts.offer.iter().flat_map(|offer| &offer.alternates) {
            questions.push(question(&alternate.image, details, Depth::Whole));
        }
        questions
    }

    /// Whether one of these workloads has an image or an alternate on `registry`.
    pub fn depends_on(&self, uses: &Uses, registry: &str) -> bool {
        let is_there = |image: &ImageRef| image.repo().registry() == registry;
        uses.iter().any(|(used, details)| {
            let Some(image) = &details.image else {
                return false;
            };
            let alternates = match self.failover.sources.deciding(&used.namespace, image) {
                Some(source) => source.lists.alternates(image),
                None => Vec::new(),
            };
            is_there(image)
                || alternates
                    .iter()
                    .any(|alternate| is_there(&alternate.image))
        })
    }
}

fn question(image: &ImageRef, details: &Details, depth: Depth) -> Question {
    Question {
        image: image.clone(),
        identity: PullIdentity::clone(&details.identity)
            .after_admission()
            .into(),
        depth,
    }
}

fn answer(answers: &Answers, image: &ImageRef, details: &Details, depth: Depth) -> Answer {
    answers.get(&question(image, details, depth)).cloned()
}
