//! `kubectl kuik release`: a person's word on a revision of a RemoteRootSyncSet.
//!
//! Each command writes an annotation, and the controller acts on that.

use anyhow::{Context, Error, Result, bail, ensure};
use controller_kit::secrets;
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use kuik_core::api::{
    rollout::{REJECTED_ANNOTATION, RETRY_ANNOTATION, approval_annotation},
    sync::{RemoteRootSyncSet, TargetStatus},
};
use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    flags::{ReleaseCommand, RevisionFlags},
    output::{self, Finding, printable},
};

const REJECTIONS_KEPT: usize = 20;

/// What a command has decided.
#[derive(Debug)]
struct Change {
    annotations: Value,
    /// What will follow from it, a line for each fact.
    lines: Vec<String>,
}

pub async fn run(cluster: &Cluster, command: &ReleaseCommand) -> Result<Finding> {
    let (ReleaseCommand::Approve { resource: name, .. }
    | ReleaseCommand::Rollback(RevisionFlags { resource: name, .. })
    | ReleaseCommand::Retry(RevisionFlags { resource: name, .. })) = command;
    let read = secrets::read(&cluster.client, &cluster.namespace, name).await;
    let resource: RemoteRootSyncSet = read.map_err(Error::msg)?;
    let mut change = match command {
        ReleaseCommand::Approve { revision, wave, .. } => approve(&resource, revision, *wave)?,
        ReleaseCommand::Rollback(flags) => {
            roll_back(&resource, named_or_newest(&resource, flags)?)?
        }
        ReleaseCommand::Retry(flags) => retry(&resource, named_or_newest(&resource, flags)?)?,
    };

    let params = PatchParams {
        field_manager: Some("kuik-release".into()),
        ..PatchParams::default()
    };
    let patch = Patch::Merge(json!({"metadata": {"annotations": change.annotations}}));
    let api = cluster.within::<RemoteRootSyncSet>(Some(&cluster.namespace));
    let patched = api.patch(&resource.name_any(), &params, &patch).await;
    patched.context("cannot annotate the resource")?;

    if resource.spec.suspend {
        let warning = "nothing happens while the resource is suspended";
        change.lines.push(warning.into());
    }
    let for_people = |_| {
        change
            .lines
            .iter()
            .map(|line| printable(line) + "\n")
            .collect()
    };
    output::show(
        cluster.format,
        &json!({"annotations": change.annotations}),
        for_people,
    )?;
    Ok(Finding::fine_if(!resource.spec.suspend))
}

fn newest(resource: &RemoteRootSyncSet) -> Result<&str> {
    let status = resource.status.as_ref();
    let revision = status.and_then(|status| status.revision.as_deref());
    revision.context("the resource has no revision yet")
}

fn named_or_newest<'a>(
    resource: &'a RemoteRootSyncSet,
    flags: &'a RevisionFlags,
) -> Result<&'a str> {
    match &flags.revision {
        Some(revision) => Ok(revision),
        None => newest(resource),
    }
}

fn approve(resource: &RemoteRootSyncSet, revision: &str, wave: Option<i32>) -> Result<Change> {
    let newest = newest(resource)?;
    ensure!(
        revision == newest,
        "it is {newest} that is being rolled out, not {revision}"
    );
    let gated = resource.spec.waves.iter().filter(|wave| wave.approval);
    let mut gated: Vec<i32> = gated.map(|wave| wave.wave).collect();
    gated.sort_by_key(|wave| (resource.is_approved(*wave, revision), *wave));
    let wave = match wave {
        Some(wave) if gated.contains(&wave) => wave,
        Some(wave) => bail!("wave {wave} needs no approval"),
        None => *gated.first().context("no wave needs an approval")?,
    };
    Ok(Change {
        annotations: json!({approval_annotation(wave): revision}),
        lines: vec![format!("{revision} is approved for wave {wave}")],
    })
}

fn roll_back(resource: &RemoteRootSyncSet, revision: &str) -> Result<Change> {
    let mut rejected = resource.rejected_revisions();
    rejected.retain(|other| *other != revision);
    rejected.insert(0, revision);
    rejected.truncate(REJECTIONS_KEPT);

    let mut lines = Vec::new();
    let (mut having, mut going_back) = (0, 0);
    for target in resource.status.iter().flat_map(|status| &status.targets) {
        let Some(present) = target.last_given() else {
            continue;
        };
        let fate = if present != revision {
            format!("stays on {present}")
        } else if let Some(good) = good_revision(target, &rejected) {
            going_back += 1;
            format!("goes back to {good}")
        } else {
            "has no good revision to go back to".into()
        };
        having += usize::from(present == revision);
        lines.push(format!("{} {fate}", target.reference.label()));
    }
    ensure!(
        having > 0 || revision == newest(resource)?,
        "no target has the revision {revision}"
    );
    ensure!(
        having == 0 || going_back > 0,
        "no target has been Ready with a revision before {revision}"
    );
    lines.insert(0, format!("{revision} is rejected"));
    Ok(Change {
        annotations: json!({REJECTED_ANNOTATION: rejected.join(",")}),
        lines,
    })
}

fn good_revision<'a>(target: &'a TargetStatus, rejected: &[&str]) -> Option<&'a str> {
    target.last_good(rejected)?.revision.as_deref()
}

fn retry(resource: &RemoteRootSyncSet, revision: &str) -> Result<Change> {
    let mut rejected = resource.rejected_revisions();
    let failure = resource.failure_of(revision);
    ensure!(
        rejected.contains(&revision) || failure.is_some(),
        "{revision} has neither failed nor been rolled back"
    );
    rejected.retain(|other| *other != revision);
    let rejected = (!rejected.is_empty()).then(|| rejected.join(","));
    Ok(Change {
        annotations: json!({
            REJECTED_ANNOTATION: rejected,
            RETRY_ANNOTATION: failure.map(|failure| failure.retry_token()),
        }),
        lines: vec![format!("{revision} may be rolled out again")],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resource(history: &[(&str, bool)]) -> RemoteRootSyncSet {
        let entry = |(name, good): &(&str, bool)| json!({"revision": name, "good": good, "digest": "", "appliedAt": "2026-01-01T00:00:00Z"});
        let history: Vec<_> = history.iter().map(entry).collect();
        let target = json!({"ref": {"kind": "Secret", "name": "east"}, "history": history});
        let resource = json!({
            "metadata": {},
            "spec": {"waves": [{"wave": 2, "approval": true}, {"wave": 1, "approval": true}]},
            "status": {"revision": "c", "targets": [target]},
        });
        serde_json::from_value(resource).unwrap()
    }

    #[test]
    fn a_rollback_needs_a_revision_to_go_back_to() {
        let going_back = roll_back(&resource(&[("c", true), ("b", false), ("a", true)]), "c");
        assert_eq!(going_back.unwrap().lines[1], "Secret east goes back to a");
        for (revision, cause) in [
            ("c", "no target has been Ready"),
            ("x", "no target has the"),
        ] {
            let error = roll_back(&resource(&[("c", true), ("b", false)]), revision);
            assert!(error.unwrap_err().to_string().starts_with(cause));
        }
    }

    #[test]
    fn only_the_revision_that_is_being_rolled_out_can_be_approved() {
        let resource = resource(&[]);
        let approved = approve(&resource, "c", None).unwrap();
        assert_eq!(
            approved.annotations,
            json!({"sync.kuik.dev/approved-wave-1": "c"})
        );
        assert!(approve(&resource, "b", None).is_err());
        assert!(approve(&resource, "c", Some(0)).is_err());
    }
}
