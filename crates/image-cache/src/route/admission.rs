//! The mutating admission webhook. It never refuses a pod.

use std::sync::Arc;

use axum::{
    Json,
    extract::{DefaultBodyLimit, State},
    routing::post,
};
use controller_kit::{
    pods::Pod,
    route::{Decision, Name, Occasion},
};
use http::StatusCode;
use kube::core::{
    DynamicObject,
    admission::{AdmissionResponse, AdmissionReview},
};
use kuik_core::Repo;

use super::{Router, explain, mutate};
use crate::demand::{Selected, Usage};

/// An update carries two pods, and the API server takes up to 3 MiB for one.
const MAX_REVIEW_BYTES: usize = 8 << 20;

pub fn routes(router: Arc<Router>) -> axum::Router {
    axum::Router::new()
        .route("/mutate", post(review))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(router)
}

async fn review(
    State(router): State<Arc<Router>>,
    Json(review): Json<AdmissionReview<Pod>>,
) -> Result<Json<AdmissionReview<DynamicObject>>, StatusCode> {
    let observer = &router.observer;
    let request = review.request.ok_or(StatusCode::BAD_REQUEST)?;
    router.admissions.inc();
    let mut response = AdmissionResponse::from(&request);
    response.types = review.types;
    let Some(pod) = &request.object else {
        return Ok(Json(response.into_review()));
    };
    // A pod that keeps its own names starts as it would without kuik.
    if !observer.is_synced() {
        return Ok(Json(response.into_review()));
    }

    let namespace = request.namespace.as_deref().unwrap_or_default();
    let wants_proxy = |selected: &Selected, proxied: &[Repo]| {
        let occasion = match selected.slot.place.editable_list() {
            Some(_) => Occasion::Admission,
            None => Occasion::FinalAdmission,
        };
        let judgement = observer.judge(namespace, pod, selected, proxied, occasion);
        judgement.decision == Decision::Use(Name::Proxy)
    };
    let request_view = mutate::Request {
        namespace,
        pod,
        old: request.old_object.as_ref(),
    };
    let mut mutation = mutate::mutate(
        &observer.rules(),
        &request_view,
        |image| observer.is_repo_in_demand(image),
        wants_proxy,
    );
    if request.dry_run {
        let answer = explain::answer(observer, namespace, pod);
        mutation.patch.extend(answer);
    } else if let Some(usage) = Usage::from_selected(namespace, pod, &mutation.arriving) {
        observer.admitted.remember(&usage);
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
    Ok(Json(response.into_review()))
}
