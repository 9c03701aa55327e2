//! `kuik-image-cache router`. A router admits and repairs pods, and has no store.

use std::sync::Arc;

use anyhow::Context;
use cache_client::{peers::PeerEntry, route::Settings};
use controller_kit::{
    Process,
    watch::{Cache, Key},
};
use image_usage::nodes;
use tokio::sync::watch;
use withdrawals::Withdrawals;

use crate::{
    certificate::{self, CertificateSource, configuration::Configurations},
    demand::{self, Namespaces, Rules, Usage},
    flags::ControllerFlags,
    peers::cache::Directory,
    route::{Observer, Router, admission, forward},
};

pub async fn run(process: Process, flags: &ControllerFlags) -> anyhow::Result<()> {
    let namespaces = Namespaces::default();
    let pods = Cache::indexed(Usage::keys);
    let pods_to_relist = pods.clone();
    demand::on_opt_out(&namespaces, move || pods_to_relist.relist());
    demand::watch_namespaces(&process, &namespaces);

    // No pod is read or admitted under these rules, since that waits for the controller's.
    let rules = Arc::new(Rules::new(Settings::default(), namespaces));
    let configurations = Configurations::watch(&process);
    let directory = Directory::default();
    directory
        .peers
        .watch_if_installed(&process, |peer| Some(PeerEntry::of(peer)));
    let withdrawals = Withdrawals::default();
    withdrawals.watch(&process);
    let observer = Observer::new(
        rules,
        pods,
        Arc::default(),
        nodes::watch_platforms(&process, nodes::Counted::Machines),
        directory,
        configurations.clone(),
        withdrawals,
    );
    let router = Router::start(&process, observer, None);
    let has_settings = follow_settings(&process, &router);
    watch_pods(&process, &router, has_settings);

    let source = match &flags.webhook_cert_dir {
        Some(directory) => CertificateSource::Files(directory.clone()),
        None => CertificateSource::Controller,
    };
    let tls = certificate::keep_current(&process, source, &configurations)?;
    let routes = admission::routes(router.clone()).merge(forward::routes(router.clone()));
    process
        .serve(flags.webhook_addr, routes, Some(tls.acceptor))
        .context("cannot listen on --webhook-addr")?;
    router.repair(&flags.common.lease).await;
    Ok(())
}

/// Starts once everything is known that decides how a pod is read.
fn watch_pods(process: &Process, router: &Arc<Router>, mut has_settings: watch::Receiver<bool>) {
    let namespaces = router.observer.rules().namespaces.clone();
    let images = router.observer.observed.images.clone();
    let prerequisites = async move {
        // This cannot fail, since the sender lives as long as the watch of the configuration.
        let _ = has_settings.wait_for(|has_settings| *has_settings).await;
        tokio::join!(namespaces.synced(), images.synced());
    };
    let this = router.clone();
    router
        .observer
        .pods
        .watch_after(process, prerequisites, move |pod| {
            let observer = &this.observer;
            let earlier = observer.pods.get(&Key::of(&pod));
            Usage::of_pod(&observer.rules(), &pod, earlier.as_deref(), |image| {
                observer.is_repo_in_demand(image)
            })
        });
}

/// Keeps the router's rules at what the controller last published. The result tells whether there
/// are any yet.
fn follow_settings(process: &Process, router: &Arc<Router>) -> watch::Receiver<bool> {
    let gate = process.health.gate("routing settings");
    gate.close("the controller has not published them yet".into());
    let (has_settings, receiver) = watch::channel(false);

    let this = router.clone();
    let adopt = move || {
        if this.observer.adopt_published_settings() {
            gate.open();
            has_settings.send_replace(true);
        }
    };
    let adopt_on_change = adopt.clone();
    router
        .observer
        .observed
        .webhooks
        .on_change(move |_, _, _| adopt_on_change());
    // The watch may have delivered the configuration already.
    adopt();
    receiver
}
