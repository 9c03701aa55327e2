//! One connection, with or without TLS. Without it, layers move through the kernel alone.

use std::{
    fs::File,
    io::{self, ErrorKind},
    ops::Range,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use futures::{FutureExt, Stream, TryStreamExt};
use parking_lot::Mutex;
use rustix::{
    net::SendFlags,
    pipe::{PipeFlags, SpliceFlags, splice},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader, Interest},
    net::TcpStream,
};
use tokio_rustls::{
    TlsAcceptor, TlsConnector, TlsStream,
    rustls::pki_types::{CertificateDer, ServerName},
};
use tokio_util::either::Either;

use crate::{
    file,
    head::{Parsed, invalid},
};

const MAX_HEAD_BYTES: usize = 16 << 10;
/// A client that takes nothing for this long is dropped.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// This is longer than the cache keeps retrying an upstream that has stalled.
const RELAY_TIMEOUT: Duration = Duration::from_secs(600);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How much of a file is brought into the page cache at a time.
const WINDOW_BYTES: u64 = 2 << 20;
const PIPE_BYTES: usize = 1 << 20;
/// A relayed body up to this size is copied, because that is cheaper than making a pipe.
const COPY_BYTES: u64 = 64 << 10;
/// A body that is read, and not just relayed, comes in chunks of up to this size.
const READ_BYTES: u64 = 256 << 10;
/// rustls asks its socket for only 4 KiB at a time, so a client reads ahead for it.
const READ_AHEAD_BYTES: usize = 32 << 10;
/// With fewer than there are clients, each request of the rest would pay for a TLS handshake.
const MAX_IDLE_WIRES: usize = 512;

/// A connection. One without TLS is made from a TCP stream.
pub struct Wire {
    stream: Either<TcpStream, Box<TlsStream<BufReader<TcpStream>>>>,
    /// What has been received and not yet used.
    buffer: BytesMut,
    sent_bytes: u64,
}

impl From<TcpStream> for Wire {
    fn from(stream: TcpStream) -> Self {
        Self {
            stream: Either::Left(stream),
            buffer: BytesMut::new(),
            sent_bytes: 0,
        }
    }
}

impl Wire {
    /// Shakes hands with the server `name`.
    pub async fn connect_tls(
        tls: &TlsConnector,
        name: ServerName<'static>,
        socket: TcpStream,
    ) -> io::Result<Self> {
        let socket = BufReader::with_capacity(READ_AHEAD_BYTES, socket);
        Ok(Self::secure(tls.connect(name, socket).await?.into()))
    }

    /// Shakes hands with a client. That sends only heads, so nothing is read ahead.
    pub(crate) async fn accept_tls(tls: &TlsAcceptor, socket: TcpStream) -> io::Result<Self> {
        // A read that is larger than the buffer goes past it.
        let socket = BufReader::with_capacity(1, socket);
        Ok(Self::secure(tls.accept(socket).await?.into()))
    }

    fn secure(stream: TlsStream<BufReader<TcpStream>>) -> Self {
        Self {
            stream: Either::Right(Box::new(stream)),
            buffer: BytesMut::new(),
            sent_bytes: 0,
        }
    }

    pub(crate) fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    pub(crate) fn is_secure(&self) -> bool {
        self.plain_socket().is_none()
    }

    pub(crate) fn peer_certificates(&self) -> Option<Arc<[CertificateDer<'static>]>> {
        let Either::Right(stream) = &self.stream else {
            return None;
        };
        let (_, state) = stream.get_ref();
        state.peer_certificates().map(Into::into)
    }

    /// Adds to `buffer` what has arrived, which is at least one byte and at most `limit`.
    async fn read_some(&mut self, buffer: &mut Vec<u8>, limit: u64) -> io::Result<()> {
        let mut part = (&mut self.stream).take(limit);
        make_progress(RELAY_TIMEOUT, part.read_buf(buffer)).await?;
        // A read gives one TLS record, so those that have arrived with it are taken too.
        while part.limit() > 0
            && let Some(read) = part.read_buf(buffer).now_or_never()
        {
            if read? == 0 {
                break;
            }
        }
        Ok(())
    }

