//! Who needs an image: pods, the templates of workloads, and CachedImages.
//!
//! The cache fetches and serves only what something in the cluster names, so that it is no open
//! proxy. [`Demand`] answers that from watch caches, which are all indexed by [`Use`]. Every
//! replica keeps its own.

mod admitted;
mod cached_image;
mod metadata;
mod namespace_limits;
mod pullers;
mod repository;
mod selection;
mod tag_hold;
mod templates;
#[cfg(test)]
pub mod testing;
mod usage;

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use cache_client::route::Settings;
use controller_kit::{
    Process,
    watch::{Cache, Key},
};
use futures::FutureExt;
use image_usage::nodes::Platforms;
use kuik_core::{
    Digest, ImageRef, Platform, Repo,
    api::cache::{CachedImage, Repository},
};
use tokio::sync::{Notify, futures::Notified};
use withdrawals::{Withdrawal, Withdrawals};

pub use self::{
    admitted::Admitted,
    cached_image::{CachedImageEntry, identity_of},
    metadata::PodMetadata,
    namespace_limits::{NamespaceLimits, bytes},
    pullers::{Freshness, NodePods, Pullers, name_of},
    repository::RepositoryEntry,
    selection::{Namespaces, Rules, Selected, on_opt_out, proxied_repos, watch_namespaces},
    tag_hold::{DefaultTagHold, TagHoldPolicy},
    templates::{Template, Templates},
    usage::{FailingPod, Pods, Usage, Use, UsedImage, pick_repo},
};

/// What the cluster wants of the cache.
pub struct Demand {
    pub rules: Arc<Rules>,
    pub pods: Pods,
    pub admitted: Arc<Admitted>,
    pub templates: Templates,
    pub cached_images: Cache<CachedImageEntry, Use>,
    pub repositories: Cache<RepositoryEntry, Repo>,
    pub nodes: Platforms,
    pub withdrawals: Withdrawals,
    pub namespace_limits: NamespaceLimits,
    defaults: Defaults,
    changed: Notify,
}

/// What the flags say, where the cluster's objects do not.
#[derive(Default)]
pub struct Defaults {
    /// The platforms of `--arch`, which stand in for those of the nodes.
    pub platforms: Vec<Platform>,
    /// The `updateInterval` of a Repository that has none.
    pub update_interval: Option<Duration>,
    pub tag_hold: DefaultTagHold,
    /// The limit of a namespace that has none of its own.
    pub namespace_limit: Option<u64>,
}

impl Demand {
    /// The caches are empty until [`Self::watch`] feeds them.
    pub fn new(settings: Settings, nodes: Platforms, defaults: Defaults) -> Arc<Self> {
        let demand = Arc::new(Self {
            rules: Arc::new(Rules::new(settings, Namespaces::default())),
            pods: Cache::indexed(Usage::keys),
            admitted: Arc::default(),
            templates: Templates::default(),
            cached_images: Cache::indexed(CachedImageEntry::keys),
            repositories: Cache::indexed(RepositoryEntry::keys),
            withdrawals: Withdrawals::default(),
            nodes,
            namespace_limits: NamespaceLimits::new(defaults.namespace_limit),
            defaults,
            changed: Notify::new(),
        });
        demand.announce_changes();
        demand
    }

    fn announce_changes(self: &Arc<Self>) {
        let this = self.clone();
        self.pods.on_change(move |_, old, new| {
            let is_unchanged = old
                .zip(new)
                .is_some_and(|(old, new)| old.images == new.images && old.node == new.node);
            if !is_unchanged {
                this.changed.notify_waiters();
            }
        });
        let this = self.clone();
        self.cached_images.on_change(move |_, old, new| {
            if CachedImageEntry::is_edited(old, new) {
                this.changed.notify_waiters();
            }
        });
    }

    /// Calls `listener` with each image that may have gained or lost a user.
    pub fn on_use_change(
        self: &Arc<Self>,
        listener: impl Fn(&ImageRef) + Clone + Send + Sync + 'static,
    ) {
        let tell = listener.clone();
        let tell_of_usage = move |usage: Option<&Usage>| {
            for used in usage.into_iter().flat_map(|usage| &usage.images) {
                tell(&used.image);
            }
        };

        let tell = tell_of_usage.clone();
        self.pods.on_change(move |_, old, new| {
            tell(old);
            tell(new);
        });

        self.templates.on_change(move |old, new| {
            for template in old.iter().chain(new) {
                tell_of_usage(Some(&template.usage));
            }
        });

        self.cached_images.on_change(move |_, old, new| {
            for image in old
                .into_iter()
                .chain(new)
                .filter_map(CachedImageEntry::image)
            {
                listener(image);
            }
        });
    }

