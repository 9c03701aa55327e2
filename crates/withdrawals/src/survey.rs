//! Finds the pods that run withdrawn content, and the nodes that hold it.
//!
//! This lists them, since no controller's watch keeps every pod and each node's images. Each
//! controller that may list both does so, because any of the others may be missing. They all write
//! the same.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use controller_kit::{
    Process, describe, has_code,
    queue::backoff,
    watch::{Key, list_pages},
};
use image_usage::{images, pods::Pod};
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, Resource, ResourceExt, api::ListParams, core::ObjectMeta};
use kuik_core::{
    Digest,
    api::withdrawal::{IN_USE, ImageWithdrawalStatus},
    text::some_of,
};
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use crate::{Withdrawals, set_condition};

/// The pause between two surveys doubles while they find the same.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE_WHILE_HELD: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// What every message about the use of a withdrawn image ends in.
pub const DIRECT_PULLS: &str = "kuik kills no pod, and stops no pull that goes straight to a registry which still has the image";

/// Who has the content of one withdrawal.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holders {
    /// Each is `namespace/name`.
    pub pods: BTreeSet<String>,
    /// Their names.
    pub nodes: BTreeSet<String>,
}

/// The holders of each withdrawal that has any, by the digest that it names.
pub type Survey = HashMap<Digest, Holders>;

#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = core::Node)]
#[serde(default)]
struct Node {
    metadata: ObjectMeta,
    status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    images: Vec<core::ContainerImage>,
}

/// Lists the pods and the nodes once, for all withdrawals.
pub async fn take(client: &Client, withdrawals: &Withdrawals) -> kube::Result<Survey> {
    let mut survey = Survey::new();
    let all = ListParams::default();
    let add_pod = |pod: Pod| {
        let statuses = images::slots(&pod).filter_map(|slot| slot.status(&pod));
        let digests = statuses.filter_map(|status| status.digest());
        for digest in digests.filter(|_| !pod.has_finished()) {
            for withdrawal in withdrawals.having(&digest) {
                let holders = survey.entry(withdrawal.digest.clone()).or_default();
                holders.pods.insert(Key::of(&pod).to_string());
                holders.nodes.extend(pod.spec.node_name.clone());
            }
        }
    };
    list_pages(&Api::all(client.clone()), &all, add_pod).await?;

    let add_node = |node: Node| {
        let images = node.status.images.iter();
        let names = images.flat_map(|image| image.names.iter().flatten());
        for digest in names.filter_map(|name| name.split_once('@')?.1.parse().ok()) {
            for withdrawal in withdrawals.having(&digest) {
                let holders = survey.entry(withdrawal.digest.clone()).or_default();
                holders.nodes.insert(node.name_any());
            }
        }
    };
    list_pages(&Api::all(client.clone()), &all, add_node).await?;
    Ok(survey)
}

impl Holders {
    /// Puts them on a status.
    pub fn describe(&self, status: &mut ImageWithdrawalStatus) {
        status.pods = Some((&self.pods).into());
        status.nodes = Some((&self.nodes).into());
        if self.pods.is_empty() {
            let message = format!("no pod runs it; {DIRECT_PULLS}");
            set_condition(status, IN_USE, false, "NoPods", &message);
        } else {
            let message = format!("it runs in {}; {DIRECT_PULLS}", some_of(&self.pods, 5));
            set_condition(status, IN_USE, true, "PodsRunning", &message);
        }
    }
}

/// Keeps the statuses current, and never returns. Without a withdrawal, it sends no request.
pub async fn keep_reporting(
    process: &Process,
    withdrawals: &Withdrawals,
    mut changes: tokio::sync::watch::Receiver<()>,
) {
    let mut last = Survey::new();
    let mut uneventful_rounds = 0;
    loop {
        changes.mark_unchanged();
        match report(process, withdrawals).await {
            Ok(survey) if survey == last => uneventful_rounds += 1,
            Ok(survey) => {
                last = survey;
                uneventful_rounds = 0;
            }
            Err(error) if has_code(&error, 409) => uneventful_rounds = 0,
            Err(error) => {
                tracing::warn!("cannot tell who has withdrawn images: {}", describe(&error));
                uneventful_rounds += 1;
            }
        }
        let longest = if last.is_empty() {
            LONGEST_PAUSE
        } else {
            LONGEST_PAUSE_WHILE_HELD
        };
        sleep(SHORTEST_PAUSE).await;
        let pause = backoff(uneventful_rounds, SHORTEST_PAUSE, longest);
        if timeout(pause, changes.changed()).await.is_ok() {
            uneventful_rounds = 0;
        }
    }
}

async fn report(process: &Process, withdrawals: &Withdrawals) -> kube::Result<Survey> {
    // One that comes during the survey is missed by a part of it, and so waits for the next.
    let keys = withdrawals.declared.keys();
    if keys.is_empty() {
        return Ok(Survey::new());
    }
    let survey = take(&process.client, withdrawals).await?;
    for withdrawal in keys.iter().filter_map(|key| withdrawals.declared.get(key)) {
        let holders = survey.get(&withdrawal.digest).cloned().unwrap_or_default();
        let describe = |status: &mut _| holders.describe(status);
        withdrawals
            .update_status(process, &withdrawal, describe)
            .await?;
    }
    Ok(survey)
}