    fn plain_socket(&self) -> Option<&TcpStream> {
        match &self.stream {
            Either::Left(socket) => Some(socket),
            Either::Right(_) => None,
        }
    }

    /// Reads until `parse` finds a whole head.
    pub(crate) async fn read_head<T>(
        &mut self,
        parse: impl Fn(&[u8]) -> io::Result<Option<Parsed<T>>>,
    ) -> io::Result<T> {
        loop {
            if !self.buffer.is_empty()
                && let Some(parsed) = parse(&self.buffer)?
            {
                self.buffer.advance(parsed.length);
                return Ok(parsed.head);
            }
            if self.buffer.len() >= MAX_HEAD_BYTES {
                return Err(invalid("the head is longer than 16 KiB"));
            }
            self.buffer.reserve(2 << 10);
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
    }

    pub(crate) async fn write(&mut self, mut bytes: impl Buf) -> io::Result<()> {
        while bytes.has_remaining() {
            let sent = make_progress(STALL_TIMEOUT, self.stream.write_buf(&mut bytes)).await?;
            self.sent_bytes += sent as u64;
        }
        if self.is_secure() {
            tokio::time::timeout(STALL_TIMEOUT, self.stream.flush()).await??;
        }
        Ok(())
    }

    /// Writes the start of a reply, which is to leave in one packet with the next bytes of its body.
    pub(crate) async fn write_before_body(&mut self, mut head: &[u8]) -> io::Result<()> {
        if let Some(socket) = self.plain_socket() {
            let flags = SendFlags::MORE | SendFlags::NOSIGNAL;
            let send = || Ok(rustix::net::send(socket, head, flags)?);
            let sent =
                make_progress(STALL_TIMEOUT, socket.async_io(Interest::WRITABLE, send)).await?;
            head = &head[sent..];
            self.sent_bytes += sent as u64;
        }
        self.write(head).await
    }

    pub(crate) async fn send_file(
        &mut self,
        file: &Arc<File>,
        range: Range<u64>,
    ) -> io::Result<()> {
        let Either::Left(socket) = &self.stream else {
            let mut chunks = pin!(file::stream(file.clone(), range));
            while let Some(chunk) = chunks.try_next().await? {
                self.write(chunk).await?;
            }
            return Ok(());
        };
        let mut offset = range.start;
        while offset < range.end {
            let window_end = range.end.min(offset + WINDOW_BYTES);
            file::load_into_page_cache(file, offset..window_end).await?;
            while offset < window_end {
                let length = (window_end - offset) as usize;
                // The call moves `offset` past what it has sent.
                let send = || {
                    Ok(rustix::fs::sendfile(
                        socket,
                        file,
                        Some(&mut offset),
                        length,
                    )?)
                };
                let sending = socket.async_io(Interest::WRITABLE, send);
                self.sent_bytes += make_progress(STALL_TIMEOUT, sending).await? as u64;
            }
        }
        Ok(())
    }

    /// Reads for a moment what the client still sends. To close on unread bytes would reset the
    /// connection, and the client could lose the reply.
    pub(crate) async fn close(mut self) {
        let drain = async {
            self.stream.shutdown().await?;
            tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await
        };
        // The connection ends either way.
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, drain).await;
    }
}

/// Connections to one server that wait for a request. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct IdleWires {
    wires: Arc<Mutex<Vec<Wire>>>,
}

impl IdleWires {
    pub fn take(&self) -> Option<Wire> {
        self.wires.lock().pop()
    }

    pub fn clear(&self) {
        self.wires.lock().clear();
    }

    fn put(&self, wire: Wire) {
        let mut wires = self.wires.lock();
        if wires.len() < MAX_IDLE_WIRES {
            wires.push(wire);
        }
    }
}

/// The body of another server's reply, which is still in its connection.
pub struct PendingBody {
    pub(crate) wire: Wire,
    pub(crate) length: u64,
    /// Where the connection goes once the body has been read, unless the server closes it.
    pub(crate) return_to: Option<IdleWires>,
}

