//! The five controllers, as xtask's commands take them.

use clap::ValueEnum;
use kuik_core::api::{Definition, cache, eraser, failover, flux, sync};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Controller {
    ImageCache,
    TagPolicy,
    ImageFailover,
    NodeEraser,
    RemoteSync,
}

impl Controller {
    /// Its CustomResourceDefinitions.
    pub fn definitions(self) -> Vec<Definition> {
        match self {
            Self::ImageCache => cache::definitions(),
            Self::TagPolicy => flux::definitions(),
            Self::ImageFailover => failover::definitions(),
            Self::NodeEraser => eraser::definitions(),
            Self::RemoteSync => vec![sync::definition()],
        }
    }

    pub fn all() -> &'static [Self] {
        Self::value_variants()
    }

    /// The chosen ones in their usual order, or all if none was chosen.
    pub fn chosen_or_all(chosen: &[Self]) -> Vec<Self> {
        let mut controllers = Self::all().to_vec();
        if !chosen.is_empty() {
            controllers.retain(|controller| chosen.contains(controller));
        }
        controllers
    }

    /// Its name on the command line, and in `kustomize/base`.
    pub fn name(self) -> &'static str {
        match self {
            Self::ImageCache => "image-cache",
            Self::TagPolicy => "tag-policy",
            Self::ImageFailover => "image-failover",
            Self::NodeEraser => "node-eraser",
            Self::RemoteSync => "remote-sync",
        }
    }

    /// Its key in the values of the chart of all five.
    pub fn values_key(self) -> &'static str {
        match self {
            Self::ImageCache => "imageCache",
            Self::TagPolicy => "tagPolicy",
            Self::ImageFailover => "imageFailover",
            Self::NodeEraser => "nodeEraser",
            Self::RemoteSync => "remoteSync",
        }
    }

    /// The description of its chart.
    pub fn job(self) -> &'static str {
        match self {
            Self::ImageCache => "Keeps every image in use pullable when its registry is gone",
            Self::TagPolicy => "Picks the newest tag by rule",
            Self::ImageFailover => "Moves failing pods to an equivalent repository",
            Self::NodeEraser => "Removes unused or vulnerable images from nodes",
            Self::RemoteSync => "Applies an OCI package to many clusters",
        }
    }

    pub fn binary(self) -> String {
        format!("kuik-{}", self.name())
    }
}
