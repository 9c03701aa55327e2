//! What `status` prints. The fields of the JSON form are only ever added to.

use std::collections::BTreeSet;

use bytesize::ByteSize;
use kuik_core::{api::peer::BytesBySource, text::some_of};
use serde::{Serialize, Serializer};

use crate::output::{Finding, Table, Width, printable};

/// Without `-o wide`, a controller shows no more problems than this.
const MAX_PROBLEMS_SHOWN: usize = 10;

#[derive(Serialize)]
pub struct ControllerReport {
    pub name: &'static str,
    pub health: Health,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader: Option<String>,
    /// Its ready pods of those wanted, such as `2/3`, if it runs in the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<String>,
    pub objects: usize,
    pub attention: Vec<Problem>,
    /// What is worth knowing, and is no failure.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<Problem>,
    /// Only the image cache has this, and only with its component `peers`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<PeerReport>,
    /// What the caller may not list.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unseen: Vec<String>,
    /// Whether the caller may not see its pods.
    #[serde(skip)]
    pub is_hidden: bool,
}

#[derive(Default, Serialize)]
pub struct PeerReport {
    pub nodes: usize,
    /// How many of them offer what they pull.
    pub offering: usize,
    /// What all nodes have pulled since their proxies started.
    pub bytes: BytesBySource,
}

impl PeerReport {
    fn line(&self) -> String {
        let BytesBySource {
            cache,
            peers,
            upstream,
        } = self.bytes;
        format!(
            "\n{} of {} nodes offer their images. Layers came from the cache ({}), other nodes ({}) \
             and upstream ({}).\n",
            self.offering,
            self.nodes,
            ByteSize(cache),
            ByteSize(peers),
            ByteSize(upstream)
        )
    }
}

#[derive(Serialize)]
pub struct Problem {
    pub object: String,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Health {
    Healthy,
    Degraded,
    Down,
    /// Something could not be checked.
    Unknown,
    NotInstalled,
}

impl Health {
    pub fn word(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Down => "down",
            Self::Unknown => "unknown",
            Self::NotInstalled => "not-installed",
        }
    }

    fn painted(self) -> String {
        match self {
            Self::NotInstalled => self.word().into(),
            Self::Healthy => Finding::Fine.paint(self.word()),
            _ => Finding::NeedsAttention.paint(self.word()),
        }
    }
}

impl Serialize for Health {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.word())
    }
}

impl ControllerReport {
    /// The report of a controller that is not installed.
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            health: Health::NotInstalled,
            leader: None,
            pods: None,
            objects: 0,
            attention: Vec::new(),
            notes: Vec::new(),
            peers: None,
            unseen: Vec::new(),
            is_hidden: false,
        }
    }

    pub fn is_fine(&self) -> bool {
        // A namespace does not depend on a controller that it has no object for.
        let is_unused = self.is_hidden && self.objects == 0;
        let is_well = matches!(self.health, Health::Healthy | Health::NotInstalled);
        (is_well || is_unused) && self.attention.is_empty()
    }
}

fn section(title: &str, problems: &[Problem], width: Width) -> String {
    if problems.is_empty() {
        return String::new();
    }
    let limit = match width {
        Width::Normal => MAX_PROBLEMS_SHOWN,
        Width::Wide => usize::MAX,
    };

    let mut text = format!("\n{title}:\n");
    for Problem {
        object,
        reason,
        message,
    } in problems.iter().take(limit)
    {
        text += &printable(&format!("  {object}: {reason}: {message}"));
        text += "\n";
    }
    let hidden = problems.len().saturating_sub(limit);
    if hidden > 0 {
        text += &format!("  and {hidden} more, which -o wide shows\n");
    }
    text
}

pub fn for_people(reports: &[ControllerReport], withdrawn: &[Problem], width: Width) -> String {
    let mut table = Table::new([
        "CONTROLLER",
        "HEALTH",
        "PODS",
        "OBJECTS",
        "ATTENTION",
        "LEADER",
    ]);
    if width == Width::Normal {
        table.hide(&["LEADER"]);
    }
    for report in reports {
        table.push([
            report.name.into(),
            report.health.painted(),
            report.pods.as_deref().unwrap_or("-").into(),
            report.objects.to_string(),
            report.attention.len().to_string(),
            printable(report.leader.as_deref().unwrap_or("-")),
        ]);
    }

    let mut text = table.to_text();
    for peers in reports.iter().filter_map(|report| report.peers.as_ref()) {
        text += &peers.line();
    }
    for report in reports {
        text += &section(report.name, &report.attention, width);
        text += &section(
            &format!("{}, for information", report.name),
            &report.notes,
            width,
        );
    }
    text += &section("withdrawals", withdrawn, width);
    let unseen: BTreeSet<_> = reports.iter().flat_map(|report| &report.unseen).collect();
    if !unseen.is_empty() {
        text += &format!("\nYou may not list: {}.\n", some_of(unseen, usize::MAX));
    }
    text
}
