//! The check before any outage: which images in use have no working alternate.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use controller_kit::{queue::Action, watch::Key};
use futures::StreamExt;
use kuik_core::{Digest, api::failover::Uncovered, content::ImageContent, text::shorten};

use super::{
    Needs, Prober, RunningImage,
    originals::Originals,
    refusal::{self, Original},
};
use crate::{
    source::Source,
    status::report::{Findings, Reports},
    usage::{Use, Uses},
};

pub(super) const IMAGES_AT_ONCE: usize = 8;
const MAX_INDEXES: usize = 100;
/// While something is uncovered, the check is made at least this often.
const UNCOVERED_INTERVAL: Duration = Duration::from_secs(60);

pub struct Checker {
    pub uses: Uses,
    pub prober: Arc<Prober>,
    pub reports: Arc<Reports>,
    pub originals: Originals,
    /// This is called with a source for which a tag is found to have moved.
    pub on_moved_tag: Box<dyn Fn(&Key) + Send + Sync>,
}

/// What the check of one use has found.
struct Checked {
    uncovered: Option<Uncovered>,
    /// The running indexes that it took to judge the alternates.
    indexes: Vec<ImageContent>,
}

/// An answer from the last check must have expired by the next.
pub(super) fn answer_lifetime(interval: Duration) -> Duration {
    interval.mul_f32(0.9)
}

impl Checker {
    pub async fn reconcile(&self, key: &Key) -> Action {
        let Some(source) = self
            .uses
            .sources
            .get(key)
            .filter(|source| !source.spec.skip_probe)
        else {
            self.reports.forget_findings(key);
            return Action::await_change();
        };
        let uses = self.uses.decided_by(&source);
        let originals = self.find_originals(&source, &uses).await;
        let mut findings = match source.check_interval {
            Some(interval) => self.check_all(&source, uses, interval).await,
            None => Findings::default(),
        };
        findings.originals = originals;
        let is_covered = findings.uncovered.is_empty();
        self.reports.set_findings(key, findings);
        let longest = if is_covered {
            Duration::MAX
        } else {
            UNCOVERED_INTERVAL
        };
        Action::requeue_if_some(source.check_interval.map(|interval| interval.min(longest)))
    }

    async fn check_all(
        &self,
        source: &Source,
        uses: BTreeMap<Use, BTreeSet<Digest>>,
        interval: Duration,
    ) -> Findings {
        let images: BTreeSet<_> = uses.keys().map(|used| &used.image).collect();
        let mut findings = Findings {
            generation: source.metadata.generation,
            checked: images.len(),
            ..Findings::default()
        };

        let max_age = answer_lifetime(interval);
        let checks: Vec<_> = uses
            .into_iter()
            .map(|(used, digests)| Box::pin(self.check(source, used, digests, max_age)))
            .collect();
        let mut checks = futures::stream::iter(checks).buffer_unordered(IMAGES_AT_ONCE);
        while let Some(checked) = checks.next().await {
            findings.uncovered.extend(checked.uncovered);
            for index in checked.indexes {
                findings
                    .indexes
                    .insert(index.digest.to_string(), index.to_status());
            }
        }
        findings.indexes = findings.indexes.into_iter().take(MAX_INDEXES).collect();
        findings
    }

    /// Judges every alternate, and not only up to the first that works. So the status has what a
    /// partial copy needs, whichever of them is left in an outage.
    async fn check(
        &self,
        source: &Source,
        used: Use,
        mut digests: BTreeSet<Digest>,
        max_age: Duration,
    ) -> Checked {
        if digests.is_empty() {
            digests.extend(self.originals.get(source, &used.image));
        }
        let running: Vec<_> = digests
            .into_iter()
            .map(|digest| RunningImage {
                image: used.image.clone(),
                digest,
            })
            .collect();
        let needs = Needs {
            source,
            platform: used.platform.as_deref(),
            running: &running,
            identity: &used.identity,
        };

        let alternates = source.lists.alternates(&used.image);
        let mut refusals = Vec::new();
        let mut indexes = Vec::new();
        for alternate in &alternates {
            let judgement = self.prober.judge(&alternate.image, &needs, max_age).await;
            indexes.extend(judgement.indexes);
            if let Err(refusal) = judgement.verdict {
                refusals.push((alternate.written.clone(), refusal));
            }
        }

        let uncovered = (refusals.len() == alternates.len()).then(|| Uncovered {
            image: used.image.to_string(),
            namespace: used.namespace,
            message: shorten(&refusal::explain(&refusals, Original::Exists), 1024).into(),
        });
        Checked { uncovered, indexes }
    }
}
