//! Pulls that are answered from a store in a temporary directory, without a cluster.

use std::time::Duration;

use controller_kit::testing::{self as kit, Request};
use http::StatusCode;
use kuik_core::{
    ImageRef,
    record::{Record, Visibility},
    rewrite::{DEFAULT_PROXY_PORT, Proxy},
    transfer::CACHE_NAME,
};
use oci_serve::testing::{Sample, Served};
use serde_json::json;

use super::*;
use crate::{fill::testing::Fixture, store::Bucket};

/// An API server for which each token is that of the proxy on the node of the same name. Only
/// `node-a` has a pod, which waits for `image` under the proxy's name.
fn api_server(image: &ImageRef, request: Request) -> kit::Reply {
    if request.path.ends_with("/pods") {
        let image = Proxy::new(DEFAULT_PROXY_PORT).rewrite(&image.to_string());
        let spec = json!({"containers": [{"name": "c", "image": image}]});
        let mut pods =
            vec![json!({"metadata": {"namespace": "shop", "name": "web"}, "spec": spec})];
        pods.retain(|_| request.query.contains("node-a"));
        return kit::Reply::Object(json!({"metadata": {}, "items": pods}));
    }
    let user = json!({
        "username": format!("system:serviceaccount:{}:kuik-image-cache-proxy", kit::NAME),
        "extra": {"authentication.kubernetes.io/node-name": [request.body["spec"]["token"]]},
    });
    let status = json!({"authenticated": true, "audiences": [CACHE_NAME], "user": user});
    kit::Reply::Object(json!({"spec": {}, "status": status}))
}

fn pull_api(fixture: &Fixture) -> PullApi {
    let image = fixture.image.clone();
    let process = kit::process(move |request| api_server(&image, request));
    let credentials = fixture.credentials.clone();
    PullApi::new(Parts {
        judge: LoginJudge {
            store: fixture.store.clone(),
            questions: Questions::new(
                process.clone(),
                credentials.clone(),
                Duration::from_secs(10),
            ),
            credentials,
            filler: fixture.filler.clone(),
        },
        callers: Arc::new(Callers::new(&process)),
        directory: None,
        counters: fixture.counters.clone(),
        process,
    })
}

async fn serve(fixture: &Fixture) -> Served {
    let mut served = Served::start(pull_api(fixture)).await;
    served.repository = fixture.image.repo().as_str().replace(':', "-");
    served
}

#[tokio::test]
async fn the_pull_api_is_a_source_on_a_miss_and_then_without_upstream() {
    let mut fixture = Fixture::new().await;
    fixture.add_pod();
    let served = serve(&fixture).await;
    let first = served.get("manifests/1").await;
    assert_eq!(first.headers()[headers::CACHE], headers::MISS);
    served.check().await;

    fixture.fill().await;
    fixture.stop_upstream().await;
    served.check().await;
    let last = served.get("manifests/1").await;
    assert_eq!(last.headers()[headers::CACHE], headers::HIT);
}

#[tokio::test]
async fn an_image_that_nothing_names_is_neither_served_nor_fetched() {
    let fixture = Fixture::new().await;
    let reply = serve(&fixture).await.get("manifests/1").await;
    assert_eq!(reply.status(), StatusCode::NOT_FOUND);
    assert!(fixture.store.index.images().is_empty());
}

#[tokio::test]
async fn a_name_that_nothing_knows_costs_no_listing_of_the_bucket() {
    // To an S3 client this server has no object, and every listing fails.
    let not_a_bucket = Served::start(Sample::default()).await;
    let builder = kuik_tests::bucket::builder(&format!("http://{}", not_a_bucket.host));
    let lease = Duration::from_secs(60);
    let bucket = Bucket::new(builder, kuik_tests::bucket::LOCATION, &[], lease).unwrap();
    let mut fixture = Fixture::new().await;
    fixture.store = Arc::new(Store::in_bucket(bucket));
    let served = serve(&fixture).await;

    let blob = format!("blobs/{}", Sample::default().digest());
    for unknown in ["manifests/1", &blob] {
        assert_eq!(served.get(unknown).await.status(), StatusCode::NOT_FOUND);
    }
    fixture.add_pod();
    assert!(served.get(&blob).await.status().is_server_error());
}

#[tokio::test]
async fn a_private_image_goes_only_to_a_node_whose_pod_upstream_accepts() {
    let mut fixture = Fixture::new().await;
    fixture.add_pod();
    fixture.fill().await;
    let stored = fixture.store.image(&fixture.image).unwrap();
    let private = fixture.store.index.pin(Record {
        visibility: Visibility::Private,
        ..stored.record().clone()
    });
    let subject = logins::Subject {
        name: &private.image,
        stored: &private,
        digest: &private.root,
    };
    let is_served = async |api: PullApi, token: Option<&str>| {
        let pull = oci_serve::testing::proxied_pull(&private.image, token);
        api.authorizer.resolve(&pull, subject).await.is_ok()
    };

    // This upstream accepts everyone, so only the node's pods decide.
    assert!(is_served(pull_api(&fixture), Some("node-a")).await);
    assert!(!is_served(pull_api(&fixture), Some("node-b")).await);
    assert!(!is_served(pull_api(&fixture), None).await);

    // Without upstream it takes a grant, and the pod has no login that could have one.
    fixture.stop_upstream().await;
    assert!(!is_served(pull_api(&fixture), Some("node-a")).await);
}
