//! Whether an object has reached what it asks for, by the kstatus rules.
//!
//! A few rules hold for every kind. The workloads and some other built-in kinds then have their
//! own, and any other kind is judged by its condition Ready, if it has one. The resource's
//! expressions for a kind replace that kind's rules. Unlike in kstatus, a Job is healthy only once it
//! has completed.

use serde_json::Value;

use super::{api::annotation, expressions::Expressions};
use crate::package::Hook;

/// This is a few times the longest pause between two looks at an unhealthy object.
const SHORT_TTL_SECONDS: i64 = 30;

/// What an object still lacks.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NotHealthy {
    /// A definition whose kind is not served yet. Objects of that kind must wait for it.
    #[error("it is not Established")]
    NotEstablished,
    /// A claim of this storage class, which may be one that binds only once a pod needs it.
    #[error("it is not Bound")]
    Unbound { class: String },
    /// A Job that will not be tried again.
    #[error("{0}")]
    JobFailed(String),
    #[error("{0}")]
    Other(String),
}

impl NotHealthy {
    pub fn because(why: impl Into<String>) -> Self {
        Self::Other(why.into())
    }

    /// Quotes the condition that shows it.
    fn shown_by(condition: &Value) -> Self {
        let words: Vec<&str> = ["type", "reason", "message"]
            .into_iter()
            .filter_map(|key| condition[key].as_str())
            .filter(|word| !word.is_empty())
            .collect();
        Self::Other(words.join(": "))
    }
}

type Health = Result<(), NotHealthy>;

pub fn check(object: &Value, expressions: &Expressions) -> Health {
    let metadata = &object["metadata"];
    require(
        metadata["deletionTimestamp"].is_null(),
        "it is being deleted",
    )?;

    let generation = metadata["generation"].as_i64();
    let observed = observed_generation(&object["status"]);
    for seen in [observed, generation_of_conditions(object)] {
        require(
            generation.is_none() || seen.is_none() || seen == generation,
            "its controller has not seen the change",
        )?;
    }

    let api_version = object["apiVersion"].as_str().unwrap_or_default();
    let (group, _) = api_version.split_once('/').unwrap_or_default();
    let kind = object["kind"].as_str().unwrap_or_default();
    if let Some(verdict) = expressions.judge(group, kind, object) {
        return verdict.map_err(NotHealthy::Other);
    }
    forbid(object, "Stalled", "True")?;
    forbid(object, "Reconciling", "True")?;

    let is_behind = generation.is_some() && observed != generation;
    match (group, kind) {
        // Every workload reports the generation that it has observed. A revision has no status.
        ("apps", _) if is_behind && kind != "ControllerRevision" => {
            Err(NotHealthy::because("its controller has not seen it"))
        }
        ("apps", "Deployment") => check_deployment(object),
        ("apps", "StatefulSet") => check_stateful_set(object),
        ("apps", "DaemonSet") => check_daemon_set(object),
        ("apps", "ReplicaSet") => check_replica_set(object),
        ("batch", "Job") => check_job(object),
        ("", "Pod") => {
            let has_succeeded = object["status"]["phase"] == "Succeeded";
            require(has_succeeded || is_true(object, "Ready"), "it is not Ready")
        }
        ("", "PersistentVolumeClaim") => check_claim(object),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => check_definition(object),
        _ => match condition(object, "Ready") {
            Some(ready) if ready["status"] != "True" => Err(NotHealthy::shown_by(ready)),
            _ => Ok(()),
        },
    }
}

/// The generation that a status or a condition is about, if it says. Some write that as text, and
/// some write 0 because they never set it.
fn observed_generation(holder: &Value) -> Option<i64> {
    let observed = match &holder["observedGeneration"] {
        Value::String(text) => text.parse().ok(),
        number => number.as_i64(),
    };
    observed.filter(|generation| *generation > 0)
}

/// The generation of the condition Ready, or else the latest that any condition is about. A
/// controller need not write every condition for each generation.
fn generation_of_conditions(object: &Value) -> Option<i64> {
    let all = object["status"]["conditions"].as_array()?;
    let of_ready = condition(object, "Ready").and_then(observed_generation);
    of_ready.or_else(|| all.iter().filter_map(observed_generation).max())
}

fn check_claim(object: &Value) -> Health {
    let (spec, phase) = (&object["spec"], &object["status"]["phase"]);
    // With a volume or a node chosen, it no longer waits for a pod.
    let is_binding = spec["volumeName"].is_string()
        || annotation(object, "volume.kubernetes.io/selected-node").is_some();
    match spec["storageClassName"].as_str() {
        Some(class) if phase == "Pending" && !is_binding && !class.is_empty() => {
            Err(NotHealthy::Unbound {
                class: class.into(),
            })
        }
        _ => require(phase == "Bound", "it is not Bound"),
    }
}

fn check_deployment(object: &Value) -> Health {
    if let Some(progressing) = condition(object, "Progressing")
        && progressing["reason"] == "ProgressDeadlineExceeded"
    {
        return Err(NotHealthy::shown_by(progressing));
    }
    let counts = [
        "replicas",
        "updatedReplicas",
        "availableReplicas",
        "readyReplicas",
    ];
    require_counts(object, &counts, replicas(object))?;
    require(is_true(object, "Available"), "it is not Available")
}

fn check_stateful_set(object: &Value) -> Health {
    let strategy = &object["spec"]["updateStrategy"];
    if strategy["type"] == "OnDelete" {
        return Ok(());
    }
    require_counts(object, &["replicas", "readyReplicas"], replicas(object))?;
    let partition = strategy["rollingUpdate"]["partition"].as_i64().unwrap_or(0);
    let to_update = replicas(object).saturating_sub(partition);
    require(
        count(object, "updatedReplicas") >= to_update,
        "not every pod is updated",
    )
}

