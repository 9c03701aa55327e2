//! Reads a registry's reply: a body within a limit, or the error that the reply stands for.

use std::time::{Duration, SystemTime};

use bytes::{Bytes, BytesMut};
use kuik_core::text::shorten;
use reqwest::{
    Response, StatusCode,
    header::{HeaderName, RETRY_AFTER},
};
use serde_json::Value;
use url::{Position, Url};

use crate::{Error, Quota};

const MAX_ERROR_BYTES: usize = 16 << 10;
const MAX_DETAIL_LEN: usize = 200;
/// A registry that asks for more is tried again after this long all the same. One request in that
/// time costs it nothing, and it may have recovered.
pub(crate) const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

/// The host of a URL, with its port if it has one.
pub(crate) fn authority(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

pub(crate) fn header(reply: &Response, name: HeaderName) -> Option<&str> {
    reply.headers().get(name)?.to_str().ok()
}

/// Every value of a header that may repeat.
pub(crate) fn headers(reply: &Response, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = reply.headers().get_all(name).into_iter();
    values.filter_map(|value| value.to_str().ok())
}

/// The quota in the rate-limit headers, whose values are such as `100;w=21600`.
pub(crate) fn quota(reply: &Response) -> Option<Quota> {
    let number = |name: &str| {
        let value = reply.headers().get(name)?.to_str().ok()?;
        value.split(';').next()?.trim().parse().ok()
    };
    Some(Quota {
        limit: number("ratelimit-limit")?,
        remaining: number("ratelimit-remaining")?,
    })
}

/// Reads a whole body of at most `limit` bytes. `what` names it in an error.
pub(crate) async fn read_body(reply: Response, limit: usize, what: &str) -> Result<Bytes, Error> {
    let mut body = LimitedBody::new(reply, limit, what)?;
    body.read_more(usize::MAX).await?;
    Ok(body.into_bytes())
}

/// A body that is read into memory step by step, so that each step can have a deadline.
pub(crate) struct LimitedBody<'a> {
    reply: Response,
    limit: usize,
    what: &'a str,
    bytes: BytesMut,
    has_ended: bool,
}

impl<'a> LimitedBody<'a> {
    /// The body may have `limit` bytes. `what` names it in an error.
    pub fn new(reply: Response, limit: usize, what: &'a str) -> Result<Self, Error> {
        let announced = reply.content_length().unwrap_or(0);
        let mut body = Self {
            reply,
            limit,
            what,
            bytes: BytesMut::new(),
            has_ended: false,
        };
        if announced > limit as u64 {
            return Err(body.too_large());
        }
        body.bytes.reserve(announced as usize);
        Ok(body)
    }

    /// Reads at least `count` more bytes, or else to the end.
    pub async fn read_more(&mut self, count: usize) -> Result<(), Error> {
        let wanted = self.bytes.len().saturating_add(count);
        while !self.has_ended && self.bytes.len() < wanted {
            match self.reply.chunk().await {
                Ok(Some(chunk)) if self.bytes.len() + chunk.len() > self.limit => {
                    return Err(self.too_large());
                }
                Ok(Some(chunk)) => self.bytes.extend_from_slice(&chunk),
                Ok(None) => self.has_ended = true,
                Err(error) => return Err(Error::transport(authority(self.reply.url()), error)),
            }
        }
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn into_bytes(self) -> Bytes {
        self.bytes.freeze()
    }

    fn too_large(&self) -> Error {
        let what = self.what;
        let host = authority(self.reply.url());
        let mebibytes = self.limit >> 20;
        Error::Invalid(format!(
            "the {what} from {host} is larger than the limit of {mebibytes} MiB"
        ))
    }
}

/// The reply if it is successful, or else its error, with `secrets` blanked from the server's
/// words.
pub(crate) async fn require_success(
    reply: Response,
    secrets: impl FnOnce() -> Vec<String>,
) -> Result<Response, Error> {
    let status = reply.status();
    if status.is_success() {
        return Ok(reply);
    }
    let host = authority(reply.url()).to_owned();
    let retry_after =
        header(&reply, RETRY_AFTER).and_then(|value| parse_retry_after(value, SystemTime::now()));
    // The status is the error. A body that cannot be read only leaves it without detail.
    let body = read_body(reply, MAX_ERROR_BYTES, "error").await;
    let detail = detail_in(&body.unwrap_or_default(), &secrets());
    Err(match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Error::Unauthorized {
            host,
            status: status.as_u16(),
            detail,
        },
        StatusCode::NOT_FOUND => Error::NotFound { host, detail },
        _ => Error::Status {
            host,
            status,
            retry_after,
            detail,
        },
    })
}

/// The registry's own words after a colon, or nothing.
fn detail_in(body: &[u8], secrets: &[String]) -> String {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let Some(message) = body["errors"][0]["message"].as_str() else {
        return String::new();
    };
    let mut message = message.to_owned();
    for secret in secrets.iter().filter(|secret| !secret.is_empty()) {
        message = message.replace(secret, "***");
    }
    let printable = message.replace(char::is_control, " ");
    format!(": {}", shorten(&printable, MAX_DETAIL_LEN))
}

fn parse_retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    let wait = match value.trim().parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => {
            let date = httpdate::parse_http_date(value).ok()?;
            date.duration_since(now).unwrap_or_default()
        }
    };
    Some(wait.min(MAX_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = httpdate::parse_http_date("Wed, 21 Oct 2015 07:28:00 GMT").unwrap();
        for (value, wait) in [
            ("7", Some(Duration::from_secs(7))),
            (
                "Wed, 21 Oct 2015 07:29:00 GMT",
                Some(Duration::from_secs(60)),
            ),
            ("18446744073709551615", Some(MAX_RETRY_AFTER)),
            ("soon", None),
        ] {
            assert_eq!(parse_retry_after(value, now), wait, "{value}");
        }
    }
}
