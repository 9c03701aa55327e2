//! The decision against a model of a node: every kind of image under every failure, and random
//! histories of both.

use std::time::Duration;

use image_usage::pods::PullPolicy;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{Digest, api::cache::Access};
use proptest::{
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use registry_access::pull_secrets::PullIdentity;

use super::*;

/// How long the model's kubelet takes to report that a name has failed.
const REPORT_SECONDS: i64 = 10;
/// Longer than the longest pause and a kubelet's longest back-off together.
const SETTLE_SECONDS: i64 = 700;

/// A digest and an init container are routed like any other image, so they have no kind of their
/// own here.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Public,
    BySecret,
    ByNodeLogin,
    OnlyOnNode,
    Always,
}

const KINDS: [Kind; 5] = [
    Kind::Public,
    Kind::BySecret,
    Kind::ByNodeLogin,
    Kind::OnlyOnNode,
    Kind::Always,
];

/// What is up. Neither name needs cluster DNS, and a node that loses power is a proxy that is away.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Availability {
    registry: bool,
    cache: bool,
    proxy: bool,
    /// The runtime will not use the proxy, although that is ready. No fact shows this.
    distrusted: bool,
}

fn every_weather() -> Vec<Availability> {
    let of_bits = |bits: u8| Availability {
        registry: bits & 1 == 0,
        cache: bits & 2 == 0,
        proxy: bits & 4 == 0,
        distrusted: bits & 8 != 0,
    };
    (0..16).map(of_bits).collect()
}

/// One container on one node.
#[derive(Clone, Debug)]
struct Model {
    kind: Kind,
    policy: RewritePolicy,
    /// The name under which the node holds the image.
    held: Option<Name>,
    name: Name,
    /// When the kubelet began to try `name`.
    trying_since: i64,
    now: i64,
    moves: Vec<Move>,
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// Whether a kubelet that began to pull this long ago is showing the failure of a retry. Its
/// back-off doubles from 10 s.
fn is_retry_reported(seconds: i64) -> bool {
    let mut backoff = 10;
    let mut retry = backoff;
    while retry + 2 * REPORT_SECONDS <= seconds {
        backoff = (backoff * 2).min(300);
        retry += backoff;
    }
    seconds >= retry + REPORT_SECONDS
}

fn identity(secrets: &[&str]) -> PullIdentity {
    let secrets = secrets.iter().map(|name| (*name).into()).collect();
    PullIdentity {
        namespace: "shop".into(),
        service_account: Some("default".into()),
        secrets,
    }
}

fn image_facts(kind: Kind) -> ImageFacts {
    let failure = match kind {
        Kind::ByNodeLogin => Some(("Unauthorized".to_owned(), "refused".to_owned())),
        Kind::OnlyOnNode => Some(("NotFound".to_owned(), "absent".to_owned())),
        _ => None,
    };
    let access = Access {
        accepted: vec!["Secret shop/login".into()],
        refused: vec!["ServiceAccount shop/default".into()],
        ..Access::default()
    };
    ImageFacts {
        image: "r.example/app:1".parse().unwrap(),
        is_ready: failure.is_none(),
        served_digest: failure.is_none().then(|| Digest::of("root")),
        is_outdated: false,
        is_pinned: false,
        failure,
        refresh_failure: None,
        is_node_copy: false,
        is_unconfirmed: false,
        access: (kind == Kind::BySecret).then_some(access),
        missing_platforms: Vec::new(),
    }
}

fn proxies(are_up: bool) -> Proxies {
    Proxies {
        are_ready: are_up,
        are_running: are_up,
        has_cri_o: false,
    }
}

fn always() -> Settings {
    Settings {
        rewrite_policy: RewritePolicy::Always,
        ..Settings::default()
    }
}

/// The facts of a routed container in a cluster where everything is up.
fn facts<'a>(
    settings: &'a Settings,
    identity: &'a PullIdentity,
    image: Option<&'a ImageFacts>,
) -> Facts<'a> {
    Facts {
        settings,
        scope: Scope::Routed,
        pull_policy: PullPolicy::IfNotPresent,
        identity,
        platforms: &[],
        is_short_name: false,
        proxies: proxies(true),
        is_cache_ready: true,
        image,
        is_held_by_peers: false,
        node_only: None,
        is_registry_failing: false,
        is_withdrawn: false,
    }
}

