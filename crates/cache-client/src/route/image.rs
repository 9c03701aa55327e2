//! What routing needs to know of an image, read from its CachedImage.

use kuik_core::{
    Digest, ImageRef, Platform,
    api::cache::{
        Access, CachedImage, TAG_HELD, UP_TO_DATE, UPSTREAM_KNOWN, phase, upstream_state,
    },
    conditions::{self, READY},
};
use registry_access::pull_secrets::PullIdentity;
use withdrawals::WITHDRAWN;

use crate::registries::OUTAGE_REASONS;

/// What the cache says of one image.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageFacts {
    /// The image, as a registry sees it.
    pub image: ImageRef,
    /// Whether it is served without its registry.
    pub is_ready: bool,
    /// The reason and the message of the failed fill that keeps it from being ready.
    pub failure: Option<(String, String)>,
    /// The reason of the failed refresh, or the failed check of upstream, of an image that is
    /// ready.
    pub refresh_failure: Option<String>,
    /// Whether its tag has moved, and the cache has failed to get the new content.
    pub is_outdated: bool,
    /// The digest that the cache serves, or last did.
    pub served_digest: Option<Digest>,
    /// Whether it came from a node, and so shows nothing of what the cache can pull.
    pub is_node_copy: bool,
    /// Whether only a node has said what its tag means.
    pub is_unconfirmed: bool,
    /// Whether new pods are pinned to `served_digest`, because its tag is held when it moves.
    pub is_pinned: bool,
    /// Who is served, if the image is private.
    pub access: Option<Access>,
    /// The platforms that upstream offers and the cache lacks.
    pub missing_platforms: Vec<Platform>,
}

/// What one image shows about its registry. Images are indexed by this.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum RegistryKey {
    /// An image of this registry is cached.
    Cached(String),
    /// The registry wants credentials that the cache lacks.
    Refuses(String),
    /// The cache cannot reach it for an image that is not cached.
    Unreachable(String),
    /// The last request to it failed, although it has answered before.
    Failing(String),
}

/// A sign that only nodes can pull from a registry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeOnly {
    /// They have a login that the cache lacks.
    Login,
    /// They have a route, a mirror or a certificate authority that the cache lacks.
    Route,
}

impl NodeOnly {
    /// Judges a registry from which nothing has been cached by its other images, so that a new tag
    /// loses no time.
    pub fn of(
        registry: &str,
        identity: &PullIdentity,
        is_shown: impl Fn(&RegistryKey) -> bool,
    ) -> Option<Self> {
        if is_shown(&RegistryKey::Cached(registry.into())) {
            return None;
        }
        if identity.secrets.is_empty() && is_shown(&RegistryKey::Refuses(registry.into())) {
            return Some(Self::Login);
        }
        is_shown(&RegistryKey::Unreachable(registry.into())).then_some(Self::Route)
    }
}

impl ImageFacts {
    /// Gives `None` for an object whose image is invalid.
    pub fn of(object: &CachedImage) -> Option<Self> {
        let status = object.own_status().cloned().unwrap_or_default();
        let failed = |kind| conditions::find_false(&status.conditions, kind);
        let mut failure = None;
        if status.phase.as_deref() == Some(phase::ERR_IMAGE_PULL) {
            failure = failed(READY).map(|ready| (ready.reason.clone(), ready.message.clone()));
        }
        let served = object.served().unwrap_or_default();
        Some(Self {
            image: object.image()?,
            is_ready: object.is_ready() && object.own_status().is_some(),
            failure,
            refresh_failure: failed(UPSTREAM_KNOWN)
                .or(failed(UP_TO_DATE))
                .map(|condition| condition.reason.clone()),
            is_outdated: object.upstream_state() == Some(upstream_state::MOVED)
                && failed(UP_TO_DATE)
                    .is_some_and(|failed| ![TAG_HELD, WITHDRAWN].contains(&failed.reason.as_str())),
            is_pinned: status.tag_hold.is_some() && !served.unconfirmed,
            missing_platforms: status
                .missing_platforms
                .iter()
                .filter_map(|text| text.parse().ok())
                .collect(),
            served_digest: served.root(),
            is_node_copy: status.filled_from_node.is_some(),
            is_unconfirmed: served.unconfirmed,
            access: served.access,
        })
    }

    /// Whether the cache has found that the name stands for withdrawn content.
    pub fn is_withdrawn(&self) -> bool {
        let failure = self.failure.as_ref();
        failure.is_some_and(|(reason, _)| reason == WITHDRAWN)
    }

    /// The message of its failed fill, without what that says of the pull secrets of others.
    pub fn failure_for(&self, namespace: &str) -> Option<String> {
        let (_, message) = self.failure.as_ref()?;
        let is_about_others = |clause: &&str| {
            ["Secret ", "ServiceAccount "].iter().any(|kind| {
                let mut names = clause.split(kind).skip(1);
                names.any(|rest| {
                    let name = rest.split(' ').next().unwrap_or_default();
                    name.split_once('/').is_some_and(|(of, _)| of != namespace)
                })
            })
        };
        let own: Vec<_> = message
            .split("; ")
            .filter(|clause| !is_about_others(clause))
            .collect();
        Some(own.join("; "))
    }

    /// What it shows about its registry.
    pub fn registry_keys(&self) -> Vec<RegistryKey> {
        let registry = || self.image.repo().registry().to_owned();
        let mut keys = Vec::new();
        let mut fill_reason = self.failure.as_ref().map(|(reason, _)| reason.as_str());
        if self.is_node_copy {
            fill_reason = self.refresh_failure.as_deref();
        } else if self.is_ready {
            keys.push(RegistryKey::Cached(registry()));
        }
        match fill_reason {
            Some("Unauthorized") => keys.push(RegistryKey::Refuses(registry())),
            Some("Unreachable") => keys.push(RegistryKey::Unreachable(registry())),
            _ => {}
        }
        if fill_reason
            .or(self.refresh_failure.as_deref())
            .is_some_and(|reason| OUTAGE_REASONS.contains(&reason))
        {
            keys.push(RegistryKey::Failing(registry()));
        }
        keys
    }

    /// Whether a pod with these credentials is served, or `None` while the cache has not checked
    /// them.
    pub fn is_served_to(&self, identity: &PullIdentity) -> Option<bool> {
        let Some(access) = &self.access else {
            return Some(true);
        };
        let mut namespaces = access.namespaces.iter();
        if namespaces.any(|namespace| **namespace == *identity.namespace) {
            return Some(true);
        }
        // No login has been shown to be good for content that upstream has never shown.
        if self.is_unconfirmed {
            return Some(false);
        }
        let names: Vec<String> = identity.sources().map(|(name, _)| name).collect();
        let is_admitted = |name| access.accepted.contains(name) || access.tolerated.contains(name);
        if access.every_pod || names.iter().any(is_admitted) {
            return Some(true);
        }
        names
            .iter()
            .all(|name| access.refused.contains(name))
            .then_some(false)
    }

    /// Whether a node's own login is enough, where the node shows that to its mirror.
    pub fn is_served_by_node_login(&self) -> bool {
        self.access.as_ref().is_some_and(|access| access.node_login)
    }

    /// The first of `platforms` for which upstream has something that the cache lacks.
    pub fn first_missing<'a>(&self, platforms: &'a [Platform]) -> Option<&'a Platform> {
        platforms.iter().find(|wanted| {
            self.missing_platforms
                .iter()
                .any(|missing| wanted.accepts(missing))
        })
    }
}
