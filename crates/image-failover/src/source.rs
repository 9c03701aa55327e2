//! Sources of either scope, with their specs parsed.

use std::{sync::Arc, time::Duration};

use controller_kit::{
    Process,
    watch::{Cache, Key},
    write,
};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Api, Resource, api::Patch};
use kuik_core::{
    Platform, Repo,
    api::failover::{AlternateImageSource, ClusterAlternateImageSource, SourceSpec, SourceStatus},
    duration,
    equivalence::{Chosen, List, Lists},
};

const DEFAULT_CHECK_INTERVAL: Duration = Duration::from_secs(3600);
const DEFAULT_FILL_INTERVAL: Duration = Duration::from_secs(3600);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

/// The sources of both kinds, each indexed by its namespace.
#[derive(Clone)]
pub struct Sources {
    pub namespaced: Cache<Source, String>,
    pub cluster_wide: Cache<Source, String>,
}

impl Default for Sources {
    fn default() -> Self {
        let by_namespace = |source: &Source| vec![source.key.namespace().to_owned()];
        Self {
            namespaced: Cache::indexed(by_namespace),
            cluster_wide: Cache::indexed(by_namespace),
        }
    }
}

impl Sources {
    pub fn watch(&self, process: &Process) {
        self.namespaced
            .watch(process, |object| Some(Source::namespaced(object)));
        self.cluster_wide
            .watch(process, |object| Some(Source::cluster_wide(object)));
    }

    pub async fn synced(&self) {
        self.namespaced.synced().await;
        self.cluster_wide.synced().await;
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Source>> {
        if key.namespace().is_empty() {
            self.cluster_wide.get(key)
        } else {
            self.namespaced.get(key)
        }
    }

    /// Applies a merge patch to a source's status, and takes in the result.
    pub async fn patch_status(
        &self,
        process: &Process,
        key: &Key,
        patch: serde_json::Value,
    ) -> kube::Result<()> {
        let client = process.client.clone();
        let params = write::params(process);
        let patch = Patch::Merge(patch);
        if key.namespace().is_empty() {
            let written = Api::all(client)
                .patch_status(key.name(), &params, &patch)
                .await?;
            self.cluster_wide.wrote(written, Source::cluster_wide);
        } else {
            let api = Api::namespaced(client, key.namespace());
            let written = api.patch_status(key.name(), &params, &patch).await?;
            self.namespaced.wrote(written, Source::namespaced);
        }
        Ok(())
    }

    pub fn keys(&self) -> Vec<Key> {
        [self.namespaced.keys(), self.cluster_wide.keys()].concat()
    }

    /// The sources that make copies of a repository's images, or in it.
    pub fn filling(&self, repo: &Repo) -> Vec<Key> {
        let sources = [self.namespaced.values(), self.cluster_wide.values()].concat();
        sources
            .iter()
            .filter(|source| !source.targets_for(repo).is_empty())
            .map(|source| source.key.clone())
            .collect()
    }

    /// The source that decides for a repository: the first by name of the namespace's own, or else
    /// of the cluster's.
    pub fn deciding(&self, namespace: &str, repo: &Repo) -> Option<Arc<Source>> {
        let own = self.namespaced.find(&namespace.into());
        let mut sources = own.into_iter().chain(self.cluster_wide.values());
        sources.find(|source| source.list(repo).is_some())
    }
}

pub struct Source {
    /// Its namespace is empty for the cluster-scoped kind.
    pub key: Key,
    pub reference: ObjectReference,
    pub metadata: kube::core::ObjectMeta,
    pub spec: SourceSpec,
    pub status: SourceStatus,
    pub switch_back_after: Option<Duration>,
    /// It is absent if the source makes no checks.
    pub check_interval: Option<Duration>,
    /// What is wrong with the spec. The rest of it is still used.
    pub problems: Vec<String>,
    pub lists: Lists,
    pub fill: Option<FillSettings>,
}

/// `spec.fill`, parsed.
pub struct FillSettings {
    pub targets: Chosen,
    pub secret: Option<String>,
    pub interval: Duration,
    /// How long a copy may be unused. Without it, none is deleted.
    pub retention: Option<Duration>,
    pub includes_private: bool,
    /// Every platform is copied if this is empty.
    pub platforms: Vec<Platform>,
    /// Whether `spec.fill.repositories` names nothing, or something that cannot be filled.
    pub lacks_targets: bool,
}

/// Tells a source's spec from every other that it, or a source of its name, has had.
#[derive(Default, PartialEq)]
pub struct Version {
    uid: Option<String>,
    generation: Option<i64>,
}

impl Source {
    pub fn version(&self) -> Version {
        Version {
            uid: self.metadata.uid.clone(),
            generation: self.metadata.generation,
        }
    }

