use std::{
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
    },
    time::Duration,
};

use controller_kit::{
    testing::{self, Reply},
    watch::Cache,
};
use kuik_core::yaml;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::sleep;

use super::*;
use crate::{images, pods::Pod};

const WIDGETS: &str = "# Ours
- group: example.com
  kinds: [Widget]
  images: [$.spec.runner]
";

fn pods(rules: &Rules, manifest: &str) -> Vec<Pod> {
    rules.pods_in(&yaml::documents(manifest.as_bytes()).unwrap()[0].value)
}

fn written(pod: &Pod) -> Vec<String> {
    images::named_by(pod).map(|named| named.written).collect()
}

fn with_rules(file: &str) -> Rules {
    let mut rules = Rules::shipped();
    rules.add("ours", file.as_bytes());
    rules
}

#[test]
fn the_shipped_rules_find_the_images_of_each_operator() {
    let template = "{template: {spec: {containers: [{image: a}]}}}";
    let cases = [
        (
            "monitoring.coreos.com/v1, kind: Prometheus",
            "{image: a, thanos: {image: b}, containers: [{name: patched}, {image: c}]}",
            "c a b",
        ),
        (
            "monitoring.coreos.com/v1, kind: Alertmanager",
            "{image: a, initContainers: [{image: b}]}",
            "a b",
        ),
        (
            "postgresql.cnpg.io/v1, kind: Cluster",
            "{imageCatalogRef: {major: 18}}, status: {image: a}",
            "a",
        ),
        (
            "postgresql.cnpg.io/v1, kind: Pooler",
            "{pgbouncer: {image: a}, template: {spec: {containers: []}}}",
            "a",
        ),
        ("argoproj.io/v1alpha1, kind: Rollout", template, "a"),
        (
            "argoproj.io/v1alpha1, kind: AnalysisTemplate",
            "{metrics: [{job: {containers: [{image: a}, {image: 'b:{{args.tag}}'}]}}]}",
            "a",
        ),
        (
            "tekton.dev/v1, kind: Task",
            "{steps: [{image: a}, {image: $(params.builder)}], sidecars: [{image: b}]}",
            "a b",
        ),
        (
            "tekton.dev/v1, kind: Pipeline",
            "{finally: [{taskSpec: {stepTemplate: {image: a}}}]}",
            "a",
        ),
        ("serving.knative.dev/v1, kind: Service", template, "a"),
        ("cluster.x-k8s.io/v1, kind: Cluster", "{imageName: a}", ""),
    ];
    let rules = Rules::shipped();
    assert!(rules.problems().is_empty(), "{:?}", rules.problems());
    for (kind, spec, expected) in cases {
        let pods = pods(&rules, &format!("{{apiVersion: {kind}, spec: {spec}}}"));
        let found: Vec<_> = pods.iter().flat_map(written).collect();
        assert_eq!(found.join(" "), expected, "{kind}");
    }
}

#[test]
fn a_fields_image_has_the_resources_secrets_and_labels_and_so_has_its_annotations() {
    let manifest = "
apiVersion: monitoring.coreos.com/v1
kind: Prometheus
metadata: {annotations: {kuik.dev/images: 'reloader:1, other:2'}}
spec:
  image: prometheus:3
  imagePullSecrets: [{name: login}]
  serviceAccountName: watcher
  podMetadata: {labels: {team: shop}}";
    let [pod] = &pods(&Rules::shipped(), manifest)[..] else {
        panic!("there must be one pod");
    };
    assert_eq!(written(pod), ["prometheus:3", "reloader:1", "other:2"]);
    let identity = pod.spec.pull_identity("shop");
    assert_eq!(identity.secrets, ["login".into()]);
    assert_eq!(identity.service_account, Some("watcher".into()));
    assert_eq!(pod.label("team"), Some("shop"));
}

#[test]
fn a_file_gives_the_same_rules_however_it_was_saved() {
    let saved = format!("\u{feff}---\n{WIDGETS}---\n").replace('\n', "\r\n");
    assert_eq!(with_rules(&saved), with_rules(WIDGETS));
    assert!(with_rules(&saved).knows("example.com", "Widget"));
}

#[test]
fn an_invalid_rule_is_named_and_the_others_count() {
    for (rule, cause) in [
        ("{group: '', kinds: [Secret]}", "custom resource"),
        ("{group: a.b, kinds: []}", "1 to 16 kinds"),
        ("{group: a.b, kinds: [A], image: [$.a]}", "unknown field"),
        ("{group: a.b, kinds: [A], images: [.a]}", "not a JSONPath"),
        ("{group: a.b, kinds: [A], images: [$..a..b]}", "one `..`"),
    ] {
        let rules = with_rules(&format!("{WIDGETS}- {rule}"));
        let [problem] = rules.problems() else {
            panic!("{rule} must be one problem");
        };
        assert!(problem.starts_with("ours, rule 2: "), "{problem}");
        assert!(problem.contains(cause), "{problem}");
        assert!(rules.knows("example.com", "Widget"));
    }
}

/// An API server with two Widgets, of which one nests too deep to be parsed.
struct WidgetServer {
    rules: Mutex<&'static str>,
    /// Unless it is 200, every request gets this status.
    status: AtomicU16,
}

impl WidgetServer {
    fn answer(&self, request: &testing::Request) -> Reply {
        let status = self.status.load(Ordering::Relaxed);
        if status != 200 {
            return Reply::Status(status);
        }
        let version = json!({"groupVersion": "example.com/v1", "version": "v1"});
        let widget = |name: &str, spec| {
            let metadata = json!({"name": name, "namespace": "shop"});
            json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, "spec": spec})
        };
        let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
        Reply::Object(match request.path.as_str() {
            _ if request.is_watch => return Reply::Hang,
            "/apis" => json!({"groups": [{"name": "example.com", "versions": [version]}]}),
            "/apis/example.com/v1" => {
                json!({"resources": [{"name": "widgets", "kind": "Widget", "namespaced": true}]})
            }
            "/apis/example.com/v1/widgets" => json!({
                "metadata": {"resourceVersion": "1"},
                "items": [widget("deep", deep), widget("plain", json!({"runner": "runner:1"}))],
            }),
            _ => json!({"data": {"rules.yaml": *self.rules.lock()}}),
        })
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_valid_edit_of_the_rules_makes_a_follower_forget() {
    let server = Arc::new(WidgetServer {
        rules: Mutex::new(WIDGETS),
        status: AtomicU16::new(200),
    });
    let answering = server.clone();
    let process = testing::process(move |request| answering.answer(&request));
    let cache = Cache::default();
    follow(&process, &cache, async {}, |templates| {
        Some(written(&templates.first()?.pod).join(" "))
    });
    cache.synced().await;
    let known = [Arc::new("runner:1".to_owned())];
    assert_eq!(cache.values(), known);

    server.status.store(403, Ordering::Relaxed);
    sleep(Duration::from_secs(30)).await;
    assert!(process.health.problems().is_empty(), "one refusal may pass");

    let a_while = || sleep(Duration::from_secs(120));
    for status in [500, 429, 403] {
        server.status.store(status, Ordering::Relaxed);
        a_while().await;
        assert_eq!(cache.values(), known, "{status}");
        let is_ready = process.health.problems().is_empty();
        assert_eq!(is_ready, status != 403, "{status}");
    }
    server.status.store(200, Ordering::Relaxed);
    *server.rules.lock() = "- group: [";
    a_while().await;
    assert_eq!(cache.values(), known);

    *server.rules.lock() = "";
    a_while().await;
    assert_eq!(cache.values(), []);
}
