//! The two ways in which registries ask for credentials. The account is always `user`.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use serde_json::{Value, json};

use super::Seen;

/// What a front asks for.
#[derive(Clone, Default)]
pub enum Auth {
    /// Nothing.
    #[default]
    Open,
    /// This password, on every request.
    Basic(&'static str),
    /// A token from the front's own `/token`.
    Token {
        /// The password or identity token that earns one. Without it, anyone gets one.
        secret: Option<&'static str>,
        /// `token` or `access_token`.
        field: &'static str,
        /// What the reply says of its lifetime.
        expires_in: Option<u64>,
    },
    /// As on Docker Hub, anyone gets a token. Repositories under `private/` take one that was
    /// earned with one of these passwords. A token lasts for two seconds.
    Hub(&'static [&'static str]),
}

/// What a hub's token starts with if a password has earned it. The password follows.
const USER_TOKEN: &str = "user-token-";
const ANONYMOUS_TOKEN: &str = "anonymous-token";

impl Seen {
    /// Whether it comes with a password, or with a hub's token for one.
    pub fn is_logged_in(&self) -> bool {
        let given = self.header("authorization");
        given.starts_with("Basic ") || given.contains(USER_TOKEN)
    }

    /// Whether it is for the front's token service.
    pub fn is_for_token(&self) -> bool {
        self.uri.starts_with("/token")
    }
}

impl Auth {
    /// Tokens for those who know `secret`, in the usual form.
    pub fn token(secret: &'static str) -> Self {
        Self::Token {
            secret: Some(secret),
            field: "token",
            expires_in: Some(300),
        }
    }
}

#[derive(Default)]
pub(super) struct Authenticator {
    auth: Auth,
    epoch: u32,
}

impl Authenticator {
    pub fn require(&mut self, auth: Auth) {
        *self = Self {
            auth,
            epoch: self.epoch + 1,
        };
    }

    /// The one token that [`Auth::Token`] hands out at present.
    fn token(&self) -> String {
        format!("issued-token-{}", self.epoch)
    }

    /// The reply of the token service, unless it refuses.
    fn issue_token(&self, seen: &Seen) -> Option<Value> {
        match self.auth {
            Auth::Open | Auth::Basic(_) => None,
            Auth::Token {
                secret,
                field,
                expires_in,
            } => {
                if let Some(secret) = secret
                    && !has_password(seen, secret)
                    && seen.param("refresh_token").as_deref() != Some(secret)
                {
                    return None;
                }
                let mut reply = json!({field: self.token()});
                if let Some(seconds) = expires_in {
                    reply["expires_in"] = json!(seconds);
                }
                Some(reply)
            }
            Auth::Hub(passwords) => {
                let token = if seen.is_logged_in() {
                    let password = passwords
                        .iter()
                        .find(|password| has_password(seen, password))?;
                    format!("{USER_TOKEN}{password}")
                } else {
                    ANONYMOUS_TOKEN.into()
                };
                Some(json!({"token": token, "expires_in": 2}))
            }
        }
    }

    /// The reply to a request that is not to be passed on.
    pub fn intercept(&self, seen: &Seen, origin: &str) -> Option<Response> {
        let given = seen.header("authorization");
        let challenge = match self.auth {
            Auth::Open => return None,
            Auth::Basic(password) if has_password(seen, password) => return None,
            Auth::Basic(_) => r#"Basic realm="test""#.into(),
            _ if seen.is_for_token() => match self.issue_token(seen) {
                Some(reply) => return Some(Json(reply).into_response()),
                None => r#"Basic realm="token""#.into(),
            },
            Auth::Token { .. } if given == format!("Bearer {}", self.token()) => return None,
            Auth::Hub(passwords) if hub_admits(passwords, seen) => return None,
            Auth::Token { .. } | Auth::Hub(_) => {
                let scope = "repository:any:pull,push";
                format!(r#"Bearer realm="{origin}/token",service="test",scope="{scope}""#)
            }
        };

        // The reply repeats the credentials that it was given, as a careless registry does.
        let message = format!("authentication required {given}");
        let body = json!({"errors": [{"code": "UNAUTHORIZED", "message": message}]});
        Some(
            (
                StatusCode::UNAUTHORIZED,
                [("www-authenticate", challenge)],
                Json(body),
            )
                .into_response(),
        )
    }
}

fn has_password(seen: &Seen, password: &str) -> bool {
    let login = BASE64_STANDARD.encode(format!("user:{password}"));
    seen.header("authorization") == format!("Basic {login}")
}

fn hub_admits(passwords: &[&str], seen: &Seen) -> bool {
    let token = seen.header("authorization").trim_start_matches("Bearer ");
    match token.strip_prefix(USER_TOKEN) {
        Some(password) => passwords.contains(&password),
        None => token == ANONYMOUS_TOKEN && !seen.uri.starts_with("/v2/private/"),
    }
}
