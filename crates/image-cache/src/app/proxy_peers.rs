//! The parts of a proxy that has `--containerd-socket`.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::Arc,
};

use controller_kit::{Process, server};
use kuik_core::rewrite::Proxy;
use oci_serve::{Chain, Relay, Server, Source};
use withdrawals::Withdrawals;

use crate::{
    flags::ProxyFlags,
    peers::{
        node::{
            Catalog, Headroom, LocalNode,
            fetch::{Fetcher, FromPeers, PeerHealth, ScheduledSource, Spooled},
            offer::{AuthorizedContent, Holdings, NodeContent, Reporter, Scanner},
            pull_ahead::Puller,
            startup,
        },
        tls::NodeIdentity,
    },
    proxy::{CacheDial, Counted, Origins, RecentManifests, UpstreamSource},
};

/// What a proxy has with or without peers.
pub struct BaseSources {
    pub dial: Arc<CacheDial>,
    pub cache: Counted<Arc<Relay<Arc<CacheDial>>>>,
    pub upstream: Counted<UpstreamSource>,
    pub origins: Origins,
    pub proxy: Proxy,
    pub withdrawals: Withdrawals,
}

/// Starts to offer the node's images, and gives the source that its runtime is served from.
pub fn start(
    process: &Process,
    flags: &ProxyFlags,
    socket: &Path,
    node_ip: IpAddr,
    base: BaseSources,
) -> anyhow::Result<impl Source + use<>> {
    let identity = NodeIdentity::generate()?;
    let local = LocalNode::watch(process, &flags.node_name, socket.into());
    let mut holdings = Holdings::new(flags.containerd_content_dir.clone());
    holdings.withdrawals = base.withdrawals.clone();
    let holdings = Arc::new(holdings);
    let this = holdings.clone();
    base.withdrawals.on_change(move || this.forget_fresh());
    let catalog = Arc::new(Catalog::new(process.client.clone()));
    let pods = &base.upstream.source.pods;
    let this = local.clone();
    pods.on_change(move |_, old, new| {
        if old.map(|old| &old.images) != new.map(|new| &new.images) {
            this.images_changed.notify_one();
        }
    });

    let content = NodeContent {
        holdings: holdings.clone(),
        sent_bytes: process.metrics.add(
            "kuik_image_cache_peer_sent_bytes",
            "Bytes of blobs that this node has sent to other nodes and to the cache",
        ),
    };
    let authorized = AuthorizedContent::new(
        content,
        catalog.clone(),
        base.dial.clone(),
        base.upstream.source.rules.clone(),
        process.client.clone(),
    );
    let server = Server::new(authorized, base.proxy.clone()).with_tls(identity.acceptor()?);
    let reporter = Reporter {
        process: process.clone(),
        local: local.clone(),
        holdings: holdings.clone(),
        origins: base.origins.clone(),
        address: listen(process, SocketAddr::new(node_ip, flags.peer_port), server),
        certificate: identity.pem.clone(),
    };
    let scanner = Scanner {
        local: local.clone(),
        holdings: holdings.clone(),
        proxy: base.proxy.clone(),
    };
    process.spawn("scans of the runtime", scanner.run());
    process.spawn("the ImagePeer", reporter.run());
    let headroom = Headroom {
        local: local.clone(),
        pods: pods.clone(),
        content_dir: flags.containerd_content_dir.clone(),
        least_free_percent: flags.pull_ahead_free_percent,
    };
    let puller = Puller::new(local.clone(), base.proxy, headroom);
    process.spawn("pulling ahead", puller.run());
    let lifting = startup::keep_taint_lifted(
        process.clone(),
        local.clone(),
        base.cache.source.clone(),
        flags.startup_taint_deadline,
    );
    process.spawn("the start-up taint", lifting);

    let fetcher = Arc::new(Fetcher {
        process: process.clone(),
        local,
        identity: identity.as_client(),
        peer_health: PeerHealth::new(&process.metrics),
        origins: base.origins,
        scratch: flags.scratch_dir.clone(),
    });
    let cache = RecentManifests::new(base.cache);
    let sources = Chain {
        first: ScheduledSource::new(fetcher.clone(), holdings, base.dial, cache),
        next: FromPeers::new(fetcher, catalog, base.upstream, flags.tag_timeout.duration),
    };
    Ok(Spooled::new(
        sources,
        process.clone(),
        flags.scratch_dir.clone(),
    ))
}

/// A port that is taken must not cost the node its proxy, so the error is only reported.
fn listen(
    process: &Process,
    address: SocketAddr,
    server: Server<AuthorizedContent>,
) -> Result<SocketAddr, String> {
    let listener = server::bind(address).map_err(|error| {
        let why = format!("cannot listen on --peer-port: {error}");
        tracing::warn!("{why}");
        why
    })?;
    let server = Arc::new(server);
    process.accept(listener, move |stream, stop| {
        server.clone().serve_connection(stream, stop)
    });
    Ok(address)
}
