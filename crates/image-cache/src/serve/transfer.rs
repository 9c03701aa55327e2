//! The cache's side of `kubectl kuik export`, `import` and `cache usage`.
//! [`kuik_core::transfer`] has the protocol.

use std::{io, str::FromStr, sync::Arc};

use axum::{
    Json, Router,
    body::Body,
    extract::{Request, State},
    routing::get,
};
use futures::TryStreamExt;
use http::{StatusCode, request::Parts};
use kuik_core::{
    Digest, ImageRef,
    record::Record,
    transfer::{
        CONTENT_PATH, EXPORTER, IMAGE_PATH, IMPORTER, MAX_HEADER_BYTES, TOKEN_HEADER,
        TransferHeader, USAGE_PATH, UsageReport,
    },
};
use oci_registry::MAX_MANIFEST_BYTES;
use oci_serve::Refusal;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt};
use tokio_util::io::{ReaderStream, StreamReader};
use withdrawals::{Withdrawals, refuse_withdrawn};

use super::Callers;
use crate::{
    fill::{Capacity, FillError},
    metrics::Counters,
    store::{Fingerprint, PinnedImage, Store},
};

const CHUNK_BYTES: usize = 256 << 10;

/// The status and the text of an error reply.
type Rejection = (StatusCode, String);

/// Serves exports and imports.
pub struct Transfers {
    pub withdrawals: Withdrawals,
    pub callers: Arc<Callers>,
    pub store: Arc<Store>,
    pub capacity: Arc<Capacity>,
    pub counters: Counters,
}

impl Transfers {
    pub fn routes(self) -> Router {
        Router::new()
            .route(IMAGE_PATH, get(export_record).post(import))
            .route(CONTENT_PATH, get(export_content))
            .route(USAGE_PATH, get(usage))
            .with_state(Arc::new(self))
    }

    /// Fails unless the request carries a token of the ServiceAccount `account`.
    async fn authorize(&self, request: &Parts, account: &str) -> Result<(), Rejection> {
        if let Some(token) = request.headers.get(TOKEN_HEADER)
            && let Ok(token) = token.to_str()
        {
            match self.callers.identify(token).await {
                Ok(Some(caller)) if caller.account == account => return Ok(()),
                Ok(_) => {}
                Err(error) => return Err((StatusCode::SERVICE_UNAVAILABLE, error.to_string())),
            }
        }
        let message = format!("this needs a token of the ServiceAccount {account}");
        Err((StatusCode::FORBIDDEN, message))
    }

    async fn image_to_export(&self, request: &Parts) -> Result<Arc<PinnedImage>, Rejection> {
        self.authorize(request, EXPORTER).await?;
        let image = param::<ImageRef>(request, "image")?.pulled();
        self.store.catch_up_on(&image).await.map_err(failed)?;
        let stored = self.store.image(&image);
        let stored =
            stored.ok_or_else(|| (StatusCode::NOT_FOUND, format!("{image} is not cached")))?;
        refuse_withdrawn(self.withdrawals.of_record(&stored)).map_err(failed)?;
        Ok(stored)
    }

    /// Reads one blob or manifest, and stores it.
    ///
    /// Content that is stored already is checked all the same. The importer must have it, and not
    /// just know its digest.
    async fn receive(
        &self,
        bytes: impl AsyncRead + Unpin,
        digest: &Digest,
        size: u64,
    ) -> Result<(), Rejection> {
        let mut incoming = None;
        if !self.store.has(digest, size).await.map_err(failed)? {
            incoming = Some(self.store.begin(size).await.map_err(failed)?);
        }
        let mut hasher = digest.hasher();
        let mut chunks = ReaderStream::with_capacity(bytes, CHUNK_BYTES);
        while let Some(chunk) = chunks.try_next().await.map_err(invalid)? {
            hasher.update(&chunk);
            if let Some(incoming) = &mut incoming {
                incoming.write(chunk).await.map_err(failed)?;
            }
        }
        if hasher.finish() != *digest {
            return Err(invalid(format!(
                "the content sent for {digest} is corrupt or cut short"
            )));
        }
        if let Some(incoming) = incoming {
            self.store.keep(digest, incoming).await.map_err(failed)?;
        }
        Ok(())
    }
}

