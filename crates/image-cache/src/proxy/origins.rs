//! Counts where the layers of this node come from.

use controller_kit::metrics::{Counter, Labelled, Metrics};
use kuik_core::{Digest, Reference, api::peer::BytesBySource};
use oci_serve::{Answer, Pull, Source};

/// Clones count together.
#[derive(Clone)]
pub struct Origins {
    pub cache: Counter,
    pub peers: Counter,
    pub upstream: Counter,
}

impl Origins {
    pub fn new(metrics: &Metrics) -> Self {
        let family: Labelled<Counter, 1> = metrics.add(
            "kuik_image_cache_proxy_bytes",
            "Bytes of blobs that came to this node, by source: cache, peers or upstream",
        );
        let counter = |source: &str| family.get_or_create(&[("source", source.into())]).clone();
        Self {
            cache: counter("cache"),
            peers: counter("peers"),
            upstream: counter("upstream"),
        }
    }

    pub fn totals(&self) -> BytesBySource {
        BytesBySource {
            cache: self.cache.get(),
            peers: self.peers.get(),
            upstream: self.upstream.get(),
        }
    }
}

/// A source whose blobs are counted.
pub struct Counted<S> {
    pub source: S,
    pub bytes: Counter,
}

impl<S: Source> Source for Counted<S> {
    fn manifest(&self, pull: &Pull, reference: &Reference) -> impl Future<Output = Answer> + Send {
        self.source.manifest(pull, reference)
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        let reply = self.source.blob(pull, digest).await?;
        if pull.is_head() {
            return Ok(reply);
        }
        let bytes = self.bytes.clone();
        Ok(reply.counted(move |count| {
            bytes.inc_by(count);
        }))
    }

    fn referrers(
        &self,
        pull: &Pull,
        subject: &Digest,
        artifact_type: Option<&str>,
    ) -> impl Future<Output = Answer> + Send {
        self.source.referrers(pull, subject, artifact_type)
    }
}
