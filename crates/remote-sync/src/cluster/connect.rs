//! Turns a reference into a client for its cluster. No error quotes a credential.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use controller_kit::{WeakMap, describe, secrets};
use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{
    Api, Client, Config, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams},
    config::Kubeconfig,
    core::GroupVersion,
};
use kuik_core::{Digest, api::sync::ClusterRef, text::shorten};
use oci_registry::logins::{CloudLogins, ManagedCluster};
use serde_json::{Value, json};

use super::{
    api::Cluster,
    kubeconfig::{self, Access},
    permissions::Permissions,
    reference::ClusterKind,
};

/// How long a target has for its first answer.
const REACH_TIMEOUT: Duration = Duration::from_secs(15);

pub type Labels = BTreeMap<String, String>;

/// Reaches the cluster that a reference stands for.
pub trait Connect: Send + Sync {
    /// `namespace` is that of the resource that has the reference.
    fn connect<'a>(
        &'a self,
        target: &'a ClusterRef,
        namespace: &'a str,
    ) -> BoxFuture<'a, Result<Cluster, String>>;
}

pub struct Connector {
    /// That of the local cluster, which has the credentials.
    client: Client,
    config: Config,
    pub permissions: Permissions,
    logins: CloudLogins,
    /// The clients that are in use, by a hash of their target and its credentials.
    clients: WeakMap<Digest, Client>,
}

impl Connect for Connector {
    /// Credentials are read anew each time, so a rotation needs no restart.
    fn connect<'a>(
        &'a self,
        target: &'a ClusterRef,
        namespace: &'a str,
    ) -> BoxFuture<'a, Result<Cluster, String>> {
        let connect = async move {
            self.permissions.check_reference(target, namespace)?;
            let client = self.client_for(target).await?;
            match tokio::time::timeout(REACH_TIMEOUT, Cluster::reach(client)).await {
                Ok(reached) => {
                    reached.map_err(|error| format!("cannot reach it: {}", describe(&error)))
                }
                Err(_) => Err(format!(
                    "cannot reach it: no answer within {REACH_TIMEOUT:?}"
                )),
            }
        };
        connect.boxed()
    }
}

impl Connector {
    pub fn new(client: Client, config: Config, permissions: Permissions) -> Self {
        Self {
            client,
            config,
            permissions,
            logins: CloudLogins::default(),
            clients: WeakMap::default(),
        }
    }

    /// The names of the objects that a selector matches, up to one more than `limit`. Only their
    /// metadata is read.
    pub async fn select(
        &self,
        reference: &ClusterRef,
        selector: &str,
        limit: usize,
    ) -> Result<Vec<String>, String> {
        let cannot_list = |error| format!("cannot list {}s: {}", reference.kind, describe(&error));
        let params = ListParams::default()
            .labels(selector)
            .limit(limit as u32 + 1);
        let api = self.api(reference).await.map_err(cannot_list)?;
        let listed = api.list_metadata(&params).await.map_err(cannot_list)?;
        Ok(listed.iter().map(ResourceExt::name_any).collect())
    }

    /// The labels of the object that stands for a target.
    pub async fn labels(&self, target: &ClusterRef, namespace: &str) -> Result<Labels, String> {
        self.permissions.check_reference(target, namespace)?;
        let cannot_read = |error| format!("cannot read its labels: {}", describe(&error));
        let api = self.api(target).await.map_err(cannot_read)?;
        let object = api.get_metadata(&target.name).await.map_err(cannot_read)?;
        Ok(object.metadata.labels.unwrap_or_default())
    }

    /// Many resources may have one target. Their passes share its connections.
    async fn client_for(&self, target: &ClusterRef) -> Result<Arc<Client>, String> {
        let mut config = self.config_for(target).await?;
        let settings = json!([
            target,
            config.cluster_url.to_string(),
            config.proxy_url.as_ref().map(ToString::to_string),
            config.root_cert,
            config.accept_invalid_certs,
            config.tls_server_name,
            config.auth_info,
        ]);
        let key = Digest::of(settings.to_string());
        if let Some(client) = self.clients.get(&key) {
            return Ok(client);
        }
        // Each target has a backoff of its own, and a broken aggregated API should fail at once.
        config.default_retry = false;
        let client = cluster_client::build(config, cluster_client::UNLIMITED).await?;
        Ok(self.clients.get_or_make(key, || client))
    }

