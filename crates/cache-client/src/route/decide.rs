//! The one decision of which name a container pulls.

use std::{fmt, time::Duration};

use image_usage::{images::Place, pods::PullPolicy};
use jiff::Timestamp;
use kuik_core::Platform;
use registry_access::pull_secrets::PullIdentity;

use super::{Exclusion, ImageFacts, Move, NodeOnly, Proxies, RewritePolicy, Scope, Settings};

/// A fill and the pull that waited for it fail together. Its status gets this long to arrive, so
/// that it can be named.
const CAUSE_DELAY: Duration = Duration::from_secs(1);
/// A container goes there and back without a pause. Each further move waits twice as long as the
/// one before.
const FREE_MOVES: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// A move this long after the last one belongs to another incident, and starts the count anew.
const INCIDENT_GAP: Duration = Duration::from_secs(3600);

/// One of the two names of a container's image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    /// As its author wrote it.
    Original,
    /// Through the proxy of its node.
    Proxy,
}

/// What is known of one container and of the cache.
#[derive(Clone, Debug)]
pub struct Facts<'a> {
    /// How the cache routes.
    pub settings: &'a Settings,
    /// How far the cache may go with this container.
    pub scope: Scope,
    /// When its node pulls.
    pub pull_policy: PullPolicy,
    /// Whose credentials it is pulled with.
    pub identity: &'a PullIdentity,
    /// The platform of its node, or those of the nodes that it may get.
    pub platforms: &'a [Platform],
    /// Whether its image is written without a registry.
    pub is_short_name: bool,
    /// The proxy of its node, or those of the nodes that it may get.
    pub proxies: Proxies,
    /// Whether a replica with the store is ready.
    pub is_cache_ready: bool,
    /// What the cache says of its image, if it has heard of it.
    pub image: Option<&'a ImageFacts>,
    /// Whether nodes with a ready proxy hold what the cache last served, for each of `platforms`.
    /// This matters only while the cache cannot serve it.
    pub is_held_by_peers: bool,
    /// Whether other images show that only nodes can pull from its registry.
    pub node_only: Option<NodeOnly>,
    /// Whether the cache or a node has just failed to pull from its registry.
    pub is_registry_failing: bool,
    /// Whether its image is known to stand for withdrawn content.
    pub is_withdrawn: bool,
}

/// When the decision is asked for.
#[derive(Clone, Copy, Debug)]
pub enum Occasion<'a> {
    /// The container is new, or has a new image.
    Admission,
    /// The same where no move can follow a failed pull: for an ephemeral container, an image volume
    /// or a CI job.
    FinalAdmission,
    /// The container is new, and comes with the proxy's name already.
    AdmissionWithProxyName,
    /// Its node has failed to pull the name that it has now.
    FailedPull(Failure<'a>),
}

/// A failed pull, and the moves that came before it.
#[derive(Clone, Copy, Debug)]
pub struct Failure<'a> {
    /// The name that has failed.
    pub name: Name,
    /// When that was first seen.
    pub since: Timestamp,
    /// Whether the kubelet has just reported that a retry has failed too, so that none is under
    /// way.
    pub has_retry_failed: bool,
    /// The container's last move.
    pub last_move: Option<&'a Move>,
    /// When any container of the pod was moved before.
    pub pod_moved_at: Option<Timestamp>,
    /// The present.
    pub now: Timestamp,
}

/// What to do with a container.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    /// Leave its name as it is, until the facts change.
    Keep,
    /// Leave its name as it is, and ask again after this long.
    Wait(Duration),
    /// Give it this name.
    Use(Name),
}

/// What would come of a pull through the proxy.
#[derive(Clone, Debug, PartialEq)]
pub enum Outlook {
    /// It is served, with or without its registry.
    Served,
    /// The cache cannot serve it now, and other nodes do.
    ServedByPeers,
    /// It may work, as long as its registry does.
    Unsure(Obstacle),
    /// It is known to fail or to gain nothing, or is not known to be allowed.
    Fails(Obstacle),
}

impl Outlook {
    /// Whether the pull works with or without its registry.
    pub fn is_served(&self) -> bool {
        matches!(self, Self::Served | Self::ServedByPeers)
    }
}

