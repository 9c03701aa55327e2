//! What the two kinds have in common: the finalizer, the conditions and the reconcile annotation.

use std::time::Duration;

use controller_kit::{Process, events::Event, watch::Watchable, write};
use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use kube::{Api, Resource, ResourceExt};
use kuik_core::{
    api::flux::{FINALIZER, Pass, RECONCILE_ANNOTATION},
    conditions::{self, Conditions, READY},
    failure::{Failure, Remedy},
};

pub const FIRST_RETRY: Duration = Duration::from_secs(1);
pub const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// How a pass has ended: with the message of the Ready condition, or with a failure.
pub type Outcome = Result<String, Failure>;

pub fn api<K: Watchable<Scope = NamespaceResourceScope>>(process: &Process, object: &K) -> Api<K> {
    Api::namespaced(
        process.client.clone(),
        &object.namespace().unwrap_or_default(),
    )
}

/// The finalizers that the object should have, if it has others. Their write brings another pass.
///
/// There is nothing to clean up. The finalizer is kept so that Flux's own controller can take the
/// objects back.
pub fn corrected_finalizers(object: &impl Resource) -> Option<Vec<String>> {
    if object.meta().deletion_timestamp.is_some() {
        write::without_finalizer(object, FINALIZER)
    } else {
        write::with_finalizer(object, FINALIZER)
    }
}

/// Whether the object has been edited, or a pass has been asked for, since `last`.
pub fn is_requested(object: &impl Resource, last: &Pass) -> bool {
    let request = object.annotations().get(RECONCILE_ANNOTATION);
    let is_new_request = request.is_some() && request != last.last_handled_reconcile_at.as_ref();
    is_new_request || last.observed_generation != object.meta().generation
}

/// The report of a pass that has ended.
pub fn finished(object: &impl Resource, last: &Pass, outcome: &Outcome) -> Pass {
    let generation = object.meta().generation;
    let conditions = Conditions::after(&last.conditions, generation, Timestamp::now());
    let conditions = match outcome {
        Ok(message) => conditions.ready("Succeeded", message),
        Err(failure) if failure.remedy == Remedy::Edit => {
            conditions.stalled(failure.reason, &failure.message)
        }
        Err(failure) => conditions.retrying(failure.reason, &failure.message),
    };
    let request = object.annotations().get(RECONCILE_ANNOTATION);
    Pass {
        observed_generation: generation,
        last_handled_reconcile_at: request.or(last.last_handled_reconcile_at.as_ref()).cloned(),
        conditions: conditions.build(),
    }
}

/// The report of a pass that is taking a while.
pub fn in_progress(object: &impl Resource, last: &Pass, message: &str) -> Pass {
    let generation = object.meta().generation;
    let mut conditions = Conditions::after(&last.conditions, generation, Timestamp::now())
        .progressing("Progressing", message)
        .build();
    // The flux command takes False for a failure, and stops waiting.
    for condition in &mut conditions {
        if condition.type_ == READY {
            condition.status = "Unknown".into();
        }
    }
    Pass {
        conditions,
        ..last.clone()
    }
}

/// The event for an outcome that differs from the last: another result, or another kind of failure.
pub fn event(last: &Pass, outcome: &Outcome) -> Option<Event> {
    let is_repeat = conditions::find(&last.conditions, READY).is_some_and(|ready| match outcome {
        Ok(message) => ready.message == *message,
        Err(failure) => ready.reason == failure.reason,
    });
    if is_repeat {
        return None;
    }
    Some(match outcome {
        Ok(message) => Event::normal("Succeeded", message),
        Err(failure) if failure.remedy == Remedy::Wait => {
            Event::normal(failure.reason, &failure.message)
        }
        Err(failure) => Event::warning(failure.reason, &failure.message),
    })
}
