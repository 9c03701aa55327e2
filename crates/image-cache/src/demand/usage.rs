//! What is kept of each pod: the images that it uses, and whose credentials pull them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cache_client::route::{Moves, Scope};
use controller_kit::watch::Cache;
use image_usage::{
    failed_pull::{Before, Confirmed, FailedPull},
    images::{self, Place, Slot},
    pods::{Pod, PullPolicy},
};
use jiff::Timestamp;
use kuik_core::{Digest, ImageRef, Repo};
use registry_access::pull_secrets::PullIdentity;

use super::{PodMetadata, Rules, Selected};

/// A pod that has not started after this long is taken to wait for something else than its image.
const LONGEST_PULL: Duration = Duration::from_secs(600);

pub type Pods = Cache<Usage, Use>;

/// What a pod or a template needs of the cache.
#[derive(PartialEq)]
pub struct Usage {
    pub images: Box<[UsedImage]>,
    pub identity: Arc<PullIdentity>,
    pub node: Option<Arc<str>>,
    pub failing: Option<Box<FailingPod>>,
    pub metadata: PodMetadata,
}

/// One image of a pod.
#[derive(PartialEq)]
pub struct UsedImage {
    /// The image as the pod's author wrote it.
    pub written: Box<str>,
    /// The image without its tag if it has a digest, as everywhere in the cache.
    pub image: ImageRef,
    /// When the container was moved to the cache because its registry failed.
    pub rescued_at: Option<Timestamp>,
    /// Whether a container has started from it. Nothing shows that for an image volume.
    pub has_started: bool,
    /// The digest that such a container runs, if the image is named by a tag.
    pub running_digest: Option<Digest>,
    /// Whether its node seems to be pulling it for the first time.
    pub is_being_pulled: bool,
    /// Whether its node asks the proxy for it, by its name or as a mirror.
    asks_proxy: bool,
    pub place: Place,
    pub pull_policy: PullPolicy,
    /// This is absent for the usual scope, [`Scope::Routed`].
    narrower_scope: Option<Box<Scope>>,
    /// Whether it has the proxy's name.
    pub is_proxied: bool,
}

impl UsedImage {
    /// Whether a registry that hangs would hold its pod up.
    pub fn is_being_pulled_by_own_name(&self) -> bool {
        self.is_being_pulled && !self.is_proxied
    }

    pub fn scope(&self) -> Scope {
        let narrower = self.narrower_scope.as_deref();
        narrower.cloned().unwrap_or(Scope::Routed)
    }
}

/// A way to look up pods, workloads, CachedImages and recent admissions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Use {
    /// One image, under either of its names.
    Image(ImageRef),
    /// Any image of a repository.
    Repo(Repo),
    /// A repository that is pulled under its rewritten name.
    Proxied(Repo),
    /// The pods whose node seems to be pulling an image for them under its own name.
    Pulling,
    /// The pods whose node seems to be pulling this image, and asks the cache for it.
    PullingFromCache(ImageRef),
    /// The pods for which a failed pull is reported.
    Failing,
    /// Those of them that use this image.
    FailingOn(ImageRef),
    /// The pods that were moved to the cache because this registry failed.
    RescuedFrom(Arc<str>),
    /// The CachedImages that are to be pulled ahead.
    PulledAhead,
}

/// A pod for which its node reports a failed pull. Such pods are few, so each is kept whole for its
/// repair.
#[derive(PartialEq)]
pub struct FailingPod {
    pub pod: Pod,
    /// The failed pulls, by the container's name.
    pulls: BTreeMap<String, FailedPull>,
}

impl FailingPod {
    /// `earlier` is what was kept under the pod's name before this change.
    pub fn of(pod: &Pod, earlier: Option<&Usage>, now: Timestamp) -> Option<Self> {
        let mut pulls = BTreeMap::new();
        for (_, _, container) in pod.spec.containers() {
            let before = Self::before(earlier, pod, &container.name);
            if let Some(pull) = FailedPull::follow(before, pod, container, now) {
                pulls.insert(container.name.clone(), pull);
            }
        }
        (!pulls.is_empty()).then(|| Self {
            pod: pod.clone(),
            pulls,
        })
    }

    /// What was known of a container's pull before this change of its pod.
    fn before<'a>(earlier: Option<&'a Usage>, pod: &Pod, container: &str) -> Before<'a> {
        let Some(earlier) = earlier else {
            return Before::Unseen;
        };
        let Some(failing) = &earlier.failing else {
            return Before::NotFailing;
        };
        if failing.pod.metadata.uid != pod.metadata.uid {
            return Before::Unseen;
        }
        match failing.pulls.get(container) {
            Some(pull) => Before::Reported(pull),
            None => Before::NotFailing,
        }
    }

    /// The failure of a container, if it is known to be of the name that it has now.
    pub fn confirmed(&self, container: &str) -> Option<Confirmed> {
        self.pulls.get(container)?.confirmed()
    }
}

impl Usage {
    /// The usage of a pod or a template, without regard to how its pulls go.
    pub fn of(
        rules: &Rules,
        namespace: &str,
        pod: &Pod,
        is_repo_in_demand: impl Fn(&ImageRef) -> bool,
    ) -> Option<Self> {
        Self::from_selected(
            rules,
            namespace,
            pod,
            &rules.select(namespace, pod, is_repo_in_demand),
        )
    }

