//! What withdrawals cost a pull. Two clusters differ only in those, and are loaded in turns.
//!
//! The load goes to the cache itself, since a proxy would answer for manifests from its memory.

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{Local, cache::ImageCache, withdrawal};

use super::{
    api_server::{for_each, retain},
    image_cache::SHIPPED_FLAGS,
    load::{Load, served_image},
    meter::Server,
    on_own_cluster,
    report::Report,
};

const WITHDRAWALS: usize = 1000;

/// A cache with the served image.
struct Side {
    cache: ImageCache,
    image: String,
    server: Server,
}

pub async fn run(report: &mut Report) -> Result<()> {
    on_own_cluster(async |with| {
        on_own_cluster(async |without| compare(with, without, report).await).await
    })
    .await
}

async fn compare(with: &Local, without: &Local, report: &mut Report) -> Result<()> {
    let ours = start(with, WITHDRAWALS).await?;
    let peer = start(without, 0).await?;
    for load in [Load::manifests(64), Load::SMALL_BLOBS] {
        let path = load.path(&served_image());
        let [our_url, peer_url] =
            [&ours, &peer].map(|side| side.cache.direct_url(&side.image, &path));
        let sides = [(&*our_url, &ours.server), (&*peer_url, &peer.server)];
        let [ours, peer] = load.measure(&with.sandbox, sides).await?;
        report.push(load.row(("1,000 withdrawals", ours), ("none", peer), 0.95));
    }
    Ok(())
}

async fn start(local: &Local, withdrawals: usize) -> Result<Side> {
    let api = &local.api;
    let mut cache = ImageCache::start(local, &[], &SHIPPED_FLAGS).await?;
    let image = local
        .upstream
        .push("bench/served:1", &served_image())
        .await?;
    retain(api, "served", &image).await?;
    for_each(0..withdrawals, async |number| {
        let name = format!("bad-{number}");
        api.create(withdrawal::manifest(&name, &Digest::of(&name)))
            .await
    })
    .await?;
    for number in 0..withdrawals {
        let name = format!("bad-{number}");
        withdrawal::until_reported(api, &name, "RemovedFromCache", "Removed").await?;
        withdrawal::until_reported(api, &name, "InUse", "NoPods").await?;
    }
    let server = Server::of(cache.controller.process()?.id());
    Ok(Side {
        cache,
        image,
        server,
    })
}
