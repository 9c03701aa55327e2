//! `kuik-image-cache controller`. Every replica serves pulls and admissions, and the leader
//! reconciles.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use controller_kit::{Process, lease, server};
use image_usage::nodes;
use oci_registry::logins::CredentialProviders;
use oci_serve::Server;
use registry_access::clouds::Clouds;
use tokio::{sync::Notify, time::sleep};
use tokio_rustls::TlsAcceptor;

use super::{gauges::Gauges, open_store::open_store, protection};
use crate::{
    certificate::{self, CertificateSource, configuration::Configurations},
    credentials::{Credentials, Grants, PullSecrets},
    demand::{CachedImageEntry, Demand},
    fill::{Background, Capacity, Equivalences, Filler, NodeAccess, Planner},
    flags::ControllerFlags,
    holds::{Clusters, Holds, Withdrawer},
    metrics::{Counters, PullTimes},
    peers::{
        cache::{Directory, StrandedNodes},
        tls::ClientIdentity,
    },
    reconcile::{self, Reconciler},
    route::{Observer, Publisher, Router, admission},
    serve::{self, Callers, LoginJudge, PullApi, Questions, transfer::Transfers},
    store::{Store, scrub::Scrubber},
};

/// The least time between two listings that the leader's statuses cause.
const CATCH_UP_PAUSE: Duration = Duration::from_millis(250);

/// The parts that several others are built from.
struct Shared {
    process: Process,
    store: Arc<Store>,
    demand: Arc<Demand>,
    credentials: Arc<Credentials>,
    holds: Arc<Holds>,
    capacity: Arc<Capacity>,
    filler: Arc<Filler>,
    judge: LoginJudge,
    callers: Arc<Callers>,
    /// This is absent without `--peers`.
    directory: Option<Directory>,
    counters: Counters,
}

pub async fn run(process: Process, flags: &ControllerFlags) -> anyhow::Result<()> {
    let opening = open_store(&process, flags);
    let Some(opened) = process.shutdown.run_until_cancelled(opening).await else {
        return Ok(());
    };
    let store =
        opened.with_context(|| format!("cannot open the store at {}", flags.store.display()))?;
    let configurations = Configurations::watch(&process);
    let tls = certificate::keep_current(&process, certificate_source(flags), &configurations)?;
    let shared = Shared::new(&process, flags, Arc::new(store), tls.as_client)?;
    let demand = &shared.demand;
    let reconciler = shared.reconciler(flags);
    shared.follow_the_leader();
    shared.start_upkeep(reconciler.clone(), flags.collect_interval);
    shared.check_after_failed_pulls();
    let clusters = shared.follow_clusters(flags);
    let withdrawer = shared.follow_withdrawals(flags).await;
    demand.watch(&process);
    if let Some(directory) = &shared.directory {
        directory.watch(&process);
    }
    shared.credentials.secrets.watch(&process);
    Gauges::register(&process, demand.clone(), shared.capacity.clone());

    shared.serve_pulls(flags, tls.acceptor.clone())?;
    let observer = Observer::new(
        demand.rules.clone(),
        demand.pods.clone(),
        demand.admitted.clone(),
        demand.nodes.clone(),
        shared.directory.clone().unwrap_or_default(),
        configurations,
        demand.withdrawals.clone(),
    );
    let router = Router::start(&process, observer, Some(shared.judge.clone()));
    protection::export(&process, demand.clone(), router.clone());
    let routes = admission::routes(router.clone()).merge(shared.transfers().routes());
    process
        .serve(flags.webhook_addr, routes, Some(tls.acceptor))
        .context("cannot listen on --webhook-addr")?;

    let publisher = Publisher::new(&process, router.clone());
    let scrubber = shared.scrubber(flags);
    let lead = async || {
        // What the last leader stored must be known before its statuses are judged. If this fails,
        // the statuses say that the store cannot be read.
        if let Err(error) = shared.store.verify_contents().await {
            tracing::warn!(%error, "cannot check the store");
        }
        tokio::select! {
            () = reconciler.lead(&clusters, flags.collect_interval) => {}
            () = shared.keep_to_limit(flags.collect_interval) => {}
            () = scrubber.run() => {}
            () = withdrawer.lead() => {}
            () = publisher.run() => {}
            () = shared.free_stranded_nodes(flags) => {}
        }
    };
    let synced = async {
        demand.synced().await;
        if let Some(directory) = &shared.directory {
            directory.synced().await;
        }
    };
    tokio::join!(
        lease::lead(&process, &flags.common.lease, synced, lead),
        router.repair(&flags.common.lease)
    );
    Ok(())
}

