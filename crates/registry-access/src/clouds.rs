//! Logins with a controller's own identity in a cloud, which stands in for that of the nodes.

use std::sync::Arc;

use clap::{Args, ValueEnum};
use kuik_core::Repo;
use oci_registry::{
    Credential,
    logins::{Cloud, CloudLogins, LoginError},
};

use crate::pull_secrets::{self, Found, PullIdentity};

/// The flag that names the clouds.
#[derive(Args, Clone, Debug)]
pub struct CloudFlags {
    /// A cloud whose registries are logged in to with this pod's own identity there. Repeats
    #[arg(long, value_name = "CLOUD", value_enum, value_delimiter = ',')]
    cloud_logins: Vec<CloudName>,
}

/// A cloud that `--cloud-logins` names.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum CloudName {
    /// Amazon ECR
    Aws,
    /// Azure Container Registry
    Azure,
    /// Google's Artifact Registry and Container Registry
    Gcp,
}

impl CloudName {
    fn cloud(self) -> Cloud {
        match self {
            Self::Aws => Cloud::Aws,
            Self::Azure => Cloud::Azure,
            Self::Gcp => Cloud::Gcp,
        }
    }

    /// The name under which the cache stores its grants. That of a credential provider has no slash.
    pub fn login_name(self) -> &'static str {
        match self {
            Self::Aws => "cloud/aws",
            Self::Azure => "cloud/azure",
            Self::Gcp => "cloud/gcp",
        }
    }
}

/// What a node would log in to `repo` with: the pull secrets of `identities`, and then the login in
/// the one of `clouds` that hosts it.
pub async fn logins_for(
    client: &kube::Client,
    identities: &[&PullIdentity],
    clouds: Option<&Clouds>,
    repo: &Repo,
) -> Found {
    let mut found = Found::default();
    for identity in identities {
        found.extend(pull_secrets::credentials(client, identity, repo).await);
    }
    if let Some(clouds) = clouds {
        clouds.add_login(repo, &mut found).await;
    }
    found
}

/// The clouds in which the controller has an identity. Clones share their logins.
#[derive(Clone, Default)]
pub struct Clouds {
    names: Vec<CloudName>,
    logins: Arc<CloudLogins>,
}

impl Clouds {
    /// Nothing is asked of any cloud yet.
    pub fn new(flags: &CloudFlags) -> Self {
        Self {
            names: flags.cloud_logins.clone(),
            logins: Arc::default(),
        }
    }

    /// The one of them that hosts the repository.
    pub fn hosting(&self, repo: &Repo) -> Option<CloudName> {
        let mut names = self.names.iter().copied();
        names.find(|name| name.cloud().hosts(repo.registry()))
    }

    /// A login at the registry of `repo`, which `name` hosts.
    pub async fn log_in(&self, name: CloudName, repo: &Repo) -> Result<Credential, LoginError> {
        Box::pin(self.logins.credential(name.cloud(), repo.registry())).await
    }

    /// A login that fails leaves `found` incomplete, so that a refusal then settles nothing.
    async fn add_login(&self, repo: &Repo, found: &mut Found) {
        let Some(cloud) = self.hosting(repo) else {
            return;
        };
        match self.log_in(cloud, repo).await {
            Ok(credential) => found.credentials.push(credential),
            Err(error) => {
                found.problems.push(error.to_string());
                found.is_incomplete = true;
            }
        }
    }

    /// Creates a repository that a push needs. Gives `None` unless it is of ECR, and AWS is one of the
    /// clouds.
    pub async fn create_repository(&self, repo: &Repo) -> Option<Result<(), LoginError>> {
        if self.hosting(repo) != Some(CloudName::Aws) {
            return None;
        }
        Some(Box::pin(self.logins.create_repository(repo)).await)
    }
}
