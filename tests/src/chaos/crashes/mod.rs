//! Pulls, fills, deletions and collection on two replicas over S3, while parts are killed.
//!
//! An image that was Ready must be served ever after, unless its CachedImage was deleted.

mod clusters;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fastrand::Rng;
use kuik_core::Digest;
use serde_json::Value;
use tokio::time::sleep;

use crate::{
    Local,
    api::{condition, text},
    balancer::Balancer,
    bucket::Bucket,
    cache::{ImageCache, Replica},
    controller::Controller,
    eventually_within,
    front::{Fault, Front},
    image::{Image, noise},
    objects::retained,
    sandbox::{self, Signal},
    story::Narrator,
};

const IMAGES: usize = 12;
const CLIENTS: u64 = 3;
const SETTLE: Duration = Duration::from_secs(180);

/// What is done to the cluster, each as often as it is listed.
const FAULTS: [Crash; 13] = [
    Crash::KillReplica,
    Crash::KillReplica,
    Crash::KillReplica,
    Crash::KillReplica,
    Crash::FreezeReplica,
    Crash::KillProxy,
    Crash::KillStore,
    Crash::KillUpstream,
    Crash::KillUpstream,
    Crash::DamageReplies,
    Crash::StopApiServer,
    Crash::AddSecondCluster,
    Crash::LoseCluster,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Crash {
    KillReplica,
    FreezeReplica,
    KillProxy,
    KillStore,
    KillUpstream,
    DamageReplies,
    StopApiServer,
    AddSecondCluster,
    LoseCluster,
}

/// An image, with the URL and the right bytes of each of its files.
struct Subject {
    name: String,
    image: String,
    files: Vec<(String, Bytes)>,
}

/// How far a wanted image is known to have come.
#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Requested,
    SeenReady,
}

/// Two replicas and the proxies.
struct Installed {
    cache: ImageCache,
    second: Controller,
    _service: Balancer,
}

impl Installed {
    async fn start(local: &Local, proxy_port: u16, bucket: &Bucket, front: &Front) -> Result<Self> {
        let insecure = format!("--insecure-registries={}", front.host);
        let mut cache = ImageCache::prepare(local, proxy_port, &[&insecure]).await?;
        let Replica {
            process: mut second,
            pull_host: second_host,
        } = cache.replica(local, bucket).await?;
        let service = Balancer::start(&local.sandbox, vec![cache.pull_host.clone(), second_host])?;
        cache.proxies[0]
            .command
            .env("KUIK_CACHE_URL", format!("http://{}", service.host));
        cache.controller.command.envs(bucket.env());
        for replica in [&mut cache.controller, &mut second] {
            replica.command.arg("--collect-interval=1s");
        }
        cache.launch(local).await?;
        second.start().await?;
        Ok(Self {
            cache,
            second,
            _service: service,
        })
    }
}

struct Cluster<'a> {
    local: &'a mut Local,
    installed: Installed,
    bucket: Bucket,
    front: Front,
    subjects: &'a [Subject],
    /// The subjects that have a CachedImage, by their index.
    wanted: BTreeMap<usize, Progress>,
    fills: usize,
}

