//! Builds what the vm provider runs, under `target/tools/vm`: QEMU, and the guests' kernel and
//! disk. It needs no root.
//!
//! Both QEMU and the guest are Debian's packages, unpacked and never configured, so they are the
//! same on every machine.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use kuik_core::Digest;
use kuik_tests::{
    real::vm::{host_program, inputs},
    tools::{self, Source},
};

use crate::tools::{install, install_conda, quietly};

const DEBIAN_RELEASE: &str = "trixie";
const HOST_PACKAGES: &str = "qemu-system-x86,kmod,e2fsprogs";
const GUEST_PACKAGES: &str = "linux-image-cloud-amd64,containerd,conmon,runc,containernetworking-plugins,\
                              iptables,iproute2,conntrack,kmod,mount,util-linux,bash,coreutils,\
                              busybox-static,libc-bin,socat,tinyproxy-bin";
const CONDA_PACKAGES: [&str; 2] = ["kubernetes-node=1.34.3", "coredns=1.8.4"];
/// The files of `tests/guest` that go to `/etc/node`.
const SETTINGS: [&str; 4] = [
    "kubelet.yaml",
    "bridge.conflist",
    "Corefile",
    "tinyproxy.conf",
];
const DISK_BYTES: u64 = 8 << 30;

/// A statically linked busybox, which is the only program in the images that scenarios run.
pub fn busybox() -> Result<PathBuf> {
    Ok(debian_tree("busybox", "busybox-static")?.join("usr/bin/busybox"))
}

/// Builds QEMU's tree, the kernel and the disk, unless they are there and made of the same inputs.
pub fn ensure() -> Result<()> {
    ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "the vm provider needs Linux on x86-64"
    );
    debian_tree("host", HOST_PACKAGES)?;
    let tree = debian_tree("guest", GUEST_PACKAGES)?;

    let sources = kuik_tests::workspace().join("tests/guest");
    let mut recipe = format!("{GUEST_PACKAGES} {CONDA_PACKAGES:?}");
    for name in SETTINGS.into_iter().chain(["init"]) {
        recipe += &fs::read_to_string(sources.join(name))?;
    }
    once("disk", &recipe, || {
        eprintln!("Building the guests' disk");
        complete(&tree, &sources)?;
        let disk = inputs().join("disk");
        fs::File::create(&disk)?.set_len(DISK_BYTES)?;
        let mut mkfs = host_program("usr/sbin/mke2fs");
        mkfs.env("MKE2FS_CONFIG", inputs().join("host/etc/mke2fs.conf"));
        quietly(
            mkfs.args(["-q", "-F", "-t", "ext4", "-d"])
                .arg(&tree)
                .arg(disk),
        )
    })
}

/// Runs `build` unless it has succeeded for the same `recipe`.
fn once(name: &str, recipe: &str, build: impl FnOnce() -> Result<()>) -> Result<()> {
    let stamp = inputs().join(format!("{name}.recipe"));
    let digest = Digest::of(format!("{DEBIAN_RELEASE} {recipe}")).to_string();
    if fs::read_to_string(&stamp).is_ok_and(|built| built == digest) {
        return Ok(());
    }
    fs::create_dir_all(inputs())?;
    // A build that is cut short must not pass for one of the old recipe.
    fs::write(&stamp, "")?;
    build()?;
    Ok(fs::write(stamp, digest)?)
}

/// Unpacks Debian packages with all that they depend on.
fn debian_tree(name: &str, packages: &str) -> Result<PathBuf> {
    let tree = inputs().join(name);
    once(name, packages, || {
        install(&[("mmdebstrap", Source::Debian(&["mmdebstrap"]))])?;
        eprintln!("Unpacking {packages} from Debian");
        if tree.exists() {
            fs::remove_dir_all(&tree)?;
        }
        // No package's script is run, so this mode cannot touch the machine, even as root.
        let mut command = Command::new(tools::find("mmdebstrap")?);
        command.args([
            "--variant=extract",
            "--mode=chrootless",
            "--skip=check/chrootless",
        ]);
        quietly(
            command
                .arg(format!("--include={packages}"))
                .arg(DEBIAN_RELEASE)
                .arg(&tree),
        )
    })?;
    Ok(tree)
}

/// Turns unpacked packages into a system that boots as a node.
fn complete(tree: &Path, sources: &Path) -> Result<()> {
    add_links_and_directories(tree)?;
    prepare_kernel(tree)?;
    add_node_programs(tree)?;
    fs::copy(sources.join("init"), tree.join("init"))?;
    for name in SETTINGS {
        fs::copy(sources.join(name), tree.join("etc/node").join(name))?;
    }
    Ok(())
}

/// Adds what the packages' own scripts would have.
fn add_links_and_directories(tree: &Path) -> Result<()> {
    let link = |target: &str, name: String| {
        let path = tree.join(name);
        if path.symlink_metadata().is_ok() {
            Ok(())
        } else {
            symlink(target, path)
        }
    };
    for family in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            link("xtables-nft-multi", format!("usr/sbin/{family}{suffix}"))?;
        }
    }
    for program in ["sh", "sed", "grep", "awk", "ps", "find", "tar", "pidof"] {
        link("busybox", format!("usr/bin/{program}"))?;
    }
    for directory in ["bin", "sbin", "lib", "lib64"] {
        link(&format!("usr/{directory}"), directory.into())?;
    }
    for directory in [
        "dev",
        "proc",
        "sys",
        "run",
        "tmp",
        "etc/node",
        "usr/local/bin",
    ] {
        fs::create_dir_all(tree.join(directory))?;
    }

    Ok(())
}

/// Indexes the kernel's modules, and copies the kernel to where QEMU loads it from.
fn prepare_kernel(tree: &Path) -> Result<()> {
    let mut kernels = fs::read_dir(tree.join("usr/lib/modules"))?;
    let kernel = kernels.next().context("the guest has no kernel")?;
    let version = kernel?.file_name();
    quietly(
        host_program("usr/sbin/depmod")
            .arg("--basedir")
            .arg(tree)
            .arg(&version),
    )?;
    fs::copy(
        tree.join(format!("boot/vmlinuz-{}", version.display())),
        inputs().join("kernel"),
    )?;

    Ok(())
}

fn add_node_programs(tree: &Path) -> Result<()> {
    // These get a prefix of their own, so that no kubelet is ever linked among the tools of this
    // machine.
    let conda = inputs().join("conda");
    install_conda(&conda, &CONDA_PACKAGES.into())?;
    for program in ["kubelet", "kube-proxy", "coredns"] {
        fs::copy(
            conda.join("bin").join(program),
            tree.join("usr/local/bin").join(program),
        )?;
    }
    Ok(())
}
