//! A source's status, and the events that mark its changes.

pub mod report;
pub mod switch_log;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use controller_kit::{Process, events::Event, queue::Action, watch::Key, write};
use jiff::Timestamp;
use kuik_core::{
    api::failover::{
        BLOCKED, CLEAN_UP_FAILED, COPYING, COVERED, FILLED, MAX_UNCOVERED, SourceStatus, Switch,
    },
    conditions::{self, Conditions, STALLED},
    text::some_of,
};

use self::{
    report::{Findings, Reports},
    switch_log::SwitchLog,
};
use crate::{
    history::{self, REMEMBERED},
    mirror::{Progress, Summary},
    source::{FillSettings, Source, Sources},
};

const MAX_UNFILLED: usize = 50;

pub struct StatusWriter {
    pub process: Process,
    pub sources: Sources,
    pub switch_log: Arc<SwitchLog>,
    pub reports: Arc<Reports>,
    pub progress: Arc<Progress>,
}

impl StatusWriter {
    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        let Some(source) = self.sources.get(key) else {
            self.switch_log.forget(key);
            self.reports.forget_findings(key);
            return Ok(Action::await_change());
        };
        let now = Timestamp::now();
        let blocked = self.reports.blocked_messages(key);
        let status = status(
            &source,
            self.switch_log.switches(&source),
            self.reports.findings(key),
            self.progress.summary(&source),
            &blocked,
            now,
        );

        self.write(&source, &status).await?;
        for event in events(&source.status, &status) {
            event.publish(&self.process, &source.reference).await;
        }

        let Some(oldest) = status.switches.first() else {
            return Ok(Action::await_change());
        };
        let expires_in = now.duration_until(oldest.time.0 + REMEMBERED);
        Ok(Action::requeue(expires_in.unsigned_abs()))
    }

    /// The copies are written by those who make them, and are no part of this.
    async fn write(&self, source: &Source, status: &SourceStatus) -> kube::Result<()> {
        let old = SourceStatus {
            copies: BTreeMap::new(),
            ..source.status.clone()
        };
        let Some(patch) = write::status_patch(&source.metadata, Some(&old), status) else {
            return Ok(());
        };
        self.sources
            .patch_status(&self.process, &source.key, patch)
            .await
    }
}

fn status(
    source: &Source,
    switches: Vec<Switch>,
    findings: Option<Findings>,
    fills: Option<Summary>,
    blocked: &BTreeSet<String>,
    now: Timestamp,
) -> SourceStatus {
    let old = &source.status;
    let generation = source.metadata.generation;
    let mut status = SourceStatus {
        observed_generation: generation,
        switches,
        ..SourceStatus::default()
    };

    let mut conditions = Conditions::after(&old.conditions, generation, now);
    if source.problems.is_empty() {
        conditions = conditions.ready("Watching", "pods that cannot pull are moved");
    } else {
        let message = format!("{}; the rest is in use", some_of(&source.problems, 5));
        conditions = conditions.stalled("InvalidSpec", &message);
    }
    if !blocked.is_empty() {
        conditions = conditions.with(BLOCKED, true, "NoAlternate", &some_of(blocked, 3));
    }

    if source.check_interval.is_some() {
        if let Some(findings) = findings
            && findings.generation == generation
        {
            conditions = with_coverage(conditions, &findings);
            status.uncovered = findings.uncovered.into_iter().take(MAX_UNCOVERED).collect();
            status.indexes = findings.indexes;
        } else {
            // The last check stands until the next has ended.
            status.uncovered = old.uncovered.clone();
            status.indexes = old.indexes.clone();
            conditions = with_last(conditions, source, COVERED);
        }
    }

    if let Some(fill) = &source.fill {
        if let Some(summary) = fills {
            conditions = with_fills(conditions, fill, &summary);
            status.unfilled = summary.failed.into_iter().take(MAX_UNFILLED).collect();
        } else {
            status.unfilled = old.unfilled.clone();
            conditions = with_last(conditions, source, FILLED);
        }
    }
    status.conditions = conditions.build();
    status
}

