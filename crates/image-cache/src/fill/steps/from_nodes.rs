//! Turns to the nodes that hold an image, once upstream has failed to supply it.
//!
//! Nothing is announced until every blob is stored. Pulls that come meanwhile get the blobs from
//! the nodes themselves.

use std::{io, sync::Arc, time::Duration};

use futures::future::join_all;
use kuik_core::{Digest, record::NodeCopy};
use oci_registry::{Manifest, Remote};
use tokio::time::timeout;

use super::{Fetched, Fill};
use crate::{
    fill::{FillError, order::NodeOrder, resolve::Resolved},
    peers::{
        self, Described, Pace, Paced, Peer,
        cache::fill_plan::{self, Vote},
    },
    store::PinnedImage,
};

const REPLY_DEADLINE: Duration = Duration::from_secs(10);

/// The nodes that have the content which is to be stored.
struct Sources {
    root: Manifest,
    /// The one that has sent `root` is first.
    peers: Vec<Peer>,
}

impl Fill<'_> {
    /// `error` is upstream's. It stays on the status, so that upstream is asked again.
    pub(super) async fn fetch_from_nodes(
        &mut self,
        order: &NodeOrder,
        upstream: &Remote,
        error: FillError,
    ) -> Result<Fetched, FillError> {
        match self.copy_from_nodes(order).await {
            Ok(image) => {
                self.announce(&image, upstream);
                Ok(Fetched {
                    image,
                    flaw: Some(error),
                })
            }
            Err(FillError::Nodes(why)) => {
                tracing::warn!("no node can stand in: {why}");
                Err(error)
            }
            Err(other) => Err(other),
        }
    }

    async fn copy_from_nodes(&mut self, order: &NodeOrder) -> Result<Arc<PinnedImage>, FillError> {
        let stored = self.store.image(&self.order.image);
        let stored = stored.filter(|stored| self.store.is_intact(stored));
        let sources = self.find_sources(order, stored.as_deref()).await;
        let Some(Sources { root, peers }) = sources else {
            return Err(FillError::Nodes("none has sent its manifest".into()));
        };

        // The nodes that brought one platform may have left, so what is stored is used again.
        let earlier = stored.filter(|stored| stored.root == root.digest);
        let node = match earlier.as_ref().and_then(|copy| copy.node_copy.as_ref()) {
            Some(copy) => copy.node.clone(),
            None => peers.first().ok_or(FillError::Cancelled)?.node.to_string(),
        };
        let Described {
            mut record,
            manifests,
        } = self.describe(root, &peers, earlier.as_deref()).await?;
        record.visibility = order.known.visibility_of(&record.root);
        record.node_copy = Some(Box::new(NodeCopy {
            node,
            namespaces: order.known.namespaces.clone(),
            is_confirmed: !order.known.digests.is_empty(),
        }));
        if let Some(earlier) = &earlier
            && earlier.manifests == record.manifests
            && earlier.node_copy == record.node_copy
        {
            return Ok(earlier.clone());
        }

        let resolved = Resolved {
            record,
            manifests,
            build_attestations: Vec::new(),
        };
        let pinned = self.begin(resolved, None).await?;
        for (digest, size) in &pinned.blobs {
            if !earlier.as_ref().is_some_and(|copy| copy.needs(digest)) {
                self.blob_from_any(&peers, digest, *size).await?;
            }
            pinned.prove(digest);
        }
        Ok(pinned)
    }

    async fn find_sources(
        &self,
        order: &NodeOrder,
        stored: Option<&PinnedImage>,
    ) -> Option<Sources> {
        let image = &self.order.image;
        let mut peers = Vec::new();
        for candidate in &order.candidates {
            let contact = candidate.contact.clone();
            peers.push(Peer::new(contact, order.identity.clone(), None));
        }
        if order.known.digests.is_empty() {
            return self.hold_vote(order, peers, stored).await;
        }
        for digest in &order.known.digests {
            let found = peers::manifest_from_any(&peers, image.repo(), digest).await;
            if let Some((position, root)) = found {
                peers.rotate_left(position);
                return Some(Sources { root, peers });
            }
        }
        None
    }

    /// Asks each node what the tag means.
    async fn hold_vote(
        &self,
        order: &NodeOrder,
        peers: Vec<Peer>,
        stored: Option<&PinnedImage>,
    ) -> Option<Sources> {
        let image = &self.order.image;
        let tag = image.reference();
        let mut questions = Vec::new();
        for peer in &peers {
            questions.push(timeout(REPLY_DEADLINE, peer.manifest(image.repo(), &tag)));
        }
        let answers = join_all(questions).await;

        let mut votes = Vec::new();
        let mut voters = Vec::new();
        for ((peer, candidate), answer) in peers.into_iter().zip(&order.candidates).zip(answers) {
            if let Ok(Ok(manifest)) = answer {
                votes.push(Vote {
                    digest: manifest.digest.clone(),
                    runs_it: candidate.runs_it,
                });
                voters.push((peer, manifest));
            }
        }
        let winner = fill_plan::elect(&votes, stored.map(|stored| &stored.root))?;
        voters.retain(|(_, manifest)| manifest.digest == winner);
        let (peers, mut manifests): (Vec<_>, Vec<_>) = voters.into_iter().unzip();
        let root = match manifests.pop() {
            Some(root) => root,
            None => self.stored_manifest(&winner).await?,
        };
        Some(Sources { root, peers })
    }

    async fn describe(
        &self,
        root: Manifest,
        peers: &[Peer],
        earlier: Option<&PinnedImage>,
    ) -> Result<Described, FillError> {
        let image = &self.order.image;
        let fetch = |digest: Digest| async move {
            if earlier.is_some_and(|earlier| earlier.needs(&digest)) {
                return self.stored_manifest(&digest).await;
            }
            let (_, manifest) = peers::manifest_from_any(peers, image.repo(), &digest).await?;
            Some(manifest)
        };
        let described = peers::describe(image, root, &self.order.platforms, fetch).await?;
        if described.record.blobs.is_empty() {
            let why = "none has it for a platform that is cached";
            return Err(FillError::Nodes(why.into()));
        }
        Ok(described)
    }

    /// A store that fails here only costs a request to a node.
    async fn stored_manifest(&self, digest: &Digest) -> Option<Manifest> {
        let warn = |error: &_| tracing::warn!(%error, "cannot read {digest} from the store");
        let bytes = self.store.manifest(digest).await.inspect_err(warn).ok()??;
        Manifest::parse(digest.clone(), None, bytes).ok()
    }

    /// A blob is fetched even if the store has it for another image. A manifest can name anyone's
    /// layer, so the node must show that it has the bytes.
    async fn blob_from_any(
        &self,
        peers: &[Peer],
        digest: &Digest,
        size: u64,
    ) -> Result<(), FillError> {
        let mut last_failure = FillError::Nodes(format!("none has {digest}"));
        for pace in [Pace::WITH_FALLBACK, Pace::PATIENT] {
            for peer in peers {
                match self.blob_from(peer, digest, size, pace).await {
                    Err(failure @ FillError::Nodes(_)) => last_failure = failure,
                    outcome => return outcome,
                }
            }
        }
        Err(last_failure)
    }

    async fn blob_from(
        &self,
        peer: &Peer,
        digest: &Digest,
        size: u64,
        pace: Pace,
    ) -> Result<(), FillError> {
        let failed = |why: String| FillError::Nodes(format!("{digest} from {}: {why}", peer.node));
        let broke = |error: io::Error| failed(error.to_string());
        let asking = peer.blob(self.order.image.repo(), digest, 0);
        let reply = match timeout(REPLY_DEADLINE, asking).await {
            Ok(Ok(reply)) if reply.length() == Some(size) => reply,
            Ok(Ok(_)) => return Err(failed("it has another size".into())),
            Ok(Err(failure)) => return Err(failed(failure.to_string())),
            Err(elapsed) => return Err(broke(elapsed.into())),
        };

        let mut body = Paced::new(reply.into_stream(), pace);
        let mut incoming = self.store.begin(size).await?;
        let mut hasher = digest.hasher();
        let mut received = 0;
        while received < size {
            let chunk = body.chunk().await.map_err(broke)?;
            received += chunk.len() as u64;
            hasher.update(&chunk);
            incoming.write(chunk).await?;
        }
        if hasher.finish() != *digest {
            return Err(failed("it sent other content".into()));
        }
        self.filler.counters.node_bytes.inc_by(size);
        Ok(self.store.keep(digest, incoming).await?)
    }
}