/// Why a pull through the proxy is not sure to be served. Its `Display` is a clause for people.
#[derive(Clone, Debug, PartialEq)]
#[expect(
    missing_docs,
    reason = "the text of each variant stands in its Display"
)]
pub enum Obstacle {
    Excluded(Exclusion),
    NoRoute,
    NoProxy,
    CacheDown,
    NotCached,
    StillFilling,
    FillFailed(String),
    NodeOnly(NodeOnly),
    CredentialsRefused,
    CredentialsUnchecked,
    OtherNamespace,
    PlatformMissing(Platform),
    Immovable,
    Withdrawn,
}

/// Decides which name a container pulls.
pub fn decide(facts: &Facts, occasion: Occasion) -> Decision {
    let outlook = facts.outlook();
    match occasion {
        Occasion::FinalAdmission if !outlook.is_served() => Decision::Keep,
        Occasion::Admission | Occasion::FinalAdmission => at_admission(facts, &outlook),
        // A node that holds an image under the proxy's name would start it with no check at all.
        Occasion::AdmissionWithProxyName if facts.is_private_to_others() => {
            Decision::Use(Name::Original)
        }
        Occasion::AdmissionWithProxyName => Decision::Keep,
        Occasion::FailedPull(failure) => after_failure(facts, &outlook, &failure),
    }
}

fn at_admission(facts: &Facts, outlook: &Outlook) -> Decision {
    if facts.is_never_renamed() || facts.scope != Scope::Routed {
        return Decision::Keep;
    }
    // The pod's own node may reach upstream, which knows better than another node what a tag means.
    if facts.is_unconfirmed() {
        return Decision::Keep;
    }
    let is_rewritten = match facts.settings.rewrite_policy {
        RewritePolicy::Always => {
            !matches!(outlook, Outlook::Fails(_)) && !facts.is_better_asked_by_node(outlook)
        }
        // A mirror serves the pod under its own name.
        RewritePolicy::OnFailure => {
            outlook.is_served() && facts.is_registry_failing && !facts.has_mirror()
        }
    };
    if is_rewritten {
        Decision::Use(Name::Proxy)
    } else {
        Decision::Keep
    }
}

fn after_failure(facts: &Facts, outlook: &Outlook, failure: &Failure) -> Decision {
    // Under its other name, a registry or the node itself may still have the content.
    if facts.is_withdrawn {
        return Decision::Keep;
    }
    let (other_name, due) = match failure.name {
        Name::Proxy => (Name::Original, restore_time(facts, outlook, failure)),
        Name::Original => (Name::Proxy, rescue_time(facts, outlook, failure)),
    };
    let Some(due) = due else {
        return Decision::Keep;
    };
    let due = due.max(failure.pause_ends());
    match Duration::try_from(failure.now.duration_until(due)) {
        Ok(wait) if !wait.is_zero() => Decision::Wait(wait),
        _ => Decision::Use(other_name),
    }
}

/// When a container that fails through the proxy gets its original name. It always does in the end,
/// because the proxy can be broken in ways that no fact shows, such as a runtime that distrusts it.
fn restore_time(facts: &Facts, outlook: &Outlook, failure: &Failure) -> Option<Timestamp> {
    let delay = facts.settings.restore_delay;
    match outlook {
        _ if failure.last_move.is_none() && facts.is_better_asked_by_node(outlook) => {
            Some(failure.since)
        }
        Outlook::Served | Outlook::ServedByPeers => failure.once_retried(delay),
        // The original name has failed before, so there is no hurry, and the cache may be about to
        // come back.
        _ if failure.last_move.is_some() => failure.once_retried(Duration::ZERO),
        // The delay is for the proxy, so a pod that has waited for it once does not wait again for
        // each container.
        Outlook::Fails(Obstacle::NoProxy) => {
            let waiting_since = failure
                .pod_moved_at
                .map_or(failure.since, |moved| moved.min(failure.since));
            Some(after(waiting_since, delay))
        }
        Outlook::Unsure(Obstacle::NotCached | Obstacle::StillFilling) => {
            Some(after(failure.since, CAUSE_DELAY.min(delay)))
        }
        Outlook::Unsure(_) | Outlook::Fails(_) => Some(failure.since),
    }
}

/// When a container that fails under its original name gets the proxy's, if ever.
fn rescue_time(facts: &Facts, outlook: &Outlook, failure: &Failure) -> Option<Timestamp> {
    if facts.is_never_renamed() || facts.is_private_to_others() {
        return None;
    }
    if outlook.is_served() {
        return Some(failure.since);
    }
    // Without kuik the node would hold what it has run before under the original name. With kuik it
    // may hold that under the proxy's, which then starts with no pull at all. No fact tells for
    // sure, so that name is tried once.
    let may_have_been_served = facts
        .image
        .is_some_and(|image| image.served_digest.is_some());
    let may_be_on_node = may_have_been_served && facts.pull_policy != PullPolicy::Always;
    if may_be_on_node && failure.last_move.is_none() {
        return failure.once_retried(facts.settings.restore_delay);
    }
    None
}