fn check_daemon_set(object: &Value) -> Health {
    let counts = [
        "currentNumberScheduled",
        "updatedNumberScheduled",
        "numberAvailable",
        "numberReady",
    ];
    require_counts(object, &counts, count(object, "desiredNumberScheduled"))
}

fn check_replica_set(object: &Value) -> Health {
    forbid(object, "ReplicaFailure", "True")?;
    let counts = ["replicas", "availableReplicas", "readyReplicas"];
    require_counts(object, &counts, replicas(object))
}

fn check_job(object: &Value) -> Health {
    forbid(object, "Failed", "True").map_err(|why| NotHealthy::JobFailed(why.to_string()))?;
    require(
        is_true(object, "Complete") || object["spec"]["suspend"] == true,
        "it has not completed",
    )
}

/// Whether this is a Job that has done its work if it is gone at the next look.
///
/// With a short TTL, it may complete and be deleted between two looks. A hook that has completed may
/// be deleted by anyone.
pub fn may_vanish(object: &Value) -> bool {
    let Some(ttl) = object["spec"]["ttlSecondsAfterFinished"].as_i64() else {
        return is_true(object, "Complete") && matches!(Hook::of(object), Ok(Some(_)));
    };
    let is_failing = is_true(object, "Failed") || is_true(object, "FailureTarget");
    !is_failing && (is_true(object, "Complete") || ttl <= SHORT_TTL_SECONDS)
}

fn check_definition(object: &Value) -> Health {
    forbid(object, "NamesAccepted", "False")?;
    if !is_true(object, "Established") {
        return Err(NotHealthy::NotEstablished);
    }
    Ok(())
}

fn replicas(object: &Value) -> i64 {
    object["spec"]["replicas"].as_i64().unwrap_or(1)
}

/// A count in the status. The API server leaves out one that is zero.
fn count(object: &Value, field: &str) -> i64 {
    object["status"][field].as_i64().unwrap_or(0)
}

fn condition<'a>(object: &'a Value, type_: &str) -> Option<&'a Value> {
    let conditions = object["status"]["conditions"].as_array()?;
    conditions
        .iter()
        .find(|condition| condition["type"] == type_)
}

fn is_true(object: &Value, type_: &str) -> bool {
    condition(object, type_).is_some_and(|condition| condition["status"] == "True")
}

fn require(holds: bool, otherwise: &str) -> Health {
    if holds {
        Ok(())
    } else {
        Err(NotHealthy::because(otherwise))
    }
}

/// Fails if the object has the condition with this status.
fn forbid(object: &Value, type_: &str, status: &str) -> Health {
    match condition(object, type_) {
        Some(condition) if condition["status"] == status => Err(NotHealthy::shown_by(condition)),
        _ => Ok(()),
    }
}

fn require_counts(object: &Value, fields: &[&str], wanted: i64) -> Health {
    for field in fields {
        let actual = count(object, field);
        if actual != wanted {
            return Err(NotHealthy::because(format!(
                "{field} is {actual} of {wanted}"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_has_its_rule() {
        let available = json!([{"type": "Available", "status": "True"}]);
        let rolled = |old: i64| {
            json!({
                "observedGeneration": 2,
                "replicas": 1 + old,
                "updatedReplicas": 1,
                "availableReplicas": 1,
                "readyReplicas": 1,
                "conditions": available,
            })
        };
        let condition =
            |kind: &str, status: &str| json!({"conditions": [{"type": kind, "status": status}]});
        let seen = |conditions: &[(&str, i64)]| {
            let conditions = conditions.iter().map(|(kind, generation)| {
                json!({"type": kind, "status": "True", "observedGeneration": generation})
            });
            json!({"conditions": conditions.collect::<Vec<_>>()})
        };
        for (api_version, kind, healthy, unhealthy) in [
            (
                "example.com/v1",
                "Widget",
                seen(&[("Ready", 2), ("Issued", 1)]),
                seen(&[("Ready", 1), ("Issued", 2)]),
            ),
            (
                "example.com/v1",
                "Gateway",
                seen(&[("Accepted", 2), ("Programmed", 0)]),
                seen(&[("Accepted", 1), ("Programmed", 1)]),
            ),
            (
                "example.com/v1",
                "Rollout",
                json!({"observedGeneration": "2"}),
                json!({"observedGeneration": "1"}),
            ),
            ("apps/v1", "Deployment", rolled(0), rolled(1)),
            (
                "apps/v1",
                "StatefulSet",
                rolled(0),
                json!({"observedGeneration": 2, "replicas": 1, "readyReplicas": 1}),
            ),
            (
                "apps/v1",
                "DaemonSet",
                json!({"observedGeneration": 2}),
                json!({}),
            ),
            (
                "batch/v1",
                "Job",
                condition("Complete", "True"),
                json!({"startTime": "t"}),
            ),
            (
                "v1",
                "PersistentVolumeClaim",
                json!({"phase": "Bound"}),
                json!({"phase": "Pending"}),
            ),
            (
                "example.com/v1",
                "Deployment",
                Value::Null,
                json!({"observedGeneration": 1}),
            ),
            (
                "example.com/v1",
                "Widget",
                condition("Ready", "True"),
                condition("Ready", "Unknown"),
            ),
            (
                "example.com/v1",
                "Widget",
                condition("Stalled", "False"),
                condition("Stalled", "True"),
            ),
        ] {
            let check = |status| {
                let object = json!({
                    "apiVersion": api_version,
                    "kind": kind,
                    "metadata": {"generation": 2},
                    "status": status,
                });
                check(&object, &Expressions::default())
            };
            assert!(
                check(healthy).is_ok() && check(unhealthy).is_err(),
                "{kind}"
            );
        }
    }
}
