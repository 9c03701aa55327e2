//! Judges what would become of one image of one workload in an outage. Nothing here does I/O.

use cache_client::route::Cover;
use kuik_core::{
    Digest, ImageRef,
    api::{
        cache::upstream_state,
        failover::{SourceSpec, SourceStatus},
    },
    content::{ImageContent, Requirements},
};
use oci_registry::Error;
use serde::Serialize;

use super::uses::Details;

/// The best verdict sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Cached,
    /// The cache cannot serve it now, and other nodes do.
    OnNodes,
    /// The image failover has a working alternate.
    Alternate,
    /// Its registry is not one of those supposed down, or it is never pulled.
    Unaffected,
    /// Whether its pods would get it from the cache could not be checked.
    Unknown,
    AtRisk,
    /// Its registry no longer has it.
    Gone,
}

impl Verdict {
    pub fn is_covered(self) -> bool {
        matches!(
            self,
            Self::Cached | Self::OnNodes | Self::Alternate | Self::Unaffected
        )
    }

    /// The word that both the table and the JSON have for it.
    pub fn word(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

pub struct Judgement {
    pub verdict: Verdict,
    pub reason: String,
}

impl Verdict {
    fn because(self, reason: impl Into<String>) -> Judgement {
        Judgement {
            verdict: self,
            reason: reason.into(),
        }
    }
}

/// What a registry said of an image, unless it was not asked.
pub type Answer = Option<Result<ImageContent, Error>>;

pub struct Alternate {
    pub image: ImageRef,
    pub answer: Answer,
    /// Whether what it has answered with is withdrawn.
    pub is_withdrawn: bool,
}

/// What the source that lists an image offers.
pub struct Offer<'a> {
    /// The alternates on registries that are supposed to be up.
    pub alternates: Vec<Alternate>,
    pub spec: &'a SourceSpec,
    pub status: &'a SourceStatus,
    /// Whether the failover's last check passed the image, and can only have done so by one of
    /// `alternates`.
    pub is_vouched_for: bool,
    /// What the alternates answered, if that check found none that works.
    pub failed_check: Option<String>,
}

pub struct Facts<'a> {
    pub details: &'a Details,
    pub cover: &'a Cover,
    /// The digest that the cache has, or last saw.
    pub cached_digest: Option<Digest>,
    /// How the cached copy stands to upstream, as the cache last found.
    pub upstream_state: Option<&'a str>,
    pub is_failover_down: bool,
    pub is_registry_down: bool,
    pub upstream: Answer,
    pub offer: Option<Offer<'a>>,
}

pub fn judge(facts: &Facts) -> Judgement {
    let details = facts.details;
    if details.image.is_none() {
        return Verdict::Gone.because("it is not the name of an image");
    }
    let is_gone = matches!(facts.upstream, Some(Err(Error::NotFound { .. })));
    let uncovered = if is_gone {
        Verdict::Gone
    } else {
        Verdict::AtRisk
    };
    let upstream_error = match &facts.upstream {
        Some(Err(error)) => Some(error.to_string()),
        _ => None,
    };

    // A pod that fails now shows that whatever should cover the image is not doing so.
    if let Some(pod) = &details.failing_pod {
        let mut flaws = vec![format!("the pod {pod} is failing to get it now")];
        if let Cover::NotServed(why) = facts.cover {
            flaws.push(why.clone());
        }
        flaws.extend(upstream_error);
        return uncovered.because(flaws.join("; "));
    }
    if !details.is_pulled {
        return Verdict::Unaffected.because("imagePullPolicy is Never");
    }

    let (verdict, why_not_served) = match facts.cover {
        Cover::Served => return Verdict::Cached.because(how_it_is_served(facts)),
        Cover::ServedByPeers => {
            let reason = "the cache cannot serve it now, and the nodes that hold it do";
            return Verdict::OnNodes.because(reason);
        }
        Cover::NotServed(why) => (uncovered, why),
        Cover::Unchecked(why) => (Verdict::Unknown, why),
    };
    if !facts.is_registry_down && !is_gone {
        return Verdict::Unaffected.because("its registry is not supposed down");
    }
    let why_no_alternate = match working_alternate(facts) {
        Ok(image) => return Verdict::Alternate.because(format!("its pods would move to {image}")),
        Err(why) => why,
    };
    let mut flaws = vec![why_not_served.clone(), why_no_alternate];
    flaws.extend(upstream_error);
    verdict.because(flaws.join("; "))
}

