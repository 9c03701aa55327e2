//! Counts a controller's own pods, from its Deployments and DaemonSets.

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use kube::api::ListParams;

use crate::{cluster::Cluster, controllers::Controller};

#[derive(Clone, Copy, Default)]
pub struct PodCount {
    pub ready: i32,
    pub wanted: i32,
}

/// Gives `None` if the controller has no workload in the cluster. The cache's proxies count too.
pub async fn count(cluster: &Cluster, controller: Controller) -> kube::Result<Option<PodCount>> {
    let ours = ListParams::default().labels(&controller.selector());
    let deployments = cluster.everywhere::<Deployment>().list(&ours).await?.items;
    let daemon_sets = cluster.everywhere::<DaemonSet>().list(&ours).await?.items;
    if deployments.is_empty() && daemon_sets.is_empty() {
        return Ok(None);
    }

    let mut count = PodCount::default();
    for deployment in deployments {
        count.ready += deployment
            .status
            .unwrap_or_default()
            .ready_replicas
            .unwrap_or(0);
        count.wanted += deployment.spec.unwrap_or_default().replicas.unwrap_or(1);
    }
    for daemon_set in daemon_sets {
        let status = daemon_set.status.unwrap_or_default();
        count.ready += status.number_ready;
        count.wanted += status.desired_number_scheduled;
    }
    Ok(Some(count))
}
