//! The cache on S3 through the proxy, beside docker-registry on the same SeaweedFS.
//!
//! docker-registry sends the bytes itself instead of redirecting.

use anyhow::Result;
use kuik_tests::{Local, bucket::Bucket, cache::ImageCache};

use super::{
    api_server::retain,
    image_cache::SHIPPED_FLAGS,
    load::{Load, served_image},
    meter::Server,
    report::Report,
    serving::{REGISTRY, start_peer},
};

pub async fn run(local: &Local, report: &mut Report) -> Result<()> {
    let bucket = Bucket::start(&local.sandbox).await?;
    let mut cache = ImageCache::prepare(local, local.sandbox.port()?, &[]).await?;
    cache
        .controller
        .command
        .args(SHIPPED_FLAGS)
        .envs(bucket.env());
    cache.launch(local).await?;

    let content = served_image();
    let image = local.upstream.push("bench/served:1", &content).await?;
    retain(&local.api, "served", &image).await?;
    let peer = start_peer(local, bucket.registry_storage(), &content).await?;
    let controller = cache.controller.process()?.id();
    let direct = Server::of(controller);
    let proxied = Server::of_both(cache.proxies[0].process()?.id(), controller);
    let peer_server = Server::of(peer.id()?);
    let compare = async |load: Load, our_url: &str, our_server| {
        let peer_url = format!("http://{}/v2/served/{}", peer.host, load.path(&content));
        let sides = [(our_url, our_server), (&peer_url, &peer_server)];
        load.measure(&local.sandbox, sides).await
    };

    // A proxy would answer for manifests from its memory, whatever the store is.
    let load = Load::manifests(64);
    let url = cache.direct_url(&image, &load.path(&content));
    let [ours, theirs] = compare(load, &url, &direct).await?;
    report.push(load.row(("cache, S3", ours), (REGISTRY, theirs), 25.0));

    for (load, ratio) in [(Load::SMALL_BLOBS, 1.0), (Load::LARGE_BLOBS, 0.75)] {
        let url = cache.url(&image, &load.path(&content));
        let [ours, theirs] = compare(load, &url, &proxied).await?;
        report.push(load.row(("proxy, S3", ours), (REGISTRY, theirs), ratio));
    }
    Ok(())
}
