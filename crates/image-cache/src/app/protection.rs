//! The gauges that say how well the cluster is protected, in all and for each registry.

use std::{sync::Arc, time::Duration};

use cache_client::registries::RegistryState;
use controller_kit::{
    Process,
    metrics::{Gauge, Labelled, Metrics, Problems, label_value},
};
use jiff::Timestamp;

use crate::{
    demand::Demand,
    route::{Coverage, Observer, Router},
};

/// A pod that the webhook has missed counts for this long.
const RECENT: Duration = Duration::from_secs(3600);
/// So many registries that are down have series at once.
const MAX_REGISTRIES: usize = 50;

struct Protection {
    workloads: Labelled<Gauge, 1>,
    unadmitted_pods: Gauge,
    nodes_without_proxy: Gauge,
    down_since: Labelled<Gauge, 1>,
    rescued_pulls: Labelled<Gauge, 1>,
    workloads_in_outage: Labelled<Gauge, 2>,
    problems: Problems,
    started: Timestamp,
}

/// No workload has a verdict until the watches are complete.
pub fn export(process: &Process, demand: Arc<Demand>, router: Arc<Router>) {
    let protection = Protection::register(&process.metrics);
    process.metrics.before_scrape(move || {
        if demand.is_synced() && router.observer.is_synced() {
            protection.refresh(&demand, &router.observer);
        }
    });
}

impl Protection {
    fn register(metrics: &Metrics) -> Self {
        Self {
            workloads: metrics.add(
                "kuik_image_cache_workloads",
                "Workloads that the cache has taken on, by verdict: cached, on-nodes or at-risk",
            ),
            unadmitted_pods: metrics.add(
                "kuik_image_cache_unadmitted_pods",
                "Pods of the last hour that the webhook should have been called for, and was not",
            ),
            nodes_without_proxy: metrics.add(
                "kuik_image_cache_nodes_without_proxy",
                "Linux nodes that have no ready proxy",
            ),
            down_since: metrics.add(
                "kuik_image_cache_outage_start_seconds",
                "For each registry that is down, the Unix time at which it was first found so",
            ),
            rescued_pulls: metrics.add(
                "kuik_image_cache_outage_rescued_pulls",
                "For each of those, the pulls that the cache has served since",
            ),
            workloads_in_outage: metrics.add(
                "kuik_image_cache_outage_workloads",
                "For each of those, the workloads with images there, by whether the cache covers them",
            ),
            problems: metrics.problems.clone(),
            started: Timestamp::now(),
        }
    }

    fn refresh(&self, demand: &Demand, observer: &Observer) {
        let since = self.started.max(Timestamp::now() - RECENT);
        let coverage = Coverage::take(observer, &demand.templates, since);
        for (verdict, count) in [
            ("cached", coverage.cached),
            ("on-nodes", coverage.on_nodes),
            ("at-risk", coverage.at_risk),
        ] {
            let labels = [("verdict", verdict.to_owned())];
            self.workloads.get_or_create(&labels).set(count as i64);
        }
        self.unadmitted_pods.set(coverage.unadmitted_pods as i64);
        let nodes = self
            .problems
            .name("no-proxy", observer.nodes_without_proxy());
        self.nodes_without_proxy.set(nodes);
        let registries = coverage.by_registry.values();
        self.problems.name(
            "at-risk",
            registries.flat_map(|of_registry| &of_registry.at_risk),
        );
        self.refresh_outages(demand, &coverage);
    }

    fn refresh_outages(&self, demand: &Demand, coverage: &Coverage) {
        self.down_since.clear();
        self.rescued_pulls.clear();
        self.workloads_in_outage.clear();
        let entries = demand.cached_images.values();
        let states = RegistryState::of_each(entries.iter().map(|entry| &entry.object));
        let outages = states
            .iter()
            .filter_map(|(registry, state)| Some((registry, state.down()?)));
        for (registry, outage) in outages.take(MAX_REGISTRIES) {
            let label = ("registry", label_value(registry));
            let labels = [label.clone()];
            self.down_since
                .get_or_create(&labels)
                .set(outage.since.as_second());
            self.rescued_pulls
                .get_or_create(&labels)
                .set(outage.rescued_pulls);

            let workloads = coverage
                .by_registry
                .get(registry)
                .cloned()
                .unwrap_or_default();
            for (is_covered, count) in [(true, workloads.covered), (false, workloads.at_risk.len())]
            {
                let labels = [label.clone(), ("covered", is_covered.to_string())];
                self.workloads_in_outage
                    .get_or_create(&labels)
                    .set(count as i64);
            }
            self.problems
                .name(&format!("outage of {}", label.1), workloads.at_risk);
        }
    }
}