impl Model {
    fn admit(
        kind: Kind,
        policy: RewritePolicy,
        held: Option<Name>,
        availability: Availability,
    ) -> Self {
        let held = match kind {
            Kind::OnlyOnNode => Some(Name::Original),
            // No proxy has ever served this one.
            Kind::ByNodeLogin => held.map(|_| Name::Original),
            _ => held,
        };
        let mut model = Self {
            kind,
            policy,
            held,
            name: Name::Original,
            trying_since: 0,
            now: 0,
            moves: Vec::new(),
        };
        if let Decision::Use(name) =
            model.with_facts(availability, |facts| decide(facts, Occasion::Admission))
        {
            model.name = name;
        }
        model
    }

    fn with_facts<T>(&self, availability: Availability, judge: impl FnOnce(&Facts) -> T) -> T {
        let settings = Settings {
            rewrite_policy: self.policy,
            ..Settings::default()
        };
        let identity = identity(&["login"]);
        let image = image_facts(self.kind);
        judge(&Facts {
            pull_policy: if self.kind == Kind::Always {
                PullPolicy::Always
            } else {
                PullPolicy::IfNotPresent
            },
            proxies: proxies(availability.proxy),
            is_cache_ready: availability.cache,
            ..facts(&settings, &identity, Some(&image))
        })
    }

    /// Whether the container would really start under `name`.
    fn starts(&self, name: Name, availability: Availability) -> bool {
        if self.held == Some(name) && self.kind != Kind::Always {
            return true;
        }
        let is_public = matches!(self.kind, Kind::Public | Kind::Always);
        let is_served = availability.cache && (is_public || self.kind == Kind::BySecret);
        match name {
            Name::Original => availability.registry && self.kind != Kind::OnlyOnNode,
            Name::Proxy => {
                availability.proxy
                    && !availability.distrusted
                    && (is_served || (is_public && availability.registry))
            }
        }
    }

    /// Whether the same pod would start in a cluster that never had kuik.
    fn control_starts(&self, availability: Availability) -> bool {
        let without_kuik = Self {
            held: self.held.map(|_| Name::Original),
            ..self.clone()
        };
        without_kuik.starts(Name::Original, availability)
    }

    /// Lets time pass, and tells whether the container has started.
    fn run(&mut self, availability: Availability, seconds: i64) -> bool {
        let end = self.now + seconds;
        while self.now < end {
            if self.starts(self.name, availability) {
                return true;
            }
            self.now += 5;
            let reported = self.trying_since + REPORT_SECONDS;
            if self.now < reported {
                continue;
            }
            let last_move = self.moves.last();
            let pod_moved_at = last_move.map(|last| last.time.0);
            let failure = Failure {
                name: self.name,
                since: at(reported),
                has_retry_failed: is_retry_reported(self.now - self.trying_since),
                last_move,
                pod_moved_at,
                now: at(self.now),
            };
            if let Decision::Use(name) = self.with_facts(availability, |facts| {
                decide(facts, Occasion::FailedPull(failure))
            }) {
                assert_ne!(name, self.name);
                let time = Time(at(self.now));
                let count = failure.next_count();
                self.moves.push(Move {
                    image: String::new(),
                    time,
                    count,
                    is_rescue: false,
                    cause: String::new(),
                });
                self.name = name;
                self.trying_since = self.now;
            }
        }
        false
    }
}

