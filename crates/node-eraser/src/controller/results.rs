//! A job's account of its nodes. Each is in exactly one of waiting, running and the three counts.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    api::eraser::{ImageJob, ImageJobStatus, NodeReport, Report, Tally, phase},
    conditions::Conditions,
    text::some_of,
};

use super::config::JobSettings;
use crate::task::{GoDuration, SUCCEEDED};

/// The reason of a node that the node filter leaves out.
pub const FILTERED: &str = "Filtered";
const MAX_REPORT_BYTES: usize = 256 << 10;
/// A node's report comes from its pod, so only this many of its reasons to keep are added up.
const MAX_KEEP_REASONS: usize = 16;
/// A job has no spec, so its generation never changes.
const GENERATION: Option<i64> = Some(1);

pub fn has_started(job: &ImageJob) -> bool {
    job.status
        .as_ref()
        .is_some_and(|status| status.start_time.is_some())
}

pub fn is_finished(job: &ImageJob) -> bool {
    let current = job.status.as_ref().map(|status| status.phase.as_str());
    matches!(current, Some(phase::COMPLETED | phase::FAILED))
}

/// The results of a new job, in which every node waits.
pub fn start(node_ids: Vec<String>, now: Timestamp) -> ImageJobStatus {
    ImageJobStatus {
        desired: node_ids.len() as i64,
        start_time: Some(Time(now)),
        waiting: node_ids,
        ..Default::default()
    }
}

/// Enters a node's result. The caller has taken the node off its list.
pub fn settle(status: &mut ImageJobStatus, name: &str, mut node: NodeReport) {
    node.name = name.into();
    let unmatched = std::mem::take(&mut node.unmatched);
    if node.reason == SUCCEEDED && status.succeeded == 0 {
        status.report.unmatched = unmatched;
    } else if node.reason == SUCCEEDED {
        status
            .report
            .unmatched
            .retain(|entry| unmatched.contains(entry));
    }
    match node.reason.as_str() {
        SUCCEEDED => status.succeeded += 1,
        FILTERED => status.skipped += 1,
        _ => status.failed += 1,
    }
    let report = &mut status.report;
    add_up(&mut report.tally, &node.tally);
    *report.reasons.entry(node.reason.clone()).or_default() += 1;
    report.nodes.push(node);
    // This bounds memory too, when thousands of nodes are settled in one pass.
    if report.nodes.len().is_multiple_of(256) {
        fit(report);
    }
}

fn add_up(total: &mut Tally, node: &Tally) {
    let add = |sum: &mut i64, more: i64| *sum = sum.saturating_add(more.max(0));
    total.dry_run |= node.dry_run;
    add(&mut total.images_removed, node.images_removed);
    add(&mut total.bytes_freed, node.bytes_freed);
    add(&mut total.images_vulnerable, node.images_vulnerable);
    for (why, count) in node.images_kept.iter().take(MAX_KEEP_REASONS) {
        add(total.images_kept.entry(why.clone()).or_default(), *count);
    }
}

/// Cuts the list of nodes to size, with the failed ones first.
///
/// Image names get half of the room. After that nodes are listed without them, and then not at all.
fn fit(report: &mut Report) {
    report.nodes.sort_by_key(|node| match node.reason.as_str() {
        FILTERED => 2,
        SUCCEEDED => 1,
        _ => 0,
    });
    let before = report.nodes.len();
    let mut size = 0;
    report.nodes.retain_mut(|node| {
        if size > MAX_REPORT_BYTES / 2 {
            node.removed.clear();
            node.kept.clear();
        }
        size += serde_json::to_vec(node).map_or(0, |json| json.len() + 1);
        size <= MAX_REPORT_BYTES
    });
    report.nodes_omitted += (before - report.nodes.len()) as i64;
}

