//! Reads a blob in order, while further connections fetch the ranges that lie ahead.
//!
//! The main connection asks for all the rest, as if it were alone. It stops only where another has
//! begun to bring the next bytes, and is opened again wherever one fails. So a registry that takes
//! no ranges, or no more connections, costs a download nothing but its speed.
//!
//! A range waits for its turn in a temporary file, so memory does not grow with it.

use std::{collections::VecDeque, ops::Range, os::unix::fs::FileExt, sync::Arc, time::Instant};

use bytes::Bytes;
use controller_kit::{Permit, metrics::Counter};
use kuik_core::Digest;
use oci_registry::{BlobBytes, Remote};
use oci_serve::file::blocking;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    DownloadProgress,
    pacer::Pacer,
    ranges::{CONNECTIONS, Ranges, is_worth_splitting},
    spare::{Pool, SpareConnections},
};
use crate::{fill::FillError, store::Store};

/// The connections go on this far past a range that is slow.
const MAX_RANGES_AHEAD: usize = 2 * CONNECTIONS;
/// How much of a range's file is read at a time.
const READ_BYTES: u64 = 256 << 10;

/// A blob upstream, with all that its connections share.
pub struct BlobSource {
    pub remote: Remote,
    pub digest: Digest,
    pub size: u64,
    pub pacer: Arc<Pacer>,
    pub store: Arc<Store>,
    pub spare: Arc<SpareConnections>,
    pub received_bytes: Counter,
}

pub struct ParallelReader {
    source: Arc<BlobSource>,
    /// Where in the blob the next chunk lies.
    position: u64,
    /// Where it began, and when.
    start: u64,
    started_at: Instant,
    /// This is absent while the next bytes are those of the first range in `ahead`.
    main: Option<BlobBytes>,
    /// This is absent until the blob is split.
    ranges: Option<Ranges>,
    /// These follow each other without a gap.
    ahead: VecDeque<RangeDownload>,
}

/// One range on its way into its file. Dropping this ends that.
struct RangeDownload {
    range: Range<u64>,
    progress: watch::Receiver<DownloadProgress>,
    task: AbortOnDropHandle<()>,
}

impl ParallelReader {
    pub async fn open(source: BlobSource, start: u64) -> Result<Self, FillError> {
        let main = source.rest_from(start).await?;
        Ok(Self {
            source: Arc::new(source),
            position: start,
            start,
            started_at: Instant::now(),
            main: Some(main),
            ranges: None,
            ahead: VecDeque::new(),
        })
    }

    /// The next bytes, or `None` after the last.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, FillError> {
        self.add_connections();
        let chunk = match self.chunk_of_range().await? {
            Some(chunk) => Some(chunk),
            None => self.chunk_of_main().await?,
        };
        self.position += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        Ok(chunk)
    }

    /// Has the next attempt do without ranges, if this one has used any.
    pub fn suspect_ranges(&self, cause: &oci_registry::Error) {
        if self.ranges.is_some() {
            self.source.spare.stop_ranges(self.source.registry(), cause);
        }
    }

    fn add_connections(&mut self) {
        let source = &self.source;
        let brought = self.position - self.start;
        let rest = source.size.saturating_sub(self.position);
        if self.ranges.is_none()
            && self.main.as_ref().is_some_and(BlobBytes::accepts_ranges)
            && is_worth_splitting(rest, brought, self.started_at.elapsed())
            && source.pacer.may_add_connections()
        {
            self.ranges = Some(Ranges::of(self.position..source.size));
        }
        let Some(ranges) = self.ranges else {
            return;
        };
        while self.connections() < CONNECTIONS && self.ahead.len() < MAX_RANGES_AHEAD {
            let last = self.ahead.back().map(|last| last.range.start);
            let Some(range) = ranges.after(last.unwrap_or(self.position)) else {
                return;
            };
            let Some(permit) = self.source.spare_connection() else {
                return;
            };
            let download = RangeDownload::start(self.source.clone(), range, permit);
            self.ahead.push_back(download);
        }
    }

    fn connections(&self) -> usize {
        let running = self.ahead.iter().filter(|range| !range.task.is_finished());
        running.count() + usize::from(self.main.is_some())
    }

    /// Gives `None` if the next bytes are left to the main connection.
    async fn chunk_of_range(&mut self) -> Result<Option<Bytes>, FillError> {
        while self.main.is_none()
            && let Some(next) = self.ahead.front_mut()
            && next.range.start <= self.position
        {
            if let Some(chunk) = next.chunk_at(self.position).await? {
                return Ok(Some(chunk));
            }
            self.ahead.pop_front();
        }
        Ok(None)
    }

    async fn chunk_of_main(&mut self) -> Result<Option<Bytes>, FillError> {
        let main = match &mut self.main {
            Some(main) => main,
            None if self.position == self.source.size => return Ok(None),
            None => self
                .main
                .insert(self.source.rest_from(self.position).await?),
        };
        let Some(mut chunk) = self.source.chunk(main).await? else {
            return Ok(None);
        };
        // The main connection ends where it reaches a range, unless that has brought nothing.
        while let Some(next) = self.ahead.front()
            && self.position + chunk.len() as u64 >= next.range.start
        {
            if next.progress.borrow().written > 0 {
                chunk.truncate((next.range.start - self.position) as usize);
                self.main = None;
                break;
            }
            self.ahead.pop_front();
        }
        Ok(Some(chunk))
    }
}

