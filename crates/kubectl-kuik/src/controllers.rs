//! The five controllers, and the kinds that each reconciles.

use std::any::TypeId;

use clap::ValueEnum;
use controller_kit::if_found;
use k8s_openapi::NamespaceResourceScope;
use kube::{Resource, api::ApiResource};
use kuik_core::api::{cache, eraser, failover, flux, sync};

use crate::cluster::Cluster;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Controller {
    ImageCache,
    TagPolicy,
    ImageFailover,
    NodeEraser,
    RemoteSync,
}

pub struct Kind {
    pub resource: ApiResource,
    pub is_namespaced: bool,
}

fn kind<K: Resource<DynamicType = (), Scope: 'static>>() -> Kind {
    Kind {
        resource: ApiResource::erase::<K>(&()),
        is_namespaced: TypeId::of::<K::Scope>() == TypeId::of::<NamespaceResourceScope>(),
    }
}

impl Controller {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied()
    }

    /// The name of its binary, its Deployment and its usual namespace.
    pub fn binary(self) -> &'static str {
        match self {
            Self::ImageCache => "kuik-image-cache",
            Self::TagPolicy => "kuik-tag-policy",
            Self::ImageFailover => "kuik-image-failover",
            Self::NodeEraser => "kuik-node-eraser",
            Self::RemoteSync => "kuik-remote-sync",
        }
    }

    pub fn name(self) -> &'static str {
        self.binary().trim_start_matches("kuik-")
    }

    /// The label selector of its own workloads.
    pub fn selector(self) -> String {
        format!("app.kubernetes.io/name={}", self.binary())
    }

    /// The first is one that the replaced tool has too.
    pub fn kinds(self) -> Vec<Kind> {
        match self {
            Self::ImageCache => vec![kind::<cache::CachedImage>(), kind::<cache::Repository>()],
            Self::TagPolicy => vec![kind::<flux::ImageRepository>(), kind::<flux::ImagePolicy>()],
            Self::ImageFailover => vec![
                kind::<failover::AlternateImageSource>(),
                kind::<failover::ClusterAlternateImageSource>(),
            ],
            Self::NodeEraser => vec![kind::<eraser::ImageList>(), kind::<eraser::ImageJob>()],
            Self::RemoteSync => vec![kind::<sync::RemoteRootSyncSet>()],
        }
    }

    /// Whether the cluster has its first kind. Anyone who can log in may ask that.
    pub async fn is_defined(self, cluster: &Cluster) -> kube::Result<bool> {
        let first = self.kinds().remove(0).resource;
        let listed = cluster.client.list_api_group_resources(&first.api_version);
        let mut served = if_found(listed.await)?
            .into_iter()
            .flat_map(|list| list.resources);
        Ok(served.any(|resource| resource.name == first.plural))
    }
}