#[test]
fn in_every_situation_ours_starts_wherever_the_control_does_and_as_the_audit_says() {
    for kind in KINDS {
        for availability in every_weather() {
            for policy in [RewritePolicy::Always, RewritePolicy::OnFailure] {
                for held in [None, Some(Name::Original), Some(Name::Proxy)] {
                    let mut model = Model::admit(kind, policy, held, availability);
                    let is_covered =
                        model.with_facts(availability, |facts| facts.survives_outage().is_ok());
                    let must_start = model.control_starts(availability)
                        || (is_covered && !availability.distrusted);
                    let has_started = model.run(availability, 90);
                    assert!(
                        has_started || !must_start,
                        "{availability:?} leaves {model:?} stuck"
                    );

                    if !has_started && !is_covered {
                        model.run(availability, 7200);
                        assert_eq!(model.name, Name::Original, "{availability:?}");
                        assert!(
                            model.moves.len() <= 2,
                            "{availability:?} makes {model:?} flap"
                        );
                    }
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7439), failure_persistence: None, ..Config::with_cases(1000) })]

    #[test]
    fn through_any_history_it_backs_off_and_ends_on_a_name_that_works(
        kind in select(&KINDS[..]),
        policy in select(&[RewritePolicy::Always, RewritePolicy::OnFailure][..]),
        held in select(&[None, Some(Name::Original), Some(Name::Proxy)][..]),
        history in prop::collection::vec((select(every_weather()), 5..200_i64), 1..20),
        last in select(every_weather()),
    ) {
        let mut model = Model::admit(kind, policy, held, history[0].0);
        // The history is kept hostile, since a container that has started tells nothing more.
        let mut has_started = false;
        for (availability, seconds) in history {
            let outage = Availability { registry: false, distrusted: true, ..availability };
            has_started = has_started || model.run(outage, seconds);
        }
        has_started = has_started || model.run(last, SETTLE_SECONDS);

        let is_served = model.with_facts(last, |facts| facts.outlook() == Outlook::Served) && !last.distrusted;
        prop_assert!(has_started || !(model.control_starts(last) || is_served), "{model:?} is stuck");
        for pair in model.moves.windows(2).filter(|pair| pair[0].count > 2) {
            let pause = pair[0].time.0.duration_until(pair[1].time.0).as_secs();
            prop_assert!(pause >= (10 << (pair[0].count - 3).min(5)).min(300), "{model:?} flaps");
        }
    }
}

fn first_failure(name: Name) -> Occasion<'static> {
    Occasion::FailedPull(Failure {
        name,
        since: at(0),
        has_retry_failed: false,
        last_move: None,
        pod_moved_at: None,
        now: at(0),
    })
}

#[test]
fn admission_makes_no_rewrite_that_is_known_to_fail() {
    let settings = always();
    let stranger = identity(&[]);
    let private = image_facts(Kind::BySecret);
    let refused = image_facts(Kind::ByNodeLogin);
    let unknown = facts(&settings, &stranger, None);
    assert_eq!(
        decide(&unknown, Occasion::Admission),
        Decision::Use(Name::Proxy)
    );
    for known_to_fail in [
        Facts {
            proxies: proxies(false),
            ..unknown.clone()
        },
        Facts {
            node_only: Some(NodeOnly::Login),
            ..unknown.clone()
        },
        Facts {
            image: Some(&private),
            ..unknown.clone()
        },
        Facts {
            image: Some(&refused),
            ..unknown.clone()
        },
    ] {
        assert_eq!(
            decide(&known_to_fail, Occasion::Admission),
            Decision::Keep,
            "{known_to_fail:?}"
        );
    }
}

#[test]
fn what_cannot_be_moved_back_is_rewritten_only_if_it_is_served() {
    let settings = always();
    let identity = identity(&[]);
    let image = image_facts(Kind::Public);
    assert_eq!(
        decide(&facts(&settings, &identity, None), Occasion::FinalAdmission),
        Decision::Keep
    );
    assert_eq!(
        decide(
            &facts(&settings, &identity, Some(&image)),
            Occasion::FinalAdmission
        ),
        Decision::Use(Name::Proxy)
    );
}

