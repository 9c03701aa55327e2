//! Answers to a registry's authentication challenge, kept until they expire.
//!
//! A registry refuses a first request with 401, and says in `WWW-Authenticate` whether it wants a
//! password (`Basic`), or a token from a token service (`Bearer`).

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kuik_core::{Repo, expiring::ExpiringMap};
use parking_lot::Mutex;
use reqwest::{
    Method, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue},
};
use serde::Deserialize;
use url::{Url, form_urlencoded};

use crate::{
    Credential, Error,
    access::Access,
    challenge::Challenge,
    health::Attempt,
    reply::{authority, read_body, require_success},
    transport::{Body, Request, Transport},
};

/// What the token specification assumes when a reply has no `expires_in`.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(60);
const MAX_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_TOKEN_REPLY_BYTES: usize = 1 << 20;

/// A challenge, and the URL that has made it.
pub(crate) struct Challenged {
    pub url: Url,
    pub challenge: Challenge,
}

/// An `Authorization` header, and until when to send it.
#[derive(Clone)]
pub(crate) struct Authorization {
    pub header: HeaderValue,
    until: Instant,
    /// What it answers. With this it can be renewed before the registry asks.
    pub asked_by: Arc<Challenged>,
}

fn header(scheme: &str, value: &str) -> Result<HeaderValue, Error> {
    let mut header = HeaderValue::try_from(format!("{scheme} {value}"))
        .map_err(|_| Error::Invalid("a token holds characters that a header cannot".into()))?;
    header.set_sensitive(true);
    Ok(header)
}

impl Authorization {
    pub fn is_live(&self) -> bool {
        Instant::now() < self.until
    }

    pub fn is_token(&self) -> bool {
        self.header.as_bytes().starts_with(b"Bearer ")
    }

    /// The header without its scheme, so that it can be blanked where a server echoes it.
    pub fn secret(&self) -> Option<String> {
        let (_, secret) = self.header.to_str().ok()?.split_once(' ')?;
        Some(secret.into())
    }
}

/// This is locked while a token is fetched, so that concurrent requests share one.
pub(crate) type Slot = Arc<tokio::sync::Mutex<Option<Authorization>>>;

/// The authorization of each repository, credential and kind of access.
#[derive(Default)]
pub(crate) struct Tokens {
    slots: Mutex<ExpiringMap<(Repo, Credential, Access), Slot>>,
}

impl Tokens {
    pub fn slot(&self, attempt: Attempt) -> Slot {
        let key = attempt.login_key();
        let now = Instant::now();
        let mut slots = self.slots.lock();
        let slot = slots.get(&key, now).cloned().unwrap_or_default();
        // No token that is fetched for this request can outlive its slot.
        slots.insert(key, slot.clone(), now, MAX_LIFETIME);
        slot
    }
}

/// Answers a challenge of the registry, or gives `None` if the credential has no answer to it.
pub(crate) async fn answer(
    transport: &Transport,
    attempt: Attempt<'_>,
    asked_by: &Arc<Challenged>,
) -> Result<Option<Authorization>, Error> {
    let lasting = |header: HeaderValue, lifetime: Duration| Authorization {
        header,
        until: Instant::now() + lifetime.min(MAX_LIFETIME).mul_f32(0.9),
        asked_by: asked_by.clone(),
    };
    let credential = attempt.credential;
    if let Credential::RegistryToken(token) = credential {
        return Ok(Some(lasting(header("Bearer", token)?, MAX_LIFETIME)));
    }
    let basic = match credential.encoded() {
        Some(encoded) => Some(header("Basic", &encoded)?),
        None => None,
    };
    let Challenge::Bearer {
        realm,
        service,
        scope,
    } = &asked_by.challenge
    else {
        return Ok(basic.map(|basic| lasting(basic, MAX_LIFETIME)));
    };

    let scopes = attempt.access.scopes(attempt.repo, scope.as_deref());
    let service = service.as_deref().map(|service| ("service", service));
    let mut url = transport.follow(&asked_by.url, realm)?;
    let request = if let Credential::IdentityToken(token) = credential {
        // OAuth takes all scopes in one parameter.
        let scopes = scopes.join(" ");
        let mut params = vec![("scope", scopes.as_str())];
        params.extend(service);
        refresh_request(url, &params, token)
    } else {
        url.query_pairs_mut()
            .extend_pairs(scopes.iter().map(|scope| ("scope", scope)))
            .extend_pairs(service);
        let mut request = Request::new(Method::GET, url);
        if let Some(basic) = basic {
            request.headers.insert(AUTHORIZATION, basic);
        }
        request
    };
    let host = authority(&request.url).to_owned();
    let reply = transport.send(request).await?;
    let token = read_token(&host, reply, credential).await?;
    Ok(Some(lasting(token.header, token.lifetime)))
}

