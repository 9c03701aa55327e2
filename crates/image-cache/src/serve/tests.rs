//! Pulls that are answered from a store in a temporary directory, without a cluster.

use std::time::Duration;

use controller_kit::testing::{self as kit, Request};
use http::StatusCode;
use kuik_core::{
    record::{Record, Visibility},
    transfer::CACHE_NAME,
};
use oci_serve::testing::{Sample, Served};
use serde_json::json;

use super::*;
use crate::{fill::testing::Fixture, store::Bucket};

/// An API server for which each token is that of the proxy on the node of the same name.
fn review_token(request: Request) -> kit::Reply {
    let user = json!({
        "username": format!("system:serviceaccount:{}:kuik-image-cache-proxy", kit::NAME),
        "extra": {"authentication.kubernetes.io/node-name": [request.body["spec"]["token"]]},
    });
    let status = json!({"authenticated": true, "audiences": [CACHE_NAME], "user": user});
    kit::Reply::Object(json!({"spec": {}, "status": status}))
}

fn authorizer(fixture: &Fixture) -> Authorizer {
    Authorizer::new(
        Arc::new(Callers::new(&kit::process(review_token))),
        fixture.store.clone(),
        fixture.credentials.clone(),
        fixture.filler.clone(),
        Default::default(),
        fixture.counters.clone(),
    )
}

async fn serve(fixture: &Fixture) -> Served {
    let mut served = Served::start(PullApi {
        demand: fixture.demand.clone(),
        store: fixture.store.clone(),
        credentials: fixture.credentials.clone(),
        filler: fixture.filler.clone(),
        authorizer: authorizer(fixture),
        moved_tags: MovedTags::new(fixture.credentials.clone(), fixture.filler.clone()),
        fan_out: None,
        counters: fixture.counters.clone(),
    })
    .await;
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
    let is_served = async |authorizer: Authorizer, token| {
        authorizer
            .authorize(token, &private, &private.root)
            .await
            .is_ok()
    };

    // This upstream accepts everyone, so only the node decides.
    assert!(is_served(authorizer(&fixture), Some("node-a")).await);
    assert!(!is_served(authorizer(&fixture), Some("node-b")).await);
    assert!(!is_served(authorizer(&fixture), None).await);

    // Without upstream it takes a grant, and the pod has no login that could have one.
    fixture.stop_upstream().await;
    assert!(!is_served(authorizer(&fixture), Some("node-a")).await);
}
