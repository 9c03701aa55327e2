//! One replica's requests for the Lease: to acquire it, to hold it and to release it.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{Gate, Process, describe, has_code};

pub(super) struct Candidate {
    api: Api<Lease>,
    lease_name: &'static str,
    identity: String,
    duration: Duration,
    gate: Gate,
    last_seen: Option<ObservedLease>,
}

/// A version of the Lease, and when this candidate first saw it.
struct ObservedLease {
    version: Option<String>,
    since: Instant,
}

/// Who has the lease after an attempt to take or renew it.
enum Holder {
    We,
    Another,
}

impl Candidate {
    pub fn new(process: &Process, client: kube::Client, duration: Duration) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| process.name.into());
        Self {
            api: Api::namespaced(client, &process.namespace),
            lease_name: process.name,
            identity: format!("{host}_{:08x}", fastrand::u32(..)),
            duration,
            gate: process.health.gate("lease"),
            last_seen: None,
        }
    }

    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// Returns when the lease is ours, with a time no later than the start of its term.
    pub async fn acquire(&mut self) -> Instant {
        loop {
            let started = Instant::now();
            match timeout(self.duration / 2, self.take_or_renew()).await {
                Ok(Ok(Holder::We)) => {
                    self.gate.open();
                    return started;
                }
                Ok(Ok(Holder::Another)) => self.gate.open(),
                Ok(Err(error)) if has_code(&error, 403) || has_code(&error, 404) => {
                    self.gate.close(describe(&error));
                }
                // Any other failure may pass, and says nothing about the installation.
                Ok(Err(error)) => tracing::debug!("cannot take the lease: {}", describe(&error)),
                Err(_) => tracing::debug!("cannot take the lease: the API server is too slow"),
            }
            let jitter = 0.05 * fastrand::f32();
            sleep(self.duration.mul_f32(0.1 + jitter)).await;
        }
    }

    /// Renews the lease. Returns when another replica has it, or only a third of its term is left.
    pub async fn hold(&mut self, mut term_start: Instant) {
        loop {
            let deadline = term_start + self.duration * 2 / 3;
            let renewal = async {
                sleep(self.duration / 6).await;
                let started = Instant::now();
                (started, self.take_or_renew().await)
            };
            let Ok((started, outcome)) = timeout_at(deadline, renewal).await else {
                return;
            };
            match outcome {
                Ok(Holder::We) => term_start = started,
                Ok(Holder::Another) => return,
                Err(error) => tracing::debug!("cannot renew the lease: {}", describe(&error)),
            }
        }
    }

    /// Gives the lease up, so that the next leader need not wait for it to expire.
    pub async fn release(&self) {
        // A renewal that was on its way when the work ended makes the first attempt conflict.
        let two_attempts =
            async { self.try_release().await.is_ok() || self.try_release().await.is_ok() };
        if timeout(self.duration / 3, two_attempts).await != Ok(true) {
            tracing::warn!("the lease was not released; the next leader waits for it to expire");
        }
    }

    /// The write is conditional on what was read, so of two candidates only one succeeds.
    async fn take_or_renew(&mut self) -> kube::Result<Holder> {
        let mut lease = self.api.get_opt(self.lease_name).await?.unwrap_or_default();
        let exists = lease.metadata.resource_version.is_some();
        let unchanged_for = self.time_since_change(&lease);

        let now = MicroTime(Timestamp::now());
        let spec = lease.spec.get_or_insert_default();
        let holder = spec.holder_identity.as_deref().unwrap_or_default();
        if holder != self.identity {
            let term_seconds = spec.lease_duration_seconds.unwrap_or(0).unsigned_abs();
            if !holder.is_empty() && unchanged_for < Duration::from_secs(term_seconds.into()) {
                return Ok(Holder::Another);
            }
            let transitions = spec
                .lease_transitions
                .map_or(0, |count| count.saturating_add(1));
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions = Some(transitions);
        }
        spec.lease_duration_seconds = self.duration.as_secs().try_into().ok();
        spec.renew_time = Some(now);
        lease.metadata.name = Some(self.lease_name.into());

        let params = PostParams::default();
        if exists {
            self.api.replace(self.lease_name, &params, &lease).await?;
        } else {
            self.api.create(&params, &lease).await?;
        }
        Ok(Holder::We)
    }

    /// How long this candidate has seen the Lease as it is now.
    fn time_since_change(&mut self, lease: &Lease) -> Duration {
        let version = &lease.metadata.resource_version;
        if let Some(observed) = &self.last_seen
            && observed.version == *version
        {
            return observed.since.elapsed();
        }
        self.last_seen = Some(ObservedLease {
            version: version.clone(),
            since: Instant::now(),
        });
        Duration::ZERO
    }

    async fn try_release(&self) -> kube::Result<()> {
        let mut lease = self.api.get(self.lease_name).await?;
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.as_ref() == Some(&self.identity) {
            spec.holder_identity = None;
            let params = PostParams::default();
            self.api.replace(self.lease_name, &params, &lease).await?;
        }
        Ok(())
    }
}
