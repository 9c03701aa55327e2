//! Asks a registry what is attached to an image: cosign's tags, and OCI referrers.
//!
//! Tags are probed by HEAD, which is not metered. What was known before is dropped only when the
//! registry clearly says that it is gone.

use std::collections::{BTreeMap, HashSet};

use futures::{StreamExt, future::join_all};
use kuik_core::{
    Digest, Reference,
    record::{Attached, TAG_SUFFIXES},
};
use serde_json::Value;

use crate::{Error, Finding, Manifest, Referrers, Remote, signatures::may_be_signature};

/// This many of an image's manifests are asked about, its root first.
const MAX_SUBJECTS: usize = 32;
/// This many referrers of each are taken.
pub const MAX_REFERRERS: usize = 64;
const MAX_DESCRIPTOR_BYTES: usize = 8 << 10;
const SUBJECTS_AT_ONCE: usize = 2;
const NOTARY_SIGNATURE: &str = "application/vnd.cncf.notary.signature";

/// What is attached to an image, as far as is known.
#[derive(Default)]
pub struct Discovery {
    /// What was found, and what was known before where nothing was settled.
    pub attached: Attached,
    /// The error of a look-up that has settled nothing.
    pub unsettled: Option<Error>,
}

/// Gives the manifests of one repository. A caller that has some at hand can spare their GETs.
pub trait ManifestSource: Sync {
    /// The repository.
    fn remote(&self) -> &Remote;

    /// One of its manifests.
    fn get(&self, digest: &Digest) -> impl Future<Output = Result<Manifest, Error>> + Send;
}

impl ManifestSource for Remote {
    fn remote(&self) -> &Remote {
        self
    }

    async fn get(&self, digest: &Digest) -> Result<Manifest, Error> {
        self.manifest(&Reference::Digest(digest.clone())).await
    }
}

impl Discovery {
    fn of_referrers(subject: &Digest, descriptors: Vec<Value>) -> Self {
        let mut found = Self::default();
        let listed = descriptors.len();
        let descriptors = within_limits(descriptors);
        if listed > descriptors.len() {
            let left_out = listed - descriptors.len();
            found.attached.left_out.insert(subject.clone(), left_out);
        }
        if !descriptors.is_empty() {
            found
                .attached
                .referrers
                .insert(subject.clone(), descriptors);
        }
        found
    }

    fn merge(&mut self, other: Self) {
        self.attached.tags.extend(other.attached.tags);
        self.attached.referrers.extend(other.attached.referrers);
        self.attached.left_out.extend(other.attached.left_out);
        self.unsettled = self.unsettled.take().or(other.unsettled);
    }
}

/// What is attached to any of an image's `manifests`, which include its `root`. `earlier` is what
/// was known before.
pub async fn discover(
    source: &impl ManifestSource,
    root: &Digest,
    manifests: &[Digest],
    earlier: &Attached,
) -> Discovery {
    let search = Search {
        source,
        root,
        manifests,
        earlier,
    };
    let discovery = search.run().await;
    if !search.drops_any(&discovery.attached) {
        return discovery;
    }

    // A registry in trouble can answer 404 for everything. So a loss counts only if the image is
    // still there, and the attachment is still missing after that.
    match source.remote().find(&Reference::Digest(root.clone())).await {
        Finding::Present(_) => search.run().await,
        Finding::Absent(error) | Finding::Unknown(error) => Discovery {
            attached: search.earlier_of_subjects(),
            unsettled: Some(error),
        },
    }
}

/// The tags under which something is attached to `subject` itself. This sends only HEADs, and so
/// tells cheaply whether a signature has come or gone.
pub async fn tags_of(remote: &Remote, subject: &Digest) -> Result<BTreeMap<String, Digest>, Error> {
    let search = Search {
        source: remote,
        root: subject,
        manifests: std::slice::from_ref(subject),
        earlier: &Attached::default(),
    };
    let mut tags = BTreeMap::new();
    for suffix in TAG_SUFFIXES {
        let found = search.under_tag(Attached::tag(subject, suffix)).await;
        if let Some(error) = found.unsettled {
            return Err(error);
        }
        tags.extend(found.attached.tags);
    }
    Ok(tags)
}

struct Search<'a, S> {
    source: &'a S,
    root: &'a Digest,
    manifests: &'a [Digest],
    earlier: &'a Attached,
}

