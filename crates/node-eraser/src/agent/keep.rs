//! What must be kept. Nothing here does I/O.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use node_runtime::cri::Image;

use crate::names::{Aliases, Names};

/// What holds for the whole run.
pub struct Guards {
    pub excluded: Names,
    sandbox: Names,
    pub last_copies: Names,
    pub pulled_ahead: Names,
    pub proxy_port: Option<u16>,
    /// With no word from the runtime on its sandbox image, any image called `pause` may be it.
    guess_sandbox: bool,
}

/// What can change from one moment to the next.
pub struct Uses {
    pub containers: Names,
    pub pods: Names,
}

impl Guards {
    pub fn new(excluded: Names, sandbox_image: Option<String>, images: &[Image]) -> Self {
        let pins_it = images
            .iter()
            .any(|image| image.pinned && Aliases::of(image, None).is_named_pause());
        Self {
            excluded,
            last_copies: Names::default(),
            pulled_ahead: Names::default(),
            proxy_port: None,
            guess_sandbox: sandbox_image.is_none() && !pins_it,
            sandbox: Names::in_use(sandbox_image),
        }
    }

    /// Why the image must stay, if it must. Removal is by ID, so one name that must stay keeps them
    /// all.
    pub fn reason_to_keep(&self, image: &Image, uses: &Uses) -> Option<&'static str> {
        let aliases = Aliases::of(image, self.proxy_port);
        let guessed = Aliases::behind_any_proxy(image);
        if uses.containers.covers(&aliases) {
            Some("InUse")
        } else if uses.pods.covers(&aliases) {
            Some("NamedByPod")
        } else if image.pinned {
            Some("Pinned")
        } else if self.sandbox.covers(&aliases) || (self.guess_sandbox && aliases.is_named_pause())
        {
            Some("Sandbox")
        } else if self.excluded.covers(&aliases) || self.excluded.covers(&guessed) {
            Some("Excluded")
        } else if self.last_copies.covers(&aliases) || self.last_copies.covers(&guessed) {
            Some("LastCopy")
        } else if self.pulled_ahead.covers(&aliases) || self.pulled_ahead.covers(&guessed) {
            Some("PulledAhead")
        } else {
            None
        }
    }
}

