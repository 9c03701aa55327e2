//! The steps of one fill: from the image's own repository, an equivalent one, or else nodes.

mod attach;
mod from_equivalents;
mod from_nodes;
mod refetch;
mod root;

use std::{sync::Arc, time::Duration};

use controller_kit::{KeyedSemaphore, Permit};
use futures::{FutureExt, StreamExt, TryStreamExt, stream::BoxStream};
use kuik_core::{
    Digest, Repo,
    record::{Record, Visibility},
};
use oci_registry::{Finding, RegistryHealth, Remote};
use withdrawals::{Withdrawals, refuse_withdrawn};

use super::{
    FillError, Filler, Progress, attached,
    jobs::{JobControl, Resolution},
    manifests::Manifests,
    order::Order,
    rejection::Rejection,
    resolve::{Resolved, resolve},
};
use crate::{
    credentials::{Recheck, Upstream},
    store::{GcLease, PinnedImage, Role, Store},
};

const MANIFESTS_AT_ONCE: usize = 4;
/// A fill downloads this many blobs at once whatever the other fills do.
const OWN_CONNECTIONS: usize = 4;
/// It downloads this many if a node waits for it, or if its registry has connections to spare.
const MOST_BLOBS_AT_ONCE: usize = 16;
/// How long a registry may stay silent when there is another to turn to, or only about attachments.
const SHORT_STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// One fill, while it runs.
pub struct Fill<'a> {
    filler: &'a Filler,
    store: &'a Store,
    order: &'a Order,
    control: &'a JobControl,
    connections: KeyedSemaphore<()>,
    /// A lease for every record that it has begun to store.
    leases: Vec<GcLease>,
    /// What the image's own repository has said of the image.
    pub finding: Option<Finding<Digest>>,
    /// The content that this fill could not store, or else the last one with the same order.
    pub rejection: Option<Arc<Rejection>>,
}

/// A fill that has all its content in the store.
pub struct Fetched {
    /// The image to serve from now on. It is the stored one if nothing has changed.
    image: Arc<PinnedImage>,
    /// What went wrong without keeping the image from being served.
    flaw: Option<FillError>,
}

impl<'a> Fill<'a> {
    pub fn new(filler: &'a Filler, order: &'a Order, control: &'a JobControl) -> Self {
        let last = filler.jobs.status(&order.image).last;
        let with_same_order = last.filter(|last| last.inputs == order.inputs());
        Self {
            filler,
            store: &filler.store,
            order,
            control,
            connections: KeyedSemaphore::new(OWN_CONNECTIONS),
            leases: Vec::new(),
            finding: None,
            rejection: with_same_order.and_then(|last| last.rejection),
        }
    }

    /// Brings all of the image's content into the store. This may be cancelled at any point.
    pub async fn fetch(&mut self) -> Result<Fetched, FillError> {
        refuse_withdrawn(self.withdrawals().of_name(&self.order.image))?;
        let upstream = self.upstream(self.order.image.repo()).await;
        self.store.catch_up_on(&self.order.image).await?;
        if self.order.checks_content {
            self.filler.verifier.check_image(&self.order.image).await?;
        }
        if let Err(error) = self.refetch(&upstream.remote).await {
            tracing::debug!(%error, "the stored copy cannot be mended");
        }

        // A stored copy is better than an equivalent.
        let outcome = if self.order.equivalents.is_empty() || self.complete_copy().is_some() {
            self.fetch_from(&upstream, None).await
        } else {
            Box::pin(self.fetch_from_any(&upstream)).await
        };
        let order = self.order;
        let outcome = outcome.map_err(|error| error.with_advice(&upstream.problems));
        match (outcome, &order.nodes) {
            // Another replica may have stored upstream's copy since the order was written.
            (Err(error @ FillError::Upstream { .. }), Some(nodes))
                if !self.store.has_registrys_copy(&order.image) =>
            {
                Box::pin(self.fetch_from_nodes(nodes, &upstream.remote, error)).await
            }
            (outcome, _) => outcome,
        }
    }

    /// Commits what [`Self::fetch`] has brought, or keeps it a while for the next attempt. Returns
    /// what came of the fill, and what went wrong in it.
    pub async fn finish(
        self,
        fetched: Result<Fetched, FillError>,
    ) -> (Progress, Option<FillError>) {
        let error = match fetched {
            Ok(Fetched { image, flaw }) => {
                let mut leases = self.leases.iter();
                // The stored copy is current, so nothing was begun for it.
                let Some(lease) = leases.find(|lease| Arc::ptr_eq(&lease.pinned, &image)) else {
                    return (Progress::NothingStored, flaw);
                };
                match self.commit(lease).await {
                    Ok(()) => return (Progress::Stored, flaw),
                    Err(error) => error,
                }
            }
            Err(error) => error,
        };

        for lease in self.leases {
            self.store.keep_for_grace_period(lease);
        }
        self.control.publish(Resolution::Failed(error.clone()));
        if matches!(error, FillError::Store(_)) {
            self.store.request_rescan();
        }
        (Progress::NothingStored, Some(error))
    }