async fn usage(
    State(transfers): State<Arc<Transfers>>,
    request: Parts,
) -> Result<Json<UsageReport>, Rejection> {
    transfers.authorize(&request, EXPORTER).await?;
    Ok(Json(transfers.capacity.report()))
}

async fn export_record(
    State(transfers): State<Arc<Transfers>>,
    request: Parts,
) -> Result<Json<TransferHeader>, Rejection> {
    let stored = transfers.image_to_export(&request).await?;
    let grants = transfers.store.grants_of(stored.origin()).await;
    Ok(Json(TransferHeader {
        grants: grants.map_err(failed)?,
        record: stored.record().clone(),
    }))
}

async fn export_content(
    State(transfers): State<Arc<Transfers>>,
    request: Parts,
) -> Result<Body, Rejection> {
    let stored = transfers.image_to_export(&request).await?;
    let digest = param::<Digest>(&request, "digest")?;
    let missing = || {
        let message = format!("the store has no {digest} for {}", stored.image);
        (StatusCode::NOT_FOUND, message)
    };
    let size = stored.size_of(&digest).ok_or_else(missing)?;
    let opened = transfers.store.open(&digest, size, 0..size).await;
    let content = opened.map_err(failed)?.ok_or_else(missing)?;
    Ok(Body::from_stream(content.into_stream()))
}

async fn import(
    State(transfers): State<Arc<Transfers>>,
    request: Request,
) -> Result<(), Rejection> {
    let (request, body) = request.into_parts();
    transfers.authorize(&request, IMPORTER).await?;
    let mut body = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let TransferHeader { record, grants } = read_header(&mut body).await?;
    check_record(&record)?;
    let mut fingerprints = Vec::new();
    for grant in &grants {
        let fingerprint = Fingerprint::parse(record.origin(), grant);
        fingerprints.push(fingerprint.ok_or_else(|| invalid("a grant is not a fingerprint"))?);
    }

    let store = &transfers.store;
    let pinned = store.index.pin(record);
    transfers
        .capacity
        .reserve_room_for(&pinned, std::future::ready(Ok(())))
        .await
        .map_err(failed)?;
    let lease = store.lease(pinned.clone()).await.map_err(failed)?;
    for (digest, size) in pinned.content().collect::<Vec<_>>() {
        transfers
            .receive((&mut body).take(size), digest, size)
            .await?;
        pinned.prove(digest);
    }
    for fingerprint in &fingerprints {
        store.grant(fingerprint).await.map_err(failed)?;
    }
    transfers.capacity.commit(&lease).await.map_err(failed)?;
    transfers.counters.stored_images.inc();
    store.announce_change();
    Ok(())
}

/// Reads the first line of an import.
async fn read_header(body: impl AsyncBufRead + Unpin) -> Result<TransferHeader, Rejection> {
    let mut line = Vec::new();
    let mut bounded = body.take(MAX_HEADER_BYTES as u64);
    bounded
        .read_until(b'\n', &mut line)
        .await
        .map_err(invalid)?;
    serde_json::from_slice(&line).map_err(|why| invalid(format!("the record is invalid: {why}")))
}

fn check_record(record: &Record) -> Result<(), Rejection> {
    let mut manifests = record.manifests.values();
    if manifests.any(|manifest| manifest.size > MAX_MANIFEST_BYTES as u64)
        || !record.manifests.contains_key(&record.root)
        || record.image != record.image.pulled()
    {
        return Err(invalid("the record does not describe an image"));
    }
    if record
        .image
        .digest()
        .is_some_and(|digest| *digest != record.root)
    {
        return Err(invalid(format!(
            "{} has the digest {}",
            record.image, record.root
        )));
    }
    Ok(())
}

fn param<T: FromStr>(request: &Parts, name: &str) -> Result<T, Rejection> {
    let query = request.uri.query().unwrap_or_default();
    let found = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name);
    let value = found.and_then(|(_, value)| value.parse().ok());
    value.ok_or_else(|| invalid(format!("the parameter {name} is missing or invalid")))
}

fn invalid(why: impl ToString) -> Rejection {
    (StatusCode::BAD_REQUEST, why.to_string())
}

fn failed(error: impl Into<FillError>) -> Rejection {
    let error = error.into();
    let message = error.to_string();
    (Refusal::from(error).status(), message)
}