fn certificate_source(flags: &ControllerFlags) -> CertificateSource {
    match &flags.webhook_cert_dir {
        Some(directory) => CertificateSource::Files(directory.clone()),
        None => CertificateSource::SelfIssued {
            lifetime: flags.webhook_cert_lifetime,
        },
    }
}

fn credential_providers(flags: &ControllerFlags) -> anyhow::Result<CredentialProviders> {
    match (
        &flags.image_credential_provider_config,
        &flags.image_credential_provider_bin_dir,
    ) {
        (Some(config), Some(programs)) => Ok(CredentialProviders::load(config, programs)?),
        _ => Ok(CredentialProviders::default()),
    }
}

impl Shared {
    fn new(
        process: &Process,
        flags: &ControllerFlags,
        store: Arc<Store>,
        identity: ClientIdentity,
    ) -> anyhow::Result<Self> {
        let counters = Counters::new(&process.metrics);
        let settings = flags.settings(&process.namespace);
        let demand = Demand::new(
            settings,
            nodes::watch_platforms(process, nodes::Counted::Machines),
            flags.defaults(),
        );
        let credentials = Arc::new(Credentials {
            secrets: PullSecrets::new(process.client.clone()),
            providers: credential_providers(flags)?,
            clouds: Clouds::new(&flags.clouds),
            registry: flags.registries.client_with_metrics(&process.metrics)?,
            demand: demand.clone(),
            grants: Grants::new(store.clone()),
        });
        let holds = Holds::new(
            process.clone(),
            demand.clone(),
            store.clone(),
            counters.clone(),
        );
        let capacity = Arc::new(Capacity::new(
            process.clone(),
            demand.clone(),
            store.clone(),
            holds.clone(),
            counters.clone(),
            flags.store_limit,
        ));
        let directory = flags.peers.then(Directory::default);
        let planner = Planner {
            demand: demand.clone(),
            store: store.clone(),
            secrets: credentials.secrets.clone(),
            equivalences: Equivalences::watch(process),
            nodes: directory.clone().map(|directory| NodeAccess {
                directory,
                identity,
            }),
        };
        let filler = Filler::new(
            process.clone(),
            planner,
            credentials.clone(),
            capacity.clone(),
            Background::new(demand.clone(), flags.background_bandwidth),
            counters.clone(),
            flags.max_concurrent_cached_image_reconciles.get().into(),
        );
        let judge = LoginJudge {
            store: store.clone(),
            credentials: credentials.clone(),
            questions: Questions::new(
                process.clone(),
                credentials.clone(),
                flags.tag_timeout.duration,
            ),
            filler: filler.clone(),
        };
        Ok(Self {
            process: process.clone(),
            judge,
            store,
            demand,
            credentials,
            holds,
            capacity,
            filler,
            callers: Arc::new(Callers::new(process)),
            directory,
            counters,
        })
    }

    fn serve_pulls(&self, flags: &ControllerFlags, tls: TlsAcceptor) -> anyhow::Result<()> {
        let api = PullApi::new(serve::Parts {
            process: self.process.clone(),
            judge: self.judge.clone(),
            callers: self.callers.clone(),
            directory: self.directory.clone(),
            counters: self.counters.clone(),
        });
        let times = PullTimes::new(&self.process.metrics);
        let server = Server::new(api, self.demand.rules.settings.proxy())
            .with_tls(tls)
            .on_reply(move |pull, _, took| times.observe(pull, took));
        let server = Arc::new(server);
        let listener = server::bind(flags.pull_addr).context("cannot listen on --pull-addr")?;
        self.process.accept(listener, move |stream, stop| {
            server.clone().serve_connection(stream, stop)
        });
        Ok(())
    }

    fn transfers(&self) -> Transfers {
        Transfers {
            withdrawals: self.demand.withdrawals.clone(),
            callers: self.callers.clone(),
            store: self.store.clone(),
            capacity: self.capacity.clone(),
            counters: self.counters.clone(),
        }
    }

    fn reconciler(&self, flags: &ControllerFlags) -> Arc<Reconciler> {
        let parts = reconcile::Parts {
            process: self.process.clone(),
            demand: self.demand.clone(),
            store: self.store.clone(),
            credentials: self.credentials.clone(),
            filler: self.filler.clone(),
            holds: self.holds.clone(),
            directory: self.directory.clone(),
            auto_pull_ahead: flags.auto_pull_ahead,
        };
        let check_interval = flags.upstream_check_interval;
        let timing = reconcile::Timing {
            expiry_delay: flags.expiry_delay,
            check_interval: (!check_interval.is_zero()).then_some(check_interval),
        };
        Reconciler::new(parts, timing)
    }

