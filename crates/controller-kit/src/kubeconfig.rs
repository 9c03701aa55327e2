//! Finds the API server as kubectl does.

use std::path::Path;

use anyhow::Context;
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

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

/// The settings from `path`, or else from where kubectl looks, or else those of the pod that this
/// runs in.
pub async fn load_config(path: Option<&Path>, context: Option<&str>) -> anyhow::Result<Config> {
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
    config_of(kubeconfig, context)
        .await
        .context("cannot use the kubeconfig")
}

/// The settings of one context of a kubeconfig, by default its current one.
pub async fn config_of(
    kubeconfig: Kubeconfig,
    context: Option<&str>,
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
    // HTTPS_PROXY is there for registries. Only a proxy that the kubeconfig names is for the API
    // server.
    config
        .proxy_url
        .take_if(|proxy| !stated_proxies.contains(proxy));
    Ok(config)
}
