//! Judges what in a cluster would mind a rewritten image name. Nothing here does I/O.

use cache_client::route::{RewritePolicy, Settings};
use kuik_core::text::some_of;

use super::{
    check::{Check, Topic},
    survey::Survey,
};

const TOPIC: Topic = Topic("operators");
const KEEP_NAMES: &str = "keep every name with imageCache.mode=Mirror";

/// The API groups of the operators whose pods the cache never renames by default.
const KNOWN_OPERATORS: [(&str, &str); 6] = [
    ("postgresql.cnpg.io", "CloudNativePG"),
    ("acid.zalan.do", "Zalando's Postgres operator"),
    ("operators.coreos.com", "OLM"),
    ("kubevirt.io", "KubeVirt"),
    ("psmdb.percona.com", "Percona's operator for MongoDB"),
    ("asdb.aerospike.com", "Aerospike's operator"),
];
/// The API groups of Kyverno, Gatekeeper and Sigstore's policy controller.
const POLICY_ENGINES: [&str; 3] = [
    "kyverno.io",
    "templates.gatekeeper.sh",
    "policy.sigstore.dev",
];

pub fn judge(survey: &Survey, settings: &Settings) -> Vec<Check> {
    let mut checks = Vec::new();
    if !settings.has_mirror() {
        checks.extend(known_operators(survey));
    }
    if settings.rewrite_images {
        checks.extend(other_operators(survey));
        checks.extend(signature_policies(survey));
        checks.extend(allow_lists(survey, settings));
        checks.extend(image_updater(survey, settings));
    }
    if checks.is_empty() {
        checks.push(TOPIC.ok("none was found that minds how pods get their images"));
    }
    checks
}

fn known_operators(survey: &Survey) -> Option<Check> {
    let mut installed = Vec::new();
    for (group, name) in KNOWN_OPERATORS {
        if survey.api_groups.contains(group) {
            installed.push(name);
        }
    }
    if installed.is_empty() {
        return None;
    }
    Some(TOPIC.warning(
        format!(
            "{} would replace a pod whose image is rewritten, so those pods never are",
            some_of(installed, KNOWN_OPERATORS.len())
        ),
        "turn the mirror on, which protects them under their own names",
    ))
}

fn other_operators(survey: &Survey) -> Option<Check> {
    let is_known = |kind: &str| {
        KNOWN_OPERATORS
            .iter()
            .any(|(group, _)| kind.ends_with(group))
    };
    let mut kinds: Vec<_> = survey.pods.custom_owners.iter().collect();
    kinds.retain(|kind| !is_known(kind));
    if kinds.is_empty() {
        return None;
    }
    Some(TOPIC.warning(
        format!(
            "these kinds make pods themselves, and may compare their images: {}",
            some_of(kinds, 5)
        ),
        format!(
            "if one replaces a rewritten pod, add its label to --keep-names-label, or {KEEP_NAMES}"
        ),
    ))
}

fn signature_policies(survey: &Survey) -> Option<Check> {
    if survey.signature_policies.is_empty() {
        return None;
    }
    let policies = some_of(&survey.signature_policies, 3);
    Some(TOPIC.problem(
        format!(
            "a rewritten name escapes these, which pick the images to verify by name: {policies}"
        ),
        KEEP_NAMES,
    ))
}

/// A rule for all that is under the proxy's address would admit every registry.
fn allow_lists(survey: &Survey, settings: &Settings) -> Option<Check> {
    let mut engines = POLICY_ENGINES.to_vec();
    engines.retain(|group| survey.api_groups.contains(*group));
    if engines.is_empty() {
        return None;
    }
    let mut registries = survey.pods.registries.keys();
    let registry = registries.next().map_or("registry.example", String::as_str);
    let example = settings.proxy().rewrite(&format!("{registry}/x"))?;
    let prefix = example.trim_end_matches('x');
    Some(TOPIC.warning(
        format!(
            "policies of {} would see rewritten image names",
            some_of(engines, 3)
        ),
        format!(
            "for each registry that one allows, allow its rewritten prefix too, as {prefix}* for \
             {registry}/*, or {KEEP_NAMES}"
        ),
    ))
}

fn image_updater(survey: &Survey, settings: &Settings) -> Option<Check> {
    if !survey.pods.has_image_updater || settings.rewrite_policy != RewritePolicy::Always {
        return None;
    }
    Some(TOPIC.warning(
        "Argo CD Image Updater skips an image that no pod runs under its own name",
        "set its force-update option for each image, or use --rewrite-policy=OnFailure",
    ))
}

#[cfg(test)]
mod tests {
    use super::{super::check::Outcome, *};

    fn watchful_cluster() -> Survey {
        let mut survey = Survey::default();
        survey.api_groups.insert("kyverno.io".into());
        survey.signature_policies = vec!["ClusterPolicy signed".into()];
        survey.pods.has_image_updater = true;
        survey.pods.registries.insert("r.example:5000".into(), 3);
        survey
    }

    #[test]
    fn rewriting_beside_policies_is_a_problem_and_no_remedy_voids_an_allow_list() {
        let always = Settings {
            rewrite_policy: RewritePolicy::Always,
            ..Settings::default()
        };
        let [signatures, allow_lists, updater] = &judge(&watchful_cluster(), &always)[..] else {
            panic!("there are three findings");
        };
        assert_eq!(signatures.outcome, Outcome::Problem);
        let remedy = allow_lists.remedy.as_deref().unwrap();
        assert!(remedy.contains("localhost:7439/r.example-5000/* for r.example:5000/*"));
        assert!(!remedy.contains("localhost:7439/*"));
        assert!(updater.remedy.as_deref().unwrap().contains("force-update"));
    }

    #[test]
    fn nothing_minds_a_cache_that_never_renames() {
        let mirror = Settings {
            rewrite_images: false,
            ..Settings::default()
        };
        let checks = judge(&watchful_cluster(), &mirror);
        assert!(checks.iter().all(|check| check.outcome == Outcome::Ok));
    }
}
