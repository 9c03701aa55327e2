//! Gives up on a body that stalls, or that only drips.

use std::{io, time::Duration};

use bytes::Bytes;
use futures::{TryStreamExt, stream::BoxStream};
use tokio::time::{Instant, timeout};

/// The least rate at which a body must arrive.
#[derive(Clone, Copy)]
pub struct Pace {
    bytes: usize,
    within: Duration,
}

impl Pace {
    /// For a node that others can take over from.
    pub const WITH_FALLBACK: Self = Self {
        bytes: 2 << 20,
        within: Duration::from_secs(2),
    };
    /// For a source that is the last hope.
    pub const PATIENT: Self = Self {
        bytes: 256 << 10,
        within: Duration::from_secs(30),
    };
}

/// A body that must keep a pace. The time that its reader takes does not count against it.
pub struct Paced {
    chunks: BoxStream<'static, io::Result<Bytes>>,
    pace: Pace,
    /// What is left to bring, and the time for it.
    due: Pace,
}

impl Paced {
    pub fn new(chunks: BoxStream<'static, io::Result<Bytes>>, pace: Pace) -> Self {
        Self {
            chunks,
            pace,
            due: pace,
        }
    }

    /// The next bytes. The caller knows the size, so an end of the body is an error here.
    pub async fn chunk(&mut self) -> io::Result<Bytes> {
        let asked_at = Instant::now();
        let Ok(next) = timeout(self.due.within, self.chunks.try_next()).await else {
            return Err(io::Error::other("it is too slow"));
        };
        let chunk = next?.ok_or_else(|| io::Error::other("it has sent too little"))?;
        self.due = match self.due.bytes.checked_sub(chunk.len()) {
            Some(0) | None => self.pace,
            Some(bytes) => Pace {
                bytes,
                within: self.due.within.saturating_sub(asked_at.elapsed()),
            },
        };
        Ok(chunk)
    }
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};

    use super::*;

    /// How many of 100 chunks are taken, if each has `size` bytes and takes 300 ms.
    async fn taken(size: usize) -> usize {
        let chunks = stream::repeat(Bytes::from(vec![0; size])).then(async |chunk| {
            tokio::time::sleep(Duration::from_millis(300)).await;
            Ok(chunk)
        });
        let mut body = Paced::new(chunks.take(100).boxed(), Pace::WITH_FALLBACK);
        let mut count = 0;
        while body.chunk().await.is_ok() {
            count += 1;
        }
        count
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_that_drips_is_given_up_although_it_never_stalls() {
        assert_eq!(taken(1 << 20).await, 100);
        assert_eq!(taken(1 << 10).await, 6);
    }
}
