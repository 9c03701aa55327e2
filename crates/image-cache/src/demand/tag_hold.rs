//! Which tags are held when they move, and what releases them.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kuik_core::{
    Repo,
    api::cache::HoldMovedTags,
    duration::{self, InvalidDuration},
    pattern::Pattern,
};
use oci_registry::signatures::{InvalidKey, PublicKey};

const MAX_KEYS: usize = 16;
const SHORTEST_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_CHECK_INTERVAL: Duration = Duration::from_secs(300);

/// What releases the new digest of a tag. With neither an age nor a key, only a person does.
#[derive(Debug, Default)]
pub struct TagHoldPolicy {
    pub minimum_age: Option<Duration>,
    pub keys: Vec<PublicKey>,
}

/// The policy of the flags, for the repositories whose Repository has none.
#[derive(Default)]
pub struct DefaultTagHold {
    pub repositories: Vec<Pattern>,
    pub policy: Arc<TagHoldPolicy>,
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidTagHold {
    #[error("minimumAge: {0}")]
    Age(InvalidDuration),
    #[error("publicKeys[{0}]: {1}")]
    Key(usize, InvalidKey),
    #[error("publicKeys has more than {MAX_KEYS} entries")]
    TooManyKeys,
}

impl TagHoldPolicy {
    pub fn parse(spec: &HoldMovedTags) -> Result<Self, InvalidTagHold> {
        if spec.public_keys.len() > MAX_KEYS {
            return Err(InvalidTagHold::TooManyKeys);
        }
        let mut keys = Vec::new();
        for (position, pem) in spec.public_keys.iter().enumerate() {
            let key = PublicKey::from_pem(pem.as_bytes());
            keys.push(key.map_err(|why| InvalidTagHold::Key(position, why))?);
        }
        let minimum_age = spec.minimum_age.as_deref().map(duration::parse);
        Ok(Self {
            minimum_age: minimum_age.transpose().map_err(InvalidTagHold::Age)?,
            keys,
        })
    }

    /// When a digest comes of age that was first seen at this time, if ever.
    pub fn release_time(&self, first_seen: Timestamp) -> Option<Timestamp> {
        first_seen.checked_add(self.minimum_age?).ok()
    }

    /// How often upstream is asked about such a tag. Its pods are pinned, so no pull shows a move.
    pub fn check_interval(&self) -> Duration {
        let part_of_age = self.minimum_age.map_or(Duration::MAX, |age| age / 4);
        part_of_age.clamp(SHORTEST_CHECK_INTERVAL, LONGEST_CHECK_INTERVAL)
    }
}

impl DefaultTagHold {
    pub(super) fn of(&self, repo: &Repo) -> Option<Arc<TagHoldPolicy>> {
        let matches = |pattern: &Pattern| pattern.is_match(repo.as_str());
        self.repositories
            .iter()
            .any(matches)
            .then(|| self.policy.clone())
    }
}
