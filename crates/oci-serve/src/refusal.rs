//! Errors in the shape that OCI clients expect.

use http::StatusCode;
use serde_json::json;

use crate::{ErrorCode, Reply};

/// A request that is not served, and why.
#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    code: ErrorCode,
    message: String,
    headers: Vec<(&'static str, String)>,
}

impl Refusal {
    /// A refusal with one of the specification's codes.
    pub fn new(status: StatusCode, code: ErrorCode, message: impl ToString) -> Self {
        Self {
            status,
            code,
            message: message.to_string(),
            headers: Vec::new(),
        }
    }

    /// A failure on our side. The specification has no code for one.
    pub fn failed(status: StatusCode, message: impl ToString) -> Self {
        Self::new(status, ErrorCode::Unsupported, message)
    }

    /// Asks a runtime to repeat its request with its login. One that has none goes on to the
    /// registry.
    pub fn challenge() -> Self {
        let message = "its registry wants a login for it";
        Self::new(StatusCode::UNAUTHORIZED, ErrorCode::Unauthorized, message)
            .with_header("www-authenticate", r#"Basic realm="kuik""#)
    }

    /// Passes on what upstream has said. Its 401 becomes 403, which asks for no login.
    pub fn upstream(error: &oci_registry::Error, message: impl ToString) -> Self {
        if let oci_registry::Error::NotFound { .. } = error {
            return Self::new(StatusCode::NOT_FOUND, ErrorCode::ManifestUnknown, message);
        }
        if error.is_refusal() {
            return Self::new(StatusCode::FORBIDDEN, ErrorCode::Denied, message);
        }
        if !error.is_rate_limit() {
            return Self::failed(StatusCode::BAD_GATEWAY, message);
        }
        let seconds = error.retry_after().unwrap_or_default().as_secs() + 1;
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            ErrorCode::TooManyRequests,
            message,
        )
        .with_header("retry-after", &seconds.to_string())
    }

    /// Adds a header to its reply.
    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// The status of its reply.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }

    /// Starts the message with what had happened before.
    pub(crate) fn after(mut self, earlier: &str) -> Self {
        self.message = format!("{earlier}, and {}", self.message);
        self
    }

    pub(crate) fn into_reply(self) -> Reply {
        let body = json!({"errors": [{"code": self.code, "message": self.message}]});
        let mut reply = Reply::json(self.status, "application/json", &body);
        for (name, value) in &self.headers {
            reply = reply.with_header(name, value);
        }
        reply
    }
}

impl From<oci_registry::Error> for Refusal {
    fn from(error: oci_registry::Error) -> Self {
        Self::upstream(&error, &error)
    }
}
