//! Lifts the start-up taint of this node.

use std::{sync::Arc, time::Duration};

use controller_kit::{Process, describe};
use oci_serve::Relay;
use tokio::time::{Instant, sleep};

use super::LocalNode;
use crate::{peers::taint, proxy::CacheDial};

const POLL: Duration = Duration::from_secs(1);

/// Lifts it once the proxy is ready and the cache answers, or else `deadline` from now. It never
/// returns, since a Node that is registered anew has the taint again.
pub async fn keep_taint_lifted(
    process: Process,
    local: Arc<LocalNode>,
    cache: Arc<Relay<Arc<CacheDial>>>,
    deadline: Duration,
) {
    let deadline = Instant::now() + deadline;
    loop {
        sleep(POLL).await;
        let Some(node) = local.node().filter(|node| taint::is_on(node)) else {
            continue;
        };
        let pulls_work = process.health.problems().is_empty() && cache.is_answering().await;
        if !pulls_work && Instant::now() < deadline {
            continue;
        }
        match taint::lift(&process, &node).await {
            Ok(()) if pulls_work => tracing::info!("the start-up taint is lifted"),
            Ok(()) => {
                tracing::warn!("the start-up taint is lifted, although pulls do not work yet")
            }
            Err(error) => tracing::warn!("cannot lift the start-up taint: {}", describe(&error)),
        }
    }
}
