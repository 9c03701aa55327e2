//! Which change asks for which pass.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use controller_kit::{Process, queue::Queue, watch::Key};
use kuik_core::{ImageRef, record::Visibility};
use tokio::time::sleep;

use super::work::Work;
use crate::{
    credentials::Recheck,
    demand::{CachedImageEntry, Demand, RepositoryEntry, Template, Usage, Use},
    fill::{Filler, Progress},
    holds::Round,
    peers::cache::Directory,
    store::Store,
};

/// Changes to a list or a count are gathered for this long, which bounds the rate of status writes.
const STATUS_DELAY: Duration = Duration::from_secs(1);
/// Changes that a node may soon depend on are gathered only for this long.
const SHORT_DELAY: Duration = Duration::from_millis(250);
/// A pod that has waited this long for a cached image has its registry checked.
const SUSPICIOUS_WAIT: Duration = Duration::from_secs(5);

/// Turns changes into work. Clones share the queue.
#[derive(Clone)]
pub struct Triggers {
    pub queue: Queue<Work>,
    demand: Arc<Demand>,
    store: Arc<Store>,
}

impl Triggers {
    pub fn listen(
        process: &Process,
        demand: &Arc<Demand>,
        store: &Arc<Store>,
        filler: &Filler,
    ) -> Self {
        let triggers = Self {
            queue: Queue::default(),
            demand: demand.clone(),
            store: store.clone(),
        };
        let this = triggers.clone();
        demand
            .pods
            .on_change(move |_, old, new| this.pod_changed(old, new));
        let this = triggers.clone();
        demand
            .templates
            .on_change(move |old, new| this.template_changed(old, new));
        let this = triggers.clone();
        demand
            .cached_images
            .on_change(move |key, old, new| this.cached_image_changed(key, old, new));
        let this = triggers.clone();
        demand
            .repositories
            .on_change(move |key, old, new| this.repository_changed(key, old, new));
        let queue = triggers.queue.clone();
        demand
            .namespace_limits
            .annotated
            .on_change(move |key, old, new| {
                if old != new {
                    queue.push(Work::LimitChanged(key.clone()));
                }
            });
        let this = triggers.clone();
        demand.nodes.on_change(move |_, old, new| {
            let is_first_of_its_platform =
                new.is_some_and(|platform| this.demand.nodes.count(platform) == 1);
            if old != new && is_first_of_its_platform {
                this.review_all_images();
            }
        });
        let this = triggers.clone();
        filler
            .planner
            .equivalences
            .on_change(move || this.review_failed_images());
        let queue = triggers.queue.clone();
        filler
            .planner
            .secrets
            .on_change(move || queue.push_after(Work::PullSecretsChanged, SHORT_DELAY));

        let this = triggers.clone();
        filler.on_progress(move |image, progress| this.fill_progressed(image, progress));
        let this = triggers.clone();
        process.spawn("store changes", async move {
            loop {
                this.store.changed().await;
                this.review_all_images();
                sleep(SHORT_DELAY).await;
            }
        });
        triggers
    }

    /// Also follows what nodes hold, and how their pulls ahead go.
    pub fn listen_to_nodes(&self, directory: &Directory) {
        let queue = self.queue.clone();
        directory.peers.on_change(move |_, old, new| {
            if old.map(|old| &old.holder) != new.map(|new| &new.holder) {
                queue.push_after(Work::HoldersChanged, STATUS_DELAY);
            }
            let old_pulls = old.map(|old| (&old.orders, &old.results));
            if old_pulls != new.map(|new| (&new.orders, &new.results)) {
                queue.push_after(Work::PullAhead, SHORT_DELAY);
            }
        });
        let queue = self.queue.clone();
        directory.nodes.on_change(move |_, old, new| {
            if old != new {
                queue.push_after(Work::PullAhead, SHORT_DELAY);
            }
        });
        let queue = self.queue.clone();
        directory.own_pods.on_change(move |_, old, new| {
            if old != new {
                queue.push_after(Work::HoldersChanged, STATUS_DELAY);
                queue.push_after(Work::PullAhead, SHORT_DELAY);
            }
        });
        let queue = self.queue.clone();
        self.demand.cached_images.on_change(move |_, old, new| {
            let mut versions = old.into_iter().chain(new);
            if versions.any(CachedImageEntry::is_pulled_ahead) {
                queue.push_after(Work::PullAhead, SHORT_DELAY);
            }
        });
    }

