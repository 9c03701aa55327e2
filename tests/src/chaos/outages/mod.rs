//! Partial outages: registries that fail for one kind of request, beside a store that is full.
//!
//! Eight registries each have a fault of their own in each round. Meanwhile every image in use
//! is refreshed, tags move, and unused images keep coming. What was Ready and served to a node must
//! stay served, with its signatures, and the store must keep to its limit.

mod faults;
mod subject;

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::future::try_join_all;
use kuik_core::{api::cache::FORCE_UPDATE_ANNOTATION, record::Record};
use tokio::time::sleep;

use self::{
    faults::{FaultyRegistry, Listing, PASSWORD, RegistryFault},
    subject::{Subject, VARIETIES},
};
use crate::{
    Local,
    bucket::Bucket,
    cache::{self, ImageCache, object_name},
    eventually_within,
    front::Fault,
    image::{Image, noise},
    objects::{pull_secret, unused},
    story::Narrator,
};

const REGISTRIES: usize = 8;
/// The images in use take 1.5 MB, so this leaves room for about twenty unused ones.
const LIMIT: u64 = 3_500_000;
const UNUSED_BYTES: usize = 100_000;
const UNUSED_AT_FIRST: usize = 48;
/// This is longer than the cache's short deadlines. A request that hangs also outlasts its round.
const ROUND: Duration = Duration::from_secs(11);
const SETTLE: Duration = Duration::from_secs(240);

/// Where the cache keeps its images.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    /// In a directory.
    Disk,
    /// On SeaweedFS.
    S3,
}

struct Cluster<'a> {
    local: &'a Local,
    cache: ImageCache,
    bucket: Option<Bucket>,
    registries: &'a [FaultyRegistry],
}

/// Fails if a served image or signature is lost, or the limit is passed. There are 64 different
/// faults.
pub async fn run(
    local: &Local,
    backend: Backend,
    seed: u64,
    faults: usize,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step(&format!(
        "Fill a store on {backend:?} to its limit, from {REGISTRIES} registries"
    ));
    let mut registries = Vec::new();
    for listing in [Listing::Api, Listing::FallbackTag]
        .into_iter()
        .cycle()
        .take(REGISTRIES)
    {
        registries.push(FaultyRegistry::start(local, listing)?);
    }
    let cluster = Cluster::start(local, backend, &registries).await?;

    tokio::select! {
        outcome = cluster.keep_checking_the_limit() => outcome,
        outcome = cluster.play(Rng::with_seed(seed), faults, narrator) => outcome,
    }
}

impl<'a> Cluster<'a> {
    async fn start(
        local: &'a Local,
        backend: Backend,
        registries: &'a [FaultyRegistry],
    ) -> Result<Self> {
        let hosts: Vec<_> = registries
            .iter()
            .map(|registry| &*registry.front.host)
            .collect();
        let insecure = format!("--insecure-registries={}", hosts.join(","));
        let mut cache = ImageCache::prepare(local, local.sandbox.port()?, &[&insecure]).await?;
        // The work that goes by the clock must fall within the faults. There is no other replica.
        cache.controller.command.args([
            &format!("--store-limit={LIMIT}"),
            "--collect-interval=30s",
            "--upstream-check-interval=30s",
            "--leader-elect=false",
        ]);
        // Every pull is to come to the cache, and a refused login is one of the faults to ride out.
        cache
            .controller
            .command
            .args([cache::REWRITE_ALWAYS, "--serve-refused-logins"]);

        let mut bucket = None;
        if backend == Backend::S3 {
            let started = Bucket::start(&local.sandbox).await?;
            cache.controller.command.envs(started.env());
            bucket = Some(started);
        }
        cache.launch(local).await?;
        Ok(Self {
            local,
            cache,
            bucket,
            registries,
        })
    }

    async fn play(&self, mut rng: Rng, faults: usize, narrator: &impl Narrator) -> Result<()> {
        let mut subjects = self.create_subjects().await?;
        self.until_up_to_date(&subjects).await?;
        self.check_current(&mut subjects).await?;
        self.add_unused(0..UNUSED_AT_FIRST).await?;

        let rounds = faults.div_ceil(REGISTRIES);
        narrator.step(&format!(
            "Inject {} faults, in {rounds} rounds",
            rounds * REGISTRIES
        ));
        let mut shuffled = Vec::new();
        let mut pulls = 0;
        let started = Instant::now();
        for round in 0..rounds {
            if shuffled.is_empty() {
                shuffled = RegistryFault::shuffled(&mut rng);
            }
            let faults = shuffled.split_off(shuffled.len() - REGISTRIES);
            for (registry, fault) in self.registries.iter().zip(&faults) {
                registry.set(Some(*fault));
            }

            let first = UNUSED_AT_FIRST + round * REGISTRIES;
            self.add_unused(first..first + REGISTRIES).await?;
            let outcome = self.round(&mut subjects, &mut rng).await;
            pulls += outcome.with_context(|| {
                format!("in round {round}, with hub-0 and on having {faults:?}")
            })?;
            narrator.show(&format!(
                "round {round} has held, after {} s",
                started.elapsed().as_secs()
            ));
        }

        narrator.step("End the faults, and then check every image with all registries down");
        for registry in self.registries {
            registry.set(None);
        }
        // A refresh that has begun during a fault may have found no signature, so one more follows.
        self.until_up_to_date(&subjects).await?;
        self.refresh_all(&subjects).await?;
        self.until_up_to_date(&subjects).await?;
        for registry in self.registries {
            registry.front.when(|_| Fault::status(503));
        }
        self.check_current(&mut subjects).await?;
        let is_within_limit = async || Ok(self.content_bytes().await? <= LIMIT);
        eventually_within(
            SETTLE,
            "all content to be within the limit",
            is_within_limit,
        )
        .await?;

        let evictions = self
            .cache
            .controller
            .metric("kuik_image_cache_evictions_total", "")
            .await?;
        ensure!(
            evictions > 12.0,
            "{evictions} evictions show nothing of the limit"
        );
        let images = subjects.len() + UNUSED_AT_FIRST + rounds * REGISTRIES;
        narrator.show(&format!(
            "{images} images, {pulls} pulls and {evictions} evictions: nothing was lost"
        ));
        Ok(())
    }

