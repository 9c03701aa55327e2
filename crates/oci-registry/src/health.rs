//! What a client has learned of each registry, which all of its requests go by.
//!
//! - After a 429, that credential leaves the registry alone for as long as it was asked to.
//!   Downloads of blobs are paused apart from the rest, because a registry that meters manifests
//!   goes on serving layers.
//! - A login that has failed is not tried again for a while, so that a stale pull secret cannot get
//!   an account locked.
//! - Failures in a row, and the quota in the rate-limit headers, are kept for callers that can put
//!   work off.
//!
//! The time is an argument, so nothing here reads the clock.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use kuik_core::{Repo, expiring::ExpiringMap};
use parking_lot::Mutex;

use crate::{Credential, Error, access::Access, reply::MAX_RETRY_AFTER};

/// The pause after a 429 without `Retry-After`. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// How long a failed login is not tried again. It doubles with each further failure.
const FIRST_REFUSAL: Duration = Duration::from_secs(10);
const LONGEST_REFUSAL: Duration = Duration::from_secs(300);
/// How long a penalty is remembered in order to double the next, and how long a quota is believed.
const MEMORY: Duration = Duration::from_secs(3600);
const FAILURES_IN_A_ROW: u32 = 2;
/// A registry that is not asked again stops counting as failing after this long.
const FAILURE_MEMORY: Duration = Duration::from_secs(300);
/// Past this many, the registries that have been idle for [`MEMORY`] are forgotten.
const MAX_REGISTRIES: usize = 256;
/// This share of a quota is kept for work that cannot wait. Nodes that pull for themselves draw on
/// the same quota, and a rollout can take many requests at once.
const RESERVE_PERCENT: u64 = 50;

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RequestKind {
    /// A manifest's body, which registries meter.
    ManifestGet,
    /// A manifest's digest.
    ManifestHead,
    /// A layer or a configuration.
    Blob,
    /// A part of a layer, on a further connection that only speeds its download up. It is counted,
    /// and shows nothing of the registry's health.
    ParallelRange,
    /// Tags or referrers.
    List,
    /// An upload, a mount, a new manifest or a deletion.
    Write,
}

/// How a request has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RequestResult {
    /// The registry has it.
    Found,
    /// The registry answered 404.
    NotFound,
    /// The registry would not give it.
    Refused,
    /// The registry answered 429.
    RateLimited,
    /// There was no answer in time, or a 5xx.
    Failed,
    /// It was not sent, because of a pause or a failed login.
    Withheld,
}

impl RequestKind {
    /// One word for a label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ManifestGet => "manifest_get",
            Self::ManifestHead => "manifest_head",
            Self::Blob => "blob",
            Self::ParallelRange => "parallel_range",
            Self::List => "list",
            Self::Write => "write",
        }
    }
}

impl RequestResult {
    /// One word for a label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Found => "found",
            Self::NotFound => "not_found",
            Self::Refused => "refused",
            Self::RateLimited => "rate_limited",
            Self::Failed => "failed",
            Self::Withheld => "withheld",
        }
    }
}

/// How many metered requests a registry allows one credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    /// How many there are in a period.
    pub limit: u64,
    /// How many of them are left.
    pub remaining: u64,
}

impl Quota {
    /// Whether what is left should go only to work that cannot wait.
    pub fn is_low(self) -> bool {
        self.above_reserve() == 0
    }

    /// How many requests are left for work that can wait.
    pub fn above_reserve(self) -> u64 {
        let reserve = self.limit.saturating_mul(RESERVE_PERCENT) / 100;
        self.remaining.saturating_sub(reserve)
    }
}

/// How one registry has been answering.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RegistryHealth {
    /// Whether its last requests have all failed.
    pub is_failing: bool,
    /// What is left of the longest pause that it has asked of any credential.
    pub paused_for: Duration,
    /// The quota of the credential that has the least left.
    pub quota: Option<Quota>,
    /// How many requests have ended in each way. The round trips of a login are part of the
    /// request.
    pub requests: BTreeMap<(RequestKind, RequestResult), u64>,
}