    async fn commit(&self, lease: &GcLease) -> Result<(), FillError> {
        self.stop_if_deleted().await?;
        self.filler.capacity.commit(lease).await
    }

    /// The leader calls off only its own fills, and only those that have begun. Any other must not
    /// store again what has just been deleted.
    async fn stop_if_deleted(&self) -> Result<(), FillError> {
        let image = &self.order.image;
        if self.filler.planner.demand.needs_image(image) {
            return Ok(());
        }
        self.store.catch_up_on(image).await?;
        // Nothing in the cluster names the manifest of a platform that a node has found in an index.
        let is_in_index = image.digest().is_some_and(|digest| {
            let index = self.store.index.find(image.repo(), Role::Skipped, digest);
            index.is_some()
        });
        if is_in_index || self.store.image(image).is_some() {
            return Ok(());
        }
        Err(FillError::Cancelled)
    }

    async fn upstream(&self, repo: &Repo) -> Upstream {
        let credentials = &self.filler.credentials;
        let upstream = credentials.of_users(&self.order.image, repo).await;
        match &self.order.shown_login {
            // A login goes to no other registry than the one that it was meant for.
            Some(login) if repo == self.order.image.repo() => {
                credentials.with_first_login(upstream, login.clone())
            }
            _ => upstream,
        }
    }

    /// The stored image, if it lacks neither a platform nor any content.
    fn complete_copy(&self) -> Option<Arc<PinnedImage>> {
        let stored = self.store.image(&self.order.image)?;
        let is_complete = stored.covers(&self.order.platforms) && self.store.is_intact(&stored);
        is_complete.then_some(stored)
    }

    async fn fetch_from(
        &mut self,
        upstream: &Upstream,
        expected: Option<&Digest>,
    ) -> Result<Fetched, FillError> {
        let remote = &upstream.remote;
        let stored = self.store.image(&self.order.image);
        let stored_record = stored.as_ref().map(|stored| stored.record());

        let source = Manifests::new(self.store, &self.order.image, remote.clone());
        let quota_lock = self.lock_quota(remote.repo()).await;
        let quota_before = remote.quota();
        let root = self.root(&source).await?;
        if expected.is_some_and(|expected| *expected != root.digest) {
            return Err(FillError::OtherContent(root.digest));
        }
        let root_digest = root.digest.clone();
        let resolving = resolve(&source, root, self.order, stored_record).await;
        let mut resolved = resolving.inspect_err(|error| {
            self.rejection = Rejection::of_content(&root_digest, error).map(Arc::new);
        })?;
        if let (Some(before), Some(after)) = (quota_before, remote.quota()) {
            let registry = remote.repo().registry();
            let shares = &self.filler.quota_shares;
            shares.note(registry, &self.order.namespaces, before, after);
        }
        drop(quota_lock);
        resolved.record.visibility = upstream.visibility(&resolved.record, stored_record).await?;

        let current = self
            .complete_copy()
            .filter(|stored| is_same_image(stored, &resolved.record));
        let image = match &current {
            Some(current) => current.clone(),
            None => {
                let beginning = self.begin(resolved.clone(), Some(remote)).await;
                beginning.inspect_err(|error| {
                    self.rejection = Rejection::of_room(&resolved.record, error).map(Arc::new);
                })?
            }
        };
        if image.visibility == Visibility::Private {
            let grants = &self.filler.credentials.grants;
            upstream.grant_accepted_login(grants, &image).await;
        }
        self.announce(&image, remote);

        let source = Manifests::new(
            self.store,
            &self.order.image,
            remote.clone().with_stall_timeout(SHORT_STALL_TIMEOUT),
        );
        let earlier = stored_record
            .map(|stored| stored.attached.clone())
            .unwrap_or_default();
        let download = async {
            match current {
                Some(_) => Ok(()),
                None => self.download(&image, remote).await,
            }
        };
        // A login that was accepted for the old content may have been revoked before the new came.
        let recheck = match current {
            Some(_) => Recheck::NewLogins,
            None => Recheck::AllLogins,
        };
        // Only a failed download ends the other two.
        let ((), discovery, ()) = tokio::try_join!(
            download,
            attached::discover(&source, &resolved.record, &earlier).map(Ok),
            self.check_credentials(upstream, &image, recheck).map(Ok),
        )?;

        let attaching = Box::pin(self.attach(&source, resolved, discovery, &earlier)).await;
        let as_flaw = |error| FillError::Attachments(Box::new(error));
        match attaching {
            Ok(Fetched { image, flaw }) => Ok(Fetched {
                image,
                flaw: flaw.map(as_flaw),
            }),
            // To commit the bare image would take its signatures from the nodes.
            Err(error) if stored_record.is_some_and(|old| loses_attachments(old, &image)) => {
                Err(error)
            }
            Err(error) => Ok(Fetched {
                image,
                flaw: Some(as_flaw(error)),
            }),
        }
    }

