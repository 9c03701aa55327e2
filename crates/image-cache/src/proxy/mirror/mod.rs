//! The runtime's mirror: the proxy is the first that the runtime asks, under each image's own name.
//!
//! [`containerd`] and [`crio`] keep the runtime's files edited, and report on readiness what stands in
//! the way. [`bypass`] and [`hidden_errors`] watch what comes of the node's pulls.

mod bypass;
mod containerd;
mod crio;
mod hidden_errors;
mod pods;

use std::time::Duration;

use controller_kit::Process;
use node_runtime::hosts;
use tokio::sync::Notify;

use self::bypass::{Detector, Reach};
use super::Requests;

/// How soon a directory or a file that someone adds or edits is taken into account.
const RESCAN: Duration = Duration::from_secs(10);

/// How the runtime is told of the proxy.
pub enum Setup {
    Containerd(hosts::Directories),
    CriO(node_runtime::crio::Directories),
    /// By the platform's own settings, with no file of ours.
    Platform,
}

pub struct Mirror<'a> {
    pub process: &'a Process,
    pub node: &'a str,
    pub port: u16,
    pub requests: &'a Requests,
    pub registry: oci_registry::Client,
}

impl Mirror<'_> {
    /// Runs until shutdown, and then takes the mirror out again.
    pub async fn run(&self, setup: Setup) -> anyhow::Result<()> {
        let process = self.process;
        let pods = pods::watch(process, self.node);
        let (reach, advice) = self.expectation(&setup);
        let detector = Detector {
            process,
            pods: &pods,
            reach: &reach,
            advice,
        };
        let written = Notify::new();
        let detect = async {
            written.notified().await;
            detector.run(self.requests).await;
        };
        let watch = async {
            tokio::join!(
                detect,
                hidden_errors::keep_telling(process, &pods, &self.registry)
            )
        };
        let write = async {
            match &setup {
                Setup::Containerd(directories) => {
                    containerd::run(process, directories, self.port, &written).await
                }
                Setup::CriO(directories) => {
                    crio::run(process, directories, self.port, &reach, &written).await
                }
                Setup::Platform => {
                    written.notify_one();
                    Ok(())
                }
            }
        };
        let (_, outcome) = tokio::join!(process.shutdown.run_until_cancelled(watch), write);
        outcome
    }

    /// Which pulls must come to the proxy, and what to do if one has not.
    fn expectation(&self, setup: &Setup) -> (Reach, String) {
        match setup {
            Setup::Containerd(directories) => {
                let advice = format!(
                    "set containerd's registry.config_path to {:?} alone, not to a list with colons, and \
                     restart containerd",
                    directories.hosts
                );
                (Reach::everything(), advice)
            }
            Setup::CriO(_) => {
                let advice =
                    "set auto_reload_registries = true in CRI-O's configuration, and restart CRI-O";
                (Reach::nothing_yet(), advice.into())
            }
            Setup::Platform => {
                let port = self.port;
                let advice = format!(
                    "make http://localhost:{port} a mirror of its registry in the nodes' settings"
                );
                (Reach::everything(), advice)
            }
        }
    }
}
