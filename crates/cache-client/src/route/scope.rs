//! How far the image cache may go with a container: cache its image, rescue it, rewrite it at
//! admission.

use std::collections::BTreeMap;

use derive_more::Display;
use image_usage::pods::{Pod, PullPolicy};
use k8s_openapi::{
    api::admissionregistration::v1::MutatingWebhookConfiguration,
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::core::{Selector, SelectorExt};
use kuik_core::{ImageRef, rewrite::POLICY_LABEL};

use super::Settings;

const KUBE_SYSTEM: &str = "kube-system";

/// The labels of an object.
pub type Labels = BTreeMap<String, String>;

/// How far the image cache may go with a container.
#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    /// Its image is cached, and it may be rewritten at admission.
    Routed,
    /// Its image is cached, and it is pointed at the proxy only after a failed pull.
    RescueOnly(Exclusion),
    /// Its image is cached, and it is never pointed at the proxy.
    CacheOnly(Exclusion),
    /// The cache leaves it alone.
    Ignored(Exclusion),
}

/// Why a container is not [`Scope::Routed`]. Its `Display` is a clause for people.
#[derive(Clone, Debug, PartialEq, Display)]
#[expect(
    missing_docs,
    reason = "the text of each variant stands in its Display"
)]
pub enum Exclusion {
    #[display("the pod opts out of the cache by its label")]
    PodLabel,
    #[display("the namespace opts out of the cache by its label")]
    NamespaceLabel,
    #[display("the cache leaves this namespace alone")]
    Namespace,
    #[display("kube-system is never rewritten at admission, and needs --protect-kube-system")]
    KubeSystem,
    #[display("it is a static pod")]
    StaticPod,
    #[display("Windows nodes have no proxy")]
    Windows,
    #[display("Fargate and virtual nodes have no proxy")]
    VirtualNode,
    #[display("the pod may get a virtual node, which has no proxy")]
    MayGetVirtualNode,
    #[display("imagePullPolicy is Never")]
    PullPolicyNever,
    #[display("--ignore-pull-policy-always leaves it out")]
    PullPolicyAlways,
    #[display("--ignore-images or --accept-images leaves it out")]
    Filters,
    #[display("its registry is a loopback address that --insecure-registries does not name")]
    LoopbackRegistry,
    #[display("its operator compares image names, as the label {_0} shows")]
    Operator(String),
    #[display("a node needs this pod before its proxy can reach the cache")]
    NodeCritical,
    #[display("the webhook's selectors leave the pod out")]
    WebhookSelectors,
    #[display("the cache's webhook configuration does not exist")]
    NoWebhook,
    #[display("its name through the proxy would be invalid")]
    InvalidRewrite,
    #[display("another image has the same name through the proxy")]
    NameTaken,
    #[display("it names no registry, and CRI-O finds one by the node's own list")]
    ShortName,
}

/// The selectors of the cache's webhook. A pod that they leave out is not rescued either.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WebhookSelectors {
    namespaces: Selector,
    objects: Selector,
}

impl WebhookSelectors {
    /// Those of the configuration's first webhook, if it has one.
    pub fn of(configuration: &MutatingWebhookConfiguration) -> Option<Self> {
        let webhook = configuration.webhooks.as_ref()?.first()?;
        let parse = |selector: &Option<LabelSelector>| {
            Selector::try_from(selector.clone().unwrap_or_default()).ok()
        };
        Some(Self {
            namespaces: parse(&webhook.namespace_selector)?,
            objects: parse(&webhook.object_selector)?,
        })
    }
}

impl Scope {
    /// Why it is not routed, unless it is.
    pub fn exclusion(&self) -> Option<&Exclusion> {
        match self {
            Self::Routed => None,
            Self::RescueOnly(why) | Self::CacheOnly(why) | Self::Ignored(why) => Some(why),
        }
    }

