//! What a RemoteRootSyncSet says beyond a failure: which targets are unhealthy, and what its rollout
//! waits for.

use controller_kit::watch::Key;
use kube::api::DynamicObject;
use kuik_core::{
    api::{
        rollout::{WAITING_FOR_APPROVAL, WAITING_FOR_READY},
        sync::RemoteRootSyncSet,
    },
    conditions::{self, READY},
};

use super::report::{ControllerReport, Problem};

/// This is for a resource that has no failure to report.
pub fn inspect(object: &DynamicObject, report: &mut ControllerReport) {
    let Ok(resource) = object.clone().try_parse::<RemoteRootSyncSet>() else {
        return;
    };
    let Some(status) = &resource.status else {
        return;
    };
    let Some(ready) = conditions::find_false(&status.conditions, READY) else {
        return;
    };
    let problem = |reason: &str, message: String| Problem {
        object: format!("RemoteRootSyncSet {}", Key::of(object)),
        reason: reason.into(),
        message,
    };

    let mut problems = Vec::new();
    for target in &status.targets {
        if let Some(ready) = conditions::find_false(&target.conditions, READY)
            && ready.reason == WAITING_FOR_READY
        {
            let name = target.reference.label();
            let revision = target.last_given().unwrap_or("its revision");
            let message = format!("{name} is not healthy with {revision}: {}", ready.message);
            problems.push(problem(WAITING_FOR_READY, message));
        }
    }
    let whole = problem(&ready.reason, ready.message.clone());
    if ready.reason == WAITING_FOR_APPROVAL {
        problems.push(whole);
    } else if problems.is_empty() {
        report.notes.push(whole);
    }
    report.attention.append(&mut problems);
}
