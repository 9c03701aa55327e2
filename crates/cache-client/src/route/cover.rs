//! Whether a workload would outlive its registry, and how the webhook tells that to those who may
//! not read the cache's objects.
//!
//! A namespace's administrator creates a pod as a dry run, with [`EXPLAIN_ANNOTATION`]. The webhook
//! replaces its value with an [`Explanation`]. That is about the namespace's own images, and does not
//! show which ones other namespaces use.

use std::collections::BTreeMap;

use image_usage::{images::Place, pods::Pod};
use serde::{Deserialize, Serialize};

use super::{Facts, Obstacle, Outlook};

const NOT_SHOWN: &str = "it could not be cached for this pod: its registry does not have it, or does not show it to \
                         this pod's pull secrets";

/// On a dry-run pod, asks the webhook for an [`Explanation`], and then holds it as JSON.
pub const EXPLAIN_ANNOTATION: &str = "kuik.enix.io/explain";

/// What the cache would do for one image of one workload in an outage. The best sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cover {
    /// The cache serves it.
    Served,
    /// The cache cannot serve it now, and other nodes do.
    ServedByPeers,
    /// The text says what could not be checked.
    Unchecked(String),
    /// The text says why not.
    NotServed(String),
}

/// What the webhook says of a dry-run pod. Fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// The cover of each image, as the pod's author wrote it.
    pub images: BTreeMap<String, Cover>,
    /// Whether a replica with the store is ready.
    pub is_cache_ready: bool,
    /// How many Linux nodes have no ready proxy.
    pub nodes_without_proxy: usize,
}

impl Facts<'_> {
    /// The cover of an image in this place of a pod.
    pub fn cover(&self, place: Place) -> Cover {
        match self.survives_outage_at(place) {
            Err(obstacle) => Cover::NotServed(obstacle.to_string()),
            Ok(()) if self.outlook() == Outlook::ServedByPeers => Cover::ServedByPeers,
            Ok(()) => Cover::Served,
        }
    }

    /// Like [`Self::cover`], for a tenant. It is the same whether or not another namespace has the image
    /// cached, unless this one uses it too, and may pull it.
    pub fn cover_for_tenant(&self, place: Place, is_used_by_tenant: bool) -> Cover {
        let reason = self.image.and_then(|image| image.failure.as_ref());
        let is_refused = reason
            .is_some_and(|(reason, _)| ["Unauthorized", "NotFound"].contains(&reason.as_str()));
        match self.survives_outage_at(place) {
            Err(Obstacle::Excluded(_) | Obstacle::NoRoute | Obstacle::NoProxy) => self.cover(place),
            _ if !is_used_by_tenant => {
                Cover::Unchecked("the cache knows of nothing in this namespace that uses it".into())
            }
            Err(Obstacle::CredentialsRefused | Obstacle::OtherNamespace) => {
                Cover::NotServed(NOT_SHOWN.into())
            }
            Err(Obstacle::FillFailed(_)) if is_refused => Cover::NotServed(NOT_SHOWN.into()),
            Err(Obstacle::CredentialsUnchecked) => {
                Cover::NotServed(Obstacle::StillFilling.to_string())
            }
            _ => self.cover(place),
        }
    }
}

impl Explanation {
    /// The webhook's answer, if it has given one.
    pub fn on(pod: &Pod) -> Option<Self> {
        serde_json::from_str(pod.annotation(EXPLAIN_ANNOTATION)?).ok()
    }

    /// The cover of one image, on whichever node the pod gets.
    pub fn cover(&self, written: &str) -> Cover {
        match self.images.get(written) {
            None => Cover::Unchecked("the dry-run pod did not have this image".into()),
            Some(Cover::Served | Cover::ServedByPeers) if self.nodes_without_proxy > 0 => {
                Cover::Unchecked(format!(
                    "it is cached, but {} of the nodes have no ready proxy, and you may not see \
                     whether its pods can get those",
                    self.nodes_without_proxy
                ))
            }
            Some(cover) => cover.clone(),
        }
    }
}