#[test]
fn the_default_rewrites_a_cached_image_only_while_its_registry_fails() {
    let settings = Settings::default();
    let identity = identity(&[]);
    let image = image_facts(Kind::Public);
    let admit = |image, is_registry_failing| {
        decide(
            &Facts {
                is_registry_failing,
                ..facts(&settings, &identity, image)
            },
            Occasion::Admission,
        )
    };
    assert_eq!(admit(Some(&image), true), Decision::Use(Name::Proxy));
    assert_eq!(admit(Some(&image), false), Decision::Keep);
    assert_eq!(admit(None, true), Decision::Keep);
}

#[test]
fn a_mirror_gives_original_names_back_and_never_the_proxys() {
    let settings = Settings {
        rewrite_images: false,
        ..Settings::default()
    };
    let identity = identity(&[]);
    let cached = image_facts(Kind::Public);
    let refused = image_facts(Kind::ByNodeLogin);
    assert_eq!(
        decide(
            &facts(&settings, &identity, Some(&cached)),
            Occasion::Admission
        ),
        Decision::Keep
    );
    assert_eq!(
        decide(
            &facts(&settings, &identity, Some(&cached)),
            first_failure(Name::Original)
        ),
        Decision::Keep
    );
    let restored = decide(
        &facts(&settings, &identity, Some(&refused)),
        first_failure(Name::Proxy),
    );
    assert_eq!(restored, Decision::Use(Name::Original));
}

#[test]
fn a_proxy_that_is_away_gets_the_restore_delay_once_for_each_pod() {
    let settings = Settings::default();
    let identity = identity(&[]);
    let away = Facts {
        proxies: proxies(false),
        ..facts(&settings, &identity, None)
    };
    assert_eq!(
        decide(&away, first_failure(Name::Proxy)),
        Decision::Wait(Duration::from_secs(20))
    );
    let second_container = Failure {
        name: Name::Proxy,
        since: at(30),
        has_retry_failed: false,
        last_move: None,
        pod_moved_at: Some(at(0)),
        now: at(30),
    };
    assert_eq!(
        decide(&away, Occasion::FailedPull(second_container)),
        Decision::Use(Name::Original)
    );
}

#[test]
fn a_name_that_may_work_is_left_only_after_a_retry_has_failed() {
    let settings = Settings::default();
    let identity = identity(&[]);
    let image = image_facts(Kind::Public);
    let served = facts(&settings, &identity, Some(&image));
    let without_cache = Facts {
        is_cache_ready: false,
        ..served.clone()
    };
    for (facts, name, other) in [
        (&served, Name::Proxy, Name::Original),
        (&without_cache, Name::Original, Name::Proxy),
    ] {
        let decision = |has_retry_failed| {
            let failure = Failure {
                name,
                since: at(0),
                has_retry_failed,
                last_move: None,
                pod_moved_at: None,
                now: at(600),
            };
            decide(facts, Occasion::FailedPull(failure))
        };
        assert_eq!(decision(false), Decision::Keep);
        assert_eq!(decision(true), Decision::Use(other));
    }
}

#[test]
fn the_way_back_to_a_name_that_has_failed_before_waits_for_a_failed_retry() {
    let settings = Settings::default();
    let identity = identity(&[]);
    let without_cache = Facts {
        is_cache_ready: false,
        ..facts(&settings, &identity, None)
    };
    let moved = Move {
        image: String::new(),
        time: Time(at(0)),
        count: 1,
        is_rescue: false,
        cause: String::new(),
    };
    let decision = |last_move, has_retry_failed| {
        let failure = Failure {
            name: Name::Proxy,
            since: at(10),
            has_retry_failed,
            last_move,
            pod_moved_at: None,
            now: at(10),
        };
        decide(&without_cache, Occasion::FailedPull(failure))
    };
    assert_eq!(decision(None, false), Decision::Use(Name::Original));
    assert_eq!(decision(Some(&moved), false), Decision::Keep);
    assert_eq!(decision(Some(&moved), true), Decision::Use(Name::Original));
}

