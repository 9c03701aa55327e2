//! Finds the resources of a controller whose conditions tell of a failure.

use anyhow::Context;
use controller_kit::{has_code, if_found, watch::Key};
use kube::{
    Api, Resource,
    api::{DynamicObject, ListParams},
};
use kuik_core::{
    api::{
        cache::{CachedImage, RECORDED, TAG_HELD, UP_TO_DATE, UPSTREAM_KNOWN, upstream_state},
        failover::{BLOCKED, CLEAN_UP_FAILED, COPYING, COVERED, FILLED},
        pull_ahead::PULLED_AHEAD,
        sync::RemoteRootSyncSet,
    },
    conditions::{self, Condition, READY, RECONCILING},
};

use super::{
    report::{ControllerReport, Health, Problem},
    rollouts,
};
use crate::{cluster::Cluster, controllers::Kind};

/// Adds the objects of one kind, and their problems, to `report`.
pub async fn inspect(
    cluster: &Cluster,
    kind: &Kind,
    report: &mut ControllerReport,
) -> anyhow::Result<()> {
    let is_namespaced = kind.is_namespaced;
    let kind = &kind.resource;
    let is_refused =
        |listed: &kube::Result<_>| listed.as_ref().is_err_and(|error| has_code(error, 403));
    let all = ListParams::default();
    let everywhere = Api::<DynamicObject>::all_with(cluster.client.clone(), kind);
    let mut listed = everywhere.list(&all).await;
    let mut unseen = is_refused(&listed).then(|| kind.plural.clone());
    if is_refused(&listed) && is_namespaced {
        let own = Api::namespaced_with(cluster.client.clone(), &cluster.namespace, kind);
        listed = own.list(&all).await;
        if !is_refused(&listed) {
            unseen = Some(format!("anything outside {}", cluster.namespace));
        }
    }
    report.unseen.extend(unseen);
    if is_refused(&listed) {
        if report.health == Health::Healthy {
            report.health = Health::Unknown;
        }
        return Ok(());
    }

    let listed = if_found(listed).with_context(|| format!("cannot list {}", kind.plural))?;
    let Some(listed) = listed else {
        report.attention.push(Problem {
            object: kind.kind.clone(),
            reason: "NotServed".into(),
            message: "its CustomResourceDefinition is not installed".into(),
        });
        return Ok(());
    };
    report.objects += listed.items.len();
    for object in &listed.items {
        if is_abandoned(&kind.kind, object) {
            continue;
        }
        let problems = problems(&kind.kind, object);
        if problems.is_empty() && kind.kind == RemoteRootSyncSet::kind(&()) {
            rollouts::inspect(object, report);
        }
        report.attention.extend(problems);
        add_upstream_state(&kind.kind, object, report);
    }
    Ok(())
}

fn is_abandoned(kind: &str, object: &DynamicObject) -> bool {
    if kind != CachedImage::kind(&()) {
        return false;
    }
    let parsed = object.clone().try_parse::<CachedImage>();
    parsed.is_ok_and(|object| object.is_abandoned())
}

/// Only a CachedImage has such a state. Tags move all the time, so that alone needs no attention.
fn add_upstream_state(kind: &str, object: &DynamicObject, report: &mut ControllerReport) {
    let problem = |reason: &str, message: &str| Problem {
        object: format!("{kind} {}", Key::of(object)),
        reason: reason.into(),
        message: message.into(),
    };
    let status = &object.data["status"];
    match status["upstreamState"].as_str() {
        // Its condition tells of that.
        Some(upstream_state::MOVED) if status["tagHold"].is_object() => {}
        Some(upstream_state::LOST) => report.attention.push(problem(
            "LastCopy",
            "its registry has lost it; kubectl kuik export saves the cached copy",
        )),
        Some(upstream_state::MOVED) => report.notes.push(problem(
            "TagMoved",
            "its tag stands for other content upstream; kubectl kuik cache refresh follows it",
        )),
        _ => {}
    }
}

fn problems(kind: &str, object: &DynamicObject) -> Vec<Problem> {
    let conditions = object.data["status"]["conditions"].clone();
    let conditions: Vec<Condition> = serde_json::from_value(conditions).unwrap_or_default();
    conditions
        .iter()
        .filter(|condition| tells_of_failure(condition, &conditions))
        .map(|condition| Problem {
            object: format!("{kind} {}", Key::of(object)),
            reason: condition.reason.clone(),
            message: condition.message.clone(),
        })
        .collect()
}

fn tells_of_failure(condition: &Condition, all: &[Condition]) -> bool {
    match (condition.type_.as_str(), condition.status.as_str()) {
        (READY, "False") => {
            let reconciling = conditions::find(all, RECONCILING);
            let is_first_attempt =
                reconciling.is_some_and(|reconciling| reconciling.reason == "Progressing");
            // A Repository only repeats what its images say.
            let is_repeat = condition.reason == "ErrImagePull";
            let is_waiting_policy = condition.reason == "WaitingForCache";
            !is_first_attempt && !is_repeat && !is_waiting_policy
        }
        (TAG_HELD, _) => condition.reason != "Pinned",
        (UP_TO_DATE, _) if condition.reason == TAG_HELD => false,
        (FILLED, "False") => condition.reason != COPYING,
        (PULLED_AHEAD, "False") => condition.reason == "Failed",
        (UP_TO_DATE | UPSTREAM_KNOWN | RECORDED | COVERED, "False")
        | (BLOCKED | CLEAN_UP_FAILED, "True") => true,
        _ => false,
    }
}
