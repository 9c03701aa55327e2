//! Builds a [`Process`] for a unit test, with a function in place of the API server.
//!
//! Nothing here opens a socket, so it works on tokio's paused time.
//!
//! ```
//! use controller_kit::testing::{self, Reply};
//! use k8s_openapi::api::core::v1::Secret;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! let process = testing::process(|_request| Reply::Status(404));
//! let secrets = kube::Api::<Secret>::namespaced(process.client, "shop");
//! assert!(secrets.get_opt("login").await.unwrap().is_none());
//! # }
//! ```

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Method, Response, StatusCode};
use kube::client::Body;
use serde_json::{Value, json};

use crate::Process;

/// The name and the namespace of such a process.
pub const NAME: &str = "kuik-test";

/// A request to the API server.
#[derive(Clone, Debug)]
pub struct Request {
    /// Such as `GET`.
    pub method: Method,
    /// Such as `/api/v1/pods`.
    pub path: String,
    /// What follows the `?`, or nothing.
    pub query: String,
    /// Whether it starts a watch.
    pub is_watch: bool,
    /// The body, or null.
    pub body: Value,
}

/// The API server's answer.
pub enum Reply {
    /// 200, with this object.
    Object(Value),
    /// The same, after this long.
    Late(Duration, Value),
    /// A failure with this HTTP status.
    Status(u16),
    /// No answer, ever.
    Hang,
}

/// A process whose API server is `answer`. It must be made inside a tokio runtime.
pub fn process(answer: impl Fn(Request) -> Reply + Send + Sync + 'static) -> Process {
    let answer = Arc::new(answer);
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let answer = answer.clone();
        async move {
            let reply = answer(Request::read(request).await);
            Ok::<_, Infallible>(reply.into_response().await)
        }
    });
    let client = kube::Client::new(service, NAME);
    let config = kube::Config::new(http::Uri::default());
    Process::new(NAME, client, config, NAME.into())
}

/// A process whose API server fails every request.
pub fn offline_process() -> Process {
    process(|_| Reply::Status(500))
}

impl Request {
    async fn read(request: http::Request<Body>) -> Self {
        let (head, body) = request.into_parts();
        let bytes = body.collect_bytes().await.unwrap_or_default();
        Self {
            method: head.method,
            path: head.uri.path().into(),
            query: head.uri.query().unwrap_or_default().into(),
            is_watch: head.uri.query().unwrap_or_default().contains("watch=true"),
            body: serde_json::from_slice(&bytes).unwrap_or_default(),
        }
    }
}

impl Reply {
    async fn into_response(self) -> Response<Body> {
        let (code, object) = match self {
            Self::Object(object) => (200, object),
            Self::Late(delay, object) => {
                tokio::time::sleep(delay).await;
                (200, object)
            }
            Self::Status(code) => (code, failure(code)),
            Self::Hang => std::future::pending().await,
        };
        let mut response = Response::new(Body::from(object.to_string().into_bytes()));
        *response.status_mut() = StatusCode::from_u16(code).unwrap_or_default();
        response
    }
}

fn failure(code: u16) -> Value {
    json!({
        "kind": "Status",
        "status": "Failure",
        "code": code,
        "reason": if code == 404 { "NotFound" } else { "" },
        "message": format!("the API server answered {code}"),
    })
}