    /// The usage of a pod that may need repair. `earlier` is what was kept under its name before
    /// this change.
    pub fn of_pod(
        rules: &Rules,
        pod: &Pod,
        earlier: Option<&Self>,
        is_repo_in_demand: impl Fn(&ImageRef) -> bool,
    ) -> Option<Self> {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let usage = Self::of(rules, namespace, pod, is_repo_in_demand)?;
        Some(Self {
            failing: FailingPod::of(pod, earlier, Timestamp::now()).map(Box::new),
            ..usage
        })
    }

    /// Gives `None` for a pod that has ended, or that has no cached image.
    pub fn from_selected(
        rules: &Rules,
        namespace: &str,
        pod: &Pod,
        containers: &[Selected],
    ) -> Option<Self> {
        if !pod.is_live() || containers.is_empty() {
            return None;
        }
        let moves = Moves::of(pod);
        let used_image = |selected: &Selected| {
            let container = selected.slot.container_name();
            let has_started = has_started(pod, selected.slot, selected.image.repo());
            let follows_tag = has_started && selected.image.digest().is_none();
            let status = selected.slot.status(pod).filter(|_| follows_tag);
            UsedImage {
                written: selected.written.as_str().into(),
                image: selected.image.pulled(),
                rescued_at: container.and_then(|name| moves.rescued_at(name, &selected.written)),
                has_started,
                running_digest: status.and_then(|status| status.digest()),
                is_being_pulled: is_being_pulled(pod, selected.slot),
                asks_proxy: selected.is_proxied || rules.settings.has_mirror(),
                place: selected.slot.place,
                pull_policy: selected.slot.pull_policy,
                narrower_scope: (selected.scope != Scope::Routed)
                    .then(|| selected.scope.clone().into()),
                is_proxied: selected.is_proxied,
            }
        };
        Some(Self {
            images: containers.iter().map(used_image).collect(),
            identity: Arc::new(pod.spec.pull_identity(namespace)),
            node: pod.spec.node_name.as_deref().map(Into::into),
            failing: None,
            metadata: PodMetadata::of(pod),
        })
    }

    pub fn names(&self, image: &ImageRef) -> bool {
        self.images.iter().any(|used| used.image == *image)
    }

    /// Whether it is a pod that is young enough to be still in its first pull.
    pub fn is_new(&self) -> bool {
        self.metadata.created > Some(Timestamp::now() - LONGEST_PULL)
    }

    /// Every use that it is found by.
    pub fn keys(&self) -> Vec<Use> {
        let mut keys = Vec::new();
        for used in &self.images {
            let image = &used.image;
            keys.push(Use::Image(image.clone()));
            keys.push(Use::Repo(image.repo().clone()));
            if used.is_proxied {
                keys.push(Use::Proxied(image.repo().clone()));
            }
            if used.is_being_pulled_by_own_name() {
                keys.push(Use::Pulling);
            }
            if used.is_being_pulled && used.asks_proxy {
                keys.push(Use::PullingFromCache(image.clone()));
            }
            if used.rescued_at.is_some() {
                keys.push(Use::RescuedFrom(image.repo().registry().into()));
            }
            if self.failing.is_some() {
                keys.push(Use::Failing);
                keys.push(Use::FailingOn(image.clone()));
            }
        }
        keys
    }
}

/// A status lags behind an edit of the spec. So the image that it names must be of the right
/// repository, or a pod could seem to run any image by being edited.
pub(super) fn has_started(pod: &Pod, slot: Slot, repo: &Repo) -> bool {
    let Some(status) = slot.status(pod) else {
        return false;
    };
    let repo_of = |text: &str| Some(text.parse::<ImageRef>().ok()?.repo().clone());
    let names_it = |reported: &str| {
        repo_of(reported).is_some_and(|named| named == *repo || Some(named) == repo_of(slot.image))
    };
    !status.image_id.is_empty()
        && !status.lacks_image()
        && (names_it(&status.image) || names_it(&status.image_id))
}

/// A kubelet reports nothing of a pull until it has ended. These are the states in which it makes
/// one, although it may also be waiting for a volume.
fn is_being_pulled(pod: &Pod, slot: Slot) -> bool {
    let is_running = |other: Slot| other.status(pod).is_some_and(|status| status.is_running());
    match slot.status(pod).and_then(|status| status.waiting()) {
        Some(waiting) if waiting.reason == "ContainerCreating" => true,
        Some(waiting) if waiting.reason == "PodInitializing" => !images::slots(pod).any(is_running),
        _ => false,
    }
}

/// Picks the repository that a request means, among those that its path can stand for.
///
/// One that a pod pulls under that very name comes first, and then one that is used at all.
pub fn pick_repo(candidates: &[Repo], has_use: impl Fn(&Use) -> bool) -> Option<&Repo> {
    let is_proxied = |repo: &&Repo| has_use(&Use::Proxied((*repo).clone()));
    let is_in_use = |repo: &&Repo| has_use(&Use::Repo((*repo).clone()));
    let proxied = candidates.iter().find(is_proxied);
    proxied.or_else(|| candidates.iter().find(is_in_use))
}
