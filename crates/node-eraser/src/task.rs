//! What the controller asks of an agent. It is stored in each job's PodTemplate.

use std::time::Duration;

use kuik_core::duration;
use serde::{Deserialize, Serialize};

/// The label of each agent's pod, whose value is the UID of its job.
pub const JOB_LABEL: &str = "eraser.sh/job-uid";
/// The reason of a node that did all that was asked.
pub const SUCCEEDED: &str = "Succeeded";

/// How many bytes these names add to a task's JSON, each with its quotes and its comma.
pub fn json_len<'a>(names: impl IntoIterator<Item = &'a String>) -> usize {
    names.into_iter().map(|name| name.len() + 3).sum()
}

/// An unknown field is refused, since an older agent must not ignore a newer safeguard.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Task {
    pub images: Vec<String>,
    /// Whether `images` are withdrawn digests, which only a running container or the runtime keeps.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub withdrawn: bool,
    pub dry_run: bool,
    pub keep_newest: u32,
    /// The images to keep because no other copy of them is known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub last_copies: Vec<String>,
    /// The port of the image cache's proxy, unless it is the usual one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy_port: Option<u16>,
    /// With a scanner, only the images that it rejects are removed.
    pub scanner: Option<ScannerConfig>,
}

/// Eraser's `components.scanner.config`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScannerConfig {
    pub cache_dir: String,
    pub db_repo: String,
    pub delete_failed_images: bool,
    #[serde(rename = "deleteEOLImages")]
    pub delete_eol_images: bool,
    pub vulnerabilities: Vulnerabilities,
    pub timeout: Timeouts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Vulnerabilities {
    pub ignore_unfixed: bool,
    pub types: Vec<String>,
    pub security_checks: Vec<String>,
    pub severities: Vec<String>,
    pub ignored_statuses: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Timeouts {
    pub total: GoDuration,
    pub per_image: GoDuration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct GoDuration(pub Duration);

impl GoDuration {
    pub const fn hours(hours: u64) -> Self {
        Self(Duration::from_secs(hours * 3600))
    }
}

impl TryFrom<String> for GoDuration {
    type Error = duration::InvalidDuration;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        duration::parse(&text).map(Self)
    }
}

impl From<GoDuration> for String {
    fn from(duration: GoDuration) -> Self {
        format!("{}ms", duration.0.as_millis())
    }
}

impl Default for ScannerConfig {
    fn default() -> Self {
        Self {
            cache_dir: "/var/lib/trivy".into(),
            db_repo: "ghcr.io/aquasecurity/trivy-db".into(),
            delete_failed_images: true,
            delete_eol_images: true,
            vulnerabilities: Vulnerabilities::default(),
            timeout: Timeouts::default(),
        }
    }
}

impl Default for Vulnerabilities {
    fn default() -> Self {
        let list = |words: &str| words.split(' ').map(Into::into).collect();
        Self {
            ignore_unfixed: false,
            types: list("os library"),
            security_checks: list("vuln"),
            severities: list("CRITICAL HIGH MEDIUM LOW"),
            ignored_statuses: Vec::new(),
        }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            total: GoDuration::hours(23),
            per_image: GoDuration::hours(1),
        }
    }
}
