//! `cargo xtask demo`.

use anyhow::Result;
use kuik_core::rewrite::DEFAULT_PROXY_PORT;
use kuik_tests::{
    Local,
    cache::ImageCache,
    story::{self, Narrator},
};

use crate::{cargo, progress::Progress, tools};

pub async fn run() -> Result<()> {
    tools::ensure()?;
    cargo::build()?;
    let progress = Progress::new();

    progress.step("Start Kubernetes and a registry on loopback");
    let local = Local::start().await?;
    progress.show("etcd, kube-apiserver, the controller manager, the scheduler and the registry are real");
    progress.show("the two nodes are simulated: they pull with crane, and run nothing");

    progress.step("Install the image cache, under the RBAC that it ships with");
    let _cache = start_cache(&local).await?;
    story::survive_an_outage(&local, &progress).await?;

    progress.step("Every step held. Stopping all processes");
    local.sandbox.silence();
    Ok(())
}

/// Starts the cache on its usual port, if that is free.
pub async fn start_cache(local: &Local) -> Result<ImageCache> {
    let port = local.sandbox.claim(DEFAULT_PROXY_PORT).or_else(|_| local.sandbox.port())?;
    let mut cache = ImageCache::prepare(local, port, &[]).await?;
    cache.launch(local).await?;
    Ok(cache)
}
