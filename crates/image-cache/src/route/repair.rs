//! Moves a container that fails to pull to its other name, in place.

use std::time::Duration;

use cache_client::route::{Decision, Failure, Move, Moves, Name, Obstacle, Occasion, Outlook};
use controller_kit::{describe, events::Event, is_rejection, queue::Action, watch::Key, write};
use image_usage::pods::{self, Pod};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Api, ResourceExt, api::Patch};
use kuik_core::{
    Repo,
    rewrite::{
        ContainerKind, MANAGED_LABEL, MOVE_REFUSED, MOVES_ANNOTATION, Proxy, REWRITE_ANNOTATION,
    },
    text::shorten,
};
use serde_json::{Value, json};

use super::{Router, facts::Judgement};
use crate::demand::{FailingPod, Selected, proxied_repos};

const MAX_CAUSE_LEN: usize = 512;
/// Nothing shows when an admission rule has been changed.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(60);

/// One container that gets its other name.
struct Step<'a> {
    selected: Selected<'a>,
    list: ContainerKind,
    to: Name,
    record: Move,
}

/// What one pass does.
#[derive(Default)]
struct Plan<'a> {
    steps: Vec<Step<'a>>,
    wake_after: Option<Duration>,
}

pub async fn reconcile(router: &Router, key: &Key) -> anyhow::Result<Action> {
    let observer = &router.observer;
    let Some(usage) = observer.pods.get(key) else {
        return Ok(Action::await_change());
    };
    let Some(failing) = &usage.failing else {
        return Ok(Action::await_change());
    };
    let pod = &failing.pod;
    let rules = observer.rules();

    let selected = rules.select(key.namespace(), pod, |image| {
        observer.is_repo_in_demand(image)
    });
    let judge = |selected: &Selected, proxied: &[Repo], failure: Failure| {
        observer.judge(
            key.namespace(),
            pod,
            selected,
            proxied,
            Occasion::FailedPull(failure),
        )
    };
    let plan = plan(failing, selected, Timestamp::now(), judge);
    if plan.steps.is_empty() {
        return Ok(Action::requeue_if_some(plan.wake_after));
    }

    let api = Api::<Pod>::namespaced(router.process.client.clone(), key.namespace());
    let patch = Patch::Strategic(patch(&rules.proxy, pod, &plan.steps));
    let about = pods::reference(key, &pod.uid().unwrap_or_default());
    match api
        .patch(key.name(), &write::params(&router.process), &patch)
        .await
    {
        Err(error) if is_rejection(&error) => {
            let message = format!(
                "its image cannot be given another name: {}",
                describe(&error)
            );
            Event::warning(MOVE_REFUSED, message)
                .publish(&router.process, &about)
                .await;
            return Ok(Action::requeue(RETRY_AFTER_REFUSAL));
        }
        outcome => outcome?,
    };
    for step in &plan.steps {
        let name = match step.to {
            Name::Proxy => "proxy",
            Name::Original => "original",
        };
        router.moves.get_or_create(&[("to", name.into())]).inc();
        // The move is made, so its event must not be lost with the lease, which would end this
        // pass.
        let event = event(pod, step);
        let process = router.process.clone();
        let about = about.clone();
        router
            .process
            .drain(async move { event.publish(&process, &about).await });
    }
    // The patch comes back through the watch, which brings the next pass.
    Ok(Action::await_change())
}

fn plan<'a>(
    failing: &FailingPod,
    selected: Vec<Selected<'a>>,
    now: Timestamp,
    judge: impl Fn(&Selected, &[Repo], Failure) -> Judgement,
) -> Plan<'a> {
    let moves = Moves::of(&failing.pod);
    let mut proxied = proxied_repos(&selected);
    let mut plan = Plan::default();
    for selected in selected {
        let Some(list) = selected.slot.place.editable_list() else {
            continue;
        };
        let Some(confirmed) = failing.confirmed(selected.slot.name) else {
            continue;
        };
        if confirmed.is_refused_by_policy && !selected.is_proxied {
            continue;
        }
        let failure = Failure {
            name: if selected.is_proxied {
                Name::Proxy
            } else {
                Name::Original
            },
            since: confirmed.since,
            has_retry_failed: confirmed.has_retry_failed,
            last_move: moves.last(selected.slot.name, &selected.written),
            pod_moved_at: moves.earliest(),
            now,
        };
        let Judgement { decision, outlook } = judge(&selected, &proxied, failure);
        match decision {
            Decision::Keep => {}
            Decision::Wait(pause) => {
                plan.wake_after = Some(plan.wake_after.map_or(pause, |other| other.min(pause)))
            }
            Decision::Use(to) => {
                if to == Name::Proxy {
                    proxied.push(selected.image.repo().clone());
                }
                let record = Move {
                    image: selected.written.clone(),
                    time: Time(now),
                    count: failure.next_count(),
                    is_rescue: to == Name::Proxy && outlook.is_served(),
                    cause: shorten(&cause(to, &outlook), MAX_CAUSE_LEN).into(),
                };
                plan.steps.push(Step {
                    selected,
                    list,
                    to,
                    record,
                });
            }
        }
    }
    plan
}

