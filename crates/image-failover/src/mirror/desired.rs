//! Which copies a source wants. Nothing here does I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kuik_core::{Digest, ImageRef, Reference, Repo, mirror_tags::pinned_tag};

use crate::{
    copies::CopyRecords,
    source::Source,
    usage::{Use, pods::Identity},
};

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
    /// What the checks last knew the image's tag to stand for.
    pub last_known: Option<Digest>,
    /// Whether only the name in the mirror is in use, and no record says what that is a copy of.
    /// `origin` is then that name too.
    pub is_origin_unknown: bool,
    /// A repository that is not equivalent to the origin, and whose image wants the same name.
    pub rival: Option<Repo>,
}

/// The repositories that a name in the mirror may be a copy from.
pub fn possible_origins(source: &Source, target: &ImageRef) -> Vec<Repo> {
    let mirrors = source.targets_for(target.repo());
    let alternates = source.lists.alternates(target).into_iter();
    let repos = alternates.map(|alternate| alternate.image.repo().clone());
    repos.filter(|repo| !mirrors.contains(repo)).collect()
}

/// `last_known` tells what a tag in use was last known to stand for.
pub fn of(
    source: &Source,
    records: &CopyRecords,
    uses: BTreeMap<Use, BTreeSet<Digest>>,
    last_known: impl Fn(&ImageRef) -> Option<Digest>,
) -> DesiredCopies {
    let mut by_target = BTreeMap::<ImageRef, BTreeMap<ImageRef, DesiredCopy>>::new();
    for (used, running) in uses {
        let mut origin = used.image.pulled();
        let mut repos = source.targets_for(origin.repo());
        let tag = match origin.reference() {
            Reference::Digest(digest) => Reference::Tag(pinned_tag(&digest).into()),
            tag @ Reference::Tag(_) => tag,
        };
        // What has been moved to a copy needs that copy to follow its original.
        let mut is_origin_unknown = false;
        if repos.contains(origin.repo()) {
            let copy = origin.repo().image(tag.clone());
            let from = records.get(&copy.to_string()).map(|record| &record.from);
            let mut origins = possible_origins(source, &copy).into_iter();
            match origins.find(|repo| from.is_some_and(|from| from == repo.as_str())) {
                Some(repo) => origin = repo.image(origin.reference()),
                // A digest has nothing to follow.
                None if origin.digest().is_some() || from.is_some() => continue,
                None => {
                    is_origin_unknown = true;
                    repos = vec![origin.repo().clone()];
                }
            }
        }
        for target in repos.iter().map(|repo| repo.image(tag.clone())) {
            let candidates = by_target.entry(target.clone()).or_default();
            let desired = candidates
                .entry(origin.clone())
                .or_insert_with(|| DesiredCopy {
                    origin: origin.clone(),
                    target,
                    identities: BTreeSet::new(),
                    running: BTreeSet::new(),
                    last_known: last_known(&origin),
                    is_origin_unknown,
                    rival: None,
                });
            desired.identities.insert(used.identity.clone());
            desired.running.extend(running.iter().cloned());
        }
    }

    let mut desired_copies = DesiredCopies::new();
    for (target, candidates) in by_target {
        let desired = choose(source, records, candidates.into_values().collect());
        let of_repo = desired_copies.entry(target.repo().clone()).or_default();
        of_repo.extend(desired.map(Arc::new));
    }
    desired_copies
}

/// Of several images that want one name, the one that has it keeps it. Otherwise the copy would
/// change with every pod that comes or goes.
fn choose(
    source: &Source,
    records: &CopyRecords,
    mut candidates: Vec<DesiredCopy>,
) -> Option<DesiredCopy> {
    if candidates.len() > 1 {
        candidates.retain(|desired| !desired.is_origin_unknown);
    }
    let holder = records.get(&candidates.first()?.target.to_string());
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
            _ if desired.is_origin_unknown => format!("? > {}", desired.target),
            Some(rival) => format!("{} > {}, not {rival}", desired.origin, desired.target),
            None => format!("{} > {}", desired.origin, desired.target),
        };
        let desired_copies = of(&source, &source.status.copies, uses.collect(), |_| None);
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
            ["r.example/up/a:1 > r.example/a:1", "? > r.example/b:1"]
        );
    }

    #[test]
    fn a_copy_that_is_in_use_under_its_own_name_follows_its_original() {
        let list = ["a.example/*", "b.example/*", "m.example/*"];
        let copies = json!({"m.example/x:1": {"from": "b.example/x"}});
        assert_eq!(
            desired_copies(&[&list], &["m.example/*"], copies, &["m.example/x:1"]),
            ["b.example/x:1 > m.example/x:1"]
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
