//! Asks registries from this machine, with the pods' own pull secrets where the caller may read
//! those.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use controller_kit::{has_code, memo::Memo};
use futures::{StreamExt, stream};
use image_usage::nodes;
use kuik_core::{ImageRef, Platform, Repo, content::ImageContent, is_loopback_host};
use oci_registry::{Credential, Error, Retry};
use registry_access::pull_secrets::{self, Found, PullIdentity};
use tokio::time::timeout;

use crate::{cluster::Cluster, flags::ProbeFlags, output};

const QUESTIONS_AT_ONCE: usize = 32;
/// Within one command, nothing is asked twice.
const FOREVER: Duration = Duration::MAX;

/// Whether a pod with this identity could pull this image.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Question {
    pub image: ImageRef,
    pub identity: Arc<PullIdentity>,
    pub depth: Depth,
}

/// How much of an image is asked about.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Depth {
    /// Only what its name stands for, by a HEAD, which no registry meters.
    Name,
    /// All that a node would pull.
    Whole,
}

pub type Answers = HashMap<Question, Result<ImageContent, Error>>;

pub async fn ask_all(
    cluster: &Cluster,
    flags: &ProbeFlags,
    questions: BTreeSet<Question>,
) -> anyhow::Result<Answers> {
    let prober = Prober {
        client: &cluster.client,
        registry: registry_client(flags, &questions)?,
        timeout: flags.probe_timeout,
        logins: Memo::new(FOREVER),
        platforms: read_platforms(cluster, &questions).await?,
        contents: Memo::new(FOREVER),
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

/// A caller who may not list the nodes gets none, and then every platform of an image is checked.
async fn read_platforms(
    cluster: &Cluster,
    questions: &BTreeSet<Question>,
) -> anyhow::Result<Vec<Platform>> {
    if questions
        .iter()
        .all(|question| question.depth == Depth::Name)
    {
        return Ok(Vec::new());
    }
    match nodes::list_platforms(&cluster.client).await {
        Err(error) if has_code(&error, 403) => Ok(Vec::new()),
        outcome => outcome.context("cannot list nodes"),
    }
}

/// A client that retries once, and that lets a loopback registry speak plain HTTP, as runtimes do.
fn registry_client(
    flags: &ProbeFlags,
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
    logins: Memo<(Repo, Arc<PullIdentity>), Found>,
    platforms: Vec<Platform>,
    contents: Memo<(ImageRef, Depth, Vec<Credential>), Result<ImageContent, Error>>,
}

impl Prober<'_> {
    /// Asks without a login first, so that Secrets are read only for the images that need them.
    async fn answer(&self, question: &Question) -> Result<ImageContent, Error> {
        match self.content(question, Vec::new()).await {
            // Some registries hide a private image by saying that it does not exist.
            Err(Error::Unauthorized { .. } | Error::NotFound { .. }) => {}
            Err(error) if error.is_rate_limit() => {}
            answer => return answer,
        }

        let found = self.logins(question).await;
        match self.content(question, found.credentials.clone()).await {
            // A caller may well be unable to read a ServiceAccount that has no pull secrets.
            Err(error) if !question.identity.secrets.is_empty() => Err(found.interpret(error)),
            answer => answer,
        }
    }

    async fn logins(&self, question: &Question) -> Found {
        let repo = question.image.repo();
        let read = |_last| pull_secrets::credentials(self.client, &question.identity, repo);
        let key = (repo.clone(), question.identity.clone());
        self.logins.get(key, |_| FOREVER, read).await
    }

    async fn content(
        &self,
        question: &Question,
        credentials: Vec<Credential>,
    ) -> Result<ImageContent, Error> {
        let Question { image, depth, .. } = question;
        let remote = self.registry.remote(image.repo(), credentials.clone());
        let reference = image.reference();
        let asking = async {
            match depth {
                Depth::Name => remote.digest(&reference).await.map(ImageContent::bare),
                Depth::Whole => remote.check_image(&reference, &self.platforms).await,
            }
        };
        let ask = async |_last| match timeout(self.timeout, Box::pin(asking)).await {
            Ok(answer) => answer,
            Err(_) => Err(Error::Unreachable {
                host: image.repo().registry().into(),
                cause: "it does not answer".into(),
            }),
        };
        let key = (image.clone(), *depth, credentials);
        self.contents.get(key, |_| FOREVER, ask).await
    }
}
