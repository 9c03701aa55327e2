//! Replies in the shape that OCI clients expect.

use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use http::{
    HeaderName, HeaderValue, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE, ETAG},
};
use kuik_core::Digest;
use oci_spec::distribution::ErrorCode;
use serde_json::json;

pub const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");
/// `hit` or `miss`, for the proxy's metrics and for people with curl.
pub const CACHE: HeaderName = HeaderName::from_static("kuik-cache");
/// The registry that the request was taken to mean.
pub const REGISTRY: HeaderName = HeaderName::from_static("kuik-registry");
pub const BLOB_TYPE: &str = "application/octet-stream";

/// A request that is not served, and why.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    code: ErrorCode,
    message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, code: ErrorCode, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string() }
    }

    /// Tells what happened first.
    pub fn after(self, earlier: &str) -> Self {
        Self { message: format!("{earlier}, and {}", self.message), ..self }
    }

    /// A failure on our side. The specification has no code for one.
    pub fn failed(status: StatusCode, message: impl ToString) -> Self {
        Self::new(status, ErrorCode::Unsupported, message)
    }

    /// Passes on what upstream said. Its 401 becomes 403, since a challenge would have the runtime send us a password.
    pub fn upstream(error: &oci_registry::Error, message: impl ToString) -> Self {
        use oci_registry::Error::{NotFound, Status, Unauthorized};
        match error {
            NotFound { .. } => Self::new(StatusCode::NOT_FOUND, ErrorCode::ManifestUnknown, message),
            Unauthorized { .. } => Self::new(StatusCode::FORBIDDEN, ErrorCode::Denied, message),
            Status { status, .. } if *status == 429 => Self::new(*status, ErrorCode::TooManyRequests, message),
            _ => Self::failed(StatusCode::BAD_GATEWAY, message),
        }
    }
}

impl From<oci_registry::Error> for Refusal {
    fn from(error: oci_registry::Error) -> Self {
        Self::upstream(&error, &error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"errors": [{"code": self.code, "message": self.message}]}))).into_response()
    }
}

pub fn version_check() -> Response {
    ([("docker-distribution-api-version", "registry/2.0")], Json(json!({}))).into_response()
}

pub fn content(digest: &Digest, media_type: &str, length: Option<u64>, body: Body) -> Response {
    let mut response = Response::new(body);
    set(&mut response, CONTENT_TYPE, media_type);
    set(&mut response, CONTENT_DIGEST, digest.as_str());
    set(&mut response, ETAG, &format!("\"{digest}\""));
    response.headers_mut().extend(length.map(|length| (CONTENT_LENGTH, length.into())));
    response
}

pub fn set(response: &mut Response, name: HeaderName, value: &str) {
    if let Ok(value) = HeaderValue::try_from(value) {
        response.headers_mut().insert(name, value);
    }
}
