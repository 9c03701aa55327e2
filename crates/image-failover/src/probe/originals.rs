//! What each tag in use was last known to stand for in its own repository.
//!
//! In an outage there may be no pod left that runs it, and an alternate is then compared with this.
//! The checks find it out. A source's status has it for the next leader.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::watch::Key;
use futures::StreamExt;
use kuik_core::{Digest, ImageRef, Repo, expiring::ExpiringMap};
use parking_lot::Mutex;

use super::{
    check::{Checker, IMAGES_AT_ONCE, answer_lifetime},
    refusal::Refusal,
};
use crate::{source::Source, usage::Use};

/// A tag is remembered this long after its last use, for a pod that comes back in an outage.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);
const MAX_ORIGINALS: usize = 1000;

/// Each source has its own, since its users' logins have found them. Clones share them.
#[derive(Clone, Default)]
pub struct Originals {
    digests: Arc<Mutex<ExpiringMap<(Key, ImageRef), Digest>>>,
}

impl Originals {
    pub fn get(&self, source: &Source, image: &ImageRef) -> Option<Digest> {
        let key = (source.key.clone(), image.clone());
        let noted = self.digests.lock().get(&key, Instant::now()).cloned();
        noted.or_else(|| source.status.original_of(image))
    }

    pub fn note(&self, source: &Source, image: &ImageRef, digest: Digest) {
        let key = (source.key.clone(), image.clone());
        self.digests
            .lock()
            .insert(key, digest, Instant::now(), LIFETIME);
    }

    /// Another leader may learn of changes that this process would not.
    pub fn clear(&self) {
        *self.digests.lock() = ExpiringMap::default();
    }
}

/// What a tag's own repository has said of it.
enum OriginalAnswer {
    Digest(Digest),
    Outage,
    /// It is not asked, or it takes no login that the controller has.
    NotToBeHad,
}

/// How it is known what a tag stands for, the surest last.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    Pods,
    Memory,
    Registry,
}

/// Pods that run other content than was known may be old. They count only where the registry can
/// never tell.
fn last_known(
    answer: OriginalAnswer,
    earlier: Option<Digest>,
    running: &BTreeSet<Digest>,
) -> Option<(Evidence, Digest)> {
    let by_pods = running
        .first()
        .map(|digest| (Evidence::Pods, digest.clone()));
    match (answer, earlier) {
        (OriginalAnswer::Digest(digest), _) => Some((Evidence::Registry, digest)),
        (OriginalAnswer::NotToBeHad, Some(earlier))
            if by_pods.is_some() && !running.contains(&earlier) =>
        {
            by_pods
        }
        (_, Some(earlier)) => Some((Evidence::Memory, earlier)),
        (_, None) => by_pods,
    }
}

impl Checker {
    /// Notes what each tag in use stands for, and gives that as the status has it.
    pub(super) async fn find_originals(
        &self,
        source: &Source,
        uses: &BTreeMap<Use, BTreeSet<Digest>>,
    ) -> BTreeMap<String, String> {
        let asked_while_failing = Mutex::new(HashSet::new());
        // One question tells whether a registry is back, and each may have to wait for its timeout.
        let may_ask = |repo: &Repo| {
            !self.prober.is_failing(repo)
                || asked_while_failing
                    .lock()
                    .insert(repo.registry().to_owned())
        };
        let tags: Vec<_> = uses
            .iter()
            .filter(|(used, _)| used.image.digest().is_none())
            .collect();
        let ask = |(used, running)| Box::pin(self.ask_original(source, used, running, &may_ask));
        let asking: Vec<_> = tags.iter().copied().map(ask).collect();
        let answers: Vec<_> = futures::stream::iter(asking)
            .buffered(IMAGES_AT_ONCE)
            .collect()
            .await;

        // Where the users of one tag disagree, the registry's word to any of them counts.
        let mut found = BTreeMap::new();
        for ((used, running), answer) in tags.into_iter().zip(answers) {
            let earlier = self.originals.get(source, &used.image);
            let known = last_known(answer, earlier, running);
            let best = found.entry(&used.image).or_insert(None);
            *best = known.max(best.take());
        }
        let mut originals = BTreeMap::new();
        for (image, known) in found {
            let Some((_, digest)) = known else {
                continue;
            };
            let earlier = self.originals.get(source, image);
            self.originals.note(source, image, digest.clone());
            if earlier.is_some_and(|earlier| earlier != digest) {
                (self.on_moved_tag)(&source.key);
            }
            if originals.len() < MAX_ORIGINALS {
                originals.insert(image.to_string(), digest.to_string());
            }
        }
        originals
    }

    async fn ask_original(
        &self,
        source: &Source,
        used: &Use,
        running: &BTreeSet<Digest>,
        may_ask: &(impl Fn(&Repo) -> bool + Sync),
    ) -> OriginalAnswer {
        let Some(interval) = source.check_interval else {
            return OriginalAnswer::NotToBeHad;
        };
        if !may_ask(used.image.repo()) {
            return OriginalAnswer::Outage;
        }
        // Pods that run something else, or an alternate that has, are a sign that the tag has moved.
        let earlier = self.originals.get(source, &used.image);
        let name = used.image.to_string();
        let is_in_doubt = earlier
            .is_some_and(|earlier| !running.is_empty() && !running.contains(&earlier))
            || source
                .status
                .uncovered
                .iter()
                .any(|uncovered| uncovered.image == name);
        let mut max_age = answer_lifetime(interval);
        if is_in_doubt {
            max_age = max_age.min(self.prober.interval);
        }
        match self
            .prober
            .resolve(&used.image, &used.identity, max_age)
            .await
        {
            Ok(digest) => OriginalAnswer::Digest(digest),
            Err(Refusal::Credentials(..)) => OriginalAnswer::NotToBeHad,
            Err(_) => OriginalAnswer::Outage,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_pods_do_not_undo_in_an_outage_what_the_registry_has_said() {
        let [old, new] = ["old", "new"].map(Digest::of);
        let known = |answer| last_known(answer, Some(new.clone()), &[old.clone()].into());
        assert_eq!(
            known(OriginalAnswer::Outage),
            Some((Evidence::Memory, new.clone()))
        );
        assert_eq!(
            known(OriginalAnswer::NotToBeHad),
            Some((Evidence::Pods, old.clone()))
        );
    }
}