fn how_it_is_served(facts: &Facts) -> &'static str {
    match facts.upstream_state {
        Some(upstream_state::LOST) => {
            "the image cache serves the last copy: its registry has lost it"
        }
        Some(upstream_state::MOVED) => "the image cache serves it, but its tag has moved upstream",
        _ => "the image cache serves it",
    }
}

/// The first alternate that works, or else what is wrong with the last.
fn working_alternate<'a>(facts: &'a Facts) -> Result<&'a ImageRef, String> {
    let Some(offer) = &facts.offer else {
        return Err("no source lists an alternate".into());
    };
    if facts.details.is_volume {
        return Err("the image failover cannot move an image volume".into());
    }
    if facts.is_failover_down {
        return Err("the image failover is not running".into());
    }
    let expected = expected_digests(facts, offer);
    let mut last_flaw = "every alternate is on a registry that is down".to_owned();
    for alternate in &offer.alternates {
        match check_alternate(alternate, offer, &expected) {
            Ok(()) => return Ok(&alternate.image),
            Err(flaw) => last_flaw = flaw,
        }
    }
    Err(last_flaw)
}

/// The content that an alternate must have: what the pods run, or else what the failover, the cache or
/// upstream knows the original to be.
fn expected_digests(facts: &Facts, offer: &Offer) -> Vec<Digest> {
    if !facts.details.running.is_empty() {
        return facts.details.running.iter().cloned().collect();
    }
    let image = facts.details.image.as_ref();
    let remembered = image.and_then(|image| offer.status.original_of(image));
    let upstream = match &facts.upstream {
        Some(Ok(content)) => Some(content.digest.clone()),
        _ => None,
    };
    Vec::from_iter(remembered.or(facts.cached_digest.clone()).or(upstream))
}

fn check_alternate(
    alternate: &Alternate,
    offer: &Offer,
    expected: &[Digest],
) -> Result<(), String> {
    let image = &alternate.image;
    match &alternate.answer {
        _ if alternate.is_withdrawn => Err(format!("the alternate {image} is withdrawn")),
        Some(Ok(content)) => {
            // The failover knows the platform of each pod's node, and acts on what it finds.
            if let Some(answers) = &offer.failed_check {
                return Err(no_working_alternate(answers));
            }
            if qualifies(image, content, offer, expected) {
                return Ok(());
            }
            Err(format!("the alternate {image} has other content"))
        }
        // The failover may reach what this machine cannot.
        Some(Err(Error::Unreachable { .. })) | None if offer.is_vouched_for => Ok(()),
        Some(Err(error)) => Err(format!("the alternate {image} fails: {error}")),
        None => match &offer.failed_check {
            Some(answers) => Err(no_working_alternate(answers)),
            None => Err(format!("the alternate {image} has not been checked")),
        },
    }
}

/// The failover's own rule, for each platform that the alternate has. That those are all that the
/// pods need is known only from the failover's check, so without it the whole image must be the same.
fn qualifies(name: &ImageRef, content: &ImageContent, offer: &Offer, expected: &[Digest]) -> bool {
    let content_of = |digest: &Digest| ImageContent::as_known_to(digest, offer.status);
    let running: Vec<_> = expected.iter().map(content_of).collect();
    let qualifies_on = |platform| {
        let wanted = Requirements {
            allows_different_content: offer.spec.allow_different_content,
            copy: offer.status.copies.get(&name.to_string()),
            platform,
            running: &running,
        };
        content.qualifies(&wanted).is_ok()
    };
    let mut platforms = content.platforms.iter().map(|(platform, _)| Some(platform));
    let is_checked_by_platform = offer.is_vouched_for && !content.platforms.is_empty();
    qualifies_on(None) || (is_checked_by_platform && platforms.all(qualifies_on))
}

