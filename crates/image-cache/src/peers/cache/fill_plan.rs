//! Decides what a fill may take from nodes, and who may then have it. Nothing here does I/O.
//!
//! A node can say anything of a tag. So where upstream or the cache has ever said what the tag
//! means, only that digest is taken. Otherwise the nodes that run the image vote, and the result is
//! *unconfirmed*: a pod gets it only after its own pull has failed.

use std::{collections::BTreeSet, sync::Arc};

use cache_client::peers::{Contact, Holder};
use kuik_core::{
    Digest, ImageRef, Reference,
    api::cache::{Access, CachedImage},
    record::{Record, Visibility},
};

/// How many nodes of each platform are asked.
const NODES_PER_PLATFORM: usize = 8;

/// What is known of an image, apart from what nodes say.
#[derive(Default, Hash)]
pub struct Known {
    /// The digests that the name is known to have meant, the preferred one first.
    pub digests: Vec<Digest>,
    /// The one of them that upstream has given to anyone.
    pub public_digest: Option<Digest>,
    /// The namespaces that run it, have run it, or had a login that upstream accepted.
    pub namespaces: BTreeSet<String>,
}

/// A node to ask.
pub struct Candidate {
    pub contact: Contact,
    pub runs_it: bool,
}

impl Known {
    pub fn of<'a>(
        image: &ImageRef,
        stored: Option<&Record>,
        objects: impl Iterator<Item = &'a CachedImage>,
    ) -> Self {
        let mut known = Self::default();
        if let Some(stored) = stored {
            if !stored.is_unconfirmed() {
                known.digests.push(stored.root.clone());
            }
            if stored.visibility == Visibility::Public {
                known.public_digest = Some(stored.root.clone());
            }
            if let Some(copy) = &stored.node_copy {
                known.namespaces.extend(copy.namespaces.iter().cloned());
            }
        }
        for object in objects {
            if let Some(served) = object.served() {
                match &served.access {
                    Some(access) => known.namespaces.extend(namespaces_in(access)),
                    None => known.public_digest = served.root(),
                }
                if !served.unconfirmed {
                    known.digests.extend(served.root());
                }
            }
            known.digests.extend(object.upstream_digest());
        }
        if let Some(digest) = image.digest() {
            known.digests = vec![digest.clone()];
        }
        known.digests.dedup();
        known
    }

    /// The names under which a node may hold an acceptable copy.
    pub fn names(&self, image: &ImageRef) -> Vec<ImageRef> {
        if self.digests.is_empty() {
            return vec![image.clone()];
        }
        let pinned = |digest: &Digest| image.repo().image(Reference::Digest(digest.clone()));
        self.digests.iter().map(pinned).collect()
    }

    pub fn visibility_of(&self, root: &Digest) -> Visibility {
        if self.public_digest.as_ref() == Some(root) {
            Visibility::Public
        } else {
            Visibility::Private
        }
    }
}

/// Any pod of a namespace may use its Secrets, so an accepted one stands for the whole namespace.
fn namespaces_in(access: &Access) -> impl Iterator<Item = String> {
    let namespace_of = |source: &String| {
        let (_kind, key) = source.split_once(' ')?;
        let (namespace, _name) = key.split_once('/')?;
        Some(namespace.to_owned())
    };
    let of_logins = access.accepted.iter().filter_map(namespace_of);
    of_logins.chain(access.namespaces.iter().cloned())
}

/// A few of the holders for each platform, those that run the image first.
pub fn candidates(mut holders: Vec<&Holder>, running_on: &BTreeSet<Arc<str>>) -> Vec<Candidate> {
    let runs_it = |holder: &Holder| running_on.contains(&holder.contact.node);
    holders.sort_by_key(|holder| !runs_it(holder));
    let mut chosen: Vec<&Holder> = Vec::new();
    for holder in holders {
        let alike = chosen
            .iter()
            .filter(|other| other.platform() == holder.platform());
        if alike.count() < NODES_PER_PLATFORM {
            chosen.push(holder);
        }
    }
    let candidate = |holder: &Holder| Candidate {
        contact: holder.contact.clone(),
        runs_it: runs_it(holder),
    };
    chosen.into_iter().map(candidate).collect()
}

/// One node's word for what a tag means.
pub struct Vote {
    pub digest: Digest,
    pub runs_it: bool,
}

/// The digest with the most votes. Those of nodes that run the image decide, if there are any, and
/// only they can replace the `stored` digest. That also wins a tie.
pub fn elect(votes: &[Vote], stored: Option<&Digest>) -> Option<Digest> {
    let only_runners_count = stored.is_some() || votes.iter().any(|vote| vote.runs_it);
    let counted: Vec<&Digest> = votes
        .iter()
        .filter(|vote| vote.runs_it || !only_runners_count)
        .map(|vote| &vote.digest)
        .collect();
    let score = |digest: &&Digest| {
        let count = counted.iter().filter(|other| *other == digest).count();
        (count, Some(*digest) == stored)
    };
    let contenders = counted.iter().copied().chain(stored);
    contenders.max_by_key(score).cloned()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn known(status: Value) -> Known {
        let object = json!({"metadata": {}, "spec": {"sourceImage": "app:1"}, "status": status});
        let object: CachedImage = serde_json::from_value(object).unwrap();
        Known::of(&"app:1".parse().unwrap(), None, [&object].into_iter())
    }

    #[test]
    fn what_was_served_comes_before_what_upstream_has_moved_to() {
        let old = Digest::of("old");
        let new = Digest::of("new");
        let known =
            known(json!({"lastServed": {"digest": old.hex()}, "upstreamDigest": new.hex()}));
        assert_eq!(known.digests, [old.clone(), new.clone()]);
        assert_eq!(known.visibility_of(&old), Visibility::Public);
        assert_eq!(known.visibility_of(&new), Visibility::Private);
    }

    #[test]
    fn a_nodes_earlier_word_confirms_nothing_and_only_accepted_logins_count() {
        let access = json!({
            "namespaces": ["shop"],
            "accepted": ["Secret billing/login"],
            "refused": ["Secret intruder/guess"],
        });
        let digest = Digest::of("a");
        let served = json!({"digest": digest.hex(), "unconfirmed": true, "access": access});
        let known = known(json!({"lastServed": served}));
        assert!(known.digests.is_empty());
        assert_eq!(known.public_digest, None);
        assert_eq!(Vec::from_iter(known.namespaces), ["billing", "shop"]);
    }

    #[test]
    fn nodes_that_do_not_run_an_image_cannot_outvote_one_that_does() {
        let elect = |votes: &[(&str, bool)], stored: Option<&str>| {
            let vote = |&(content, runs_it): &(&str, bool)| Vote {
                digest: Digest::of(content),
                runs_it,
            };
            let votes: Vec<_> = votes.iter().map(vote).collect();
            elect(&votes, stored.map(Digest::of).as_ref())
        };
        let a = Some(Digest::of("a"));
        assert_eq!(elect(&[("b", false), ("b", false), ("a", true)], None), a);
        assert_eq!(elect(&[("a", false), ("a", false), ("b", false)], None), a);
        assert_eq!(elect(&[("b", false)], Some("a")), a);
        assert_eq!(elect(&[("a", true), ("b", true)], Some("a")), a);
        assert_eq!(elect(&[("a", true)], Some("b")), a);
        assert_eq!(elect(&[], None), None);
    }
}
