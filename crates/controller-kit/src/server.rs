//! An HTTP server with optional TLS, a limit on slow headers, and a drain.
//!
//! Most callers want [`crate::Process::serve`]. [`bind`] and [`accept`] also suit another protocol.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustix::io::Errno;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request's head may take, and an idle connection is kept. Go clients close theirs
/// first, after 90 seconds.
pub const HEADER_TIMEOUT: Duration = Duration::from_secs(120);

/// Listens on `addr`. An error names it.
///
/// `[::]` stands for every address of both IP families, or for those of IPv4 on a machine that has
/// no IPv6.
pub fn bind(addr: SocketAddr) -> io::Result<TcpListener> {
    let outcome = match listen(addr) {
        Err(error) if addr.ip() == Ipv6Addr::UNSPECIFIED && lacks_ipv6(&error) => {
            listen((Ipv4Addr::UNSPECIFIED, addr.port()).into())
        }
        outcome => outcome,
    };
    outcome.map_err(|error| io::Error::new(error.kind(), format!("{addr}: {error}")))
}

fn listen(addr: SocketAddr) -> io::Result<TcpListener> {
    let socket = if addr.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    if addr.is_ipv6() {
        // The default differs between machines.
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(addr)?;
    socket.listen(1024)
}

fn lacks_ipv6(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL)
    )
}

/// Gives each connection a task, until `stop` is cancelled and those tasks have ended.
pub async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    stop: &CancellationToken,
    serve_connection: impl Fn(TcpStream) -> F,
) {
    let connections = TaskTracker::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, _)) => {
                // This fails only on a connection that has closed, which its first read then shows.
                let _ = stream.set_nodelay(true);
                connections.spawn(serve_connection(stream));
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

/// The server's side of a TLS handshake. A failure is the client's affair, and is only logged.
pub async fn handshake(tls: &TlsAcceptor, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
    match tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
        Ok(Ok(stream)) => return Some(stream),
        Ok(Err(error)) => tracing::debug!(%error, "a TLS handshake failed"),
        Err(_) => tracing::debug!("a TLS handshake timed out"),
    }
    None
}

/// Serves until `stop` is cancelled and the requests in hand are answered.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    tls: Option<TlsAcceptor>,
    stop: CancellationToken,
) {
    let each = |stream| {
        let router = router.clone();
        let tls = tls.clone();
        let stop = stop.clone();
        async move {
            let Some(tls) = tls else {
                return serve_connection(stream, router, stop).await;
            };
            if let Some(stream) = handshake(&tls, stream).await {
                Box::pin(serve_connection(stream, router, stop)).await;
            }
        }
    };
    accept(listener, &stop, each).await;
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    router: Router,
    stop: CancellationToken,
) {
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT);
    let mut connection = std::pin::pin!(
        builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
    );
    if stop
        .run_until_cancelled(connection.as_mut())
        .await
        .is_none()
    {
        connection.as_mut().graceful_shutdown();
        if let Err(error) = connection.await {
            tracing::debug!(%error, "a connection broke during the drain");
        }
    }
}
