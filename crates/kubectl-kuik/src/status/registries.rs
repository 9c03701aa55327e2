//! How each registry stands, and which workloads would not start without it. `status` opens with this.

use std::collections::{BTreeMap, BTreeSet};

use cache_client::registries::RegistryState;
use controller_kit::{explain, has_code};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use serde::Serialize;

use crate::{
    audit::{self, Exposure},
    cluster::Cluster,
    output::{Finding, Table, Width, printable},
    routing::CacheView,
};

/// Without `-o wide`, a registry shows no more images that are not covered than this.
const MAX_SHOWN: usize = 10;

#[derive(Default)]
pub struct Registries {
    /// Those that are down come first.
    pub reports: Vec<RegistryReport>,
    /// Why the workloads are not all there, if they are not.
    pub caveat: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RegistryReport {
    name: String,
    state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_answer: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    down_since: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    rescued_pulls: i64,
    /// How many workloads would get all their images of it in an outage.
    covered: usize,
    not_covered: Vec<NotCovered>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Down,
    /// The cache's requests fail, and it has never had an answer.
    Unreachable,
    Up,
    /// The cache has not asked it, or its objects are not to be seen.
    Unknown,
}

#[derive(Serialize)]
struct NotCovered {
    workload: String,
    image: String,
    reason: String,
}

pub async fn inspect(cluster: &Cluster, cache: &CacheView) -> Registries {
    let mut caveat = None;
    let mut exposures = audit::exposures(cluster, cache, None).await;
    if exposures.as_ref().is_err_and(is_forbidden) {
        caveat = Some(format!(
            "Only the workloads of {} are counted.",
            cluster.namespace
        ));
        exposures = audit::exposures(cluster, cache, Some(&cluster.namespace)).await;
    }
    // The rest of the status is worth having without these.
    let exposures = exposures.unwrap_or_else(|error| {
        caveat = Some(format!("No workload is counted: {}.", explain(&error)));
        Vec::new()
    });
    Registries {
        reports: reports(RegistryState::of_each(cache.objects.values()), exposures),
        caveat,
    }
}

fn is_forbidden(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_some_and(|error| has_code(error, 403))
}

fn reports(
    states: BTreeMap<String, RegistryState>,
    exposures: Vec<Exposure>,
) -> Vec<RegistryReport> {
    let mut by_registry = BTreeMap::<String, Vec<Exposure>>::new();
    by_registry.extend(states.keys().map(|name| (name.clone(), Vec::new())));
    for exposure in exposures {
        by_registry
            .entry(exposure.registry.clone())
            .or_default()
            .push(exposure);
    }
    let mut reports = Vec::new();
    for (name, exposures) in by_registry {
        let state = states.get(&name).cloned().unwrap_or_default();
        reports.push(RegistryReport::new(name, &state, exposures));
    }
    reports.sort_by_key(|report| report.state != State::Down);
    reports
}

impl RegistryReport {
    fn new(name: String, known: &RegistryState, exposures: Vec<Exposure>) -> Self {
        let mut covered: BTreeSet<String> = exposures
            .iter()
            .map(|exposure| exposure.workload.clone())
            .collect();
        let mut not_covered = Vec::new();
        for Exposure {
            workload,
            image,
            risk,
            ..
        } in exposures
        {
            if let Some(reason) = risk {
                covered.remove(&workload);
                not_covered.push(NotCovered {
                    workload,
                    image,
                    reason,
                });
            }
        }
        Self {
            name,
            state: match (known.last_answer, &known.outage) {
                (Some(_), Some(_)) => State::Down,
                (None, Some(_)) => State::Unreachable,
                (Some(_), None) => State::Up,
                (None, None) => State::Unknown,
            },
            last_answer: known.last_answer,
            down_since: known.down().map(|outage| outage.since),
            cause: known.outage.as_ref().map(|outage| outage.cause.clone()),
            rescued_pulls: known.down().map_or(0, |outage| outage.rescued_pulls),
            covered: covered.len(),
            not_covered,
        }
    }

    fn workloads_not_covered(&self) -> usize {
        let workloads = self.not_covered.iter().map(|entry| &entry.workload);
        workloads.collect::<BTreeSet<_>>().len()
    }

    /// The sentences about an outage, or nothing.
    fn outage(&self, now: Timestamp, width: Width) -> String {
        let (Some(since), Some(cause)) = (self.down_since, &self.cause) else {
            return String::new();
        };
        let clock = since.to_zoned(TimeZone::UTC).strftime("%F %R UTC");
        let headline = format!(
            "{} has been down since {clock} ({} ago)",
            self.name,
            age(since, now)
        );
        let mut text = format!(
            "{}: {}\n",
            Finding::NeedsAttention.paint(&headline),
            printable(cause)
        );
        text += &format!(
            "  Pulls served from the cache: {}. Workloads covered: {}. Not covered: {}.\n",
            self.rescued_pulls,
            self.covered,
            self.workloads_not_covered()
        );
        let limit = match width {
            Width::Normal => MAX_SHOWN,
            Width::Wide => usize::MAX,
        };
        for NotCovered {
            workload,
            image,
            reason,
        } in self.not_covered.iter().take(limit)
        {
            text += &printable(&format!("  {workload} lacks {image}: {reason}"));
            text += "\n";
        }
        if self.not_covered.len() > limit {
            text += &format!(
                "  and {} more, which -o wide shows\n",
                self.not_covered.len() - limit
            );
        }
        text + "\n"
    }
}

/// To the minute, or to the second if it is less than one.
fn age(time: Timestamp, now: Timestamp) -> String {
    let seconds = now.duration_since(time).as_secs().max(0);
    let rounded = if seconds < 60 {
        seconds
    } else {
        seconds - seconds % 60
    };
    format!("{:#}", SignedDuration::from_secs(rounded))
}

impl Registries {
    pub fn is_any_down(&self) -> bool {
        self.reports
            .iter()
            .any(|report| report.state == State::Down)
    }

    pub fn for_people(&self, now: Timestamp, width: Width) -> String {
        let mut text: String = self
            .reports
            .iter()
            .map(|report| report.outage(now, width))
            .collect();
        let mut table = Table::new(["REGISTRY", "STATE", "LAST ANSWER", "COVERED", "NOT COVERED"]);
        for report in &self.reports {
            let word = format!("{:?}", report.state).to_lowercase();
            table.push([
                printable(&report.name),
                match report.state {
                    State::Unknown => word,
                    state => Finding::fine_if(state == State::Up).paint(&word),
                },
                report
                    .last_answer
                    .map_or("-".into(), |time| format!("{} ago", age(time, now))),
                report.covered.to_string(),
                report.workloads_not_covered().to_string(),
            ]);
        }
        if !self.reports.is_empty() {
            text += &table.to_text();
        }
        if let Some(caveat) = &self.caveat {
            text += &format!("{}\n", printable(caveat));
        }
        if !text.is_empty() {
            text += "\n";
        }
        text
    }
}