impl<S: ManifestSource> Search<'_, S> {
    fn subjects(&self) -> Vec<&Digest> {
        let root = self.root;
        let children = self.manifests.iter().filter(|digest| *digest != root);
        [root]
            .into_iter()
            .chain(children)
            .take(MAX_SUBJECTS)
            .collect()
    }

    /// The earlier attachments, less those of manifests that the image no longer has.
    fn earlier_of_subjects(&self) -> Attached {
        let subjects: Vec<Digest> = self.subjects().into_iter().cloned().collect();
        self.earlier.only_of(&subjects)
    }

    fn drops_any(&self, found: &Attached) -> bool {
        let roots: HashSet<_> = found.roots().collect();
        self.earlier_of_subjects()
            .roots()
            .any(|root| !roots.contains(&root))
    }

    async fn run(&self) -> Discovery {
        let lookups: Vec<_> = self
            .subjects()
            .into_iter()
            .map(|subject| self.of_subject(subject))
            .collect();
        let mut lookups = futures::stream::iter(lookups).buffer_unordered(SUBJECTS_AT_ONCE);

        let mut all = Discovery::default();
        while let Some(found) = lookups.next().await {
            all.merge(found);
        }
        all
    }

    async fn of_subject(&self, subject: &Digest) -> Discovery {
        let cosign_tags = TAG_SUFFIXES
            .into_iter()
            .filter(|suffix| !suffix.is_empty())
            .map(|suffix| self.under_tag(Attached::tag(subject, suffix)));
        let (mut all, tagged) = tokio::join!(self.referrers(subject), join_all(cosign_tags));
        for found in tagged {
            all.merge(found);
        }
        all
    }

    async fn under_tag(&self, tag: String) -> Discovery {
        let mut found = Discovery::default();
        let earlier = self.earlier.tags.get(&tag);
        let digest = match self
            .source
            .remote()
            .find(&Reference::Tag(tag.as_str().into()))
            .await
        {
            // An image is not attached to itself, whatever its registry answers for such a tag.
            Finding::Present(digest) if self.manifests.contains(&digest) => None,
            Finding::Present(digest) => Some(digest),
            Finding::Absent(_) => None,
            Finding::Unknown(error) => {
                // Some registries refuse every tag that they lack. To try again would not help.
                if !error.is_refusal() || earlier.is_some() {
                    found.unsettled = Some(error);
                }
                earlier.cloned()
            }
        };
        found
            .attached
            .tags
            .extend(digest.map(|digest| (tag, digest)));
        found
    }

    async fn referrers(&self, subject: &Digest) -> Discovery {
        let error = match self.source.remote().find_referrers(subject).await {
            Referrers::Listed(descriptors) => return Discovery::of_referrers(subject, descriptors),
            Referrers::NoApi(error) => {
                let found = self.referrers_under_tag(subject).await;
                if self.can_replace_earlier(subject, &found) {
                    return found;
                }
                error
            }
            Referrers::Unknown(error) => error,
        };

        let mut kept = Discovery::of_referrers(subject, self.earlier_referrers(subject));
        let list_tag = list_tag(subject);
        if let Some(list) = self.earlier.tags.get(&list_tag) {
            kept.attached.tags.insert(list_tag, list.clone());
        }
        if let Some(left_out) = self.earlier.left_out.get(subject) {
            kept.attached.left_out.insert(subject.clone(), *left_out);
        }
        kept.unsettled = Some(error);
        kept
    }

    async fn referrers_under_tag(&self, subject: &Digest) -> Discovery {
        let list_tag = list_tag(subject);
        let mut found = self.under_tag(list_tag.clone()).await;
        let Some(list) = found.attached.tags.get(&list_tag) else {
            return found;
        };
        let descriptors = match self.source.get(list).await {
            Ok(index) => descriptors_in(&index),
            Err(error) => {
                found.unsettled = Some(error);
                self.earlier_referrers(subject)
            }
        };
        found.merge(Discovery::of_referrers(subject, descriptors));
        found
    }

    /// Whether what was found under the list's tag may take the place of the earlier referrers.
    ///
    /// Referrers that were stored without their list may be those of an API that is failing now.
    /// They may also be from a list that could not be stored whole, and then it still names them.
    fn can_replace_earlier(&self, subject: &Digest, found: &Discovery) -> bool {
        let earlier = self.earlier_referrers(subject);
        if earlier.is_empty() || self.earlier.tags.contains_key(&list_tag(subject)) {
            return true;
        }
        let listed: HashSet<Digest> = found.attached.roots().collect();
        let mut digests = earlier.iter().filter_map(Attached::digest);
        found.unsettled.is_none() && digests.all(|digest| listed.contains(&digest))
    }

    fn earlier_referrers(&self, subject: &Digest) -> Vec<Value> {
        let descriptors = self.earlier.referrers.get(subject);
        descriptors.cloned().unwrap_or_default()
    }
}

/// The descriptors in an index, with every field that its registry has given them.
pub(crate) fn descriptors_in(index: &Manifest) -> Vec<Value> {
    // A manifest has been parsed once already, so it is JSON.
    let json: Value = serde_json::from_slice(&index.bytes).unwrap_or_default();
    json["manifests"].as_array().cloned().unwrap_or_default()
}

/// On a registry without the referrers API, the tag without a suffix holds their list.
pub fn list_tag(subject: &Digest) -> String {
    Attached::tag(subject, "")
}

/// Whether a registry has answered the tag of a list with the image that the list is about. GitLab
/// does, since it takes such a tag for the digest that it spells. Whoever deleted what it has answered
/// would delete the image.
pub fn is_answered_with_subject(tag: &str, answer: &Digest) -> bool {
    tag == list_tag(answer)
}

fn within_limits(mut descriptors: Vec<Value>) -> Vec<Value> {
    descriptors.retain(|descriptor| {
        Attached::digest(descriptor).is_some()
            && descriptor.to_string().len() <= MAX_DESCRIPTOR_BYTES
    });
    // Without its signature an image may not be admitted, so those are the last to be left out.
    let is_signature = |descriptor: &Value| {
        may_be_signature(descriptor) || descriptor["artifactType"] == NOTARY_SIGNATURE
    };
    descriptors.sort_by_key(|descriptor| !is_signature(descriptor));
    descriptors.truncate(MAX_REFERRERS);
    descriptors.sort_by_cached_key(Attached::digest);
    descriptors
}
