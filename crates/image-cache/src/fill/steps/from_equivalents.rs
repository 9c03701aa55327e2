//! Turns to an equivalent repository while the image's own is down.

use std::time::Duration;

use super::{Fetched, Fill, SHORT_STALL_TIMEOUT};
use crate::{credentials::Upstream, fill::FillError};

/// How long a registry that has been failing already may stay silent.
const SHORTEST_STALL_TIMEOUT: Duration = Duration::from_secs(3);

impl Fill<'_> {
    /// Tries the image's own repository, and then its equivalents, the healthy ones first.
    pub(super) async fn fetch_from_any(&mut self, own: &Upstream) -> Result<Fetched, FillError> {
        let error = match self
            .fetch_from(&self.with_short_timeout(own.clone()), None)
            .await
        {
            Err(error) if error.is_outage() => error,
            // A refusal is not to be got around.
            outcome => return outcome,
        };

        let mut equivalents: Vec<_> = self.order.equivalents.iter().collect();
        equivalents.sort_by_key(|equivalent| self.health_of(&equivalent.repo).is_failing);
        for equivalent in equivalents {
            let upstream = self.with_short_timeout(self.upstream(&equivalent.repo).await);
            match self
                .fetch_from(&upstream, equivalent.expected.as_ref())
                .await
            {
                Ok(fetched) => {
                    return Ok(Fetched {
                        flaw: Some(error),
                        ..fetched
                    });
                }
                Err(why) => {
                    tracing::info!(equivalent = %equivalent.repo, "it cannot stand in: {why}")
                }
            }
        }

        // The own repository may only be slow, and now there is nothing better to wait for.
        if error.is_interruption() {
            return self.fetch_from(own, None).await;
        }
        Err(error)
    }

    fn with_short_timeout(&self, upstream: Upstream) -> Upstream {
        let is_failing = self.health_of(upstream.remote.repo()).is_failing;
        let stall_timeout = if is_failing {
            SHORTEST_STALL_TIMEOUT
        } else {
            SHORT_STALL_TIMEOUT
        };
        Upstream {
            remote: upstream.remote.with_stall_timeout(stall_timeout),
            ..upstream
        }
    }
}
