//! Which nodes a pod may get, by their labels and taints.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorTerm, Taint, Toleration};
use kuik_core::selector::meets_expression;

type Labels = BTreeMap<String, String>;

/// What a pod asks of its node.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeConstraints {
    pub(crate) node_name: Option<String>,
    pub(crate) node_selector: Labels,
    pub(crate) required_affinity: Option<NodeSelector>,
    pub(crate) tolerations: Vec<Toleration>,
}

impl NodeConstraints {
    /// Whether a node with this name, these labels and these taints may get the pod.
    pub fn allow<'a>(
        &self,
        name: &str,
        labels: &Labels,
        taints: impl IntoIterator<Item = &'a Taint>,
    ) -> bool {
        if let Some(node_name) = &self.node_name {
            return node_name == name;
        }
        let mut selected = self.node_selector.iter();
        let is_selected = selected.all(|(key, value)| labels.get(key) == Some(value));
        let has_affinity = self.required_affinity.as_ref().is_none_or(|required| {
            let mut terms = required.node_selector_terms.iter();
            terms.any(|term| meets_term(name, labels, term))
        });
        let is_tolerated = |taint: &Taint| {
            let mut tolerations = self.tolerations.iter();
            taint.effect == "PreferNoSchedule"
                || tolerations.any(|toleration| tolerates(toleration, taint))
        };
        is_selected && has_affinity && taints.into_iter().all(is_tolerated)
    }
}

/// An empty term selects no node.
fn meets_term(name: &str, labels: &Labels, term: &NodeSelectorTerm) -> bool {
    let fields = Labels::from([("metadata.name".into(), name.into())]);
    let of_labels = term.match_expressions.iter().flatten();
    let of_fields = term.match_fields.iter().flatten();
    let outcomes: Vec<_> = of_labels
        .map(|expression| meets_expression(labels, expression))
        .chain(of_fields.map(|expression| meets_expression(&fields, expression)))
        .collect();
    !outcomes.is_empty() && !outcomes.contains(&false)
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let key = toleration.key.as_deref().unwrap_or_default();
    let effect = toleration.effect.as_deref().unwrap_or_default();
    let value = toleration.value.as_deref().unwrap_or_default();

    // An empty key or effect stands for any.
    let matches_key = key.is_empty() || key == taint.key;
    let matches_effect = effect.is_empty() || effect == taint.effect;
    let matches_value = toleration.operator.as_deref() == Some("Exists")
        || value == taint.value.as_deref().unwrap_or_default();
    matches_key && matches_effect && matches_value
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pods::PodSpec;

    fn allows(spec: Value, taints: Value) -> bool {
        let spec: PodSpec = serde_json::from_value(spec).unwrap();
        let taints: Vec<Taint> = serde_json::from_value(taints).unwrap();
        let labels = Labels::from([("gpus".into(), "4".into())]);
        spec.node_constraints().allow("gpu-1", &labels, &taints)
    }

    #[test]
    fn a_pod_gets_the_nodes_that_it_selects_and_tolerates() {
        let any = json!([{"operator": "Exists"}]);
        for (spec, is_allowed) in [
            (json!({}), false),
            (json!({"nodeName": "gpu-1"}), true),
            (
                json!({"tolerations": [{"key": "pool", "value": "gpu"}]}),
                true,
            ),
            (
                json!({"tolerations": [{"key": "pool", "value": "cpu"}]}),
                false,
            ),
            (json!({"tolerations": any}), true),
            (
                json!({"tolerations": any, "nodeSelector": {"gpus": "2"}}),
                false,
            ),
        ] {
            let taints = json!([{"key": "pool", "value": "gpu", "effect": "NoSchedule"}]);
            assert_eq!(allows(spec.clone(), taints), is_allowed, "{spec}");
        }
    }

    #[test]
    fn one_term_of_its_affinity_must_hold_whole() {
        let many = json!({"key": "gpus", "operator": "Gt", "values": ["2"]});
        let none = json!({"key": "gpus", "operator": "DoesNotExist"});
        let named = json!({"key": "metadata.name", "operator": "In", "values": ["gpu-1"]});
        for (terms, is_allowed) in [
            (json!([{"matchExpressions": [many]}]), true),
            (json!([{"matchExpressions": [many, none]}]), false),
            (
                json!([{"matchExpressions": [none]}, {"matchFields": [named]}]),
                true,
            ),
            (json!([{}]), false),
        ] {
            let required = json!({"nodeSelectorTerms": terms});
            let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": required});
            let spec = json!({"affinity": {"nodeAffinity": affinity}});
            assert_eq!(allows(spec, json!([])), is_allowed, "{terms}");
        }
    }
}
