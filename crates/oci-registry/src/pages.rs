//! Lists that come in pages, each of which links to the next.

use bytes::Bytes;
use reqwest::{Method, header::LINK};
use url::Url;

use crate::{
    Error, Remote, RequestKind,
    reply::{LimitedBody, headers},
    transport::Request,
};

pub(crate) struct Page {
    pub body: Bytes,
    pub next: Option<Url>,
}

/// What bounds each page of one kind of list.
pub(crate) struct PageLimits {
    /// What an error calls the list.
    pub list: &'static str,
    pub bytes: usize,
    /// The body must get this much further, or end, within each stall timeout.
    pub least_bytes: usize,
}

impl Remote {
    /// Fetches one page.
    pub(crate) async fn page(&self, url: Url, limits: &PageLimits) -> Result<Page, Error> {
        let request = Request::new(Method::GET, url);
        let attempt = || async {
            let reply = self.send(RequestKind::List, &request).await?;
            let next = match headers(&reply, LINK).find_map(next_link) {
                Some(link) => {
                    let link = with_path_of(reply.url(), link);
                    Some(self.client.transport.follow(reply.url(), &link)?)
                }
                None => None,
            };
            let mut body = LimitedBody::new(reply, limits.bytes, limits.list)?;
            while !body.has_ended() {
                let reading = body.read_more(limits.least_bytes);
                self.within_deadline(RequestKind::List, reading).await?;
            }
            Ok(Page {
                body: body.into_bytes(),
                next,
            })
        };
        self.retrying(attempt).await
    }
}

/// Nexus and Artifactory can link to the list of another repository, under a path that they use
/// inside. To follow that would fail or mix two lists, so only the query of such a link is taken.
fn with_path_of(page: &Url, link: &str) -> String {
    let ending =
        |url: &Url| -> Vec<String> { url.path().rsplit('/').take(2).map(Into::into).collect() };
    match page.join(link) {
        Ok(linked) if linked.path() != page.path() && ending(&linked) == ending(page) => {
            format!("?{}", linked.query().unwrap_or_default())
        }
        _ => link.into(),
    }
}

/// The target of the first link that is not marked as something other than the next page.
fn next_link(header: &str) -> Option<&str> {
    let mut rest = header;
    loop {
        rest = rest.trim_start_matches([' ', ',']);
        // Some registries leave out the angle brackets.
        let (target, after_target) = match rest.strip_prefix('<') {
            Some(bracketed) => bracketed.split_once('>')?,
            None => rest.split_once(';').unwrap_or((rest, "")),
        };
        let (params, later_links) = after_target.split_once(',').unwrap_or((after_target, ""));
        if is_next(params) {
            let target = target.trim();
            return (!target.is_empty()).then_some(target);
        }
        rest = later_links;
    }
}

fn is_next(params: &str) -> bool {
    let relation = params
        .split(';')
        .find_map(|param| param.trim().strip_prefix("rel="));
    match relation {
        Some(words) => words
            .trim_matches('"')
            .split(' ')
            .any(|word| word == "next"),
        None => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_read_in_every_spelling() {
        for (header, next) in [
            (
                r#"</v2/a/tags/list?last=b&n=2>; rel="next""#,
                Some("/v2/a/tags/list?last=b&n=2"),
            ),
            (
                r#"https://r.example/t?next_page=x%3D; rel="next""#,
                Some("https://r.example/t?next_page=x%3D"),
            ),
            (
                r#"</first>; rel="prev", </t?a=1,2>; rel=next"#,
                Some("/t?a=1,2"),
            ),
            ("/bare", Some("/bare")),
            (r#"</first>; rel="prev""#, None),
            ("", None),
        ] {
            assert_eq!(next_link(header), next, "{header}");
        }
    }

    #[test]
    fn only_a_link_to_the_same_list_of_another_path_is_changed() {
        let page = "https://r.example/v2/team/app/tags/list?n=2"
            .parse()
            .unwrap();
        for (link, followed) in [
            ("/v2/app/tags/list?last=b", "?last=b"),
            (
                "http://inner/repository/a/v2/team/app/tags/list?last=b",
                "?last=b",
            ),
            (
                "https://cdn.example/v2/team/app/tags/list?last=b",
                "https://cdn.example/v2/team/app/tags/list?last=b",
            ),
            ("/pages/2", "/pages/2"),
        ] {
            assert_eq!(with_path_of(&page, link), followed);
        }
    }
}
