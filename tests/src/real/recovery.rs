//! [`crate::recovery`] on real nodes. The cache's volume is all that the new cluster has of the old.

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use kuik_core::rewrite::{DEFAULT_PROXY_PORT, Proxy};

use super::{Machines, Real};
use crate::{
    Cluster, Power,
    front::{Auth, Fault, Front},
    recovery::{self, Lost, PrivateRegistry},
    situations::SECRET_PASSWORD,
    story::Narrator,
};

/// Where the first node has the cache's volume.
pub(super) const VOLUME: &str = "/data/store";

/// What is left of a cluster.
pub struct Remains {
    lost: Lost,
    /// A tar archive of the cache's volume.
    volume: Bytes,
}

/// Runs the workloads on a cluster with kuik, and then takes every registry but kuik's own down.
pub async fn before_the_loss<M: Machines>(
    real: &Real<M>,
    narrator: &impl Narrator,
) -> Result<Remains> {
    narrator.step("Run a public, a private and a signed image, and retain a fourth");
    let private = PrivateRegistry {
        host: &real.hosts.by_secret,
        password: SECRET_PASSWORD,
    };
    let lost = recovery::prepare(real, &real.upstream, private).await?;
    real.switch_upstream(Power::Off).await?;
    real.private.by_secret.require(Auth::Open);

    let archive = format!("tar -c -C {VOLUME} . | base64 -w0");
    let volume = real.machines.shell(&real.nodes[0], &archive).await?;
    Ok(Remains {
        lost,
        volume: BASE64_STANDARD.decode(volume)?.into(),
    })
}

/// Gives a new cluster the volume, installs kuik, and applies the workloads.
pub async fn after_the_loss<M: Machines>(
    real: &mut Real<M>,
    remains: Remains,
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step("Install kuik on the old volume, with every other registry down");
    let Remains { lost, volume } = remains;
    let server = Front::stand_in(&real.api().sandbox)?;
    server.when(move |_| Fault::reply(volume.clone()));
    let host = real.machines.expose(&server.host)?;
    let unpack = format!("busybox wget -q -O - http://{host}/ | tar -x -C {VOLUME}");
    real.machines.shell(&real.nodes[0], &unpack).await?;
    real.install().await?;
    lost.recover(real, DEFAULT_PROXY_PORT, narrator).await?;

    narrator.step("Read the signature on a node");
    let name = Proxy::new(DEFAULT_PROXY_PORT).rewrite(&lost.used[2].image);
    let name = name.context("it has no proxy's name")?;
    let repository = name.trim_end_matches(":1").replacen('/', "/v2/", 1);
    let read = format!(
        "busybox wget -q -O - http://{repository}/manifests/{}",
        lost.signature_tag()
    );
    let signature = real.machines.shell(&real.nodes[1], &read).await?;
    ensure!(signature.contains("cosign"), "{signature}");
    Ok(())
}
