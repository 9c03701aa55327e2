//! The clusters that use one store.
//!
//! Each has a file there. One that is alone writes nothing at rest. While there are others, each
//! writes its file again in every round, and so a cluster that has gone shows by its silence.
//!
//! Silence may only be an outage, so it leads to two steps that are far apart:
//!
//! 1. The others *succeed* it: they take over its CachedImages. That deletes nothing.
//! 2. They *forget* it after a month, or when an administrator says so. Until then its holds stand.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use controller_kit::{events::Event, explain};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use kuik_core::ImageRef;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::sleep};

use super::{Holds, hold::Hold};
use crate::store::HoldKey;

/// A cluster is silent once its file has stayed as it is for this many of our rounds in a row.
const SILENT_ROUNDS: u32 = 4;
const FORGET_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);
/// How often the holds of other clusters are listed.
const HOLDS_INTERVAL: Duration = Duration::from_secs(60);
const HOLDS_AT_ONCE: usize = 16;

/// A cluster's file. Its JSON is part of the store's format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClusterFile {
    written_at: Timestamp,
    /// Whether another cluster has written it, after taking over the CachedImages.
    is_succeeded: bool,
}

impl ClusterFile {
    fn now(is_succeeded: bool) -> Self {
        Self {
            written_at: Timestamp::now(),
            is_succeeded,
        }
    }
}

/// How a round has gone for this cluster.
#[derive(PartialEq)]
pub enum Round {
    Usual,
    /// The store did not know it, so all its holds must be written.
    Joined,
}

/// What one round has found.
#[derive(Clone, Default)]
struct Survey {
    has_own_file: bool,
    /// The other clusters that give no sign of life.
    silent: BTreeSet<String>,
}

/// The last version of each other cluster's file, and for how many rounds it has been that.
#[derive(Default)]
struct Sightings(HashMap<String, (String, u32)>);

impl Sightings {
    /// Takes in the versions of one round. Gives the clusters that are silent.
    fn add(&mut self, versions: HashMap<String, String>) -> BTreeSet<String> {
        let earlier = std::mem::take(&mut self.0);
        let mut silent = BTreeSet::new();
        for (cluster, version) in versions {
            let rounds = match earlier.get(&cluster) {
                Some((last, rounds)) if *last == version => rounds.saturating_add(1),
                _ => 0,
            };
            if rounds >= SILENT_ROUNDS {
                silent.insert(cluster.clone());
            }
            self.0.insert(cluster, (version, rounds));
        }
        silent
    }
}

/// Follows the store's other clusters.
pub struct Clusters {
    holds: Arc<Holds>,
    /// The clusters that an administrator has declared dead.
    to_forget: Vec<String>,
    surveys: watch::Sender<Survey>,
}

impl Holds {
    /// Makes sure that the store has this cluster's file.
    pub(super) async fn join(&self) -> anyhow::Result<()> {
        let cluster = self.cluster().await?;
        let mut has_joined = self.has_joined.lock().await;
        if !*has_joined {
            self.store
                .write_cluster(cluster, &ClusterFile::now(false))
                .await?;
            tracing::info!(cluster, "using the store");
            *has_joined = true;
        }
        Ok(())
    }

    /// When another cluster has taken over the CachedImages of `cluster`, unless that is back since.
    pub(super) async fn succeeded_at(&self, cluster: &str) -> io::Result<Option<Timestamp>> {
        let file = self.store.read_cluster::<ClusterFile>(cluster).await?;
        Ok(file
            .filter(|file| file.is_succeeded)
            .map(|file| file.written_at))
    }

    /// Merges another cluster's hold into ours, and gives its image.
    async fn inherit(&self, key: &HoldKey) -> anyhow::Result<Option<ImageRef>> {
        let Some(theirs) = self.store.read_hold::<Hold>(key).await? else {
            return Ok(None);
        };
        let image = theirs.image.clone();
        let _lock = self.locks.acquire(image.clone()).await;
        self.recorded.lock().remove(&image);
        let mut ours = self.read(&image).await?;
        ours.inherit(theirs);
        self.write(&ours).await?;
        Ok(Some(image))
    }
}

impl Clusters {
    pub fn new(holds: Arc<Holds>, to_forget: Vec<String>) -> Arc<Self> {
        Arc::new(Self {
            holds,
            to_forget,
            surveys: watch::Sender::default(),
        })
    }

    /// Makes a round each `interval`. Every replica runs this, so that the cluster shows life while
    /// it has no leader.
    pub async fn keep_surveying(&self, interval: Duration) {
        let mut sightings = Sightings::default();
        let mut holds_listed_at = None;
        loop {
            match self.survey(&mut sightings, &mut holds_listed_at).await {
                Ok(survey) => drop(self.surveys.send_replace(survey)),
                Err(error) => {
                    // The others may have been cut off from the store too.
                    sightings = Sightings::default();
                    tracing::debug!("cannot look for other clusters: {}", explain(&error));
                }
            }
            sleep(interval).await;
        }
    }