impl RegistryHealth {
    /// Whether it is failing, or has asked to be left alone.
    pub fn is_in_trouble(&self) -> bool {
        self.is_failing || !self.paused_for.is_zero()
    }
}

/// The health of every registry.
#[derive(Default)]
pub(crate) struct HealthTracker {
    registries: Mutex<HashMap<String, Registry>>,
}

/// One request with one credential.
#[derive(Clone, Copy)]
pub(crate) struct Attempt<'a> {
    pub repo: &'a Repo,
    pub credential: &'a Credential,
    pub access: &'a Access,
    pub kind: RequestKind,
}

#[derive(Default)]
struct Registry {
    failures_in_a_row: u32,
    last_request: Option<Instant>,
    pauses: ExpiringMap<(Credential, Traffic), Penalty>,
    failed_logins: ExpiringMap<(Repo, Credential, Access), Penalty>,
    quotas: ExpiringMap<Credential, Quota>,
    requests: BTreeMap<(RequestKind, RequestResult), u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Traffic {
    Blobs,
    Other,
}

/// A time in which requests are not sent, and the error that they get instead.
struct Penalty {
    error: Error,
    length: Duration,
    until: Instant,
}

impl Penalty {
    /// The next penalty after `earlier`. Requests that were in flight together do not double it.
    fn after(earlier: Option<&Self>, first: Duration, now: Instant) -> Duration {
        match earlier {
            Some(earlier) if now < earlier.until => earlier.length,
            Some(earlier) => (earlier.length * 2).max(first),
            None => first,
        }
    }

    fn new(error: &Error, length: Duration, now: Instant) -> Self {
        Self {
            error: error.clone(),
            length,
            until: now + length,
        }
    }

    fn time_left(&self, now: Instant) -> Duration {
        self.until.saturating_duration_since(now)
    }
}

impl Attempt<'_> {
    fn pause_key(self) -> (Credential, Traffic) {
        let traffic = match self.kind {
            RequestKind::Blob | RequestKind::ParallelRange => Traffic::Blobs,
            _ => Traffic::Other,
        };
        (self.credential.clone(), traffic)
    }

    pub fn login_key(self) -> (Repo, Credential, Access) {
        (
            self.repo.clone(),
            self.credential.clone(),
            self.access.clone(),
        )
    }
}

impl HealthTracker {
    /// Fails with the earlier error if the request is not to be sent now.
    pub fn permit(&self, attempt: Attempt, now: Instant) -> Result<(), Error> {
        self.with(attempt.repo, now, |registry| {
            let pause = registry.pauses.get(&attempt.pause_key(), now);
            let failed_login = registry.failed_logins.get(&attempt.login_key(), now);
            let Some(penalty) = pause
                .into_iter()
                .chain(failed_login)
                .find(|penalty| now < penalty.until)
            else {
                return Ok(());
            };
            let mut error = penalty.error.clone();
            if let Error::Status { retry_after, .. } = &mut error {
                *retry_after = Some(penalty.time_left(now));
            }
            registry.count(attempt.kind, RequestResult::Withheld);
            Err(error)
        })
    }

    /// Takes in how a request that was sent has ended.
    pub fn record(&self, attempt: Attempt, outcome: Result<(), &Error>, now: Instant) {
        self.with(attempt.repo, now, |registry| {
            let result = result_of(outcome);
            registry.count(attempt.kind, result);
            if attempt.kind == RequestKind::ParallelRange {
                return;
            }
            registry.last_request = Some(now);
            registry.failures_in_a_row = match result {
                RequestResult::Failed => registry.failures_in_a_row.saturating_add(1),
                _ => 0,
            };
            match outcome {
                Ok(()) => registry.lift_penalty(attempt, now),
                Err(error) if result == RequestResult::RateLimited => {
                    registry.pause(attempt, error, now)
                }
                Err(_) => {}
            }
        });
    }

