//! The referrers API, which lists the manifests that name another as their subject.

use kuik_core::Digest;
use serde::Deserialize;
use serde_json::Value;

use crate::{Error, MAX_MANIFEST_BYTES, Remote, pages::PageLimits};

const MAX_PAGES: usize = 4;
const PAGE_LIMITS: PageLimits = PageLimits {
    list: "list of referrers",
    bytes: MAX_MANIFEST_BYTES,
    least_bytes: MAX_MANIFEST_BYTES,
};

/// What a registry has said of a manifest's referrers.
#[derive(Clone, Debug, PartialEq)]
pub enum Referrers {
    /// These are the descriptors on the first pages of its list. There may be none.
    Listed(Vec<Value>),
    /// It answered as registries do that lack this API, which is in every way: 404, 403, 500 or a
    /// web page. One that has the API and is broken may answer the same.
    NoApi(Error),
    /// It has failed in a way that may pass.
    Unknown(Error),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Index {
    schema_version: Option<u32>,
    manifests: Option<Vec<Value>>,
}

impl Remote {
    /// Asks for the referrers of `subject`.
    #[tracing::instrument(
        name = "registry.referrers",
        skip_all,
        fields(repository = %self.repo, %subject),
    )]
    pub async fn find_referrers(&self, subject: &Digest) -> Referrers {
        match self.list_referrers(subject).await {
            Ok(descriptors) => Referrers::Listed(descriptors),
            Err(error @ Error::Status { status, .. }) if status == 500 => Referrers::NoApi(error),
            Err(error) if error.is_transient() => Referrers::Unknown(error),
            Err(error) => Referrers::NoApi(error),
        }
    }

    /// The descriptors on the first pages of the list, or `None` from a registry without this API.
    pub async fn referrers(&self, subject: &Digest) -> Result<Option<Vec<Value>>, Error> {
        match self.find_referrers(subject).await {
            Referrers::Listed(descriptors) => Ok(Some(descriptors)),
            Referrers::NoApi(_) => Ok(None),
            Referrers::Unknown(error) => Err(error),
        }
    }

    async fn list_referrers(&self, subject: &Digest) -> Result<Vec<Value>, Error> {
        let mut url = self.url(&format!("referrers/{subject}"))?;
        let mut descriptors = Vec::new();
        for _ in 0..MAX_PAGES {
            let page = self.page(url, &PAGE_LIMITS).await?;
            match serde_json::from_slice::<Index>(&page.body) {
                // Go writes an empty list as null, but any other JSON lacks the version too.
                Ok(index) if index.manifests.is_some() || index.schema_version.is_some() => {
                    descriptors.extend(index.manifests.unwrap_or_default())
                }
                _ => {
                    return Err(Error::Invalid(format!(
                        "the list of referrers from {} is not an index",
                        self.repo.registry()
                    )));
                }
            }
            match page.next {
                Some(next) => url = next,
                None => break,
            }
        }
        Ok(descriptors)
    }
}
