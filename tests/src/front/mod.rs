//! A small proxy in front of a real registry, which adds authentication and faults, and records
//! requests.

mod auth;
pub mod profile;
mod quirks;

use std::{io, sync::Arc, time::Duration};

use anyhow::Result;
pub use auth::Auth;
use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use self::{profile::Profile, quirks::Imitation};
use crate::{
    bucket::Bucket,
    registry::Registry,
    sandbox::{self, Sandbox},
};

/// A request that the front has received.
#[derive(Clone, Debug)]
pub struct Seen {
    /// Its method.
    pub method: Method,
    /// Its path and query.
    pub uri: String,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body.
    pub body: Bytes,
}

impl Seen {
    /// A header's value, or nothing.
    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
    }

    /// A value from the query or a form.
    pub fn param(&self, name: &str) -> Option<String> {
        let (_path, query) = self.uri.split_once('?').unwrap_or_default();
        let mut pairs =
            form_urlencoded::parse(query.as_bytes()).chain(form_urlencoded::parse(&self.body));
        pairs
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.into())
    }
}

/// What is done to one request.
pub enum Fault {
    /// Answer in the registry's place.
    Reply(Response),
    /// The same, after a wait.
    Late(Duration, Response),
    /// Wait before passing it on.
    Delay(Duration),
    /// Send the first half of the body, then hang up.
    Cut,
    /// Send the first half of the body, and the rest once the token is cancelled.
    Hold(CancellationToken),
    /// Send the body a byte at a time, with this pause after each.
    Drip(Duration),
    /// Send the body at about this many bytes a second.
    Slow(usize),
    /// Change the body's last byte.
    Corrupt,
    /// Leave a header out of both the request and the reply.
    Without(&'static str),
    /// Add these headers to the reply.
    With(Vec<(&'static str, String)>),
}

impl Fault {
    /// Any reply.
    pub fn reply(reply: impl IntoResponse) -> Option<Self> {
        Some(Self::Reply(reply.into_response()))
    }

    /// No reply, for longer than any test runs.
    pub fn hang() -> Option<Self> {
        Some(Self::Delay(Duration::from_secs(3600)))
    }

    /// A successful reply that is nothing of a registry's, as from a captive portal.
    pub fn web_page() -> Option<Self> {
        Self::reply(axum::response::Html("<html>Welcome</html>"))
    }

    /// A 429 that asks for a pause.
    pub fn rate_limit(seconds: u32) -> Option<Self> {
        Self::reply((
            StatusCode::TOO_MANY_REQUESTS,
            [("retry-after", seconds.to_string())],
        ))
    }

    /// The registry's own reply, with the headers by which Docker Hub tells its quota.
    pub fn quota(limit: u32, remaining: u32) -> Option<Self> {
        Some(Self::With(vec![
            ("ratelimit-limit", format!("{limit};w=21600")),
            ("ratelimit-remaining", format!("{remaining};w=21600")),
        ]))
    }

    /// A reply with nothing but a status.
    pub fn status(code: u16) -> Option<Self> {
        Self::reply(StatusCode::from_u16(code).unwrap_or_default())
    }
}

type Rule = Box<dyn FnMut(&Seen) -> Option<Fault> + Send>;

/// A running front, or a stand-in server when it has no registry behind it.
pub struct Front {
    /// `127.0.0.1:port`.
    pub host: String,
    shared: Arc<Shared>,
    _server: AbortOnDropHandle<()>,
}

struct Shared {
    behind: Option<String>,
    origin: String,
    http: reqwest::Client,
    rule: Mutex<Rule>,
    token_rule: Mutex<Rule>,
    auth: Mutex<auth::Authenticator>,
    imitation: Mutex<Option<Arc<Imitation>>>,
    seen: Mutex<Vec<Seen>>,
}

impl Front {
    /// A front over plain HTTP.
    pub fn new(sandbox: &Sandbox, behind: &Registry) -> Result<Self> {
        Self::start(sandbox, Some(behind), None)
    }

    /// A server that answers by its rule alone, and otherwise with an empty 200.
    pub fn stand_in(sandbox: &Sandbox) -> Result<Self> {
        Self::start(sandbox, None, None)
    }

    /// A front of a bucket, over plain HTTP.
    pub fn of_bucket(sandbox: &Sandbox, behind: &Bucket) -> Result<Self> {
        let host = behind.endpoint.trim_start_matches("http://");
        Self::serve(sandbox, Some(host.into()), None)
    }

    /// A front or a stand-in, with or without TLS.
    pub fn start(
        sandbox: &Sandbox,
        behind: Option<&Registry>,
        tls: Option<TlsAcceptor>,
    ) -> Result<Self> {
        Self::serve(sandbox, behind.map(|registry| registry.host.clone()), tls)
    }

    fn serve(sandbox: &Sandbox, behind: Option<String>, tls: Option<TlsAcceptor>) -> Result<Self> {
        let host = sandbox.address()?;
        let shared = Arc::new(Shared {
            behind,
            origin: format!("{}://{host}", if tls.is_some() { "https" } else { "http" }),
            http: sandbox::http(),
            rule: Mutex::new(Box::new(|_| None)),
            token_rule: Mutex::new(Box::new(|_| None)),
            auth: Mutex::default(),
            imitation: Mutex::default(),
            seen: Mutex::default(),
        });
        let router = Router::new().fallback(handle).with_state(shared.clone());
        let server = controller_kit::server::serve(
            controller_kit::server::bind(host.parse()?)?,
            router,
            tls,
            CancellationToken::new(),
        );
        Ok(Self {
            host,
            shared,
            _server: AbortOnDropHandle::new(tokio::spawn(server)),
        })
    }

    /// The scheme and host.
    pub fn url(&self) -> &str {
        &self.shared.origin
    }

    /// Replaces the rule that picks a fault for each authorized request.
    pub fn when(&self, rule: impl FnMut(&Seen) -> Option<Fault> + Send + 'static) {
        *self.shared.rule.lock() = Box::new(rule);
    }

    /// Replaces the rule that picks a fault for each request to the front's token service.
    pub fn when_asked_for_token(&self, rule: impl FnMut(&Seen) -> Option<Fault> + Send + 'static) {
        *self.shared.token_rule.lock() = Box::new(rule);
    }

    /// Replaces the rule with one that applies `fault` to each request whose path or query contains
    /// `part`.
    pub fn when_asked_for(&self, part: &str, fault: impl Fn() -> Option<Fault> + Send + 'static) {
        let part = part.to_owned();
        self.when(move |seen| {
            if seen.uri.contains(&part) {
                fault()
            } else {
                None
            }
        });
    }

    /// Stops each reply half way if its request contains `part`, until the token is cancelled.
    pub fn hold(&self, part: &str) -> CancellationToken {
        let released = CancellationToken::new();
        let gate = released.clone();
        self.when_asked_for(part, move || Some(Fault::Hold(gate.clone())));
        released
    }

    /// Asks for credentials from now on. Tokens given out before are no longer valid.
    pub fn require(&self, auth: Auth) {
        self.shared.auth.lock().require(auth);
    }

    /// Answers as the registry of `profile` from now on. `behind` is the one behind this front.
    pub fn imitate(&self, profile: &Profile, behind: &Registry) {
        self.require(profile.auth.clone());
        let imitation = Imitation::new(profile.quirks, behind.repositories());
        *self.shared.imitation.lock() = Some(Arc::new(imitation));
    }

    /// How many manifests have been asked for by GET with a token. That is what Docker Hub meters.
    pub fn metered_requests(&self) -> usize {
        let is_metered =
            |seen: &&Seen| seen.method == Method::GET && !seen.header("authorization").is_empty();
        self.seen("/manifests/").iter().filter(is_metered).count()
    }

    /// The requests so far whose path or query contains `part`.
    pub fn seen(&self, part: &str) -> Vec<Seen> {
        self.shared
            .seen
            .lock()
            .iter()
            .filter(|seen| seen.uri.contains(part))
            .cloned()
            .collect()
    }
}

async fn handle(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    let (parts, body) = request.into_parts();
    let body = axum::body::to_bytes(body, 64 << 20)
        .await
        .unwrap_or_default();
    let mut seen = Seen {
        method: parts.method,
        uri: parts.uri.to_string(),
        headers: parts.headers,
        body,
    };
    shared.seen.lock().push(seen.clone());
    let own_reply = shared.auth.lock().intercept(&seen, &shared.origin);
    let fault = match &own_reply {
        None => (shared.rule.lock())(&seen),
        Some(_) if seen.is_for_token() => (shared.token_rule.lock())(&seen),
        Some(_) => None,
    };
    let fault = match fault {
        Some(Fault::Reply(reply)) => return reply,
        Some(Fault::Late(delay, reply)) => {
            tokio::time::sleep(delay).await;
            return reply;
        }
        Some(Fault::Delay(delay)) => {
            tokio::time::sleep(delay).await;
            None
        }
        Some(Fault::Without(header)) => {
            seen.headers.remove(header);
            fault
        }
        other => other,
    };
    let imitation = shared.imitation.lock().clone();
    let mut reply = match (own_reply, imitation) {
        (Some(reply), _) => reply,
        (None, Some(imitation)) => imitation.answer(&shared, seen).await,
        (None, None) => forward(&shared, seen).await,
    };
    match fault {
        None => reply,
        Some(Fault::With(headers)) => {
            for (name, value) in headers {
                if let Ok(value) = value.parse() {
                    reply.headers_mut().insert(name, value);
                }
            }
            reply
        }
        Some(Fault::Without(header)) => {
            reply.headers_mut().remove(header);
            reply
        }
        Some(fault) => {
            let (parts, body) = reply.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX)
                .await
                .unwrap_or_default();
            Response::from_parts(parts, damage(body, fault))
        }
    }
}

async fn forward(shared: &Shared, seen: Seen) -> Response {
    let Some(behind) = &shared.behind else {
        return StatusCode::OK.into_response();
    };
    let url = format!("http://{behind}{}", seen.uri);
    let mut request = shared.http.request(seen.method, url).headers(seen.headers);
    // The registry names the place of an upload by this.
    if shared.origin.starts_with("https") {
        request = request.header("x-forwarded-proto", "https");
    }
    match request.body(seen.body).send().await {
        Ok(reply) => http::Response::from(reply).map(Body::new),
        Err(_) => StatusCode::BAD_GATEWAY.into_response(),
    }
}

fn damage(mut body: Bytes, fault: Fault) -> Body {
    if let Fault::Drip(pause) = fault {
        let drops = stream::iter(body).then(move |byte| async move {
            tokio::time::sleep(pause).await;
            io::Result::Ok(vec![byte])
        });
        return Body::from_stream(drops);
    }
    if let Fault::Slow(rate) = fault {
        let chunks: Vec<_> = body
            .chunks(rate / 100)
            .map(|chunk| body.slice_ref(chunk))
            .collect();
        let chunks = stream::iter(chunks).then(async |chunk| {
            tokio::time::sleep(Duration::from_millis(10)).await;
            io::Result::Ok(chunk)
        });
        return Body::from_stream(chunks);
    }
    let rest = body.split_off(body.len() / 2);
    let rest = async move {
        match fault {
            Fault::Hold(released) => released.cancelled().await,
            Fault::Corrupt => {
                let mut corrupted = rest.to_vec();
                if let Some(last) = corrupted.last_mut() {
                    *last ^= 1;
                }
                return Ok(corrupted.into());
            }
            _ => {
                // The pause lets the first half leave before the connection breaks.
                tokio::time::sleep(Duration::from_millis(50)).await;
                return Err(io::Error::other("cut"));
            }
        }
        Ok(rest)
    };
    Body::from_stream(stream::iter([Ok(body)]).chain(stream::once(rest)))
}
