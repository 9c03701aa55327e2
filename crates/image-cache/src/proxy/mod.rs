//! `kuik-image-cache proxy`: what a node's runtime dials at `localhost`.

mod cache;
mod fallback;

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use anyhow::Context;
use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use controller_kit::{
    Process,
    metrics::{BoundedValues, Counter, Labelled},
};
use http::request::Parts;
use kuik_core::rewrite;

use crate::{
    flags::ProxyFlags,
    http::{
        reply::{self, Refusal},
        route,
    },
};

struct Proxy {
    address: rewrite::Proxy,
    cache: cache::Cache,
    fallback: fallback::Fallback,
    requests: Labelled<Counter, 3>,
    registries: BoundedValues,
}

pub async fn run(process: Process, flags: &ProxyFlags) -> anyhow::Result<()> {
    process.metrics.add_build_info("kube_image_keeper_proxy_build_info");
    let proxy = Proxy {
        address: rewrite::Proxy::new(flags.proxy_port),
        cache: cache::Cache::new(&flags.cache_url)?,
        fallback: fallback::Fallback::new(&process, flags)?,
        requests: process.metrics.add("kube_image_keeper_proxy_http_requests", "Requests for manifests and blobs"),
        registries: BoundedValues::default(),
    };
    let router = Router::new().fallback(handle).with_state(Arc::new(proxy));
    let port = flags.listen_port.unwrap_or(flags.proxy_port);
    process.serve((Ipv4Addr::LOCALHOST, port).into(), router.clone(), None).context("cannot listen")?;
    match process.serve((Ipv6Addr::LOCALHOST, port).into(), router, None) {
        Err(error) if error.kind() != ErrorKind::AddrInUse => tracing::info!(%error, "this node has no IPv6 loopback"),
        outcome => outcome.context("cannot listen")?,
    }
    process.shutdown.cancelled().await;
    Ok(())
}

async fn handle(State(proxy): State<Arc<Proxy>>, request: Request) -> Result<Response, Refusal> {
    let (request, _) = request.into_parts();
    let Some(pull) = route::parse(&request.method, &request.uri, &proxy.address)? else {
        return Ok(reply::version_check());
    };
    let response = answer(&proxy, &request, &pull).await;

    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    let labels = [
        ("registry", proxy.registries.label(header(reply::REGISTRY).unwrap_or_default())),
        ("statusCode", response.status().as_str().into()),
        ("cacheHit", (header(reply::CACHE) == Some("hit")).to_string()),
    ];
    proxy.requests.get_or_create(&labels).inc();
    Ok(response)
}

async fn answer(proxy: &Proxy, request: &Parts, pull: &route::Pull) -> Response {
    let failure = match proxy.cache.forward(request).await {
        Ok(response) if !response.status().is_server_error() => return response,
        failure => failure,
    };
    match (proxy.fallback.fetch(&request.method, pull).await, failure) {
        (Ok(response), _) => response,
        // The cache has tried with credentials, so its words say more than ours.
        (Err(_), Ok(response)) => response,
        (Err(refusal), Err(cause)) => refusal.after(&format!("the cache is unreachable ({cause})")).into_response(),
    }
}
