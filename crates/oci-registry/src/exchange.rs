//! One request with one credential: it keeps to the registry's pauses, answers a challenge, and
//! adds to the registry's health.

use std::{sync::Arc, time::Instant};

use reqwest::{Method, Response, StatusCode, header::AUTHORIZATION};

use crate::{
    Client, Credential, Error, RequestKind,
    auth::{self, Authorization, Challenged, Slot},
    challenge::Challenge,
    health::Attempt,
    reply::{quota, require_success},
    transport::{Body, Request, is_registry_of},
};

pub(crate) struct Exchange<'a> {
    pub client: &'a Client,
    pub attempt: Attempt<'a>,
    /// See [`crate::Remote::afresh`].
    pub is_afresh: bool,
    /// Whether an earlier request to the repository has succeeded, so that it is not hidden.
    pub has_seen_repository: bool,
    /// What the request is sent with. The exchange finds that itself.
    pub authorization: Option<Authorization>,
}

impl Exchange<'_> {
    /// Gives a successful reply, or else the error that the reply stands for.
    pub async fn send(mut self, request: &Request) -> Result<Response, Error> {
        let health = &self.client.health;
        if !self.is_afresh {
            health.permit(self.attempt, Instant::now())?;
        } else if *self.attempt.credential != Credential::Anonymous {
            let slot = self.client.tokens.slot(self.attempt);
            slot.lock().await.take_if(|held| held.is_token());
        }
        let outcome = match self.final_reply(request).await {
            Ok(reply) => self.judge(request, reply).await,
            Err(error) => Err(error),
        };
        health.record(self.attempt, outcome.as_ref().map(drop), Instant::now());
        outcome
    }

    /// The reply after any challenge has been answered.
    async fn final_reply(&mut self, request: &Request) -> Result<Response, Error> {
        let slot = self.client.tokens.slot(self.attempt);
        let held = slot.lock().await.clone();
        match held {
            Some(held) if held.is_live() => self.authorization = Some(held),
            // A streamed body can be sent only once, so it cannot wait for a refusal.
            Some(expired) if matches!(request.body, Some(Body::Streamed(_))) => {
                self.authorize(&slot, &expired.asked_by).await?;
            }
            _ => {}
        }
        let mut reply = self.send_to_registry(request.clone()).await?;

        if let Some(challenge) = self.challenge(&reply).await? {
            let asked_by = Arc::new(Challenged {
                url: reply.url().clone(),
                challenge,
            });
            self.authorize(&slot, &asked_by).await?;
            if self.authorization.is_some() {
                reply = self.send_to_registry(request.clone()).await?;
            }
        }

        if reply.status() == StatusCode::UNAUTHORIZED && !self.is_refused_at_home(&reply) {
            return self.answer_other_host(request, reply).await;
        }
        Ok(reply)
    }

    fn is_refused_at_home(&self, reply: &Response) -> bool {
        reply.status() == StatusCode::UNAUTHORIZED && is_registry_of(self.attempt.repo, reply.url())
    }

    /// Whether a 404 may be due to a credential that has not been shown yet.
    fn may_be_hidden(&self, reply: &Response) -> bool {
        reply.status() == StatusCode::NOT_FOUND
            && is_registry_of(self.attempt.repo, reply.url())
            && *self.attempt.credential != Credential::Anonymous
            && self.authorization.is_none()
            && !self.has_seen_repository
    }

    /// The challenge that `refusal` makes, or stands for.
    ///
    /// Some registries state theirs only at `/v2/`, and some of those answer an anonymous request with
    /// 404. If `/v2/` does not answer, no login has been shown yet, so the refusal settles nothing.
    async fn challenge(&self, refusal: &Response) -> Result<Option<Challenge>, Error> {
        if !self.is_refused_at_home(refusal) && !self.may_be_hidden(refusal) {
            return Ok(None);
        }
        if let Some(challenge) = Challenge::of(refusal) {
            return Ok(Some(challenge));
        }
        let mut url = refusal.url().clone();
        url.set_path("/v2/");
        url.set_query(None);
        let root = Request::new(Method::GET, url);
        let reply = self.client.transport.send(root).await?;
        if self.is_refused_at_home(&reply) {
            return Ok(Challenge::of(&reply));
        }
        if reply.status().is_server_error() || reply.status() == StatusCode::TOO_MANY_REQUESTS {
            return Err(Error::Unreachable {
                host: self.attempt.repo.registry().into(),
                cause: format!("/v2/ answered {} in place of a challenge", reply.status()),
            });
        }
        Ok(None)
    }

    /// Replaces the authorization, unless another request has just done so.
    async fn authorize(&mut self, slot: &Slot, asked_by: &Arc<Challenged>) -> Result<(), Error> {
        let mut shared = slot.lock().await;
        let refused = self.authorization.as_ref().map(|refused| &refused.header);
        let is_renewed = shared
            .as_ref()
            .is_some_and(|other| other.is_live() && Some(&other.header) != refused);
        if !is_renewed {
            *shared = self.log_in(asked_by).await?;
        }
        self.authorization = shared.clone();
        Ok(())
    }

    async fn log_in(&self, asked_by: &Arc<Challenged>) -> Result<Option<Authorization>, Error> {
        let answer = auth::answer(&self.client.transport, self.attempt, asked_by).await;
        if let Err(error @ Error::Unauthorized { .. }) = &answer {
            self.client
                .health
                .record_failed_login(self.attempt, error, Instant::now());
        }
        answer
    }

    /// The registry has redirected to a host that wants a token of its own, as a public mirror
    /// does.
    async fn answer_other_host(
        &self,
        request: &Request,
        refusal: Response,
    ) -> Result<Response, Error> {
        let transport = &self.client.transport;
        let Some(challenge) = Challenge::of(&refusal) else {
            return Ok(refusal);
        };
        let Some(token) = auth::answer_anonymously(transport, refusal.url(), &challenge).await?
        else {
            return Ok(refusal);
        };
        let mut request = Request {
            url: refusal.url().clone(),
            ..request.clone()
        };
        request.headers.insert(AUTHORIZATION, token);
        transport.send_elsewhere(request).await
    }

    async fn send_to_registry(&self, mut request: Request) -> Result<Response, Error> {
        if let Some(authorization) = &self.authorization {
            request
                .headers
                .insert(AUTHORIZATION, authorization.header.clone());
        }
        self.client
            .transport
            .send_to_registry(self.attempt.repo, request)
            .await
    }

    async fn judge(&self, request: &Request, reply: Response) -> Result<Response, Error> {
        let health = &self.client.health;
        if let Some(quota) = quota(&reply) {
            health.record_quota(self.attempt, quota, Instant::now());
        }
        // Registries also answer 401 for a route that they lack, as many do the list of referrers.
        let may_lack_route =
            self.attempt.kind == RequestKind::List && !request.url.path().ends_with("/tags/list");
        // ECR Public answers so to every HEAD of a blob. The GET that follows decides.
        let is_blob_head = self.attempt.kind == RequestKind::Blob && request.method == Method::HEAD;
        let is_failed_login = self.is_refused_at_home(&reply)
            && self.authorization.is_some()
            && !may_lack_route
            && !is_blob_head;
        let secrets = || {
            let mut secrets = self.attempt.credential.secrets();
            secrets.extend(self.authorization.as_ref().and_then(Authorization::secret));
            secrets
        };
        let outcome = require_success(reply, secrets).await;
        if is_failed_login && let Err(error) = &outcome {
            health.record_failed_login(self.attempt, error, Instant::now());
        }
        outcome
    }
}