/// The IDs of the `count` newest images of each repository, and of those whose age is unknown.
pub fn newest<'a>(
    images: impl IntoIterator<Item = (&'a Image, Option<Timestamp>)>,
    count: usize,
    proxy_port: Option<u16>,
) -> HashSet<&'a str> {
    let mut by_repo = HashMap::<_, Vec<(Timestamp, &str)>>::new();
    let mut kept = HashSet::new();
    for (image, created) in images {
        for repo in Aliases::of(image, proxy_port).repos {
            if let Some(created) = created {
                by_repo.entry(repo).or_default().push((created, &image.id));
            } else {
                kept.insert(image.id.as_str());
            }
        }
    }

    for mut images in by_repo.into_values() {
        images.sort_unstable_by(|a, b| b.cmp(a));
        let Some(&(cutoff, _)) = images.iter().take(count).next_back() else {
            continue;
        };
        // Reproducible builds all claim one time, so those tied with the last place stay too.
        for (created, id) in images {
            if created >= cutoff {
                kept.insert(id);
            }
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use kuik_core::Digest;
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn image(n: usize, tags: usize) -> Image {
        Image {
            id: Digest::of(format!("id {n}")).to_string(),
            repo_tags: (0..tags)
                .map(|tag| format!("docker.io/library/app{n}:{tag}"))
                .collect(),
            repo_digests: vec![format!(
                "docker.io/library/app{n}@{}",
                Digest::of(format!("manifest {n}"))
            )],
            ..Image::default()
        }
    }

    /// One of the ways in which runtimes, pods and people name an image.
    fn spelling(image: &Image, way: usize) -> String {
        let mut ways = vec![
            image.id.clone(),
            image.id.replace("sha256:", ""),
            image.repo_digests[0].clone(),
        ];
        ways.push(
            image.repo_digests[0]
                .replace("docker.io/library/", "")
                .replace('@', ":any@"),
        );
        ways.extend(image.repo_tags.iter().flat_map(|tag| {
            [
                tag.clone(),
                tag.replace("docker.io/library/", ""),
                format!("index.{tag}"),
            ]
        }));
        ways.swap_remove(way % ways.len())
    }

    /// What an image is to the node.
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Role {
        Pinned,
        InContainer,
        InPod,
        Excluded,
        Sandbox,
        Unused,
    }

    #[derive(Clone, Debug)]
    struct Case {
        tags: usize,
        role: Role,
        /// Which of its spellings names it in that role.
        way: usize,
    }

    fn cases() -> impl Strategy<Value = Vec<Case>> {
        let needed = [
            Role::Pinned,
            Role::InContainer,
            Role::InPod,
            Role::Excluded,
            Role::Sandbox,
        ];
        let role = prop_oneof![prop::sample::select(needed.to_vec()), Just(Role::Unused)];
        let case =
            (0..4usize, role, 0..100usize).prop_map(|(tags, role, way)| Case { tags, role, way });
        prop::collection::vec(case, 0..12)
    }

    fn check_node(cases: &[Case]) {
        let mut images = Vec::new();
        for (n, case) in cases.iter().enumerate() {
            images.push(Image {
                pinned: case.role == Role::Pinned,
                ..image(n, case.tags)
            });
        }
        let named = |role| -> Vec<String> {
            let in_role = images
                .iter()
                .zip(cases)
                .filter(|(_, case)| case.role == role);
            in_role
                .map(|(image, case)| spelling(image, case.way))
                .collect()
        };
        let uses = Uses {
            containers: Names::in_use(named(Role::InContainer)),
            pods: Names::in_use(named(Role::InPod)),
        };
        let excluded = Names::parse("excluded", &named(Role::Excluded)).unwrap();
        // A runtime has one sandbox image.
        let guards = Guards::new(excluded, named(Role::Sandbox).first().cloned(), &images);
        let sandbox = cases.iter().position(|case| case.role == Role::Sandbox);

        for (n, case) in cases.iter().enumerate() {
            let must_stay = match case.role {
                Role::Unused => false,
                Role::Sandbox => sandbox == Some(n),
                _ => true,
            };
            assert_eq!(
                guards.reason_to_keep(&images[n], &uses).is_some(),
                must_stay
            );
        }
    }

    fn seeded() -> Config {
        Config {
            rng_seed: RngSeed::Fixed(7439),
            failure_persistence: None,
            ..Config::default()
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn exactly_what_must_be_kept_is_kept(cases in cases()) {
            check_node(&cases);
        }
    }

    #[test]
    fn pause_is_kept_by_its_name_only_if_the_runtime_is_silent() {
        let pause = |tag: &str, pinned| Image {
            id: tag.into(),
            repo_tags: vec![format!("localhost/kubernetes/pause:{tag}")],
            pinned,
            ..Image::default()
        };
        let keeps_old = |sandbox: Option<&str>, other: Image| {
            let uses = Uses {
                containers: Names::default(),
                pods: Names::default(),
            };
            Guards::new(Names::default(), sandbox.map(Into::into), &[other])
                .reason_to_keep(&pause("old", false), &uses)
                .is_some()
        };
        let pinned_app = Image {
            pinned: true,
            ..image(1, 1)
        };
        assert!(keeps_old(None, pause("new", false)));
        assert!(keeps_old(None, pinned_app));
        assert!(!keeps_old(None, pause("new", true)));
        assert!(!keeps_old(
            Some("localhost/kubernetes/pause:new"),
            pause("new", false)
        ));
    }

    #[test]
    fn the_newest_of_each_repository_stay_with_ties_and_unknown_ages() {
        let images = ["a:1", "a:2", "a:3", "a:4", "b:1"].map(|tag| Image {
            id: tag.into(),
            repo_tags: vec![tag.into()],
            ..Image::default()
        });
        let ages = [Some(1), Some(5), Some(5), None, Some(0)]
            .map(|second| Timestamp::from_second(second?).ok());
        assert_eq!(
            newest(images.iter().zip(ages), 1, None),
            HashSet::from(["a:2", "a:3", "a:4", "b:1"])
        );
    }
}