    async fn survey(
        &self,
        sightings: &mut Sightings,
        holds_listed_at: &mut Option<Instant>,
    ) -> anyhow::Result<Survey> {
        let store = &self.holds.store;
        let own = self.holds.cluster().await?;
        let mut others = store.clusters().await?;
        let has_own_file = others.remove(own).is_some();
        let is_due = holds_listed_at.is_none_or(|time| time.elapsed() >= HOLDS_INTERVAL);
        if is_due && (!others.is_empty() || store.has_shared_images()) {
            store.read_shared_images(own).await?;
            *holds_listed_at = Some(Instant::now());
        }

        let silent = if !store.can_be_shared() {
            others.into_keys().collect()
        } else if has_own_file && !others.is_empty() {
            store.write_cluster(own, &ClusterFile::now(false)).await?;
            sightings.add(others)
        } else {
            // Another cluster shows life only once it sees our file.
            sightings.add(HashMap::new())
        };
        Ok(Survey {
            has_own_file,
            silent,
        })
    }

    /// Acts on each round. Only the leader runs this.
    ///
    /// `on_inherited` is called with each image that is taken over, and `on_round` after each round.
    pub async fn lead(&self, on_inherited: impl Fn(ImageRef), on_round: impl Fn(Round)) {
        let mut surveys = self.surveys.subscribe();
        loop {
            let survey = surveys.borrow_and_update().clone();
            match self.act_on(&survey, &on_inherited).await {
                Ok(round) => on_round(round),
                Err(error) => {
                    tracing::warn!("cannot follow the store's clusters: {}", explain(&error))
                }
            }
            if surveys.changed().await.is_err() {
                return;
            }
        }
    }

    async fn act_on(
        &self,
        survey: &Survey,
        on_inherited: &impl Fn(ImageRef),
    ) -> anyhow::Result<Round> {
        let Holds {
            store,
            has_joined,
            recorded,
            ..
        } = &*self.holds;
        let own = self.holds.cluster().await?;
        let mut round = Round::Usual;
        // The store has been wiped, or the others have forgotten this cluster.
        if !survey.has_own_file && !store.clusters().await?.contains_key(own) {
            *has_joined.lock().await = false;
            self.holds.join().await?;
            recorded.lock().clear();
            round = Round::Joined;
        }
        for cluster in &survey.silent {
            let outcome = self.succeed_and_forget(cluster, on_inherited).await;
            if let Err(error) = outcome {
                tracing::warn!(cluster, "cannot take over its images: {}", explain(&error));
            }
        }
        Ok(round)
    }

    /// Each step can be taken again, wherever it was cut short.
    async fn succeed_and_forget(
        &self,
        cluster: &str,
        on_inherited: &impl Fn(ImageRef),
    ) -> anyhow::Result<()> {
        let store = &self.holds.store;
        if !store.clusters().await?.contains_key(cluster) {
            return Ok(());
        }
        let succeeded_at = self.holds.succeeded_at(cluster).await?;
        let is_dead = !store.can_be_shared()
            || self.to_forget.iter().any(|dead| dead == cluster)
            || succeeded_at.is_some_and(|time| time < Timestamp::now() - FORGET_AFTER);

        if succeeded_at.is_none() {
            let keys = store.holds_of(cluster).await?;
            let inherit = async |key: HoldKey| {
                self.holds
                    .inherit(&key)
                    .await?
                    .into_iter()
                    .for_each(on_inherited);
                anyhow::Ok(())
            };
            stream::iter(keys)
                .map(Ok)
                .try_for_each_concurrent(HOLDS_AT_ONCE, inherit)
                .await?;
            store
                .write_cluster(cluster, &ClusterFile::now(true))
                .await?;
            if !is_dead {
                let message = format!(
                    "the cluster {cluster} has stopped using the store, so this one has taken over its \
                     CachedImages. In case it comes back, its images stay for 30 days. If it is gone for \
                     good, pass --forget-clusters={cluster}"
                );
                self.publish(Event::normal("ClusterSilent", message)).await;
            }
        }
        if is_dead {
            let delete = async |key: HoldKey| self.holds.release_for(cluster, &key).await;
            let keys = stream::iter(store.holds_of(cluster).await?).map(Ok);
            keys.try_for_each_concurrent(HOLDS_AT_ONCE, delete).await?;
            store.delete_cluster(cluster).await?;
            store
                .read_shared_images(self.holds.cluster().await?)
                .await?;
            let message = format!("the images of the cluster {cluster} now belong to this one");
            self.publish(Event::normal("ClusterForgotten", message))
                .await;
        }
        Ok(())
    }

    async fn publish(&self, event: Event) {
        event.publish_on_namespace(&self.holds.process).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_is_silent_after_four_rounds_without_a_write() {
        let mut sightings = Sightings::default();
        let is_silent = |version: &str| {
            let versions = [("other".to_owned(), version.to_owned())];
            !sightings.add(versions.into()).is_empty()
        };
        let rounds = ["1", "1", "1", "1", "2", "2", "2", "2", "2", "3"].map(is_silent);
        assert_eq!(rounds.iter().position(|is_silent| *is_silent), Some(8));
        assert!(!rounds[9]);
    }
}
