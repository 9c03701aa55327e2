//! Finds the API server as kubectl does.

use std::path::Path;

use anyhow::Context;
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use kuik_core::is_loopback_host;

use crate::deadline::WithDeadline;

/// A client that has at most `at_once` requests in flight.
pub fn client(config: Config, at_once: usize) -> kube::Result<kube::Client> {
    let limit = tower::limit::ConcurrencyLimitLayer::new(at_once);
    Ok(kube::client::ClientBuilder::try_from(config)?
        .with_layer(&limit)
        .build())
}

/// Like [`client`], with a deadline for each request. It cannot stream anything but a watch.
pub fn client_with_deadline(config: Config, at_once: usize) -> kube::Result<kube::Client> {
    Ok(kube::client::ClientBuilder::try_from(config)?
        .with_layer(&tower::layer::layer_fn(|inner| WithDeadline { inner }))
        .with_layer(&tower::limit::ConcurrencyLimitLayer::new(at_once))
        .build())
}

/// Whether the proxy in the environment is for the API server too.
#[derive(Clone, Copy, PartialEq)]
enum EnvironmentProxy {
    Honoured,
    Ignored,
}

/// The settings from `path`, or else from where kubectl looks, or else those of the pod that this
/// runs in. A controller has `HTTPS_PROXY` for registries, so only a proxy that the kubeconfig names
/// leads to the API server.
pub async fn load_config(path: Option<&Path>, context: Option<&str>) -> anyhow::Result<Config> {
    load(path, context, EnvironmentProxy::Ignored).await
}

/// Like [`load_config`], for a command that a person runs. Like kubectl, it goes by `HTTPS_PROXY` and
/// `NO_PROXY`.
pub async fn load_own_config(path: Option<&Path>, context: Option<&str>) -> anyhow::Result<Config> {
    load(path, context, EnvironmentProxy::Honoured).await
}

async fn load(
    path: Option<&Path>,
    context: Option<&str>,
    proxy: EnvironmentProxy,
) -> anyhow::Result<Config> {
    let kubeconfig = match path {
        Some(path) => Kubeconfig::read_from(path),
        None => Kubeconfig::read(),
    };
    let named = path.is_some() || context.is_some() || std::env::var_os("KUBECONFIG").is_some();
    let kubeconfig = match kubeconfig {
        Ok(kubeconfig) => kubeconfig,
        // The parser's own message quotes the file, tokens and all.
        Err(KubeconfigError::Parse(_)) => {
            anyhow::bail!("the kubeconfig is not valid YAML of that kind")
        }
        Err(error) if named => return Err(error).context("cannot read the kubeconfig"),
        Err(_) => {
            return Config::incluster()
                .context("found no kubeconfig, and this is not a pod; pass --kubeconfig");
        }
    };
    config_with(kubeconfig, context, proxy)
        .await
        .context("cannot use the kubeconfig")
}

/// The settings of one context of a kubeconfig, by default its current one.
pub async fn config_of(
    kubeconfig: Kubeconfig,
    context: Option<&str>,
) -> Result<Config, KubeconfigError> {
    config_with(kubeconfig, context, EnvironmentProxy::Ignored).await
}

async fn config_with(
    kubeconfig: Kubeconfig,
    context: Option<&str>,
    proxy: EnvironmentProxy,
) -> Result<Config, KubeconfigError> {
    let clusters = kubeconfig
        .clusters
        .iter()
        .filter_map(|named| named.cluster.as_ref());
    let stated_proxies: Vec<http::Uri> = clusters
        .filter_map(|cluster| cluster.proxy_url.as_ref()?.parse().ok())
        .collect();
    let options = KubeConfigOptions {
        context: context.map(Into::into),
        ..Default::default()
    };
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &options).await?;
    let Some(from_environment) = config
        .proxy_url
        .take_if(|url| !stated_proxies.contains(url))
    else {
        return Ok(config);
    };
    // Go's clients use no such proxy for the loopback, and take one without a scheme for HTTP.
    let server = config.cluster_url.host().unwrap_or_default();
    if proxy == EnvironmentProxy::Honoured && !is_loopback_host(server) {
        config.proxy_url = match from_environment.scheme() {
            Some(_) => Some(from_environment),
            None => format!("http://{from_environment}").parse().ok(),
        };
    }
    Ok(config)
}