/// Sets the phase and the conditions from the account.
pub fn conclude(status: &mut ImageJobStatus, settings: &JobSettings, now: Timestamp) {
    fit(&mut status.report);
    let conditions = Conditions::after(&status.conditions, GENERATION, now);
    let after = |GoDuration(delay)| Some(Time(now + delay));
    if !status.waiting.is_empty() || !status.running.is_empty() {
        status.conditions = conditions
            .progressing(phase::RUNNING, "nodes are at work")
            .build();
        status.phase = phase::RUNNING.into();
        status.delete_after = None;
    } else if is_success(status, settings.success_ratio) {
        status.conditions = conditions.ready(phase::COMPLETED, &summary(status)).build();
        status.phase = phase::COMPLETED.into();
        status.delete_after = after(settings.cleanup.delay_on_success);
    } else {
        status.conditions = conditions.stalled(phase::FAILED, &summary(status)).build();
        status.phase = phase::FAILED.into();
        status.delete_after = after(settings.cleanup.delay_on_failure);
    }
}

/// Fails a job that could not begin, whatever the success ratio allows.
pub fn abandon(status: &mut ImageJobStatus, why: &str, settings: &JobSettings, now: Timestamp) {
    fit(&mut status.report);
    status.conditions = Conditions::after(&[], GENERATION, now)
        .stalled(phase::FAILED, why)
        .build();
    status.phase = phase::FAILED.into();
    status.delete_after = Some(Time(now + settings.cleanup.delay_on_failure.0));
}

fn is_success(status: &ImageJobStatus, ratio: f64) -> bool {
    // Dividing, unlike multiplying by the ratio, gives exactly the float that 0.9 is written as.
    let good = (status.succeeded + status.skipped) as f64;
    status.desired == 0 || good / status.desired as f64 >= ratio
}

fn summary(status: &ImageJobStatus) -> String {
    let ImageJobStatus {
        desired,
        succeeded,
        failed,
        skipped,
        report,
        ..
    } = status;
    let images = report.tally.images_removed;
    let mebibytes = report.tally.bytes_freed >> 20;
    let verb = if report.tally.dry_run {
        "would be removed (dry run)"
    } else {
        "removed"
    };
    let mut summary = format!(
        "of {desired} nodes, {succeeded} succeeded, {failed} failed and {skipped} were skipped; \
         {images} images of {mebibytes} MiB {verb}"
    );
    if !report.unmatched.is_empty() {
        summary += &format!("; no image matches {}", some_of(&report.unmatched, 5));
    }
    if let Some(node) = report.nodes.iter().find(|node| !node.warnings.is_empty()) {
        summary += &format!("; on {}: {}", node.name, node.warnings.join("; "));
    }
    if *failed == 0 {
        return summary;
    }
    let failures = report
        .nodes
        .iter()
        .filter(|node| ![SUCCEEDED, FILTERED].contains(&node.reason.as_str()))
        .map(|node| format!("[{}: {}: {}]", node.name, node.reason, node.message));
    format!("{summary}; {}", some_of(failures, 3))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controller::outcome::node_report;

    fn finished(succeeded: i64, failed: i64, success_ratio: f64) -> ImageJobStatus {
        let mut status = ImageJobStatus {
            desired: succeeded + failed,
            ..Default::default()
        };
        for n in 0..status.desired {
            let mut node = node_report(if n < succeeded { SUCCEEDED } else { "NotReady" }, "");
            node.removed = (0..30)
                .map(|image| {
                    (
                        format!("registry.example/team/app:{image}"),
                        "Unused".into(),
                    )
                })
                .collect();
            node.tally.images_removed = 30;
            settle(&mut status, &format!("{n:0>253}"), node);
        }
        conclude(
            &mut status,
            &JobSettings {
                success_ratio,
                ..Default::default()
            },
            Timestamp::UNIX_EPOCH,
        );
        status
    }

    #[test]
    fn the_ratio_decides_exactly() {
        let phases = [(9, 1, 0.9), (8, 2, 0.9), (0, 0, 1.0), (7, 93, 0.07)]
            .map(|(good, bad, ratio)| finished(good, bad, ratio).phase);
        assert_eq!(phases, ["Completed", "Failed", "Completed", "Completed"]);
    }

    #[test]
    fn five_thousand_nodes_fit_with_exact_totals_and_the_failures_listed() {
        let status = finished(4998, 2, 1.0);
        assert!(serde_json::to_vec(&status).unwrap().len() < 270 << 10);
        let report = &status.report;
        assert_eq!(report.tally.images_removed, 150_000);
        assert_eq!(report.nodes.len() as i64 + report.nodes_omitted, 5000);
        assert_eq!(status.report.nodes[1].reason, "NotReady");
    }
}