/// Answers the challenge of a host that the registry has redirected to. That host and its token
/// service are shown no credential and no client certificate.
pub(crate) async fn answer_anonymously(
    transport: &Transport,
    from: &Url,
    challenge: &Challenge,
) -> Result<Option<HeaderValue>, Error> {
    let Challenge::Bearer {
        realm,
        service,
        scope,
    } = challenge
    else {
        return Ok(None);
    };
    let mut url = transport.follow(from, realm)?;
    for (name, value) in [("scope", scope), ("service", service)] {
        if let Some(value) = value {
            url.query_pairs_mut().append_pair(name, value);
        }
    }
    let host = authority(&url).to_owned();
    let reply = transport
        .send_elsewhere(Request::new(Method::GET, url))
        .await?;
    let token = read_token(&host, reply, &Credential::Anonymous).await?;
    Ok(Some(token.header))
}

/// OAuth's request that trades a refresh token for an access token.
fn refresh_request(url: Url, params: &[(&str, &str)], refresh_token: &str) -> Request {
    let form = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(params)
        .append_pair("grant_type", "refresh_token")
        .append_pair("client_id", "kuik")
        .append_pair("refresh_token", refresh_token)
        .finish();
    let content_type = HeaderValue::from_static("application/x-www-form-urlencoded");
    let mut request = Request::new(Method::POST, url);
    request.headers.insert(CONTENT_TYPE, content_type);
    request.body = Some(Body::Whole(form.into()));
    request
}

struct Token {
    header: HeaderValue,
    lifetime: Duration,
}

async fn read_token(
    host: &str,
    reply: reqwest::Response,
    credential: &Credential,
) -> Result<Token, Error> {
    #[derive(Deserialize)]
    struct TokenReply {
        token: Option<String>,
        access_token: Option<String>,
        #[serde(default)]
        expires_in: serde_json::Value,
    }

    let reply = match require_success(reply, || credential.secrets()).await {
        // OAuth refuses a grant with 400.
        Err(Error::Status {
            host,
            status,
            detail,
            ..
        }) if status == 400 => {
            return Err(Error::Unauthorized {
                host,
                status: 400,
                detail,
            });
        }
        // A token service that is not there says nothing about the image.
        Err(Error::NotFound { host, detail }) => {
            return Err(Error::Status {
                host,
                status: StatusCode::NOT_FOUND,
                retry_after: None,
                detail,
            });
        }
        outcome => outcome?,
    };

    let no_token = || {
        Error::Invalid(format!(
            "the token service at {host} answered without a token"
        ))
    };
    let body = read_body(reply, MAX_TOKEN_REPLY_BYTES, "token").await?;
    let reply: TokenReply = serde_json::from_slice(&body).map_err(|_| no_token())?;
    let mut tokens = reply.token.into_iter().chain(reply.access_token);
    let token = tokens
        .find(|token| !token.is_empty())
        .ok_or_else(no_token)?;
    let lifetime = match reply.expires_in.as_u64() {
        Some(seconds) if seconds > 0 => Duration::from_secs(seconds),
        _ => DEFAULT_LIFETIME,
    };
    Ok(Token {
        header: header("Bearer", &token)?,
        lifetime,
    })
}