fn no_working_alternate(answers: &str) -> String {
    format!("the failover's last check found no working alternate: {answers}")
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use image_usage::pods::PodSpec;

    use super::*;
    use crate::routing::dry_run::Origin;

    fn details() -> Details {
        Details {
            image: Some("r.example/a:1".parse().unwrap()),
            containers: Default::default(),
            identity: PodSpec::default().pull_identity("shop").into(),
            running: [Digest::of("running")].into(),
            is_pulled: true,
            is_volume: false,
            failing_pod: None,
            pod: Default::default(),
            origin: Origin {
                namespace: "shop".into(),
                kind: "Pod".into(),
                name: "a".into(),
                custom_labels: None,
            },
        }
    }

    /// The facts of an image whose registry is supposed down, and which has no alternate.
    fn facts<'a>(details: &'a Details, cover: &'a Cover) -> Facts<'a> {
        Facts {
            details,
            cover,
            cached_digest: None,
            upstream_state: None,
            is_failover_down: false,
            is_registry_down: true,
            upstream: found("running"),
            offer: None,
        }
    }

    /// Judges an image that the cache would not serve.
    fn judge_uncached(change: impl FnOnce(&mut Facts)) -> Judgement {
        let details = details();
        let cover = Cover::NotServed("no".into());
        let mut facts = facts(&details, &cover);
        change(&mut facts);
        judge(&facts)
    }

    fn verdict_with(offer: Offer<'static>) -> Verdict {
        judge_uncached(|facts| facts.offer = Some(offer)).verdict
    }

    static SPEC: LazyLock<SourceSpec> = LazyLock::new(SourceSpec::default);
    /// The failover has noted that the running image has one manifest for each of two platforms.
    static STATUS: LazyLock<SourceStatus> = LazyLock::new(|| {
        let index =
            ["linux/amd64", "linux/arm64"].map(|name| (name.into(), Digest::of(name).to_string()));
        SourceStatus {
            indexes: [(Digest::of("running").to_string(), index.into())].into(),
            ..SourceStatus::default()
        }
    });

    fn offer(answer: Answer) -> Offer<'static> {
        let image = "m.example/a:1".parse().unwrap();
        Offer {
            alternates: vec![Alternate {
                image,
                answer,
                is_withdrawn: false,
            }],
            spec: &SPEC,
            status: &STATUS,
            is_vouched_for: false,
            failed_check: None,
        }
    }

    fn vouched_offer(answer: Answer) -> Offer<'static> {
        Offer {
            is_vouched_for: true,
            ..offer(answer)
        }
    }

    fn found(content: &str) -> Answer {
        Some(Ok(ImageContent::bare(Digest::of(content))))
    }

    fn not_found() -> Answer {
        Some(Err(Error::NotFound {
            host: "r.example".into(),
            detail: String::new(),
        }))
    }

    #[test]
    fn a_cached_copy_counts_only_if_the_pods_would_get_it() {
        let details = details();
        let mut served = facts(&details, &Cover::Served);
        served.upstream = not_found();
        assert_eq!(judge(&served).verdict, Verdict::Cached);

        let unchecked = Cover::Unchecked("forbidden".into());
        assert_eq!(
            judge(&facts(&details, &unchecked)).verdict,
            Verdict::Unknown
        );
        assert!(!Verdict::Unknown.is_covered());
        assert_eq!(judge_uncached(|_| {}).verdict, Verdict::AtRisk);
    }

    #[test]
    fn a_pod_that_is_failing_now_is_never_covered() {
        let failing = Details {
            failing_pod: Some("a-1".into()),
            ..details()
        };
        let mut facts = facts(&failing, &Cover::Served);
        assert_eq!(judge(&facts).verdict, Verdict::AtRisk);
        facts.offer = Some(vouched_offer(None));
        assert_eq!(judge(&facts).verdict, Verdict::AtRisk);
        facts.is_registry_down = false;
        assert_eq!(judge(&facts).verdict, Verdict::AtRisk);
    }

    #[test]
    fn without_a_probe_the_failovers_own_finding_is_given() {
        let failed = Offer {
            failed_check: Some("it has other content".into()),
            ..offer(None)
        };
        let reason = judge_uncached(|facts| facts.offer = Some(failed)).reason;
        assert!(reason.contains("other content"), "{reason}");
        assert!(!reason.contains("not been checked"), "{reason}");
    }

    #[test]
    fn a_tag_that_answers_does_not_outweigh_a_layer_that_the_failover_has_missed() {
        let incomplete = Offer {
            failed_check: Some("it does not serve all of it".into()),
            ..offer(found("running"))
        };
        assert_eq!(verdict_with(incomplete), Verdict::AtRisk);
    }

    #[test]
    fn an_alternate_counts_only_once_it_is_checked() {
        assert_eq!(verdict_with(offer(found("running"))), Verdict::Alternate);
        assert_eq!(verdict_with(offer(found("other"))), Verdict::AtRisk);
        assert_eq!(verdict_with(offer(None)), Verdict::AtRisk);
        assert_eq!(verdict_with(vouched_offer(None)), Verdict::Alternate);
        assert_eq!(verdict_with(vouched_offer(not_found())), Verdict::AtRisk);

        let pushed_since_the_check = vouched_offer(found("newer"));
        assert_eq!(verdict_with(pushed_since_the_check), Verdict::AtRisk);
    }

    #[test]
    fn a_partial_copy_counts_only_while_each_of_its_platforms_is_what_runs() {
        let copy_with = |manifest: &str| {
            let mut content = ImageContent::bare(Digest::of("some platforms"));
            content.platforms = vec![("linux/amd64".parse().unwrap(), Digest::of(manifest))];
            Some(Ok(content))
        };
        assert_eq!(
            verdict_with(vouched_offer(copy_with("linux/amd64"))),
            Verdict::Alternate
        );
        assert_eq!(
            verdict_with(offer(copy_with("linux/amd64"))),
            Verdict::AtRisk
        );
        let pushed_since_the_check = vouched_offer(copy_with("newer"));
        assert_eq!(verdict_with(pushed_since_the_check), Verdict::AtRisk);
    }

    #[test]
    fn an_alternate_does_not_cover_a_volume() {
        let mounted = Details {
            is_volume: true,
            ..details()
        };
        let cover = Cover::NotServed("no".into());
        let mut facts = facts(&mounted, &cover);
        facts.offer = Some(offer(found("running")));
        assert_eq!(judge(&facts).verdict, Verdict::AtRisk);
    }

    #[test]
    fn an_alternate_does_not_count_while_the_failover_is_down() {
        let judgement = judge_uncached(|facts| {
            facts.offer = Some(vouched_offer(None));
            facts.is_failover_down = true;
        });
        assert_eq!(judgement.verdict, Verdict::AtRisk);
    }

    #[test]
    fn an_image_of_another_registry_is_unaffected_unless_it_is_gone() {
        let elsewhere = judge_uncached(|facts| facts.is_registry_down = false);
        assert_eq!(elsewhere.verdict, Verdict::Unaffected);
        let gone = judge_uncached(|facts| {
            facts.is_registry_down = false;
            facts.upstream = not_found();
        });
        assert_eq!(gone.verdict, Verdict::Gone);
    }
}
