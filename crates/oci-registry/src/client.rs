//! The client and its settings.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use kuik_core::Repo;

use crate::{
    ConfigError, Credential, ProxySetting, RegistryHealth, Remote, Retry, Tls, auth::Tokens,
    health::HealthTracker, summaries::Summaries, transport::Transport,
};

/// The settings of a [`Client`].
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Config {
    /// Registries (`host` or `host:port`) whose certificate is not checked, and that may speak
    /// plain HTTP.
    pub insecure_registries: Vec<String>,
    /// Lets every registry speak plain HTTP. Certificates are still checked where there is TLS.
    pub allow_http: bool,
    /// Private authorities and a client certificate.
    pub tls: Tls,
    /// A proxy. Without one, the usual environment variables apply.
    pub proxy: Option<ProxySetting>,
    /// How long a reply may stay silent. It is also the deadline of a manifest's body, and the time in
    /// which a blob or a list of tags must get 32 KiB further.
    pub stall_timeout: Duration,
    /// How requests are repeated.
    pub retry: Retry,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            insecure_registries: Vec::new(),
            allow_http: false,
            tls: Tls::default(),
            proxy: None,
            stall_timeout: Duration::from_secs(30),
            retry: Retry::default(),
        }
    }
}

/// Connections, tokens, and what has been learned of each registry. Clones share them.
#[derive(Clone)]
pub struct Client {
    pub(crate) transport: Arc<Transport>,
    pub(crate) tokens: Arc<Tokens>,
    pub(crate) health: Arc<HealthTracker>,
    pub(crate) summaries: Arc<Summaries>,
    pub(crate) retry: Retry,
    pub(crate) stall_timeout: Duration,
}

impl Client {
    /// Builds a client. Nothing is dialled yet.
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        Ok(Self {
            retry: config.retry,
            stall_timeout: config.stall_timeout,
            health: Arc::default(),
            summaries: Arc::default(),
            transport: Arc::new(Transport::new(config)?),
            tokens: Arc::default(),
        })
    }

    /// A client with other settings, which keeps to the same pauses and adds to the same health.
    pub fn with_config(&self, config: Config) -> Result<Self, ConfigError> {
        Ok(Self {
            health: self.health.clone(),
            summaries: self.summaries.clone(),
            ..Self::new(config)?
        })
    }

    /// How a registry (`host` or `host:port`) has been answering.
    pub fn health(&self, registry: &str) -> RegistryHealth {
        self.health.of(registry, Instant::now())
    }

    /// The health of each registry that has been asked.
    pub fn registries(&self) -> BTreeMap<String, RegistryHealth> {
        self.health.all(Instant::now())
    }

    /// One repository, with the credentials to try in order. None at all means anonymous.
    pub fn remote(&self, repo: &Repo, credentials: Vec<Credential>) -> Remote {
        Remote::new(self.clone(), repo.clone(), credentials)
    }
}
