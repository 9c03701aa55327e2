//! The pre-flight, which runs before a package is applied.
//!
//! It checks that the package's images exist, and that none is withdrawn. If the target runs the image
//! cache, it also has them cached there first, so that the rollout does not depend on their
//! registries.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::bail;
use cache_client::cached_images::{self, Readiness, Summary};
use controller_kit::{Process, describe, explain, has_code, memo::Memo, watch::Key};
use futures::{StreamExt, stream};
use image_usage::resources::Rules;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    Digest, ImageRef,
    api::{
        cache::Request,
        pull_ahead::PullAhead,
        sync::{ClusterRef, SyncSpec},
    },
    failure::Failure,
    text::some_of,
};
use oci_registry::Finding;
use registry_access::{
    clouds::{Clouds, logins_for},
    pull_secrets::PullIdentity,
};
use withdrawals::{WITHDRAWN, Withdrawals};

use super::target_state::TargetState;
use crate::{
    cluster::{Cluster, reference::ClusterKind},
    inputs::with_secret_problems,
    package::Images,
};

pub const MISSING_IMAGE: &str = "MissingImage";

const LOOKUPS_AT_ONCE: usize = 8;
/// An answer is reused for this long, so that the targets of one wave share it.
const LOOKUP_REUSE: Duration = Duration::from_secs(5);
/// Whoever may create one of these in a namespace can already have its pull secrets used.
const POD_MAKERS: [(&str, &str); 6] = [
    ("apps", "deployments"),
    ("apps", "statefulsets"),
    ("apps", "daemonsets"),
    ("batch", "jobs"),
    ("batch", "cronjobs"),
    ("", "pods"),
];
const SECONDS_PER_HOUR: i64 = 3600;

pub struct Preflight {
    process: Process,
    registry: oci_registry::Client,
    clouds: Clouds,
    /// What each image stands for, or what was said if it was not found.
    lookups: Memo<Lookup, Result<Digest, NotShown>>,
    pub withdrawals: Withdrawals,
}

/// Why a registry has not shown an image. Each variant holds the image and the registry's words.
#[derive(Clone)]
enum NotShown {
    Absent(String),
    Unknown(String),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Lookup {
    image: ImageRef,
    identity: Arc<PullIdentity>,
}

/// What a resource asks of its pre-flight.
pub struct Checks {
    /// Whose credentials ask the registries.
    pub identity: Arc<PullIdentity>,
    pull_ahead: Option<PullAhead>,
}

/// Gives `None` for a resource that wants no pre-flight.
pub fn checks(key: &Key, spec: &SyncSpec) -> Option<Arc<Checks>> {
    if !spec.preflight && spec.pull_ahead.is_none() {
        return None;
    }
    let secrets = spec
        .image_pull_secrets
        .iter()
        .chain(&spec.template.oci.secret_ref);
    let identity = PullIdentity {
        namespace: key.namespace().into(),
        service_account: None,
        secrets: secrets.map(|secret| secret.name.as_str().into()).collect(),
    };
    Some(Arc::new(Checks {
        identity: Arc::new(identity),
        pull_ahead: spec.pull_ahead.clone(),
    }))
}

impl Preflight {
    pub fn new(process: Process, registry: oci_registry::Client, clouds: Clouds) -> Self {
        Self {
            process,
            registry,
            clouds,
            lookups: Memo::new(LOOKUP_REUSE),
            withdrawals: Withdrawals::default(),
        }
    }

    /// Which fields name images, by the rules of the controller's own cluster. With an invalid
    /// rule, a package might pass unchecked, so that is an error.
    pub async fn rules(&self) -> Result<Rules, String> {
        let rules = Rules::read(&self.process.client).await.map_err(|error| {
            format!("the rules for images cannot be read: {}", describe(&error))
        })?;
        rules.all_valid().map_err(|error| error.to_string())
    }

    /// Fails with each image that is withdrawn, or else with what the registries said of each that
    /// they did not show.
    pub async fn check_images(
        &self,
        identity: &Arc<PullIdentity>,
        images: &Images,
    ) -> Result<(), Failure> {
        let lookups: Vec<_> = images
            .keys()
            .map(|image| Lookup {
                image: image.clone(),
                identity: identity.clone(),
            })
            .collect();
        let answers: Vec<_> = stream::iter(lookups)
            .map(|lookup| self.look_up(lookup))
            .buffered(LOOKUPS_AT_ONCE)
            .collect()
            .await;
        let mut withdrawn = Vec::new();
        let mut absent = Vec::new();
        let mut unknown = Vec::new();
        for (image, answer) in images.keys().zip(answers) {
            let digest = image.digest().or(answer.as_ref().ok());
            if let Some(withdrawal) = digest.and_then(|digest| self.withdrawals.of_digest(digest)) {
                withdrawn.push(format!("({image}: {withdrawal})"));
            }
            match answer {
                Ok(_) => {}
                Err(NotShown::Absent(why)) => absent.push(why),
                Err(NotShown::Unknown(why)) => unknown.push(why),
            }
        }

        for (reason, which, images) in [
            (WITHDRAWN, "are withdrawn", withdrawn),
            (MISSING_IMAGE, "cannot be found", absent),
            (MISSING_IMAGE, "cannot be checked", unknown),
        ] {
            if !images.is_empty() {
                let message = format!("it names images that {which}: {}", some_of(images, 3));
                return Err(Failure::retrying(reason, message));
            }
        }
        Ok(())
    }

