//! What a repository has under a name, and whether that may stand in for what pods run.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kuik_core::{Digest, Platform, text::some_of};
use oci_registry::Error;

/// How many platforms of one index a status lists.
const MAX_PLATFORMS_ON_STATUS: usize = 32;

/// What a repository has under a name.
#[derive(Debug, PartialEq)]
pub struct Content {
    pub digest: Digest,
    pub platforms: Vec<(Platform, Digest)>,
}

/// Why an alternate does not qualify.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Registry(Error),
    #[error(
        "{0}; the pod has no pull secret that {1} accepts, and cannot gain one: set skipProbe if \
         the nodes hold it"
    )]
    Credentials(Error, String),
    #[error("it shows the image, but does not serve all of it: {0}")]
    Incomplete(Error),
    #[error("it did not answer within {0:?}")]
    Timeout(Duration),
    #[error("it has nothing for {0}")]
    Platform(Platform),
    #[error(
        "it has other content ({0}) than the running pods or the image cache; set \
         allowDifferentContent to accept that"
    )]
    Content(Digest),
}

impl Content {
    fn manifest_for(&self, platform: &Platform) -> Option<&Digest> {
        self.platforms
            .iter()
            .find(|(offered, _)| platform.accepts(offered))
            .map(|(_, digest)| digest)
    }

    /// The manifests that nodes of these platforms would pull. At least one of them must have one.
    pub fn manifests_for(&self, platforms: &[Platform]) -> Result<BTreeSet<&Digest>, Refusal> {
        // An image that states no platform is pulled by every node.
        if self.platforms.is_empty() {
            return Ok([&self.digest].into());
        }
        let manifests: BTreeSet<_> = platforms
            .iter()
            .filter_map(|platform| self.manifest_for(platform))
            .collect();
        match platforms.iter().min() {
            Some(platform) if manifests.is_empty() => Err(Refusal::Platform(platform.clone())),
            _ => Ok(manifests),
        }
    }

    /// A digest with nothing known of what it consists of.
    pub fn bare(digest: Digest) -> Self {
        Self {
            digest,
            platforms: Vec::new(),
        }
    }

    pub fn from_status(digest: Digest, platforms: &BTreeMap<String, String>) -> Self {
        let parsed = platforms
            .iter()
            .filter_map(|(platform, digest)| Some((platform.parse().ok()?, digest.parse().ok()?)));
        Self {
            digest,
            platforms: parsed.collect(),
        }
    }

    /// The manifest of each platform. Where an index has several, the first counts, as on a node.
    pub fn to_status(&self) -> BTreeMap<String, String> {
        self.platforms
            .iter()
            .rev()
            .take(MAX_PLATFORMS_ON_STATUS)
            .map(|(platform, digest)| (platform.to_string(), digest.to_string()))
            .collect()
    }

    /// Whether a node of `platform` would get from this what one of the `running` images gives.
    /// With none, anything does.
    pub fn qualifies(
        &self,
        platform: Option<&Platform>,
        running: &[Arc<Self>],
    ) -> Result<(), Refusal> {
        // An image that states no platform is pulled by every node.
        let mut ours = None;
        if let Some(platform) = platform
            && !self.platforms.is_empty()
        {
            let missing = || Refusal::Platform(platform.clone());
            ours = Some(self.manifest_for(platform).ok_or_else(missing)?);
        }
        let is_same = |other: &Arc<Self>| {
            let theirs = platform
                .and_then(|platform| other.manifest_for(platform))
                .unwrap_or(&other.digest);
            other.digest == self.digest || ours == Some(theirs)
        };
        if running.is_empty() || running.iter().any(is_same) {
            Ok(())
        } else {
            Err(Refusal::Content(self.digest.clone()))
        }
    }
}

/// What is known of the image that an alternate is sought for.
#[derive(Clone, Copy)]
pub enum Original {
    Exists,
    /// Nothing is known to have run it.
    Unproven,
}

/// What each alternate answered, as a sentence.
pub fn explain(refusals: &[(String, Refusal)], original: Original) -> String {
    let answers = refusals
        .iter()
        .map(|(alternate, refusal)| format!("[{alternate}: {refusal}]"));
    let is_missing =
        |(_, refusal): &(_, Refusal)| matches!(refusal, Refusal::Registry(Error::NotFound { .. }));
    let answers = some_of(answers, 8);
    if !refusals.iter().all(is_missing) {
        return answers;
    }
    match original {
        Original::Exists => format!("it has not been copied to any alternate: {answers}"),
        Original::Unproven => {
            format!("no alternate has this tag, which may be mistyped: {answers}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(name: &str, children: &[(&str, &str)]) -> Arc<Content> {
        let platforms = children
            .iter()
            .map(|(platform, child)| (platform.parse().unwrap(), Digest::of(child)))
            .collect();
        Arc::new(Content {
            digest: Digest::of(name),
            platforms,
        })
    }

    #[test]
    fn an_image_without_a_platform_serves_any_node() {
        assert_eq!(
            index("plain", &[]).qualifies(Some(&"arm64".parse().unwrap()), &[index("plain", &[])]),
            Ok(())
        );
    }

    #[test]
    fn a_partial_copy_is_the_same_content_for_the_platforms_that_it_has() {
        let amd64 = "amd64".parse().unwrap();
        let arm64 = "arm64".parse::<Platform>().unwrap();
        let original = [index("all", &[("amd64", "x"), ("arm64", "y")])];
        let copy = index("some", &[("amd64", "x")]);
        assert_eq!(copy.qualifies(Some(&amd64), &original), Ok(()));
        assert_eq!(
            copy.qualifies(Some(&amd64), &[index("x", &[])]),
            Ok(()),
            "CRI-O reports the platform's manifest"
        );
        assert_eq!(
            copy.qualifies(Some(&arm64), &original),
            Err(Refusal::Platform(arm64))
        );
        assert!(
            matches!(
                copy.qualifies(Some(&amd64), &[index("all", &[])]),
                Err(Refusal::Content(_))
            ),
            "unproven"
        );
        assert!(matches!(
            index("other", &[("amd64", "z")]).qualifies(Some(&amd64), &original),
            Err(Refusal::Content(_))
        ));
    }
}
