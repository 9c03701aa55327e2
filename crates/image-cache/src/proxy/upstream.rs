//! The proxy's last source, which pulls from upstream while the cache is away.
//!
//! It fetches only what a pod of this node or a CachedImage names. It has no login but the one that
//! a runtime shows to its mirror.
//!
//! A proxy that has started without the API server knows no pod, and its node's pods must pull all
//! the same. Until it knows them, it fetches any name that can stand for only one repository.

use std::{io, sync::Arc, time::Duration};

use cache_client::{cached_images, route::Settings};
use controller_kit::{
    Process,
    watch::{self, Cache},
};
use futures::{StreamExt, TryStreamExt};
use kube::Api;
use kuik_core::{Digest, Reference, Repo, record::Attached};
use oci_registry::{Error, ManifestHead, Remote};
use oci_serve::{Answer, Body, Pull, Refusal, Reply, Source, Wanted};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{
    demand::{Namespaces, Pods, Rules, Usage, Use, pick_repo},
    headers, resume,
};

const API_DEADLINE: Duration = Duration::from_secs(5);

/// Passes pulls on to their own registry.
pub struct UpstreamSource {
    pub rules: Arc<Rules>,
    /// The pods of this node.
    pub pods: Pods,
    /// Until when a pull waits for the first list of them.
    pods_due_at: Instant,
    client: kube::Client,
    pub registry: oci_registry::Client,
}

impl UpstreamSource {
    pub fn new(client: kube::Client, registry: oci_registry::Client, settings: Settings) -> Self {
        Self {
            rules: Arc::new(Rules::new(settings, Namespaces::default())),
            pods: Cache::indexed(Usage::keys),
            pods_due_at: Instant::now() + API_DEADLINE,
            client,
            registry,
        }
    }

    pub fn watch_pods(&self, process: &Process, node: &str) {
        let rules = self.rules.clone();
        let keep = move |pod| Usage::of_pod(&rules, &pod, None, |_| false);
        let api = Api::all(process.client.clone());
        self.pods
            .watch_only(process, api, watch::on_node(node), keep);
    }

    /// The repository that is meant, if what is asked of it may be fetched.
    async fn remote_for(&self, pull: &Pull) -> Result<Remote, Refusal> {
        let mut repo = self.named_by_pod(pull);
        if repo.is_none()
            && timeout_at(self.pods_due_at, self.pods.synced())
                .await
                .is_err()
        {
            repo =
                unambiguous_repo(&pull.candidate_repos).filter(|repo| self.rules.can_reach(repo));
        }
        if repo.is_none() {
            repo = self.named_by_cached_image(pull).await;
        }
        if repo.is_none() {
            // The watch has now had a round trip to the API server to catch up.
            repo = self.named_by_pod(pull);
        }
        let repo = repo.ok_or_else(|| pull.unknown())?;
        let logins = pull.login().cloned().into_iter().collect();
        let remote = self.registry.remote(repo, logins);
        // The registry is to judge each pull anew, as it would without us.
        let begins_pull = matches!(pull.wanted, Wanted::Manifest(_)) && pull.is_head();
        Ok(if begins_pull { remote.afresh() } else { remote })
    }

    fn named_by_pod<'a>(&self, pull: &'a Pull) -> Option<&'a Repo> {
        let repo = pick_repo(&pull.candidate_repos, |key| self.pods.contains(key))?;
        self.pods
            .contains(&required_use(pull, repo))
            .then_some(repo)
    }

    async fn named_by_cached_image<'a>(&self, pull: &'a Pull) -> Option<&'a Repo> {
        for repo in &pull.candidate_repos {
            if !self.rules.can_reach(repo) {
                continue;
            }
            // While the API server does not answer, only this node's pods can name an image.
            let listing = cached_images::of_repository(&self.client, repo);
            let Ok(Ok(Some(objects))) = timeout(API_DEADLINE, listing).await else {
                tracing::debug!(%repo, "its CachedImages cannot be listed");
                continue;
            };
            let required = required_use(pull, repo);
            for image in objects.iter().filter_map(|object| object.image()) {
                if required == Use::Repo(image.repo().clone()) || required == Use::Image(image) {
                    return Some(repo);
                }
            }
        }
        None
    }
}

/// What something must name for a pull from `repo` to be passed on.
///
/// The proxy keeps no manifests, so it cannot tell which image a digest or a signature belongs to.
/// For those it is enough that the repository is named.
fn required_use(pull: &Pull, repo: &Repo) -> Use {
    if let Wanted::Manifest(reference) = &pull.wanted
        && let Reference::Tag(tag) = reference
        && Attached::subject(tag).is_none()
    {
        return Use::Image(repo.image(reference.clone()));
    }
    Use::Repo(repo.clone())
}

