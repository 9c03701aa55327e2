//! Tells the distribution from what its nodes report.

use kuik_core::api::peer::KEEP_LAYERS;

use super::survey::Node;

pub struct Distribution {
    /// The value of `global.preset`, and the name of the component under `presets`.
    pub preset: &'static str,
    /// What the preset cannot do for the operator.
    advice: &'static str,
    /// Whether its containerd deletes each layer once that is unpacked, and can be told not to.
    discards_layers: bool,
    pub mirror: MirrorSupport,
    is_shown_by: fn(&Node) -> bool,
}

/// Whether a distribution's runtime reads the files that make the proxy its mirror.
#[derive(Clone, Copy)]
pub enum MirrorSupport {
    AsShipped,
    /// It does once containerd has been told of their directory.
    WithConfigPath,
    /// The platform's own settings name the proxy, and kuik writes no file.
    ByPlatform,
}

const ECR_ROLE: &str = "give kuik's ServiceAccounts a role that may pull from ECR";
const BY_ITS_CONFIGURATION: &str =
    "the mirror needs a containerd that reads its certs.d, which a registries.yaml turns on";

/// The first that any node shows is taken, so Bottlerocket stands before EKS.
static DISTRIBUTIONS: [Distribution; 10] = [
    Distribution {
        preset: "bottlerocket",
        advice: ECR_ROLE,
        discards_layers: false,
        mirror: MirrorSupport::ByPlatform,
        is_shown_by: |node| node.info.os_image.starts_with("Bottlerocket"),
    },
    Distribution {
        preset: "eks",
        advice: ECR_ROLE,
        discards_layers: true,
        mirror: MirrorSupport::WithConfigPath,
        is_shown_by: |node| node.info.kubelet_version.contains("-eks-"),
    },
    Distribution {
        preset: "gke",
        advice: "give kuik's ServiceAccounts the right to pull from Artifact Registry. Nodes keep no layers for peers",
        discards_layers: false,
        mirror: MirrorSupport::ByPlatform,
        is_shown_by: |node| node.info.kubelet_version.contains("-gke."),
    },
    Distribution {
        preset: "aks",
        advice: "give kuik's ServiceAccounts an identity that may pull from ACR",
        discards_layers: false,
        mirror: MirrorSupport::AsShipped,
        is_shown_by: |node| node.labels.contains_key("kubernetes.azure.com/cluster"),
    },
    Distribution {
        preset: "k3s",
        advice: BY_ITS_CONFIGURATION,
        discards_layers: false,
        mirror: MirrorSupport::WithConfigPath,
        is_shown_by: |node| node.info.kubelet_version.contains("+k3s"),
    },
    Distribution {
        preset: "rke2",
        advice: BY_ITS_CONFIGURATION,
        discards_layers: false,
        mirror: MirrorSupport::WithConfigPath,
        is_shown_by: |node| node.info.kubelet_version.contains("+rke2"),
    },
    Distribution {
        preset: "k0s",
        advice: "the mirror needs config_path in a drop-in of containerd, and the eraser needs \
                 manager.runtime.address",
        discards_layers: false,
        mirror: MirrorSupport::WithConfigPath,
        is_shown_by: |node| node.info.kubelet_version.contains("+k0s"),
    },
    Distribution {
        preset: "talos",
        advice: "containerd is set up in the machine's configuration",
        discards_layers: true,
        mirror: MirrorSupport::AsShipped,
        is_shown_by: |node| node.info.os_image.starts_with("Talos"),
    },
    Distribution {
        preset: "kind",
        advice: "the mirror needs config_path, in containerdConfigPatches",
        discards_layers: true,
        mirror: MirrorSupport::WithConfigPath,
        is_shown_by: |node| node.provider_id.starts_with("kind://"),
    },
    Distribution {
        preset: "openshift",
        advice: "peers cannot be used with CRI-O",
        discards_layers: false,
        mirror: MirrorSupport::AsShipped,
        is_shown_by: |node| node.labels.contains_key("node.openshift.io/os_id"),
    },
];

impl Distribution {
    pub fn advice(&self) -> String {
        if self.discards_layers {
            format!("{}. For peers, {KEEP_LAYERS}", self.advice)
        } else {
            self.advice.into()
        }
    }

    pub fn of(nodes: &[Node]) -> Option<&'static Self> {
        let mut distributions = DISTRIBUTIONS.iter();
        distributions.find(|distribution| nodes.iter().any(distribution.is_shown_by))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_is_known_by_what_its_nodes_report() {
        let cases = [
            (
                "v1.33.1-eks-b9364f6",
                "Bottlerocket OS 1.42.0",
                Some("bottlerocket"),
            ),
            ("v1.33.1-eks-b9364f6", "Amazon Linux 2023", Some("eks")),
            ("v1.33.2-gke.1240000", "Container-Optimized OS", Some("gke")),
            ("v1.33.1+k3s1", "Ubuntu", Some("k3s")),
            ("v1.33.1+rke2r1", "Ubuntu", Some("rke2")),
            ("v1.33.1+k0s", "Ubuntu", Some("k0s")),
            ("v1.33.1", "Talos (v1.10.4)", Some("talos")),
            ("v1.33.1", "Ubuntu", None),
        ];
        for (kubelet, system, expected) in cases {
            let mut node = Node::default();
            node.info.kubelet_version = kubelet.into();
            node.info.os_image = system.into();
            let found = Distribution::of(&[Node::default(), node]);
            assert_eq!(found.map(|found| found.preset), expected);
        }
    }
}
