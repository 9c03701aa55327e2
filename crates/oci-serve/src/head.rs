//! Reads the head of an HTTP/1.1 request or reply, over `httparse`.

use std::{
    io::{self, ErrorKind},
    sync::Arc,
};

use http::{Method, StatusCode};
use httparse::{EMPTY_HEADER, Status};
use oci_registry::Credential;
use tokio_rustls::rustls::pki_types::CertificateDer;

const MAX_HEADERS: usize = 64;
/// A relay passes a runtime's login on in this header, since `Authorization` has its own token.
pub(crate) const LOGIN_HEADER: &str = "kuik-login";

/// A whole head, and how many bytes it took.
#[derive(Debug, PartialEq)]
pub(crate) struct Parsed<T> {
    pub head: T,
    pub length: usize,
}

/// Whether a connection is used again after the present exchange.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Connection {
    #[default]
    KeepAlive,
    Close,
}

/// The little that is kept of a request's head.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RequestHead {
    pub method: Method,
    /// The path and the query, which hold neither spaces nor control characters.
    pub target: String,
    pub range: Option<String>,
    pub if_range: Option<String>,
    pub is_http_1_0: bool,
    pub bearer_token: Option<String>,
    /// The runtime's answer to a challenge.
    pub login: Option<Credential>,
    /// The chain that the client has shown in its handshake. The server adds this.
    pub certificates: Option<Arc<[CertificateDer<'static>]>>,
    pub connection: Connection,
}

/// A reply's head. Our servers state the length of every body that is relayed.
#[derive(Debug, PartialEq)]
pub(crate) struct ReplyHead {
    pub status: StatusCode,
    /// The header lines, less those that frame the body.
    pub header_lines: String,
    pub content_length: u64,
    pub connection: Connection,
}

pub(crate) fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.to_string())
}

/// Adds a header line, unless its value would end the line.
pub(crate) fn push_header(lines: &mut String, name: &str, value: &str) {
    if !value.bytes().any(|byte| byte.is_ascii_control()) {
        lines.extend([name, ": ", value, "\r\n"]);
    }
}

/// Gives `None` while the head is incomplete.
pub(crate) fn parse_request(bytes: &[u8]) -> io::Result<Option<Parsed<RequestHead>>> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let Status::Complete(length) = request.parse(bytes).map_err(invalid)? else {
        return Ok(None);
    };
    let mut head = RequestHead {
        method: request
            .method
            .unwrap_or_default()
            .parse()
            .map_err(invalid)?,
        target: origin_form(request.path.unwrap_or_default()).into(),
        is_http_1_0: request.version != Some(1),
        ..RequestHead::default()
    };
    let mut asks_to_close = false;
    let mut has_body = false;
    for header in request.headers {
        let is = |name| header.name.eq_ignore_ascii_case(name);
        let value = str::from_utf8(header.value).unwrap_or("?");
        if is("range") && head.method == Method::GET {
            head.range = Some(value.into());
        } else if is("if-range") {
            head.if_range = Some(value.into());
        } else if is("authorization") {
            match value.strip_prefix("Basic ") {
                Some(encoded) => head.login = Credential::from_encoded(encoded),
                None => head.bearer_token = value.strip_prefix("Bearer ").map(Into::into),
            }
        } else if is(LOGIN_HEADER) {
            head.login = Credential::from_encoded(value);
        } else if is("connection") {
            asks_to_close |= says_close(value);
        } else if is("transfer-encoding") || (is("content-length") && value != "0") {
            has_body = true;
        }
    }
    // A body is never read, so nothing that follows one may be taken for a request.
    if head.is_http_1_0 || asks_to_close || has_body {
        head.connection = Connection::Close;
    }
    Ok(Some(Parsed { head, length }))
}

/// Gives `None` while the head is incomplete.
pub(crate) fn parse_reply(bytes: &[u8]) -> io::Result<Option<Parsed<ReplyHead>>> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut reply = httparse::Response::new(&mut headers);
    let Status::Complete(length) = reply.parse(bytes).map_err(invalid)? else {
        return Ok(None);
    };
    let status = StatusCode::from_u16(reply.code.unwrap_or_default()).map_err(invalid)?;
    let mut header_lines = String::with_capacity(length);
    let mut content_length = None;
    let mut connection = Connection::KeepAlive;
    for header in reply.headers {
        let value = str::from_utf8(header.value).unwrap_or_default();
        if header.name.eq_ignore_ascii_case("content-length") {
            content_length = value.parse().ok();
        } else if !header.name.eq_ignore_ascii_case("connection") {
            push_header(&mut header_lines, header.name, value);
        } else if says_close(value) {
            connection = Connection::Close;
        }
    }
    let head = ReplyHead {
        status,
        header_lines,
        content_length: content_length.ok_or_else(|| invalid("its reply has no length"))?,
        connection,
    };
    Ok(Some(Parsed { head, length }))
}

/// The path and the query of a target. A client that takes us for a proxy sends a whole URL.
fn origin_form(target: &str) -> &str {
    let Some(url) = target
        .strip_prefix("http://")
        .or(target.strip_prefix("https://"))
    else {
        return target;
    };
    url.find('/').map_or("/", |start| &url[start..])
}

fn says_close(connection_header: &str) -> bool {
    let mut options = connection_header.split(',');
    options.any(|option| option.trim().eq_ignore_ascii_case("close"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connection_of(head: &str) -> Connection {
        parse_request(head.as_bytes())
            .unwrap()
            .unwrap()
            .head
            .connection
    }

    #[test]
    fn a_request_with_a_body_is_the_last_of_its_connection() {
        for (header, connection) in [
            ("Content-Length: 0", Connection::KeepAlive),
            ("Content-Length: 5", Connection::Close),
            ("transfer-encoding: chunked", Connection::Close),
            ("Connection: TE, Close", Connection::Close),
            ("Connection: keep-alive", Connection::KeepAlive),
        ] {
            let head = format!("GET /v2/ HTTP/1.1\r\n{header}\r\n\r\n");
            assert_eq!(connection_of(&head), connection, "{header}");
        }
        assert_eq!(
            connection_of("GET /v2/ HTTP/1.0\r\n\r\n"),
            Connection::Close
        );
    }

    #[test]
    fn a_whole_url_is_read_as_its_path() {
        let parsed = parse_request(b"GET http://cache:5000/v2/?ns=a HTTP/1.1\r\n\r\n");
        assert_eq!(parsed.unwrap().unwrap().head.target, "/v2/?ns=a");
    }

    #[test]
    fn half_a_head_waits_and_nonsense_is_refused() {
        assert!(parse_request(b"GET /v2/ HTTP/1.1\r\nHo").unwrap().is_none());
        assert_eq!(
            parse_request(b"\0\0").unwrap_err().kind(),
            ErrorKind::InvalidData
        );
    }
}
