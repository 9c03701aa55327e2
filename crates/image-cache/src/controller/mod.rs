//! `kuik-image-cache controller`: every replica serves pulls and admissions, and the leader reconciles.

mod admitted;
mod adopt;
mod collect;
mod image;
mod metrics;
mod pull;
mod repository;
mod restore;
mod state;
mod work;

use std::sync::Arc;

use anyhow::Context;
use controller_kit::{Process, lease};
pub use state::State;

use crate::{flags::ControllerFlags, store::Store, webhook};

pub async fn run(process: Process, flags: &ControllerFlags) -> anyhow::Result<()> {
    let store = Arc::new(Store::open(&flags.store)?);
    let state = State::new(process.clone(), flags, store)?;
    work::watch(&state);
    metrics::count_on_scrape(&state);
    process.serve(flags.pull_addr, pull::router(state.clone()), None).context("cannot listen on --pull-addr")?;
    webhook::serve(&state, flags)?;
    tokio::spawn(collect::periodically(state.clone(), flags.collect_interval));

    if process.shutdown.run_until_cancelled(state.synced()).await.is_some() {
        lease::lead(&process, &flags.lease, async || work::run(&state).await).await;
    }
    Ok(())
}
