//! The agent's result, which the controller reads from the pod's termination message.

use kuik_core::{api::eraser::NodeReport, text::shorten};
use node_runtime::cri::Image;

use crate::task::SUCCEEDED;

/// The kubelet keeps this much of a termination message.
const MAX_REPORT_BYTES: usize = 4096;
const MAX_LISTED: usize = 60;
const MAX_UNMATCHED: usize = 20;

/// An error, with the word that the job's report files it under.
pub struct Failure {
    pub reason: &'static str,
    pub error: anyhow::Error,
}

pub trait FiledUnder<T> {
    fn filed_under(self, reason: &'static str) -> Result<T, Failure>;
}

impl<T, E: Into<anyhow::Error>> FiledUnder<T> for Result<T, E> {
    fn filed_under(self, reason: &'static str) -> Result<T, Failure> {
        self.map_err(|error| Failure {
            reason,
            error: error.into(),
        })
    }
}

/// What has been done so far. Each entry is also a line of the agent's log.
pub struct Report {
    node: NodeReport,
}

impl Report {
    pub fn new() -> Self {
        Self {
            node: NodeReport {
                reason: SUCCEEDED.into(),
                ..NodeReport::default()
            },
        }
    }

    pub fn mark_dry_run(&mut self) {
        self.node.tally.dry_run = true;
    }

    pub fn count_vulnerable(&mut self) {
        self.node.tally.images_vulnerable += 1;
    }

    pub fn kept(&mut self, image: &Image, why: &str) {
        self.kept_as(label(image), why);
    }

    pub fn kept_as(&mut self, name: &str, why: &str) {
        let NodeReport { tally, kept, .. } = &mut self.node;
        eprintln!("kept {name}: {why}");
        *tally.images_kept.entry(why.into()).or_default() += 1;
        if kept.len() < MAX_LISTED {
            kept.insert(name.into(), why.into());
        }
    }

    pub fn removed(&mut self, image: &Image, why: &str) {
        let NodeReport { tally, removed, .. } = &mut self.node;
        let verb = if tally.dry_run {
            "would remove"
        } else {
            "removed"
        };
        eprintln!("{verb} {}: {why}", label(image));
        tally.images_removed += 1;
        tally.bytes_freed = tally.bytes_freed.saturating_add_unsigned(image.size);
        if removed.len() < MAX_LISTED {
            removed.insert(label(image).into(), why.into());
        }
    }

    pub fn warn(&mut self, warning: &str) {
        eprintln!("warning: {warning}");
        self.node.warnings.push(shorten(warning, 600).into());
    }

    pub fn unmatched<'a>(&mut self, entries: impl Iterator<Item = &'a String>) {
        for entry in entries.take(MAX_UNMATCHED) {
            eprintln!("no image matches {entry}");
            self.node.unmatched.push(entry.clone());
        }
    }

    pub fn failed(&mut self, failure: &Failure) {
        let message = format!("{:#}", failure.error).replace(char::is_control, " ");
        self.node.reason = failure.reason.into();
        self.node.message = shorten(&message, 800).into();
    }

    /// The report as JSON that fits in a termination message.
    ///
    /// The counts always fit. Names go first from the kept images, then from the removed ones, and
    /// last from the entries that matched nothing.
    pub fn encode(mut self) -> String {
        loop {
            let json = serde_json::json!(self.node).to_string();
            if json.len() <= MAX_REPORT_BYTES || !self.drop_one_name() {
                return json;
            }
        }
    }

    fn drop_one_name(&mut self) -> bool {
        self.node.kept.pop_last().is_some()
            || self.node.removed.pop_last().is_some()
            || self.node.unmatched.pop().is_some()
    }
}

/// What people would call the image.
pub fn label(image: &Image) -> &str {
    let name = image.repo_tags.first().or(image.repo_digests.first());
    name.unwrap_or(&image.id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_report_loses_names_and_never_counts() {
        let mut report = Report::new();
        for n in 0..100 {
            let image = Image {
                repo_tags: vec![format!("registry.example/{n:0>100}:1")],
                ..Image::default()
            };
            report.kept(&image, "InUse");
            report.removed(&image, "Unused");
        }

        let json = report.encode();
        let read: NodeReport = serde_json::from_str(&json).unwrap();
        assert!(json.len() <= MAX_REPORT_BYTES);
        assert_eq!(read.tally.images_removed, 100);
        assert_eq!(read.tally.images_kept["InUse"], 100);
        assert!(read.kept.is_empty() && !read.removed.is_empty());
    }
}