    /// Also follows what decides which images are pulled ahead unasked. Pods and CachedImages
    /// matter only while the last pass `has_needs`.
    pub fn listen_to_rollouts(&self, has_needs: Arc<AtomicBool>) {
        let queue = self.queue.clone();
        self.demand
            .templates
            .on_change(move |_, _| queue.push_after(Work::PullAhead, SHORT_DELAY));
        let queue = self.queue.clone();
        let review = move |delay| {
            if has_needs.load(Relaxed) {
                queue.push_after(Work::PullAhead, delay);
            }
        };
        let review_for_pod = review.clone();
        self.demand
            .pods
            .on_change(move |_, _, _| review_for_pod(STATUS_DELAY));
        self.demand
            .cached_images
            .on_change(move |_, _, _| review(SHORT_DELAY));
    }

    /// The work that a new leader starts with. What the pods call for is queued on the way.
    pub fn everything(&self) -> Vec<Work> {
        let demand = &self.demand;
        for usage in demand.pods.values() {
            self.usage_changed(None, Some(&usage));
        }
        let mut work = vec![Work::PullAhead];
        work.extend(
            demand
                .cached_images
                .keys()
                .into_iter()
                .map(Work::CachedImage),
        );
        work.extend(demand.repositories.keys().into_iter().map(Work::Repository));
        for template in demand.templates.needed() {
            let images = template.usage.images.iter();
            work.extend(images.map(|used| Work::Adopt(used.image.clone())));
        }
        work.extend(self.login_checks(Recheck::NewLogins));
        work
    }

    /// Never returns.
    pub async fn recheck_logins_every(&self, interval: Duration) {
        loop {
            sleep(interval).await;
            self.queue.push_all(self.login_checks(Recheck::AllLogins));
        }
    }

    /// Puts changed credentials to upstream, and retries the fills that may have failed for the
    /// old.
    pub fn review_logins(&self) {
        self.queue.push_all(self.login_checks(Recheck::NewLogins));
        self.review_failed_images();
    }

    fn login_checks(&self, recheck: Recheck) -> Vec<Work> {
        let stored = self.store.images();
        stored
            .iter()
            .filter(|stored| stored.visibility == Visibility::Private)
            .map(|stored| Work::CheckLogins(stored.image.clone(), recheck))
            .collect()
    }

    /// Asks for a pass over each CachedImage that has this use.
    pub fn review_images_with(&self, key: &Use) {
        let keys = self.demand.cached_images.find_keys(key);
        self.queue.push_all(keys.into_iter().map(Work::CachedImage));
    }

    /// Finds the stored images that have no CachedImage.
    pub fn review_store(&self, round: Round) {
        if round == Round::Joined {
            self.review_all_images();
        }
        for stored in self.store.images() {
            let image = &stored.image;
            let has_object = self
                .demand
                .cached_images
                .contains(&Use::Image(image.clone()));
            if !has_object && !self.store.is_only_held_elsewhere(image) {
                self.queue.push(Work::Adopt(image.clone()));
            }
        }
    }

    fn review_all_images(&self) {
        let keys = self.demand.cached_images.keys();
        self.queue.push_all(keys.into_iter().map(Work::CachedImage));
    }

    pub fn review_failed_images(&self) {
        for entry in self.demand.cached_images.values() {
            let status = entry.object.status.as_ref();
            if status.is_some_and(|status| !status.up_to_date) {
                self.queue.push(Work::CachedImage(Key::of(&entry.object)));
            }
        }
    }

    /// New credentials are put to upstream while it is there, long before a node may need them.
    fn check_new_logins(&self, image: &ImageRef) {
        self.check_logins(image, Recheck::NewLogins);
    }

    fn check_logins(&self, image: &ImageRef, recheck: Recheck) {
        let stored = self.store.image(image);
        if stored.is_some_and(|stored| stored.visibility == Visibility::Private) {
            let work = Work::CheckLogins(image.clone(), recheck);
            self.queue.push_after(work, SHORT_DELAY);
        }
    }

