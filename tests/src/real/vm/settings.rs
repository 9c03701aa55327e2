//! The files of a guest that differ from one run to the next.

use std::{fs, io};

use bytes::Bytes;

use super::as_guests_know;
use crate::{control_plane::ControlPlane, image};

/// containerd 2 pulls a layer in ranges of this size. It is small, as the scenarios' layers are.
const CHUNK_BYTES: usize = 256 << 10;

/// The second node is set up as those of EKS, kind and Talos are.
pub fn discards_layers(node: &str) -> bool {
    node == super::NODES[1]
}

/// A tar archive of them, which the guest unpacks at its root.
pub fn archive(plane: &ControlPlane, node: &str, sandbox_image: &str) -> io::Result<Bytes> {
    let kubeconfig = |token: &str| as_guests_know(&plane.kubeconfig(token, "default").to_string());
    let discards_layers = discards_layers(node);
    // containerd 2 does not carry every setting over from a file of version 2, so each has its own.
    let containerd_1 = format!(
        "version = 2\n\
         [plugins.\"io.containerd.grpc.v1.cri\"]\n\
         sandbox_image = \"{sandbox_image}\"\n\
         cni.bin_dir = \"/usr/lib/cni\"\n\
         containerd.discard_unpacked_layers = {discards_layers}\n\
         registry.config_path = \"/etc/containerd/certs.d\"\n"
    );
    let containerd_2 = format!(
        "version = 3\n\
         [plugins.\"io.containerd.cri.v1.images\"]\n\
         pinned_images.sandbox = \"{sandbox_image}\"\n\
         discard_unpacked_layers = {discards_layers}\n\
         registry.config_path = \"/etc/containerd/certs.d\"\n\
         concurrent_layer_fetch_buffer = {CHUNK_BYTES}\n\
         [plugins.\"io.containerd.transfer.v1.local\"]\n\
         concurrent_layer_fetch_buffer = {CHUNK_BYTES}\n\
         [plugins.\"io.containerd.cri.v1.runtime\"]\n\
         cni.bin_dir = \"/usr/lib/cni\"\n"
    );
    let crio = format!(
        "[crio.runtime]\n\
         cgroup_manager = \"cgroupfs\"\n\
         default_runtime = \"runc\"\n\
         runtimes.runc.monitor_cgroup = \"pod\"\n\
         [crio.image]\n\
         pause_image = \"{sandbox_image}\"\n\
         pause_command = \"\"\n\
         auto_reload_registries = true\n\
         [crio.network]\n\
         plugin_dirs = [\"/usr/lib/cni\"]\n"
    );
    let mut files: Vec<(String, Vec<u8>)> = [
        (
            "etc/node/kubelet.kubeconfig",
            kubeconfig(&plane.node_token(node)),
        ),
        ("etc/node/admin.kubeconfig", kubeconfig(&plane.token)),
        ("etc/node/containerd-1.toml", containerd_1),
        ("etc/node/containerd-2.toml", containerd_2),
        ("etc/node/crio.conf", crio),
    ]
    .map(|(path, content)| (path.into(), content.into()))
    .into();
    // These come before Debian's on the guest's PATH.
    for program in fs::read_dir(super::runtime_directory())? {
        let program = program?;
        let path = format!("usr/local/bin/{}", program.file_name().display());
        files.push((path, fs::read(program.path())?));
    }

    let files: Vec<_> = files
        .iter()
        .map(|(path, content)| (path.as_str(), content.as_slice()))
        .collect();
    Ok(image::archive(&files, 0o700))
}
