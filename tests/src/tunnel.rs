//! An HTTPS and SOCKS5 proxy that leads each of a few host names to a loopback server, and nothing anywhere
//! else.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{front::Front, sandbox::Sandbox};

const SOCKS_VERSION: u8 = 5;

/// A running proxy.
pub struct Tunnel {
    /// The value for `HTTPS_PROXY`.
    pub url: String,
    heads: Arc<Mutex<Vec<String>>>,
    _server: AbortOnDropHandle<()>,
}

impl Tunnel {
    /// Each route is a `host:port` with the front that plays it.
    pub fn start(sandbox: &Sandbox, routes: &[(&str, &Front)]) -> Result<Self> {
        let routes = routes
            .iter()
            .map(|(name, front)| (*name, front.host.as_str()));
        Self::to_hosts(sandbox, &Vec::from_iter(routes))
    }

    /// Each route is a `host:port` with the loopback address that plays it.
    pub fn to_hosts(sandbox: &Sandbox, routes: &[(&str, &str)]) -> Result<Self> {
        let address = sandbox.address()?;
        let listener = controller_kit::server::bind(address.parse()?)?;
        let routes: Arc<HashMap<_, _>> = Arc::new(
            routes
                .iter()
                .map(|(name, host)| (name.to_string(), host.to_string()))
                .collect(),
        );
        let heads = Arc::<Mutex<Vec<String>>>::default();
        let recorded = heads.clone();
        let server = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(connect(client, routes.clone(), recorded.clone()));
            }
        });
        Ok(Self {
            url: format!("http://{address}"),
            heads,
            _server: AbortOnDropHandle::new(server),
        })
    }

    /// The request line and headers of each request so far.
    pub fn requests(&self) -> Vec<String> {
        self.heads.lock().clone()
    }
}

async fn connect(
    client: TcpStream,
    routes: Arc<HashMap<String, String>>,
    heads: Arc<Mutex<Vec<String>>>,
) -> Result<()> {
    let mut client = BufReader::new(client);
    if client.fill_buf().await?.first() == Some(&SOCKS_VERSION) {
        return connect_by_socks(client, &routes).await;
    }
    let mut head = String::new();
    // The head ends with a line that is nothing but CRLF.
    while client.read_line(&mut head).await? > "\r\n".len() {}
    heads.lock().push(head.clone());
    let target = head
        .split(' ')
        .nth(1)
        .and_then(|name| routes.get(name))
        .context("no such route")?;
    let mut server = TcpStream::connect(target).await?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await?;
    Ok(())
}

/// Speaks RFC 1928 without a login, and takes only names as targets.
async fn connect_by_socks(
    mut client: BufReader<TcpStream>,
    routes: &HashMap<String, String>,
) -> Result<()> {
    let _version = client.read_u8().await?;
    let _methods = read_counted(&mut client).await?;
    client.write_all(&[SOCKS_VERSION, 0]).await?;

    let mut request = [0; 4];
    client.read_exact(&mut request).await?;
    ensure!(
        request == [SOCKS_VERSION, 1, 0, 3],
        "it must connect to a name"
    );
    let host = String::from_utf8(read_counted(&mut client).await?)?;
    let port = client.read_u16().await?;
    let target = routes
        .get(&format!("{host}:{port}"))
        .context("no such route")?;

    let mut server = TcpStream::connect(target).await?;
    client
        .write_all(&[SOCKS_VERSION, 0, 0, 1, 0, 0, 0, 0, 0, 0])
        .await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await?;
    Ok(())
}

/// Reads one byte, and then as many more as that says.
async fn read_counted(client: &mut BufReader<TcpStream>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}
