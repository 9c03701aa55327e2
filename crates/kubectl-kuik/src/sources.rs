//! The image failover's sources, and which of them decides for an image.

use anyhow::Context;
use controller_kit::{has_code, watch::list_if_installed};
use kube::{api::ListParams, core::ObjectMeta};
use kuik_core::{
    ImageRef,
    api::failover::{
        AlternateImageSource, COVERED, ClusterAlternateImageSource, MAX_UNCOVERED, SourceSpec,
        SourceStatus,
    },
    conditions,
    equivalence::Lists,
};

use crate::{cluster::Cluster, controllers::Controller};

/// An AlternateImageSource or a ClusterAlternateImageSource.
pub struct Source {
    pub metadata: ObjectMeta,
    pub spec: SourceSpec,
    pub lists: Lists,
    pub status: SourceStatus,
}

pub struct Sources {
    /// They are in the failover's own order: those of namespaces first, and each scope by name.
    ordered: Vec<Source>,
    /// A sentence for each kind that the caller may not list.
    pub unseen: Vec<String>,
}

impl Source {
    fn new(metadata: ObjectMeta, spec: SourceSpec, status: Option<SourceStatus>) -> Self {
        // The failover reports invalid lists on the source's status, which `status` shows.
        let (lists, _invalid) = Lists::of(&spec);
        Self {
            metadata,
            spec,
            lists,
            status: status.unwrap_or_default(),
        }
    }

    /// Whether the failover's last check found a working alternate for an image that pods of
    /// `namespace` run.
    pub fn vouches_for(&self, namespace: &str, image: &ImageRef) -> bool {
        // A full list may have been cut, so that an image's absence from it proves nothing.
        let is_list_whole = self.status.uncovered.len() < MAX_UNCOVERED;
        self.is_checked() && is_list_whole && self.failed_check(namespace, image).is_none()
    }

    /// What the alternates answered, if that check found none that works.
    pub fn failed_check(&self, namespace: &str, image: &ImageRef) -> Option<&str> {
        if !self.is_checked() {
            return None;
        }
        let uncovered = self.status.uncovered.iter().find(|uncovered| {
            let listed = uncovered.image.parse::<ImageRef>();
            uncovered.namespace == namespace && listed.is_ok_and(|listed| listed.pulled() == *image)
        })?;
        Some(&uncovered.message)
    }

    /// Whether the failover has checked the source as it is now.
    fn is_checked(&self) -> bool {
        let covered = conditions::find(&self.status.conditions, COVERED);
        covered.is_some_and(|covered| covered.observed_generation == self.metadata.generation)
    }

    fn applies_in(&self, namespace: &str) -> bool {
        self.metadata
            .namespace
            .as_deref()
            .is_none_or(|own| own == namespace)
    }
}

impl Sources {
    /// There are none in a cluster without the failover.
    pub async fn list(cluster: &Cluster) -> anyhow::Result<Self> {
        Self::list_in(cluster, cluster.scope()).await
    }

    /// Those that apply in one namespace or, without one, in any.
    pub async fn list_in(cluster: &Cluster, namespace: Option<&str>) -> anyhow::Result<Self> {
        let all = ListParams::default();
        let namespaced_api = cluster.within(namespace);
        let cluster_api = cluster.everywhere();
        let (namespaced, cluster_wide) = tokio::join!(
            list_if_installed(&namespaced_api, &all, |source: AlternateImageSource| {
                Some(Source::new(source.metadata, source.spec, source.status))
            }),
            list_if_installed(&cluster_api, &all, |source: ClusterAlternateImageSource| {
                Some(Source::new(
                    source.metadata,
                    source.spec.source,
                    source.status,
                ))
            }),
        );

        let mut ordered = Vec::new();
        let mut unseen = Vec::new();
        for (kind, listed) in [
            ("AlternateImageSources", namespaced),
            ("ClusterAlternateImageSources", cluster_wide),
        ] {
            let mut sources = match listed {
                Ok(listed) => listed.unwrap_or_default(),
                Err(error) if has_code(&error, 403) => {
                    if Controller::ImageFailover.is_defined(cluster).await? {
                        unseen.push(format!(
                            "you may not list {kind}, so their alternates do not count"
                        ));
                    }
                    continue;
                }
                Err(error) => return Err(error).context(format!("cannot list {kind}")),
            };
            sources.sort_by_key(|source| source.metadata.name.clone());
            ordered.extend(sources);
        }
        Ok(Self { ordered, unseen })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Source> {
        self.ordered.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.ordered.is_empty()
    }

    /// The first source that lists the repository of an image, for pods of `namespace`.
    pub fn deciding(&self, namespace: &str, image: &ImageRef) -> Option<&Source> {
        self.ordered.iter().find(|source| {
            source.applies_in(namespace) && source.lists.find(image.repo()).is_some()
        })
    }
}