    async fn create_subjects(&self) -> Result<Vec<Subject<'a>>> {
        let mut creations = Vec::new();
        for (index, registry) in self.registries.iter().enumerate() {
            let secret = format!("hub-{index}");
            self.local
                .api
                .create(pull_secret(&secret, &registry.front.host, PASSWORD))
                .await?;
            let create = |variety| Subject::create(self.local, registry, &secret, variety);
            creations.extend(try_join_all(VARIETIES.map(create)).await?);
        }
        Ok(creations)
    }

    async fn add_unused(&self, numbers: std::ops::Range<usize>) -> Result<()> {
        let add = async |number: usize| {
            let name = format!("unused-{number}");
            let content = Image::with_layers(vec![noise(&name, UNUSED_BYTES)]);
            self.local
                .upstream
                .push(&format!("open/{name}:1"), &content)
                .await?;
            let image = format!(
                "{}/open/{name}:1",
                self.registries[number % REGISTRIES].front.host
            );
            self.local.api.create(unused(&name, &image)).await
        };
        try_join_all(numbers.map(add)).await.map(drop)
    }

    /// Moves some tags, has every image refreshed, and keeps pulling them all. Gives how many pulls
    /// that was.
    async fn round(&self, subjects: &mut [Subject<'_>], rng: &mut Rng) -> Result<usize> {
        let mut moves = Vec::new();
        for subject in subjects.iter_mut() {
            let one_in = if subject.variety.is_pulled_always {
                3
            } else {
                8
            };
            if rng.u8(..one_in) == 0 {
                moves.push(subject.move_tag(self.local));
            }
        }
        try_join_all(moves).await?;
        self.refresh_all(subjects).await?;

        let started = Instant::now();
        let keep_pulling = async |subject: &mut Subject<'_>| {
            let mut pulls = 0;
            while started.elapsed() < ROUND {
                subject.check_served(&self.cache).await?;
                pulls += 1;
                sleep(ROUND / 2).await;
            }
            anyhow::Ok(pulls)
        };
        Ok(try_join_all(subjects.iter_mut().map(keep_pulling))
            .await?
            .iter()
            .sum())
    }

    async fn refresh_all(&self, subjects: &[Subject<'_>]) -> Result<()> {
        let refresh = async |subject: &Subject<'_>| {
            cache::request_refresh(&self.local.api, &object_name(&subject.image)).await
        };
        try_join_all(subjects.iter().map(refresh)).await.map(drop)
    }

    /// Refreshes each image until that has gone without a flaw.
    async fn until_up_to_date(&self, subjects: &[Subject<'_>]) -> Result<()> {
        let names: Vec<_> = subjects
            .iter()
            .map(|subject| object_name(&subject.image))
            .collect();
        let check = async || {
            sleep(Duration::from_secs(2)).await;
            let objects = self.local.api.list("CachedImage").await?;
            let mut behind = Vec::new();
            for name in &names {
                let object = objects
                    .iter()
                    .find(|object| object["metadata"]["name"] == *name);
                let object = object.with_context(|| format!("{name} has no CachedImage"))?;
                if !object["metadata"]["annotations"][FORCE_UPDATE_ANNOTATION].is_null() {
                    behind.push(object);
                } else if object["status"]["upToDate"] != true {
                    cache::request_refresh(&self.local.api, name).await?;
                    behind.push(object);
                }
            }
            ensure!(
                behind.is_empty(),
                "{} are not, such as {}",
                behind.len(),
                behind[0]
            );
            Ok(())
        };
        eventually_within(SETTLE, "every image to be up to date", check).await
    }

    async fn check_current(&self, subjects: &mut [Subject<'_>]) -> Result<()> {
        let checks = subjects
            .iter_mut()
            .map(|subject| subject.check_current(&self.cache));
        try_join_all(checks).await.map(drop)
    }

    /// Looks at the files themselves, and not at what the cache says of them. Returns only on a
    /// failure.
    async fn keep_checking_the_limit(&self) -> Result<()> {
        loop {
            // A listing takes time, and can show both an image that is evicted and one that takes its
            // room.
            let mut least = u64::MAX;
            for _ in 0..3 {
                if least > LIMIT {
                    least = least.min(self.image_bytes().await?);
                }
            }
            ensure!(
                least <= LIMIT,
                "the images take {least} bytes, and the limit is {LIMIT}"
            );
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// The bytes of the stored images. Fills that are under way lie beside the limit.
    async fn image_bytes(&self) -> Result<u64> {
        let all = self.content_bytes().await?;
        if all <= LIMIT {
            return Ok(all);
        }
        let records = match &self.bucket {
            Some(bucket) => bucket.read_all("images").await?,
            None => self.cache.read_all("images")?,
        };
        let mut content = HashMap::new();
        for json in records {
            let record: Record = serde_json::from_slice(&json)?;
            content.extend(
                record
                    .content()
                    .map(|(digest, size)| (digest.clone(), size)),
            );
        }
        Ok(content.values().sum())
    }

    async fn content_bytes(&self) -> Result<u64> {
        match &self.bucket {
            Some(bucket) => bucket.content_bytes().await,
            None => self.cache.content_bytes(),
        }
    }
}
