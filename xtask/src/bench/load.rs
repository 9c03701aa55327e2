//! Loads a server with wrk, or with crane.

use std::fmt;

use anyhow::{Context, Error, Result, ensure};
use bytesize::ByteSize;
use kuik_core::Digest;
use kuik_tests::{
    image::{Image, MANIFEST, noise},
    sandbox::Sandbox,
};

use super::{
    meter::{self, Measured, Server},
    row::Row,
};

/// The image whose files are asked for. It has a small layer and a large one.
pub fn served_image() -> Image {
    Image::with_layers(vec![noise("small", 64 << 10), noise("large", 64 << 20)])
}

#[derive(Clone, Copy, PartialEq)]
pub enum File {
    Manifest,
    SmallBlob,
    LargeBlob,
}

/// One file of [`served_image`], which each of so many connections asks for over and over.
#[derive(Clone, Copy)]
pub struct Load {
    pub file: File,
    pub connections: u32,
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.file {
            File::Manifest => "manifests",
            File::SmallBlob => "64 KiB blobs",
            File::LargeBlob => "64 MiB blobs",
        };
        write!(f, "{what}, {} connections", self.connections)
    }
}

impl Load {
    pub const SMALL_BLOBS: Self = Self {
        file: File::SmallBlob,
        connections: 64,
    };
    pub const LARGE_BLOBS: Self = Self {
        file: File::LargeBlob,
        connections: 16,
    };

    pub const fn manifests(connections: u32) -> Self {
        Self {
            file: File::Manifest,
            connections,
        }
    }

    pub fn digest(self, image: &Image) -> Digest {
        match self.file {
            File::Manifest => image.digest.clone(),
            File::SmallBlob => Digest::of(&image.layers[0]),
            File::LargeBlob => Digest::of(&image.layers[1]),
        }
    }

    /// The file's path below its repository.
    pub fn path(self, image: &Image) -> String {
        match self.file {
            // containerd gets a manifest by its digest, once a HEAD has told it what the tag is.
            File::Manifest => format!("manifests/{}", self.digest(image)),
            File::SmallBlob | File::LargeBlob => format!("blobs/{}", self.digest(image)),
        }
    }

    /// Loads each URL in turn, and measures the server behind it.
    pub async fn measure<const N: usize>(
        self,
        sandbox: &Sandbox,
        sides: [(&str, &Server); N],
    ) -> Result<[Measured; N]> {
        meter::in_turns(sides, async |url| self.rate(sandbox, url).await).await
    }

    /// The row of `ours`, which must reach `ratio` times `peer`. Each comes with its name.
    pub fn row(self, ours: (&str, Measured), peer: (&str, Measured), ratio: f64) -> Row {
        let (our_name, ours) = ours;
        let (peer_name, peer) = peer;
        let unit = if self.file == File::LargeBlob {
            "MB/s"
        } else {
            "1/s"
        };
        Row::at_least_with_costs(
            &format!("{our_name}: {self}, beside {peer_name}"),
            ours,
            peer,
            unit,
            ratio,
        )
    }

    /// Runs wrk for three seconds. Of a large file the bytes are counted, and otherwise the
    /// requests.
    async fn rate(self, sandbox: &Sandbox, url: &str) -> Result<f64> {
        let connections = format!("--connections={}", self.connections);
        let accept = format!("--header=Accept: {MANIFEST}");
        let url = url.replacen("localhost", "127.0.0.1", 1);
        let args = [
            "--threads=2",
            &connections,
            "--duration=3s",
            "--timeout=60s",
            &accept,
            &url,
        ];
        let report = sandbox.run("wrk", &args).await?;
        ensure!(
            !report.contains("Non-2xx") && !report.contains("Socket errors"),
            "{report}"
        );

        let field = |name| {
            let value = report.lines().find_map(|line| line.strip_prefix(name));
            value.map(str::trim).context("wrk has changed its report")
        };
        if self.file != File::LargeBlob {
            return Ok(field("Requests/sec:")?.parse()?);
        }
        // wrk writes GB for what is a GiB.
        let size = field("Transfer/sec:")?.replace('B', "iB");
        let size: ByteSize = size.parse().map_err(Error::msg)?;
        Ok(size.as_u64() as f64 / 1e6)
    }
}

/// Pulls a whole image, and checks its digests as a runtime does.
pub async fn crane_pull(sandbox: &Sandbox, image: &str) -> Result<()> {
    // The layout is in memory, so that the disk is not what is measured. It is no tarball, because
    // crane 0.21 hangs on one of more than four layers.
    let layout = tempfile::tempdir_in("/dev/shm")?;
    let path = layout.path().to_string_lossy();
    let args = ["pull", "--insecure", "--format=oci", image, &path];
    sandbox.run("crane", &args).await.map(drop)
}
