//! A registry for several tenants, whose answers a scenario scripts.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::Result;
use axum::response::IntoResponse;
use http::StatusCode;
use kuik_core::Digest;
use oci_registry::Credential;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    front::{Fault, Front, Seen},
    registry::Registry,
    sandbox::Sandbox,
};

/// Repositories under this path take the account `user`, with any password that starts with
/// [`VALID`] and has not been revoked.
pub const BY_SECRET: &str = "by-secret";
/// Repositories under this path take the account `node`, with the same passwords.
pub const BY_NODE: &str = "by-node";
/// What every good password starts with.
pub const VALID: &str = "valid-";
const SLOW_ANSWER: Duration = Duration::from_secs(3);

/// How the registry answers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Behaviour {
    /// At once.
    #[default]
    Well,
    /// After three seconds, each time.
    Slow,
    /// Never.
    Hanging,
    /// With 429.
    RateLimiting,
    /// With 503.
    Down,
}

#[derive(Default)]
struct Script {
    behaviour: Behaviour,
    revoked: HashSet<String>,
    /// A blob, and what releases its second half.
    held: Option<(Digest, CancellationToken)>,
}

/// A front before the upstream registry.
pub struct ScriptedRegistry {
    /// Its server.
    pub front: Front,
    script: Arc<Mutex<Script>>,
}

impl ScriptedRegistry {
    /// Starts well.
    pub fn start(sandbox: &Sandbox, upstream: &Registry) -> Result<Self> {
        let front = Front::new(sandbox, upstream)?;
        let script = Arc::<Mutex<Script>>::default();
        let shared = script.clone();
        front.when(move |seen| shared.lock().answer(seen));
        Ok(Self { front, script })
    }

    /// Changes how it answers from now on.
    pub fn behave(&self, behaviour: Behaviour) {
        self.script.lock().behaviour = behaviour;
    }

    /// Stops each download of a blob half way, until the token is cancelled.
    pub fn hold(&self, blob: Digest) -> CancellationToken {
        let released = CancellationToken::new();
        self.script.lock().held = Some((blob, released.clone()));
        released
    }

    /// Refuses a password from now on.
    pub fn revoke(&self, password: &str) {
        self.script.lock().revoked.insert(password.into());
    }
}

impl Script {
    fn answer(&self, seen: &Seen) -> Option<Fault> {
        let challenge = (
            StatusCode::UNAUTHORIZED,
            [("www-authenticate", r#"Basic realm="scripted""#)],
        );
        match (self.behaviour, self.admits(seen)) {
            (Behaviour::Well, true) => {
                let held = self.held.as_ref();
                let (_, released) = held.filter(|(blob, _)| seen.uri.ends_with(blob.as_str()))?;
                Some(Fault::Hold(released.clone()))
            }
            (Behaviour::Well, false) => Fault::reply(challenge),
            (Behaviour::Slow, true) => Some(Fault::Delay(SLOW_ANSWER)),
            (Behaviour::Slow, false) => Some(Fault::Late(SLOW_ANSWER, challenge.into_response())),
            (Behaviour::Hanging, _) => Fault::hang(),
            (Behaviour::RateLimiting, _) => Fault::rate_limit(5),
            (Behaviour::Down, _) => Fault::status(503),
        }
    }

    fn admits(&self, seen: &Seen) -> bool {
        let account = match seen.uri.split('/').nth(2) {
            Some(BY_SECRET) => "user",
            Some(BY_NODE) => "node",
            _ => return true,
        };
        let login = seen.header("authorization").strip_prefix("Basic ");
        let Some(Credential::Basic { username, password }) =
            login.and_then(Credential::from_encoded)
        else {
            return false;
        };
        username == account && password.starts_with(VALID) && !self.revoked.contains(&password)
    }
}
