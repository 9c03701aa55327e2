//! Where a server gets its answers.

use std::sync::Arc;

use derive_more::Display;
use http::StatusCode;
use kuik_core::{Digest, Reference};

use crate::{Pull, Refusal, Reply, Wanted};

/// What a source makes of a request.
pub type Answer = Result<Reply, Failure>;

/// A place that has images. `testing::check_source` holds the rules that each must keep.
///
/// For a `HEAD` the server drops the body, so a source need only spare the work of getting it.
pub trait Source: Send + Sync + 'static {
    /// A manifest or an index, byte for byte as its registry has it.
    fn manifest(&self, pull: &Pull, reference: &Reference) -> impl Future<Output = Answer> + Send;

    /// A layer or a configuration. A source may ignore [`Pull::part`], and send the whole.
    fn blob(&self, pull: &Pull, digest: &Digest) -> impl Future<Output = Answer> + Send;

    /// The manifests that name `subject` as theirs, or those of them that have one artifact type.
    fn referrers(
        &self,
        pull: &Pull,
        subject: &Digest,
        artifact_type: Option<&str>,
    ) -> impl Future<Output = Answer> + Send;
}

impl<S: Source> Source for Arc<S> {
    fn manifest(&self, pull: &Pull, reference: &Reference) -> impl Future<Output = Answer> + Send {
        S::manifest(self, pull, reference)
    }

    fn blob(&self, pull: &Pull, digest: &Digest) -> impl Future<Output = Answer> + Send {
        S::blob(self, pull, digest)
    }

    fn referrers(
        &self,
        pull: &Pull,
        subject: &Digest,
        artifact_type: Option<&str>,
    ) -> impl Future<Output = Answer> + Send {
        S::referrers(self, pull, subject, artifact_type)
    }
}

/// Asks `source` for what `pull` wants.
pub async fn ask(source: &impl Source, pull: &Pull) -> Answer {
    match &pull.wanted {
        Wanted::Manifest(reference) => source.manifest(pull, reference).await,
        Wanted::Blob(digest) => source.blob(pull, digest).await,
        Wanted::Referrers {
            subject,
            artifact_type,
        } => {
            // These are rare, so their state is kept out of every connection's task.
            Box::pin(source.referrers(pull, subject, artifact_type.as_deref())).await
        }
    }
}

/// Why a source has no content for a request.
#[derive(Display)]
pub enum Failure {
    /// It says no.
    #[display("{}", _0.message())]
    Refused(Refusal),
    /// The server behind it has said no, in this reply.
    #[display("the server behind answered {}", _0.status())]
    Relayed(Box<Reply>),
    /// It could not be asked. This holds a clause such as "the cache is unreachable".
    Unreachable(String),
}

impl Failure {
    /// The status that the client gets for it.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Refused(refusal) => refusal.status(),
            Self::Relayed(reply) => reply.status(),
            Self::Unreachable(_) => StatusCode::BAD_GATEWAY,
        }
    }

    pub(crate) fn into_reply(self) -> Reply {
        let status = self.status();
        match self {
            Self::Refused(refusal) => refusal.into_reply(),
            Self::Relayed(reply) => *reply,
            Self::Unreachable(cause) => Refusal::failed(status, cause).into_reply(),
        }
    }
}

impl<E: Into<Refusal>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Refused(error.into())
    }
}
