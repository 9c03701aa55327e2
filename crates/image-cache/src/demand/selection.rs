//! Which images of a pod the cache takes on.

use cache_client::route::{Labels, Scope, Settings};
use controller_kit::{
    Process,
    watch::{Cache, Key},
};
use image_usage::{
    images::{self, Slot},
    pods::Pod,
};
use k8s_openapi::api::core::v1::Namespace;
use kuik_core::{
    ImageRef, Repo,
    rewrite::{POLICY_LABEL, Proxy},
};

/// The labels of each namespace.
pub type Namespaces = Cache<Labels>;

/// The flags and the namespace labels that decide which images are cached.
pub struct Rules {
    pub settings: Settings,
    pub proxy: Proxy,
    pub namespaces: Namespaces,
}

/// An image of a pod that is cached.
pub struct Selected<'a> {
    pub slot: Slot<'a>,
    /// The image as the pod's author wrote it.
    pub written: String,
    pub image: ImageRef,
    /// Whether the pod already pulls it through the proxy.
    pub is_proxied: bool,
    pub scope: Scope,
}

/// The repositories that these containers pull through the proxy.
pub fn proxied_repos(containers: &[Selected]) -> Vec<Repo> {
    containers
        .iter()
        .filter(|selected| selected.is_proxied)
        .map(|selected| selected.image.repo().clone())
        .collect()
}

/// Follows the namespaces' labels.
pub fn watch_namespaces(process: &Process, namespaces: &Namespaces) {
    namespaces.watch_metadata::<Namespace>(process, |metadata| {
        Some(metadata.labels.unwrap_or_default())
    });
}

/// Calls `listener` when a namespace has opted out of the cache or back in, which changes what its
/// pods select.
pub fn on_opt_out(namespaces: &Namespaces, listener: impl Fn() + Send + Sync + 'static) {
    namespaces.on_change(move |_, old, new| {
        let policy = |labels: Option<&Labels>| labels?.get(POLICY_LABEL).cloned();
        if new.is_some() && policy(old) != policy(new) {
            listener();
        }
    });
}

impl Rules {
    pub fn new(settings: Settings, namespaces: Namespaces) -> Self {
        Self {
            proxy: settings.proxy(),
            settings,
            namespaces,
        }
    }

    pub fn pod_scope(&self, namespace: &str, pod: &Pod) -> Scope {
        let labels = self.namespaces.get(&Key::global(namespace));
        self.settings.pod_scope(namespace, labels.as_deref(), pod)
    }

    /// A registry on the loopback is reached only if `--insecure-registries` names it.
    pub fn can_reach(&self, repo: &Repo) -> bool {
        self.settings.can_reach(repo)
    }

    /// The images that are cached. One that already points at the proxy is, whatever
    /// the filters say now, since it could not start otherwise.
    ///
    /// A rewritten name without its annotation can stand for two repositories. `is_repo_in_demand`
    /// then tells which of them is meant.
    pub fn select<'a>(
        &self,
        namespace: &str,
        pod: &'a Pod,
        is_repo_in_demand: impl Fn(&ImageRef) -> bool,
    ) -> Vec<Selected<'a>> {
        let pod_scope = self.pod_scope(namespace, pod);
        let original = |image: &str, annotation: Option<&str>| {
            self.proxy.original(image, annotation, &is_repo_in_demand)
        };
        let mut selected = Vec::new();
        for named in images::named_by_with(pod, original) {
            let Ok(image) = named.written.parse::<ImageRef>() else {
                continue;
            };
            let pull_policy = named.slot.pull_policy;
            let scope =
                self.settings
                    .container_scope(&pod_scope, &named.written, &image, pull_policy);
            let is_proxied = self.proxy.strip(named.slot.image).is_some();
            let is_ignored = matches!(scope, Scope::Ignored(_));
            if (is_proxied || !is_ignored) && self.can_reach(image.repo()) {
                selected.push(Selected {
                    slot: named.slot,
                    written: named.written,
                    image,
                    is_proxied,
                    scope,
                });
            }
        }
        selected
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn selects(namespace: &str, image: &str) -> bool {
        let settings = Settings {
            ignore_images: vec![":dev$".parse().unwrap()],
            ..Settings::default()
        };
        let pod = serde_json::from_value(
            json!({"spec": {"containers": [{"name": "c", "image": image}]}}),
        )
        .unwrap();
        !Rules::new(settings, Namespaces::default())
            .select(namespace, &pod, |_| false)
            .is_empty()
    }

    #[test]
    fn what_is_left_alone_is_not_selected() {
        assert!(selects("shop", "nginx"));
        assert!(!selects("shop", "nginx:dev"));
        assert!(!selects("kube-system", "nginx"));
        assert!(!selects("shop", "Not An Image"));
    }

    #[test]
    fn a_proxied_name_is_selected_despite_the_filters_unless_its_registry_is_out_of_reach() {
        assert!(selects("shop", "localhost:7439/shop/web:dev"));
        assert!(!selects("shop", "localhost:7439/localhost-5001/app:1"));
    }
}