    async fn config_for(&self, reference: &ClusterRef) -> Result<Config, String> {
        let ClusterRef {
            namespace, name, ..
        } = reference;
        match ClusterKind::of(reference) {
            Some(ClusterKind::Secret) => self.config_in_secret(namespace, name).await,
            Some(ClusterKind::Cluster) => {
                let secret = format!("{name}-kubeconfig");
                self.config_in_secret(namespace, &secret).await
            }
            Some(ClusterKind::ServiceAccount) => self.local_config_as(namespace, name).await,
            Some(ClusterKind::ContainerCluster) => self.gke_config(reference).await,
            None => Err("its kind is not offered".into()),
        }
    }

    /// The API of a reference's kind, in the version that the local cluster prefers.
    async fn api(&self, reference: &ClusterRef) -> kube::Result<Api<DynamicObject>> {
        let client = &self.client;
        let mut version = reference
            .api_version
            .parse()
            .unwrap_or_else(|_| GroupVersion::gv("", "v1"));
        if !version.group.is_empty() {
            let request = http::Request::get(format!("/apis/{}", version.group))
                .body(Vec::new())
                .map_err(kube::Error::HttpError)?;
            let group: Value = client.request(request).await?;
            if let Some(preferred) = group["preferredVersion"]["version"].as_str() {
                version.version = preferred.into();
            }
        }
        let resource = ApiResource::from_gvk(&version.with_kind(&reference.kind));
        Ok(Api::namespaced_with(
            client.clone(),
            &reference.namespace,
            &resource,
        ))
    }

    async fn local_config_as(&self, namespace: &str, account: &str) -> Result<Config, String> {
        // The API server would let us impersonate an account that does not exist.
        secrets::read::<ServiceAccount>(&self.client, namespace, account).await?;
        let mut config = self.config.clone();
        config.auth_info.impersonate = Some(format!("system:serviceaccount:{namespace}:{account}"));
        Ok(config)
    }

    async fn config_in_secret(&self, namespace: &str, name: &str) -> Result<Config, String> {
        let secret = secrets::read(&self.client, namespace, name).await?;
        let may_use_identity = self.permissions.allow_controller_identity;
        match kubeconfig::in_secret(&secret)? {
            Access::Kubeconfig(kubeconfig) => self.config_of(kubeconfig).await,
            Access::OwnIdentity if may_use_identity => Ok(self.config.clone()),
            Access::CloudIdentity { server, cluster, .. } if may_use_identity => {
                self.managed_config(server, &cluster).await
            }
            // An image of the user's own may have the command.
            Access::CloudIdentity {
                with_command: Some(kubeconfig),
                ..
            } if self.permissions.allow_kubeconfig_exec => self.config_of(kubeconfig).await,
            Access::OwnIdentity | Access::CloudIdentity { .. } => {
                Err("its Secret asks for the controller's own identity, which needs --allow-controller-identity".into())
            }
        }
    }

    async fn gke_config(&self, reference: &ClusterRef) -> Result<Config, String> {
        let api = self
            .api(reference)
            .await
            .map_err(|error| describe(&error))?;
        let cluster = api
            .get(&reference.name)
            .await
            .map_err(|error| describe(&error))?;
        let status = &cluster.data["status"];
        let endpoint = status["endpoint"]
            .as_str()
            .ok_or("the ContainerCluster has no status.endpoint yet")?;
        // Older versions of Config Connector write what they observe into the spec.
        let authority = [&status["observedState"], &cluster.data["spec"]]
            .into_iter()
            .find_map(|state| state["masterAuth"]["clusterCaCertificate"].as_str())
            .ok_or("it has no status.observedState.masterAuth.clusterCaCertificate yet")?;

        let url = format!("https://{}", endpoint.trim_start_matches("https://"));
        let server = json!({"server": url, "certificate-authority-data": authority});
        self.managed_config(server, &ManagedCluster::Gke).await
    }

    async fn managed_config(
        &self,
        server: Value,
        cluster: &ManagedCluster,
    ) -> Result<Config, String> {
        let token = self.logins.cluster_token(cluster).await;
        let user = json!({"token": token.map_err(|error| error.to_string())?});
        self.config_of(kubeconfig::with_one_context(server, user))
            .await
    }

    async fn config_of(&self, kubeconfig: Value) -> Result<Config, String> {
        let mut kubeconfig: Kubeconfig = serde_json::from_value(kubeconfig)
            .map_err(|_| "its kubeconfig has fields of the wrong type")?;
        self.permissions.check_kubeconfig(&kubeconfig)?;
        if let [only] = &kubeconfig.contexts[..] {
            kubeconfig.current_context = Some(only.name.clone());
        }
        controller_kit::config_of(kubeconfig, None)
            .await
            .map_err(|error| {
                let cause = error.to_string();
                format!("its kubeconfig cannot be used: {}", shorten(&cause, 200))
            })
    }
}
