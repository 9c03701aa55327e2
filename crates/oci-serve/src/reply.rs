//! Replies in the shape that OCI clients expect, and how each kind of body is sent.

use std::{fmt::Write, fs::File, io, ops::Range, sync::Arc};

use bytes::{Buf, Bytes};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{Method, StatusCode};
use kuik_core::Digest;
use oci_registry::OCI_INDEX;
use serde_json::{Value, json};

use crate::{
    Part, Wire, file,
    head::{Connection, ReplyHead, RequestHead, invalid, push_header},
    wire::PendingBody,
};

const BLOB_TYPE: &str = "application/octet-stream";

/// A reply to a pull.
pub struct Reply {
    status: StatusCode,
    /// The header lines, less those that frame the body.
    header_lines: String,
    /// Without a length, the body is sent in chunks.
    length: Option<u64>,
    body: Body,
    /// This is dropped once the reply has been sent, or given up.
    guard: Option<Box<dyn Send>>,
    /// See [`Self::counted`].
    count: Option<Box<dyn Fn(u64) + Send>>,
}

/// Where the bytes of a reply are.
pub enum Body {
    /// In memory.
    Bytes(Bytes),
    /// In a part of a file. Without TLS, the kernel sends them alone.
    File(Arc<File>, Range<u64>),
    /// In a file that is still being written. The stream gives its pieces as they become ready.
    Growing(Arc<File>, BoxStream<'static, io::Result<Piece>>),
    /// Anywhere else.
    Stream(BoxStream<'static, io::Result<Bytes>>),
    /// In the connection to another server. Only a [`Relay`](crate::Relay) makes this.
    Relayed(Box<PendingBody>),
}

/// The next bytes of a [`Body::Growing`].
pub enum Piece {
    /// They are in this part of the file.
    Written(Range<u64>),
    /// They could not be written to the file.
    Unwritten(Bytes),
}

/// How a reply is sent, which follows from its request.
#[derive(Clone, Copy)]
pub(crate) struct Delivery {
    pub is_head: bool,
    /// HTTP/1.0 has no chunks. There, a body of unknown length ends with the connection.
    pub takes_chunks: bool,
    pub connection: Connection,
}

impl Delivery {
    pub fn of(request: &RequestHead) -> Self {
        Self {
            is_head: request.method == Method::HEAD,
            takes_chunks: !request.is_http_1_0,
            connection: request.connection,
        }
    }
}

impl Body {
    /// The body for a `HEAD`.
    pub const EMPTY: Self = Self::Bytes(Bytes::new());

    /// Its bytes, for a caller that wants to look at them.
    pub fn into_stream(self) -> BoxStream<'static, io::Result<Bytes>> {
        match self {
            Self::Bytes(bytes) => stream::iter([Ok(bytes)]).boxed(),
            Self::File(file, range) => file::stream(file, range).boxed(),
            Self::Growing(file, pieces) => {
                let read = move |piece| match piece {
                    Piece::Written(range) => file::stream(file.clone(), range).boxed(),
                    Piece::Unwritten(bytes) => stream::iter([Ok(bytes)]).boxed(),
                };
                pieces.map_ok(read).try_flatten().boxed()
            }
            Self::Stream(chunks) => chunks,
            Self::Relayed(body) => body.into_stream().boxed(),
        }
    }
}

impl Reply {
    /// A manifest or an index.
    pub fn manifest(digest: &Digest, media_type: &str, bytes: Bytes) -> Self {
        let length = Some(bytes.len() as u64);
        Self::content(digest, media_type, length, Body::Bytes(bytes))
    }

    /// The answer to a `HEAD` for a manifest whose bytes are not at hand.
    pub fn manifest_head(digest: &Digest, media_type: &str, size: u64) -> Self {
        Self::content(digest, media_type, Some(size), Body::EMPTY)
    }

    /// A whole blob.
    pub fn blob(digest: &Digest, size: Option<u64>, body: Body) -> Self {
        Self::content(digest, BLOB_TYPE, size, body)
    }

    /// A part of a blob of `size` bytes, from a source that can give any part. `body` holds the
    /// part.
    pub fn blob_part(digest: &Digest, size: u64, part: &Part, body: Body) -> Self {
        let range = part.range(size);
        let mut reply = Self::blob(digest, Some(range.end - range.start), body)
            .with_header("accept-ranges", "bytes");
        if *part != Part::Whole {
            let content_range = format!("bytes {}-{}/{size}", range.start, range.end - 1);
            reply = reply.with_header("content-range", &content_range);
            reply.status = StatusCode::PARTIAL_CONTENT;
        }
        reply
    }

