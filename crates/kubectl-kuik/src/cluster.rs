//! The connection to the cluster, with the flags that every command shares.

use anyhow::{Context, anyhow, ensure};
use controller_kit::{has_code, watch::Watchable};
use image_usage::resources::{RULES_NAME, RULES_NAMESPACE, Rules};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{NamespaceResourceScope, api::coordination::v1::Lease};
use kube::{Api, Client, Config, api::ListParams};
use kuik_core::names::is_object_name;
use withdrawals::Withdrawals;

use crate::flags::{Format, Shared};

/// A lease is judged by this machine's clock, which may be off by this much.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(30);

pub struct Cluster {
    pub client: Client,
    pub config: Config,
    /// The namespace that was named, or else the context's.
    pub namespace: String,
    pub all_namespaces: bool,
    is_namespace_named: bool,
    /// The label selector, if one was given.
    pub selected: ListParams,
    pub format: Option<Format>,
}

/// What a controller's lease says of it.
#[derive(Clone, Debug, PartialEq)]
pub enum Leader {
    /// The replica of this name holds it.
    Acting(String),
    /// It was released, or not renewed in time.
    Gone,
    /// There is no lease, or the caller may not read it.
    Unknown,
}

/// What a caller is told who may not read the cluster's rules for images.
pub fn rules_are_hidden() -> String {
    format!(
        "only the shipped rules were used: you may not get the ConfigMap \
         {RULES_NAMESPACE}/{RULES_NAME}"
    )
}

impl Cluster {
    pub async fn connect(flags: &Shared) -> anyhow::Result<Self> {
        let config =
            controller_kit::load_own_config(flags.kubeconfig.as_deref(), flags.context.as_deref())
                .await?;
        let namespace = flags
            .namespace
            .clone()
            .unwrap_or_else(|| config.default_namespace.clone());
        ensure!(
            is_object_name(&namespace),
            "{namespace:?} is not the name of a namespace"
        );
        let client =
            cluster_client::build(config.clone(), controller_kit::API_REQUESTS_AT_ONCE).await;
        Ok(Self {
            client: client.map_err(|why| anyhow!("cannot use the kubeconfig: {why}"))?,
            config,
            namespace,
            all_namespaces: flags.all_namespaces,
            is_namespace_named: flags.namespace.is_some(),
            selected: ListParams {
                label_selector: flags.selector.clone(),
                ..ListParams::default()
            },
            format: flags.output,
        })
    }

    /// The namespace to look in, unless that is all of them.
    pub fn scope(&self) -> Option<&str> {
        if self.all_namespaces {
            None
        } else {
            Some(&self.namespace)
        }
    }

    /// The namespace of `-n`. The cache belongs to none, so the context's does not narrow it.
    pub fn named_scope(&self) -> Option<&str> {
        self.scope().filter(|_| self.is_namespace_named)
    }

    /// The objects of one namespace or, without one, of all.
    pub fn within<K: Watchable<Scope = NamespaceResourceScope>>(
        &self,
        namespace: Option<&str>,
    ) -> Api<K> {
        match namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => self.everywhere(),
        }
    }

    pub fn everywhere<K: Watchable>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    /// The cluster's rules for the images of custom resources, or `None` if the caller may not read
    /// them.
    pub async fn image_rules_if_allowed(&self) -> anyhow::Result<Option<Rules>> {
        match Rules::read(&self.client).await {
            Ok(rules) => Ok(Some(rules)),
            Err(error) if has_code(&error, 403) => Ok(None),
            Err(error) => Err(error).context("cannot read the rules for images"),
        }
    }

    /// Those rules, or else the shipped ones with a warning. An invalid rule is an error.
    pub async fn image_rules(&self) -> anyhow::Result<Rules> {
        let Some(rules) = self.image_rules_if_allowed().await? else {
            eprintln!("warning: {}", rules_are_hidden());
            return Ok(Rules::shipped());
        };
        rules.all_valid()
    }

    /// There are none for a caller who may not list them.
    pub async fn withdrawals_if_allowed(&self) -> anyhow::Result<Withdrawals> {
        match Withdrawals::list(&self.client).await {
            Err(error) if has_code(&error, 403) => Ok(Withdrawals::default()),
            listed => listed.context("cannot list ImageWithdrawals"),
        }
    }

    /// Who holds the lease of this name.
    pub async fn leader(&self, name: &str) -> Leader {
        let leases = self.leases_named(name).await;
        if leases.is_empty() {
            return Leader::Unknown;
        }
        let now = Timestamp::now();
        match leases.iter().find_map(|lease| holder(lease, now)) {
            Some(holder) => Leader::Acting(holder.into()),
            None => Leader::Gone,
        }
    }

    /// A caller who may not list leases everywhere may still read one in the usual namespace,
    /// which has the controller's name. If that fails too, the leader counts as unknown.
    async fn leases_named(&self, name: &str) -> Vec<Lease> {
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        if let Ok(listed) = self.everywhere().list(&named).await {
            return listed.items;
        }
        match self.within(Some(name)).get(name).await {
            Ok(lease) => vec![lease],
            Err(_) => Vec::new(),
        }
    }
}

/// The holder of a lease that has not run out.
fn holder(lease: &Lease, now: Timestamp) -> Option<&str> {
    let spec = lease.spec.as_ref()?;
    let holder = spec.holder_identity.as_deref()?;
    let term = SignedDuration::from_secs(spec.lease_duration_seconds?.into());
    let age = now.duration_since(spec.renew_time.as_ref()?.0);
    if holder.is_empty() || age >= term + CLOCK_SKEW {
        return None;
    }
    Some(holder)
}
