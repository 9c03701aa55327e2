//! What a resource's spec says of how a revision is gated and judged.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kuik_core::{api::sync::SyncSpec, failure::Failure};

use super::resolution::parse_duration;
use crate::cluster::Expressions;

#[derive(Default)]
pub struct RolloutSettings {
    /// Each wave that `clusterRefs` names, whether or not it has a target.
    pub waves: BTreeMap<i32, Wave>,
    pub rollback_after: Option<Duration>,
    pub expressions: Arc<Expressions>,
}

#[derive(Clone, Copy, Default)]
pub struct Wave {
    pub is_optional: bool,
    pub soak: Duration,
    pub needs_approval: bool,
    pub max_concurrent: Option<usize>,
}

impl RolloutSettings {
    pub fn of(spec: &SyncSpec) -> Result<Self, Failure> {
        let mut waves = BTreeMap::new();
        for (index, written) in spec.waves.iter().enumerate() {
            let invalid = |why| Failure::invalid_spec(format!("spec.waves[{index}]: {why}"));
            let mut wave = Wave {
                is_optional: written.optional,
                soak: Duration::ZERO,
                needs_approval: written.approval,
                max_concurrent: written.max_concurrent.map(|limit| limit.max(1) as usize),
            };
            if let Some(text) = &written.soak {
                wave.soak = parse_duration(&format!("waves[{index}].soak"), text)?;
            }
            // A mistyped number would otherwise leave a wave without its gate.
            if spec
                .cluster_refs
                .iter()
                .all(|entry| entry.wave != written.wave)
            {
                return Err(invalid("no entry of spec.clusterRefs is in this wave"));
            }
            if waves.insert(written.wave, wave).is_some() {
                return Err(invalid("an earlier entry is for the same wave"));
            }
        }
        for entry in &spec.cluster_refs {
            waves.entry(entry.wave).or_default();
        }

        let rollback_after = spec.rollback_after.as_deref();
        let rollback_after = rollback_after.map(|text| parse_duration("rollbackAfter", text));
        let expressions = Expressions::compile(&spec.health_check_exprs);
        Ok(Self {
            waves,
            rollback_after: rollback_after.transpose()?,
            expressions: Arc::new(expressions.map_err(Failure::invalid_spec)?),
        })
    }

    pub fn wave(&self, number: i32) -> Wave {
        self.waves.get(&number).copied().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_setting_that_would_have_no_effect_is_refused() {
        for (waves, cause) in [
            (json!([{"wave": 2}]), "spec.waves[0]: no entry"),
            (
                json!([{"wave": 1}, {"wave": 1}]),
                "spec.waves[1]: an earlier",
            ),
            (
                json!([{"wave": 1, "soak": "1 day"}]),
                "spec.waves[0].soak: ",
            ),
        ] {
            let spec = json!({"clusterRefs": [{"wave": 1}], "waves": waves});
            let failure = RolloutSettings::of(&serde_json::from_value(spec).unwrap()).err();
            assert!(failure.unwrap().message.starts_with(cause), "{cause}");
        }
    }
}