    /// The list of a subject's referrers, or of those that have one artifact type.
    pub fn referrers(descriptors: &[Value], artifact_type: Option<&str>) -> Self {
        let mut manifests: Vec<&Value> = descriptors.iter().collect();
        if let Some(wanted) = artifact_type {
            manifests.retain(|descriptor| descriptor["artifactType"] == wanted);
        }
        let index = json!({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": manifests});
        let reply = Self::json(StatusCode::OK, OCI_INDEX, &index);
        match artifact_type {
            Some(_) => reply.with_header("oci-filters-applied", "artifactType"),
            None => reply,
        }
    }

    /// Adds a header, unless its value would end the line.
    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        push_header(&mut self.header_lines, name, value);
        self
    }

    /// The value of a header, by its name in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut lines = self.header_lines.lines();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// Its status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The length of its body, where that is known beforehand.
    pub fn length(&self) -> Option<u64> {
        self.length
    }

    /// Keeps `guard` until the reply has been sent, or given up.
    pub fn holding(mut self, guard: impl Send + 'static) -> Self {
        self.guard = Some(Box::new(guard));
        self
    }

    /// Tells `count` of the bytes of its body.
    ///
    /// A whole body is counted now. A part is counted by what is sent of it, since containerd asks
    /// for all the rest of a layer when it wants one chunk, and then hangs up.
    pub fn counted(mut self, count: impl Fn(u64) + Send + 'static) -> Self {
        if self.status == StatusCode::PARTIAL_CONTENT {
            self.count = Some(Box::new(count));
        } else {
            count(self.length.unwrap_or(0));
        }
        self
    }

    /// Its body, for a caller that wants to look at the bytes.
    pub fn into_stream(self) -> BoxStream<'static, io::Result<Bytes>> {
        let chunks = self.body.into_stream();
        match self.count {
            Some(count) => {
                let count = move |chunk: &Bytes| count(chunk.len() as u64);
                chunks.inspect_ok(count).boxed()
            }
            None => chunks,
        }
    }

    /// Takes its body out. What it is [holding](Self::holding) stays with it.
    pub fn take_body(&mut self) -> Body {
        std::mem::replace(&mut self.body, Body::EMPTY)
    }