/// Keeps a condition as it is, unless the spec has changed since.
fn with_last<'a>(conditions: Conditions<'a>, source: &Source, kind: &str) -> Conditions<'a> {
    match conditions::find(&source.status.conditions, kind) {
        Some(last) if last.observed_generation == source.metadata.generation => {
            conditions.with(kind, last.status == "True", &last.reason, &last.message)
        }
        _ => conditions,
    }
}

fn with_fills<'a>(
    mut conditions: Conditions<'a>,
    fill: &FillSettings,
    summary: &Summary,
) -> Conditions<'a> {
    if !summary.clean_up_failures.is_empty() {
        let message = some_of(&summary.clean_up_failures, 3);
        conditions = conditions.with(CLEAN_UP_FAILED, true, "NotDeleted", &message);
    }
    let Summary {
        copies, pending, ..
    } = summary;
    if let Some(first) = summary.failed.first() {
        let message = format!(
            "{} of {copies} copies have failed; see status.unfilled. {}: {}",
            summary.failed.len(),
            first.image,
            first.message
        );
        conditions.with(FILLED, false, "CopyFailed", &message)
    } else if fill.lacks_targets {
        let message = "spec.fill.repositories is invalid; see the condition Stalled";
        conditions.with(FILLED, false, "InvalidSpec", message)
    } else if *pending > 0 {
        let message = format!("{pending} of {copies} copies are still to be made");
        conditions.with(FILLED, false, COPYING, &message)
    } else {
        let message = format!("each of {copies} copies is in place");
        conditions.with(FILLED, true, "Copied", &message)
    }
}

fn with_coverage<'a>(conditions: Conditions<'a>, findings: &Findings) -> Conditions<'a> {
    let images: BTreeSet<_> = findings
        .uncovered
        .iter()
        .map(|uncovered| &uncovered.image)
        .collect();
    if images.is_empty() {
        let checked = findings.checked;
        let message = format!("each of {checked} images in use has a working alternate");
        conditions.with(COVERED, true, "AlternatesWork", &message)
    } else {
        let images = some_of(images, 3);
        let message = format!("no working alternate for {images}; see status.uncovered");
        conditions.with(COVERED, false, "Uncovered", &message)
    }
}

/// An event for each new switch, and for each problem that is new or has changed.
fn events(old: &SourceStatus, new: &SourceStatus) -> Vec<Event> {
    let mut events = Vec::new();
    for switch in &new.switches {
        let was_listed = old
            .switches
            .iter()
            .any(|listed| history::is_same_switch(listed, switch));
        if !was_listed {
            events.push(Event::normal("ImageSwitched", describe(switch)));
        }
    }

    let problems = [
        (STALLED, "True", "InvalidSpec"),
        (BLOCKED, "True", "NoAlternate"),
        (COVERED, "False", "Uncovered"),
        (FILLED, "False", "CopyFailed"),
        (CLEAN_UP_FAILED, "True", "NotDeleted"),
    ];
    for (kind, bad_status, reason) in problems {
        let problem_in = |status: &SourceStatus| {
            let condition = conditions::find(&status.conditions, kind)?;
            let is_problem = condition.status == bad_status && condition.reason == reason;
            is_problem.then(|| condition.message.clone())
        };
        if let Some(message) = problem_in(new)
            && problem_in(old).as_ref() != Some(&message)
        {
            events.push(Event::warning(reason, message));
        }
    }
    events
}

fn describe(switch: &Switch) -> String {
    let target = &switch.target;
    format!(
        "container {} of {} {}/{} moved from {} to {}",
        target.container,
        target.kind.kind,
        target.namespace,
        target.name,
        switch.old_image,
        switch.new_image
    )
}