/// Fails if a wrong byte is served, a Ready image is lost, or garbage is left.
pub async fn run(
    local: &mut Local,
    seed: u64,
    faults: usize,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step("Start two replicas on SeaweedFS");
    let bucket = Bucket::start(&local.sandbox).await?;
    let front = Front::new(&local.sandbox, &local.upstream)?;
    let installed = Installed::start(local, local.sandbox.port()?, &bucket, &front).await?;
    let subjects = publish(local, &installed.cache, &front).await?;
    let mut cluster = Cluster {
        local,
        installed,
        bucket,
        front,
        subjects: &subjects,
        wanted: BTreeMap::new(),
        fills: 0,
    };

    narrator.step(&format!("Inject {faults} faults, with the seed {seed}"));
    let whole = AtomicU64::new(0);
    let mut counts = BTreeMap::<_, usize>::new();
    let clients = futures::future::try_join_all(
        (1..=CLIENTS).map(|client| keep_pulling(&subjects, seed ^ client, &whole)),
    );
    let inject = async {
        let mut rng = Rng::with_seed(seed);
        let mut pending = Vec::new();
        for done in 0..faults {
            if pending.is_empty() {
                pending = FAULTS.to_vec();
                rng.shuffle(&mut pending);
            }
            let fault = pending.pop().context("no fault is left")?;
            cluster.churn(&mut rng).await?;
            let context = || format!("at fault {}, {fault:?}", done + 1);
            Box::pin(cluster.inject(fault, &mut rng))
                .await
                .with_context(context)?;
            cluster.check_ready().await.with_context(context)?;
            *counts.entry(fault).or_default() += 1;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        outcome = clients => drop(outcome?),
        outcome = inject => outcome?,
    }
    narrator.show(&format!("{counts:?}"));
    narrator.show(&format!(
        "{} files were pulled whole, {} fills seen Ready",
        whole.load(Relaxed),
        cluster.fills
    ));
    ensure!(
        whole.load(Relaxed) > 0 && cluster.fills > 0,
        "nothing was pulled or filled, so nothing was shown"
    );

    narrator
        .step("Check that every image is served without upstream, and that nothing else is stored");
    cluster.forget_other_clusters().await?;
    cluster.settle().await?;
    for index in std::mem::take(&mut cluster.wanted).into_keys() {
        cluster
            .local
            .api
            .delete("CachedImage", &subjects[index].name)
            .await?;
    }
    cluster.settle().await?;
    narrator.show("no wrong byte, no lost image, no garbage");
    Ok(())
}

/// Neighbours share layers, and every fourth image has one that takes a multipart upload.
async fn publish(local: &Local, cache: &ImageCache, front: &Front) -> Result<Vec<Subject>> {
    let mut subjects = Vec::new();
    for index in 0..IMAGES {
        let name = format!("app-{index}");
        let own_size = if index % 4 == 0 { 9 << 20 } else { 100_000 };
        let shared =
            [index / 2, index.div_ceil(2) + IMAGES].map(|group| noise(&group.to_string(), 500_000));
        let content =
            Image::with_layers(shared.into_iter().chain([noise(&name, own_size)]).collect());
        local.upstream.push(&format!("{name}:1"), &content).await?;
        let image = format!("{}/{name}:1", front.host);
        let blobs = content
            .blobs()
            .into_iter()
            .map(|blob| (format!("blobs/{}", Digest::of(&blob)), blob));
        let files = [("manifests/1".into(), content.manifest)]
            .into_iter()
            .chain(blobs);
        subjects.push(Subject {
            files: files
                .map(|(path, bytes)| (cache.url(&image, &path), bytes))
                .collect(),
            name,
            image,
        });
    }
    Ok(subjects)
}

/// Tells whether the file came whole. A reply may fail or stop short, but one that is all there
/// must be right.
///
/// What comes before the end is not judged: a miss is streamed, and upstream may be sending damaged
/// bytes.
async fn fetch(http: &reqwest::Client, url: &str, right: &Bytes) -> Result<bool> {
    let get = async {
        http.get(url)
            .timeout(Duration::from_secs(10))
            .send()
            .await?
            .error_for_status()?
            .bytes()
            .await
    };
    let Ok(bytes) = get.await else {
        return Ok(false);
    };
    ensure!(bytes == right, "{url} was served with wrong bytes");
    Ok(true)
}

async fn keep_pulling(subjects: &[Subject], seed: u64, whole: &AtomicU64) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let http = sandbox::http();
    loop {
        for (url, right) in &subjects[rng.usize(..IMAGES)].files {
            if !fetch(&http, url, right).await? {
                break;
            }
            whole.fetch_add(1, Relaxed);
        }
        sleep(Duration::from_millis(100)).await;
    }
}

impl Subject {
    fn hold_key(&self, cluster: &str) -> String {
        format!("holds/{}-{cluster}", Digest::of(&self.image).hex())
    }

    fn keys(&self) -> impl Iterator<Item = String> {
        let blobs = self
            .files
            .iter()
            .map(|(_, bytes)| format!("blobs/sha256/{}", Digest::of(bytes).hex()));
        blobs.chain([format!("images/{}.json", Digest::of(&self.image).hex())])
    }
}

