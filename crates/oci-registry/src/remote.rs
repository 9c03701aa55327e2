//! Requests to one repository.
//!
//! Three loops lie inside each other. A passing failure is retried. Within one attempt each
//! credential is tried in turn. For one credential, a challenge is answered once, which is
//! [`crate::exchange`].

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kuik_core::Repo;
use parking_lot::Mutex;
use reqwest::{Method, Response};
use tokio::time::timeout;
use url::Url;

use crate::{
    Client, Credential, Error, Quota, RequestKind, Retry,
    access::Access,
    exchange::Exchange,
    health::Attempt,
    reply::require_success,
    transport::{Body, Request, api_host, is_registry_of, parse_url},
};

/// A body that is too large for a deadline must get this much further within each stall timeout.
pub(crate) const LEAST_BYTES: usize = 32 << 10;

/// One repository of a registry, with the credentials to try on it.
#[derive(Clone)]
pub struct Remote {
    pub(crate) client: Client,
    pub(crate) repo: Repo,
    pub(crate) retry: Retry,
    pub(crate) stall_timeout: Duration,
    pub(crate) access: Access,
    /// See [`Self::afresh`].
    is_afresh: bool,
    /// See [`Self::in_background`].
    can_wait: bool,
    credentials: Arc<[Credential]>,
    /// The position of the credential that last worked, which the next request starts with.
    accepted: Arc<Mutex<Option<usize>>>,
}

impl Remote {
    pub(crate) fn new(client: Client, repo: Repo, mut credentials: Vec<Credential>) -> Self {
        if credentials.is_empty() {
            credentials.push(Credential::Anonymous);
        }
        Self {
            retry: client.retry,
            stall_timeout: client.stall_timeout,
            client,
            repo,
            access: Access::Pull,
            is_afresh: false,
            can_wait: false,
            credentials: credentials.into(),
            accepted: Arc::default(),
        }
    }

    /// The same repository under other retry rules.
    pub fn with_retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// The same repository with a shorter [`stall_timeout`](crate::Config::stall_timeout).
    pub fn with_stall_timeout(self, stall_timeout: Duration) -> Self {
        Self {
            stall_timeout,
            ..self
        }
    }

    /// The same repository, with tokens that allow a push.
    ///
    /// A pusher should also read with those. Some registries tell only a pusher that a repository
    /// does not exist yet, and refuse anyone else.
    pub fn for_pushing(self) -> Self {
        self.with_access(Access::Push)
    }

    pub(crate) fn with_access(&self, access: Access) -> Self {
        Self {
            access,
            ..self.clone()
        }
    }

    /// The same repository with one credential alone.
    pub fn with_credential(&self, credential: Credential) -> Self {
        Self {
            credentials: [credential].into(),
            accepted: Arc::default(),
            ..self.clone()
        }
    }

    /// The repository.
    pub fn repo(&self) -> &Repo {
        &self.repo
    }

    /// The credential with which a request has last succeeded.
    pub fn accepted_credential(&self) -> Option<&Credential> {
        let index = (*self.accepted.lock())?;
        Some(&self.credentials[index])
    }

    /// The quota of that credential, if the registry tells it.
    pub fn quota(&self) -> Option<Quota> {
        self.client
            .health
            .quota(&self.repo, self.accepted_credential()?, Instant::now())
    }

    /// The same repository, for work that no pod waits for. While its quota is low, the GET of a
    /// manifest fails with [`Error::QuotaLow`]. Only a reply tells the quota, so a HEAD should come first.
    pub fn in_background(self) -> Self {
        Self {
            can_wait: true,
            ..self
        }
    }

    pub(crate) fn spare_quota(&self) -> Result<(), Error> {
        if self.can_wait
            && let Some(quota) = self.quota().filter(|quota| quota.is_low())
        {
            let host = self.repo.registry().into();
            return Err(Error::QuotaLow { host, quota });
        }
        Ok(())
    }

    /// The same repository, asked as a runtime asks at the start of a pull.
    ///
    /// A request is sent even during a pause, or with a login that has just failed. A password is
    /// exchanged for a new token, since an earlier token outlives the password's revocation.
    pub fn afresh(self) -> Self {
        Self {
            is_afresh: true,
            ..self
        }
    }

