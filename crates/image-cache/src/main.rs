//! Keeps every image in use pullable when its registry is gone.
//!
//! One binary has three roles: the controller, a router without a store, and each node's proxy.
//! [`app`] wires each from the parts below. A part uses only those listed before it.
//!
//! | part | job | runs in |
//! |---|---|---|
//! | [`store`] | images on a disk or in a bucket | the controller |
//! | [`demand`] | who needs an image | all three |
//! | [`holds`] | the store's record of each cluster's CachedImages. Every deletion passes here | the controller |
//! | [`credentials`] | whose logins may fetch it | the controller |
//! | [`certificate`] | the certificate of the webhook and the pull API | the controller and routers |
//! | [`proxy`] | what a node's runtime dials | the proxy |
//! | [`peers`] | nodes as a source, on both sides | the controller and the proxy |
//! | [`fill`] | from upstream to the store | the controller |
//! | [`serve`] | pulls, exports and imports | the controller |
//! | [`reconcile`] | CachedImages and Repositories | the controller's leader |
//! | [`route`] | which name a pod pulls | the controller and routers |

mod app;
mod certificate;
mod credentials;
mod demand;
mod fill;
mod flags;
mod headers;
mod holds;
mod metrics;
mod peers;
mod proxy;
mod reconcile;
mod registry_wait;
mod resume;
mod route;
mod serve;
mod store;

use std::process::ExitCode;

use controller_kit::run;
use kuik_core::transfer::CACHE_NAME;

use crate::flags::{Command, ControllerFlags};

fn main() -> ExitCode {
    oci_registry::install_crypto_provider();
    let outcome = match controller_kit::flags::parse() {
        Command::Controller(flags) if flags.route_only => run_router(&flags),
        Command::Router(flags) => run_router(&flags),
        Command::Controller(flags) => {
            let start = async |process| app::controller::run(process, &flags).await;
            run(CACHE_NAME, &flags.common.process, start)
        }
        Command::Proxy(flags) => {
            let start = async |process| app::proxy::run(process, &flags).await;
            run("kuik-image-cache-proxy", &flags.process, start)
        }
        Command::Uninstall(flags) => uninstall::run_hook(CACHE_NAME, &flags),
    };
    controller_kit::exit_code(outcome)
}

fn run_router(flags: &ControllerFlags) -> anyhow::Result<()> {
    let start = async |process| app::router::run(process, flags).await;
    run(CACHE_NAME, &flags.common.process, start)
}
