//! The provider that most scenarios use, in which the harness plays the nodes.

use std::sync::Arc;

use anyhow::Result;
use kuik_core::Digest;

use crate::{
    Cluster, Power,
    api::{Api, text},
    cache::ImageCache,
    control_plane::ControlPlane,
    controller::{self, Controller},
    image::{Image, host_arch},
    node::Nodes,
    registry::Registry,
    sandbox::Sandbox,
};

/// The local provider: a control plane, two registries, and the nodes `node-a` and `node-b`.
pub struct Local {
    /// The nodes.
    pub nodes: Nodes,
    /// The registry that goes down.
    pub upstream: Registry,
    /// A second registry.
    pub mirror: Registry,
    /// The control plane.
    pub plane: ControlPlane,
    /// The administrator's access.
    pub api: Api,
    /// Its files and processes.
    pub sandbox: Arc<Sandbox>,
}

/// The processes that [`Local::install`] has started. They end when this is dropped.
#[derive(Default)]
pub struct Installed {
    /// One process for each controller, in the order in which they were named.
    pub controllers: Vec<Controller>,
    /// The image cache's proxies, if it was among them.
    pub proxies: Vec<Controller>,
}

impl Installed {
    /// Every process.
    pub fn processes(&mut self) -> impl Iterator<Item = &mut Controller> {
        self.proxies.iter_mut().chain(&mut self.controllers)
    }
}

impl Local {
    /// Starts everything but kuik.
    pub async fn start() -> Result<Self> {
        let sandbox = Sandbox::new()?;
        let (plane, upstream, mirror) = tokio::try_join!(
            ControlPlane::start(&sandbox),
            Registry::start(&sandbox),
            Registry::start(&sandbox)
        )?;
        let nodes = start_nodes(&plane.api).await?;
        Ok(Self {
            nodes,
            upstream,
            mirror,
            api: plane.api.clone(),
            plane,
            sandbox,
        })
    }

    /// Destroys the control plane and the nodes, and starts new ones. The registries stay.
    pub async fn replace_cluster(&mut self) -> Result<()> {
        self.nodes.stop();
        self.plane.stop();
        self.plane = ControlPlane::start(&self.sandbox).await?;
        self.api = self.plane.api.clone();
        self.nodes = start_nodes(&self.api).await?;
        Ok(())
    }

    /// What the image cache knows this cluster by.
    pub async fn id(&self) -> Result<String> {
        let namespace = self.api.get("Namespace", "kube-system").await?;
        Ok(text(&namespace["metadata"]["uid"]).into())
    }

    /// Runs cosign with its keys in the sandbox.
    pub async fn cosign(&self, args: &[&str]) -> Result<String> {
        crate::cosign::run(&self.sandbox, args).await
    }

    /// The flag that makes a controller accept the two registries.
    pub fn insecure_flag(&self) -> String {
        format!(
            "--insecure-registries={},{}",
            self.upstream.host, self.mirror.host
        )
    }

    /// Installs and starts controllers with their usual settings. `proxy_port` matters to the image
    /// cache alone.
    pub async fn install(&self, names: &[impl AsRef<str>], proxy_port: u16) -> Result<Installed> {
        let mut installed = Installed::default();
        for name in names {
            let controller = match name.as_ref() {
                "image-cache" => {
                    let mut cache = ImageCache::prepare(self, proxy_port, &[]).await?;
                    cache.launch(self).await?;
                    installed.proxies = cache.proxies;
                    cache.controller
                }
                "node-eraser" => {
                    let mut controller = crate::eraser::prepare(self).await?;
                    controller.start().await?;
                    controller
                }
                name => {
                    let mut controller = self.prepare(name).await?;
                    controller.command.arg(self.insecure_flag());
                    controller.start().await?;
                    controller
                }
            };
            installed.controllers.push(controller);
        }
        Ok(installed)
    }

    /// Installs a controller that is a single process, and prepares that process.
    pub async fn prepare(&self, name: &str) -> Result<Controller> {
        controller::install(&self.api, name, None).await?;
        Controller::new(&self.plane, name).await
    }
}

async fn start_nodes(api: &Api) -> Result<Nodes> {
    let nodes = Nodes::start(api);
    for name in ["node-a", "node-b"] {
        nodes.add(name, host_arch()).await?;
    }
    Ok(nodes)
}

impl Cluster for Local {
    fn api(&self) -> &Api {
        &self.api
    }

    fn nodes(&self) -> Vec<String> {
        self.nodes.names()
    }

    async fn push(&self, name: &str, image: &Image) -> Result<String> {
        self.upstream.push(name, image).await
    }

    async fn push_runnable(&self, name: &str) -> Result<(String, Digest)> {
        let image = Image::multi_platform(name);
        Ok((self.upstream.push(name, &image).await?, image.digest))
    }

    async fn switch_upstream(&self, power: Power) -> Result<()> {
        self.upstream.switch(power).await
    }
}
