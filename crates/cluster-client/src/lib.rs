//! Builds the client for a kubeconfig that a person has written or been given.
//!
//! kube's own TLS settings refuse certificates that kubectl takes: the client certificate of MicroK8s,
//! and a server's own certificate in the place of its authority, as Rancher hands out. So ours are
//! used, unless the way to the server leads through a proxy, which only kube's client can dial.

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use kube::{
    Client, Config,
    client::{ConfigExt, retry::RetryPolicy},
};
use oci_registry::{ServerCheck, Tls};
use rustls::ClientConfig;
use tower::{BoxError, ServiceBuilder, limit::ConcurrencyLimitLayer, retry::RetryLayer};

/// For a client that any number of requests may be in flight on.
pub const UNLIMITED: usize = tokio::sync::Semaphore::MAX_PERMITS;
/// What a failing command of the kubeconfig has printed is never told, since it may hold a token.
const UNUSABLE_LOGIN: &str = "its token or its command cannot be used";

/// A client that has at most `at_once` requests in flight. No error quotes a credential.
pub async fn build(config: Config, at_once: usize) -> Result<Client, String> {
    let limit = ConcurrencyLimitLayer::new(at_once);
    // Inside a pod, kube reads the authority's file again when it changes.
    let is_left_to_kube = config.proxy_url.is_some() || config.root_cert_file.is_some();
    // A kubeconfig's command may be run for this.
    let building = tokio::task::spawn_blocking(move || {
        if is_left_to_kube {
            let builder = kube::client::ClientBuilder::try_from(config).map_err(describe)?;
            Ok(builder.with_layer(&limit).build())
        } else {
            with_our_tls(&config, limit)
        }
    });
    building.await.map_err(|_| UNUSABLE_LOGIN)?
}

fn describe(error: kube::Error) -> String {
    match error {
        kube::Error::RustlsTls(error) => format!("its certificates cannot be used: {error}"),
        kube::Error::ProxyProtocolUnsupported { .. } => {
            "its proxy must be http, https or socks5".into()
        }
        _ => UNUSABLE_LOGIN.into(),
    }
}

/// The TLS settings for the server of `config`. This may run the kubeconfig's command.
pub fn tls_config(config: &Config) -> Result<ClientConfig, String> {
    let check = match &config.root_cert {
        _ if config.accept_invalid_certs => ServerCheck::Skip,
        Some(_) => ServerCheck::OnlyGiven,
        None => ServerCheck::Verify,
    };
    let tls = tls_of(config)?;
    let user = &config.auth_info;
    let reads_files = user.client_certificate.is_some() || user.client_key.is_some();
    if user.exec.is_none() && !reads_files {
        return tls.to_rustls(check).map_err(|error| error.to_string());
    }
    // Only kube knows how to get a client certificate from there.
    let mut settings = config.rustls_client_config().map_err(describe)?;
    let verifier = tls.verifier(check).map_err(|error| error.to_string())?;
    settings.dangerous().set_certificate_verifier(verifier);
    Ok(settings)
}

fn with_our_tls(config: &Config, limit: ConcurrencyLimitLayer) -> Result<Client, String> {
    let mut https = HttpsConnectorBuilder::new()
        .with_tls_config(tls_config(config)?)
        .https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        let name = name
            .try_into()
            .map_err(|_| "its tls-server-name is not a name")?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let http = legacy::Client::builder(TokioExecutor::new())
        .build(https.enable_http1().wrap_connector(tcp));

    let retries = config
        .default_retry
        .then(|| RetryLayer::new(RetryPolicy::server_retry()));
    let service = ServiceBuilder::new()
        .layer(limit)
        .layer(config.base_uri_layer())
        .option_layer(retries)
        .option_layer(config.auth_layer().map_err(describe)?)
        .layer(config.extra_headers_layer().map_err(describe)?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}

fn tls_of(config: &Config) -> Result<Tls, String> {
    // kube shows the key only when it writes the user out.
    let user = serde_json::to_value(&config.auth_info).unwrap_or_default();
    let decode = |field: &str| {
        let text = user[field]
            .as_str()
            .unwrap_or_default()
            .replace(['\r', '\n'], "");
        BASE64_STANDARD
            .decode(text)
            .map_err(|_| format!("its {field} is not base64"))
    };
    let certificate = decode("client-certificate-data")?;
    let key = decode("client-key-data")?;
    let has_identity = !certificate.is_empty() || !key.is_empty();

    let to_pem = |der| {
        let base64 = BASE64_STANDARD.encode(der);
        format!("-----BEGIN CERTIFICATE-----\n{base64}\n-----END CERTIFICATE-----\n").into_bytes()
    };
    Ok(Tls {
        authorities: config.root_cert.iter().flatten().map(to_pem).collect(),
        identity: has_identity.then_some((certificate, key)),
    })
}