/// The runtime resolves a name with HEAD, whose reply has no body. So its error cannot give the
/// cause, and we do.
fn cause(to: Name, outlook: &Outlook) -> String {
    let obstacle: Option<&Obstacle> = match outlook {
        Outlook::ServedByPeers if to == Name::Proxy => {
            return "the node cannot pull it from its registry, and other nodes have it".into();
        }
        Outlook::Served | Outlook::ServedByPeers => None,
        Outlook::Unsure(obstacle) | Outlook::Fails(obstacle) => Some(obstacle),
    };
    match (to, obstacle) {
        (Name::Proxy, None) => "the node cannot pull it from its registry, and it is cached".into(),
        (Name::Proxy, Some(obstacle)) => {
            format!(
                "the node cannot pull it from its registry, and may hold it under the proxy's \
                 name ({obstacle})"
            )
        }
        (Name::Original, None) => {
            "it is cached and the proxy is ready, yet the node cannot pull through that".into()
        }
        (Name::Original, Some(obstacle)) => obstacle.to_string(),
    }
}

/// Conditional on the pod's version, so that a container which has started meanwhile is not
/// restarted.
fn patch(proxy: &Proxy, pod: &Pod, steps: &[Step]) -> Value {
    let mut patch = json!({"metadata": {"resourceVersion": pod.resource_version()}});
    let mut moves = Moves::of(pod);
    for Step {
        selected,
        list,
        to,
        record,
    } in steps
    {
        let name = selected.slot.name;
        let metadata = &mut patch["metadata"];
        let image = match to {
            Name::Proxy => {
                metadata["labels"][MANAGED_LABEL] = json!("true");
                metadata["annotations"][list.original_key(name)] = json!(selected.written);
                proxy
                    .rewrite(&selected.written)
                    .unwrap_or_else(|| selected.written.clone())
            }
            Name::Original => {
                // The webhook sees this patch too, and must not undo it.
                metadata["annotations"][REWRITE_ANNOTATION] = json!("false");
                selected.written.clone()
            }
        };
        let container = json!({"name": name, "image": image});
        match &mut patch["spec"][list.field()] {
            Value::Array(containers) => containers.push(container),
            absent => *absent = json!([container]),
        }
        moves.containers.insert(name.into(), record.clone());
    }
    patch["metadata"]["annotations"][MOVES_ANNOTATION] = json!(json!(moves).to_string());
    patch
}

fn event(pod: &Pod, step: &Step) -> Event {
    let node = pod.spec.node_name.as_deref().unwrap_or_default();
    let what = format!(
        "container {} on {node} now pulls {}",
        step.selected.slot.name, step.selected.written
    );
    let cause = &step.record.cause;
    match step.to {
        Name::Original => Event::warning(
            "OriginalImageRestored",
            format!("{what} under its own name: {cause}"),
        ),
        Name::Proxy => Event::warning("MovedToCache", format!("{what} through the proxy: {cause}")),
    }
}

#[cfg(test)]
mod tests {
    use cache_client::route::Settings;

    use super::*;
    use crate::demand::{Namespaces, Rules};

    /// The patch for a pod with two failing containers and one that runs, if each failing one is to
    /// change its name.
    fn patch_with(message: &str) -> Value {
        let failing = json!({"waiting": {"reason": "ErrImagePull", "message": message}});
        let pod = json!({
            "metadata": {"uid": "1", "resourceVersion": "7"},
            "spec": {"containers": [
                {"name": "up", "image": "localhost:7439/a"},
                {"name": "restarted", "image": "localhost:7439/b"},
                {"name": "older", "image": "c"},
            ]},
            "status": {"containerStatuses": [
                {"name": "up", "state": {"running": {}}},
                {"name": "restarted", "imageID": "localhost:7439/b@sha256:1", "state": failing},
                {"name": "older", "state": failing},
            ]},
        });
        let pod: Pod = serde_json::from_value(pod).unwrap();
        let rules = Rules::new(Settings::default(), Namespaces::default());
        let failing = FailingPod::of(&pod, None, Timestamp::UNIX_EPOCH).unwrap();
        let to_other_name = |_: &Selected, _: &[Repo], failure: Failure| Judgement {
            decision: Decision::Use(if failure.name == Name::Proxy {
                Name::Original
            } else {
                Name::Proxy
            }),
            outlook: Outlook::Served,
        };
        let plan = plan(
            &failing,
            rules.select("shop", &pod, |_| false),
            Timestamp::UNIX_EPOCH,
            to_other_name,
        );
        patch(&rules.proxy, &pod, &plan.steps)
    }

    #[test]
    fn only_failing_containers_move_whatever_the_error_says_and_whether_or_not_they_have_run() {
        for message in [
            "connection refused",
            "not found",
            "http: server gave HTTP response to HTTPS client",
            "",
        ] {
            let moved = json!([
                {"name": "restarted", "image": "b"},
                {"name": "older", "image": "localhost:7439/c"},
            ]);
            assert_eq!(
                patch_with(message)["spec"],
                json!({"containers": moved}),
                "{message}"
            );
        }
    }

    #[test]
    fn the_patch_is_conditional_and_records_each_move() {
        let metadata = patch_with("")["metadata"].take();
        assert_eq!(metadata["resourceVersion"], "7");
        assert_eq!(metadata["annotations"]["original-image-older"], "c");
        assert_eq!(metadata["annotations"][REWRITE_ANNOTATION], "false");
        let moves: Moves =
            serde_json::from_str(metadata["annotations"][MOVES_ANNOTATION].as_str().unwrap())
                .unwrap();
        assert!(moves.last("older", "c").unwrap().is_rescue);
        assert!(!moves.last("restarted", "b").unwrap().is_rescue);
    }
}
