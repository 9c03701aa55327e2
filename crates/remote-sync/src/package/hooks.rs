//! The hooks of Helm and Argo CD: objects that are applied before or after the others, and only for
//! an install or an upgrade.
//!
//! A hook for anything else, such as a deletion or a test, is never applied.

use kuik_core::{
    api::sync::{ClusterRef, SyncStatus},
    text::shorten,
};
use serde_json::Value;

const HELM_HOOK: &str = "helm.sh/hook";
const ARGO_HOOK: &str = "argocd.argoproj.io/hook";
/// Either orders the hooks of one phase.
const WEIGHTS: [&str; 2] = ["argocd.argoproj.io/sync-wave", "helm.sh/hook-weight"];

/// What a new revision is to a target. A rollback is neither, and runs no hook.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Occasion {
    Install,
    Upgrade,
}

impl Occasion {
    /// Each new revision is an install until one has been applied to the target in full.
    pub fn of_next_revision(status: &SyncStatus, target: &ClusterRef) -> Self {
        match status.target(target) {
            Some(reported) if reported.digest.is_some() => Self::Upgrade,
            _ => Self::Install,
        }
    }
}

/// The parts of a release, in the order that they are applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Namespaces and CustomResourceDefinitions, which hooks need too.
    Definitions,
    HooksBefore,
    Main,
    /// Helm's, which the other objects may need in order to become healthy.
    HooksAfter,
    /// Argo CD's, which wait until the other objects are healthy.
    HooksOnceHealthy,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hook {
    on_install: Option<Phase>,
    on_upgrade: Option<Phase>,
    pub weight: i32,
}

impl Hook {
    /// Gives `None` for an ordinary object, and an error for a hook that cannot be honoured.
    pub fn of(object: &Value) -> Result<Option<Self>, String> {
        let annotations = &object["metadata"]["annotations"];
        // Argo CD reads Helm's annotation only where its own is absent.
        let events = annotations[ARGO_HOOK].as_str();
        let Some(events) = events.or(annotations[HELM_HOOK].as_str()) else {
            return Ok(None);
        };

        let mut on_install = Vec::new();
        let mut on_upgrade = Vec::new();
        for event in events.split(',').map(str::trim) {
            let mut on_both = |phase| {
                on_install.push(phase);
                on_upgrade.push(phase);
            };
            match event.to_ascii_lowercase().as_str() {
                "presync" => on_both(Phase::HooksBefore),
                "sync" => on_both(Phase::Main),
                "postsync" => on_both(Phase::HooksOnceHealthy),
                "pre-install" => on_install.push(Phase::HooksBefore),
                "post-install" => on_install.push(Phase::HooksAfter),
                "pre-upgrade" => on_upgrade.push(Phase::HooksBefore),
                "post-upgrade" => on_upgrade.push(Phase::HooksAfter),
                "pre-delete" | "post-delete" | "pre-rollback" | "post-rollback" | "test"
                | "test-success" | "test-failure" | "predelete" | "postdelete" | "syncfail" => {}
                // The first is a mark, and definitions come first anyway.
                "skip" | "crd-install" => return Ok(None),
                _ => return Err(format!("its hook {:?} is not known", shorten(event, 40))),
            }
        }

        let hook = Self {
            on_install: on_install.iter().min().copied(),
            on_upgrade: on_upgrade.iter().min().copied(),
            weight: weight(annotations),
        };
        let differ = |phases: &[Phase]| phases.iter().any(|phase| *phase != phases[0]);
        match object["kind"].as_str() {
            Some("Job") if differ(&on_install) || differ(&on_upgrade) => {
                Err("it is a hook that would run twice for one revision; make it two Jobs".into())
            }
            Some(kind @ ("Pod" | "Workflow")) if !hook.is_never_due() => Err(format!(
                "it is a hook, and a {kind} cannot be run as one; make it a Job"
            )),
            _ => Ok(Some(hook)),
        }
    }

    /// When it is applied on this occasion, if it is.
    pub fn phase(&self, occasion: Occasion) -> Option<Phase> {
        match occasion {
            Occasion::Install => self.on_install,
            Occasion::Upgrade => self.on_upgrade,
        }
    }

    pub fn is_never_due(&self) -> bool {
        self.on_install.is_none() && self.on_upgrade.is_none()
    }
}

/// As in Helm, a weight that is no number counts as 0.
fn weight(annotations: &Value) -> i32 {
    let written = WEIGHTS.iter().find_map(|key| annotations[key].as_str());
    written.map_or(0, |text| text.trim().parse().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn hook(kind: &str, events: &str) -> Result<Option<Hook>, String> {
        Hook::of(&json!({"kind": kind, "metadata": {"annotations": {HELM_HOOK: events}}}))
    }

    #[test]
    fn each_occasion_has_its_own_phase() {
        let migration = hook("Job", "post-install, pre-upgrade,pre-delete");
        let migration = migration.unwrap().unwrap();
        assert_eq!(migration.phase(Occasion::Install), Some(Phase::HooksAfter));
        assert_eq!(migration.phase(Occasion::Upgrade), Some(Phase::HooksBefore));

        let role = hook("Role", "post-install,pre-install").unwrap().unwrap();
        assert_eq!(role.phase(Occasion::Install), Some(Phase::HooksBefore));
        assert_eq!(role.phase(Occasion::Upgrade), None);
        assert!(hook("Pod", "test").unwrap().unwrap().is_never_due());
    }

    #[test]
    fn a_hook_that_cannot_be_honoured_is_refused() {
        for (kind, events, cause) in [
            ("Job", "pre-instal", "\"pre-instal\" is not known"),
            ("Job", "pre-upgrade,post-upgrade", "twice"),
            ("Pod", "pre-install", "make it a Job"),
        ] {
            let error = hook(kind, events).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
