//! Each source of a proxy with peers, under the suite of `oci_serve`.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use cache_client::{peers::Contact, route::Settings};
use controller_kit::{
    Process,
    metrics::Counter,
    server,
    testing::{self, Reply as ApiReply},
};
use http::StatusCode;
use k8s_openapi::ByteString;
use kuik_core::{Digest, Reference, Repo, rewrite::Proxy, transfer::CACHE_NAME};
use kuik_tests::{eventually, pki::Authority};
use oci_serve::{
    Answer, Pull, Reply, Server, Source,
    testing::{Sample, Served, check_source},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;

use super::{
    Catalog, LocalNode,
    fetch::{Fetcher, FromPeers, PeerHealth, ScheduledSource},
    offer::{AuthorizedContent, HeldImage, Holdings, Inventory, NodeContent},
};
use crate::{
    demand::{Namespaces, Rules},
    peers::{
        protocol::{self, BlobSource, Sharing, Ticket},
        tls::NodeIdentity,
    },
    proxy::{CacheDial, Counted, Origins, UpstreamSource},
};

/// A cluster with one public CachedImage, whose registry has lost it, and a node that holds it.
struct Cluster {
    process: Process,
    /// The objects that the API server lists, by the plural of their kind.
    objects: Arc<Mutex<Value>>,
    repo: Repo,
    registry: Served,
    directory: TempDir,
}

impl Cluster {
    async fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let registry = Served::start(node_content(Holdings::new(directory.path().into()))).await;
        let repo: Repo = format!("{}/app", registry.host).parse().unwrap();
        let labels = json!({"kubernetes.io/arch": "amd64"});
        let objects = Arc::new(Mutex::new(json!({
            "nodes": [{"metadata": {"name": "node-a", "labels": labels}}],
            "cachedimages": [{
                "metadata": {"name": "app"},
                "spec": {"sourceImage": format!("{repo}:1")},
                "status": {"phase": "Ready", "digest": Sample::default().digest().hex()},
            }],
        })));
        let listed = objects.clone();
        let process = testing::process(move |request| {
            if request.is_watch {
                return ApiReply::Hang;
            }
            let plural = request.path.rsplit('/').next().unwrap();
            let items = listed.lock()[plural]
                .as_array()
                .cloned()
                .unwrap_or_default();
            ApiReply::Object(json!({"metadata": {"resourceVersion": "1"}, "items": items}))
        });
        Self {
            process,
            objects,
            repo,
            registry,
            directory,
        }
    }

    fn settings(&self) -> Settings {
        Settings {
            insecure_registries: vec![self.registry.host.clone()],
            ..Settings::default()
        }
    }

    fn holdings_with_sample(&self, name: String) -> Holdings {
        std::fs::create_dir_all(self.directory.path().join("blobs/sha256")).unwrap();
        let holdings = Holdings::new(self.directory.path().into());
        let sample = Sample::default();
        // The suite asks for "other", which the node has a file of for some other image.
        for bytes in [&sample.manifest[..], &sample.layer[..], b"other"] {
            std::fs::write(holdings.file(&Digest::of(bytes)), bytes).unwrap();
        }
        let held = HeldImage {
            root: sample.digest(),
            content: [sample.digest(), sample.layer_digest()].into(),
        };
        holdings.replace(Inventory::new(
            [(sample.digest(), Arc::new(held))].into(),
            &[(name, sample.digest())],
            &Proxy::new(7439),
        ));
        holdings
    }

    fn dial(&self, cache: SocketAddr) -> Arc<CacheDial> {
        let url = format!("http://{cache}").parse().unwrap();
        let token = self.directory.path().join("token");
        Arc::new(CacheDial::watch(&self.process, &url, &token).unwrap())
    }

    fn catalog(&self) -> Arc<Catalog> {
        Arc::new(Catalog::new(self.process.client.clone()))
    }

    fn authorized_content(&self) -> AuthorizedContent {
        // It never connects to the cache.
        let no_cache = ([127, 0, 0, 1], 1).into();
        AuthorizedContent::new(
            node_content(self.holdings_with_sample(format!("{}:1", self.repo))),
            self.catalog(),
            self.dial(no_cache),
            Arc::new(Rules::new(self.settings(), Namespaces::default())),
            self.process.client.clone(),
        )
    }

    fn listen(&self, source: impl Source, tls: TlsAcceptor) -> SocketAddr {
        let server = Arc::new(Server::new(source, Proxy::new(7439)).with_tls(tls));
        let listener = server::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        self.process.accept(listener, move |stream, stop| {
            server.clone().serve_connection(stream, stop)
        });
        address
    }

    /// Starts the node that holds the image, and publishes its ImagePeer.
    fn start_holder(&self) -> Contact {
        let identity = NodeIdentity::generate().unwrap();
        let address = self.listen(self.authorized_content(), identity.acceptor().unwrap());
        self.objects.lock()["imagepeers"] = json!([{
            "metadata": {"name": "holder", "labels": {}},
            "spec": {},
            "status": {"address": address, "certificate": identity.pem},
        }]);
        Contact {
            node: "holder".into(),
            address,
            certificate: identity.pem.into(),
        }
    }

    async fn fetcher(&self) -> Arc<Fetcher> {
        let local = LocalNode::watch(&self.process, "node-a", "no socket".into());
        local.nodes.synced().await;
        Arc::new(Fetcher {
            process: self.process.clone(),
            local,
            identity: NodeIdentity::generate().unwrap().as_client(),
            peer_health: PeerHealth::new(&self.process.metrics),
            origins: Origins::new(&self.process.metrics),
            scratch: self.directory.path().into(),
        })
    }

    async fn serve(&self, source: impl Source) -> Served {
        let mut served = Served::start(source).await;
        served.repository = self.repo.to_string().replace(':', "-");
        served
    }
}