    /// Its whole body, unless that is longer than `limit`.
    pub async fn read(self, limit: usize) -> io::Result<Bytes> {
        let mut whole = Vec::new();
        let mut chunks = self.into_stream();
        while let Some(chunk) = chunks.try_next().await? {
            if whole.len() + chunk.len() > limit {
                return Err(invalid(format!("its reply is longer than {limit} bytes")));
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(whole.into())
    }

    fn new(status: StatusCode, length: Option<u64>, body: Body) -> Self {
        Self {
            status,
            header_lines: String::with_capacity(384),
            length,
            body,
            guard: None,
            count: None,
        }
    }

    fn content(digest: &Digest, media_type: &str, length: Option<u64>, body: Body) -> Self {
        let mut reply = Self::new(StatusCode::OK, length, body)
            .with_header("content-type", media_type)
            .with_header("docker-content-digest", digest.as_str());
        reply
            .header_lines
            .extend(["etag: \"", digest.as_str(), "\"\r\n"]);
        reply
    }

    /// A JSON document.
    pub fn json(status: StatusCode, media_type: &str, json: &Value) -> Self {
        let bytes = Bytes::from(json.to_string());
        Self::new(status, Some(bytes.len() as u64), Body::Bytes(bytes))
            .with_header("content-type", media_type)
    }

    pub(crate) fn version_check() -> Self {
        Self::json(StatusCode::OK, "application/json", &json!({}))
            .with_header("docker-distribution-api-version", "registry/2.0")
    }

    pub(crate) fn relayed(head: ReplyHead, body: PendingBody) -> Self {
        Self {
            status: head.status,
            header_lines: head.header_lines,
            length: Some(head.content_length),
            body: Body::Relayed(Box::new(body)),
            guard: None,
            count: None,
        }
    }

    /// Drops a reply that is not to be sent, and frees the connection that it came on.
    pub(crate) fn discard(self) {
        if let Body::Relayed(body) = self.body {
            body.discard();
        }
    }

    fn head(&self, delivery: Delivery) -> String {
        let reason = self.status.canonical_reason().unwrap_or_default();
        let mut head = String::with_capacity(self.header_lines.len() + 96);
        head.extend(["HTTP/1.1 ", self.status.as_str(), " ", reason, "\r\n"]);
        head += &self.header_lines;
        if let Some(length) = self.length {
            // Writing to a String cannot fail.
            let _ = write!(head, "content-length: {length}\r\n");
        } else if delivery.takes_chunks {
            head += "transfer-encoding: chunked\r\n";
        }
        if delivery.connection == Connection::Close {
            head += "connection: close\r\n";
        }
        head + "\r\n"
    }

    pub(crate) async fn send(mut self, wire: &mut Wire, delivery: Delivery) -> io::Result<()> {
        let head = self.head(delivery);
        let before_body = wire.sent_bytes() + head.len() as u64;
        let outcome = self.write(wire, head.as_bytes(), delivery).await;
        if let Some(count) = &self.count {
            count(wire.sent_bytes().saturating_sub(before_body));
        }
        outcome
    }

    async fn write(&mut self, wire: &mut Wire, head: &[u8], delivery: Delivery) -> io::Result<()> {
        match self.take_body() {
            // This comes first even for a `HEAD`, so that the other connection is used again.
            Body::Relayed(body) => Box::pin(body.relay(wire, head)).await,
            _ if delivery.is_head || self.length == Some(0) => wire.write(head).await,
            Body::Bytes(bytes) => wire.write(head.chain(bytes)).await,
            Body::File(file, range) => {
                wire.write_before_body(head).await?;
                wire.send_file(&file, range).await
            }
            Body::Growing(file, mut pieces) => {
                wire.write(head).await?;
                while let Some(piece) = pieces.try_next().await? {
                    match piece {
                        Piece::Written(range) => wire.send_file(&file, range).await?,
                        Piece::Unwritten(bytes) => wire.write(bytes).await?,
                    }
                }
                Ok(())
            }
            Body::Stream(chunks) => {
                wire.write(head).await?;
                if self.length.is_none() && delivery.takes_chunks {
                    send_chunked(wire, chunks).await
                } else {
                    send_stream(wire, chunks).await
                }
            }
        }
    }
}

async fn send_stream(
    wire: &mut Wire,
    mut chunks: BoxStream<'_, io::Result<Bytes>>,
) -> io::Result<()> {
    while let Some(chunk) = chunks.try_next().await? {
        wire.write(chunk).await?;
    }
    Ok(())
}

async fn send_chunked(
    wire: &mut Wire,
    mut chunks: BoxStream<'_, io::Result<Bytes>>,
) -> io::Result<()> {
    while let Some(chunk) = chunks.try_next().await? {
        // An empty chunk would end the body.
        if !chunk.is_empty() {
            let size_line = format!("{:x}\r\n", chunk.len());
            let framed = size_line.as_bytes().chain(chunk).chain("\r\n".as_bytes());
            wire.write(framed).await?;
        }
    }
    wire.write("0\r\n\r\n".as_bytes()).await
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use tokio::{
        io::AsyncReadExt,
        net::{TcpListener, TcpStream},
    };

    use super::*;
    use crate::head::parse_request;

    /// What a client that speaks this version of HTTP receives of a blob of unknown length.
    async fn received_by(version: &str) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut client = TcpStream::connect(address).await.unwrap();
        let mut wire = Wire::from(listener.accept().await.unwrap().0);

        let request = format!("GET /v2/ {version}\r\nConnection: keep-alive\r\n\r\n");
        let request = parse_request(request.as_bytes()).unwrap().unwrap().head;
        let chunks = futures::stream::iter([Ok(Bytes::from("layer"))]).boxed();
        let reply = Reply::blob(&Digest::of("layer"), None, Body::Stream(chunks));
        reply.send(&mut wire, Delivery::of(&request)).await.unwrap();
        drop(wire);

        let mut received = String::new();
        client.read_to_string(&mut received).await.unwrap();
        received
    }

    #[tokio::test]
    async fn a_body_of_unknown_length_is_chunked_only_where_the_client_knows_chunks() {
        let chunked = received_by("HTTP/1.1").await;
        assert!(chunked.ends_with("chunked\r\n\r\n5\r\nlayer\r\n0\r\n\r\n"));
        let plain = received_by("HTTP/1.0").await;
        assert!(plain.ends_with("connection: close\r\n\r\nlayer"));
    }
}
