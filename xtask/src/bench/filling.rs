//! The cache with nothing in it yet, beside `crane copy` and beside docker-registry as a
//! pull-through cache.
//!
//! Each of the 20 images has three shared layers of 20 MB and one of 5 MB. crane copies one, and then eight
//! at a time. The cold image has four layers of 8 MB, and both servers are new processes.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use kuik_core::Digest;
use kuik_tests::{
    Local,
    api::text,
    cache::ImageCache,
    front::{Auth, Front},
    image::{Image, MANIFEST, noise},
    objects::retained,
    registry::Registry,
};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    api_server::for_each,
    meter::{self, Server},
    report::Report,
    row::Row,
    timing::{Pair, seconds},
};

const IMAGES: usize = 20;
const CLIENTS: usize = 50;

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Ours,
    Peer,
}

pub async fn run(
    local: &Local,
    cache: &mut ImageCache,
    front: &Front,
    report: &mut Report,
) -> Result<()> {
    let ours = Server::of(cache.controller.process()?.id());
    report.extend(stampede(local, cache, &ours, front).await?);
    report.push(fill_many(local, &ours).await?);
    Ok(())
}

/// Each round has new content, so that neither side has any of it.
async fn fill_many(local: &Local, our_server: &Server) -> Result<Row> {
    let mut round = 0;
    let mut tags = Vec::new();
    let prepare = async |side| {
        if side == Side::Ours {
            round += 1;
            tags = publish_many(local, round).await?;
        }
        Ok(tags.clone())
    };
    let work = async |side, tags: Vec<String>| {
        let took = match side {
            Side::Ours => seconds(fill(local, &tags)).await?,
            Side::Peer => seconds(copy_with_crane(local, &tags)).await?,
        };
        Ok(IMAGES as f64 / took)
    };
    let mirror = Server::of(local.mirror.id()?);
    let sides = [(Side::Ours, our_server), (Side::Peer, &mirror)];
    let [ours, peer] = meter::prepared_in_turns(sides, prepare, work).await?;
    let name = "cache: cold fill of 20 images, beside crane copy, both 8 at once";
    Ok(Row::at_least_with_costs(name, ours, peer, "images/s", 1.5))
}

/// Pushes images that share three layers, and gives their tags. They are in one repository, so
/// that crane sends each layer once.
async fn publish_many(local: &Local, round: usize) -> Result<Vec<String>> {
    let base: Vec<_> = (0..3)
        .map(|layer| noise(&format!("base {round} {layer}"), 20_000_000))
        .collect();
    let tags: Vec<_> = (0..IMAGES)
        .map(|image| format!("{round}-{image}"))
        .collect();
    for tag in &tags {
        let mut layers = base.clone();
        layers.push(noise(tag, 5_000_000));
        let image = Image::with_layers(layers);
        local
            .upstream
            .push(&format!("bench/many:{tag}"), &image)
            .await?;
    }
    Ok(tags)
}

fn name_at(registry: &Registry, tag: &str) -> String {
    format!("{}/bench/many:{tag}", registry.host)
}

async fn fill(local: &Local, tags: &[String]) -> Result<()> {
    let mut changes = local.api.watch("CachedImage").await?;
    let create = async |tag: &String| {
        local
            .api
            .create(retained(tag, &name_at(&local.upstream, tag)))
            .await
    };
    for_each(tags, create).await?;

    let mut pending: HashSet<&str> = tags.iter().map(String::as_str).collect();
    let are_all_ready = |object: &Value| {
        if object["status"]["phase"] == "Ready" {
            pending.remove(text(&object["metadata"]["name"]));
        }
        pending.is_empty()
    };
    changes.until(are_all_ready).await
}

/// One image goes first, and the rest eight at a time, which is how crane is fastest.
async fn copy_with_crane(local: &Local, tags: &[String]) -> Result<()> {
    let copy = async |tag: &String| {
        let from = name_at(&local.upstream, tag);
        let to = name_at(&local.mirror, tag);
        local.sandbox.run("crane", &["copy", &from, &to]).await?;
        Ok(())
    };
    copy(&tags[0]).await?;
    stream::iter(&tags[1..])
        .map(Ok)
        .try_for_each_concurrent(8, copy)
        .await
}

/// An image that upstream has, and that no cache has seen.
struct ColdImage {
    tag: String,
    content: Image,
}

impl ColdImage {
    async fn publish(local: &Local, tag: String) -> Result<Self> {
        let layers = (0..4).map(|layer| noise(&format!("{tag} {layer}"), 8_000_000));
        let content = Image::with_layers(layers.collect());
        local
            .upstream
            .push(&format!("bench/cold:{tag}"), &content)
            .await?;
        Ok(Self { tag, content })
    }

