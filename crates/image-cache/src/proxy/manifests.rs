//! Keeps the public manifests that the cache has just sent. What a digest stands for never changes.

use std::time::{Duration, Instant};

use bytes::Bytes;
use kuik_core::{Digest, Reference, Repo, expiring::ExpiringMap};
use oci_serve::{Answer, Failure, Pull, Reply, Source};
use parking_lot::Mutex;

use crate::headers;

/// An image may be withdrawn, be deleted or become private, which only the cache knows.
const LIFETIME: Duration = Duration::from_secs(1);
const MAX_MANIFESTS: usize = 16;
const MAX_MANIFEST_BYTES: usize = 32 << 10;

pub struct RecentManifests<S> {
    source: S,
    kept: Mutex<ExpiringMap<Digest, Kept>>,
}

struct Kept {
    /// It is kept only for requests that name the repository in the same way.
    candidate_repos: Vec<Repo>,
    registry: String,
    media_type: String,
    bytes: Bytes,
}

impl Kept {
    fn reply(&self, digest: &Digest) -> Reply {
        Reply::manifest(digest, &self.media_type, self.bytes.clone())
            .with_header(headers::CACHE, headers::HIT)
            .with_header(headers::REGISTRY, &self.registry)
    }
}

impl<S: Source> RecentManifests<S> {
    pub fn new(source: S) -> Self {
        Self {
            source,
            kept: Mutex::default(),
        }
    }

    fn recall(&self, pull: &Pull, digest: &Digest) -> Option<Reply> {
        let all = self.kept.lock();
        let kept = all.get(digest, Instant::now())?;
        (kept.candidate_repos == pull.candidate_repos).then(|| kept.reply(digest))
    }

    async fn keep(&self, pull: &Pull, digest: &Digest, reply: Reply) -> Answer {
        let [registry, media_type] = [headers::REGISTRY, "content-type"]
            .map(|name| reply.header(name).unwrap_or_default().to_owned());
        let broken = |error| Failure::Unreachable(format!("the cache has broken off ({error})"));
        let kept = Kept {
            candidate_repos: pull.candidate_repos.clone(),
            registry,
            media_type,
            bytes: reply.read(MAX_MANIFEST_BYTES).await.map_err(broken)?,
        };
        let reply = kept.reply(digest);
        let now = Instant::now();
        let mut all = self.kept.lock();
        if all.values(now).count() < MAX_MANIFESTS {
            all.insert(digest.clone(), kept, now, LIFETIME);
        }
        Ok(reply)
    }
}

impl<S: Source> Source for RecentManifests<S> {
    async fn manifest(&self, pull: &Pull, reference: &Reference) -> Answer {
        // A pull begins with HEAD, about which the registry is asked each time.
        let digest = match reference {
            Reference::Digest(digest) if !pull.is_head() => Some(digest),
            _ => None,
        };
        if let Some(reply) = digest.and_then(|digest| self.recall(pull, digest)) {
            return Ok(reply);
        }
        let reply = self.source.manifest(pull, reference).await?;
        let is_small = reply
            .length()
            .is_some_and(|length| length <= MAX_MANIFEST_BYTES as u64);
        match digest {
            Some(digest) if is_small && reply.header(headers::PUBLIC).is_some() => {
                Box::pin(self.keep(pull, digest, reply)).await
            }
            _ => Ok(reply),
        }
    }

    fn blob(&self, pull: &Pull, digest: &Digest) -> impl Future<Output = Answer> + Send {
        self.source.blob(pull, digest)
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

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use oci_serve::testing::{Sample, check_source};

    use super::*;

    /// Answers every request for a manifest, and says of the repository `public` that it is.
    #[derive(Default)]
    struct Cache {
        requests: AtomicUsize,
    }

    impl Source for Cache {
        async fn manifest(&self, pull: &Pull, _: &Reference) -> Answer {
            self.requests.fetch_add(1, Relaxed);
            let reply = Reply::manifest(&Digest::of("{}"), "application/json", "{}".into());
            Ok(match pull.candidate_repos[0].path() {
                "public" => reply.with_header(headers::PUBLIC, "true"),
                _ => reply,
            })
        }

        async fn blob(&self, pull: &Pull, _: &Digest) -> Answer {
            Err(pull.unknown().into())
        }

        async fn referrers(&self, pull: &Pull, _: &Digest, _: Option<&str>) -> Answer {
            Err(pull.unknown().into())
        }
    }

    #[tokio::test]
    async fn it_is_a_source() {
        check_source(RecentManifests::new(Sample::default())).await;
    }

    #[tokio::test]
    async fn only_a_public_manifest_is_kept_and_only_for_its_digest_and_repository() {
        let recent = RecentManifests::new(Cache::default());
        let requests_for_two = async |name: &str| {
            let image: kuik_core::ImageRef = name.parse().unwrap();
            let pull = Pull::manifest(image.repo(), &image.reference());
            for _ in 0..2 {
                let reply = oci_serve::ask(&recent, &pull).await.ok().unwrap();
                assert_eq!(reply.read(100).await.unwrap(), "{}");
            }
            recent.source.requests.swap(0, Relaxed)
        };
        let digest = Digest::of("{}");
        for (name, requests) in [
            (format!("r.example/public@{digest}"), 1),
            (format!("r.example/private@{digest}"), 2),
            ("r.example/public:1".into(), 2),
        ] {
            assert_eq!(requests_for_two(&name).await, requests, "{name}");
        }
    }
}
