//! One cluster, as a list and as a watch see it.

use std::{collections::BTreeSet, sync::Arc};

use controller_kit::testing::{self, Reply};
use serde_json::{Value, json};

use super::*;
use crate::{images, owners::Owners};

impl Indexed for String {
    type Key = Self;

    fn keys(&self) -> Vec<Self> {
        vec![self.clone()]
    }
}

/// A workload whose name, UID and image are all `name`.
fn workload(name: &str, owner: Option<(&str, &str)>) -> Value {
    let owners = owner.map(|(kind, name)| {
        json!([{"apiVersion": "x/v1", "kind": kind, "name": name, "uid": name, "controller": true}])
    });
    json!({
        "metadata": {"name": name, "namespace": "shop", "uid": name, "ownerReferences": owners},
        "spec": {"template": {"spec": {"containers": [{"name": "c", "image": name}]}}},
    })
}

fn answer(request: testing::Request) -> Reply {
    let revision = |number: u8| {
        let mut set = workload(&format!("web-{number}"), Some(("Deployment", "web")));
        set["metadata"]["annotations"] =
            json!({"deployment.kubernetes.io/revision": number.to_string()});
        set
    };
    let mut suspended = workload("suspended", None);
    suspended["spec"]["suspend"] = json!(true);
    let items = match request.path.rsplit('/').next().unwrap() {
        _ if request.is_watch => return Reply::Hang,
        "apis" => return Reply::Object(json!({"groups": []})),
        resources::RULES_NAME => return Reply::Status(404),
        "deployments" => vec![workload("web", None)],
        "replicasets" => [1, 2, 3].map(revision).into(),
        "jobs" => vec![suspended, workload("started", Some(("CronJob", "nightly")))],
        _ => Vec::new(),
    };
    Reply::Object(json!({"metadata": {"resourceVersion": "1"}, "items": items}))
}

fn image_of(pod: &Pod) -> Option<String> {
    Some(images::named_by(pod).next()?.written)
}

fn sorted(values: Vec<Arc<String>>) -> Vec<String> {
    let names: BTreeSet<_> = values.into_iter().map(Arc::unwrap_or_clone).collect();
    names.into_iter().collect()
}

#[tokio::test(start_paused = true)]
async fn a_list_and_a_watch_need_the_same_images() {
    const NEEDED: [&str; 4] = ["suspended", "web", "web-2", "web-3"];

    let process = testing::process(answer);
    let mut listed = Vec::new();
    let add = |pod: &Pod| listed.extend(image_of(pod).map(Arc::new));
    list(&process.client, &Rules::shipped(), None, add)
        .await
        .unwrap();
    assert_eq!(sorted(listed), NEEDED);

    let cache = TemplateCache::default();
    let at_once = std::future::ready(());
    cache.watch_after(&process, at_once, |template| image_of(&template.pod));
    cache.synced().await;
    assert_eq!(sorted(cache.needed()), NEEDED);
    assert_eq!(sorted(cache.current()), ["suspended", "web"]);
    assert_eq!(cache.find(&"web-2".into()).len(), 1);
    assert_eq!(cache.find(&"web-1".into()).len(), 0);

    // A Job that has its pods needs no image, and still leads to its CronJob.
    assert_eq!(&*cache.owner_of("started").unwrap().name, "nightly");
}
