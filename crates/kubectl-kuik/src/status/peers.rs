//! Whether nodes serve each other, and how much they have.

use anyhow::Context;
use controller_kit::{has_code, watch::list_if_installed};
use kube::{ResourceExt, api::ListParams};
use kuik_core::{
    api::peer::ImagePeer,
    conditions::{self, READY},
};

use super::report::{ControllerReport, PeerReport, Problem};
use crate::cluster::Cluster;

/// Adds what the ImagePeers say to `report`. A cluster without peers has none.
pub async fn inspect(cluster: &Cluster, report: &mut ControllerReport) -> anyhow::Result<()> {
    let keep = |peer: ImagePeer| Some((peer.name_any(), peer.status?));
    let listed = list_if_installed(&cluster.everywhere(), &ListParams::default(), keep).await;
    let peers = match listed {
        Err(error) if has_code(&error, 403) => {
            report.unseen.push("imagepeers".into());
            return Ok(());
        }
        listed => listed
            .context("cannot list ImagePeers")?
            .unwrap_or_default(),
    };
    if peers.is_empty() {
        return Ok(());
    }

    let mut summary = PeerReport {
        nodes: peers.len(),
        ..PeerReport::default()
    };
    for (node, status) in peers {
        let total = &mut summary.bytes;
        total.cache = total.cache.saturating_add(status.bytes.cache);
        total.peers = total.peers.saturating_add(status.bytes.peers);
        total.upstream = total.upstream.saturating_add(status.bytes.upstream);
        match conditions::find_false(&status.conditions, READY) {
            None => summary.offering += 1,
            Some(problem) => report.attention.push(Problem {
                object: format!("ImagePeer {node}"),
                reason: problem.reason.clone(),
                message: problem.message.clone(),
            }),
        }
    }
    report.peers = Some(summary);
    Ok(())
}
