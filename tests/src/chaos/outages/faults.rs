//! The ways in which a registry fails for one kind of request alone.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use fastrand::Rng;
use kuik_core::Digest;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    Local,
    front::{Auth, Fault, Front, Seen},
    image::{INDEX, Image},
};

pub const PASSWORD: &str = "sesame";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Token,
    Manifest,
    Blob,
    /// The referrers API, and the tags that signatures have.
    Referrers,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Caller {
    Anonymous,
    LoggedIn,
}

#[derive(Clone, Copy, Debug)]
enum Symptom {
    Hang,
    Drip,
    Status(u16),
    RateLimit,
    WebPage,
}

/// What happens to one kind of request from one kind of caller.
#[derive(Clone, Copy, Debug)]
pub struct RegistryFault {
    kind: Kind,
    caller: Caller,
    symptom: Symptom,
}

impl RegistryFault {
    /// Every combination, in an order that follows from `rng`.
    pub fn shuffled(rng: &mut Rng) -> Vec<Self> {
        let mut shuffled = Vec::new();
        for kind in [Kind::Token, Kind::Manifest, Kind::Blob, Kind::Referrers] {
            for caller in [Caller::Anonymous, Caller::LoggedIn] {
                let server_error = [500, 502, 503, 522][rng.usize(..4)];
                let statuses = [401, 403, 404, server_error].map(Symptom::Status);
                let others = [
                    Symptom::Hang,
                    Symptom::Drip,
                    Symptom::RateLimit,
                    Symptom::WebPage,
                ];
                shuffled.extend(statuses.into_iter().chain(others).map(|symptom| Self {
                    kind,
                    caller,
                    symptom,
                }));
            }
        }
        rng.shuffle(&mut shuffled);
        shuffled
    }

    fn fault_for(self, seen: &Seen) -> Option<Fault> {
        let uri = &seen.uri;
        let is_affected = match self.kind {
            Kind::Token => seen.is_for_token(),
            Kind::Manifest => uri.contains("/manifests/"),
            Kind::Blob => uri.contains("/blobs/"),
            // A 404 for a signature's tag alone is how a registry says that it was deleted.
            Kind::Referrers if matches!(self.symptom, Symptom::Status(404)) => {
                uri.contains("/referrers/")
            }
            Kind::Referrers => uri.contains("/referrers/") || uri.contains("/manifests/sha256-"),
        };
        let caller = if seen.is_logged_in() {
            Caller::LoggedIn
        } else {
            Caller::Anonymous
        };
        if !is_affected || caller != self.caller {
            return None;
        }
        match self.symptom {
            Symptom::Hang => Fault::hang(),
            Symptom::Drip => Some(Fault::Drip(Duration::from_secs(1))),
            Symptom::Status(code) => Fault::status(code),
            Symptom::RateLimit => Fault::rate_limit(2),
            Symptom::WebPage => Fault::web_page(),
        }
    }
}

/// How a registry lists referrers.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    Api,
    FallbackTag,
}

/// A registry with public and private repositories, which can have one fault at a time.
pub struct FaultyRegistry {
    pub front: Front,
    listing: Listing,
    /// The descriptor of each image's referrer. docker-registry lacks that API, so the front plays
    /// it.
    referrers: Arc<Mutex<HashMap<String, Value>>>,
}

impl FaultyRegistry {
    pub fn start(local: &Local, listing: Listing) -> Result<Self> {
        let registry = Self {
            front: Front::new(&local.sandbox, &local.upstream)?,
            listing,
            referrers: Arc::default(),
        };
        registry.front.require(Auth::Hub(&[PASSWORD]));
        registry.set(None);
        Ok(registry)
    }

    pub fn set(&self, fault: Option<RegistryFault>) {
        let has_api = self.listing == Listing::Api;
        let referrers = self.referrers.clone();
        self.front
            .when_asked_for_token(move |seen| fault?.fault_for(seen));
        self.front.when(move |seen| {
            if let Some(fault) = fault.and_then(|fault| fault.fault_for(seen)) {
                return Some(fault);
            }
            let (_, subject) = seen.uri.split_once("/referrers/").filter(|_| has_api)?;
            let listed = Vec::from_iter(referrers.lock().get(subject).cloned());
            Fault::reply(
                json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": listed}).to_string(),
            )
        });
    }

    /// Pushes `referrer` to the repository `path`, and lists it for `subject`.
    pub async fn attach(
        &self,
        local: &Local,
        path: &str,
        subject: &Digest,
        referrer: &Image,
    ) -> Result<()> {
        let (tag, content) = match self.listing {
            Listing::Api => (format!("referrer-{}", subject.hex()), referrer.clone()),
            Listing::FallbackTag => (
                format!("sha256-{}", subject.hex()),
                Image::index(vec![referrer.clone()]),
            ),
        };
        local
            .upstream
            .push(&format!("{path}:{tag}"), &content)
            .await?;
        let descriptor = crate::image::descriptor(referrer.media_type, &referrer.manifest);
        self.referrers
            .lock()
            .insert(subject.to_string(), descriptor);
        Ok(())
    }
}