    /// Narrows the scope of a pod to what the webhook's configuration selects, which is nothing
    /// once that is deleted.
    ///
    /// The namespace's labels are `None` where they cannot be read, and its selector is then taken
    /// to match.
    pub fn selected_by(
        self,
        selectors: Option<&WebhookSelectors>,
        namespace: Option<&Labels>,
        pod: &Pod,
    ) -> Self {
        let Some(selectors) = selectors else {
            return self.without_rewrite(Exclusion::NoWebhook);
        };
        // The webhook never sees kube-system, which is protected by a flag instead.
        let is_namespace_selected = self == Self::RescueOnly(Exclusion::KubeSystem)
            || namespace.is_none_or(|labels| selectors.namespaces.matches(labels));
        let is_pod_selected = selectors
            .objects
            .matches(pod.metadata.labels.as_ref().unwrap_or(&Labels::new()));
        if is_namespace_selected && is_pod_selected {
            self
        } else {
            self.without_rewrite(Exclusion::WebhookSelectors)
        }
    }

    /// The same scope for a container that must not get the proxy's name.
    pub fn without_rewrite(self, why: Exclusion) -> Self {
        match self {
            Self::Routed | Self::RescueOnly(_) => Self::CacheOnly(why),
            narrower => narrower,
        }
    }
}

impl Settings {
    /// The scope of a pod or a template, before its containers are looked at.
    pub fn pod_scope(
        &self,
        namespace: &str,
        namespace_labels: Option<&Labels>,
        pod: &Pod,
    ) -> Scope {
        if pod.label(POLICY_LABEL) == Some("ignore") {
            return Scope::Ignored(Exclusion::PodLabel);
        }
        if namespace_labels
            .and_then(|labels| labels.get(POLICY_LABEL))
            .is_some_and(|value| value == "ignore")
        {
            return Scope::Ignored(Exclusion::NamespaceLabel);
        }
        let covers_it = |ignored: &String| match ignored.strip_suffix('*') {
            Some(prefix) => namespace.starts_with(prefix),
            None => ignored == namespace,
        };
        if namespace == self.namespace || self.ignore_namespaces.iter().any(covers_it) {
            return Scope::Ignored(Exclusion::Namespace);
        }
        if namespace == KUBE_SYSTEM && !self.protect_kube_system {
            return Scope::Ignored(Exclusion::KubeSystem);
        }
        // The kubelet runs a static pod from its own file, whatever the API's copy says.
        if pod.annotation("kubernetes.io/config.mirror").is_some() {
            return Scope::Ignored(Exclusion::StaticPod);
        }
        if pod.spec.is_for_windows() {
            return Scope::Ignored(Exclusion::Windows);
        }
        if pod.spec.is_for_virtual_node() {
            return Scope::Ignored(Exclusion::VirtualNode);
        }
        let mut labels = self.keep_names_labels.iter();
        if let Some(label) = labels.find(|label| has_label(pod, label)) {
            return Scope::CacheOnly(Exclusion::Operator(label.clone()));
        }
        if namespace == KUBE_SYSTEM {
            return Scope::RescueOnly(Exclusion::KubeSystem);
        }
        // A new node's proxy cannot reach the cache before its network and storage plugins run.
        if is_node_critical(pod) {
            return Scope::RescueOnly(Exclusion::NodeCritical);
        }
        if pod.spec.tolerates_virtual_node() {
            return Scope::RescueOnly(Exclusion::MayGetVirtualNode);
        }
        Scope::Routed
    }

    /// Narrows the scope of a pod to one of its containers, whose image its author wrote as
    /// `written`.
    pub fn container_scope(
        &self,
        pod_scope: &Scope,
        written: &str,
        image: &ImageRef,
        policy: PullPolicy,
    ) -> Scope {
        if let Scope::Ignored(_) = pod_scope {
            return pod_scope.clone();
        }
        if policy == PullPolicy::Never {
            return Scope::Ignored(Exclusion::PullPolicyNever);
        }
        if policy == PullPolicy::Always && self.ignore_pull_policy_always {
            return Scope::Ignored(Exclusion::PullPolicyAlways);
        }
        let is_ignored = self
            .ignore_images
            .iter()
            .any(|pattern| pattern.is_match(written));
        let is_accepted = self.accept_images.is_empty()
            || self
                .accept_images
                .iter()
                .any(|pattern| pattern.is_match(written));
        if is_ignored || !is_accepted {
            return Scope::Ignored(Exclusion::Filters);
        }
        if !self.can_reach(image.repo()) {
            return Scope::Ignored(Exclusion::LoopbackRegistry);
        }
        if self.rewrite_images && self.proxy().rewrite(written).is_none() {
            return pod_scope.clone().without_rewrite(Exclusion::InvalidRewrite);
        }
        pod_scope.clone()
    }
}

