//! A TCP relay that is shaped like the way to a real registry: a round trip of 40 ms, a rate for each
//! connection, and eight times that for all together.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{Power, sandbox::Sandbox};

const ROUND_TRIP: Duration = Duration::from_millis(40);
const CONNECTIONS_AT_FULL_RATE: u64 = 8;
/// A connection's bytes are passed on in this many chunks a second.
const CHUNKS_PER_SECOND: u64 = 100;
/// A timer fires late. A connection may make up for this much of that.
const CREDIT: Duration = Duration::from_millis(10);

/// A running link.
pub struct Link {
    /// Where it listens.
    pub host: String,
    shape: Arc<Shape>,
    _server: AbortOnDropHandle<()>,
}

struct Shape {
    /// The bytes a second of one connection.
    rate: AtomicU64,
    total: Mutex<Budget>,
    power: watch::Sender<Power>,
    delivered: AtomicU64,
}

/// When the bytes so far are paid for.
struct Budget(Instant);

impl Budget {
    fn pay(&mut self, bytes: usize, rate: u64) -> Instant {
        let start = self.0.max(Instant::now() - CREDIT);
        self.0 = start + Duration::from_secs_f64(bytes as f64 / rate as f64);
        self.0
    }
}

impl Link {
    /// A link to the server at `behind`, with `rate` bytes a second for each connection.
    pub fn to(sandbox: &Sandbox, behind: &str, rate: u64) -> Result<Self> {
        let host = sandbox.address()?;
        let listener = controller_kit::server::bind(host.parse()?)?;
        let shape = Arc::new(Shape {
            rate: rate.into(),
            total: Mutex::new(Budget(Instant::now())),
            power: watch::Sender::new(Power::On),
            delivered: AtomicU64::new(0),
        });
        let behind = behind.to_owned();
        let own = shape.clone();
        let server = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(own.clone().relay(client, behind.clone()));
            }
        });
        Ok(Self {
            host,
            shape,
            _server: AbortOnDropHandle::new(server),
        })
    }

    /// Gives each connection this many bytes a second from now on.
    pub fn set_rate(&self, rate: u64) {
        self.shape.rate.store(rate, Relaxed);
    }

    /// While it is off, it accepts connections and passes nothing on.
    pub fn switch(&self, power: Power) {
        self.shape.power.send_replace(power);
    }

    /// How many bytes it has passed on, in both directions.
    pub fn delivered_bytes(&self) -> u64 {
        self.shape.delivered.load(Relaxed)
    }
}

impl Shape {
    async fn relay(self: Arc<Self>, client: TcpStream, behind: String) -> io::Result<()> {
        // This stands for TCP's handshake.
        sleep(ROUND_TRIP).await;
        let server = TcpStream::connect(behind).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (from_client, to_client) = client.into_split();
        let (from_server, to_server) = server.into_split();
        tokio::select! {
            outcome = self.carry(from_client, to_server) => outcome,
            outcome = self.carry(from_server, to_client) => outcome,
        }
    }

    /// Passes one direction on, at its rate and half a round trip late.
    async fn carry(&self, mut from: OwnedReadHalf, mut to: OwnedWriteHalf) -> io::Result<()> {
        let (sender, mut in_flight) = mpsc::channel(16);
        let send = async move {
            let mut own = Budget(Instant::now());
            loop {
                let rate = self.rate.load(Relaxed);
                let mut chunk = Vec::with_capacity((rate / CHUNKS_PER_SECOND) as usize);
                if from.read_buf(&mut chunk).await? == 0 {
                    return io::Result::Ok(());
                }
                let mut power = self.power.subscribe();
                // This cannot fail, since the sender is our own.
                let _ = power.wait_for(|power| *power == Power::On).await;
                let total_rate = rate * CONNECTIONS_AT_FULL_RATE;
                let shared = self.total.lock().pay(chunk.len(), total_rate);
                sleep_until(own.pay(chunk.len(), rate).max(shared)).await;
                let arrival = Instant::now() + ROUND_TRIP / 2;
                let sending = sender.send((arrival, chunk));
                sending.await.map_err(io::Error::other)?;
            }
        };
        let deliver = async {
            while let Some((arrival, chunk)) = in_flight.recv().await {
                sleep_until(arrival).await;
                to.write_all(&chunk).await?;
                self.delivered.fetch_add(chunk.len() as u64, Relaxed);
            }
            Ok(())
        };
        tokio::try_join!(send, deliver).map(drop)
    }
}
