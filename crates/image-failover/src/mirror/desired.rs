//! Which copies a source wants. Nothing here does I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kuik_core::{Digest, ImageRef, Reference, Repo};

use crate::{
    source::Source,
    usage::{Use, pods::Identity},
};

/// An image that is in use by its digest alone gets a tag all the same, which begins with this.
/// Registries collect what has none.
const PINNED_PREFIX: &str = "kuik-";

/// The copies in each repository that is written to.
pub type DesiredCopies = BTreeMap<Repo, Vec<Arc<DesiredCopy>>>;

/// One copy.
#[derive(Debug, PartialEq)]
pub struct DesiredCopy {
    /// The image in use, as its registry sees it.
    pub origin: ImageRef,
    /// The name of the copy, which always has a tag.
    pub target: ImageRef,
    /// The pull secrets of those who use the image.
    pub identities: BTreeSet<Identity>,
    /// What pods run under its tag.
    pub running: BTreeSet<Digest>,
    /// A repository that is not equivalent to the origin, and whose image wants the same name.
    pub rival: Option<Repo>,
}

/// The tag of the copy of an image that is pinned to `digest`.
pub fn pinned_tag(digest: &Digest) -> String {
    format!("{PINNED_PREFIX}{}", &digest.hex()[..64])
}

pub fn of(source: &Source, uses: BTreeMap<Use, BTreeSet<Digest>>) -> DesiredCopies {
    let mut by_target = BTreeMap::<ImageRef, BTreeMap<ImageRef, DesiredCopy>>::new();
    for (used, running) in uses {
        let origin = used.image.pulled();
        let repos = source.targets_for(origin.repo());
        // A pod that has been moved to a copy is no reason to copy that copy.
        if repos.contains(origin.repo()) {
            continue;
        }
        let tag = match origin.reference() {
            Reference::Digest(digest) => Reference::Tag(pinned_tag(&digest).into()),
            tag @ Reference::Tag(_) => tag,
        };
        for target in repos.iter().map(|repo| repo.image(tag.clone())) {
            let candidates = by_target.entry(target.clone()).or_default();
            let desired = candidates
                .entry(origin.clone())
                .or_insert_with(|| DesiredCopy {
                    origin: origin.clone(),
                    target,
                    identities: BTreeSet::new(),
                    running: BTreeSet::new(),
                    rival: None,
                });
            desired.identities.insert(used.identity.clone());
            desired.running.extend(running.iter().cloned());
        }
    }

    let mut desired_copies = DesiredCopies::new();
    for (target, candidates) in by_target {
        let desired = choose(source, candidates.into_values().collect());
        let of_repo = desired_copies.entry(target.repo().clone()).or_default();
        of_repo.extend(desired.map(Arc::new));
    }
    desired_copies
}

/// Of several images that want one name, the one that has it keeps it. Otherwise the copy would
/// change with every pod that comes or goes.
fn choose(source: &Source, mut candidates: Vec<DesiredCopy>) -> Option<DesiredCopy> {
    let holder = source
        .status
        .copies
        .get(&candidates.first()?.target.to_string());
    let is_holder = |desired: &DesiredCopy| {
        holder.is_some_and(|copy| copy.from == desired.origin.repo().as_str())
    };
    let mut chosen = candidates.remove(candidates.iter().position(is_holder).unwrap_or(0));

    let alternates = source.lists.alternates(&chosen.origin);
    let is_equivalent = |other: &DesiredCopy| {
        let mut alternates = alternates.iter();
        // Whatever repository it is from, a digest stands for the same content.
        other.origin.digest().is_some()
            || alternates.any(|alternate| alternate.image == other.origin)
    };
    let rival = candidates.iter().find(|other| !is_equivalent(other));
    chosen.rival = rival.map(|rival| rival.origin.repo().clone());
    Some(chosen)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn desired_copies(
        lists: &[&[&str]],
        fill: &[&str],
        copies: Value,
        images: &[&str],
    ) -> Vec<String> {
        let lists: Vec<_> = lists
            .iter()
            .map(|list| json!({"equivalentRepositories": list}))
            .collect();
        let source = json!({
            "metadata": {},
            "spec": {"imageSourceReplacements": lists, "fill": {"repositories": fill}},
            "status": {"copies": copies},
        });
        let source = Source::namespaced(serde_json::from_value(source).unwrap());
        let use_of = |image: &&str| Use {
            image: image.parse().unwrap(),
            namespace: "shop".into(),
            identity: None,
            platform: None,
        };
        let uses = images.iter().map(|image| (use_of(image), BTreeSet::new()));
        let describe = |desired: Arc<DesiredCopy>| match &desired.rival {
            Some(rival) => format!("{} > {}, not {rival}", desired.origin, desired.target),
            None => format!("{} > {}", desired.origin, desired.target),
        };
        let desired_copies = of(&source, uses.collect());
        desired_copies
            .into_values()
            .flatten()
            .map(describe)
            .collect()
    }

    #[test]
    fn only_a_chosen_entry_is_written_to_even_if_its_prefix_covers_another() {
        let list = ["r.example/up/*", "r.example/*", "other.example/*"];
        assert_eq!(
            desired_copies(
                &[&list],
                &["r.example/*"],
                json!({}),
                &["r.example/up/a:1", "r.example/b:1"]
            ),
            ["r.example/up/a:1 > r.example/a:1"]
        );
    }

    #[test]
    fn a_pinned_image_gets_a_tag_of_its_own_and_not_the_one_beside_its_digest() {
        let digest = Digest::of("a");
        let image = format!("r.example/a:1@{digest}");
        assert_eq!(
            desired_copies(
                &[&["r.example/a", "m.example/a"]],
                &["m.example/a"],
                json!({}),
                &[&image]
            ),
            [format!(
                "r.example/a@{digest} > m.example/a:kuik-{}",
                digest.hex()
            )]
        );
    }

    #[test]
    fn of_two_images_with_one_name_the_holder_keeps_it_and_only_a_stranger_is_a_rival() {
        let images = ["a.example/x:1", "b.example/x:1"];
        let held = json!({"m.example/x:1": {"from": "b.example/x"}});
        let apart: [&[&str]; 2] = [
            &["a.example/*", "m.example/*"],
            &["b.example/*", "m.example/*"],
        ];
        assert_eq!(
            desired_copies(&apart, &["m.example/*"], held, &images),
            ["b.example/x:1 > m.example/x:1, not a.example/x"]
        );
        let together = ["a.example/*", "b.example/*", "m.example/*"];
        assert_eq!(
            desired_copies(&[&together], &["m.example/*"], json!({}), &images),
            ["a.example/x:1 > m.example/x:1"]
        );
    }
}
