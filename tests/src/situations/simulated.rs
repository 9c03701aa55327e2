//! The situations on the local cluster: the cache with a router, as in the `prod` overlay, and
//! simulated nodes.

use anyhow::{Context, Result};
use kuik_core::Digest;
use tokio::sync::Mutex;

use super::{Breakable, Hosts, Outage, PrivateRegistries, last_node};
use crate::{
    Cluster, Local, Mode, Power,
    api::Api,
    cache::{ImageCache, Router},
    differential::registry::ScriptedRegistry,
    image::Image,
    registry::Registry,
};

/// The local cluster, ready for [`super::play`].
pub struct Simulated {
    /// The cache's controller and proxies.
    pub cache: Mutex<ImageCache>,
    /// The cache's router.
    pub router: Router,
    private: PrivateRegistries,
    /// The rest.
    pub local: Local,
}

impl Simulated {
    /// Starts everything. `flags` go to the controller alone.
    pub async fn start(flags: &[&str]) -> Result<Self> {
        let local = Local::start().await?;
        let private = PrivateRegistries::start(&local.sandbox, &local.upstream)?;
        let hosts = hosts(&local, &private);
        for node in local.nodes.names() {
            local.nodes.get(&node)?.log_in(&hosts.login_of(&node));
        }
        let insecure = format!(
            "--insecure-registries={},{},{}",
            hosts.by_secret, hosts.by_node_login, hosts.scripted
        );
        let mut cache = ImageCache::start(&local, &[&insecure], flags).await?;
        let router = cache.add_router(&local).await?;
        Ok(Self {
            cache: Mutex::new(cache),
            router,
            private,
            local,
        })
    }

    /// Starts everything in a mode, with nodes that pull as containerd does.
    pub async fn in_mode(mode: Mode, flags: &[&str]) -> Result<Self> {
        let cluster = Self::start(&[mode.flags(), flags].concat()).await?;
        mode.set_up_nodes(&cluster.local)?;
        Ok(cluster)
    }
}

fn hosts(local: &Local, private: &PrivateRegistries) -> Hosts {
    Hosts {
        public: local.upstream.host.clone(),
        by_secret: private.by_secret.host.clone(),
        by_node_login: private.by_node_login.host.clone(),
        scripted: private.scripted.front.host.clone(),
    }
}

impl Cluster for Simulated {
    fn api(&self) -> &Api {
        &self.local.api
    }

    fn nodes(&self) -> Vec<String> {
        self.local.nodes()
    }

    async fn push(&self, name: &str, image: &Image) -> Result<String> {
        self.local.push(name, image).await
    }

    async fn push_runnable(&self, name: &str) -> Result<(String, Digest)> {
        // These scenarios push hundreds, and an index would double that work.
        let image = Image::new(name);
        Ok((self.push(name, &image).await?, image.digest))
    }

    async fn switch_upstream(&self, power: Power) -> Result<()> {
        self.local.switch_upstream(power).await
    }
}

impl Breakable for Simulated {
    fn hosts(&self) -> Hosts {
        hosts(&self.local, &self.private)
    }

    fn scripted(&self) -> &ScriptedRegistry {
        &self.private.scripted
    }

    fn upstream(&self) -> &Registry {
        &self.local.upstream
    }

    async fn switch(&self, outage: Outage, power: Power) -> Result<()> {
        let mut cache = self.cache.lock().await;
        let process = match outage {
            // The local cluster never has DNS, although its proxies know the cache by the name of
            // its Service.
            Outage::Nothing | Outage::Registry | Outage::Dns => return Ok(()),
            Outage::Cache => &mut cache.controller,
            Outage::Proxy | Outage::Power => {
                cache.proxies.last_mut().context("there is no proxy")?
            }
        };
        if outage == Outage::Power {
            let node = self.local.nodes.get(&last_node(self)?)?;
            match power {
                Power::On => node.resume(),
                Power::Off => {
                    node.pause();
                    node.restart_containers();
                }
            }
        }
        match power {
            Power::On => process.start().await,
            Power::Off => process.stop().await,
        }
    }
}