    /// Never returns.
    async fn free_stranded_nodes(&self, flags: &ControllerFlags) {
        let Some(directory) = self.directory.clone() else {
            return std::future::pending().await;
        };
        let stranded = StrandedNodes {
            process: self.process.clone(),
            directory,
            deadline: flags.startup_taint_deadline,
        };
        stranded.run().await;
    }

    /// Never returns.
    async fn keep_to_limit(&self, interval: Duration) {
        loop {
            if let Err(error) = self.capacity.enforce_limit(None).await {
                tracing::warn!("{error}");
            }
            sleep(interval).await;
        }
    }

    fn follow_clusters(&self, flags: &ControllerFlags) -> Arc<Clusters> {
        let clusters = Clusters::new(self.holds.clone(), flags.forget_clusters.clone());
        let surveying = clusters.clone();
        let interval = flags.common.lease.lease_duration;
        self.process.spawn("other clusters", async move {
            surveying.keep_surveying(interval).await
        });
        clusters
    }

    /// A rebuilt cluster must know what the store has recorded before it fills anything.
    async fn follow_withdrawals(&self, flags: &ControllerFlags) -> Arc<Withdrawer> {
        let store = self.store.clone();
        let filler = self.filler.clone();
        self.demand.withdrawals.on_change(move || {
            let withdrawals = &filler.planner.demand.withdrawals;
            filler
                .jobs
                .cancel_those(|record| withdrawals.of_record(record).is_some());
            store.announce_change();
        });
        let withdrawer = Withdrawer::new(self.holds.clone(), flags.common.lease.lease_duration);
        withdrawer.follow_store().await;
        let following = withdrawer.clone();
        self.process.spawn("the store's withdrawals", async move {
            following.keep_following_store().await
        });
        withdrawer
    }

    /// A runtime fails a pull whose layer has the wrong digest. So when a pull through the cache has
    /// failed, the replica that served it checks the image.
    fn check_after_failed_pulls(&self) {
        let process = self.process.clone();
        let store = self.store.clone();
        let verifier = self.filler.verifier.clone();
        let has_mirror = self.demand.rules.settings.has_mirror();
        self.demand.pods.on_change(move |_, _, new| {
            let failing = new.filter(|usage| usage.failing.is_some());
            for used in failing.iter().flat_map(|usage| &usage.images) {
                if (used.is_proxied || has_mirror)
                    && !used.has_started
                    && store
                        .image(&used.image)
                        .is_some_and(|stored| stored.take_is_pulled())
                {
                    verifier.check_soon(&process, used.image.clone());
                }
            }
        });
    }

    fn scrubber(&self, flags: &ControllerFlags) -> Scrubber {
        Scrubber {
            verifier: self.filler.verifier.clone(),
            bytes_per_second: flags.scrub_bytes_per_second(),
            first_pause: flags.scrub_interval.min(flags.collect_interval),
            interval: flags.scrub_interval,
        }
    }

    /// Reads the store's records again when a status shows that the leader has changed one.
    fn follow_the_leader(&self) {
        let outdated = Arc::new(Notify::new());
        let notifier = outdated.clone();
        self.demand.cached_images.on_change(move |_, old, new| {
            if old.map(CachedImageEntry::stored_digest) != new.map(CachedImageEntry::stored_digest)
            {
                notifier.notify_one();
            }
        });
        let store = self.store.clone();
        self.process.spawn("following the leader", async move {
            loop {
                outdated.notified().await;
                // A store that cannot be read is reported by its next check.
                if let Err(error) = store.catch_up().await {
                    tracing::debug!(%error, "cannot read what the leader has stored");
                }
                sleep(CATCH_UP_PAUSE).await;
            }
        });
    }

    /// Starts what every replica does by the clock.
    fn start_upkeep(&self, reconciler: Arc<Reconciler>, interval: Duration) {
        let store = self.store.clone();
        self.process.spawn("store checks", async move {
            store.keep_verifying(interval).await
        });

        let store = self.store.clone();
        let demand = self.demand.clone();
        let filler = self.filler.clone();
        let capacity = self.capacity.clone();
        self.process.spawn("garbage collection", async move {
            demand.synced().await;
            loop {
                sleep(interval).await;
                filler.jobs.retain(|image| demand.has_image(image));
                reconciler.forget_removed_images();
                // The list of changes would keep growing on a replica that neither fills nor is
                // scraped.
                capacity.measure();
                if let Err(error) = store.collect(interval, &demand.images_to_fill()).await {
                    tracing::warn!(%error, "garbage collection failed");
                }
            }
        });
    }
}
