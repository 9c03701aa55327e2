//! The check before any outage: which images in use have no working alternate.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use controller_kit::{queue::Action, watch::Key};
use futures::StreamExt;
use kuik_core::{Digest, api::failover::Uncovered, content::ImageContent, text::shorten};

use super::{
    Needs, Prober, RunningImage,
    refusal::{self, Original},
};
use crate::{
    source::Source,
    status::report::{Findings, Reports},
    usage::{Use, Uses},
};

const IMAGES_AT_ONCE: usize = 8;
const MAX_INDEXES: usize = 100;
/// While something is uncovered, the check is made at least this often.
const UNCOVERED_INTERVAL: Duration = Duration::from_secs(60);

pub struct Checker {
    pub uses: Uses,
    pub prober: Arc<Prober>,
    pub reports: Arc<Reports>,
}

/// What the check of one use has found.
struct Checked {
    uncovered: Option<Uncovered>,
    /// The running indexes that it took to judge the alternates.
    indexes: Vec<ImageContent>,
}

impl Checker {
    pub async fn reconcile(&self, key: &Key) -> Action {
        if let Some(source) = self.uses.sources.get(key)
            && let Some(interval) = source.check_interval
        {
            let findings = self.check_all(&source, interval).await;
            let is_covered = findings.uncovered.is_empty();
            self.reports.set_findings(key, findings);
            Action::requeue(if is_covered {
                interval
            } else {
                interval.min(UNCOVERED_INTERVAL)
            })
        } else {
            self.reports.forget_findings(key);
            Action::await_change()
        }
    }

    async fn check_all(&self, source: &Source, interval: Duration) -> Findings {
        let uses = self.uses.decided_by(source);
        let images: BTreeSet<_> = uses.keys().map(|used| &used.image).collect();
        let mut findings = Findings {
            generation: source.metadata.generation,
            checked: images.len(),
            ..Findings::default()
        };

        // An answer from the last check must have expired by the next.
        let max_age = interval.mul_f32(0.9);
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
        digests: BTreeSet<Digest>,
        max_age: Duration,
    ) -> Checked {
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
