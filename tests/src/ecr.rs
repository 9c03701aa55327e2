//! A stand-in for a private registry of Amazon ECR, and for the API that logs in to it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use anyhow::Result;
use axum::Json;
use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use serde_json::{Value, json};

use crate::{
    controller::Controller,
    front::{
        Fault, Front,
        profile::{self, PASSWORD},
    },
    pki::Authority,
    registry::Registry,
    sandbox::Sandbox,
    tunnel::Tunnel,
};

/// The account that owns the registry.
pub const ACCOUNT: &str = "123456789012";
/// The registry's name. Only a process that [`Ecr::admit`] has prepared reaches it.
pub const HOST: &str = "123456789012.dkr.ecr.eu-west-1.amazonaws.com";

/// The registry and its API.
pub struct Ecr {
    /// The registry, as its clients see it.
    pub front: Front,
    /// The API.
    pub api: Front,
    may_create: Arc<AtomicBool>,
    authority_file: String,
    tunnel: Tunnel,
}

impl Ecr {
    /// `behind` keeps the content. The identity may not create repositories yet.
    pub fn start(sandbox: &Sandbox, behind: &Registry) -> Result<Self> {
        let authority = Authority::new()?;
        let tls = authority.issue(&[HOST])?.acceptor(None)?;
        let front = Front::start(sandbox, Some(behind), Some(tls))?;
        front.imitate(&profile::ECR, behind);

        let may_create = Arc::new(AtomicBool::new(false));
        let is_allowed = may_create.clone();
        let repositories = behind.repositories();
        let api = Front::stand_in(sandbox)?;
        api.when(move |seen| {
            if !seen.header("x-amz-target").ends_with(".CreateRepository") {
                let login = BASE64_STANDARD.encode(format!("user:{PASSWORD}"));
                let token = json!({"authorizationToken": login});
                return Fault::reply(Json(json!({"authorizationData": [token]})));
            }
            let request: Value = serde_json::from_slice(&seen.body).ok()?;
            if !is_allowed.load(Ordering::Relaxed) || request["registryId"] != ACCOUNT {
                let denied = json!({"__type": "AccessDeniedException", "Message": "not allowed"});
                return Fault::reply((StatusCode::BAD_REQUEST, Json(denied)));
            }
            std::fs::create_dir_all(repositories.join(request["repositoryName"].as_str()?)).ok()?;
            Fault::reply(Json(json!({"repository": request})))
        });
        Ok(Self {
            tunnel: Tunnel::start(sandbox, &[(&format!("{HOST}:443"), &front)])?,
            authority_file: sandbox.write("ecr-authority.pem", authority.pem())?,
            front,
            api,
            may_create,
        })
    }

    /// Lets the identity create repositories from now on.
    pub fn allow_creation(&self) {
        self.may_create.store(true, Ordering::Relaxed);
    }

    /// Gives a process the way to the registry, and an identity that it logs in with.
    pub fn admit(&self, process: &mut Controller) {
        process.command.envs([
            ("KUIK_CLOUD_LOGINS", "aws"),
            ("HTTPS_PROXY", &self.tunnel.url),
            ("NO_PROXY", "127.0.0.1,localhost"),
            ("KUIK_ROOT_CERTIFICATE_AUTHORITIES", &self.authority_file),
            ("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE"),
            ("AWS_SECRET_ACCESS_KEY", "aws-secret"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_ENDPOINT_URL", self.api.url()),
        ]);
    }
}
