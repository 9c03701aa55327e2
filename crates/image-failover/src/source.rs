//! Sources of either scope, with their specs parsed.

use std::{collections::BTreeMap, time::Duration};

use controller_kit::watch::Key;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use kuik_core::{
    Repo,
    api::failover::{AlternateImageSource, ClusterAlternateImageSource, SourceSpec, SourceStatus},
    duration,
};

use crate::equivalence::List;

const DEFAULT_CHECK_INTERVAL: Duration = Duration::from_secs(3600);
const MAX_LISTS: usize = 1000;

pub struct Source {
    /// Its namespace is empty for the cluster-scoped kind.
    pub key: Key,
    pub reference: ObjectReference,
    pub metadata: kube::core::ObjectMeta,
    pub spec: SourceSpec,
    pub status: SourceStatus,
    pub switch_back_after: Option<Duration>,
    pub check_interval: Option<Duration>,
    /// What is wrong with the spec. The rest of it is still used.
    pub problems: Vec<String>,
    lists: Vec<List>,
}

impl Source {
    pub fn namespaced(object: AlternateImageSource) -> Self {
        Self::new(&object, object.spec.clone(), object.status.clone())
    }

    pub fn cluster_wide(object: ClusterAlternateImageSource) -> Self {
        Self::new(&object, object.spec.source.clone(), object.status.clone())
    }

    fn new(object: &impl Resource<DynamicType = ()>, spec: SourceSpec, status: Option<SourceStatus>) -> Self {
        let (mut lists, mut problems) = (Vec::new(), Vec::new());
        for (index, replacement) in spec.image_source_replacements.iter().enumerate().take(MAX_LISTS) {
            match List::parse(&replacement.equivalent_repositories) {
                Ok(list) => lists.push(list),
                Err(why) => {
                    problems.push(format!("spec.imageSourceReplacements[{index}].equivalentRepositories: {why}"))
                }
            }
        }
        if spec.image_source_replacements.len() > MAX_LISTS {
            problems.push(format!("spec.imageSourceReplacements has more than {MAX_LISTS} lists"));
        }
        let mut duration = |field: &str, text: &Option<String>| {
            duration::parse(text.as_ref()?).inspect_err(|why| problems.push(format!("spec.{field}: {why}"))).ok()
        };
        let switch_back_after = duration("switchBackAfter", &spec.switch_back_after);
        let check_interval = duration("checkInterval", &spec.check_interval).unwrap_or(DEFAULT_CHECK_INTERVAL);
        Self {
            key: Key::of(object),
            reference: object.object_ref(&()),
            metadata: object.meta().clone(),
            check_interval: (!check_interval.is_zero() && !spec.skip_probe)
                .then(|| check_interval.max(Duration::from_secs(1))),
            switch_back_after,
            status: status.unwrap_or_default(),
            spec,
            problems,
            lists,
        }
    }

    /// The list that fits `repo` best, and of equals the first.
    pub fn list(&self, repo: &Repo) -> Option<&List> {
        let fits: BTreeMap<_, _> =
            self.lists.iter().rev().filter_map(|list| Some((list.remainder(repo)?.len(), list))).collect();
        fits.into_values().next()
    }
}
