//! A source that passes each request on to another of our servers.
//!
//! Manifests go over TLS, with our token and the runtime's login. A blob is first asked for in the clear, where
//! the kernel can relay it alone. That is safe because the runtime checks it against its digest.
//! The other server refuses it for a private blob, which is then asked for over TLS.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use http::{Method, StatusCode};
use kuik_core::{Digest, Reference};
use oci_registry::Credential;
use tokio::time::{sleep, timeout};

use crate::{
    Answer, Failure, Pull, Reply, Source, Wire,
    head::{Connection, LOGIN_HEADER, RequestHead, parse_reply, push_header},
    wire::{IdleWires, PendingBody},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// While a reply is awaited, the server is asked this often whether it is alive. It has as long to
/// say so.
const LIVENESS_INTERVAL: Duration = Duration::from_secs(3);
/// A server that answers other requests meanwhile is busy, and may miss this many checks. Not more,
/// because those answers may come from another replica.
const MISSES_WHILE_BUSY: usize = 2;

/// Whether a connection has TLS.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Security {
    /// It has none, and neither a token nor a login is sent on it.
    Plain,
    /// The server is verified, and is shown the token.
    Tls,
}

/// How a relay reaches its server.
pub trait Dial: Send + Sync + 'static {
    /// What the server is called in an error, such as "the cache".
    const NAME: &str;

    /// The server's `host:port`, for the `Host` header.
    fn authority(&self) -> &str;

    /// Opens a new connection.
    fn connect(&self, security: Security) -> impl Future<Output = io::Result<Wire>> + Send;

    /// The bearer token by which the server knows us.
    fn token(&self) -> Option<Arc<str>>;
}

impl<D: Dial> Dial for Arc<D> {
    const NAME: &str = D::NAME;

    fn authority(&self) -> &str {
        D::authority(self)
    }

    fn connect(&self, security: Security) -> impl Future<Output = io::Result<Wire>> + Send {
        D::connect(self, security)
    }

    fn token(&self) -> Option<Arc<str>> {
        D::token(self)
    }
}

/// Passes requests on, over connections that it keeps open.
pub struct Relay<D> {
    dial: D,
    idle_plain: IdleWires,
    idle_tls: IdleWires,
    /// How many replies have come.
    replies: AtomicUsize,
}

impl<D: Dial> Relay<D> {
    /// Nothing is dialled yet.
    pub fn new(dial: D) -> Self {
        Self {
            dial,
            idle_plain: IdleWires::default(),
            idle_tls: IdleWires::default(),
            replies: AtomicUsize::new(0),
        }
    }

    /// Asks over TLS or not at all, for an answer that must be the server's own.
    pub async fn ask_securely(&self, pull: &Pull) -> Answer {
        self.await_reply(self.ask(&pull.request, Security::Tls))
            .await
    }

    /// Whether the server answers over TLS now.
    pub async fn is_answering(&self) -> bool {
        let request = version_check();
        let reply = self.await_reply(self.ask(&request, Security::Tls));
        reply.await.map(Reply::discard).is_ok()
    }

    async fn ask_plain_first(&self, request: &RequestHead) -> io::Result<Reply> {
        let reply = self.ask(request, Security::Plain).await?;
        if reply.status() != StatusCode::FORBIDDEN {
            return Ok(reply);
        }
        match self.ask(request, Security::Tls).await {
            Ok(secure_reply) => {
                reply.discard();
                Ok(secure_reply)
            }
            // If TLS is not to be had, the refusal stands.
            Err(_) => Ok(reply),
        }
    }

    async fn ask_tls_first(&self, request: &RequestHead) -> io::Result<Reply> {
        match self.ask(request, Security::Tls).await {
            Ok(reply) => Ok(reply),
            // Public images are served even while the server's certificate is not known.
            Err(error) => {
                tracing::debug!(%error, "cannot reach {} over TLS", D::NAME);
                self.ask(request, Security::Plain).await
            }
        }
    }

    /// Waits for a reply for as long as the server is alive, since it may be waiting for upstream.
    async fn await_reply(&self, reply: impl Future<Output = io::Result<Reply>>) -> Answer {
        let outcome = tokio::select! {
            outcome = reply => outcome,
            () = self.stops_answering() => Err(io::Error::other("it has stopped answering")),
        };
        match outcome {
            Ok(reply) if reply.status().is_success() => Ok(reply),
            Ok(reply) => Err(Failure::Relayed(Box::new(reply))),
            Err(error) => Err(Failure::Unreachable(format!(
                "{} is unreachable ({error})",
                D::NAME
            ))),
        }
    }

    async fn stops_answering(&self) {
        let mut misses = 0;
        loop {
            sleep(LIVENESS_INTERVAL).await;
            let replies_before = self.replies.load(Ordering::Relaxed);
            let request = version_check();
            let check = Box::pin(self.ask(&request, Security::Plain));
            if let Ok(Ok(_)) = timeout(LIVENESS_INTERVAL, check).await {
                continue;
            }
            misses += 1;
            let is_busy = self.replies.load(Ordering::Relaxed) != replies_before;
            if !is_busy || misses > MISSES_WHILE_BUSY {
                break;
            }
        }
        // The idle connections may all lead to the replica that hangs.
        self.idle_plain.clear();
        self.idle_tls.clear();
    }

