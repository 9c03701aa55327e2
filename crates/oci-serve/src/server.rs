//! Answers the requests of one connection, one after another. TLS and plain HTTP share a port.

use std::{
    io::{self, ErrorKind},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use http::StatusCode;
use kuik_core::rewrite::Proxy;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    Failure, Pull, Refusal, Reply, Source, Wanted, Wire,
    head::{Connection, RequestHead, parse_request},
    pull::{Route, route},
    reply::Delivery,
    source::ask,
};

/// How long a connection may wait for a request. Go clients close theirs first, after 90 seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The first byte of a TLS handshake, which starts no HTTP method.
const TLS_HANDSHAKE: u8 = 0x16;

type Observer = Box<dyn Fn(&Pull, &Reply, Duration) + Send + Sync>;

/// Serves pulls from a source. The caller listens, and gives each connection a task.
pub struct Server<S> {
    source: S,
    proxy: Proxy,
    tls: Option<TlsAcceptor>,
    observer: Option<Observer>,
}

impl<S: Source> Server<S> {
    /// A server of plain HTTP. `proxy` is the address that rewritten image names start with.
    pub fn new(source: S, proxy: Proxy) -> Self {
        Self {
            source,
            proxy,
            tls: None,
            observer: None,
        }
    }

    /// Speaks TLS too, with the clients that begin with a handshake.
    pub fn with_tls(mut self, tls: TlsAcceptor) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Calls `observer` with each pull, its reply, and how long that took to begin.
    pub fn on_reply(
        mut self,
        observer: impl Fn(&Pull, &Reply, Duration) + Send + Sync + 'static,
    ) -> Self {
        self.observer = Some(Box::new(observer));
        self
    }

    /// Serves one connection until it ends. After `stop`, only the request in hand is answered.
    pub async fn serve_connection(self: Arc<Self>, stream: TcpStream, stop: CancellationToken) {
        let mut stopped = pin!(stop.cancelled());
        let wire = tokio::select! {
            wire = Box::pin(self.detect_tls(stream)) => wire,
            () = &mut stopped => return,
        };
        let Some(mut wire) = wire else { return };
        let certificates = wire.peer_certificates();
        loop {
            let read = tokio::select! {
                biased;
                read = timeout(IDLE_TIMEOUT, wire.read_head(parse_request)) => read,
                () = &mut stopped => return,
            };
            let request = match read {
                Ok(Ok(request)) => RequestHead {
                    certificates: certificates.clone(),
                    ..request
                },
                Ok(Err(error)) if error.kind() == ErrorKind::InvalidData => {
                    let refusal = Refusal::failed(StatusCode::BAD_REQUEST, error);
                    return Box::pin(refuse_and_close(wire, refusal)).await;
                }
                // The client has gone, or stays silent.
                Ok(Err(_)) | Err(_) => return,
            };

            let mut delivery = Delivery::of(&request);
            let reply = self.answer(request, wire.is_secure()).await;
            if stop.is_cancelled() {
                delivery.connection = Connection::Close;
            }
            if let Err(error) = reply.send(&mut wire, delivery).await {
                return log_cut(&error);
            }
            if delivery.connection == Connection::Close {
                return Box::pin(wire.close()).await;
            }
        }
    }

    /// Every pull passes through here, so this is where it is timed, logged and observed.
    async fn answer(&self, mut request: RequestHead, is_secure: bool) -> Reply {
        // A token that came in the clear may have been read by anyone.
        if !is_secure {
            request.bearer_token = None;
        }
        let pull = match route(request, &self.proxy) {
            Ok(Route::Pull(pull)) => pull,
            Ok(Route::VersionCheck) => return Reply::version_check(),
            Err(refusal) => return refusal.into_reply(),
        };

        let span = tracing::info_span!("pull", target = pull.request.target);
        let started = Instant::now();
        let reply = match ask(&self.source, &pull).instrument(span.clone()).await {
            Ok(reply) => reply,
            Err(failure) => {
                span.in_scope(|| log_failure(&pull, &failure));
                failure.into_reply()
            }
        };
        let took = started.elapsed();
        tracing::debug!(
            parent: &span,
            method = %pull.request.method,
            status = reply.status().as_u16(),
            bytes = reply.length(),
            ?took,
            "answered a pull"
        );
        if let Some(observer) = &self.observer {
            observer(&pull, &reply, took);
        }
        reply
    }

    /// Gives `None` for a client that has gone, or whose handshake has failed.
    async fn detect_tls(&self, stream: TcpStream) -> Option<Wire> {
        let Some(tls) = &self.tls else {
            return Some(stream.into());
        };
        let mut first = [0];
        let Ok(Ok(_)) = timeout(IDLE_TIMEOUT, stream.peek(&mut first)).await else {
            return None;
        };
        if first != [TLS_HANDSHAKE] {
            return Some(stream.into());
        }
        let handshake = Wire::accept_tls(tls, stream);
        match timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()? {
            Ok(wire) => Some(wire),
            Err(error) => {
                tracing::debug!(%error, "a TLS handshake failed");
                None
            }
        }
    }
}

fn log_failure(pull: &Pull, failure: &Failure) {
    let status = failure.status();
    let is_routine = match failure {
        // A mirror is asked for every image that the cache leaves alone.
        _ if status == StatusCode::NOT_FOUND => pull.is_mirrored,
        // Each pull of a private image begins with a challenge.
        _ if status == StatusCode::UNAUTHORIZED => true,
        // A relay first asks for every blob without its token.
        Failure::Refused(_) if status == StatusCode::FORBIDDEN => {
            pull.token().is_none() && matches!(pull.wanted, Wanted::Blob(_))
        }
        _ => false,
    };
    if !is_routine {
        tracing::warn!(status = status.as_u16(), "a pull has failed: {failure}");
    }
}

fn log_cut(error: &io::Error) {
    if matches!(
        error.kind(),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    ) {
        tracing::debug!(%error, "a client left before the end of its reply");
    } else {
        tracing::warn!(%error, "a reply was cut short");
    }
}

async fn refuse_and_close(mut wire: Wire, refusal: Refusal) {
    let delivery = Delivery {
        is_head: false,
        takes_chunks: false,
        connection: Connection::Close,
    };
    if refusal.into_reply().send(&mut wire, delivery).await.is_ok() {
        wire.close().await;
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;
    use crate::testing::{Sample, check_source};

    #[tokio::test]
    async fn the_sample_is_a_source() {
        check_source(Sample::default()).await;
    }

    #[tokio::test]
    async fn a_token_counts_only_over_tls() {
        let tokens = Arc::new(Mutex::new(Vec::new()));
        let seen = tokens.clone();
        let server = Server::new(Sample::default(), Proxy::new(7439))
            .on_reply(move |pull, _, _| seen.lock().push(pull.token().map(String::from)));
        for is_secure in [true, false] {
            let bytes = b"GET /v2/a/manifests/1 HTTP/1.1\r\nAuthorization: Bearer abc\r\n\r\n";
            let request = parse_request(bytes).unwrap().unwrap().head;
            server.answer(request, is_secure).await;
        }
        assert_eq!(*tokens.lock(), [Some("abc".into()), None]);
    }
}