    /// Notes that a registry has let a deadline pass, which is enough to count as failing.
    pub fn record_stall(&self, repo: &Repo, kind: RequestKind, now: Instant) {
        self.with(repo, now, |registry| {
            registry.count(kind, RequestResult::Failed);
            if kind == RequestKind::ParallelRange {
                return;
            }
            registry.last_request = Some(now);
            registry.failures_in_a_row = registry.failures_in_a_row.max(FAILURES_IN_A_ROW);
        });
    }

    pub fn record_failed_login(&self, attempt: Attempt, error: &Error, now: Instant) {
        // No account is locked by anonymous requests.
        if *attempt.credential == Credential::Anonymous {
            return;
        }
        self.with(attempt.repo, now, |registry| {
            let key = attempt.login_key();
            let length = Penalty::after(registry.failed_logins.get(&key, now), FIRST_REFUSAL, now);
            let penalty = Penalty::new(error, length.min(LONGEST_REFUSAL), now);
            registry.failed_logins.insert(key, penalty, now, MEMORY);
        });
    }

    pub fn record_quota(&self, attempt: Attempt, quota: Quota, now: Instant) {
        self.with(attempt.repo, now, |registry| {
            registry
                .quotas
                .insert(attempt.credential.clone(), quota, now, MEMORY);
        });
    }

    pub fn quota(&self, repo: &Repo, credential: &Credential, now: Instant) -> Option<Quota> {
        self.registries
            .lock()
            .get(repo.registry())?
            .quotas
            .get(credential, now)
            .copied()
    }

    pub fn of(&self, registry: &str, now: Instant) -> RegistryHealth {
        let registries = self.registries.lock();
        registries
            .get(registry)
            .map(|registry| registry.health(now))
            .unwrap_or_default()
    }

    pub fn all(&self, now: Instant) -> BTreeMap<String, RegistryHealth> {
        let registries = self.registries.lock();
        registries
            .iter()
            .map(|(name, registry)| (name.clone(), registry.health(now)))
            .collect()
    }

    fn with<T>(&self, repo: &Repo, now: Instant, change: impl FnOnce(&mut Registry) -> T) -> T {
        let mut registries = self.registries.lock();
        if registries.len() > MAX_REGISTRIES {
            registries.retain(|_, registry| registry.was_asked_within(MEMORY, now));
        }
        change(registries.entry(repo.registry().into()).or_default())
    }
}

impl Registry {
    fn count(&mut self, kind: RequestKind, result: RequestResult) {
        *self.requests.entry((kind, result)).or_default() += 1;
    }

    fn pause(&mut self, attempt: Attempt, error: &Error, now: Instant) {
        let key = attempt.pause_key();
        let length = match error.retry_after() {
            Some(asked_for) => asked_for,
            None => Penalty::after(self.pauses.get(&key, now), FIRST_PAUSE, now),
        };
        let penalty = Penalty::new(error, length.min(MAX_RETRY_AFTER), now);
        self.pauses.insert(key, penalty, now, MEMORY);
    }

    fn lift_penalty(&mut self, attempt: Attempt, now: Instant) {
        self.failed_logins.remove(&attempt.login_key());
        // A request that was sent before a pause began says nothing about that pause.
        let key = attempt.pause_key();
        if self
            .pauses
            .get(&key, now)
            .is_some_and(|pause| pause.until <= now)
        {
            self.pauses.remove(&key);
        }
    }

    fn was_asked_within(&self, time: Duration, now: Instant) -> bool {
        self.last_request
            .is_some_and(|last| now.saturating_duration_since(last) < time)
    }