    /// The URL of `path` under this repository.
    pub(crate) fn url(&self, path: &str) -> Result<Url, Error> {
        let host = api_host(&self.repo);
        parse_url(&format!("https://{host}/v2/{}/{path}", self.repo.path()))
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> Result<Request, Error> {
        Ok(Request::new(method, self.url(path)?))
    }

    /// Repeats `attempt` after passing failures, but not once the registry has used up our
    /// stall timeout.
    pub(crate) async fn retrying<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let started = Instant::now();
        let mut pauses = self.retry.start();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) if started.elapsed() >= self.stall_timeout => return Err(error),
                Err(error) => pauses.after(error).await?,
            }
        }
    }

    /// Gives up on `work` once it has taken the whole stall timeout, however steadily its bytes
    /// drip in.
    pub(crate) async fn within_deadline<T>(
        &self,
        kind: RequestKind,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        match timeout(self.stall_timeout, work).await {
            Ok(outcome) => outcome,
            Err(_) => Err(self.stalled(kind)),
        }
    }

    /// Counts a stall against the registry, and gives its error.
    pub(crate) fn stalled(&self, kind: RequestKind) -> Error {
        self.client
            .health
            .record_stall(&self.repo, kind, Instant::now());
        Error::stalled(api_host(&self.repo))
    }

    /// Waits for the reply to `request` to begin. Only the one who feeds a streamed body can tell
    /// when that has stalled.
    async fn reply_in_time(
        &self,
        kind: RequestKind,
        request: &Request,
        sending: impl Future<Output = Result<Response, Error>>,
    ) -> Result<Response, Error> {
        match request.body {
            Some(Body::Streamed(_)) => sending.await,
            Some(Body::Whole(_)) | None => self.within_deadline(kind, sending).await,
        }
    }

    /// Sends `request` until its reply begins, with retries.
    pub(crate) async fn open(
        &self,
        kind: RequestKind,
        request: &Request,
    ) -> Result<Response, Error> {
        self.retrying(|| self.send(kind, request)).await
    }

    /// Sends `request` with each credential in turn, until one gets a successful reply.
    ///
    /// Each has the whole stall timeout. A registry that refuses several in a row is answering, and
    /// must not count as failing.
    pub(crate) async fn send(
        &self,
        kind: RequestKind,
        request: &Request,
    ) -> Result<Response, Error> {
        if !is_registry_of(&self.repo, &request.url) {
            let sending = async {
                let transport = &self.client.transport;
                let reply = transport.send_elsewhere(request.clone()).await?;
                require_success(reply, Vec::new).await
            };
            return self.reply_in_time(kind, request, Box::pin(sending)).await;
        }
        let accepted = *self.accepted.lock();
        let send_as = |index: usize| {
            let attempt = Attempt {
                repo: &self.repo,
                credential: &self.credentials[index],
                access: &self.access,
                kind,
            };
            let exchange = Exchange {
                client: &self.client,
                attempt,
                is_afresh: self.is_afresh,
                has_seen_repository: accepted.is_some(),
                authorization: None,
            };
            // This is boxed so that it is not part of every caller's future twice.
            self.reply_in_time(kind, request, Box::pin(exchange.send(request)))
        };

        let first = accepted.unwrap_or(0);
        let mut error = match send_as(first).await {
            Ok(reply) => return Ok(self.accept(first, reply)),
            // A credential that can read the repository is told the truth.
            Err(error @ Error::NotFound { .. }) if accepted.is_some() => return Err(error),
            Err(error) if may_depend_on_credential(&error) => error,
            Err(error) => return Err(error),
        };
        for index in (0..self.credentials.len()).filter(|index| *index != first) {
            match send_as(index).await {
                Ok(reply) => return Ok(self.accept(index, reply)),
                Err(other) if !may_depend_on_credential(&other) => return Err(other),
                // A 404 says more than a refusal, unless the one that was refused could read the
                // repository. It says less than a 429, since that credential may have worked.
                Err(other @ Error::NotFound { .. })
                    if accepted.is_none() && !error.is_rate_limit() =>
                {
                    error = other
                }
                Err(other) if other.is_rate_limit() && !error.is_rate_limit() => error = other,
                Err(_) => {}
            }
        }
        Err(error)
    }

    fn accept(&self, index: usize, reply: Response) -> Response {
        *self.accepted.lock() = Some(index);
        reply
    }
}

/// Some registries hide a private repository behind 404, and each account has a rate limit of its
/// own.
fn may_depend_on_credential(error: &Error) -> bool {
    matches!(error, Error::Unauthorized { .. } | Error::NotFound { .. }) || error.is_rate_limit()
}