#[test]
fn a_registry_is_judged_by_its_other_images_only_while_none_is_cached() {
    let refused = image_facts(Kind::ByNodeLogin).registry_keys();
    let mixed = [refused.clone(), image_facts(Kind::Public).registry_keys()].concat();
    let judge = |keys: &[RegistryKey], secrets| {
        NodeOnly::of("r.example", &identity(secrets), |key| keys.contains(key))
    };
    assert_eq!(judge(&refused, &[]), Some(NodeOnly::Login));
    assert_eq!(judge(&refused, &["login"]), None);
    assert_eq!(judge(&mixed, &[]), None);
}

#[test]
fn a_tag_that_only_a_node_vouches_for_is_given_after_a_failure_and_only_to_its_namespaces() {
    let settings = always();
    let identity = identity(&["login"]);
    let for_namespace = |namespace: &str| ImageFacts {
        is_node_copy: true,
        is_unconfirmed: true,
        access: Some(Access {
            namespaces: vec![namespace.into()],
            ..Access::default()
        }),
        ..image_facts(Kind::Public)
    };

    let image = for_namespace("shop");
    let ours = facts(&settings, &identity, Some(&image));
    assert_eq!(decide(&ours, Occasion::Admission), Decision::Keep);
    assert_eq!(decide(&ours, Occasion::FinalAdmission), Decision::Keep);
    let rescue = decide(&ours, first_failure(Name::Original));
    assert_eq!(rescue, Decision::Use(Name::Proxy));

    let image = for_namespace("billing");
    let theirs = facts(&settings, &identity, Some(&image));
    assert_eq!(theirs.survives_outage(), Err(Obstacle::OtherNamespace));
    assert_eq!(
        decide(&theirs, first_failure(Name::Original)),
        Decision::Keep
    );
}

#[test]
fn with_the_cache_down_a_private_image_on_other_nodes_is_served_only_to_an_accepted_login() {
    let image = image_facts(Kind::BySecret);
    let with_peers = |peers, secrets: &[&str], is_held_by_peers| {
        let settings = Settings {
            peers,
            ..Settings::default()
        };
        let identity = identity(secrets);
        let facts = Facts {
            is_cache_ready: false,
            is_held_by_peers,
            ..facts(&settings, &identity, Some(&image))
        };
        facts.outlook()
    };
    let outlook = |secrets: &[&str], is_held_by_peers| with_peers(true, secrets, is_held_by_peers);
    let cache_down = Outlook::Fails(Obstacle::CacheDown);
    assert_eq!(with_peers(false, &["login"], true), cache_down);
    assert_eq!(outlook(&["login"], true), Outlook::ServedByPeers);
    assert_eq!(outlook(&["login"], false), cache_down);
    assert_eq!(outlook(&["unchecked"], true), cache_down);
}

/// A failure under the original name whose every delay is over.
fn failed_for_long() -> Occasion<'static> {
    Occasion::FailedPull(Failure {
        name: Name::Original,
        since: at(0),
        has_retry_failed: true,
        last_move: None,
        pod_moved_at: None,
        now: at(600),
    })
}

#[test]
fn a_pod_never_gets_or_keeps_the_proxys_name_for_a_private_image_until_its_login_is_accepted() {
    let settings = always();
    let image = image_facts(Kind::BySecret);
    for is_cache_ready in [true, false] {
        for secrets in [&[][..], &["unchecked"]] {
            let stranger = identity(secrets);
            let facts = Facts {
                is_cache_ready,
                ..facts(&settings, &stranger, Some(&image))
            };
            assert_eq!(decide(&facts, Occasion::Admission), Decision::Keep);
            assert_eq!(decide(&facts, failed_for_long()), Decision::Keep);
            let by_hand = decide(&facts, Occasion::AdmissionWithProxyName);
            assert_eq!(by_hand, Decision::Use(Name::Original));
        }
    }
    let owner = identity(&["login"]);
    let facts = facts(&settings, &owner, Some(&image));
    assert_eq!(
        decide(&facts, Occasion::AdmissionWithProxyName),
        Decision::Keep
    );
}

