//! Turns a resource's `spec.clusterRefs` into its targets, by listing what the selectors match.

use std::collections::BTreeMap;

use kuik_core::{
    api::sync::{ClusterRef, SyncSpec},
    failure::Failure,
    selector::Selector,
};

use crate::cluster::{Connector, Permissions, reference};

const MAX_TARGETS: usize = 500;

/// The wave of each target.
pub type Waves = BTreeMap<ClusterRef, i32>;

/// A target that is both named and selected is in the lowest of its waves.
pub async fn resolve(
    connector: &Connector,
    namespace: &str,
    spec: &SyncSpec,
) -> Result<Waves, Failure> {
    let mut waves = Waves::new();
    for (index, entry) in spec.cluster_refs.iter().enumerate() {
        let reference = reference::complete(&entry.reference, namespace);
        let names = match &entry.selector {
            None => vec![reference.name.clone()],
            Some(selector) => {
                check_selection(&connector.permissions, &reference, selector, namespace).map_err(
                    |why| Failure::invalid_spec(format!("spec.clusterRefs[{index}]: {why}")),
                )?;
                let selected = connector.select(&reference, selector, MAX_TARGETS).await;
                selected.map_err(|why| Failure::retrying("SelectorFailed", why))?
            }
        };

        for name in names {
            let target = ClusterRef {
                name,
                ..reference.clone()
            };
            let wave = waves.entry(target).or_insert(entry.wave);
            *wave = entry.wave.min(*wave);
        }
        if waves.len() > MAX_TARGETS {
            let why = format!("spec.clusterRefs passes the limit of {MAX_TARGETS} targets");
            return Err(Failure::invalid_spec(why));
        }
    }
    Ok(waves)
}

fn check_selection(
    permissions: &Permissions,
    reference: &ClusterRef,
    selector: &str,
    namespace: &str,
) -> Result<(), String> {
    if !reference.name.is_empty() {
        return Err("it has both a name and a selector".into());
    }
    selector
        .parse::<Selector>()
        .map_err(|why| why.to_string())?;
    // The kind and the namespace must be allowed before anything is listed, whatever the names.
    let example = ClusterRef {
        name: "any".into(),
        ..reference.clone()
    };
    permissions.check_reference(&example, namespace)
}
