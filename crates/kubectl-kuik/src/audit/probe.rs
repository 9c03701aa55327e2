//! Asks registries from this machine, with the pods' own pull secrets where the caller may read
//! those.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use controller_kit::memo::Memo;
use futures::{StreamExt, stream};
use kuik_core::{Digest, ImageRef, Repo, is_loopback_host};
use oci_registry::{Credential, Error, Retry};
use registry_access::pull_secrets::{self, Found, PullIdentity};

use crate::{cluster::Cluster, flags::AuditFlags, output};

const QUESTIONS_AT_ONCE: usize = 32;
/// Within one audit, nothing is asked twice.
const FOREVER: Duration = Duration::MAX;

/// Whether a pod with this identity could pull this image.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Question {
    pub image: ImageRef,
    pub identity: Arc<PullIdentity>,
}

pub type Answers = HashMap<Question, Result<Digest, Error>>;

pub async fn ask_all(
    cluster: &Cluster,
    flags: &AuditFlags,
    questions: BTreeSet<Question>,
) -> anyhow::Result<Answers> {
    let prober = Prober {
        client: &cluster.client,
        registry: registry_client(flags, &questions)?,
        timeout: flags.probe_timeout,
        logins: Memo::new(FOREVER),
        digests: Memo::new(FOREVER),
    };
    let bar = output::count_progress("asking registries", questions.len());
    let ask = async |question: Question| {
        let answer = prober.answer(&question).await;
        bar.inc(1);
        (question, answer)
    };
    let answers = stream::iter(questions)
        .map(ask)
        .buffer_unordered(QUESTIONS_AT_ONCE);
    Ok(answers.collect().await)
}

/// A client that retries once, and that lets a loopback registry speak plain HTTP, as runtimes do.
fn registry_client(
    flags: &AuditFlags,
    questions: &BTreeSet<Question>,
) -> anyhow::Result<oci_registry::Client> {
    let mut config = flags.registries.config()?;
    config.retry = Retry {
        times: 1,
        ..Retry::default()
    };
    let hosts: BTreeSet<_> = questions
        .iter()
        .map(|question| question.image.repo().registry())
        .collect();
    for host in hosts {
        if is_loopback_host(host) {
            config.insecure_registries.push(host.into());
        }
    }
    Ok(oci_registry::Client::new(config)?)
}

struct Prober<'a> {
    client: &'a kube::Client,
    registry: oci_registry::Client,
    timeout: Duration,
    logins: Memo<(Repo, Arc<PullIdentity>), Result<Found, Found>>,
    digests: Memo<(ImageRef, Vec<Credential>), Result<Digest, Error>>,
}

impl Prober<'_> {
    /// Asks without a login first, so that Secrets are read only for the images that need them.
    async fn answer(&self, question: &Question) -> Result<Digest, Error> {
        match self.digest(&question.image, Vec::new()).await {
            // Some registries hide a private image by saying that it does not exist.
            Err(Error::Unauthorized { .. } | Error::NotFound { .. }) => {}
            Err(error) if error.is_rate_limit() => {}
            answer => return answer,
        }

        let logins = self.logins(question).await;
        let has_unread_secrets = logins.is_err() && !question.identity.secrets.is_empty();
        let (Ok(found) | Err(found)) = logins;
        match self.digest(&question.image, found.credentials).await {
            Err(error @ Error::NotFound { .. }) if has_unread_secrets => {
                Err(Error::Invalid(format!(
                    "{error}, but it may hide the image: {}",
                    found.problems.join("; ")
                )))
            }
            answer => answer,
        }
    }

    async fn logins(&self, question: &Question) -> Result<Found, Found> {
        let repo = question.image.repo();
        let read = |_last| pull_secrets::all_credentials(self.client, &question.identity, repo);
        let key = (repo.clone(), question.identity.clone());
        self.logins.get(key, |_| FOREVER, read).await
    }

    async fn digest(
        &self,
        image: &ImageRef,
        credentials: Vec<Credential>,
    ) -> Result<Digest, Error> {
        let remote = self.registry.remote(image.repo(), credentials.clone());
        let reference = image.reference();
        let ask = async |_last| match tokio::time::timeout(self.timeout, remote.digest(&reference))
            .await
        {
            Ok(answer) => answer,
            Err(_) => Err(Error::Unreachable {
                host: image.repo().registry().into(),
                cause: "it does not answer".into(),
            }),
        };
        self.digests
            .get((image.clone(), credentials), |_| FOREVER, ask)
            .await
    }
}
