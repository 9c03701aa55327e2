//! Whether a node can spare the disk and the link for a pull that nobody has asked for.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, ensure};
use oci_serve::file::blocking;
use tokio::sync::Notify;

use super::LocalNode;
use crate::{
    demand::{Pods, Usage},
    peers::taint,
};

const DISK_PRESSURE_TAINT: &str = "node.kubernetes.io/disk-pressure";
/// containerd keeps a layer as it came, and unpacked at two or three times that size.
const DISK_BYTES_PER_IMAGE_BYTE: u64 = 4;

pub struct Headroom {
    pub local: Arc<LocalNode>,
    /// The pods of this node.
    pub pods: Pods,
    /// A directory on containerd's disk.
    pub content_dir: PathBuf,
    pub least_free_percent: u8,
}

impl Headroom {
    /// Fails with the reason if an image of `size` bytes is not to be pulled now.
    pub async fn check(&self, size: u64) -> anyhow::Result<()> {
        self.ensure_no_pod_pulls()?;
        let node = self.local.node().context("its Node is not known yet")?;
        ensure!(
            !taint::has(&node, DISK_PRESSURE_TAINT),
            "it is put off, because the node has disk pressure"
        );

        let directory = self.content_dir.clone();
        let disk = blocking(move || Ok(rustix::fs::statvfs(directory)?)).await;
        let disk = disk.context("cannot tell how full containerd's disk is")?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        let total = disk.f_blocks.saturating_mul(disk.f_frsize);
        let percent = self.least_free_percent;
        ensure!(
            leaves_free(size, free, total, percent),
            "it is put off, because it would leave less than {percent}% of the disk free"
        );
        Ok(())
    }

    pub fn ensure_no_pod_pulls(&self) -> anyhow::Result<()> {
        ensure!(
            !self.pods.values().iter().any(|pod| is_pulling(pod)),
            "it is put off while a pod of the node starts"
        );
        Ok(())
    }

    /// Notifies `changed` whenever a pod begins or ends a pull.
    pub fn notify_of_pulls(&self, changed: Arc<Notify>) {
        self.pods.on_change(move |_, old, new| {
            if old.is_some_and(is_pulling) != new.is_some_and(is_pulling) {
                changed.notify_one();
            }
        });
    }
}

fn is_pulling(pod: &Usage) -> bool {
    pod.is_new() && pod.images.iter().any(|used| used.is_being_pulled)
}

/// Whether `percent` of a disk is still free with an image of `size` bytes on it.
fn leaves_free(size: u64, free: u64, total: u64, percent: u8) -> bool {
    let needed = size.saturating_mul(DISK_BYTES_PER_IMAGE_BYTE);
    let least_free = total / 100 * u64::from(percent);
    free.checked_sub(needed)
        .is_some_and(|left| left >= least_free)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_needs_room_for_its_layers_and_for_their_content() {
        assert!(leaves_free(25, 300, 1000, 20));
        assert!(!leaves_free(26, 300, 1000, 20));
        assert!(!leaves_free(u64::MAX, 300, 1000, 0));
    }
}
