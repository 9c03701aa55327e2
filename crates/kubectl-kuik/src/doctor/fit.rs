//! Judges how kuik fits a cluster. Nothing here does I/O.

use std::collections::BTreeSet;

use cache_client::route::Settings;
use kuik_core::text::some_of;

use super::{
    check::{Check, Topic},
    distribution::{Distribution, MirrorSupport},
    names,
    survey::Survey,
};
use crate::controllers::Controller;

/// `own_registry` is where kuik's images will come from, if the caller has said so. `settings` are
/// the cache's, or its defaults before it is installed.
pub fn judge(survey: &Survey, settings: &Settings, own_registry: Option<&str>) -> Vec<Check> {
    if survey.is_autopilot() {
        return vec![kubernetes(survey), autopilot(survey), network(survey)];
    }
    let mut checks = vec![kubernetes(survey), preset(survey)];
    checks.extend(runtimes(survey, settings));
    checks.push(mirror(survey, settings));
    checks.extend(windows(survey));
    checks.extend(virtual_nodes(survey));
    checks.push(network(survey));
    if !survey.is_installed(Controller::ImageCache) {
        checks.push(storage(survey));
    }
    checks.extend(names::judge(survey, settings));
    checks.push(own_images(survey, own_registry));
    checks
}

/// The first two numbers of a version such as `v1.34.3-eks-1`.
fn major_and_minor(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.trim_start_matches('v').split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

fn kubernetes(survey: &Survey) -> Check {
    const TOPIC: Topic = Topic("kubernetes");

    let version = &survey.version;
    if major_and_minor(version).is_some_and(|version| version < (1, 30)) {
        return TOPIC.warning(
            format!("{version} cannot prove a pod's node, so private images are not served"),
            "upgrade to 1.30, which peers need too",
        );
    }
    TOPIC.ok(version)
}

fn preset(survey: &Survey) -> Check {
    const TOPIC: Topic = Topic("preset");

    let Some(distribution) = Distribution::of(&survey.nodes) else {
        return TOPIC.ok("this cluster needs none");
    };
    let preset = distribution.preset;
    let advice = distribution.advice();
    if survey.installed_preset.as_deref() == Some(preset) {
        return TOPIC.ok(format!("{preset}, as installed"));
    }
    TOPIC.warning(
        format!("this cluster needs the preset {preset}"),
        format!("set global.preset={preset}, or add the component presets/{preset}; {advice}"),
    )
}

/// Autopilot refuses the host's network and its paths, which the proxy and the eraser's agents need.
fn autopilot(survey: &Survey) -> Check {
    const TOPIC: Topic = Topic("autopilot");

    let message =
        "this is GKE Autopilot, where only tag policy, the image failover and remote sync can run";
    let remedy = "set global.preset=gke, imageCache.enabled=false and nodeEraser.enabled=false, and cover \
                  your images with a mirror that the failover fills";
    if survey.is_installed(Controller::ImageCache) || survey.is_installed(Controller::NodeEraser) {
        TOPIC.problem(message, remedy)
    } else {
        TOPIC.warning(message, remedy)
    }
}

fn runtimes(survey: &Survey, settings: &Settings) -> Vec<Check> {
    const TOPIC: Topic = Topic("runtime");

    let nodes = survey.linux_nodes();
    let runtimes: BTreeSet<_> = nodes
        .map(|node| &node.info.container_runtime_version)
        .collect();
    if runtimes.is_empty() {
        return vec![TOPIC.problem(
            "there is no Linux node",
            "add one, since kuik runs on those",
        )];
    }
    let judge = |runtime: &String| {
        let (name, version) = runtime.split_once("://").unwrap_or((runtime, ""));
        let version = major_and_minor(version).unwrap_or_default();
        match name {
            "containerd" if version >= (2, 1) => TOPIC.warning(
                format!(
                    "{runtime} reads no list as its config_path, unless it pulls locally, as it does with \
                     discard_unpacked_layers or use_local_image_pull"
                ),
                "for the mirror only, set registry.config_path to one directory",
            ),
            "containerd" => TOPIC.ok(runtime),
            "cri-o" if version >= (1, 35) && !settings.has_mirror() => TOPIC.warning(
                format!("{runtime} does not pull from localhost over plain HTTP"),
                format!(
                    "turn the mirror on, which marks {} as insecure in registries.conf.d on each node",
                    settings.proxy().address()
                ),
            ),
            "cri-o" => TOPIC.ok(format!("{runtime}, which peers cannot be used with")),
            _ => TOPIC.warning(
                format!("{runtime} is not containerd"),
                "use rewriting, and neither the mirror nor peers",
            ),
        }
    };
    runtimes.into_iter().map(judge).collect()
}

/// Nothing in the API shows containerd's configuration, so this goes by the distribution. Once the
/// mirror is on, a pull on each node proves it.
fn mirror(survey: &Survey, settings: &Settings) -> Check {
    const TOPIC: Topic = Topic("mirror");
    const GAIN: &str = "imageCache.mirror=true starts even the first pod of an outage under its \
                        own name, spares it minutes of waiting for a registry that hangs, and \
                        caches images that only nodes can log in to";

    if settings.has_mirror() {
        return TOPIC.ok("it is on");
    }
    let do_all_run = |prefix: &str| {
        let mut nodes = survey.linux_nodes();
        nodes.all(|node| node.info.container_runtime_version.starts_with(prefix))
    };
    if !do_all_run("containerd://") {
        return TOPIC.ok(if do_all_run("cri-o://") {
            "it is off, and would work where CRI-O has auto_reload_registries: imageCache.mirror=true with \
             imageCache.mirrorSetup=cri-o starts even the first pod of an outage, if its image is public"
        } else {
            "it cannot be used here, so pods are moved after a failed pull"
        });
    }
    let distribution = Distribution::of(&survey.nodes);
    let condition = match distribution.map(|distribution| distribution.mirror) {
        Some(MirrorSupport::AsShipped) => "here".into(),
        Some(MirrorSupport::ByPlatform) => {
            format!(
                "once the nodes' settings name http://{}",
                settings.proxy().address()
            )
        }
        Some(MirrorSupport::WithConfigPath) | None => "where containerd has one config_path".into(),
    };
    TOPIC.ok(format!("it is off, and would work {condition}: {GAIN}"))
}

fn virtual_nodes(survey: &Survey) -> Option<Check> {
    let nodes = survey.nodes.iter().filter(|node| node.is_virtual());
    let names = some_of(nodes.map(|node| &node.name), 3);
    if names.is_empty() {
        return None;
    }
    Some(Topic("virtual nodes").warning(
        format!("Fargate and virtual nodes get no proxy, so the cache does not protect their pods: {names}"),
        "cover those pods with the image failover",
    ))
}

fn windows(survey: &Survey) -> Option<Check> {
    let nodes = survey.nodes.iter().filter(|node| node.is_windows());
    let names: Vec<_> = nodes.map(|node| &node.name).collect();
    if names.is_empty() {
        return None;
    }
    Some(Topic("windows").warning(
        format!("Windows nodes get no proxy: {}", some_of(names, 3)),
        "give their pods spec.os or a node selector, so that they are never rewritten, and \
         cover them with the image failover",
    ))
}

fn network(survey: &Survey) -> Check {
    const TOPIC: Topic = Topic("network");

    match survey.service_addresses.first() {
        None => TOPIC.unknown(
            "the Service default/kubernetes has no address, which would show the IP family",
            "check that pods can reach the API server",
        ),
        Some(address) if address.contains(':') => TOPIC.warning(
            "Services have IPv6 addresses, and the cache pulls from its own pod",
            "check that pods, and not only nodes, reach registries that have IPv4 alone",
        ),
        Some(_) => TOPIC.ok("Services have IPv4 addresses"),
    }
}

fn storage(survey: &Survey) -> Check {
    const TOPIC: Topic = Topic("storage");

    match &survey.default_storage_class {
        Some(class) => TOPIC.ok(format!("the cache's volume will have the class {class}")),
        None if survey.has_free_volume => {
            TOPIC.ok("there is no default StorageClass, but a free volume without a class")
        }
        None => TOPIC.problem(
            "there is no default StorageClass, so the cache's claim would stay Pending",
            "set imageCache.store.storageClass, or keep the store on S3",
        ),
    }
}

fn own_images(survey: &Survey, named: Option<&str>) -> Check {
    const TOPIC: Topic = Topic("own images");

    let pods = &survey.pods;
    let own: Vec<&str> = match named {
        Some(registry) => vec![registry],
        None => pods.own_registries.iter().map(String::as_str).collect(),
    };
    if own.is_empty() {
        return TOPIC.warning(
            "it is not known where kuik's own images will come from",
            "pass --image-registry, to see that the cache does not share your workloads' outages",
        );
    }
    for registry in &own {
        if let Some(count) = pods.registries.get(*registry) {
            return TOPIC.warning(
                format!(
                    "{registry} has kuik's images and those of {count} pods, so in its outage a \
                     new node gets no proxy"
                ),
                "keep kuik's images on another registry, or put them into the nodes' disk image",
            );
        }
    }
    TOPIC.ok(format!("no workload pulls from {}", some_of(own, 3)))
}

#[cfg(test)]
mod tests {
    use super::{
        super::{check::Outcome, survey::Node},
        *,
    };

    fn sound() -> Survey {
        let mut node = Node::default();
        node.info.container_runtime_version = "containerd://1.7.27".into();
        let mut survey = Survey {
            version: "v1.34.3".into(),
            nodes: vec![node],
            service_addresses: vec!["10.96.0.1".into()],
            default_storage_class: Some("standard".into()),
            ..Survey::default()
        };
        survey.pods.registries.insert("docker.io".into(), 50);
        survey
    }

    /// What is not in order after a change, as `topic: message`.
    fn findings(change: impl FnOnce(&mut Survey)) -> Vec<String> {
        let mut survey = sound();
        change(&mut survey);
        let mut checks = judge(&survey, &Settings::default(), Some("own.example"));
        checks.retain(|check| check.outcome != Outcome::Ok);
        let line = |check: &Check| format!("{}: {}", check.topic, check.message);
        checks.iter().map(line).collect()
    }

    #[track_caller]
    fn assert_finds(expected: &str, change: impl FnOnce(&mut Survey)) {
        let found = findings(change);
        assert!(
            found.len() == 1 && found[0].starts_with(expected),
            "{found:?}"
        );
    }

    #[test]
    fn the_mirror_is_offered_only_where_it_can_work() {
        let advice = |change: fn(&mut Node)| {
            let mut survey = sound();
            change(&mut survey.nodes[0]);
            mirror(&survey, &Settings::default()).message
        };
        let on_aks = advice(|node| {
            node.labels = [("kubernetes.azure.com/cluster".into(), "a".into())].into();
        });
        assert!(
            on_aks.contains("would work here: imageCache.mirror=true"),
            "{on_aks}"
        );
        assert!(advice(|_| {}).contains("where containerd has one config_path"));
        let on_gke = advice(|node| node.info.kubelet_version = "v1.34.1-gke.1".into());
        let on_cri_o = advice(|node| node.info.container_runtime_version = "cri-o://1.34.0".into());
        let on_docker =
            advice(|node| node.info.container_runtime_version = "docker://28.1.0".into());
        assert!(
            on_gke.contains("settings name http://localhost:7439"),
            "{on_gke}"
        );
        assert!(on_cri_o.contains("auto_reload_registries"), "{on_cri_o}");
        assert!(on_docker.contains("cannot be used"), "{on_docker}");
    }

    #[test]
    fn each_misfit_is_the_only_finding_of_an_otherwise_sound_cluster() {
        assert_eq!(findings(|_| {}), [""; 0]);
        assert_finds("kubernetes: v1.29", |survey| {
            survey.version = "v1.29.9-eks-1".into();
        });
        assert_finds("preset: this cluster needs the preset kind", |survey| {
            survey.nodes[0].provider_id = "kind://docker/a/b".into();
        });
        for runtime in ["containerd://2.1.0", "cri-o://1.35.1", "docker://28.1.0"] {
            assert_finds(&format!("runtime: {runtime}"), |survey| {
                survey.nodes[0].info.container_runtime_version = runtime.into();
            });
        }
        assert_finds("autopilot: this is GKE Autopilot", |survey| {
            survey.nodes[0].name = "gk3-shop-pool-1".into();
            survey.nodes[0].info.kubelet_version = "v1.34.1-gke.1".into();
        });
        assert_finds("virtual nodes:", |survey| {
            survey.nodes.push(Node::default());
            survey.nodes[1].name = "fargate-1".into();
            survey.nodes[1].labels =
                [("eks.amazonaws.com/compute-type".into(), "fargate".into())].into();
        });
        assert_finds("windows:", |survey| {
            survey.nodes.push(Node::default());
            survey.nodes[1].info.operating_system = "windows".into();
        });
        assert_finds("network: Services have IPv6", |survey| {
            survey.service_addresses = vec!["fd00::1".into()];
        });
        assert_finds("storage:", |survey| survey.default_storage_class = None);
        assert_finds("operators: CloudNativePG", |survey| {
            survey.api_groups.insert("postgresql.cnpg.io".into());
            let owners = &mut survey.pods.custom_owners;
            owners.insert("Cluster.postgresql.cnpg.io".into());
        });
        assert_finds("operators: these kinds", |survey| {
            let owners = &mut survey.pods.custom_owners;
            owners.insert("Widget.example.com".into());
        });
        assert_finds("operators: policies of kyverno.io", |survey| {
            survey.api_groups.insert("kyverno.io".into());
        });
        assert_finds("own images: own.example has", |survey| {
            survey.pods.registries.insert("own.example".into(), 2);
        });
    }
}