/// `registry-5000/app` may be a user of Docker Hub or a host with a port, and a wrong guess could run
/// a stranger's image. `registry.example-5000/app` has a port, since no domain ends in a number.
fn unambiguous_repo(candidates: &[Repo]) -> Option<&Repo> {
    match candidates {
        [only] => Some(only),
        [likelier, _] if likelier.registry().contains(':') && likelier.registry().contains('.') => {
            Some(likelier)
        }
        _ => None,
    }
}

fn from_registry_of(remote: &Remote, reply: Reply) -> Reply {
    reply.with_header(headers::REGISTRY, remote.repo().registry())
}

impl Source for UpstreamSource {
    async fn manifest(&self, pull: &Pull, reference: &Reference) -> Answer {
        let remote = self.remote_for(pull).await?;
        // A GET would count against the node's rate limit, so it is sent only where HEAD is of no
        // use.
        if pull.is_head() {
            match remote.head(reference).await {
                Ok(Some(ManifestHead {
                    digest,
                    media_type: Some(media_type),
                    size: Some(size),
                })) => {
                    let reply = Reply::manifest_head(&digest, media_type, size);
                    return Ok(from_registry_of(&remote, reply));
                }
                Err(error @ Error::NotFound { .. }) => return Err(error.into()),
                Err(error) if error.is_transient() || error.is_refusal() => {
                    return Err(error.into());
                }
                Ok(_) | Err(_) => {}
            }
        }

        let manifest = remote.manifest(reference).await?;
        let reply = Reply::manifest(&manifest.digest, manifest.media_type, manifest.bytes);
        Ok(from_registry_of(&remote, reply))
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        let remote = self.remote_for(pull).await?;
        let reply = if pull.is_head() {
            Reply::blob(digest, remote.blob_size(digest).await?, Body::EMPTY)
        } else if pull.has_range()
            && let Some(size) = remote.blob_size(digest).await?
        {
            // containerd takes whatever answers a later chunk of a layer for that chunk.
            let part = pull.part(size)?;
            let chunks = resume::from_registry(&remote, digest, size, part.range(size)).await?;
            Reply::blob_part(digest, size, &part, Body::Stream(chunks))
        } else {
            // The first chunk is awaited here, so that an empty or a short wrong body gets a
            // status.
            let mut blob = remote.blob(digest, None).await?;
            let size = blob.size();
            let first = futures::stream::iter(blob.chunk().await?.map(Ok));
            let chunks = first.chain(blob.into_stream()).map_err(io::Error::other);
            Reply::blob(digest, size, Body::Stream(chunks.boxed()))
        };
        Ok(from_registry_of(&remote, reply))
    }

    async fn referrers(
        &self,
        pull: &Pull,
        subject: &Digest,
        artifact_type: Option<&str>,
    ) -> Answer {
        let remote = self.remote_for(pull).await?;
        let listed = remote.referrers(subject).await?;
        let listed = listed.ok_or_else(|| pull.unknown())?;
        Ok(from_registry_of(
            &remote,
            Reply::referrers(&listed, artifact_type),
        ))
    }
}

#[cfg(test)]
mod tests {
    use controller_kit::{testing::offline_process, watch::Key};
    use image_usage::pods::Pod;
    use oci_serve::testing::{Sample, Served};
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn it_is_a_source_of_what_the_nodes_pods_name_and_of_nothing_else() {
        let upstream = Served::start(Sample::default()).await;
        let settings = Settings {
            insecure_registries: vec![upstream.host.clone()],
            ..Settings::default()
        };
        let registry = oci_registry::Client::new(oci_registry::Config {
            insecure_registries: settings.insecure_registries.clone(),
            ..Default::default()
        });
        let source = UpstreamSource::new(offline_process().client, registry.unwrap(), settings);
        let containers = json!([{"name": "c", "image": format!("{}/app:1", upstream.host)}]);
        let pod: Pod = serde_json::from_value(json!({"spec": {"containers": containers}})).unwrap();
        let usage = Usage::of(&source.rules, "shop", &pod, |_| false).unwrap();
        source.pods.preload([(Key::new("shop", "web"), usage)]);

        let mut served = Served::start(source).await;
        let registry_in_path = upstream.host.replace(':', "-");
        served.repository = format!("{registry_in_path}/app");
        served.check().await;
        served.repository = format!("{registry_in_path}/other");
        assert_eq!(served.get("manifests/1").await.status(), 404);
    }

    #[test]
    fn a_name_that_may_be_a_strangers_is_not_guessed() {
        let repo_of = |path| {
            let candidates = kuik_core::rewrite::repositories(path);
            unambiguous_repo(&candidates).map(Repo::to_string)
        };
        assert_eq!(repo_of("nginx").unwrap(), "docker.io/library/nginx");
        assert_eq!(repo_of("r.example-5000/app").unwrap(), "r.example:5000/app");
        assert_eq!(repo_of("registry-5000/app"), None);
        assert_eq!(repo_of("localhost-5000/app"), None);
    }
}
