//! The cache on S3 through the proxy, beside docker-registry on the same SeaweedFS.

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
    let our_server = Server::of_both(
        cache.proxies[0].process()?.id(),
        cache.controller.process()?.id(),
    );
    let peer_server = Server::of(peer.id()?);

    for (load, ratio) in [
        (Load::manifests(64), 25.0),
        (Load::SMALL_BLOBS, 1.0),
        (Load::LARGE_BLOBS, 0.75),
    ] {
        let path = load.path(&content);
        let sides = [
            (&*cache.url(&image, &path), &our_server),
            (
                &format!("http://{}/v2/served/{path}", peer.host),
                &peer_server,
            ),
        ];
        let [ours, theirs] = load.measure(&local.sandbox, sides).await?;
        report.push(load.row(("proxy, S3", ours), (REGISTRY, theirs), ratio));
    }
    Ok(())
}