    /// This includes creating the CachedImage, without which the cache would not serve the name.
    async fn pull_from_cache(
        &self,
        local: &Local,
        cache: &ImageCache,
        upstream_host: &str,
    ) -> Result<()> {
        let image = format!("{upstream_host}/bench/cold:{}", self.tag);
        local.api.create(retained(&self.tag, &image)).await?;
        let repository = format!("{}/bench/cold", upstream_host.replace(':', "-"));
        self.pull_at_once(&cache.pull_host, &repository).await
    }

    /// Has every client get the manifest and then each blob.
    async fn pull_at_once(&self, host: &str, repository: &str) -> Result<()> {
        let download = |rest: String, size| Download {
            host: host.into(),
            path: format!("/v2/{repository}/{rest}"),
            size,
        };
        let mut downloads = vec![download(
            format!("manifests/{}", self.tag),
            self.content.manifest.len(),
        )];
        for blob in self.content.blobs() {
            downloads.push(download(format!("blobs/{}", Digest::of(&blob)), blob.len()));
        }

        let client = async |downloads: Vec<Download>| {
            for download in downloads {
                download.discard().await?;
            }
            Ok(())
        };
        let clients = (0..CLIENTS).map(|_| tokio::spawn(client(downloads.clone())));
        try_join_all(clients).await?.into_iter().collect()
    }
}

#[derive(Clone)]
struct Download {
    host: String,
    path: String,
    size: usize,
}

impl Download {
    /// Reads the reply to its end and keeps nothing, so that the client is not what is measured.
    async fn discard(self) -> Result<()> {
        const SUCCESS: &[u8] = b"HTTP/1.1 200";

        let Self { host, path, size } = self;
        let mut socket = TcpStream::connect(&host).await?;
        let request = format!(
            "GET {path} HTTP/1.1\r\nhost: {host}\r\naccept: {MANIFEST}\r\nconnection: close\r\n\r\n"
        );
        socket.write_all(request.as_bytes()).await?;
        let mut status = [0; SUCCESS.len()];
        socket.read_exact(&mut status).await?;
        ensure!(
            status == SUCCESS,
            "{host}{path}: {}",
            String::from_utf8_lossy(&status)
        );

        let mut buffer = vec![0; 256 << 10];
        let mut received = 0;
        while let length @ 1.. = socket.read(&mut buffer).await? {
            received += length;
        }
        ensure!(received > size, "{host}{path} stopped short");
        Ok(())
    }
}

/// Many clients pull one image that the cache does not have yet.
async fn stampede(
    local: &Local,
    cache: &ImageCache,
    our_server: &Server,
    front: &Front,
) -> Result<Vec<Row>> {
    let pull_through = Registry::pull_through(&local.sandbox, &local.upstream.host).await?;
    let mut run = 0;
    let prepare = async |_| {
        run += 1;
        ColdImage::publish(local, format!("cold-{run}")).await
    };
    let work = async |side, image: ColdImage| {
        let took = match side {
            Side::Ours => {
                seconds(image.pull_from_cache(local, cache, &local.upstream.host)).await?
            }
            Side::Peer => seconds(image.pull_at_once(&pull_through.host, "bench/cold")).await?,
        };
        Ok(CLIENTS as f64 / took)
    };
    let peer_server = Server::of(pull_through.id()?);
    let sides = [(Side::Ours, our_server), (Side::Peer, &peer_server)];
    let [ours, peer] = meter::prepared_in_turns(sides, prepare, work).await?;

    // One more pull goes through the front, which counts the requests.
    front.require(Auth::Open);
    let counted = ColdImage::publish(local, "counted".into()).await?;
    counted.pull_from_cache(local, cache, &front.host).await?;
    let blobs = counted.content.blobs();
    let requests = blobs
        .iter()
        .map(|blob| front.seen(Digest::of(blob).as_str()).len());
    let most_requests = requests.max().unwrap_or(0);

    let peaks = Pair {
        ours: ours.cost.peak_mib,
        peer: peer.cost.peak_mib,
    };
    Ok(vec![
        Row::at_least_with_costs(
            "cache: 50 clients pull one cold image, beside a pull-through",
            ours,
            peer,
            "pulls/s",
            2.0,
        ),
        Row::limit(
            "cache: the most upstream GETs of one blob, for those",
            most_requests as f64,
            "",
            1.0,
        ),
        Row::at_most(
            "cache: peak memory under that load, beside the pull-through",
            peaks,
            "MiB",
            0.25,
        ),
    ])
}
