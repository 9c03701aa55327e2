//! What would become of one image. Nothing here does I/O.

use controller_kit::cached::Summary;
use kuik_core::{Digest, ImageRef};
use oci_registry::Error;
use serde::Serialize;

use super::uses::Details;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Cached,
    /// The image failover has a working alternate.
    Alternate,
    /// Its registry is not one of those supposed down, or it is never pulled.
    Unaffected,
    AtRisk,
    /// Its registry no longer has it.
    Gone,
}

impl Verdict {
    pub fn is_covered(self) -> bool {
        self < Self::AtRisk
    }

    pub fn word(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

/// What a registry said of an image, unless it was not asked.
pub type Answer = Option<Result<Digest, Error>>;

/// What the source that lists an image offers.
#[derive(Default)]
pub struct Offer {
    /// Those on registries that are supposed to be up.
    pub alternates: Vec<(ImageRef, Answer)>,
    pub allows_other_content: bool,
    /// Whether the failover's last check passed the image, and can only have done so by one of `alternates`.
    pub is_vouched_for: bool,
    /// Whether that check met another digest too, and so compared platform by platform.
    pub is_partial_copy: bool,
}

pub struct Facts<'a> {
    pub details: &'a Details,
    pub cached: Option<&'a Summary>,
    pub is_cache_down: bool,
    pub is_failover_down: bool,
    pub is_registry_down: bool,
    pub upstream: Answer,
    pub offer: Option<Offer>,
}

/// Why the cache would not serve the image, where it has an object for it.
pub fn cache_flaw(details: &Details, cached: &Summary, is_cache_down: bool) -> Option<String> {
    Some(match &cached.failure {
        _ if is_cache_down => "the image cache is not running".into(),
        Some(why) => format!("it could not be cached: {why}"),
        None if !cached.is_ready => "it is still being cached".into(),
        None if details.is_opted_out || !cached.is_used => "it is cached, but the cache leaves these pods alone".into(),
        None => return None,
    })
}

pub fn judge(facts: &Facts) -> (Verdict, String) {
    let Facts { details, cached, upstream, .. } = facts;
    if !details.is_pulled {
        return (Verdict::Unaffected, "imagePullPolicy is Never".into());
    }
    if details.image.is_none() {
        return (Verdict::Gone, "it is not the name of an image".into());
    }
    let mut flaws = Vec::new();
    match cached.map(|cached| cache_flaw(details, cached, facts.is_cache_down)) {
        Some(None) => return (Verdict::Cached, "the image cache serves it".into()),
        flaw => flaws.push(flaw.flatten().unwrap_or_else(|| "it is not cached".into())),
    }
    let is_gone = matches!(upstream, Some(Err(Error::NotFound { .. })));
    if !facts.is_registry_down && !is_gone {
        return (Verdict::Unaffected, "its registry is not supposed down".into());
    }
    match facts.offer.as_ref().map(|offer| alternate(facts, offer)) {
        Some(Ok(image)) => return (Verdict::Alternate, format!("its pods would move to {image}")),
        Some(Err(why)) => flaws.push(why),
        None => flaws.push("no source lists an alternate".into()),
    }
    flaws.extend(upstream.iter().filter_map(|answer| answer.as_ref().err()).map(ToString::to_string));
    (if is_gone { Verdict::Gone } else { Verdict::AtRisk }, flaws.join("; "))
}

fn alternate<'a>(facts: &Facts, offer: &'a Offer) -> Result<&'a ImageRef, String> {
    if facts.is_failover_down {
        return Err("the image failover is not running".into());
    }
    let mut known: Vec<_> = facts.details.running.iter().collect();
    if known.is_empty() {
        known.extend(facts.cached.and_then(|cached| cached.digest.as_ref()).or(facts.upstream.iter().flatten().next()));
    }
    let mut why = "every alternate is on a registry that is down".to_owned();
    for (image, answer) in &offer.alternates {
        why = match answer {
            Some(Ok(digest)) if known.is_empty() || known.contains(&digest) || offer.allows_other_content => {
                return Ok(image);
            }
            Some(Ok(_)) if offer.is_vouched_for && offer.is_partial_copy => return Ok(image),
            // The failover may reach what this machine cannot.
            Some(Err(Error::Unreachable { .. })) | None if offer.is_vouched_for => return Ok(image),
            Some(Ok(_)) => format!("the alternate {image} has other content"),
            Some(Err(error)) => format!("the alternate {image} fails: {error}"),
            None => format!("the alternate {image} has not been checked"),
        };
    }
    Err(why)
}

#[cfg(test)]
mod tests {
    use controller_kit::pods::PodSpec;

    use super::*;

    fn verdict(is_opted_out: bool, change: impl FnOnce(&mut Facts)) -> Verdict {
        let image: ImageRef = "r.example/a:1".parse().unwrap();
        let details = Details {
            image: Some(image.clone()),
            containers: Default::default(),
            identity: PodSpec::default().pull_identity("shop").into(),
            running: [Digest::of("running")].into(),
            is_pulled: true,
            is_opted_out,
        };
        let cached = Summary {
            name: "a".into(),
            image,
            is_ready: true,
            is_used: true,
            digest: None,
            failure: None,
            requests: Vec::new(),
        };
        let mut facts = Facts {
            details: &details,
            cached: Some(&cached),
            is_cache_down: false,
            is_failover_down: false,
            is_registry_down: true,
            upstream: Some(Ok(Digest::of("running"))),
            offer: None,
        };
        change(&mut facts);
        judge(&facts).0
    }

    fn offer(answer: Answer, is_vouched_for: bool) -> Option<Offer> {
        Some(Offer { alternates: vec![("m.example/a:1".parse().unwrap(), answer)], is_vouched_for, ..Offer::default() })
    }

    fn not_found() -> Answer {
        Some(Err(Error::NotFound { host: "r.example".into(), detail: String::new() }))
    }

    #[test]
    fn a_cached_copy_counts_only_if_the_pods_would_get_it() {
        assert_eq!(verdict(false, |facts| facts.upstream = not_found()), Verdict::Cached);
        assert_eq!(verdict(true, |_| {}), Verdict::AtRisk);
        assert_eq!(verdict(false, |facts| facts.is_cache_down = true), Verdict::AtRisk);
    }

    #[test]
    fn an_alternate_counts_only_once_it_is_checked() {
        for (answer, is_vouched_for, expected) in [
            (Some(Ok(Digest::of("running"))), false, Verdict::Alternate),
            (Some(Ok(Digest::of("other"))), false, Verdict::AtRisk),
            (Some(Ok(Digest::of("pushed since the check"))), true, Verdict::AtRisk),
            (None, false, Verdict::AtRisk),
            (None, true, Verdict::Alternate),
            (not_found(), true, Verdict::AtRisk),
        ] {
            assert_eq!(verdict(true, |facts| facts.offer = offer(answer, is_vouched_for)), expected);
        }
        let partial = offer(Some(Ok(Digest::of("some"))), true).map(|it| Offer { is_partial_copy: true, ..it });
        assert_eq!(verdict(true, |facts| facts.offer = partial), Verdict::Alternate);
        assert_eq!(
            verdict(true, |facts| (facts.offer, facts.is_failover_down) = (offer(None, true), true)),
            Verdict::AtRisk
        );
    }

    #[test]
    fn an_image_of_another_registry_is_unaffected_unless_it_is_gone() {
        assert_eq!(verdict(true, |facts| facts.is_registry_down = false), Verdict::Unaffected);
        assert_eq!(
            verdict(true, |facts| (facts.is_registry_down, facts.upstream) = (false, not_found())),
            Verdict::Gone
        );
    }
}
