//! What the cache asks of a registry, and what a registry that hangs costs a cached pull.

use std::time::Instant;

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    Local,
    cache::{self, ImageCache},
    front::{Auth, Fault, Front},
    image::Image,
    objects::{pod, pull_secret, with_secret},
    sandbox,
};

use super::{api_server::retain, report::Report, row::Row};

/// The time of a pull is the mean of so many, one after another.
const PULLS: u32 = 5;

/// The front's registry is left hanging.
pub async fn run(
    local: &Local,
    cache: &ImageCache,
    front: &Front,
    report: &mut Report,
) -> Result<()> {
    front.require(Auth::Hub(&["open"]));
    report.extend(metered_requests(local, front).await?);

    local
        .api
        .create(pull_secret("hub", &front.host, "open"))
        .await?;
    let content = Image::new("small");
    let mut images = Vec::new();
    for visibility in ["public", "private"] {
        local
            .upstream
            .push(&format!("{visibility}/small:1"), &content)
            .await?;
        let image = format!("{}/{visibility}/small:1", front.host);
        let user = pod(&format!("small-{visibility}"), "node-a", &[&image]);
        local.api.create(with_secret(user, "hub")).await?;
        local.api.until_cached(&image).await?;
        images.push((visibility, image));
    }

    for (visibility, image) in images {
        front.when(|_| Fault::hang());
        // The first pull waits for --tag-timeout. After it, the registry is known to be failing.
        pull(cache, &image, &content).await?;
        let started = Instant::now();
        for _ in 0..PULLS {
            pull(cache, &image, &content).await?;
        }
        let seconds = started.elapsed().as_secs_f64() / f64::from(PULLS);
        let name = format!("proxy: a cached {visibility} pull while its registry is known to hang");
        report.push(Row::limit(&name, seconds, "s", 1.5));
    }
    Ok(())
}

/// containerd gets the index and the manifest of its platform. The image also has one signature.
async fn metered_requests(local: &Local, front: &Front) -> Result<Vec<Row>> {
    let content = Image::multi_platform("metered");
    let signature = format!("metered:sha256-{}.sig", content.digest.hex());
    local.upstream.push("metered:1", &content).await?;
    local
        .upstream
        .push(&signature, &Image::new("signature"))
        .await?;

    let before = front.metered_requests();
    retain(&local.api, "metered", &format!("{}/metered:1", front.host)).await?;
    let after_fill = front.metered_requests();
    cache::refresh(&local.api, "metered").await?;
    let after_refresh = front.metered_requests();

    Ok(vec![
        Row::limit(
            "cache: metered requests of the first fill of a signed index",
            (after_fill - before) as f64,
            "",
            3.0,
        ),
        Row::limit(
            "cache: metered requests of an unchanged refresh",
            (after_refresh - after_fill) as f64,
            "",
            0.0,
        ),
    ])
}

async fn pull(cache: &ImageCache, image: &str, content: &Image) -> Result<()> {
    let mut urls = vec![cache.url(image, "manifests/1")];
    for blob in content.blobs() {
        urls.push(cache.url(image, &format!("blobs/{}", Digest::of(&blob))));
    }
    let http = sandbox::http();
    for url in &urls {
        let reply = http.get(url).send().await?.error_for_status()?;
        reply.bytes().await?;
    }
    Ok(())
}