impl BlobSource {
    fn registry(&self) -> &str {
        self.remote.repo().registry()
    }

    async fn rest_from(&self, start: u64) -> Result<BlobBytes, oci_registry::Error> {
        let rest = start..self.size;
        self.remote.blob_bytes(&self.digest, self.size, rest).await
    }

    async fn chunk(&self, bytes: &mut BlobBytes) -> Result<Option<Bytes>, oci_registry::Error> {
        let chunk = self.pacer.chunk(bytes).await?;
        if let Some(chunk) = &chunk {
            self.received_bytes.inc_by(chunk.len() as u64);
        }
        Ok(chunk)
    }

    fn spare_connection(&self) -> Option<Permit> {
        if !self.pacer.may_add_connections() {
            return None;
        }
        let pool = if self.pacer.is_urgent() {
            Pool::Urgent
        } else {
            Pool::Background
        };
        self.spare.for_range(self.registry(), pool)
    }

    async fn write_range(
        &self,
        range: Range<u64>,
        progress: &watch::Sender<DownloadProgress>,
    ) -> Result<(), FillError> {
        let mut incoming = self.store.begin(range.end - range.start).await?;
        progress.send_modify(|progress| progress.file = Some(incoming.file()));
        let opening = self.remote.parallel_range(&self.digest, self.size, range);
        let mut bytes = opening.await?;
        while let Some(chunk) = self.chunk(&mut bytes).await? {
            incoming.write(chunk).await?;
            progress.send_modify(|progress| progress.written = incoming.length());
        }
        // The file loses its name here, and is read for as long as it is open.
        Ok(())
    }
}

impl RangeDownload {
    fn start(source: Arc<BlobSource>, range: Range<u64>, permit: Permit) -> Self {
        let (sender, progress) = watch::channel(DownloadProgress::default());
        let wanted = range.clone();
        let task = async move {
            if let Err(error) = source.write_range(wanted, &sender).await {
                source.spare.stop_ranges(source.registry(), &error);
            }
            drop(permit);
        };
        Self {
            range,
            progress,
            task: AbortOnDropHandle::new(tokio::spawn(task.in_current_span())),
        }
    }

    /// The bytes at this position of the blob. Gives `None` if the range ends there, or has failed
    /// there.
    async fn chunk_at(&mut self, position: u64) -> std::io::Result<Option<Bytes>> {
        let offset = position - self.range.start;
        let has_more = |progress: &DownloadProgress| progress.written > offset;
        let progress = match self.progress.wait_for(has_more).await {
            Ok(progress) => progress.clone(),
            Err(_) => return Ok(None),
        };
        let Some(file) = progress.file else {
            return Ok(None);
        };
        let mut chunk = vec![0; (progress.written - offset).min(READ_BYTES) as usize];
        blocking(move || {
            file.read_exact_at(&mut chunk, offset)?;
            Ok(Some(chunk.into()))
        })
        .await
    }
}
