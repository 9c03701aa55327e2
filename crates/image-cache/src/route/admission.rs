//! The mutating admission webhook. It never refuses a pod.
//!
//! It is registered twice. The first registration selects the pods, and marks them. The last is
//! called after all other webhooks, and only for a pod whose names may change. So those others see
//! the names that the pod's author wrote.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use axum::{
    Json,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    response::{IntoResponse, Response},
    routing::post,
};
use cache_client::route::{Decision, EXPLAIN_ANNOTATION, Occasion, RewritePolicy, is_ci_job};
use futures::future::join_all;
use http::StatusCode;
use image_usage::pods::Pod;
use kube::core::admission::{AdmissionResponse, AdmissionReview};
use kuik_core::{ImageRef, Repo};
use tokio::time::timeout;

use super::{
    Router, explain, forward,
    mutate::{self, Mutation, Request, Stage},
};
use crate::{
    demand::{Selected, Usage},
    registry_wait::WAIT_WHILE_FAILING,
    serve::LoginJudge,
};

const FIRST_PATH: &str = "/mutate";
const LAST_PATH: &str = "/mutate-last";
/// An update carries two pods, and the API server takes up to 3 MiB for one.
const MAX_REVIEW_BYTES: usize = 8 << 20;
/// How long it takes to confirm an outage. A registry that is slow and not failing takes longer.
const CONFIRMATION_DEADLINE: Duration =
    WAIT_WHILE_FAILING.saturating_add(Duration::from_millis(500));
/// The shipped configurations give the webhook three seconds.
const FORWARD_DEADLINE: Duration = Duration::from_millis(2500);

pub fn routes(router: Arc<Router>) -> axum::Router {
    let first = async |State(router): State<Arc<Router>>, body| {
        let stage = if router.observer.configurations.are_reached_alike() {
            Stage::First
        } else {
            Stage::Only
        };
        review(&router, stage, body).await
    };
    let last =
        async |State(router): State<Arc<Router>>, body| review(&router, Stage::Last, body).await;
    axum::Router::new()
        .route(FIRST_PATH, post(first))
        .route(LAST_PATH, post(last))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(router)
}

async fn review(router: &Router, stage: Stage, body: Bytes) -> Result<Response, StatusCode> {
    let observer = &router.observer;
    let review: AdmissionReview<Pod> =
        serde_json::from_slice(&body).map_err(|_| StatusCode::BAD_REQUEST)?;
    let admission = review.request.ok_or(StatusCode::BAD_REQUEST)?;
    if stage != Stage::Last {
        router.admissions.inc();
    }
    let mut response = AdmissionResponse::from(&admission);
    response.types = review.types;
    // A pod that keeps its own names starts as it would without kuik.
    let Some(pod) = admission.object.as_ref().filter(|_| observer.is_synced()) else {
        return Ok(Json(response.into_review()).into_response());
    };

    let namespace = admission.namespace.as_deref().unwrap_or_default();
    let request = Request {
        namespace,
        pod,
        old: admission.old_object.as_ref(),
        stage,
    };
    let mut mutation = decide(router, &request, &BTreeSet::new());
    // What is known of an outage lags behind its end, and on a good day no name may change.
    let is_for_outage = observer.rules().settings.rewrite_policy == RewritePolicy::OnFailure;
    let needs_confirmation = is_for_outage && !mutation.rewritten.is_empty();
    let is_question =
        admission.dry_run && stage != Stage::Last && pod.annotation(EXPLAIN_ANNOTATION).is_some();
    match &router.judge {
        Some(judge) if needs_confirmation => {
            let pullable = pullable(judge, &request, mutation.rewritten).await;
            mutation = decide(router, &request, &pullable);
        }
        None if needs_confirmation || is_question => {
            match ask_controller(router, stage, body.clone()).await {
                Forwarded::Answered(response) => return Ok(response),
                // As when the controller's own question takes too long, no outage is confirmed.
                Forwarded::TooSlow if needs_confirmation => {
                    let unconfirmed = mutation.rewritten.into_iter().collect();
                    mutation = decide(router, &request, &unconfirmed);
                }
                Forwarded::TooSlow | Forwarded::Unavailable => {}
            }
        }
        _ => {}
    }

    if !admission.dry_run
        && let Some(usage) =
            Usage::from_selected(&observer.rules(), namespace, pod, &mutation.arriving)
    {
        observer.admitted.remember(&usage);
    }
    if is_question {
        mutation.patch.push(explain::answer(router, namespace, pod));
    }
    if !mutation.warnings.is_empty() {
        response.warnings = Some(mutation.warnings);
    }
    if !mutation.patch.is_empty() {
        let patch = serde_json::from_value(mutation.patch.into())
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        response = response
            .with_patch(patch)
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    }
    Ok(Json(response.into_review()).into_response())
}

