//! Pulls from upstream, without credentials, while the cache is away.

use std::{sync::Arc, time::Duration};

use axum::{body::Body, response::Response};
use controller_kit::{
    Process,
    watch::{Cache, Key},
};
use http::Method;
use kube::{Api, api::ListParams, runtime::watcher};
use kuik_core::{
    ImageRef, Reference, Repo,
    api::cache::{CachedImage, REPOSITORY_LABEL},
    names,
};

use crate::{
    flags::ProxyFlags,
    http::{
        reply::{self, Refusal},
        route::{Pull, Wanted},
    },
    selection::Rules,
    usage::{self, Pods, Usage, Use},
};

const API_DEADLINE: Duration = Duration::from_secs(5);

pub struct Fallback {
    rules: Arc<Rules>,
    /// The pods of this node.
    pods: Pods,
    images: Api<CachedImage>,
    registry: oci_registry::Client,
}

impl Fallback {
    pub fn new(process: &Process, flags: &ProxyFlags) -> anyhow::Result<Self> {
        anyhow::ensure!(names::is_object_name(&flags.node_name), "--node-name is not the name of a node");
        let rules = Arc::new(Rules::new(flags.proxy_port, &process.namespace, &flags.registries.insecure_registries));
        let (pods, for_watch) = (Cache::indexed(Usage::keys), rules.clone());
        let on_this_node = watcher::Config::default().fields(&format!("spec.nodeName={}", flags.node_name));
        pods.watch_only(process, Api::all(process.client.clone()), on_this_node, move |pod| {
            Usage::of(&for_watch, Key::of(&pod).namespace(), &pod, |_| false)
        });
        Ok(Self { rules, pods, images: Api::all(process.client.clone()), registry: flags.registries.client()? })
    }

    pub async fn fetch(&self, method: &Method, pull: &Pull) -> Result<Response, Refusal> {
        let repo = self.named(pull).await.ok_or_else(|| pull.unknown())?;
        let remote = self.registry.remote(repo, Vec::new());
        let mut response = match &pull.wanted {
            Wanted::Manifest(reference) => {
                let manifest = remote.manifest(reference).await?;
                reply::content(
                    &manifest.digest,
                    manifest.media_type,
                    Some(manifest.bytes.len() as u64),
                    manifest.bytes.into(),
                )
            }
            Wanted::Blob(digest) if method == Method::HEAD => {
                reply::content(digest, reply::BLOB_TYPE, remote.blob_size(digest).await?, Body::empty())
            }
            Wanted::Blob(digest) => {
                let blob = remote.blob(digest, None).await?;
                reply::content(digest, reply::BLOB_TYPE, blob.size(), Body::from_stream(blob.into_stream()))
            }
        };
        reply::set(&mut response, reply::REGISTRY, repo.registry());
        Ok(response)
    }

    /// The repository that is meant, if a pod of this node or a CachedImage names what is asked of it.
    ///
    /// The proxy keeps no manifests, so for a digest it is enough that the repository is named.
    async fn named<'a>(&self, pull: &'a Pull) -> Option<&'a Repo> {
        let key = |repo: &Repo| match &pull.wanted {
            Wanted::Manifest(tag @ Reference::Tag(_)) => Use::Image(repo.image(tag.clone())),
            _ => Use::Repo(repo.clone()),
        };
        let by_pod = || {
            usage::meant(&pull.readings, |key| self.pods.count(key) > 0).filter(|repo| self.pods.count(&key(repo)) > 0)
        };
        if let Some(repo) = by_pod() {
            return Some(repo);
        }
        for repo in pull.readings.iter().filter(|repo| self.rules.can_reach(repo)) {
            let is_asked =
                |image: ImageRef| [Use::Repo(image.repo().clone()), Use::Image(image.pulled())].contains(&key(repo));
            if self.cached_images(repo).await.into_iter().any(is_asked) {
                return Some(repo);
            }
        }
        // The watch has had a round trip to the API server to catch up.
        by_pod()
    }

    async fn cached_images(&self, repo: &Repo) -> Vec<ImageRef> {
        let values: Vec<_> = names::candidates(repo.as_str()).iter().map(|name| names::label_value(name)).collect();
        let params = ListParams::default().labels(&format!("{REPOSITORY_LABEL} in ({})", values.join(",")));
        let listed = tokio::time::timeout(API_DEADLINE, self.images.list(&params)).await;
        listed.into_iter().flatten().flatten().filter_map(|object| object.spec.source_image.parse().ok()).collect()
    }
}
