//! The faults that strike a whole cluster.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use bytes::Bytes;
use serde_json::Value;
use tokio::time::sleep;

use super::{Cluster, Installed, Progress, SETTLE, Subject};
use crate::{
    Local,
    api::text,
    cache::ImageCache,
    eventually_within,
    objects::{retained, unused},
    sandbox,
};

impl Cluster<'_> {
    fn ready_subjects(&self) -> Vec<&Subject> {
        let ready = self
            .wanted
            .iter()
            .filter(|(_, progress)| **progress == Progress::SeenReady);
        ready.map(|(index, _)| &self.subjects[*index]).collect()
    }

    /// Fails unless each image that was Ready is served while upstream is down.
    async fn check_served(&self) -> Result<()> {
        self.local.upstream.stop();
        let http = sandbox::http();
        for (url, right) in self
            .ready_subjects()
            .iter()
            .flat_map(|subject| &subject.files)
        {
            let is_served = async || super::fetch(&http, url, right).await;
            eventually_within(SETTLE, &format!("{url} to be served"), is_served).await?;
        }
        self.local.upstream.resume().await
    }

    pub(super) async fn stop_api_server(&mut self, pause: Duration) -> Result<()> {
        self.local.plane.stop();
        sleep(pause).await;
        self.check_served().await?;
        self.local.plane.resume().await?;
        self.installed.cache.controller.ready().await?;
        self.installed.second.ready().await
    }

    /// Another cluster caches every image in the same bucket, and has each expire or be evicted.
    pub(super) async fn add_second_cluster(&mut self) -> Result<()> {
        let other = Local::start().await?;
        let insecure = format!("--insecure-registries={}", self.front.host);
        let mut cache = ImageCache::prepare(&other, other.sandbox.port()?, &[&insecure]).await?;
        let flags = [
            "--expiry-delay=2s",
            "--store-limit=25Mi",
            "--collect-interval=1s",
        ];
        cache.controller.command.envs(self.bucket.env()).args(flags);
        cache.controller.start().await?;
        for Subject { name, image, .. } in self.subjects {
            other.api.create(unused(name, image)).await?;
        }
        let id = other.id().await?;
        let has_let_go = async || {
            let keys = self.bucket.keys().await?;
            let holds = keys
                .iter()
                .filter(|key| key.starts_with("holds/") && key.ends_with(&id));
            let objects = other.api.list("CachedImage").await?;
            ensure!(objects.is_empty(), "it has {}", objects[0]);
            Ok(holds.count() == 0)
        };
        eventually_within(
            SETTLE,
            "the second cluster to let its images go",
            has_let_go,
        )
        .await?;
        cache.kill();
        other.sandbox.silence();
        self.check_served().await
    }

    /// etcd and every process are destroyed, and a new cluster is installed on the bucket.
    pub(super) async fn lose_cluster(&mut self) -> Result<()> {
        self.check_ready().await?;
        let lost = self.local.id().await?;
        self.installed.cache.kill();
        self.installed.second.kill();
        self.local.replace_cluster().await?;
        let port = self.installed.cache.port;
        self.installed = Installed::start(self.local, port, &self.bucket, &self.front).await?;
        self.check_served().await?;

        let is_succeeded = async || {
            let file = self.bucket.read(&format!("clusters/{lost}")).await?;
            Ok(serde_json::from_slice::<Value>(&file)?["isSucceeded"] == true)
        };
        eventually_within(SETTLE, "the new cluster to take over", is_succeeded).await?;
        for subject in self.ready_subjects() {
            let api = &self.local.api;
            let restored = match api.phase("CachedImage", &subject.name, "Ready").await {
                Ok(restored) => restored,
                Err(error) => {
                    let hold = self.bucket.read(&subject.hold_key(&lost)).await;
                    let hold = hold.map(Bytes::from);
                    return Err(error.context(format!("the lost cluster's hold is {hold:?}")));
                }
            };
            ensure!(restored["spec"]["retain"] == true, "{restored}");
        }
        eventually_within(SETTLE, "the last changes to be made again", async || {
            self.redo_changes().await
        })
        .await
    }

    /// What was asked of the lost cluster in its last moment may not have reached the store.
    async fn redo_changes(&self) -> Result<()> {
        let api = &self.local.api;
        let wanted: Vec<_> = self
            .wanted
            .keys()
            .map(|index| &self.subjects[*index])
            .collect();
        let objects = api.list("CachedImage").await?;
        let names: BTreeSet<_> = objects
            .iter()
            .map(|object| text(&object["metadata"]["name"]))
            .collect();
        for subject in wanted
            .iter()
            .filter(|subject| !names.contains(&*subject.name))
        {
            api.create(retained(&subject.name, &subject.image)).await?;
        }
        for name in &names {
            if wanted.iter().all(|subject| subject.name != *name) {
                api.delete("CachedImage", name).await?;
            }
        }
        let is_new = |object: &Value| object["status"]["phase"].is_null();
        ensure!(!objects.iter().any(is_new), "one has had no pass yet");
        let id = self.local.id().await?;
        let mut holds = self.bucket.keys().await?;
        holds.retain(|key| key.starts_with("holds/") && key.ends_with(&id));
        ensure!(
            names.len() == wanted.len() && holds.len() == wanted.len(),
            "there are {names:?} and {holds:?}"
        );
        Ok(())
    }

    /// Declares every cluster dead that has had the bucket before.
    pub(super) async fn forget_other_clusters(&mut self) -> Result<()> {
        let keys = self.bucket.keys().await?;
        let own = self.local.id().await?;
        let clusters = keys.iter().filter_map(|key| key.strip_prefix("clusters/"));
        let flags: Vec<_> = clusters
            .filter(|id| *id != own)
            .map(|id| format!("--forget-clusters={id}"))
            .collect();
        let Installed { cache, second, .. } = &mut self.installed;
        for replica in [&mut cache.controller, second] {
            replica.command.args(&flags);
            replica.restart().await?;
        }
        Ok(())
    }
}
