//! The image failover's lists of equivalent repositories, where that controller is installed.
//!
//! Every namespace pulls the one cached copy. So a cluster-wide list may say what a tag is, while a
//! namespace's list may only supply an image whose digest the cache already knows.

use controller_kit::{Process, watch::Cache};
use kube::core::ObjectMeta;
use kuik_core::{
    Digest, ImageRef, Repo,
    api::failover::{AlternateImageSource, ClusterAlternateImageSource, SourceSpec},
    equivalence::Lists,
};

const MAX_EQUIVALENTS: usize = 16;

/// Another repository with the same image.
pub struct Equivalent {
    pub repo: Repo,
    /// The digest that the image must have there.
    pub expected: Option<Digest>,
}

/// The lists of all AlternateImageSources and ClusterAlternateImageSources.
#[derive(Default)]
pub struct Equivalences {
    cluster_wide: Cache<AlternateSource>,
    namespaced: Cache<AlternateSource>,
}

struct AlternateSource {
    /// A cluster-wide source has none.
    namespace: Option<String>,
    generation: Option<i64>,
    lists: Lists,
    allows_other_content: bool,
}

impl AlternateSource {
    fn new(metadata: ObjectMeta, spec: &SourceSpec) -> Self {
        // It is for the failover to report the lists that are invalid.
        let (lists, _invalid) = Lists::of(spec);
        Self {
            namespace: metadata.namespace,
            generation: metadata.generation,
            lists,
            allows_other_content: spec.allow_different_content,
        }
    }

    fn equivalents(&self, image: &ImageRef, known_digest: Option<&Digest>) -> Vec<Equivalent> {
        let is_cluster_wide = self.namespace.is_none();
        let mut expected = image.digest().or(known_digest);
        if !is_cluster_wide && expected.is_none() {
            return Vec::new();
        }
        if is_cluster_wide && self.allows_other_content {
            expected = None;
        }
        let alternates = self.lists.alternates(image);
        alternates
            .iter()
            .map(|alternate| Equivalent {
                repo: alternate.image.repo().clone(),
                expected: expected.cloned(),
            })
            .collect()
    }
}

impl Equivalences {
    pub fn watch(process: &Process) -> Self {
        let equivalences = Self::default();
        let keep = |object: ClusterAlternateImageSource| {
            Some(AlternateSource::new(object.metadata, &object.spec.source))
        };
        equivalences.cluster_wide.watch_if_installed(process, keep);
        let keep = |object: AlternateImageSource| {
            Some(AlternateSource::new(object.metadata, &object.spec))
        };
        equivalences.namespaced.watch_if_installed(process, keep);
        equivalences
    }

    /// Calls `listener` when a list has come, gone or been edited.
    pub fn on_change(&self, listener: impl Fn() + Clone + Send + Sync + 'static) {
        for sources in [&self.cluster_wide, &self.namespaced] {
            let listener = listener.clone();
            sources.on_change(move |_, old, new| {
                if old.map(|old| old.generation) != new.map(|new| new.generation) {
                    listener();
                }
            });
        }
    }

    /// Where else to get `image`. A namespace's lists count only if that namespace `uses_image`.
    pub(super) fn of(
        &self,
        image: &ImageRef,
        known_digest: Option<&Digest>,
        uses_image: impl Fn(&str) -> bool,
    ) -> Vec<Equivalent> {
        let mut sources = self.cluster_wide.values();
        sources.extend(self.namespaced.values());
        sources.retain(|source| source.namespace.as_deref().is_none_or(&uses_image));

        let mut found: Vec<Equivalent> = Vec::new();
        for source in sources {
            for equivalent in source.equivalents(image, known_digest) {
                let is_new = found.iter().all(|other| other.repo != equivalent.repo);
                if is_new && found.len() < MAX_EQUIVALENTS {
                    found.push(equivalent);
                }
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn source(namespace: Option<&str>) -> AlternateSource {
        let lists = json!([{"equivalentRepositories": ["a.example/app", "b.example/app"]}]);
        let spec = serde_json::from_value(json!({"imageSourceReplacements": lists})).unwrap();
        let metadata = ObjectMeta {
            namespace: namespace.map(Into::into),
            ..Default::default()
        };
        AlternateSource::new(metadata, &spec)
    }

    fn expected(source: &AlternateSource, known: Option<&Digest>) -> Vec<Option<Digest>> {
        let equivalents = source.equivalents(&"a.example/app:1".parse().unwrap(), known);
        equivalents
            .into_iter()
            .map(|equivalent| equivalent.expected)
            .collect()
    }

    #[test]
    fn only_a_list_of_the_cluster_may_decide_what_a_tag_is() {
        let known = Digest::of("known");
        let mut cluster_wide = source(None);
        assert_eq!(expected(&cluster_wide, None), [None]);
        assert_eq!(expected(&cluster_wide, Some(&known)), [Some(known.clone())]);
        cluster_wide.allows_other_content = true;
        assert_eq!(expected(&cluster_wide, Some(&known)), [None]);

        let mut namespaced = source(Some("shop"));
        namespaced.allows_other_content = true;
        assert_eq!(expected(&namespaced, None), []);
        assert_eq!(expected(&namespaced, Some(&known)), [Some(known.clone())]);
    }
}