impl PendingBody {
    /// Sends `head` to `client`, and then this body.
    pub(crate) async fn relay(mut self, client: &mut Wire, head: &[u8]) -> io::Result<()> {
        let server = &mut self.wire;
        let buffered = self.length.min(server.buffer.len() as u64);
        let came_with_head = server.buffer.split_to(buffered as usize);
        let mut start = Buf::chain(head, came_with_head);

        let remaining = self.length - buffered;
        if remaining == 0 {
            client.write(start).await?;
        } else {
            let start = start.copy_to_bytes(start.remaining());
            client.write_before_body(&start).await?;
        }
        match (server.plain_socket(), &client.stream) {
            (Some(from), Either::Left(to)) if remaining > COPY_BYTES => {
                splice_all(from, to, remaining, &mut client.sent_bytes).await?
            }
            _ => copy_all(server, client, remaining).await?,
        }
        if let Some(idle) = self.return_to {
            idle.put(self.wire);
        }
        Ok(())
    }

    pub(crate) fn into_stream(self) -> impl Stream<Item = io::Result<Bytes>> {
        futures::stream::try_unfold(self, async |mut body| {
            if body.length == 0 {
                body.discard();
                return Ok(None);
            }
            let chunk = body.next_chunk().await?;
            body.length -= chunk.len() as u64;
            Ok(Some((chunk, body)))
        })
    }

    async fn next_chunk(&mut self) -> io::Result<Bytes> {
        let buffered = self.length.min(self.wire.buffer.len() as u64);
        if buffered > 0 {
            return Ok(self.wire.buffer.split_to(buffered as usize).freeze());
        }
        let limit = self.length.min(READ_BYTES);
        let mut chunk = Vec::with_capacity(limit as usize);
        self.wire.read_some(&mut chunk, limit).await?;
        Ok(chunk.into())
    }

    /// Drops the body. The connection is kept if all of that came with the head.
    pub(crate) fn discard(mut self) {
        if let Some(idle) = self.return_to
            && self.wire.buffer.len() as u64 == self.length
        {
            self.wire.buffer.clear();
            idle.put(self.wire);
        }
    }
}

async fn copy_all(from: &mut Wire, to: &mut Wire, mut remaining: u64) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(remaining.min(COPY_BYTES) as usize);
    while remaining > 0 {
        buffer.clear();
        from.read_some(&mut buffer, remaining.min(COPY_BYTES))
            .await?;
        remaining -= buffer.len() as u64;
        to.write(&buffer[..]).await?;
    }
    Ok(())
}

/// Moves bytes from one socket to another through a pipe, so that they never enter this process.
async fn splice_all(
    from: &TcpStream,
    to: &TcpStream,
    mut remaining: u64,
    sent_bytes: &mut u64,
) -> io::Result<()> {
    let (outlet, inlet) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // A user's pipes have a quota. Past that this fails, and a pipe of the usual size still works.
    let _ = rustix::pipe::fcntl_setpipe_size(&inlet, PIPE_BYTES);
    while remaining > 0 {
        let length = remaining.min(PIPE_BYTES as u64) as usize;
        let fill = || {
            Ok(splice(
                from,
                None,
                &inlet,
                None,
                length,
                SpliceFlags::NONBLOCK,
            )?)
        };
        let mut in_pipe =
            make_progress(RELAY_TIMEOUT, from.async_io(Interest::READABLE, fill)).await?;
        remaining -= in_pipe as u64;
        while in_pipe > 0 {
            let empty = || {
                Ok(splice(
                    &outlet,
                    None,
                    to,
                    None,
                    in_pipe,
                    SpliceFlags::NONBLOCK,
                )?)
            };
            let sent = make_progress(STALL_TIMEOUT, to.async_io(Interest::WRITABLE, empty)).await?;
            in_pipe -= sent;
            *sent_bytes += sent as u64;
        }
    }
    Ok(())
}

/// Runs one read or write, which must move at least a byte within `limit`. Gives how many it moved.
async fn make_progress(
    limit: Duration,
    step: impl Future<Output = io::Result<usize>>,
) -> io::Result<usize> {
    match tokio::time::timeout(limit, step).await?? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        moved => Ok(moved),
    }
}
