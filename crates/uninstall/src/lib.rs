//! Makes a controller safe to delete, so that no pod and no finalizer waits for it afterwards.
//!
//! `kubectl kuik uninstall` does this before it deletes the controller's objects, and each chart
//! runs it as a hook before Helm does. It goes in three steps, and can be run again after any:
//!
//! 1. For the image cache, pods that would need the proxy again get their own names back.
//! 2. The controller is stopped, since it would put its finalizers back.
//! 3. Its finalizers and its leases are removed. No custom resource is deleted.

mod finalizers;
mod restore;
mod stranded;

use std::time::Duration;

use anyhow::Context;
use cache_client::route::ROUTER_LEASE;
use clap::Args;
use controller_kit::{API_REQUESTS_AT_ONCE, flags::at_least_a_second, if_found, write};
use image_usage::pods::Pod;
use k8s_openapi::api::{apps::v1::Deployment, coordination::v1::Lease};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch},
};
use kuik_core::transfer::CACHE_NAME;
use serde_json::json;
use tokio::time::{Instant, sleep};

pub use self::stranded::{Restore, StrandedPod, find_stranded};

/// A pod drains for less than this. One that takes longer is on a node that has gone silent.
const STOP_DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(500);

/// How the image cache's pods are treated. The other controllers have none.
#[derive(Args, Clone, Debug)]
pub struct UninstallFlags {
    /// Which containers get their own image names back. One that runs is restarted by that
    #[arg(long, value_name = "WHICH", value_enum, default_value_t = Restore::Needed)]
    pub restore: Restore,
    /// How long one pod has to come back under its own image names
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = at_least_a_second)]
    pub pod_timeout: Duration,
    /// Go on although a pod cannot run without the cache
    #[arg(long)]
    pub force: bool,
}

/// One controller of one cluster.
pub struct Uninstall<'a> {
    /// The connection to the cluster.
    pub client: &'a Client,
    /// The controller's binary, such as `kuik-image-cache`.
    pub name: &'a str,
    /// The namespace that it is installed in.
    pub namespace: &'a str,
    /// How pods are treated.
    pub flags: &'a UninstallFlags,
    /// Hears of each thing that has been done.
    pub tell: &'a dyn Fn(&str),
}

impl Uninstall<'_> {
    /// Takes the three steps. If the first fails, the controller works on as before.
    pub async fn prepare(&self) -> anyhow::Result<()> {
        if self.name == CACHE_NAME {
            restore::all(self).await?;
        }
        self.stop().await.context("cannot stop the controller")?;
        let released = finalizers::release(self.client, self.name).await;
        let released = released.context("cannot remove a finalizer")?;
        if released > 0 {
            (self.tell)(&format!("removed the finalizers of {released} objects"));
        }

        let leases = Api::<Lease>::namespaced(self.client.clone(), self.namespace);
        let routers = (self.name == CACHE_NAME).then_some(ROUTER_LEASE);
        for lease in routers.into_iter().chain([self.name]) {
            let deleted = leases.delete(lease, &DeleteParams::default()).await;
            if_found(deleted).context("cannot delete a lease")?;
        }
        Ok(())
    }

    async fn stop(&self) -> kube::Result<()> {
        let ours = format!("app.kubernetes.io/name={}", self.name);
        let deployments = Api::<Deployment>::namespaced(self.client.clone(), self.namespace);
        let stop = Patch::Merge(json!({"spec": {"replicas": 0}}));
        for deployment in deployments
            .list(&ListParams::default().labels(&ours))
            .await?
        {
            let name = deployment.name_any();
            write::without_owning(&deployments, &name, &stop).await?;
            (self.tell)(&format!("stopped {name}"));
        }

        let replicas = format!("{ours},app.kubernetes.io/component in (controller,router)");
        let replicas = ListParams::default().labels(&replicas);
        let pods = Api::<Pod>::namespaced(self.client.clone(), self.namespace);
        let has_ended = |pod: &Pod| matches!(pod.status.phase.as_str(), "Succeeded" | "Failed");
        let deadline = Instant::now() + STOP_DEADLINE;
        while !pods.list(&replicas).await?.iter().all(has_ended) && Instant::now() < deadline {
            sleep(POLL).await;
        }
        Ok(())
    }
}

/// The subcommand `uninstall` of the controller `name`, in the namespace of its pod.
pub fn run_hook(name: &str, flags: &UninstallFlags) -> anyhow::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let config = controller_kit::load_config(None, None).await?;
        let namespace = config.default_namespace.clone();
        let uninstall = Uninstall {
            client: &controller_kit::client_with_deadline(config, API_REQUESTS_AT_ONCE)?,
            name,
            namespace: &namespace,
            flags,
            tell: &|done| eprintln!("{done}"),
        };
        uninstall.prepare().await
    })
}
