//! The step that asks what the image is, and decides whether the fill may go on with that.

use kuik_core::Digest;
use oci_registry::{Finding, Manifest, Remote};
use withdrawals::refuse_withdrawn;

use super::Fill;
use crate::fill::{FillError, Priority, manifests::Manifests, rejection::Rejection};

impl Fill<'_> {
    /// What the image's name stands for now. The answer is noted if it is that of the image's own
    /// repository.
    pub(super) async fn root(&mut self, source: &Manifests<'_>) -> Result<Manifest, FillError> {
        let mut shown = None;
        let root = self.ask_for_root(source, &mut shown).await;
        if source.remote.repo() == self.order.image.repo() {
            self.finding = match &root {
                Err(FillError::Upstream { cause, .. }) => Some(Err(cause.clone()).into()),
                Err(FillError::QuotaLow(_)) => None,
                Ok(_) | Err(_) => shown.map(Finding::Present),
            };
        }
        root
    }

    /// `shown` is given the digest that upstream has named, also if that is then refused.
    async fn ask_for_root(
        &self,
        source: &Manifests<'_>,
        shown: &mut Option<Digest>,
    ) -> Result<Manifest, FillError> {
        let remote = &source.remote;
        let mut known = None;
        if self.is_head_of_use(remote)
            && let Some(digest) = source.root_digest().await?
        {
            *shown = Some(digest.clone());
            self.screen(&digest, remote).await?;
            self.repeat_rejection(&digest).await?;
            known = source.known(&digest).await;
        }
        let root = match known {
            Some(root) => root,
            None => {
                self.check_quota(remote)?;
                remote.manifest(&self.order.image.reference()).await?
            }
        };
        if shown.replace(root.digest.clone()).as_ref() != Some(&root.digest) {
            self.screen(&root.digest, remote).await?;
        }
        refuse_withdrawn(self.withdrawals().of_manifest(&root))?;
        Ok(root)
    }

    /// A HEAD is not metered. It may spare the GET, and it tells the quota.
    fn is_head_of_use(&self, remote: &Remote) -> bool {
        let has_quota = self.health_of(remote.repo()).quota.is_some();
        self.store.index.has_repo(self.order.image.repo())
            || self.order.may_be_refused
            || self.rejection.is_some()
            || (has_quota && self.control.priority() == Priority::Routine)
    }

    /// Fails if the name must not come to stand for `digest`.
    async fn screen(&self, digest: &Digest, remote: &Remote) -> Result<(), FillError> {
        refuse_withdrawn(self.withdrawals().of_digest(digest))?;
        match &self.order.tag_hold {
            Some(hold) => hold.check(digest, remote).await,
            None => Ok(()),
        }
    }

    /// Fails if `digest` could not be stored before, and still cannot.
    async fn repeat_rejection(&self, digest: &Digest) -> Result<(), FillError> {
        let earlier = self.rejection.as_deref();
        match earlier.filter(|earlier| earlier.root() == digest) {
            Some(Rejection::Unusable { error, .. }) => Err(error.clone()),
            Some(Rejection::NoRoom(record)) => self.filler.capacity.check_room_for(record).await,
            None => Ok(()),
        }
    }

    fn check_quota(&self, remote: &Remote) -> Result<(), FillError> {
        let Some(quota) = remote.quota() else {
            return Ok(());
        };
        let spare = match self.control.priority() {
            Priority::Routine => quota.above_reserve(),
            Priority::Urgent if quota.remaining > 0 => quota.remaining,
            // The registry has the last word on a quota that seems to be spent.
            Priority::Urgent | Priority::Requested => return Ok(()),
        };
        let shares = &self.filler.quota_shares;
        let registry = remote.repo().registry();
        if shares.may_spend(registry, &self.order.namespaces, quota, spare) {
            return Ok(());
        }
        Err(FillError::QuotaLow(quota))
    }
}
