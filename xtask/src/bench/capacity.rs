//! What a fill and an eviction cost in a store of 100 images, and in one of 10,000.

use std::{collections::HashMap, ops::Range, time::Duration};

use anyhow::{Result, ensure};
use bytes::Bytes;
use kuik_core::Digest;
use kuik_tests::{
    Local,
    cache::ImageCache,
    eventually_within,
    front::{Fault, Front},
    image::Image,
    objects::{pod, unused},
};
use tokio::time::sleep;

use super::{
    api_server::for_each,
    meter::Server,
    row::Row,
    timing::{Pair, median},
};

/// So many of the stored images are unused. Each of the others has a pod.
const UNUSED: usize = 100;
const BATCH: usize = 50;
const ROUNDS: usize = 5;
/// The statuses of Repositories follow a second after those of their images.
const QUIET: Duration = Duration::from_secs(2);

/// What one size of store took.
pub struct Outcome {
    /// The cache's processor time for each fill, in milliseconds.
    fill: f64,
    /// The same where each fill takes an eviction.
    fill_with_eviction: f64,
    peak_mib: f64,
}

pub fn compare(small: &Outcome, large: &Outcome) -> Vec<Row> {
    let fills = Pair {
        ours: large.fill,
        peer: small.fill,
    };
    let evictions = Pair {
        ours: large.fill_with_eviction,
        peer: small.fill_with_eviction,
    };
    vec![
        Row::at_most(
            "cache: CPU of a fill at 10,000 images, beside at 100",
            fills,
            "ms",
            1.5,
        ),
        Row::at_most("cache: the same with an eviction", evictions, "ms", 1.5),
        Row::limit(
            "cache: peak memory, 10,000 images and 10,000 pods",
            large.peak_mib,
            "MiB",
            96.0,
        ),
    ]
}

struct Bench<'a> {
    local: &'a Local,
    cache: ImageCache,
    registry: Front,
}

pub async fn run(local: &Local, stored: usize) -> Result<Outcome> {
    let mut bench = Bench::start(local, stored).await?;
    let server = Server::of(bench.cache.controller.process()?.id());
    let in_use = stored - UNUSED;
    if in_use > 0 {
        let create = async |number| {
            let image = bench.image(number % in_use);
            local
                .api
                .create(pod(&format!("pod-{number}"), "elsewhere", &[&image]))
                .await
        };
        for_each(0..stored, create).await?;
        bench.until_ready(in_use).await?;
    }
    bench.fill(in_use..stored).await?;

    let milliseconds_for_each = async |numbers| {
        let before = server.processor_seconds()?;
        bench.fill(numbers).await?;
        anyhow::Ok((server.processor_seconds()? - before) * 1000.0 / BATCH as f64)
    };
    let mut fills = Vec::new();
    let mut evictions = Vec::new();
    for round in 0..ROUNDS {
        // The last batch makes way for one that needs no eviction. The one after that finds the
        // store full.
        let first = stored + round * BATCH * 2;
        for_each(first - BATCH..first, async |number| {
            local.api.delete("CachedImage", &name(number)).await
        })
        .await?;
        local.api.gone("CachedImage", &name(first - 1)).await?;
        sleep(QUIET).await;
        fills.push(milliseconds_for_each(first..first + BATCH).await?);
        evictions.push(milliseconds_for_each(first + BATCH..first + BATCH * 2).await?);
    }

    let controller = &mut bench.cache.controller;
    let peak_mib = controller.process()?.peak_mib()?;
    let evicted = controller
        .metric("kuik_image_cache_evictions_total", "")
        .await?;
    ensure!(
        evicted == (ROUNDS * BATCH) as f64,
        "{evicted} images were evicted"
    );
    Ok(Outcome {
        fill: median(&fills),
        fill_with_eviction: median(&evictions),
        peak_mib,
    })
}

fn name(number: usize) -> String {
    format!("image-{number}")
}

/// Each repository has ten tags.
fn path_and_tag(number: usize) -> (String, usize) {
    (format!("bench/app-{}", number / 10), number % 10)
}

impl<'a> Bench<'a> {
    /// To push so many images to docker-registry would take longer than the rest, so a stand-in has
    /// them.
    async fn start(local: &'a Local, stored: usize) -> Result<Self> {
        let mut files: HashMap<String, Bytes> = HashMap::new();
        let mut image_bytes = 0;
        for number in 0..stored + ROUNDS * BATCH * 2 {
            let content = Image::new(&name(number));
            let (path, tag) = path_and_tag(number);
            image_bytes = content.manifest.len();
            for blob in content.blobs() {
                image_bytes += blob.len();
                files.insert(format!("/v2/{path}/blobs/{}", Digest::of(&blob)), blob);
            }
            files.insert(format!("/v2/{path}/manifests/{tag}"), content.manifest);
        }
        let registry = Front::stand_in(&local.sandbox)?;
        registry.when(move |seen| match files.get(&seen.uri) {
            Some(bytes) => Fault::reply((
                [("docker-content-digest", Digest::of(bytes).to_string())],
                bytes.clone(),
            )),
            None => Fault::status(404),
        });

        // All images have one size, so the limit is a number of them.
        let limit = stored * image_bytes + image_bytes / 2;
        let store_limit = format!("--store-limit={limit}");
        // The one namespace would otherwise get only nine tenths of that.
        let namespace_limit = format!("--namespace-limit={limit}");
        let insecure = format!("--insecure-registries={}", registry.host);
        let cache =
            ImageCache::start(local, &[&insecure], &[&store_limit, &namespace_limit]).await?;
        // The harness's own watch would take a core from what is measured.
        local.nodes.stop();
        Ok(Self {
            local,
            cache,
            registry,
        })
    }

    fn image(&self, number: usize) -> String {
        let (path, tag) = path_and_tag(number);
        format!("{}/{path}:{tag}", self.registry.host)
    }

    async fn until_ready(&self, count: usize) -> Result<()> {
        let are_ready = async || {
            let metric = "kube_image_keeper_controller_cached_images";
            let ready = self
                .cache
                .controller
                .metric(metric, "status=\"Ready\"")
                .await?;
            ensure!(ready == count as f64, "{ready} are Ready");
            Ok(())
        };
        eventually_within(Duration::from_secs(1800), "every image", are_ready).await
    }

    /// Has unused images cached, and waits until the cache is at rest again.
    async fn fill(&self, numbers: Range<usize>) -> Result<()> {
        let api = &self.local.api;
        for_each(numbers.clone(), async |number| {
            api.create(unused(&name(number), &self.image(number))).await
        })
        .await?;
        for number in numbers {
            api.phase("CachedImage", &name(number), "Ready").await?;
        }
        sleep(QUIET).await;
        Ok(())
    }
}
