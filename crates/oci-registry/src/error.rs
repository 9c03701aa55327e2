//! What can go wrong with a registry, and whether it is worth another try.

use std::time::Duration;

use kuik_core::{Digest, text::root_cause};

use crate::Quota;

/// A failed exchange with a registry. No message holds a credential or the query of a URL.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// No answer: DNS, the connection or TLS failed.
    #[error("{host} is unreachable: {cause}")]
    Unreachable {
        /// Who was dialled.
        host: String,
        /// The innermost error.
        cause: String,
    },
    /// The answer did not come in time, or stopped short.
    #[error("the reply from {host} broke off: {cause}")]
    Interrupted {
        /// Who was answering.
        host: String,
        /// The innermost error.
        cause: String,
    },
    /// No credential was accepted.
    #[error("{host} refused access ({status}){detail}")]
    Unauthorized {
        /// Who refused.
        host: String,
        /// 401 or 403, or 400 from a token service.
        status: u16,
        /// The registry's own words after a colon, or nothing.
        detail: String,
    },
    /// The repository, tag or blob does not exist.
    #[error("{host} does not have it (404){detail}")]
    NotFound {
        /// Who was asked.
        host: String,
        /// The registry's own words after a colon, or nothing.
        detail: String,
    },
    /// Any other status, such as 429 or 503.
    #[error("{host} answered {status}{detail}")]
    Status {
        /// Who answered.
        host: String,
        /// What it answered.
        status: reqwest::StatusCode,
        /// How long it asked us to wait.
        retry_after: Option<Duration>,
        /// The registry's own words after a colon, or nothing.
        detail: String,
    },
    /// The request was not sent, since it [can wait](crate::Remote::in_background).
    #[error(
        "{host} has {} of {} pulls left in its quota, and those are kept for pods",
        quota.remaining,
        quota.limit
    )]
    QuotaLow {
        /// Whose quota it is.
        host: String,
        /// What it last announced.
        quota: Quota,
    },
    /// The bytes are not the ones asked for.
    #[error("the content sent for {expected} is corrupt: {cause}")]
    Corrupt {
        /// What was asked for.
        expected: Digest,
        /// How it differs.
        cause: String,
    },
    /// The registry has sent the very content that was asked for, and that is of a kind or a size
    /// that cannot be read. So to ask again would change nothing.
    #[error("{0}")]
    Unreadable(String),
    /// The reply breaks the protocol or a limit.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// Whether the same request may succeed in a moment, with nothing edited.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. } | Self::Interrupted { .. } => true,
            // The codes from 520 on are those of a CDN whose origin fails.
            Self::Status { status, .. } => {
                matches!(status.as_u16(), 408 | 429 | 500 | 502..=504 | 520..=530)
            }
            _ => false,
        }
    }

    /// Whether this settles that the content cannot be had, until someone pushes again.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::NotFound { .. } | Self::Unreadable(_))
    }

    /// Whether the registry works, and will not give this. Harbor's policies answer 412.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Unauthorized { .. } => true,
            Self::Status { status, .. } => matches!(status.as_u16(), 412 | 451),
            _ => false,
        }
    }

    /// Whether the registry has answered 403.
    pub(crate) fn is_forbidden(&self) -> bool {
        matches!(self, Self::Unauthorized { status: 403, .. })
    }

    /// Whether the registry has answered with this status, which is not one of 401, 403 and 404.
    pub fn has_status(&self, code: u16) -> bool {
        matches!(self, Self::Status { status, .. } if status.as_u16() == code)
    }

    /// Whether the registry has answered 429.
    pub fn is_rate_limit(&self) -> bool {
        self.has_status(429)
    }

    /// How long the registry asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Status { retry_after, .. } = self {
            *retry_after
        } else {
            None
        }
    }

    /// The cause as one word, for a condition or an event.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Unreachable { .. } | Self::Interrupted { .. } => "Unreachable",
            Self::Unauthorized { .. } => "Unauthorized",
            Self::NotFound { .. } => "NotFound",
            Self::Status { .. } if self.is_rate_limit() => "RateLimited",
            Self::Status { .. } if self.is_refusal() => "Refused",
            Self::Status { .. } => "RegistryError",
            Self::QuotaLow { .. } => "QuotaLow",
            Self::Corrupt { .. } => "Corrupt",
            Self::Unreadable(_) | Self::Invalid(_) => "InvalidReply",
        }
    }

    pub(crate) fn stalled(host: &str) -> Self {
        Self::Interrupted {
            host: host.into(),
            cause: "it stalled".into(),
        }
    }

    pub(crate) fn transport(host: &str, error: reqwest::Error) -> Self {
        let host = host.to_owned();
        let error = error.without_url();
        if error.is_connect() {
            Self::Unreachable {
                host,
                cause: root_cause(&error),
            }
        } else if error.is_timeout() {
            Self::stalled(&host)
        } else {
            Self::Interrupted {
                host,
                cause: root_cause(&error),
            }
        }
    }
}

/// Settings that no client can be built from. Only an edit helps.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ConfigError {
    /// The certificate authorities are not PEM certificates.
    #[error("invalid certificate authority: {0}")]
    Authority(String),
    /// The client certificate or its key is unusable.
    #[error("invalid client certificate: {0}")]
    Identity(String),
    /// The proxy address is not a URL. It is not shown, since it may hold a password.
    #[error("the proxy address is not an http://, https:// or socks5:// URL")]
    Proxy,
    /// The HTTP client could not be built.
    #[error("cannot build an HTTP client: {0}")]
    Http(String),
}