    /// The server's reply, whatever its status.
    async fn ask(&self, request: &RequestHead, security: Security) -> io::Result<Reply> {
        let head = self.head_of(request, security);
        let idle = match security {
            Security::Plain => &self.idle_plain,
            Security::Tls => &self.idle_tls,
        };
        // The server may have closed an idle connection meanwhile, so a failure there means
        // nothing.
        if let Some(wire) = idle.take()
            && let Ok(reply) = exchange(wire, &head, &request.method, idle).await
        {
            self.replies.fetch_add(1, Ordering::Relaxed);
            return Ok(reply);
        }
        let wire = timeout(CONNECT_TIMEOUT, Box::pin(self.dial.connect(security))).await??;
        let reply = exchange(wire, &head, &request.method, idle).await?;
        self.replies.fetch_add(1, Ordering::Relaxed);
        Ok(reply)
    }

    fn head_of(&self, request: &RequestHead, security: Security) -> String {
        let mut head = format!("{} {} HTTP/1.1\r\n", request.method, request.target);
        push_header(&mut head, "host", self.dial.authority());
        if let Some(range) = &request.range {
            push_header(&mut head, "range", range);
        }
        if security == Security::Tls
            && let Some(token) = self.dial.token()
        {
            push_header(&mut head, "authorization", &format!("Bearer {token}"));
            if let Some(login) = request.login.as_ref().and_then(Credential::encoded) {
                push_header(&mut head, LOGIN_HEADER, &login);
            }
        }
        head + "\r\n"
    }
}

fn version_check() -> RequestHead {
    RequestHead {
        target: "/v2/".into(),
        ..RequestHead::default()
    }
}

/// Sends a request, and reads its reply up to the body.
async fn exchange(
    mut wire: Wire,
    request: &str,
    method: &Method,
    idle: &IdleWires,
) -> io::Result<Reply> {
    wire.write(request.as_bytes()).await?;
    let head = wire.read_head(parse_reply).await?;
    let body = PendingBody {
        wire,
        length: if method == Method::HEAD {
            0
        } else {
            head.content_length
        },
        return_to: (head.connection == Connection::KeepAlive).then(|| idle.clone()),
    };
    Ok(Reply::relayed(head, body))
}

impl<D: Dial> Source for Relay<D> {
    async fn manifest(&self, pull: &Pull, _: &Reference) -> Answer {
        self.await_reply(self.ask_tls_first(&pull.request)).await
    }

    async fn blob(&self, pull: &Pull, _: &Digest) -> Answer {
        self.await_reply(self.ask_plain_first(&pull.request)).await
    }

    async fn referrers(&self, pull: &Pull, _: &Digest, _: Option<&str>) -> Answer {
        self.await_reply(self.ask_tls_first(&pull.request)).await
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpStream},
        time::Instant,
    };

    use super::*;
    use crate::testing::{Sample, Served, check_source};

    /// Dials a server that has no TLS, and counts its connections.
    struct Plain {
        host: String,
        connections: Arc<AtomicUsize>,
    }

    impl Dial for Plain {
        const NAME: &str = "the sample";

        fn authority(&self) -> &str {
            &self.host
        }

        async fn connect(&self, security: Security) -> io::Result<Wire> {
            if security == Security::Tls {
                return Err(io::Error::other("no certificate is known"));
            }
            self.connections.fetch_add(1, Ordering::Relaxed);
            Ok(TcpStream::connect(&self.host).await?.into())
        }

        fn token(&self) -> Option<Arc<str>> {
            None
        }
    }

    #[tokio::test]
    async fn a_relay_is_a_source_and_keeps_its_connection() {
        let behind = Served::start(Sample::default()).await;
        let connections = Arc::<AtomicUsize>::default();
        let dial = Plain {
            host: behind.host.clone(),
            connections: connections.clone(),
        };
        check_source(Relay::new(dial)).await;
        assert_eq!(connections.load(Ordering::Relaxed), 1);
    }

    /// Answers each request for `/quick`, and no other.
    async fn serve_busily(listener: TcpListener) {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut request = [0; 1024];
                while let Ok(1..) = stream.read(&mut request).await {
                    if request.starts_with(b"GET /quick") {
                        let reply = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";
                        stream.write_all(reply).await.unwrap();
                    }
                }
            });
        }
    }

    #[tokio::test]
    async fn a_server_that_still_answers_others_is_not_given_up_at_its_first_missed_check() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Relay::new(Plain {
            host: listener.local_addr().unwrap().to_string(),
            connections: Arc::default(),
        });
        tokio::spawn(serve_busily(listener));

        let other_pulls = async {
            let request = RequestHead {
                target: "/quick".into(),
                ..RequestHead::default()
            };
            let until = Instant::now() + LIVENESS_INTERVAL * 5 / 2;
            while Instant::now() < until {
                relay.ask(&request, Security::Plain).await.unwrap();
                sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::select! {
            () = relay.stops_answering() => panic!("it was given up"),
            () = other_pulls => {}
        }
    }
}
