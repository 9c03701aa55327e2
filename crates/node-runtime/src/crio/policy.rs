//! A signature policy, as in `policy.json`. Nothing here does I/O.

use std::collections::BTreeMap;

use kuik_core::Repo;
use serde::Deserialize;

use super::entries::rest_after;

#[derive(Deserialize)]
pub struct Policy {
    default: Vec<Requirement>,
    /// By transport, and then by scope.
    #[serde(default)]
    transports: BTreeMap<String, BTreeMap<String, Vec<Requirement>>>,
}

#[derive(Deserialize)]
struct Requirement {
    #[serde(rename = "type")]
    kind: String,
}

fn wants_signature(requirements: &[Requirement]) -> bool {
    let mut kinds = requirements
        .iter()
        .map(|requirement| requirement.kind.as_str());
    kinds.any(|kind| !matches!(kind, "insecureAcceptAnything" | "reject"))
}

impl Policy {
    /// Whether it may ask for the signature of an image whose name starts with that of `repo`. A narrower
    /// scope that asks for none is not looked at.
    pub fn wants_signature_of(&self, repo: &Repo) -> bool {
        let is_below = |scope: &str| {
            let rest = scope.strip_prefix(repo.as_str());
            rest.is_some_and(|rest| rest.starts_with(['/', ':', '@']))
        };
        let mut scopes = self.transports.get("docker").into_iter().flatten();
        wants_signature(&self.default)
            || scopes.any(|(scope, requirements)| {
                let applies =
                    scope.is_empty() || rest_after(scope, repo).is_some() || is_below(scope);
                applies && wants_signature(requirements)
            })
    }
}
