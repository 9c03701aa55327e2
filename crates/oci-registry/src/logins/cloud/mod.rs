//! Registry credentials from an identity in a cloud: the process's own, or a ServiceAccount's.
//!
//! A credential is only ever made for a registry of that cloud, so naming another host cannot carry
//! it away. The same identity opens the cloud's managed clusters, whose addresses the caller must
//! trust.

mod account;
mod aws;
mod azure;
mod exchange;
mod gcp;
mod recent;

use kuik_core::{Repo, api::flux::Provider};

pub use self::account::FederatedAccount;
use self::recent::{RecentLogins, describe};
use super::LoginError;
use crate::{Credential, ProxySetting};

/// A cloud whose registries take its own identities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cloud {
    /// Amazon ECR.
    Aws,
    /// Azure Container Registry.
    Azure,
    /// Google Artifact Registry and Container Registry.
    Gcp,
}

impl Cloud {
    /// The cloud that a resource's `provider` names.
    pub fn of(provider: Provider) -> Option<Self> {
        match provider {
            Provider::Generic => None,
            Provider::Aws => Some(Self::Aws),
            Provider::Azure => Some(Self::Azure),
            Provider::Gcp => Some(Self::Gcp),
        }
    }

    /// Whether `registry` is a host of this cloud's registries.
    pub fn hosts(self, registry: &str) -> bool {
        match self {
            Self::Aws => aws::required_service(registry).is_ok(),
            Self::Azure => azure::authority(registry).is_ok(),
            Self::Gcp => gcp::check_host(registry).is_ok(),
        }
    }
}

/// A registry of a cloud, and how that cloud is reached.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CloudRegistry {
    /// The cloud.
    pub cloud: Cloud,
    /// The registry's host.
    pub host: String,
    /// A proxy for the requests of the login. The process's own identity is fetched without it.
    pub proxy: Option<ProxySetting>,
}

impl CloudRegistry {
    fn cannot_log_in(&self, cause: &str) -> LoginError {
        LoginError {
            message: format!("cannot log in to {}: {cause}", self.host),
        }
    }
}

/// A Kubernetes cluster that takes its cloud's identities.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ManagedCluster {
    /// Amazon's.
    Eks {
        /// The cluster's name at AWS.
        name: String,
        /// The ARN of a role to assume first.
        role: Option<String>,
        /// A profile of the process's AWS configuration.
        profile: Option<String>,
    },
    /// Microsoft's.
    Aks {
        /// The application to log in as, if not the process's own.
        client_id: Option<String>,
        /// That application's tenant.
        tenant_id: Option<String>,
    },
    /// Google's.
    Gke,
}

/// The recent login of each registry and cluster.
#[derive(Default)]
pub struct CloudLogins {
    registries: RecentLogins<(CloudRegistry, Option<FederatedAccount>), Credential>,
    clusters: RecentLogins<ManagedCluster, String>,
}

impl CloudLogins {
    /// A credential for `registry`, which must be a host of `cloud`.
    pub async fn credential(&self, cloud: Cloud, registry: &str) -> Result<Credential, LoginError> {
        let registry = CloudRegistry {
            cloud,
            host: registry.into(),
            proxy: None,
        };
        self.as_process(&registry).await
    }

    /// A credential of the process's own identity.
    pub async fn as_process(&self, registry: &CloudRegistry) -> Result<Credential, LoginError> {
        let host = &registry.host;
        let login = async {
            let http = exchange::client(registry.proxy.as_ref())?;
            match registry.cloud {
                Cloud::Aws => aws::login(&http, host).await,
                Cloud::Azure => azure::login(&http, host).await,
                Cloud::Gcp => gcp::login(host).await,
            }
        };
        let outcome = self
            .registries
            .reuse_or((registry.clone(), None), login)
            .await;
        outcome.map_err(|cause| registry.cannot_log_in(&cause))
    }

    /// A credential of the identity that `account` stands for. `issue` is given an audience, and
    /// makes a token of that account for it.
    pub async fn as_account<F: Future<Output = anyhow::Result<String>>>(
        &self,
        registry: &CloudRegistry,
        account: &FederatedAccount,
        issue: impl FnOnce(String) -> F,
    ) -> Result<Credential, LoginError> {
        let host = &registry.host;
        let login = async {
            let http = exchange::client(registry.proxy.as_ref())?;
            match registry.cloud {
                Cloud::Aws => {
                    let token = issue(aws::AUDIENCE.into()).await?;
                    aws::login_as(&http, host, account, &token).await
                }
                Cloud::Azure => {
                    let token = issue(azure::AUDIENCE.into()).await?;
                    azure::login_as(&http, host, account, &token).await
                }
                Cloud::Gcp => {
                    let pool = gcp::Pool::of(account).await?;
                    let token = issue(pool.token_audience.clone()).await?;
                    gcp::login_as(&http, host, account, &pool, &token).await
                }
            }
        };
        let key = (registry.clone(), Some(account.clone()));
        let outcome = self.registries.reuse_or(key, login).await;
        outcome.map_err(|cause| registry.cannot_log_in(&cause))
    }

    /// A bearer token for the API server of `cluster`.
    pub async fn cluster_token(&self, cluster: &ManagedCluster) -> Result<String, LoginError> {
        let login = async {
            match cluster.clone() {
                ManagedCluster::Eks {
                    name,
                    role,
                    profile,
                } => aws::cluster_token(&name, role, profile).await,
                ManagedCluster::Aks {
                    client_id,
                    tenant_id,
                } => azure::cluster_token(client_id, tenant_id).await,
                ManagedCluster::Gke => gcp::access_token().await,
            }
        };
        let outcome = self.clusters.reuse_or(cluster.clone(), login).await;
        outcome.map_err(|message| LoginError { message })
    }

    /// Creates a repository of ECR as the process's own identity, unless it exists. The other clouds'
    /// registries create one on a push.
    pub async fn create_repository(&self, repo: &Repo) -> Result<(), LoginError> {
        let creation = async { aws::create_repository(&exchange::client(None)?, repo).await };
        let outcome = recent::quietly_and_in_time(creation).await;
        outcome.map_err(|error| LoginError {
            message: describe(&error),
        })
    }
}