impl Cluster<'_> {
    /// Asks for two images, and deletes one.
    async fn churn(&mut self, rng: &mut Rng) -> Result<()> {
        let deleted = rng.usize(..IMAGES);
        let wanted = [rng.usize(..IMAGES), rng.usize(..IMAGES)];
        if self.wanted.remove(&deleted).is_some() {
            self.local
                .api
                .delete("CachedImage", &self.subjects[deleted].name)
                .await?;
        }
        for index in wanted {
            let Subject { name, image, .. } = &self.subjects[index];
            // This fails if the object exists already, or is still being deleted.
            if self.local.api.create(retained(name, image)).await.is_ok() {
                self.wanted.insert(index, Progress::Requested);
            }
        }
        Ok(())
    }

    async fn inject(&mut self, fault: Crash, rng: &mut Rng) -> Result<()> {
        sleep(Duration::from_millis(rng.u64(..300))).await;
        let pause = Duration::from_millis(rng.u64(100..900));
        let Installed { cache, second, .. } = &mut self.installed;
        let replica = if rng.bool() {
            &mut cache.controller
        } else {
            second
        };
        match fault {
            Crash::KillReplica | Crash::KillProxy => {
                let victim = if fault == Crash::KillProxy {
                    &mut cache.proxies[0]
                } else {
                    replica
                };
                victim.kill();
                sleep(pause).await;
                victim.start().await
            }
            Crash::FreezeReplica => {
                replica.process()?.signal(Signal::STOP)?;
                sleep(pause * 6).await;
                replica.process()?.signal(Signal::CONT)
            }
            Crash::KillStore => {
                self.bucket.stop();
                sleep(pause).await;
                self.bucket.resume().await
            }
            Crash::KillUpstream => {
                self.local.upstream.stop();
                sleep(pause).await;
                self.local.upstream.resume().await
            }
            Crash::DamageReplies => {
                let mut rng = rng.fork();
                self.front.when(move |_| {
                    Some(if rng.bool() {
                        Fault::Cut
                    } else {
                        Fault::Corrupt
                    })
                });
                sleep(pause * 2).await;
                self.front.when(|_| None);
                Ok(())
            }
            Crash::StopApiServer => self.stop_api_server(pause * 8).await,
            Crash::AddSecondCluster => self.add_second_cluster().await,
            Crash::LoseCluster => self.lose_cluster().await,
        }
    }

    /// Looks into the bucket itself, where a loss shows before the cache can repair it.
    /// An object that says the store has not recorded it does not count as Ready yet.
    async fn check_ready(&mut self) -> Result<()> {
        let objects = self.local.api.list("CachedImage").await?;
        let keys = eventually_within(SETTLE, "the bucket's keys", async || {
            self.bucket.keys().await
        })
        .await?;
        for (index, progress) in &mut self.wanted {
            let subject = &self.subjects[*index];
            let is_ready = objects.iter().any(|object| {
                object["metadata"]["name"] == subject.name
                    && object["status"]["phase"] == "Ready"
                    && condition(object, "Recorded").is_null()
            });
            if is_ready && *progress == Progress::Requested {
                self.fills += 1;
                *progress = Progress::SeenReady;
            }
            let lost: Vec<_> = subject.keys().filter(|key| !keys.contains(key)).collect();
            ensure!(
                *progress == Progress::Requested || lost.is_empty(),
                "{} was Ready, and has lost {lost:?}",
                subject.name
            );
        }
        Ok(())
    }

    async fn settle(&mut self) -> Result<()> {
        let wanted: Vec<_> = self
            .wanted
            .keys()
            .map(|index| &self.subjects[*index])
            .collect();
        let id = self.local.id().await?;
        let expected: BTreeSet<_> = wanted
            .iter()
            .flat_map(|subject| subject.keys().chain([subject.hold_key(&id)]))
            .chain(["kuik-store.json".into(), format!("clusters/{id}")])
            .collect();
        let is_tidy = async || {
            let objects = self.local.api.list("CachedImage").await?;
            let keys = BTreeSet::from_iter(self.bucket.keys().await?);
            let phase_of = |object: &Value| {
                format!(
                    "{} {}",
                    text(&object["metadata"]["name"]),
                    text(&object["status"]["phase"])
                )
            };
            let phases: BTreeSet<_> = objects.iter().map(phase_of).collect();
            let ready: BTreeSet<_> = wanted
                .iter()
                .map(|subject| format!("{} Ready", subject.name))
                .collect();
            ensure!(phases == ready, "there are {phases:?}, and not {ready:?}");
            ensure!(
                keys == expected,
                "these differ: {:?}",
                keys.symmetric_difference(&expected).collect::<Vec<_>>()
            );
            ensure!(
                self.bucket.uploads().await? == 0,
                "a multipart upload is left"
            );
            Ok(())
        };
        eventually_within(SETTLE, "the store to hold the wanted images alone", is_tidy).await?;
        self.local.upstream.stop();
        let http = sandbox::http();
        for (url, right) in wanted.iter().flat_map(|subject| &subject.files) {
            ensure!(fetch(&http, url, right).await?, "{url} is not served");
        }
        Ok(())
    }
}
