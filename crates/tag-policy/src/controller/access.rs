//! How an ImageRepository reaches its registry: credentials, certificates and proxy.

use std::{collections::HashMap, net::Ipv4Addr};

use anyhow::{Context, Result, anyhow, bail, ensure};
use controller_kit::{secrets, watch::Key};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kuik_core::{Repo, api::flux::ImageRepository, failure::Failure, is_loopback_host};
use oci_registry::{
    Client, Config, Credential, ProxySetting, Remote, Tls,
    logins::{Cloud, CloudRegistry},
};
use parking_lot::Mutex;
use registry_access::pull_secrets::{self, PullIdentity};

use super::cloud::CloudAccess;

/// Past this, the clients are built anew, which drops those of Secrets that have changed.
const MAX_CLIENTS: usize = 256;

/// Everything that decides what a registry shows. Scans are shared between equal ones only.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Access {
    pub repo: Repo,
    config: Config,
    credentials: Vec<Credential>,
}

/// A repository in its registry, and how it is reached.
pub struct Connection {
    pub access: Access,
    pub remote: Remote,
}

pub struct Connector {
    api: kube::Client,
    base: Config,
    /// Every client is made from this one, so that all keep to the same pauses.
    base_client: Client,
    clients: Mutex<HashMap<Config, Client>>,
    cloud: CloudAccess,
}

impl Connector {
    pub fn new(api: kube::Client, cloud: CloudAccess, base: Config, base_client: Client) -> Self {
        Self {
            api,
            base,
            base_client,
            clients: Mutex::default(),
            cloud,
        }
    }

    pub async fn connect(
        &self,
        object: &ImageRepository,
        repo: &Repo,
    ) -> Result<Connection, Failure> {
        self.cloud.check_allowed(object)?;
        let opened = Box::pin(self.open(object, repo)).await;
        opened.map_err(|error| Failure::retrying("AuthenticationFailed", error.to_string()))
    }

    async fn open(&self, object: &ImageRepository, repo: &Repo) -> Result<Connection> {
        let config = self.config(object, repo).await?;
        let credentials = match Cloud::of(object.spec.provider) {
            Some(cloud) => {
                let registry = CloudRegistry {
                    cloud,
                    host: repo.registry().into(),
                    proxy: config.proxy.clone(),
                };
                vec![Box::pin(self.cloud.credential(object, &registry)).await?]
            }
            None => self.pull_secrets(object, repo).await?,
        };
        let access = Access {
            repo: repo.clone(),
            config,
            credentials,
        };
        let client = self.client(&access.config)?;
        let remote = client.remote(repo, access.credentials.clone());
        Ok(Connection { access, remote })
    }

    async fn pull_secrets(&self, object: &ImageRepository, repo: &Repo) -> Result<Vec<Credential>> {
        let spec = &object.spec;
        let identity = PullIdentity {
            namespace: object.namespace().unwrap_or_default().into(),
            service_account: match spec.service_account_name.as_str() {
                "" => None,
                name => Some(name.into()),
            },
            secrets: spec
                .secret_ref
                .iter()
                .map(|secret| secret.name.as_str().into())
                .collect(),
        };
        let found = pull_secrets::credentials(&self.api, &identity, repo).await;
        ensure!(found.problems.is_empty(), found.problems.join("; "));
        Ok(found.credentials)
    }

    async fn config(&self, object: &ImageRepository, repo: &Repo) -> Result<Config> {
        let spec = &object.spec;
        let namespace = object.namespace().unwrap_or_default();
        let mut config = self.base.clone();
        config.allow_http = spec.insecure || is_local(repo.registry());
        if let Some(reference) = &spec.cert_secret_ref {
            let secret = self.secret(&namespace, &reference.name).await?;
            add_certificates(&mut config.tls, &secret)?;
        }
        if let Some(reference) = &spec.proxy_secret_ref {
            let secret = self.secret(&namespace, &reference.name).await?;
            config.proxy = Some(proxy_in(&secret)?);
        }
        Ok(config)
    }

    async fn secret(&self, namespace: &str, name: &str) -> Result<Secret> {
        secrets::read(&self.api, namespace, name)
            .await
            .map_err(|why| anyhow!(why))
    }

    /// Clients are shared, because each has its own connections and tokens.
    fn client(&self, config: &Config) -> Result<Client> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(config) {
            return Ok(client.clone());
        }
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        let client = self.base_client.with_config(config.clone())?;
        clients.insert(config.clone(), client.clone());
        Ok(client)
    }
}

/// Flux lets registries on loopback and private addresses speak plain HTTP without being told.
fn is_local(registry: &str) -> bool {
    let (host, _) = registry.split_once(':').unwrap_or((registry, ""));
    is_loopback_host(registry) || host.parse().is_ok_and(|ip: Ipv4Addr| ip.is_private())
}

fn add_certificates(tls: &mut Tls, secret: &Secret) -> Result<()> {
    let value = |key, older_key| {
        let bytes = secrets::value(secret, key).or(secrets::value(secret, older_key))?;
        Some(bytes.to_vec())
    };
    let authority = value("ca.crt", "caFile");
    match (value("tls.crt", "certFile"), value("tls.key", "keyFile")) {
        (Some(certificate), Some(key)) => tls.identity = Some((certificate, key)),
        (None, None) if authority.is_some() => {}
        _ => bail!(
            "Secret {} needs ca.crt, or both tls.crt and tls.key",
            Key::of(secret)
        ),
    }
    tls.authorities.extend(authority);
    Ok(())
}

fn proxy_in(secret: &Secret) -> Result<ProxySetting> {
    let value = |key| {
        let text = String::from_utf8_lossy(secrets::value(secret, key)?);
        Some(text.trim_end_matches(['\r', '\n']).to_owned())
    };
    let address = value("address")
        .with_context(|| format!("Secret {} has no address key", Key::of(secret)))?;
    let password = value("password").unwrap_or_default();
    let login = value("username").map(|username| (username, password));
    Ok(ProxySetting { address, login })
}
