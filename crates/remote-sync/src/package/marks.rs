//! The labels and annotations by which an object protects itself: ours, and those of Flux, Argo CD,
//! Helm, kpt and Config Sync.
//!
//! Each counts as a label and as an annotation, in any letter case. Those that say "do not apply"
//! or "do not delete" count on the object in the cluster too.

use serde_json::Value;

/// Each of our marks can be written with either prefix.
const PREFIXES: [&str; 2] = ["sync.kuik.dev/", "kustomize.toolkit.fluxcd.io/"];

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// The object is neither applied nor deleted.
    Ignore,
    /// It is created if it is absent, and never changed.
    ApplyOnce,
    /// It is never deleted.
    Keep,
    /// What kubectl has added to it stays.
    Merge,
}

/// A key without a slash stands after each of [`PREFIXES`].
#[rustfmt::skip]
const PROTECTIONS: [(&str, &str, Effect); 19] = [
    ("reconcile", "disabled", Effect::Ignore),
    ("ssa", "Ignore", Effect::Ignore),
    ("ssa", "IfNotPresent", Effect::ApplyOnce),
    ("ssa", "Merge", Effect::Merge),
    ("prune", "disabled", Effect::Keep),
    ("fluxcd.io/ignore", "true", Effect::Ignore),
    ("fluxcd.io/ignore", "sync_only", Effect::Keep),
    ("flux.weave.works/ignore", "true", Effect::Ignore),
    ("flux.weave.works/ignore", "sync_only", Effect::Keep),
    ("argocd.argoproj.io/hook", "Skip", Effect::Ignore),
    ("argocd.argoproj.io/sync-options", "Prune=false", Effect::Keep),
    ("argocd.argoproj.io/sync-options", "Prune=confirm", Effect::Keep),
    ("argocd.argoproj.io/sync-options", "Delete=false", Effect::Keep),
    ("argocd.argoproj.io/sync-options", "Delete=confirm", Effect::Keep),
    ("helm.sh/resource-policy", "keep", Effect::Keep),
    ("cli-utils.sigs.k8s.io/on-remove", "keep", Effect::Keep),
    ("client.lifecycle.config.k8s.io/deletion", "detach", Effect::Keep),
    ("client.lifecycle.config.k8s.io/mutation", "ignore", Effect::ApplyOnce),
    ("configmanagement.gke.io/managed", "disabled", Effect::Ignore),
];

/// When an object of a package is written to a cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Applying {
    Always,
    /// Only while the cluster lacks it.
    Once,
    Never,
}

pub fn applying(object: &Value) -> Applying {
    if has_effect(object, Effect::Ignore) {
        Applying::Never
    } else if has_effect(object, Effect::ApplyOnce) {
        Applying::Once
    } else {
        Applying::Always
    }
}

pub fn forbids_deletion(object: &Value) -> bool {
    has_effect(object, Effect::Keep) || has_effect(object, Effect::Ignore)
}

pub fn keeps_fields_of_kubectl(object: &Value) -> bool {
    has_effect(object, Effect::Merge)
}

/// Whether a label or an annotation of this key can protect its object.
pub fn is_protection(key: &str) -> bool {
    PROTECTIONS.iter().any(|(name, ..)| is_key_of(key, name))
}

/// Whether a mark has this setting, alone or in a list with commas.
pub fn is_marked(object: &Value, name: &str, setting: &str) -> bool {
    let metadata = &object["metadata"];
    let maps = ["annotations", "labels"].map(|field| metadata[field].as_object());
    let mut marks = maps.into_iter().flatten().flatten();
    marks.any(|(key, value)| is_key_of(key, name) && has_setting(value, setting))
}

fn has_effect(object: &Value, wanted: Effect) -> bool {
    PROTECTIONS
        .iter()
        .any(|(name, setting, effect)| *effect == wanted && is_marked(object, name, setting))
}

fn is_key_of(key: &str, name: &str) -> bool {
    if name.contains('/') {
        return key == name;
    }
    PREFIXES
        .iter()
        .any(|prefix| key.strip_prefix(prefix) == Some(name))
}

fn has_setting(value: &Value, setting: &str) -> bool {
    match value {
        Value::String(list) => list
            .split(',')
            .any(|item| item.trim().eq_ignore_ascii_case(setting)),
        // YAML reads a bare `true` as a boolean.
        Value::Bool(true) => setting == "true",
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mark_counts_in_every_spelling() {
        for (field, key, value) in [
            ("labels", "kustomize.toolkit.fluxcd.io/prune", "disabled"),
            ("annotations", "sync.kuik.dev/prune", "Disabled"),
            ("annotations", "helm.sh/resource-policy", " Keep"),
            (
                "annotations",
                "argocd.argoproj.io/sync-options",
                "Validate=false, Prune=false",
            ),
        ] {
            let object = json!({"metadata": {field: {key: value}}});
            assert!(forbids_deletion(&object) && is_protection(key), "{key}");
            assert_eq!(applying(&object), Applying::Always, "{key}");
        }
    }

    #[test]
    fn another_key_or_setting_protects_nothing() {
        let marks = json!({
            "prune": "disabled",
            "kustomize.toolkit.fluxcd.io/prune": "enabled",
            "argocd.argoproj.io/sync-options": "PruneLast=true",
        });
        assert!(!forbids_deletion(&json!({"metadata": {"labels": marks}})));
    }
}