fn after(time: Timestamp, delay: Duration) -> Timestamp {
    time.checked_add(delay).unwrap_or(Timestamp::MAX)
}

impl Failure<'_> {
    /// The count to record with the next move.
    pub fn next_count(&self) -> u32 {
        match self.last_move {
            Some(last) if self.now < after(last.time.0, INCIDENT_GAP) => {
                last.count.saturating_add(1)
            }
            _ => 1,
        }
    }

    /// The time to leave a name that may well work. A move during a pull that then succeeds
    /// restarts the container, and the kubelet retries before `delay` is over. So there is no such
    /// time until a retry has failed.
    fn once_retried(&self, delay: Duration) -> Option<Timestamp> {
        self.has_retry_failed.then(|| after(self.since, delay))
    }

    fn pause_ends(&self) -> Timestamp {
        let Some(last) = self.last_move.filter(|last| last.count > FREE_MOVES) else {
            return Timestamp::MIN;
        };
        let doublings = (last.count - FREE_MOVES - 1).min(16);
        // The failure came after the move, whatever the clock of the one who recorded that says.
        after(
            last.time.0.min(self.since),
            (FIRST_PAUSE * (1 << doublings)).min(LONGEST_PAUSE),
        )
    }
}

impl Facts<'_> {
    /// Why the container may not have the proxy's name at all, although the cache may serve it.
    pub fn rename_obstacle(&self) -> Option<Exclusion> {
        match &self.scope {
            Scope::Ignored(why) | Scope::CacheOnly(why) => Some(why.clone()),
            _ if self.is_short_name && self.proxies.has_cri_o => Some(Exclusion::ShortName),
            Scope::Routed | Scope::RescueOnly(_) => None,
        }
    }

    fn is_never_renamed(&self) -> bool {
        !self.settings.rewrite_images || self.rename_obstacle().is_some()
    }

    /// Whether its runtime asks the proxy first, under the container's own name.
    pub fn has_mirror(&self) -> bool {
        self.settings.relies_on_mirror(self.proxies) && self.proxies.are_ready
    }

    /// A proxy that its runtime does not use as a mirror is unready, and still serves its own name.
    fn has_proxy(&self) -> bool {
        let may_be_bypassed = self.settings.has_mirror() && !self.is_never_renamed();
        self.proxies.are_ready || (may_be_bypassed && self.proxies.are_running)
    }

    /// Whether the image is private, and this pod is not known to be one that may have it.
    fn is_private_to_others(&self) -> bool {
        self.image
            .is_some_and(|image| image.is_served_to(self.identity) != Some(true))
    }

    /// Whether the image is private, and the cache cannot stand between the pod and the registry.
    /// The proxy has no login to ask with, and the node has.
    fn is_better_asked_by_node(&self, outlook: &Outlook) -> bool {
        self.image.is_some_and(|image| {
            image.access.is_some() && (image.is_outdated || *outlook == Outlook::ServedByPeers)
        })
    }

    /// Whether only a node has said what the image's tag means. Such an image is given to a pod only
    /// after its own pull has failed.
    pub fn is_unconfirmed(&self) -> bool {
        self.image.is_some_and(|image| image.is_unconfirmed)
    }

    fn is_served_by_peers(&self) -> bool {
        let Some(image) = self.image else {
            return false;
        };
        let is_served_by_cache = self.is_cache_ready && image.is_ready;
        self.settings.peers
            && !is_served_by_cache
            && self.is_held_by_peers
            && image.is_served_to(self.identity) == Some(true)
    }

    /// What would come of a pull through the proxy.
    pub fn outlook(&self) -> Outlook {
        if self.is_withdrawn {
            return Outlook::Fails(Obstacle::Withdrawn);
        }
        if !self.has_proxy() {
            return Outlook::Fails(Obstacle::NoProxy);
        }
        if self.is_served_by_peers() {
            return Outlook::ServedByPeers;
        }
        let namespace = &self.identity.namespace;
        if let Some(message) = self.image.and_then(|image| image.failure_for(namespace)) {
            return Outlook::Fails(Obstacle::FillFailed(message));
        }
        let Some(image) = self.image.filter(|image| image.is_ready) else {
            return match (self.node_only, self.image) {
                (Some(sign), _) => Outlook::Fails(Obstacle::NodeOnly(sign)),
                _ if !self.is_cache_ready => Outlook::Unsure(Obstacle::CacheDown),
                (None, Some(_)) => Outlook::Unsure(Obstacle::StillFilling),
                (None, None) => Outlook::Unsure(Obstacle::NotCached),
            };
        };
        if !self.is_cache_ready {
            // The proxy then asks upstream itself, and has no credentials.
            return match image.access {
                Some(_) => Outlook::Fails(Obstacle::CacheDown),
                None => Outlook::Unsure(Obstacle::CacheDown),
            };
        }
        match (
            image.is_served_to(self.identity),
            image.first_missing(self.platforms),
        ) {
            (Some(false), _) if image.is_node_copy => Outlook::Fails(Obstacle::OtherNamespace),
            (Some(false), _) => Outlook::Fails(Obstacle::CredentialsRefused),
            (None, _) => Outlook::Fails(Obstacle::CredentialsUnchecked),
            (Some(true), Some(platform)) => {
                Outlook::Unsure(Obstacle::PlatformMissing(platform.clone()))
            }
            (Some(true), None) => Outlook::Served,
        }
    }

    /// Whether a new container would start from the cache if its registry were down, or else what
    /// is in the way.
    pub fn survives_outage(&self) -> Result<(), Obstacle> {
        if let Scope::Ignored(why) = &self.scope {
            return Err(Obstacle::Excluded(why.clone()));
        }
        // A mirror serves a pod under its own name.
        if !self.settings.relies_on_mirror(self.proxies) {
            if let Some(why) = self.rename_obstacle() {
                return Err(Obstacle::Excluded(why));
            }
            if !self.settings.rewrite_images {
                return Err(Obstacle::NoRoute);
            }
        }
        match self.outlook() {
            Outlook::Served | Outlook::ServedByPeers => Ok(()),
            Outlook::Fails(Obstacle::CredentialsRefused | Obstacle::CredentialsUnchecked)
                if self.is_served_by_node_login() =>
            {
                Ok(())
            }
            Outlook::Unsure(obstacle) | Outlook::Fails(obstacle) => Err(obstacle),
        }
    }

    fn is_served_by_node_login(&self) -> bool {
        self.has_mirror()
            && self.image.is_some_and(|image| {
                image.is_served_by_node_login() && image.first_missing(self.platforms).is_none()
            })
    }

    /// Like [`Self::survives_outage`], for an image in this place of a pod.
    pub fn survives_outage_at(&self, place: Place) -> Result<(), Obstacle> {
        self.survives_outage()?;
        let is_volume = matches!(place, Place::Volume { .. });
        let is_rewritten_at_admission = self.settings.rewrite_policy == RewritePolicy::Always
            && decide(self, Occasion::FinalAdmission) == Decision::Use(Name::Proxy);
        if is_volume && !self.has_mirror() && !is_rewritten_at_admission {
            return Err(Obstacle::Immovable);
        }
        Ok(())
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Excluded(why) => return why.fmt(f),
            Self::NoRoute => "the cache neither rewrites images nor is a mirror",
            Self::NoProxy => "its node has no kuik proxy that is ready",
            Self::CacheDown => "the image cache is not running",
            Self::NotCached => "it is not cached",
            Self::StillFilling => "it is still being cached",
            Self::FillFailed(why) => return write!(f, "it could not be cached: {why}"),
            Self::NodeOnly(NodeOnly::Login) => {
                "its registry refuses the cache, which lacks the nodes' login"
            }
            Self::NodeOnly(NodeOnly::Route) => "the cache cannot reach its registry",
            Self::CredentialsRefused => {
                "it is private, and its registry has accepted no pull secret of this pod"
            }
            Self::CredentialsUnchecked => {
                "it is private, and this pod's pull secrets have not been checked yet"
            }
            Self::OtherNamespace => {
                "it came from a node, and is served only to the namespaces that have run it"
            }
            Self::Immovable => {
                "its pods go to the cache only after a failed pull, and an image volume cannot be \
                 moved then"
            }
            Self::Withdrawn => "it is withdrawn",
            Self::PlatformMissing(platform) => return write!(f, "it is not cached for {platform}"),
        })
    }
}