fn node_content(holdings: Holdings) -> NodeContent {
    NodeContent {
        holdings: Arc::new(holdings),
        sent_bytes: Counter::default(),
    }
}

/// A cache that sends every node to one other.
struct SchedulingCache {
    repo: Repo,
    holder: Contact,
}

impl Source for SchedulingCache {
    async fn manifest(&self, pull: &Pull, _: &Reference) -> Answer {
        Err(pull.unknown().into())
    }

    async fn blob(&self, pull: &Pull, digest: &Digest) -> Answer {
        let sample = Sample::default();
        if *digest != sample.layer_digest() {
            return Err(pull.unknown().into());
        }
        let ticket = Ticket {
            repo: self.repo.clone(),
            size: sample.layer.len() as u64,
            sharing: Some(Sharing::Public),
            source: BlobSource::Peers {
                contacts: vec![self.holder.clone()],
                pieces: Vec::new(),
            },
        };
        Ok(Reply::json(
            StatusCode::OK,
            protocol::TICKET_TYPE,
            &json!(ticket),
        ))
    }

    async fn referrers(&self, pull: &Pull, _: &Digest, _: Option<&str>) -> Answer {
        Err(pull.unknown().into())
    }
}

#[tokio::test]
async fn a_nodes_content_is_a_source() {
    let cluster = Cluster::start().await;
    let holdings = cluster.holdings_with_sample("r.example/app:1".into());
    check_source(node_content(holdings)).await;
}

#[tokio::test]
async fn to_others_than_the_cache_it_is_a_source_of_all_but_tags() {
    let cluster = Cluster::start().await;
    let served = cluster.serve(cluster.authorized_content()).await;
    served.check_by_digest().await;
    assert_eq!(served.get("manifests/1").await.status(), 403);
}

#[tokio::test]
async fn other_nodes_are_a_source_while_the_cache_is_away() {
    let cluster = Cluster::start().await;
    cluster.start_holder();
    let registry = oci_registry::Client::new(oci_registry::Config {
        insecure_registries: cluster.settings().insecure_registries,
        ..Default::default()
    });
    let client = cluster.process.client.clone();
    let upstream = Counted {
        source: UpstreamSource::new(client, registry.unwrap(), cluster.settings()),
        bytes: Counter::default(),
    };
    let fetcher = cluster.fetcher().await;
    let tag_timeout = Duration::from_secs(10);
    let source = FromPeers::new(fetcher, cluster.catalog(), upstream, tag_timeout);
    cluster.serve(source).await.check().await;
}

#[tokio::test]
async fn the_cache_is_a_source_when_it_sends_a_node_to_another() {
    let cluster = Cluster::start().await;
    let authority = Authority::new().unwrap();
    let tls = authority.issue(&[]).unwrap().acceptor(None).unwrap();
    let scheduler = SchedulingCache {
        repo: cluster.repo.clone(),
        holder: cluster.start_holder(),
    };
    let address = cluster.listen(scheduler, tls);
    let trust = json!({
        "url": format!("https://{address}"),
        "caBundle": ByteString(authority.pem().into()),
    });
    cluster.objects.lock()["mutatingwebhookconfigurations"] = json!([{
        "metadata": {"name": CACHE_NAME},
        "webhooks": [{"name": "pods", "clientConfig": trust}],
    }]);
    let dial = cluster.dial(address);
    let fetcher = cluster.fetcher().await;
    let has_listed_all = async || Ok(cluster.process.health.problems().is_empty());
    eventually("the watches", has_listed_all).await.unwrap();

    let cache = Counted {
        source: Sample::default(),
        bytes: Counter::default(),
    };
    let holdings = Arc::new(Holdings::new(cluster.directory.path().into()));
    let source = ScheduledSource::new(fetcher.clone(), holdings, dial, cache);
    cluster.serve(source).await.check().await;
    let layer_size = Sample::default().layer.len() as u64;
    assert_eq!(fetcher.origins.peers.get(), layer_size);
}
