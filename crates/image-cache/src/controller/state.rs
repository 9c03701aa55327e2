//! What a replica knows: the watch caches, the store and the running fills.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use controller_kit::{
    Process,
    nodes::{self, Platforms},
    queue::Queue,
    secrets::{self, PullIdentity},
    watch::{Cache, Key},
};
use futures::FutureExt;
use jiff::Timestamp;
use kuik_core::{ImageRef, Platform, Repo};
use oci_registry::Credential;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{admitted::Admitted, image, metrics::Counters, repository, work::Work};
use crate::{
    fill::{Access, Change, Filler, Job, Order},
    flags::ControllerFlags,
    selection::Rules,
    store::Store,
    usage::{Pods, Usage, Use},
};

/// The most sets of pull secrets that are read for one fill.
const MAX_IDENTITIES: usize = 256;

pub struct State {
    pub process: Process,
    pub rules: Rules,
    pub expiry_delay: Duration,
    pub restore_delay: Duration,
    pub pods: Pods,
    pub images: Cache<image::Entry, Use>,
    pub repositories: Cache<repository::Entry, Repo>,
    pub nodes: Platforms,
    pub admitted: Admitted,
    /// Woken when a pod or a CachedImage appears.
    pub named: Notify,
    /// When each pending `forceUpdate` was first seen.
    pub forced: Mutex<HashMap<Key, Timestamp>>,
    pub store: Arc<Store>,
    pub filler: Arc<Filler>,
    pub queue: Queue<Work>,
    pub counters: Counters,
    fixed_platforms: Vec<Platform>,
    registry: oci_registry::Client,
}

impl State {
    pub fn new(process: Process, flags: &ControllerFlags, store: Arc<Store>) -> anyhow::Result<Arc<Self>> {
        let images = Cache::indexed(image::Entry::keys);
        let (queue, counters) = (Queue::default(), Counters::new(&process.metrics));
        let listener = {
            let (images, queue, counters) = (images.clone(), queue.clone(), counters.clone());
            move |image: &ImageRef, change: Change| {
                if let Change::Finished { outcome, stored } = change {
                    counters.filled(image, outcome.error.is_none(), stored);
                }
                images.find_keys(&Use::Image(image.clone())).into_iter().for_each(|key| queue.push(Work::Image(key)));
            }
        };
        let per_registry = flags.max_concurrent_cached_image_reconciles.get().into();
        Ok(Arc::new(Self {
            rules: Rules {
                ignore: flags.ignore_images.clone(),
                accept: flags.accept_images.clone(),
                ignore_always: flags.ignore_pull_policy_always,
                ..Rules::new(flags.proxy_port, &process.namespace, &flags.registries.insecure_registries)
            },
            expiry_delay: flags.expiry_delay,
            restore_delay: flags.restore_delay,
            pods: Cache::indexed(Usage::keys),
            images,
            repositories: Cache::indexed(|entry: &repository::Entry| entry.repo.iter().cloned().collect()),
            nodes: nodes::watch_platforms(&process),
            admitted: Admitted::default(),
            named: Notify::new(),
            forced: Mutex::default(),
            filler: Arc::new(Filler::new(store.clone(), per_registry, Box::new(listener))),
            store,
            queue,
            counters,
            fixed_platforms: flags.arch.clone(),
            registry: flags.registries.client()?,
            process,
        }))
    }

    pub fn is_synced(&self) -> bool {
        self.synced().now_or_never().is_some()
    }

    pub async fn synced(&self) {
        tokio::join!(self.pods.synced(), self.images.synced(), self.repositories.synced(), self.nodes.synced());
    }

    /// Whether a pod, seen or just admitted, or a CachedImage has this use.
    pub fn is_used(&self, key: &Use) -> bool {
        self.pods.count(key) > 0 || self.images.count(key) > 0 || self.admitted.identity(key).is_some()
    }

    /// Whether the image's repository is one that we have heard of.
    pub fn is_known(&self, image: &ImageRef) -> bool {
        self.is_used(&Use::Repo(image.repo().clone()))
    }

    pub fn platforms(&self) -> Vec<Platform> {
        let mut platforms =
            if self.fixed_platforms.is_empty() { self.nodes.index_keys() } else { self.fixed_platforms.clone() };
        if platforms.is_empty() {
            platforms.push(Platform::new("linux", std::env::consts::ARCH, None));
        }
        platforms.sort();
        platforms
    }

    /// Whose credentials may pull: the pods that `users` finds, then the Repository.
    fn identities(&self, repo: &Repo, users: &Use) -> Vec<Arc<PullIdentity>> {
        let pods = self.pods.find(users).into_iter().map(|usage| usage.identity.clone());
        let mut identities: Vec<_> =
            pods.chain(self.admitted.identity(users)).collect::<BTreeSet<_>>().into_iter().collect();
        // Those that name secrets are the likelier to have some, so the limit falls on the others.
        identities.sort_by_key(|identity| identity.secrets.is_empty());
        identities.truncate(MAX_IDENTITIES);
        identities.extend(self.repositories.find(repo).iter().filter_map(|entry| entry.pull_identity().map(Arc::new)));
        identities
    }

    /// Reads the credentials of those who use `repo` in the way given. Anonymous access comes last.
    pub fn access(&self, repo: &Repo, users: &Use) -> impl Future<Output = Access> + Send + use<> {
        let (identities, repo) = (self.identities(repo, users), repo.clone());
        let (client, registry) = (self.process.client.clone(), self.registry.clone());
        async move {
            let (mut credentials, mut secret_problems) = (Vec::new(), Vec::new());
            for identity in identities {
                let found = secrets::credentials(&client, &identity, &repo).await;
                add_new(&mut credentials, found.credentials);
                add_new(&mut secret_problems, found.problems);
            }
            credentials.push(Credential::Anonymous);
            secret_problems.truncate(5);
            Access { remote: registry.remote(&repo, credentials), secret_problems }
        }
    }

    /// Changes when a failed fill might go another way: a pod brings other secrets, or the platforms change.
    pub fn inputs(&self, image: &ImageRef) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.identities(image.repo(), &self.users(image)), self.platforms()).hash(&mut hasher);
        hasher.finish()
    }

    /// Nobody names the child of an index, so it is fetched for all users of its repository.
    fn users(&self, image: &ImageRef) -> Use {
        Some(Use::Image(image.clone()))
            .filter(|key| self.is_used(key))
            .unwrap_or_else(|| Use::Repo(image.repo().clone()))
    }

    pub fn fill(&self, image: &ImageRef, urgent: bool) -> Job {
        let access = self.access(image.repo(), &self.users(image)).boxed();
        self.filler.start(Order {
            image: image.clone(),
            platforms: self.platforms(),
            access,
            inputs: self.inputs(image),
            urgent,
        })
    }
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, items: Vec<T>) {
    for item in items {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}