/// The images in `pullable` are not pointed at the proxy.
fn decide<'a>(
    router: &Router,
    request: &Request<'a>,
    pullable: &BTreeSet<ImageRef>,
) -> Mutation<'a> {
    let observer = &router.observer;
    let Request { namespace, pod, .. } = *request;
    let decide_one = |selected: &Selected, proxied: &[Repo]| {
        let can_be_moved = selected.slot.place.editable_list().is_some() && !is_ci_job(pod);
        let occasion = match selected {
            _ if selected.is_proxied => Occasion::AdmissionWithProxyName,
            _ if pullable.contains(&selected.image.pulled()) => return Decision::Keep,
            _ if can_be_moved => Occasion::Admission,
            _ => Occasion::FinalAdmission,
        };
        let judgement = observer.judge(namespace, pod, selected, proxied, occasion);
        judgement.decision
    };
    let is_repo_in_demand = |image: &ImageRef| observer.is_repo_in_demand(image);
    let pinned_digest = |image: &ImageRef| observer.observed.pinned_digest(image);
    mutate::mutate(
        &observer.rules(),
        request,
        is_repo_in_demand,
        pinned_digest,
        decide_one,
    )
}

/// Those of a pod's images that their registries are not seen to withhold from it now.
async fn pullable(
    judge: &LoginJudge,
    request: &Request<'_>,
    images: Vec<ImageRef>,
) -> BTreeSet<ImageRef> {
    let identity = &Arc::new(request.pod.spec.pull_identity(request.namespace));
    let checks = images.into_iter().map(|image| async move {
        let is_outage = judge.is_outage_for(&image, identity);
        let is_outage = timeout(CONFIRMATION_DEADLINE, is_outage).await == Ok(true);
        (!is_outage).then_some(image)
    });
    join_all(checks).await.into_iter().flatten().collect()
}

/// What has come of passing a review on to a controller.
enum Forwarded {
    Answered(Response),
    TooSlow,
    /// The router then goes by what it knows, since peers may serve the pod without a controller.
    Unavailable,
}

async fn ask_controller(router: &Router, stage: Stage, body: Bytes) -> Forwarded {
    let path = match stage {
        Stage::First | Stage::Only => FIRST_PATH,
        Stage::Last => LAST_PATH,
    };
    let Ok(request) = http::Request::post(path).body(Body::from(body)) else {
        return Forwarded::Unavailable;
    };
    let forwarding = forward::to_controller(router, request);
    match timeout(FORWARD_DEADLINE, forwarding).await {
        Ok(Ok(response)) if response.status().is_success() => Forwarded::Answered(response),
        Ok(Ok(response)) => {
            tracing::warn!("the controller answered {}", response.status());
            Forwarded::Unavailable
        }
        Ok(Err((_, why))) => {
            tracing::debug!("admitting without the controller: {why}");
            Forwarded::Unavailable
        }
        Err(_) => {
            tracing::debug!("admitting without the controller, which is too slow");
            Forwarded::TooSlow
        }
    }
}
