//! A repository's tags.

use std::{borrow::Cow, collections::HashSet};

use kuik_core::{Digest, Reference};
use serde::Deserialize;

use crate::{
    Error, Finding, Remote, attachments::is_answered_with_subject, pages::PageLimits,
    remote::LEAST_BYTES,
};

/// The most tags that a repository may list, repeats included.
pub const MAX_TAGS: usize = 2_000_000;
const MAX_PAGES: usize = 50_000;
/// A registry without pages sends all tags at once, which can take longer than any manifest. So a
/// page has a least rate, as a blob has.
const PAGE_LIMITS: PageLimits = PageLimits {
    list: "tag list",
    bytes: 64 << 20,
    least_bytes: LEAST_BYTES,
};
const MAX_LIST_BYTES: usize = 256 << 20;
/// The largest page that every major registry accepts.
const PAGE_SIZE: usize = 1000;

#[derive(Deserialize)]
struct TagList<'a> {
    /// This may be null, but JSON without it is not a list of tags.
    #[serde(borrow, deserialize_with = "Option::deserialize")]
    tags: Option<Vec<Tag<'a>>>,
}

#[derive(Deserialize)]
struct Tag<'a>(#[serde(borrow)] Cow<'a, str>);

impl Remote {
    /// Like [`Self::find`], but the list of tags settles two answers that can stand for an absent tag.
    /// Artifactory refuses such a tag with 403, and GitLab answers `sha256-<hex>` with the manifest of
    /// that digest.
    ///
    /// A pod's pull must not go by this, since a runtime believes both answers.
    pub async fn find_by_list(&self, reference: &Reference) -> Finding<Digest> {
        let finding = self.find(reference).await;
        let Reference::Tag(tag) = reference else {
            return finding;
        };
        let may_be_absent = match &finding {
            Finding::Present(digest) => is_answered_with_subject(tag, digest),
            Finding::Unknown(error) => error.is_forbidden(),
            Finding::Absent(_) => false,
        };
        if may_be_absent && self.lacks_tag(tag).await {
            return Finding::Absent(Error::NotFound {
                host: self.repo.registry().into(),
                detail: format!(": its list of tags lacks {tag}"),
            });
        }
        finding
    }

    /// Whether the whole list has been read without `wanted`, or the repository does not exist.
    pub(crate) async fn lacks_tag(&self, wanted: &str) -> bool {
        let mut count = 0;
        let mut is_listed = false;
        let note = |tag: &str| {
            count += 1;
            is_listed |= tag == wanted;
        };
        match self.tags(note).await {
            Ok(()) => !is_listed,
            // A 404 for a later page says nothing of the repository.
            Err(Error::NotFound { .. }) => count == 0,
            Err(_) => false,
        }
    }

    /// Passes every tag to `each`, in the registry's order and with its repeats.
    ///
    /// After an error, the tags passed so far are only a part of the list.
    #[tracing::instrument(name = "registry.tags", skip_all, fields(repository = %self.repo))]
    pub async fn tags(&self, mut each: impl FnMut(&str)) -> Result<(), Error> {
        let invalid = |why: &str| Error::Invalid(format!("the tag list of {} {why}", self.repo));
        let first_url = self.url(&format!("tags/list?n={PAGE_SIZE}"))?;
        let mut url = first_url.clone();
        // A server decides how long a link is, so only its hash is kept.
        let mut followed = HashSet::new();
        let mut tag_count = 0;
        let mut byte_count = 0;
        for _ in 0..MAX_PAGES {
            let page = self.page(url, &PAGE_LIMITS).await?;
            let list: TagList = serde_json::from_slice(&page.body).map_err(|error| {
                let line = error.line();
                invalid(&format!("is not a JSON list of tags (at line {line})"))
            })?;
            let tags = list.tags.unwrap_or_default();
            tag_count += tags.len();
            byte_count += page.body.len();
            if tag_count > MAX_TAGS || byte_count > MAX_LIST_BYTES {
                let mebibytes = MAX_LIST_BYTES >> 20;
                return Err(invalid(&format!(
                    "passes the limit of {MAX_TAGS} tags or {mebibytes} MiB"
                )));
            }
            for Tag(tag) in &tags {
                each(tag);
            }

            let is_linked = page.next.is_some();
            let next = match (page.next, tags.last()) {
                (Some(next), _) => next,
                // A group of Nexus cuts the list at the page's size, and sends no link.
                (None, Some(Tag(last))) if tags.len() == PAGE_SIZE => {
                    let mut next = first_url.clone();
                    next.query_pairs_mut().append_pair("last", last);
                    next
                }
                (None, _) => return Ok(()),
            };
            if !followed.insert(Digest::of(next.as_str())) {
                // The registry ignores `last`, so it has no pages.
                if !is_linked {
                    return Ok(());
                }
                return Err(invalid(
                    "never ends: its Link header loops back to a page already read",
                ));
            }
            url = next;
        }
        Err(invalid(&format!("passes the limit of {MAX_PAGES} pages")))
    }
}
