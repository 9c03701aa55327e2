//! `kuik-image-cache proxy`, which a node's runtime dials at `localhost`.

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use anyhow::{Context, ensure};
use cache_client::route::Settings;
use controller_kit::{Process, server};
use kuik_core::names;
use node_runtime::{crio, hosts};
use oci_serve::{Chain, Relay, Server, Source};
use tokio::net::TcpListener;
use withdrawals::Withdrawals;

use super::proxy_peers::{self, BaseSources};
use crate::{
    flags::ProxyFlags,
    proxy::{
        CacheDial, Counted, Origins, RecentManifests, Requests, UpstreamSource, Withholding,
        mirror::{Mirror, Setup},
    },
};

pub async fn run(process: Process, flags: &ProxyFlags) -> anyhow::Result<()> {
    let dial = Arc::new(CacheDial::watch(
        &process,
        &flags.cache_url,
        &flags.token_file,
    )?);
    ensure!(
        names::is_object_name(&flags.node_name),
        "--node-name is not the name of a node"
    );
    let settings = Settings {
        namespace: process.namespace.clone(),
        proxy_port: flags.proxy_port,
        insecure_registries: flags.registries.insecure_registries.clone(),
        ..Settings::default()
    };
    let address = settings.proxy();
    let registry = flags.registries.client_with_metrics(&process.metrics)?;
    let upstream = UpstreamSource::new(process.client.clone(), registry.clone(), settings);
    upstream.watch_pods(&process, &flags.node_name);
    let origins = Origins::new(&process.metrics);
    let withdrawals = Withdrawals::default();
    withdrawals.watch(&process);
    let base = BaseSources {
        cache: Counted {
            source: Arc::new(Relay::new(dial.clone())),
            bytes: origins.cache.clone(),
        },
        upstream: Counted {
            source: upstream,
            bytes: origins.upstream.clone(),
        },
        dial,
        origins,
        proxy: address.clone(),
        withdrawals: withdrawals.clone(),
    };

    let requests = Arc::new(Requests::new(&process.metrics));
    let port = flags.listen_port.unwrap_or(flags.proxy_port);
    if let (Some(socket), Some(node_ip)) = (&flags.containerd_socket, flags.node_ip) {
        let source = proxy_peers::start(&process, flags, socket, node_ip, base)?;
        let sources = Withholding {
            source,
            withdrawals,
        };
        serve(&process, Server::new(sources, address), port, &requests)?;
    } else {
        let source = Chain {
            first: RecentManifests::new(base.cache),
            next: base.upstream,
        };
        let sources = Withholding {
            source,
            withdrawals,
        };
        serve(&process, Server::new(sources, address), port, &requests)?;
    }

    let Some(setup) = mirror_setup(flags) else {
        process.shutdown.cancelled().await;
        return Ok(());
    };
    let mirror = Mirror {
        process: &process,
        node: &flags.node_name,
        port,
        requests: &requests,
        registry,
    };
    mirror.run(setup).await
}

fn mirror_setup(flags: &ProxyFlags) -> Option<Setup> {
    if let Some(hosts) = &flags.containerd_hosts_dir {
        return Some(Setup::Containerd(hosts::Directories {
            hosts: hosts.clone(),
            docker: flags.docker_certs_dir.clone(),
        }));
    }
    if let Some(containers) = &flags.crio_registries_dir {
        return Some(Setup::CriO(crio::Directories {
            containers: containers.clone(),
            crio: flags.crio_config_dir.clone(),
        }));
    }
    flags.platform_mirror.then_some(Setup::Platform)
}

fn serve(
    process: &Process,
    server: Server<impl Source>,
    port: u16,
    requests: &Arc<Requests>,
) -> anyhow::Result<()> {
    let requests = requests.clone();
    let server = server.on_reply(move |pull, reply, took| requests.count(pull, reply, took));
    let server = Arc::new(server);
    for listener in bind_loopback(port).context("cannot listen")? {
        let server = server.clone();
        process.accept(listener, move |stream, stop| {
            server.clone().serve_connection(stream, stop)
        });
    }
    Ok(())
}

/// Listens on both addresses that `localhost` can stand for, where the node has both.
fn bind_loopback(port: u16) -> std::io::Result<Vec<TcpListener>> {
    let mut listeners = vec![server::bind((Ipv4Addr::LOCALHOST, port).into())?];
    match server::bind((Ipv6Addr::LOCALHOST, port).into()) {
        Ok(listener) => listeners.push(listener),
        Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(error),
        Err(error) => tracing::info!(%error, "this node has no IPv6 loopback"),
    }
    Ok(listeners)
}