    fn health(&self, now: Instant) -> RegistryHealth {
        let pauses = self.pauses.values(now).map(|pause| pause.time_left(now));
        RegistryHealth {
            is_failing: self.failures_in_a_row >= FAILURES_IN_A_ROW
                && self.was_asked_within(FAILURE_MEMORY, now),
            paused_for: pauses.max().unwrap_or_default(),
            quota: self
                .quotas
                .values(now)
                .min_by_key(|quota| quota.remaining)
                .copied(),
            requests: self.requests.clone(),
        }
    }
}

fn result_of(outcome: Result<(), &Error>) -> RequestResult {
    match outcome {
        Ok(()) => RequestResult::Found,
        Err(Error::NotFound { .. }) => RequestResult::NotFound,
        Err(error) if error.is_rate_limit() => RequestResult::RateLimited,
        Err(error) if error.is_transient() || matches!(error, Error::Invalid(_)) => {
            RequestResult::Failed
        }
        Err(_) => RequestResult::Refused,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn status(code: u16, retry_after: Option<Duration>) -> Error {
        Error::Status {
            host: "r.example".into(),
            status: code.try_into().unwrap(),
            retry_after,
            detail: String::new(),
        }
    }

    fn attempt<'a>(repo: &'a Repo, credential: &'a Credential) -> Attempt<'a> {
        Attempt {
            repo,
            credential,
            access: &Access::Pull,
            kind: RequestKind::ManifestGet,
        }
    }

    #[test]
    fn a_429_pauses_one_credential_at_one_registry_but_not_its_blobs() {
        let [app, sibling, elsewhere] =
            ["r.example/a", "r.example/b", "s.example/a"].map(|name| name.parse().unwrap());
        let login = Credential::basic("user", "password");
        let book = HealthTracker::default();
        let start = Instant::now();
        book.record(
            attempt(&app, &login),
            Err(&status(429, Some(SECOND * 60))),
            start,
        );

        let withheld = book.permit(attempt(&sibling, &login), start + SECOND * 20);
        assert_eq!(withheld.unwrap_err().retry_after(), Some(SECOND * 40));
        let blob = Attempt {
            kind: RequestKind::Blob,
            ..attempt(&app, &login)
        };
        assert!(book.permit(blob, start).is_ok());
        assert!(
            book.permit(attempt(&app, &Credential::Anonymous), start)
                .is_ok()
        );
        assert!(book.permit(attempt(&elsewhere, &login), start).is_ok());
        assert!(
            book.permit(attempt(&app, &login), start + SECOND * 60)
                .is_ok()
        );
    }

    #[test]
    fn a_pause_without_a_length_doubles_up_to_the_cap_and_a_success_resets_it() {
        let repo = "r.example/a".parse().unwrap();
        let attempt = attempt(&repo, &Credential::Anonymous);
        let book = HealthTracker::default();
        let mut now = Instant::now();
        let mut pauses = Vec::new();
        for _ in 0..12 {
            book.record(attempt, Err(&status(429, None)), now);
            let pause = book.of("r.example", now).paused_for;
            pauses.push(pause.as_secs());
            now += pause;
        }
        assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]);

        book.record(attempt, Ok(()), now);
        book.record(attempt, Err(&status(429, None)), now);
        assert_eq!(book.of("r.example", now).paused_for, SECOND);
    }

    #[test]
    fn a_registry_is_failing_from_two_failures_in_a_row_until_any_answer() {
        let repo = "r.example/a".parse().unwrap();
        let attempt = attempt(&repo, &Credential::Anonymous);
        let book = HealthTracker::default();
        let now = Instant::now();
        let is_failing_after = |code| {
            book.record(attempt, Err(&status(code, None)), now);
            book.of("r.example", now).is_failing
        };
        assert_eq!([503, 522, 412].map(is_failing_after), [false, true, false]);

        book.record_stall(&repo, RequestKind::Blob, now);
        assert!(book.of("r.example", now).is_failing);
        assert!(!book.of("r.example", now + FAILURE_MEMORY).is_failing);
    }
}
