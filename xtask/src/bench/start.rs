//! How long a node takes to get an image from a registry behind a [`Link`], with kuik and without.
//!
//! The image's pod is created just before crane starts, and the cache may have a connection open already.
//! The 8 layers have 80, 45, 30, 20, 12, 8, 4 and 1 MB. The 50 nodes behind the link share two cores, so their
//! image is small and the link slow. Their rows, and those of a direct pull and of a registry that hangs, are
//! timed from a pod's creation until a simulated node runs it.

use anyhow::{Context, Result};
use bytes::Bytes;
use kuik_tests::{
    Local, Mode, Power,
    cache::ImageCache,
    image::{Image, noise},
    link::Link,
    objects::{opted_out, pod},
    registry::Registry,
};

use super::{
    api_server::{retain, time_to_run},
    fleet::{Rollout, start_fleet},
    load::crane_pull,
    on_own_cluster,
    report::Report,
    row::Row,
    timing::{Pair, RUNS, median, seconds},
};

const MB: usize = 1_000_000;
/// The layers of a typical image, in MB.
pub const TYPICAL_LAYERS: [usize; 8] = [80, 45, 30, 20, 12, 8, 4, 1];
/// The bytes a second of one connection, unless a row needs another rate.
const USUAL_RATE: u64 = 5_000_000;
/// The default of `--tag-timeout`.
const TAG_TIMEOUT_SECONDS: f64 = 10.0;
/// A pod's start varies by this much.
const NOISE_SECONDS: f64 = 0.25;

struct Bench<'a> {
    local: &'a Local,
    cache: ImageCache,
    link: Link,
}

/// The seconds that one image has taken each way.
struct Pulls {
    direct: f64,
    first: Pair,
    next: Pair,
}

pub async fn run(report: &mut Report) -> Result<()> {
    on_own_cluster(async |local| through_the_mirror(local, report).await).await?;
    on_own_cluster(async |local| many_nodes(local, report).await).await?;
    on_own_cluster(async |local| beside_a_fill(local, report).await).await
}

fn layers(seed: &str, sizes: impl IntoIterator<Item = usize>) -> Vec<Bytes> {
    let layer = |(number, size)| noise(&format!("{seed} {number}"), size);
    sizes.into_iter().enumerate().map(layer).collect()
}

fn insecure_flag(link: &Link) -> String {
    format!("--insecure-registries={}", link.host)
}

/// Gives the image's name behind the link.
async fn publish(local: &Local, link: &Link, name: &str, content: &Image) -> Result<String> {
    local.upstream.push(&format!("{name}:1"), content).await?;
    Ok(format!("{}/{name}:1", link.host))
}

impl<'a> Bench<'a> {
    async fn start(local: &'a Local, mode: Mode) -> Result<Self> {
        let link = Link::to(&local.sandbox, &local.upstream.host, USUAL_RATE)?;
        let cache = ImageCache::start(local, &[&insecure_flag(&link)], mode.flags()).await?;
        Ok(Self { local, cache, link })
    }

    async fn publish(&self, name: &str, sizes: impl IntoIterator<Item = usize>) -> Result<String> {
        let content = Image::with_layers(layers(name, sizes));
        publish(self.local, &self.link, name, &content).await
    }

    /// Pulls a new image directly, and twice each through kuik and through `peer`.
    async fn pulls(&self, name: &str, sizes: &[usize], peer: &Registry) -> Result<Pulls> {
        let Local { api, sandbox, .. } = self.local;
        let image = self.publish(name, sizes.iter().copied()).await?;
        let direct = seconds(crane_pull(sandbox, &image)).await?;

        // The pod is created as its node begins to pull, so the cache has no head start.
        let proxied = self.cache.proxied(&image);
        api.create(pod(name, "elsewhere", &[&image])).await?;
        let first = seconds(crane_pull(sandbox, &proxied)).await?;
        api.until_cached(&image).await?;
        let port = self.local.nodes.get("node-b")?.proxy_port();
        let port = port.context("it has no proxy")?.to_string();
        let on_next_node = proxied.replacen(&self.cache.port.to_string(), &port, 1);
        let next = seconds(crane_pull(sandbox, &on_next_node)).await?;

        let at_peer = format!("{}/{name}:1", peer.host);
        Ok(Pulls {
            direct,
            first: Pair {
                ours: first,
                peer: seconds(crane_pull(sandbox, &at_peer)).await?,
            },
            next: Pair {
                ours: next,
                peer: seconds(crane_pull(sandbox, &at_peer)).await?,
            },
        })
    }