#[test]
fn a_private_image_keeps_its_name_where_the_cache_cannot_ask_or_follow_its_registry() {
    let settings = Settings {
        peers: true,
        ..always()
    };
    let owner = identity(&["login"]);
    let current = image_facts(Kind::BySecret);
    let outdated = ImageFacts {
        is_outdated: true,
        ..current.clone()
    };
    let by_peers = Facts {
        is_cache_ready: false,
        is_held_by_peers: true,
        ..facts(&settings, &owner, Some(&current))
    };
    for facts in [by_peers, facts(&settings, &owner, Some(&outdated))] {
        assert_eq!(decide(&facts, Occasion::Admission), Decision::Keep);
        let restored = decide(&facts, first_failure(Name::Proxy));
        assert_eq!(restored, Decision::Use(Name::Original));
        let rescued = decide(&facts, first_failure(Name::Original));
        assert_eq!(rescued, Decision::Use(Name::Proxy));
    }
}

#[test]
fn behind_a_mirror_only_a_pod_that_has_failed_is_renamed_even_where_the_mirror_is_not_read() {
    let settings = Settings {
        mirror: Some(true),
        ..Settings::default()
    };
    let identity = identity(&[]);
    let image = image_facts(Kind::Public);
    let mirrored = Facts {
        is_registry_failing: true,
        ..facts(&settings, &identity, Some(&image))
    };
    assert_eq!(decide(&mirrored, Occasion::Admission), Decision::Keep);

    let bypassed = Facts {
        proxies: Proxies {
            are_ready: false,
            ..proxies(true)
        },
        ..mirrored
    };
    let rescued = decide(&bypassed, first_failure(Name::Original));
    assert_eq!(rescued, Decision::Use(Name::Proxy));
    let of_an_operator = Facts {
        scope: Scope::CacheOnly(Exclusion::Operator("label".into())),
        ..bypassed
    };
    assert_eq!(of_an_operator.survives_outage(), Err(Obstacle::NoProxy));
}

#[test]
fn a_nodes_login_covers_a_pod_only_through_the_mirror() {
    let identity = identity(&[]);
    let mut image = image_facts(Kind::BySecret);
    image.access.as_mut().unwrap().node_login = true;
    for has_mirror in [true, false] {
        let settings = Settings {
            mirror: Some(has_mirror),
            ..Settings::default()
        };
        let facts = facts(&settings, &identity, Some(&image));
        assert_eq!(facts.survives_outage().is_ok(), has_mirror);
        assert_eq!(decide(&facts, failed_for_long()), Decision::Keep);
    }
}

#[test]
fn under_cri_o_a_short_name_is_left_alone_and_is_not_called_covered() {
    let settings = always();
    let identity = identity(&[]);
    let image = image_facts(Kind::Public);
    let short = Facts {
        is_short_name: true,
        ..facts(&settings, &identity, Some(&image))
    };
    assert_eq!(
        decide(&short, Occasion::Admission),
        Decision::Use(Name::Proxy)
    );

    let on_cri_o = Facts {
        proxies: Proxies {
            has_cri_o: true,
            ..proxies(true)
        },
        ..short
    };
    assert_eq!(decide(&on_cri_o, Occasion::Admission), Decision::Keep);
    assert_eq!(decide(&on_cri_o, failed_for_long()), Decision::Keep);
    let excluded = Obstacle::Excluded(Exclusion::ShortName);
    assert_eq!(on_cri_o.survives_outage(), Err(excluded));
}

#[test]
fn a_failure_is_told_without_the_pull_secrets_of_other_namespaces() {
    let message = "it answered 401; Secret blog/login does not exist; Secret shop/own is malformed: \
                   no auths; ServiceAccount blog/deploy does not exist";
    let image = ImageFacts {
        failure: Some(("Unauthorized".into(), message.into())),
        ..image_facts(Kind::ByNodeLogin)
    };
    assert_eq!(
        image.failure_for("shop").unwrap(),
        "it answered 401; Secret shop/own is malformed: no auths"
    );
}
