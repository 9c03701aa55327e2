//! Azure Container Registry and AKS.

use std::{env, sync::Arc};

use anyhow::{Context, Result};
use azure_core::credentials::TokenCredential;
use azure_identity::{
    ClientSecretCredential, ManagedIdentityCredential, ManagedIdentityCredentialOptions,
    UserAssignedId, WorkloadIdentityCredential, WorkloadIdentityCredentialOptions,
};

use super::{FederatedAccount, account::check_segment, exchange};
use crate::Credential;

/// Whom a ServiceAccount's token is made for.
pub const AUDIENCE: &str = "api://AzureADTokenExchange";
const TENANT_ANNOTATION: &str = "azure.workload.identity/tenant-id";
const CLIENT_ANNOTATION: &str = "azure.workload.identity/client-id";

/// The end of the registries' hosts in each of Microsoft's clouds, and that cloud's authority.
const CLOUDS: [(&str, &str); 4] = [
    (".azurecr.io", "https://login.microsoftonline.com"),
    (".azurecr.cn", "https://login.chinacloudapi.cn"),
    (".azurecr.de", "https://login.microsoftonline.com"),
    (".azurecr.us", "https://login.microsoftonline.us"),
];

/// A token for this scope opens registries, and nothing else in the subscription.
const SCOPE: &str = "https://containerregistry.azure.net/.default";
/// The application that stands for the API server of every AKS cluster.
const AKS_SCOPE: &str = "6dae42f8-4368-4678-94ff-3960e28e3630/.default";

pub async fn cluster_token(client_id: Option<String>, tenant_id: Option<String>) -> Result<String> {
    access_token(identity(client_id, tenant_id)?, AKS_SCOPE).await
}

async fn access_token(identity: Arc<dyn TokenCredential>, scope: &str) -> Result<String> {
    let access = identity.get_token(&[scope], None).await;
    let access = access.context("Microsoft Entra gave no token")?;
    Ok(access.token.secret().into())
}

/// Where the identities of a registry's cloud log in.
pub fn authority(registry: &str) -> Result<&'static str> {
    let cloud = CLOUDS.iter().find(|(suffix, _)| registry.ends_with(suffix));
    let (_, authority) =
        cloud.context("provider azure is for azurecr.io, .cn, .de and .us hosts only")?;
    Ok(authority)
}

pub async fn login(http: &reqwest::Client, registry: &str) -> Result<Credential> {
    authority(registry)?;
    let token = access_token(identity(None, None)?, SCOPE).await?;
    refresh_token(http, registry, &token).await
}

pub async fn login_as(
    http: &reqwest::Client,
    registry: &str,
    account: &FederatedAccount,
    assertion: &str,
) -> Result<Credential> {
    let usual_authority = authority(registry)?;
    let authority = env::var("AZURE_AUTHORITY_HOST").unwrap_or(usual_authority.into());
    let tenant = account.required_annotation(TENANT_ANNOTATION)?;
    check_segment(TENANT_ANNOTATION, tenant)?;
    let url = format!(
        "{}/{tenant}/oauth2/v2.0/token",
        authority.trim_end_matches('/')
    );
    let form = [
        ("grant_type", "client_credentials"),
        ("client_id", account.required_annotation(CLIENT_ANNOTATION)?),
        (
            "client_assertion_type",
            "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        ),
        ("client_assertion", assertion),
        ("scope", SCOPE),
    ];
    let token = exchange::fetch_token(http.post(url).form(&form), "/access_token").await;
    let token = token.context("Microsoft Entra gave no token")?;
    refresh_token(http, registry, &token).await
}

/// Trades the token of an identity for a login at the registry.
async fn refresh_token(http: &reqwest::Client, registry: &str, token: &str) -> Result<Credential> {
    let form = [
        ("grant_type", "access_token"),
        ("service", registry),
        ("access_token", token),
    ];
    let request = http
        .post(format!("https://{registry}/oauth2/exchange"))
        .form(&form);
    Ok(Credential::IdentityToken(
        exchange::fetch_token(request, "/refresh_token")
            .await
            .context("the registry gave no token")?,
    ))
}

/// A client secret, workload identity or managed identity, by the variables that Azure's other
/// libraries read.
fn identity(
    client_id: Option<String>,
    tenant_id: Option<String>,
) -> Result<Arc<dyn TokenCredential>> {
    // Azure's webhook gives a labelled pod these variables even if its ServiceAccount names no identity.
    // The node's identity is then the one to use.
    let client_id = client_id.or(env::var("AZURE_CLIENT_ID").ok().filter(|id| !id.is_empty()));
    let tenant_id = tenant_id.or(env::var("AZURE_TENANT_ID").ok());
    if let (Some(client), Some(tenant), Ok(secret)) =
        (&client_id, &tenant_id, env::var("AZURE_CLIENT_SECRET"))
    {
        return Ok(ClientSecretCredential::new(
            tenant,
            client.clone(),
            secret.into(),
            None,
        )?);
    }
    if client_id.is_some() && env::var_os("AZURE_FEDERATED_TOKEN_FILE").is_some() {
        let options = WorkloadIdentityCredentialOptions {
            client_id,
            tenant_id,
            ..Default::default()
        };
        return Ok(WorkloadIdentityCredential::new(Some(options))?);
    }
    let options = ManagedIdentityCredentialOptions {
        user_assigned_id: client_id.map(UserAssignedId::ClientId),
        ..Default::default()
    };
    Ok(ManagedIdentityCredential::new(Some(options))?)
}