    fn fill_progressed(&self, image: &ImageRef, progress: Progress) {
        // Pods may have come while the fill ran.
        if progress == Progress::Stored {
            self.check_new_logins(image);
        }
        self.review_images_with(&Use::Image(image.clone()));
    }

    fn pod_changed(&self, old: Option<&Usage>, new: Option<&Usage>) {
        if old.map(|old| &old.images) != new.map(|new| &new.images) {
            self.usage_changed(old, new);
        }
        let Some(new) = new else {
            return;
        };
        // A failed pull may be the first sign that a login has been revoked.
        let has_begun_to_fail =
            new.failing.is_some() && old.is_none_or(|old| old.failing.is_none());
        for used in &new.images {
            if has_begun_to_fail {
                self.check_logins(&used.image, Recheck::AllLogins);
            }
            if used.is_being_pulled_by_own_name() {
                let work = Work::CheckIfAwaited(used.image.clone());
                self.queue.push_after(work, SUSPICIOUS_WAIT);
            }
        }
    }

    fn template_changed(&self, old: &[Arc<Template>], new: &[Arc<Template>]) {
        for template in old {
            self.usage_changed(Some(&template.usage), None);
        }
        for template in new {
            self.usage_changed(None, Some(&template.usage));
        }
    }

    fn usage_changed(&self, old: Option<&Usage>, new: Option<&Usage>) {
        for used in new.into_iter().flat_map(|usage| &usage.images) {
            self.check_new_logins(&used.image);
        }
        for used in old.into_iter().chain(new).flat_map(|usage| &usage.images) {
            let key = Use::Image(used.image.clone());
            let objects = self.demand.cached_images.find_keys(&key);
            if objects.is_empty() {
                self.queue.push(Work::Adopt(used.image.clone()));
            }
            // The first pod must clear an expiry date at once.
            let is_first_user = new.is_some() && self.demand.pods.count(&key) <= 1;
            let delay = if is_first_user {
                Duration::ZERO
            } else {
                STATUS_DELAY
            };
            for object in objects {
                self.queue.push_after(Work::CachedImage(object), delay);
            }
        }
    }

    fn cached_image_changed(
        &self,
        key: &Key,
        old: Option<&CachedImageEntry>,
        new: Option<&CachedImageEntry>,
    ) {
        let old_image = old.and_then(CachedImageEntry::image);
        let new_image = new.and_then(CachedImageEntry::image);
        // A change of the status alone is our own write. A pass for that would have nothing to add,
        // and would outrun the gathering of pod changes.
        if CachedImageEntry::is_edited(old, new) {
            self.queue.push(Work::CachedImage(key.clone()));
            if let Some(image) = new_image {
                self.check_new_logins(image);
            }
        }
        // An image that is still in use or stored gets a new object.
        if let Some(orphaned) = old_image
            && old_image != new_image
        {
            self.queue.push(Work::Adopt(orphaned.clone()));
        }
        for image in old_image.into_iter().chain(new_image) {
            for repository in self.demand.repositories.find_keys(image.repo()) {
                self.queue
                    .push_after(Work::Repository(repository), STATUS_DELAY);
            }
        }
    }

    fn repository_changed(
        &self,
        key: &Key,
        old: Option<&RepositoryEntry>,
        new: Option<&RepositoryEntry>,
    ) {
        let old_metadata = old.map(|old| &old.object.metadata);
        let new_metadata = new.map(|new| &new.object.metadata);
        if let (Some(old), Some(new)) = (old_metadata, new_metadata)
            && old.uid == new.uid
            && old.generation == new.generation
        {
            if old.finalizers != new.finalizers {
                self.queue.push(Work::Repository(key.clone()));
            }
            return;
        }
        // Its images take their owner, their schedule, their secrets and their audience from it.
        self.queue.push(Work::Repository(key.clone()));
        for entry in old.into_iter().chain(new) {
            if let Some(repo) = &entry.repo {
                let key = Use::Repo(repo.clone());
                self.review_images_with(&key);
                for object in self.demand.cached_images.find(&key) {
                    if let Some(image) = object.image() {
                        self.check_new_logins(image);
                    }
                }
            }
        }
    }
}
