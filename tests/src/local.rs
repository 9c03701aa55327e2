use std::sync::Arc;

use anyhow::Result;

use crate::{
    Cluster,
    api::Api,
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

impl Local {
    /// Starts everything but kuik.
    pub async fn start() -> Result<Self> {
        let sandbox = Sandbox::new()?;
        let (plane, upstream, mirror) =
            tokio::try_join!(ControlPlane::start(&sandbox), Registry::start(&sandbox), Registry::start(&sandbox))?;
        let nodes = Nodes::start(&plane.api);
        for name in ["node-a", "node-b"] {
            nodes.add(name, host_arch()).await?;
        }
        Ok(Self { nodes, upstream, mirror, api: plane.api.clone(), plane, sandbox })
    }

    /// The flag that makes a controller accept the two registries.
    pub fn insecure_flag(&self) -> String {
        format!("--insecure-registries={},{}", self.upstream.host, self.mirror.host)
    }

    /// Installs a controller that is a single process, and prepares that process.
    pub async fn prepare(&self, name: &str) -> Result<Controller> {
        controller::install(&self.api, name, None).await?;
        Controller::new(&self.plane, name).await
    }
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

    async fn set_outage(&self, down: bool) -> Result<()> {
        if down {
            self.upstream.stop();
            return Ok(());
        }
        self.upstream.resume().await
    }
}