/// `label` is `KEY` or `KEY=VALUE`.
fn has_label(pod: &Pod, label: &str) -> bool {
    match label.split_once('=') {
        Some((key, value)) => pod.label(key) == Some(value),
        None => pod.label(label).is_some(),
    }
}

/// Whether a pod is a job of GitLab Runner, Tekton or Jenkins. Those give a pod up when its pull
/// fails, before it can be moved to another name.
pub fn is_ci_job(pod: &Pod) -> bool {
    pod.annotation("job.runner.gitlab.com/id").is_some()
        || pod.label("tekton.dev/taskRun").is_some()
        || pod.label("jenkins/label-digest").is_some()
}

fn is_node_critical(pod: &Pod) -> bool {
    let is_of_daemon_set = pod
        .metadata
        .owner_references
        .iter()
        .flatten()
        .any(|owner| owner.kind == "DaemonSet");
    pod.spec.priority_class_name.as_deref() == Some("system-node-critical")
        || (is_of_daemon_set && pod.spec.host_network)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn scope(settings: &Settings, namespace: &str, pod: Value) -> Scope {
        settings.pod_scope(namespace, None, &serde_json::from_value(pod).unwrap())
    }

    fn container(settings: &Settings, written: &str, policy: PullPolicy) -> Scope {
        settings.container_scope(&Scope::Routed, written, &written.parse().unwrap(), policy)
    }

    #[test]
    fn windows_pods_are_left_alone_however_they_say_so() {
        let os = |operator, value| {
            json!({
                "key": "kubernetes.io/os",
                "operator": operator,
                "values": [value],
            })
        };
        let affinity = |terms: &[Value]| {
            let terms: Vec<_> = terms
                .iter()
                .map(|term| json!({"matchExpressions": [term]}))
                .collect();
            let required = json!({
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms},
            });
            json!({"affinity": {"nodeAffinity": required}})
        };
        for spec in [
            json!({"os": {"name": "windows"}}),
            json!({"nodeSelector": {"kubernetes.io/os": "windows"}}),
            json!({"nodeSelector": {"beta.kubernetes.io/os": "windows"}}),
            json!({"nodeSelector": {"node.kubernetes.io/windows-build": "10.0.20348"}}),
            affinity(&[os("In", "windows")]),
            affinity(&[os("NotIn", "linux")]),
        ] {
            let scope = scope(&Settings::default(), "shop", json!({"spec": spec}));
            assert_eq!(scope, Scope::Ignored(Exclusion::Windows), "{spec}");
        }
        let either = affinity(&[os("In", "windows"), os("In", "linux")]);
        assert_eq!(
            scope(&Settings::default(), "shop", json!({"spec": either})),
            Scope::Routed
        );
    }

    #[test]
    fn what_a_node_needs_first_is_only_rescued() {
        let settings = Settings::default();
        let daemon = |host_network: bool| {
            let owner =
                json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "cni", "uid": "1"});
            json!({"metadata": {"ownerReferences": [owner]}, "spec": {"hostNetwork": host_network}})
        };
        let critical = json!({"spec": {"priorityClassName": "system-node-critical"}});
        assert_eq!(
            scope(&settings, "calico", critical),
            Scope::RescueOnly(Exclusion::NodeCritical)
        );
        assert_eq!(
            scope(&settings, "calico", daemon(true)),
            Scope::RescueOnly(Exclusion::NodeCritical)
        );
        assert_eq!(scope(&settings, "calico", daemon(false)), Scope::Routed);
        assert_eq!(
            scope(&settings, "calico", json!({"spec": {"hostNetwork": true}})),
            Scope::Routed
        );
    }

    #[test]
    fn namespaces_are_left_out_by_name_or_by_label() {
        let settings = Settings {
            ignore_namespaces: vec!["legacy".into(), "openshift-*".into()],
            ..Settings::default()
        };
        assert_eq!(
            scope(&settings, "openshift-dns", json!({})),
            Scope::Ignored(Exclusion::Namespace)
        );
        assert_eq!(scope(&settings, "legacy-shop", json!({})), Scope::Routed);
        assert_eq!(
            scope(&settings, "legacy", json!({})),
            Scope::Ignored(Exclusion::Namespace)
        );
        assert_eq!(
            scope(&settings, "kuik-image-cache", json!({})),
            Scope::Ignored(Exclusion::Namespace)
        );
        assert_eq!(
            scope(&settings, KUBE_SYSTEM, json!({})),
            Scope::Ignored(Exclusion::KubeSystem)
        );
        let labels = Labels::from([(POLICY_LABEL.into(), "ignore".into())]);
        let labelled = settings.pod_scope("shop", Some(&labels), &Pod::default());
        assert_eq!(labelled, Scope::Ignored(Exclusion::NamespaceLabel));
    }

    #[test]
    fn the_selectors_of_the_webhook_bind_the_rescue_but_not_that_of_kube_system() {
        let selector = json!({"matchLabels": {"cached": "yes"}});
        let configuration = json!({"webhooks": [{"namespaceSelector": selector}]});
        let selectors = WebhookSelectors::of(&serde_json::from_value(configuration).unwrap());
        let narrow = |scope: Scope| {
            scope.selected_by(selectors.as_ref(), Some(&Labels::new()), &Pod::default())
        };
        assert_eq!(
            narrow(Scope::Routed),
            Scope::CacheOnly(Exclusion::WebhookSelectors)
        );

        let protecting = Settings {
            protect_kube_system: true,
            ..Settings::default()
        };
        assert_eq!(
            narrow(scope(&protecting, KUBE_SYSTEM, json!({}))),
            Scope::RescueOnly(Exclusion::KubeSystem)
        );
        assert_eq!(
            Scope::Routed.selected_by(None, None, &Pod::default()),
            Scope::CacheOnly(Exclusion::NoWebhook)
        );
    }

    #[test]
    fn ignore_comes_before_accept_and_both_see_the_image_as_written() {
        let patterns = |text: &str| vec![text.parse().unwrap()];
        let settings = Settings {
            ignore_images: patterns(":dev$"),
            accept_images: patterns("^shop/"),
            ..Settings::default()
        };
        assert_eq!(
            container(&settings, "shop/web:1", PullPolicy::Always),
            Scope::Routed
        );
        for written in ["shop/web:dev", "docker.io/shop/web:1"] {
            assert_eq!(
                container(&settings, written, PullPolicy::Always),
                Scope::Ignored(Exclusion::Filters)
            );
        }
    }

    #[test]
    fn a_pull_policy_or_a_name_can_leave_a_container_out() {
        let settings = Settings {
            ignore_pull_policy_always: true,
            insecure_registries: vec!["localhost:5002".into()],
            ..Settings::default()
        };
        for (written, policy, expected) in [
            (
                "nginx",
                PullPolicy::Never,
                Scope::Ignored(Exclusion::PullPolicyNever),
            ),
            (
                "nginx",
                PullPolicy::Always,
                Scope::Ignored(Exclusion::PullPolicyAlways),
            ),
            (
                "localhost:5001/app",
                PullPolicy::IfNotPresent,
                Scope::Ignored(Exclusion::LoopbackRegistry),
            ),
            (
                "localhost:5002/app",
                PullPolicy::IfNotPresent,
                Scope::Routed,
            ),
            (
                "Reg.Example/app",
                PullPolicy::IfNotPresent,
                Scope::CacheOnly(Exclusion::InvalidRewrite),
            ),
        ] {
            assert_eq!(container(&settings, written, policy), expected, "{written}");
        }
    }
}
