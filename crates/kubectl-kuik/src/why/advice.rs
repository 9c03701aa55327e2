//! What to try next for one container's image. Nothing here does I/O.

use cache_client::route::{Cover, Exclusion, NodeOnly, Obstacle};
use kuik_core::{
    api::cache::{CachedImage, NAMESPACE_LIMIT},
    conditions::{self, READY},
    rewrite::MOVE_REFUSED,
    text::some_of,
};

use super::{PodEvent, cause::Cause};
use crate::routing::{Installation, Routing, Subject};

const SERVED: &str = "nothing: the image is served with or without its registry";
const CREDENTIALS_ADVICE: &str = "give the pod or its ServiceAccount a pull secret that the \
                                  registry accepts. If only nodes have a login, turn the mirror \
                                  on, or give the cache that login";

/// What is known of one container whose image is valid.
pub struct Situation<'a> {
    pub subject: Subject<'a>,
    pub installation: &'a Installation,
    pub object: Option<&'a CachedImage>,
    /// The webhook's answer, if the caller may not read the cache's objects.
    pub told: Option<Cover>,
    pub has_alternates: bool,
    /// Whether the cache has found the image's registry down.
    pub is_registry_down: bool,
    pub events: &'a [PodEvent],
}

impl Situation<'_> {
    pub fn advice(&self) -> String {
        self.against_cause().unwrap_or_else(|| self.by_cover())
    }

    fn cause(&self) -> Option<Cause> {
        let failure = self.subject.slot.status(self.subject.pod)?.pull_failure()?;
        let reported = Cause::of(failure);
        // The policy would refuse the image even if what an earlier event names were mended.
        if reported == Cause::Policy {
            return Some(reported);
        }
        let image = self.subject.image.to_string();
        let events = self.events.iter().rev();
        let hidden = events
            .filter(|event| event.message.contains(&image))
            .find_map(|event| Cause::behind_mirror(&event.reason));
        Some(hidden.unwrap_or(reported))
    }

    /// Whether it fails for want of an answer. A refusal in an outage is the cache's, which goes by the
    /// registry's last answer.
    fn is_unanswered(&self) -> bool {
        match self.cause() {
            Some(Cause::NoAnswer) => true,
            Some(Cause::Login | Cause::Unknown) => self.is_registry_down,
            Some(Cause::Policy | Cause::NotFound) | None => false,
        }
    }

    /// The advice for a failure that it would not help to cache the image for.
    fn against_cause(&self) -> Option<String> {
        let cause = self.cause()?;
        if self.events.iter().any(|event| event.reason == MOVE_REFUSED) {
            return Some(format!(
                "an admission rule keeps this pod's image from being changed, as its event {MOVE_REFUSED} \
                 says: mend what that names, or replace the pod"
            ));
        }
        match cause {
            Cause::Policy => Some(
                "the node's signature policy refuses it: sign the image, or change that policy"
                    .into(),
            ),
            Cause::Login if !self.subject.is_rewritten() && !self.is_unanswered() => {
                Some(self.against_refusal())
            }
            _ => None,
        }
    }

    fn pull_secrets(&self) -> String {
        let identity = self.subject.pod.spec.pull_identity(self.subject.namespace);
        some_of(&identity.secrets, 3)
    }

    fn against_refusal(&self) -> String {
        let registry = self.subject.image.repo().registry();
        match self.pull_secrets().as_str() {
            "" => format!(
                "{registry} wants a login, and the pod has no pull secret: check the image's name, and give \
                 the pod or its ServiceAccount one"
            ),
            secrets => format!(
                "{registry} refuses the pull secret {secrets}: check the image's name, and renew that login"
            ),
        }
    }

    /// For a private image that the cache has, and does not give to this pod.
    fn against_missing_grant(&self, obstacle: &Obstacle) -> String {
        if self.is_unanswered() {
            format!(
                "{obstacle}; the registry cannot be asked now: give the pod a pull secret that was \
                 accepted before, which status.access of the CachedImage lists, or wait for the registry"
            )
        } else if self.cause() == Some(Cause::NotFound) {
            format!(
                "its registry no longer has it, and the cached copy is private: {CREDENTIALS_ADVICE}"
            )
        } else {
            format!("{obstacle}: {CREDENTIALS_ADVICE}")
        }
    }

    fn by_cover(&self) -> String {
        match self.installation {
            Installation::Absent => self.without_cache().into(),
            Installation::NoWebhook => self.against(&Obstacle::Excluded(Exclusion::NoWebhook)),
            Installation::Hidden => self.for_a_tenant().into(),
            Installation::Unknown(why) => {
                format!("whether the cache would serve it is unknown, since {why}")
            }
            Installation::Routing(routing) => {
                let nodes = routing.nodes_for(self.subject.pod);
                match routing.survives_outage(self.subject, &nodes) {
                    Ok(()) => self.when_served(routing).into(),
                    Err(obstacle) => self.against(&obstacle),
                }
            }
        }
    }

    fn for_a_tenant(&self) -> &'static str {
        match self.told {
            Some(Cover::Served | Cover::ServedByPeers) if self.is_failing() => {
                "the image is cached: if the node's next try fails too, tell the cluster's \
                 administrator"
            }
            Some(Cover::Served | Cover::ServedByPeers) => SERVED,
            Some(Cover::NotServed(_)) => self.without_cache(),
            Some(Cover::Unchecked(_)) | None => "ask the cluster's administrator to run this",
        }
    }

    fn is_failing(&self) -> bool {
        let status = self.subject.slot.status(self.subject.pod);
        status.is_some_and(|status| status.pull_failure().is_some())
    }

    fn against(&self, obstacle: &Obstacle) -> String {
        match obstacle {
            // The line about the cache has the registry's own words already.
            Obstacle::FillFailed(_) => self.after_failed_fill().into(),
            Obstacle::Excluded(Exclusion::NoWebhook) => {
                format!("{obstacle}: apply the cache's manifests again")
            }
            Obstacle::NoProxy => {
                format!("{obstacle}: look at the pod of kuik-image-cache-proxy there")
            }
            Obstacle::CacheDown => {
                format!("{obstacle}, so the image needs its registry: run kubectl kuik status")
            }
            Obstacle::StillFilling if self.is_unanswered() => self.without_cache().into(),
            Obstacle::StillFilling => format!("{obstacle}; until then it needs its registry"),
            Obstacle::CredentialsRefused | Obstacle::CredentialsUnchecked => {
                self.against_missing_grant(obstacle)
            }
            Obstacle::NodeOnly(NodeOnly::Login) => format!("{obstacle}: {CREDENTIALS_ADVICE}"),
            Obstacle::OtherNamespace => format!(
                "{obstacle}: push it to a registry, or run it once on a node that can pull it"
            ),
            Obstacle::PlatformMissing(_) => {
                format!("{obstacle}: add that to --arch, or wait until it is fetched")
            }
            Obstacle::Immovable => {
                format!("{obstacle}: turn the mirror on, or use --rewrite-policy=Always")
            }
            Obstacle::Withdrawn => {
                format!("{obstacle}: use another image; kubectl get imagewithdrawals says why")
            }
            Obstacle::NoRoute => format!("{obstacle}: turn either on"),
            Obstacle::Excluded(_) if self.is_failing() && !self.has_alternates => {
                self.when_left_alone(obstacle)
            }
            Obstacle::Excluded(_) | Obstacle::NotCached | Obstacle::NodeOnly(NodeOnly::Route) => {
                format!("{obstacle}; {}", self.without_cache())
            }
        }
    }

    /// It would not help such a pod to bring its image into the cache.
    fn when_left_alone(&self, obstacle: &Obstacle) -> String {
        match self.cause() {
            Some(Cause::Login) => self.against_refusal(),
            Some(Cause::NotFound) => {
                format!("{obstacle}, and its registry does not have it: check the tag")
            }
            _ => format!(
                "{obstacle}, so it needs its registry: have the cache take it on, or list an equivalent \
                 repository in an AlternateImageSource"
            ),
        }
    }

    fn when_served(&self, routing: &Routing) -> &'static str {
        if !self.is_failing() {
            SERVED
        } else if !routing.settings.rewrite_images {
            "the image is cached: wait for the node's next try, and check that its runtime uses \
             the mirror"
        } else if self.subject.is_rewritten() {
            "the image is cached: wait for the node's next try, and check that its runtime trusts \
             the proxy's address"
        } else if routing.is_repair_down {
            "the image is cached, but no replica repairs pods: run kubectl kuik status"
        } else {
            "the image is cached: wait until the pod is moved to the cache"
        }
    }

    fn after_failed_fill(&self) -> &'static str {
        match self.reason_of_ready() {
            Some("Unauthorized") if self.cause() != Some(Cause::NotFound) => CREDENTIALS_ADVICE,
            Some(NAMESPACE_LIMIT) => {
                "use fewer images in this namespace, or have its limit in the cache raised"
            }
            Some("DiskFull" | "StoreFull" | "StoreUnavailable" | "StoreFailed") => {
                "mend the cache's store"
            }
            Some("NotFound") if !self.is_failing() => {
                "its registry does not have it, so only nodes do: push it again, or bring it with \
                 kubectl kuik import"
            }
            Some("NotFound") if !self.has_alternates => {
                "check the tag: the registry does not have it"
            }
            _ => self.without_cache(),
        }
    }

    fn reason_of_ready(&self) -> Option<&str> {
        let status = self.object?.status.as_ref()?;
        Some(&conditions::find(&status.conditions, READY)?.reason)
    }

    fn without_cache(&self) -> &'static str {
        if self.is_failing() && self.has_alternates {
            "read the pod's events for what each alternate answered"
        } else if self.cause() == Some(Cause::NotFound) {
            "its registry does not have it: check the tag, push it again, or bring it with kubectl kuik import"
        } else if self.is_unanswered() {
            "its registry does not answer: bring the image with kubectl kuik import, or list an equivalent \
             repository in an AlternateImageSource"
        } else if self.is_failing() {
            "list an equivalent repository in an AlternateImageSource, or bring the image with \
             kubectl kuik import"
        } else if self.has_alternates {
            "run kubectl kuik audit, which checks its alternates"
        } else {
            "it needs its registry: have the image cache take it on, or list an alternate"
        }
    }
}
