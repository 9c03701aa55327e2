//! Passes on to a controller what a router cannot answer itself.
//!
//! A router gets some exports and imports, because it shares the controller's Service. And it has
//! no login with which to ask a registry whether an outage is over.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::{Request, State},
    response::Response,
    routing::any,
};
use cache_client::route::{Part, PartKey};
use http::StatusCode;
use kuik_core::{
    text::root_cause,
    transfer::{CONTENT_PATH, IMAGE_PATH, TOKEN_HEADER, USAGE_PATH},
};
use reqwest::Certificate;

use super::Router;
use crate::certificate::configuration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub fn routes(router: Arc<Router>) -> axum::Router {
    axum::Router::new()
        .route(IMAGE_PATH, any(forward))
        .route(CONTENT_PATH, any(forward))
        .route(USAGE_PATH, any(forward))
        .with_state(router)
}

async fn forward(
    State(router): State<Arc<Router>>,
    request: Request,
) -> Result<Response, (StatusCode, String)> {
    to_controller(&router, request).await
}

/// The error has a status and a sentence for whoever has sent the request.
pub async fn to_controller(
    router: &Router,
    request: Request,
) -> Result<Response, (StatusCode, String)> {
    let unavailable = |why: &str| (StatusCode::SERVICE_UNAVAILABLE, why.to_owned());
    let failed = |error: reqwest::Error| {
        (
            StatusCode::BAD_GATEWAY,
            format!("the controller cannot be reached: {}", root_cause(&error)),
        )
    };
    let observer = &router.observer;
    let controllers = observer
        .observed
        .parts
        .find(&PartKey::Exactly(Part::Controller));
    let address = controllers.iter().find_map(|pod| pod.address);
    let address =
        address.ok_or_else(|| unavailable("no controller of the image cache is ready"))?;
    let address = SocketAddr::new(address, observer.rules().settings.webhook_port);

    // The controller shows the webhook's certificate, so it is dialled by address under the
    // webhook's name.
    let webhook = observer
        .observed
        .configuration()
        .ok_or_else(|| unavailable("the webhook is not configured"))?;
    let hosts = configuration::hosts(&webhook);
    let host = hosts.into_iter().next().unwrap_or_default();
    let bundle = configuration::ca_bundle(&webhook).unwrap_or_default();
    let authorities = Certificate::from_pem_bundle(bundle);
    let client = reqwest::Client::builder()
        .no_proxy()
        .connect_timeout(CONNECT_TIMEOUT)
        .tls_certs_only(authorities.map_err(failed)?)
        .resolve(&host, address)
        .build()
        .map_err(failed)?;

    let (head, body) = request.into_parts();
    let target = head
        .uri
        .path_and_query()
        .map_or("/", |target| target.as_str());
    let mut onward = client.request(
        head.method,
        format!("https://{host}:{}{target}", address.port()),
    );
    if let Some(token) = head.headers.get(TOKEN_HEADER) {
        onward = onward.header(TOKEN_HEADER, token);
    }
    let reply = onward
        .body(reqwest::Body::wrap_stream(body.into_data_stream()))
        .send()
        .await
        .map_err(failed)?;
    Ok(http::Response::from(reply).map(Body::new))
}
