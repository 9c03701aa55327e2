//! A source's status, and the events that mark its changes.

pub mod report;
pub mod switch_log;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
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
use parking_lot::Mutex;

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
/// The API server stores the whole object at each write. So the larger a status is, the less often its
/// progress is written, and the bytes of a fill grow with its length alone.
const BYTES_PER_SECOND: f64 = 16_000.0;

pub struct StatusWriter {
    pub process: Process,
    pub sources: Sources,
    pub switch_log: Arc<SwitchLog>,
    pub reports: Arc<Reports>,
    pub progress: Arc<Progress>,
    /// Until when each source's progress is not written again.
    pub paused_until: Mutex<HashMap<Key, Instant>>,
}

impl StatusWriter {
    pub async fn reconcile(&self, key: &Key) -> anyhow::Result<Action> {
        let Some(source) = self.sources.get(key) else {
            self.switch_log.forget(key);
            self.reports.forget_findings(key);
            self.progress.copies.forget(key);
            self.paused_until.lock().remove(key);
            return Ok(Action::await_change());
        };
        let now = Timestamp::now();
        let blocked = self.reports.blocked_messages(key);
        let mut status = status(
            &source,
            self.switch_log.switches(&source),
            self.reports.findings(key),
            self.progress.summary(&source),
            &blocked,
            now,
        );
        status.copies = self.progress.copies.read(&source, Clone::clone);

        if let Some(patch) = write::status_patch(&source.metadata, Some(&source.status), &status) {
            let paused_until = self.paused_until.lock().get(key).copied();
            let pause = paused_until.and_then(|end| end.checked_duration_since(Instant::now()));
            if let Some(pause) = pause.filter(|_| !is_urgent(&source.status, &status)) {
                return Ok(Action::requeue(pause));
            }
            let pause = Duration::from_secs_f64(patch.to_string().len() as f64 / BYTES_PER_SECOND);
            self.sources.patch_status(&self.process, key, patch).await?;
            self.paused_until
                .lock()
                .insert(key.clone(), Instant::now() + pause);
        }
        for event in events(&source.status, &status) {
            event.publish(&self.process, &source.reference).await;
        }

        let Some(oldest) = status.switches.first() else {
            return Ok(Action::await_change());
        };
        let expires_in = now.duration_until(oldest.time.0 + REMEMBERED);
        Ok(Action::requeue(expires_in.unsigned_abs()))
    }
}

/// Whether someone may be waiting for this change: a reply to an edit, a switch, or the end of a fill.
fn is_urgent(old: &SourceStatus, new: &SourceStatus) -> bool {
    let has_become_true = |kind| {
        conditions::is_true(&new.conditions, kind) && !conditions::is_true(&old.conditions, kind)
    };
    old.observed_generation != new.observed_generation
        || old.switches != new.switches
        || [FILLED, COVERED, BLOCKED].into_iter().any(has_become_true)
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

    status.originals = match &findings {
        Some(findings) => findings.originals.clone(),
        None if source.spec.skip_probe => BTreeMap::new(),
        None => old.originals.clone(),
    };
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
            status.left_out = summary.left_out.into_iter().take(MAX_UNFILLED).collect();
        } else {
            status.unfilled = old.unfilled.clone();
            status.left_out = old.left_out.clone();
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
        let mut message = format!("each of {copies} copies is in place");
        if !summary.left_out.is_empty() {
            message += "; see status.leftOut for what is not copied";
        }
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

    for left_out in new
        .left_out
        .iter()
        .filter(|entry| !old.left_out.contains(entry))
    {
        let message = format!("{}: {}", left_out.image, left_out.message);
        events.push(Event::warning("LeftOut", message));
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