    /// Each pod has a cached image that its node has never had.
    async fn outage(&self) -> Result<[Row; 2]> {
        Mode::Mirror.set_up_nodes(self.local)?;
        let mut pods = Vec::new();
        for name in ["on-a-good-day", "first", "second", "later"] {
            let image = self.publish(name, [4096]).await?;
            retain(&self.local.api, name, &image).await?;
            pods.push(pod(name, "node-a", &[&image]));
        }
        let usual = time_to_run(&self.local.api, pods.remove(0)).await?;
        self.link.switch(Power::Off);
        let mut waits = Vec::new();
        for pod in pods {
            waits.push(time_to_run(&self.local.api, pod).await? - usual);
        }
        let name = "start: time that a registry which hangs adds to";
        let first_limit = TAG_TIMEOUT_SECONDS + NOISE_SECONDS;
        Ok([
            Row::limit(&format!("{name} the first pod"), waits[0], "s", first_limit),
            Row::limit(
                &format!("{name} a later pod"),
                waits[1].max(waits[2]),
                "s",
                NOISE_SECONDS,
            ),
        ])
    }
}

impl Pulls {
    fn rows(&self, what: &str, first_ratio: f64) -> [Row; 4] {
        let name = |pull: &str, peer: &str| format!("start: {pull} pull of {what}, beside {peer}");
        let beside_direct = |times: Pair| Pair {
            ours: times.ours,
            peer: self.direct,
        };
        [
            Row::at_most(
                &name("first", "a direct one"),
                beside_direct(self.first),
                "s",
                first_ratio,
            ),
            Row::beside(&name("first", "a pull-through cache"), self.first, "s"),
            Row::at_most(
                &name("next", "a direct one"),
                beside_direct(self.next),
                "s",
                0.15,
            ),
            Row::beside(&name("next", "a pull-through cache"), self.next, "s"),
        ]
    }
}

async fn through_the_mirror(local: &Local, report: &mut Report) -> Result<()> {
    let bench = Bench::start(local, Mode::Mirror).await?;
    let peer = Registry::pull_through(&local.sandbox, &bench.link.host).await?;

    // The second is the largest layer that is never split.
    for (what, size) in [("4 KB", 4000), ("16 MB", 16 * MB)] {
        let mut ours = Vec::new();
        let mut direct = Vec::new();
        for run in 0..RUNS {
            let pulls = bench
                .pulls(&format!("small-{size}-{run}"), &[size], &peer)
                .await?;
            ours.push(pulls.first.ours);
            direct.push(pulls.direct);
        }
        let times = Pair {
            ours: median(&ours),
            peer: median(&direct),
        };
        let name = format!("start: first pull of {what}, beside a direct one");
        report.push(Row::at_most(&name, times, "s", 1.05));
    }

    let typical = TYPICAL_LAYERS.map(|megabytes| megabytes * MB);
    let pulls = bench.pulls("typical", &typical, &peer).await?;
    report.extend(pulls.rows("200 MB in 8 layers", 0.6));

    bench.link.set_rate(20_000_000);
    let pulls = bench.pulls("model", &[2000 * MB], &peer).await?;
    report.extend(pulls.rows("one layer of 2 GB", 0.25));

    report.extend(bench.outage().await?);
    Ok(())
}

/// All fifty nodes share two cores here. So the image is small and the link is slow, which keeps
/// those cores from being the limit.
async fn many_nodes(local: &Local, report: &mut Report) -> Result<()> {
    const SIZE: usize = 40 * MB;

    let link = Link::to(&local.sandbox, &local.upstream.host, 200_000)?;
    let cache = start_fleet(local, &[&insecure_flag(&link)]).await?;
    let nodes = local.nodes.names();
    let time_on = async |name: &str, nodes: &[String]| {
        let content = Image::with_layers(layers(name, [SIZE]));
        let image = publish(local, &link, name, &content).await?;
        let rollout = Rollout::of(local, &image, &content)?;
        seconds(rollout.pull_on(&cache, nodes)).await
    };
    let one = time_on("one", &nodes[..1]).await?;
    let before = link.delivered_bytes();
    let all = time_on("all", &nodes).await?;
    let sends = (link.delivered_bytes() - before) as f64 / SIZE as f64;

    let name = "start: 50 nodes pull 40 MB at once";
    let times = Pair {
        ours: all,
        peer: one,
    };
    report.push(Row::at_most(
        &format!("{name}, beside one"),
        times,
        "s",
        1.5,
    ));
    // Headers count too, and what was on its way when the first connection was ended.
    report.push(Row::limit(
        &format!("{name}: upstream sends it"),
        sends,
        "times",
        1.01,
    ));
    Ok(())
}

/// In the default mode. The pull is slow enough to outlast one pause of the cache's downloads.
async fn beside_a_fill(local: &Local, report: &mut Report) -> Result<()> {
    let bench = Bench::start(local, Mode::OnFailure).await?;
    bench.link.set_rate(1_600_000);
    let typical = TYPICAL_LAYERS.map(|megabytes| megabytes * MB);
    let image = bench.publish("typical", typical).await?;
    let alone = opted_out(pod("alone", "node-a", &[&image]));
    let peer = time_to_run(&local.api, alone).await?;
    let ours = time_to_run(&local.api, pod("beside", "node-b", &[&image])).await?;
    local.api.until_cached(&image).await?;

    let name = "start: a direct pull while the cache fills the same image, beside alone";
    report.push(Row::at_most(name, Pair { ours, peer }, "s", 1.1));
    Ok(())
}