    fn withdrawals(&self) -> &Withdrawals {
        &self.filler.planner.demand.withdrawals
    }

    fn health_of(&self, repo: &Repo) -> RegistryHealth {
        self.filler.credentials.registry.health(repo.registry())
    }

    async fn lock_quota(&self, repo: &Repo) -> Option<Permit> {
        let health = self.health_of(repo);
        let lock = self.filler.background.lock_quota(repo.registry(), &health);
        self.control.unless_urgent(lock).await?
    }

    /// Reserves room for an image, keeps it from collection, and stores its manifests. `remote` is
    /// where its blobs will come from, unless that is nodes.
    async fn begin(
        &mut self,
        resolved: Resolved,
        remote: Option<&Remote>,
    ) -> Result<Arc<PinnedImage>, FillError> {
        let store = self.store;
        let pinned = store.index.pin(resolved.record);
        let has_every_blob = async {
            if let Some(remote) = remote {
                for digest in pinned.blobs.keys() {
                    remote.blob_size(digest).await?;
                }
            }
            Ok(())
        };
        self.filler
            .capacity
            .reserve_room_for(&pinned, has_every_blob)
            .await?;
        self.leases.push(store.lease(pinned.clone()).await?);

        let put = |(digest, bytes)| async move { store.put(&digest, bytes).await };
        futures::stream::iter(resolved.manifests)
            .map(Ok)
            .try_for_each_concurrent(MANIFESTS_AT_ONCE, put)
            .await?;
        Ok(pinned)
    }

    /// From here on, nodes are served while the blobs arrive.
    fn announce(&self, pinned: &Arc<PinnedImage>, remote: &Remote) {
        self.control.publish(Resolution::Resolved {
            pinned: pinned.clone(),
            remote: remote.clone(),
        });
        self.filler.report(&self.order.image, Progress::Resolved);
    }

    async fn download(&self, pinned: &PinnedImage, remote: &Remote) -> Result<(), FillError> {
        self.downloads(pinned, remote).try_collect().await
    }

    /// How the download of each blob ends.
    fn downloads<'s>(
        &'s self,
        pinned: &'s PinnedImage,
        remote: &'s Remote,
    ) -> BoxStream<'s, Result<(), FillError>> {
        let digests: Vec<Digest> = pinned.blobs.keys().cloned().collect();
        let downloads = &self.filler.downloads;
        let ensure = move |digest| async move {
            let connection = self.connection_to(remote.repo().registry());
            let _connection = self.control.unless_urgent(connection).await;
            let priority = self.control.priority();
            downloads.ensure(pinned, remote, &digest, priority).await
        };
        futures::stream::iter(digests)
            .map(ensure)
            .buffer_unordered(MOST_BLOBS_AT_ONCE)
            .boxed()
    }

    /// Waits for one of the fill's own connections, or for a spare one.
    async fn connection_to(&self, registry: &str) -> Permit {
        tokio::select! {
            biased;
            own = self.connections.acquire(()) => own,
            spare = self.filler.downloads.spare.for_blob(registry) => spare,
        }
    }

    /// This is done before the image shows as Ready, since an outage may come right after. A
    /// failure is only logged, because the leader tries again.
    async fn check_credentials(&self, upstream: &Upstream, record: &Record, recheck: Recheck) {
        if record.visibility == Visibility::Public {
            return;
        }
        let check = upstream.check_credentials(&self.filler.credentials.grants, record, recheck);
        if let Err(error) = check.await {
            tracing::warn!(%error, "not every credential could be checked");
        }
    }
}

/// Whether two records are of the same content, from the same place, for the same nodes. Their
/// attachments may differ.
fn is_same_image(stored: &Record, new: &Record) -> bool {
    stored.root == new.root
        && stored.source == new.source
        && stored.node_copy == new.node_copy
        && stored.visibility == new.visibility
}

/// Whether `new` is the same content as `stored`, but without the attachments that it has.
fn loses_attachments(stored: &Record, new: &Record) -> bool {
    let has_attachments = |record: &Record| record.attached.roots().next().is_some();
    stored.root == new.root && has_attachments(stored) && !has_attachments(new)
}
