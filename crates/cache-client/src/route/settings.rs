//! The flags that routing depends on. The cache's leader publishes them, so that its routers and
//! the plugin follow.

use std::time::Duration;

use clap::ValueEnum;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::ResourceExt;
use kuik_core::{
    Repo, is_loopback_host,
    pattern::Pattern,
    probe,
    rewrite::{DEFAULT_PROXY_PORT, Proxy},
    transfer::CACHE_NAME,
};
use serde::{Deserialize, Serialize};

use super::Proxies;

/// The annotation of the cache's webhook configuration that holds [`Settings`] as JSON.
pub const SETTINGS_ANNOTATION: &str = "kuik.enix.io/routing";

/// When admission points a pod at the proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "verbatim")]
pub enum RewritePolicy {
    /// Only while the image's registry is known to be failing, and the image is cached
    OnFailure,
    /// Unless the cache is known to be unable to serve the pod
    Always,
}

/// The labels of pods whose operator compares their images with its own spec, as `KEY` or
/// `KEY=VALUE`. Those are CloudNativePG, Zalando's Postgres operator, OLM, KubeVirt, Percona's
/// operator for MongoDB, and Aerospike's.
pub const OPERATOR_LABELS: [&str; 6] = [
    "cnpg.io/cluster",
    "application=spilo",
    "olm.catalogSource",
    "kubevirt.io=virt-launcher",
    "app.kubernetes.io/managed-by=percona-server-mongodb-operator",
    "aerospike.com/cr",
];

/// How the cache routes pods. Fields are only ever added, since other versions read them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    /// The namespace that the cache is installed in.
    pub namespace: String,
    /// The port in rewritten names.
    pub proxy_port: u16,
    /// The port of the controller's webhook, which also serves exports and imports.
    pub webhook_port: u16,
    /// Whether a pod is ever pointed at the proxy.
    pub rewrite_images: bool,
    /// See [`Self::has_mirror`].
    pub mirror: Option<bool>,
    /// When admission rewrites.
    pub rewrite_policy: RewritePolicy,
    /// How long a pod may fail to pull through a proxy that is away, or that should work.
    pub restore_delay: Duration,
    /// Images that are left alone.
    pub ignore_images: Vec<Pattern>,
    /// If there are any, the only images that are taken on.
    pub accept_images: Vec<Pattern>,
    /// Whether containers with `imagePullPolicy: Always` are left alone.
    pub ignore_pull_policy_always: bool,
    /// Namespaces that are left alone.
    pub ignore_namespaces: Vec<String>,
    /// The labels, as `KEY` or `KEY=VALUE`, of pods whose images are cached, but never renamed.
    pub keep_names_labels: Vec<String>,
    /// Whether the images of `kube-system` are cached, and its pods rescued.
    pub protect_kube_system: bool,
    /// Whether nodes serve each other. ImagePeers may be left over from when they did.
    pub peers: bool,
    /// Whether every refused login goes on getting the digests that it had.
    pub serve_refused_logins: bool,
    /// The registries that may be on a loopback address.
    pub insecure_registries: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            namespace: CACHE_NAME.into(),
            proxy_port: DEFAULT_PROXY_PORT,
            webhook_port: 9443,
            rewrite_images: true,
            mirror: None,
            rewrite_policy: RewritePolicy::OnFailure,
            restore_delay: Duration::from_secs(20),
            ignore_images: Vec::new(),
            accept_images: Vec::new(),
            ignore_pull_policy_always: false,
            ignore_namespaces: Vec::new(),
            keep_names_labels: Vec::new(),
            protect_kube_system: false,
            peers: false,
            serve_refused_logins: false,
            insecure_registries: Vec::new(),
        }
    }
}

impl Settings {
    /// The settings that the cache has published, if it has and they can be read.
    pub fn published_on(configuration: &MutatingWebhookConfiguration) -> Option<Self> {
        serde_json::from_str(configuration.annotations().get(SETTINGS_ANNOTATION)?).ok()
    }

    /// Whether runtimes ask their proxy first, for any image. Unless the settings say, they do if
    /// no pod is ever rewritten.
    pub fn has_mirror(&self) -> bool {
        self.mirror.unwrap_or(!self.rewrite_images)
    }

    /// Whether the mirror alone is counted on, on the nodes of `proxies`.
    ///
    /// CRI-O shows its mirror no login, and has none for a repository whose signatures it checks. No
    /// fact tells which those are, so there the mirror only ever adds to what rewriting does.
    pub fn relies_on_mirror(&self, proxies: Proxies) -> bool {
        self.has_mirror() && !proxies.has_cri_o
    }

    /// The proxy's address in image names.
    pub fn proxy(&self) -> Proxy {
        Proxy::new(self.proxy_port)
    }

    /// A loopback registry is another one on every machine, so the cache cannot stand in for it.
    /// That of the doctor's image is nowhere.
    pub fn can_reach(&self, repo: &Repo) -> bool {
        if repo.registry() == probe::REGISTRY {
            return false;
        }
        !is_loopback_host(repo.registry())
            || self
                .insecure_registries
                .iter()
                .any(|listed| listed.eq_ignore_ascii_case(repo.registry()))
    }
}