    /// Parses a Repository, with the default of this cache for its schedule.
    pub fn repository_entry(&self, object: Repository) -> RepositoryEntry {
        RepositoryEntry::new(object, self.defaults.update_interval)
    }

    /// Starts the watches.
    pub fn watch(self: &Arc<Self>, process: &Process) {
        let this = self.clone();
        on_opt_out(&self.rules.namespaces, move || {
            this.pods.relist();
            this.templates.relist();
        });
        watch_namespaces(process, &self.rules.namespaces);
        self.withdrawals.watch(process);
        self.namespace_limits.watch(process);
        self.cached_images
            .watch(process, |object| Some(CachedImageEntry::new(object)));
        let this = self.clone();
        self.repositories
            .watch(process, move |object| Some(this.repository_entry(object)));

        // A namespace may opt out, and a rewritten name without its annotation is read against the
        // CachedImages. So both must be known before a pod or a template is read.
        let this = self.clone();
        let prerequisites = async move {
            tokio::join!(this.rules.namespaces.synced(), this.cached_images.synced());
        };
        let prerequisites = prerequisites.boxed().shared();
        let rules = self.rules.clone();
        self.templates
            .watch_after(process, prerequisites.clone(), move |template| {
                Template::of(&rules, template)
            });
        let this = self.clone();
        self.pods.watch_after(process, prerequisites, move |pod| {
            let earlier = this.pods.get(&Key::of(&pod));
            let is_repo_in_demand = |image: &ImageRef| this.has(&Use::Repo(image.repo().clone()));
            Usage::of_pod(&this.rules, &pod, earlier.as_deref(), is_repo_in_demand)
        });
    }

    /// Waits until every cache is complete. Before that, an image may only seem to be unused.
    pub async fn synced(&self) {
        tokio::join!(
            self.pods.synced(),
            self.cached_images.synced(),
            self.repositories.synced(),
            self.nodes.synced(),
            self.withdrawals.declared.synced(),
            self.namespace_limits.annotated.synced(),
            self.templates.synced()
        );
    }

    pub fn is_synced(&self) -> bool {
        self.pods.is_synced()
            && self.cached_images.is_synced()
            && self.repositories.is_synced()
            && self.nodes.is_synced()
            && self.withdrawals.declared.is_synced()
            && self.templates.is_synced()
    }

