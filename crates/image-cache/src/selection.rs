//! Which pods and images the cache takes on.

use controller_kit::pods::{Container, Pod, PullPolicy};
use kuik_core::pattern::Pattern;
use kuik_core::{
    ImageRef, Repo, is_loopback_host,
    rewrite::{ContainerKind, POLICY_LABEL, Proxy},
};

pub struct Rules {
    pub proxy: Proxy,
    pub own_namespace: String,
    pub insecure_registries: Vec<String>,
    pub ignore: Vec<Pattern>,
    pub accept: Vec<Pattern>,
    pub ignore_always: bool,
    /// Off in mirror mode.
    pub rewrite: bool,
}

/// A container whose image is cached.
pub struct Selected<'a> {
    pub kind: ContainerKind,
    pub index: usize,
    pub container: &'a Container,
    /// The image as the pod's author wrote it.
    pub written: String,
    pub image: ImageRef,
    /// Whether the container already pulls through the proxy.
    pub proxied: bool,
}

impl Rules {
    /// Rules without filters.
    pub fn new(proxy_port: u16, own_namespace: &str, insecure_registries: &[String]) -> Self {
        Self {
            proxy: Proxy::new(proxy_port),
            own_namespace: own_namespace.into(),
            insecure_registries: insecure_registries.into(),
            ignore: Vec::new(),
            accept: Vec::new(),
            ignore_always: false,
            rewrite: true,
        }
    }

    pub fn covers(&self, namespace: &str, pod: &Pod) -> bool {
        namespace != "kube-system"
            && namespace != self.own_namespace
            && pod.label(POLICY_LABEL) != Some("ignore")
            // The kubelet runs a static pod from its own file, whatever the API's copy says.
            && pod.annotation("kubernetes.io/config.mirror").is_none()
    }

    /// A loopback registry is another one on every machine, so the cache cannot stand in for it.
    pub fn can_reach(&self, repo: &Repo) -> bool {
        !is_loopback_host(repo.registry())
            || self.insecure_registries.iter().any(|listed| listed.eq_ignore_ascii_case(repo.registry()))
    }

    /// The containers whose images are cached. One that already points at the proxy is, whatever the filters say
    /// now, since it could not start otherwise.
    pub fn select<'a>(&self, namespace: &str, pod: &'a Pod, is_known: impl Fn(&ImageRef) -> bool) -> Vec<Selected<'a>> {
        let covered = self.covers(namespace, pod);
        let select = |(kind, index, container): (ContainerKind, usize, &'a Container)| {
            let proxied = self.proxy.strip(&container.image).is_some();
            let annotation = pod.annotation(&kind.original_key(&container.name));
            let written = self.proxy.original(&container.image, annotation, &is_known);
            let image: ImageRef = written.parse().ok()?;
            let wanted = proxied || (covered && self.admits(&written, container.image_pull_policy));
            (wanted && self.can_reach(image.repo())).then_some(Selected {
                kind,
                index,
                container,
                written,
                image,
                proxied,
            })
        };
        pod.spec.containers().filter_map(select).collect()
    }

    fn admits(&self, written: &str, policy: PullPolicy) -> bool {
        policy != PullPolicy::Never
            && !(policy == PullPolicy::Always && self.ignore_always)
            && !self.ignore.iter().any(|pattern| pattern.is_match(written))
            && (self.accept.is_empty() || self.accept.iter().any(|pattern| pattern.is_match(written)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rules() -> Rules {
        Rules::new(7439, "kuik", &["localhost:5002".into()])
    }

    fn selects(rules: &Rules, namespace: &str, labels: Value, image: &str, policy: &str) -> bool {
        let spec = json!({"containers": [{"name": "c", "image": image, "imagePullPolicy": policy}]});
        let pod = serde_json::from_value(json!({"metadata": {"labels": labels}, "spec": spec})).unwrap();
        !rules.select(namespace, &pod, |_| false).is_empty()
    }

    #[test]
    fn some_pods_are_left_alone() {
        assert!(selects(&rules(), "shop", json!({}), "nginx", "Always"));
        assert!(!selects(&rules(), "kube-system", json!({}), "nginx", "Always"));
        assert!(!selects(&rules(), "kuik", json!({}), "nginx", "Always"));
        assert!(!selects(&rules(), "shop", json!({POLICY_LABEL: "ignore"}), "nginx", "Always"));
        assert!(!selects(&rules(), "shop", json!({}), "nginx", "Never"));
        assert!(!selects(&rules(), "shop", json!({}), "Not An Image", "Always"));
        assert!(!selects(&Rules { ignore_always: true, ..rules() }, "shop", json!({}), "nginx", "Always"));
    }

    #[test]
    fn a_loopback_registry_must_be_named() {
        assert!(!selects(&rules(), "shop", json!({}), "localhost:5001/app:1", ""));
        assert!(!selects(&rules(), "shop", json!({}), "localhost:7439/localhost-5001/app:1", ""));
        assert!(selects(&rules(), "shop", json!({}), "localhost:5002/app:1", ""));
    }

    #[test]
    fn ignore_comes_before_accept_and_both_see_the_image_as_written() {
        let pattern = |text| vec![str::parse(text).unwrap()];
        let rules = Rules { ignore: pattern(":dev$"), accept: pattern("^shop/"), ..rules() };
        let selected = |image| selects(&rules, "shop", json!({}), image, "");
        assert!(selected("shop/web:1") && !selected("shop/web:dev") && !selected("docker.io/shop/web:1"));
        assert!(selected("localhost:7439/shop/web:dev"), "it could not start otherwise");
    }
}
