//! The mutating admission webhook. It never refuses a pod.

pub mod certificate;
pub mod issue;
mod mutate;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{self, DefaultBodyLimit},
    routing::post,
};
use controller_kit::pods::Pod;
use http::StatusCode;
use kube::core::{
    DynamicObject,
    admission::{AdmissionResponse, AdmissionReview},
};

use crate::{controller::State, usage::Usage};

/// An update carries two pods, and the API server takes up to 3 MiB for one.
const MAX_REVIEW_BYTES: usize = 8 << 20;

pub fn router() -> Router<Arc<State>> {
    Router::new().route("/mutate", post(review)).layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
}

async fn review(
    extract::State(state): extract::State<Arc<State>>,
    Json(review): Json<AdmissionReview<Pod>>,
) -> Result<Json<AdmissionReview<DynamicObject>>, StatusCode> {
    let request = review.request.ok_or(StatusCode::BAD_REQUEST)?;
    let mut response = AdmissionResponse::from(&request);
    response.types = review.types;
    let Some(pod) = request.object.as_ref().filter(|_| state.is_synced()) else {
        return Ok(Json(response.into_review()));
    };

    let namespace = request.namespace.as_deref().unwrap_or_default();
    let mutation = mutate::mutate(&state.rules, namespace, pod, request.old_object.as_ref(), |key| state.is_used(key));
    if !request.dry_run
        && let Some(usage) = Usage::from_selected(&state.rules, namespace, pod, &mutation.arriving)
    {
        state.admitted.remember(&usage);
    }
    response.warnings = Some(mutation.warnings).filter(|warnings| !warnings.is_empty());
    if !mutation.patch.is_empty() {
        let patch = serde_json::from_value(mutation.patch.into()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        response = response.with_patch(patch).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    }
    Ok(Json(response.into_review()))
}