    /// Resolves when a pod or a CachedImage next comes, goes or changes. Call this before looking
    /// at the caches, so that no change falls in between.
    pub fn next_change(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Whether anything has this use: a pod, a template, a CachedImage, or a pod that is being
    /// admitted.
    pub fn has(&self, key: &Use) -> bool {
        self.cached_images.contains(key)
            || self.has_workload_with(key)
            || self.admitted.contains(key)
    }

    /// Whether anything names this very image.
    pub fn has_image(&self, image: &ImageRef) -> bool {
        self.has(&Use::Image(image.clone()))
    }

    /// Whether a pod, a template or a CachedImage that is not being deleted names this very image.
    ///
    /// A pod that is being admitted does not count. It may yet be refused, or be gone already, and
    /// must not undo a deletion.
    pub fn needs_image(&self, image: &ImageRef) -> bool {
        self.needs_image_without(image, &[])
    }

    /// Like [`Self::needs_image`], apart from the CachedImages in `leaving`.
    pub fn needs_image_without(&self, image: &ImageRef, leaving: &[&CachedImage]) -> bool {
        let is_staying = |entry: &Arc<CachedImageEntry>| {
            let name = &entry.object.metadata.name;
            !entry.is_being_deleted() && leaving.iter().all(|object| object.metadata.name != *name)
        };
        self.has_workload_with(&Use::Image(image.clone()))
            || self.cached_images_of(image).iter().any(is_staying)
    }

    /// Whether a pod or a template has this use.
    pub fn has_workload_with(&self, key: &Use) -> bool {
        self.pods.contains(key) || !self.templates.find(key).is_empty()
    }

    /// The pods and the templates that have this use.
    pub fn usages(&self, key: &Use) -> Vec<Arc<Usage>> {
        let mut usages = self.pods.find(key);
        for template in self.templates.find(key) {
            usages.push(template.usage.clone());
        }
        usages
    }

    /// The CachedImages of an image. There can be several, since people may name their own freely.
    pub fn cached_images_of(&self, image: &ImageRef) -> Vec<Arc<CachedImageEntry>> {
        self.cached_images.find(&Use::Image(image.clone()))
    }

    /// The images whose CachedImages are not up to date, so that a fill may be tried again.
    pub fn images_to_fill(&self) -> HashSet<ImageRef> {
        let mut entries = self.cached_images.values();
        entries.retain(|entry| {
            entry
                .object
                .own_status()
                .is_none_or(|status| !status.up_to_date)
        });
        entries
            .iter()
            .filter_map(|entry| entry.image().cloned())
            .collect()
    }

    /// The digests that containers of an image have started from, as their nodes report them.
    pub fn running_digests(&self, image: &ImageRef) -> BTreeSet<Digest> {
        let pods = self.pods.find(&Use::Image(image.clone()));
        let uses = pods.iter().flat_map(|pod| &pod.images);
        uses.filter(|used| used.image == *image)
            .filter_map(|used| used.running_digest.clone())
            .collect()
    }

    /// What releases the new digest of a tag, if that is held when it moves.
    pub fn tag_hold_policy(&self, image: &ImageRef) -> Option<Arc<TagHoldPolicy>> {
        if image.digest().is_some() {
            return None;
        }
        let repositories = self.repositories.find(image.repo());
        let own = repositories.iter().find_map(|entry| entry.tag_hold.clone());
        own.or_else(|| self.defaults.tag_hold.of(image.repo()))
    }

    /// The namespaces whose pods, templates or requests name an image.
    pub fn namespaces_of(&self, image: &ImageRef) -> BTreeSet<Arc<str>> {
        let key = Use::Image(image.clone());
        let mut namespaces = BTreeSet::new();
        for usage in self.usages(&key) {
            namespaces.insert(usage.identity.namespace.clone());
        }
        for entry in self.cached_images.find(&key) {
            namespaces.extend(entry.identities().map(|identity| identity.namespace));
        }
        // A node can pull for a pod that the watch has not shown yet.
        if namespaces.is_empty() {
            let admitted = self.admitted.identity(&key);
            namespaces.extend(admitted.map(|identity| identity.namespace.clone()));
        }
        namespaces
    }

    /// The withdrawal of what a name was last known to stand for upstream, or else in the store.
    pub fn withdrawal_of(&self, image: &ImageRef) -> Option<Arc<Withdrawal>> {
        if self.withdrawals.is_empty() {
            return None;
        }
        let of_entry = |entry: &Arc<CachedImageEntry>| {
            let served = || entry.object.served()?.root();
            let known = entry.object.upstream_digest().or_else(served)?;
            self.withdrawals.of_digest(&known)
        };
        let of_tag = || self.cached_images_of(image).iter().find_map(of_entry);
        self.withdrawals.of_name(image).or_else(of_tag)
    }

    /// Whether the refused logins of a repository go on getting the digests that they had.
    pub fn serves_refused_logins(&self, repo: &Repo) -> bool {
        let repositories = self.repositories.find(repo);
        let mut specs = repositories.iter().map(|entry| &entry.object.spec);
        self.rules.settings.serve_refused_logins || specs.any(|spec| spec.serve_refused_logins)
    }

    /// The platforms to cache, in order. There is at least one.
    pub fn platforms(&self) -> Vec<Platform> {
        let mut platforms = self.defaults.platforms.clone();
        if platforms.is_empty() {
            platforms = self.nodes.index_keys();
        }
        if platforms.is_empty() {
            platforms.push(Platform::new("linux", std::env::consts::ARCH, None));
        }
        platforms.sort();
        platforms
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{testing::*, *};

    #[test]
    fn a_cached_image_is_demand_but_no_workload() {
        let demand = demand(Settings::default());
        add_pod(
            &demand,
            "web",
            json!({"containers": [{"name": "c", "image": "web:1"}]}),
        );
        add_cached_image(&demand, json!({"sourceImage": "spare:1"}));

        let [web, spare, other] =
            ["web:1", "spare:1", "web:2"].map(|image| Use::Image(image.parse().unwrap()));
        assert!(demand.has(&web) && demand.has_workload_with(&web));
        assert!(demand.has(&spare) && !demand.has_workload_with(&spare));
        assert!(!demand.has(&other));
    }

    /// Polling a future for the answer would fail once the task's cooperative budget is spent.
    #[tokio::test]
    async fn it_is_synced_however_often_one_task_asks() {
        let demand = demand(Settings::default());
        assert!((0..1000).all(|_| demand.is_synced()));
    }

    #[test]
    fn a_new_pod_wakes_those_who_wait_for_a_change() {
        let demand = demand(Settings::default());
        assert!(demand.next_change().now_or_never().is_none());
        let change = demand.next_change();
        add_pod(
            &demand,
            "web",
            json!({"containers": [{"name": "c", "image": "web:1"}]}),
        );
        assert!(change.now_or_never().is_some());
    }
}