    async fn look_up(&self, lookup: Lookup) -> Result<Digest, NotShown> {
        let ask = |_last| Box::pin(self.ask_registry(&lookup));
        self.lookups
            .get(lookup.clone(), |_| LOOKUP_REUSE, ask)
            .await
    }

    async fn ask_registry(&self, lookup: &Lookup) -> Result<Digest, NotShown> {
        let Lookup { image, identity } = lookup;
        let client = &self.process.client;
        let found = logins_for(client, &[identity], Some(&self.clouds), image.repo()).await;
        let remote = self
            .registry
            .remote(image.repo(), found.credentials.clone());
        let explain = |error| {
            let causes = with_secret_problems(&error, &found.problems);
            format!("({image}: {causes})")
        };
        let answer = remote.digest(&image.reference()).await;
        match answer.map_err(|error| found.interpret(error)).into() {
            Finding::Present(digest) => Ok(digest),
            Finding::Absent(error) => Err(NotShown::Absent(explain(error))),
            Finding::Unknown(error) => Err(NotShown::Unknown(explain(error))),
        }
    }

    /// How a target stands that may not have the package yet, or `None` once it may.
    pub async fn hold_back(
        &self,
        key: &Key,
        checks: &Checks,
        target: &ClusterRef,
        cluster: &Cluster,
        mut images: Images,
    ) -> anyhow::Result<Option<TargetState>> {
        if let Err(failure) = self.check_images(&checks.identity, &images).await {
            let message = format!("the package is not applied: {}", failure.message);
            return Ok(Some(TargetState::Partial(message)));
        }
        if images.is_empty() || !cluster.runs_image_cache().await? {
            return Ok(None);
        }
        for pull in images.values_mut() {
            pull.request.pull_ahead = checks.pull_ahead.clone();
        }
        let Some(ClusterKind::ServiceAccount) = ClusterKind::of(target) else {
            return self.request_caching(key, cluster.client(), images).await;
        };
        // The right to write CachedImages lets its holder use any pull secret. So in the local
        // cluster the controller asks, and only for what the account could have pulled by a pod.
        let namespaces = namespaces_open_to_pods(cluster, &images).await?;
        images.retain(|_, pull| namespaces.contains(&pull.request.namespace));
        self.request_caching(key, &self.process.client, images)
            .await
    }

    /// Asks a target's cache for each image. Gives `None` once none is worth waiting for.
    async fn request_caching(
        &self,
        key: &Key,
        client: &kube::Client,
        images: Images,
    ) -> anyhow::Result<Option<TargetState>> {
        let until = keep_until(Timestamp::now())?;
        let requester = format!("RemoteRootSyncSet {key}");
        let mut pending = Vec::new();
        let mut failures = Vec::new();
        for (image, pull) in images {
            let request = Request {
                until: Some(Time(until)),
                ..pull.request
            };
            let requested =
                cached_images::request(client, self.process.name, &image, &requester, &request);
            let cached_image = match requested.await {
                Ok(cached_image) => cached_image,
                Err(error)
                    if error
                        .downcast_ref()
                        .is_some_and(|error| has_code(error, 403)) =>
                {
                    tracing::warn!(resource = %key, "a target's credentials may not have images cached first");
                    return Ok(None);
                }
                Err(error) => bail!("cannot have {image} cached: {}", explain(&error)),
            };

            let Some(summary) = Summary::of(&cached_image) else {
                pending.push(image.to_string());
                continue;
            };
            match summary.readiness_for(&requester, &request) {
                Readiness::Ready => {}
                // The cache cannot succeed before the package has brought the credentials.
                Readiness::Failed(_) if pull.brings_credentials => {}
                Readiness::Failed(why) => failures.push(format!("({image}: {why})")),
                Readiness::Caching => pending.push(image.to_string()),
                Readiness::PullingAhead(progress) => pending.push(format!("({image}: {progress})")),
            }
        }

        if !failures.is_empty() {
            let failures = some_of(failures, 3);
            let message = format!("the package is not applied: its cache has failed {failures}");
            return Ok(Some(TargetState::Partial(message)));
        }
        if !pending.is_empty() {
            let message = format!("caching {}", some_of(pending, 3));
            return Ok(Some(TargetState::Pending(message)));
        }
        Ok(None)
    }
}

/// Those of the images' namespaces in which a cluster's credentials may have pods made.
async fn namespaces_open_to_pods(
    cluster: &Cluster,
    images: &Images,
) -> kube::Result<BTreeSet<String>> {
    let namespaces: BTreeSet<_> = images
        .values()
        .map(|pull| &pull.request.namespace)
        .collect();
    let mut open = BTreeSet::new();
    for namespace in namespaces {
        for (group, resource) in POD_MAKERS {
            if cluster.may_create(group, resource, namespace).await? {
                open.insert(namespace.clone());
                break;
            }
        }
    }
    Ok(open)
}

/// The end of the next full hour. By then the package's own workloads keep the image cached.
///
/// The answer is the same for an hour on end, so that a wait does not keep rewriting the request.
fn keep_until(now: Timestamp) -> Result<Timestamp, jiff::Error> {
    let this_hour = now.as_second() / SECONDS_PER_HOUR;
    Timestamp::from_second((this_hour + 2) * SECONDS_PER_HOUR)
}
