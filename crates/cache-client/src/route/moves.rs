//! The record on a pod of how the repair has moved it. It is written with each move, so it outlives
//! any leader.

use std::collections::BTreeMap;

use image_usage::pods::Pod;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::rewrite::MOVES_ANNOTATION;
use serde::{Deserialize, Serialize};

/// The content of the annotation [`MOVES_ANNOTATION`]. Fields are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Moves {
    /// The pod that this is about. Annotations get copied to other pods.
    pub pod_uid: String,
    /// The last move of each container, by its name.
    pub containers: BTreeMap<String, Move>,
}

/// The last move of one container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Move {
    /// The image as its author wrote it.
    pub image: String,
    /// When it was made.
    pub time: Time,
    /// How many moves there have been in a row, this one included.
    pub count: u32,
    /// Whether it went to the cache because the node could not pull from the image's registry.
    #[serde(default)]
    pub is_rescue: bool,
    /// Why it was made, for people.
    #[serde(default)]
    pub cause: String,
}

impl Moves {
    /// The moves of a pod. Whoever can edit the pod can write the annotation, so one that makes no
    /// sense counts as none.
    pub fn of(pod: &Pod) -> Self {
        let pod_uid = pod.metadata.uid.clone().unwrap_or_default();
        let recorded = pod
            .annotation(MOVES_ANNOTATION)
            .and_then(|text| serde_json::from_str::<Self>(text).ok());
        match recorded {
            Some(moves) if moves.pod_uid == pod_uid => moves,
            _ => Self {
                pod_uid,
                containers: BTreeMap::new(),
            },
        }
    }

    /// The last move of a container, unless it has been given another image since.
    pub fn last(&self, container: &str, written: &str) -> Option<&Move> {
        self.containers
            .get(container)
            .filter(|last| last.image == written)
    }

    /// When a container was moved to the cache because its registry failed, if that was its last
    /// move.
    pub fn rescued_at(&self, container: &str, written: &str) -> Option<Timestamp> {
        let last = self.last(container, written)?;
        last.is_rescue.then_some(last.time.0)
    }

    /// When the first container that is still recorded was last moved.
    pub fn earliest(&self) -> Option<Timestamp> {
        self.containers.values().map(|last| last.time.0).min()
    }
}