    pub fn namespaced(object: AlternateImageSource) -> Self {
        Self::new(&object, object.spec.clone(), object.status.clone())
    }

    pub fn cluster_wide(object: ClusterAlternateImageSource) -> Self {
        Self::new(&object, object.spec.source.clone(), object.status.clone())
    }

    fn new(
        object: &impl Resource<DynamicType = ()>,
        spec: SourceSpec,
        status: Option<SourceStatus>,
    ) -> Self {
        let (lists, mut problems) = Lists::of(&spec);
        let mut duration = |field: &str, text: &Option<String>| {
            duration::parse(text.as_ref()?)
                .inspect_err(|why| problems.push(format!("spec.{field}: {why}")))
                .ok()
        };
        let switch_back_after = duration("switchBackAfter", &spec.switch_back_after);
        let check_interval =
            duration("checkInterval", &spec.check_interval).unwrap_or(DEFAULT_CHECK_INTERVAL);
        let mut fill = None;
        if let Some(written) = &spec.fill {
            let interval = duration("fill.interval", &written.interval);
            let retention = duration("fill.deleteUnusedAfter", &written.delete_unused_after);
            let (targets, mut invalid) = lists.choose(&written.repositories);
            if written.repositories.is_empty() {
                invalid.push("it is empty".into());
            }
            // With a mistyped platform left out, the mirror would lack one that was meant.
            let platforms: Result<Vec<Platform>, _> =
                written.platforms.iter().map(|name| name.parse()).collect();
            let platforms = platforms.unwrap_or_else(|why| {
                problems.push(format!(
                    "spec.fill.platforms: {why}; every platform is copied"
                ));
                Vec::new()
            });
            fill = Some(FillSettings {
                platforms,
                targets,
                secret: written.secret_ref.clone().map(|secret| secret.name),
                interval: interval
                    .unwrap_or(DEFAULT_FILL_INTERVAL)
                    .max(SHORTEST_INTERVAL),
                // Zero means never, as it does for `checkInterval`.
                retention: retention.filter(|retention| !retention.is_zero()),
                includes_private: written.include_private,
                lacks_targets: !invalid.is_empty(),
            });
            problems.extend(
                invalid
                    .iter()
                    .map(|why| format!("spec.fill.repositories: {why}")),
            );
        }
        let makes_checks = !check_interval.is_zero() && !spec.skip_probe;
        Self {
            key: Key::of(object),
            reference: object.object_ref(&()),
            metadata: object.meta().clone(),
            check_interval: makes_checks.then_some(check_interval.max(SHORTEST_INTERVAL)),
            switch_back_after,
            status: status.unwrap_or_default(),
            spec,
            problems,
            lists,
            fill,
        }
    }

    /// The repositories that are filled with the images of `repo`, or of which it is one.
    pub fn targets_for(&self, repo: &Repo) -> Vec<Repo> {
        match &self.fill {
            Some(fill) => self.lists.chosen_for(repo, &fill.targets),
            None => Vec::new(),
        }
    }

    /// The list that fits `repo` best, and of equals the first.
    pub fn list(&self, repo: &Repo) -> Option<&List> {
        self.lists.find(repo)
    }
}
