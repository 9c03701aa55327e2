//! Where the proxy finds the cache.
//!
//! Cluster DNS may be down in the same outage as a registry, or not yet up on a new
//! node, so a Service is dialled by its cluster IP and its name is never looked up.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::bail;
use controller_kit::{
    Process,
    watch::{self, Cache},
};
use k8s_openapi::api::core::v1::Service;
use kube::Api;
use kuik_core::names::is_object_name;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use url::{Position, Url};

pub struct Address {
    /// `host:port`, as `--cache-url` has it.
    pub authority: String,
    port: u16,
    /// The last cluster IP that was known, if the host is a Service.
    cluster_ip: Arc<Mutex<Option<IpAddr>>>,
}

impl Address {
    pub fn watch(process: &Process, url: &Url) -> anyhow::Result<Self> {
        let ("http" | "https", Some(port)) = (url.scheme(), url.port_or_known_default()) else {
            bail!("--cache-url must start with http:// or https://");
        };
        let authority = format!("{}:{port}", &url[Position::BeforeHost..Position::AfterHost]);
        let address = Self {
            authority,
            port,
            cluster_ip: Arc::default(),
        };
        let Some((name, namespace)) = url.domain().and_then(service_of) else {
            return Ok(address);
        };

        // The kubelet's variable is there even if this process starts while the API server is away.
        if namespace == process.namespace {
            let variable = format!("{}_SERVICE_HOST", name.to_uppercase().replace('-', "_"));
            *address.cluster_ip.lock() = std::env::var(variable)
                .ok()
                .and_then(|text| text.parse().ok());
        }
        // The watch follows a Service that is created after this pod, or created again.
        let latest = address.cluster_ip.clone();
        let api = Api::namespaced(process.client.clone(), namespace);
        let update = move |service: Service| {
            *latest.lock() = service.spec.and_then(|spec| spec.cluster_ip?.parse().ok());
            None
        };
        Cache::<()>::default().watch_only(process, api, watch::named(name), update);
        Ok(address)
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        let cluster_ip = *self.cluster_ip.lock();
        let stream = match cluster_ip {
            Some(ip) => TcpStream::connect(SocketAddr::new(ip, self.port)).await?,
            None => TcpStream::connect(&self.authority).await?,
        };
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

/// The name and the namespace in a host such as `name.namespace.svc` or
/// `name.namespace.svc.cluster.local`.
fn service_of(host: &str) -> Option<(&str, &str)> {
    let labels: Vec<&str> = host.split('.').collect();
    let [name, namespace, "svc", ..] = labels[..] else {
        return None;
    };
    (is_object_name(name) && is_object_name(namespace)).then_some((name, namespace))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_name_of_a_service_is_taken_for_one() {
        assert_eq!(service_of("cache.kuik.svc"), Some(("cache", "kuik")));
        assert_eq!(
            service_of("cache.kuik.svc.cluster.local"),
            Some(("cache", "kuik"))
        );
        assert_eq!(service_of("cache.example.com"), None);
    }
}
