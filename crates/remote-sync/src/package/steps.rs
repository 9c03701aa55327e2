//! The order in which a release's objects are applied, and which of them are left out.

use std::collections::BTreeMap;

use super::{
    hooks::{Occasion, Phase},
    marks::Applying,
    object::{Object, Stage},
    release::Release,
};

/// Objects that are applied together.
pub struct Step<'a> {
    pub phase: Phase,
    pub objects: Vec<&'a Object>,
}

impl Release {
    /// Whether an object is applied on this occasion. Without an occasion, no hook is.
    pub fn is_due(&self, object: &Object, occasion: Option<Occasion>) -> bool {
        self.phase(object, occasion).is_some()
    }

    pub fn steps(&self, occasion: Option<Occasion>) -> Vec<Step<'_>> {
        let mut steps: BTreeMap<(Phase, i32, Stage), Vec<&Object>> = BTreeMap::new();
        for object in self.objects() {
            let Some(phase) = self.phase(object, occasion) else {
                continue;
            };
            let weight = match &object.hook {
                Some(hook) if phase != Phase::Main => hook.weight,
                _ => 0,
            };
            let position = (phase, weight, object.id.stage());
            steps.entry(position).or_default().push(object);
        }
        steps
            .into_iter()
            .map(|((phase, ..), objects)| Step { phase, objects })
            .collect()
    }

    fn phase(&self, object: &Object, occasion: Option<Occasion>) -> Option<Phase> {
        if self.applying(object) == Applying::Never {
            return None;
        }
        match &object.hook {
            Some(hook) => hook.phase(occasion?),
            None if object.id.stage() == Stage::Definitions => Some(Phase::Definitions),
            None => Some(Phase::Main),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hooks_stand_around_the_rest_by_their_weights() {
        let document = |kind: &str, name: &str, marks: &str| {
            format!(
                "---\n{{apiVersion: v1, kind: {kind}, metadata: {{name: {name}, annotations: {{{marks}}}}}}}\n"
            )
        };
        let release = Release::of_yaml(
            &[
                document("Secret", "after", "argocd.argoproj.io/hook: PostSync"),
                document("Secret", "second", "helm.sh/hook: pre-upgrade"),
                document(
                    "Service",
                    "first",
                    "helm.sh/hook: pre-upgrade, helm.sh/hook-weight: '-1'",
                ),
                document("Secret", "installed", "helm.sh/hook: pre-install"),
                document("Secret", "main", ""),
                document("Secret", "ignored", "sync.kuik.dev/ssa: Ignore"),
                document("Namespace", "shop", ""),
            ]
            .concat(),
        );
        let names = |occasion| {
            let steps = release.steps(occasion).into_iter();
            let objects = steps.flat_map(|step| step.objects);
            objects.map(|object| &*object.id.name).collect::<Vec<_>>()
        };
        assert_eq!(
            names(Some(Occasion::Upgrade)),
            ["shop", "first", "second", "main", "after"]
        );
        assert_eq!(
            names(Some(Occasion::Install)),
            ["shop", "installed", "main", "after"]
        );
        assert_eq!(names(None), ["shop", "main"]);
    }
}
