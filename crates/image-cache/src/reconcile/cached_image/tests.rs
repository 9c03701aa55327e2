//! What a pass decides for a CachedImage, and the status that it writes.

use std::time::Duration;

use controller_kit::watch::Key;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kuik_core::{
    Digest, ImageRef,
    api::cache::{CACHED_IMAGE_FINALIZER, CachedImage, CachedImageSpec, RECORDED, Request},
    conditions,
    record::Record,
};
use oci_registry::{Error, Finding};
use serde_json::json;

use super::{
    decide::{Plan, decide},
    observed::Observed,
};
use crate::{
    fill::{FillError, Outcome, Stage},
    reconcile::{Timing, upstream_check::Observation},
};

const HOUR: Duration = Duration::from_secs(3600);

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

struct World {
    object: CachedImage,
    image: ImageRef,
    record: Record,
}

/// An image that was cached at second 100, and whose status says so.
fn cached() -> World {
    let image: ImageRef = "nginx:1".parse().unwrap();
    let mut object = CachedImage::new(
        "nginx",
        CachedImageSpec {
            source_image: "nginx:1".into(),
            ..Default::default()
        },
    );
    object.metadata.finalizers = Some(vec![CACHED_IMAGE_FINALIZER.into()]);
    let record = Record {
        skipped: [(Digest::of("arm"), Some("linux/arm64/v8".into()))].into(),
        ..Record::new(image.clone(), Digest::of("root"), at(100))
    };
    let mut world = World {
        object,
        image,
        record,
    };
    world.object.status = Some(
        world
            .plan(100, |observed| observed.outcome = Some(ended(100, None)))
            .status,
    );
    world
}

fn ended(second: i64, error: Option<FillError>) -> Outcome {
    let finding = match &error {
        Some(FillError::Upstream { cause, .. }) => Err(cause.clone()).into(),
        _ => Finding::Present(Digest::of("root")),
    };
    Outcome {
        running_digests: Default::default(),
        started: at(second),
        finished: at(second),
        finding: Some(finding),
        error,
        rejection: None,
        retry_at: at(second + 30),
        inputs: 0,
        failures: 1,
    }
}

fn unreachable() -> Option<FillError> {
    Some(
        oci_registry::Error::Unreachable {
            host: "r.example".into(),
            cause: "refused".into(),
        }
        .into(),
    )
}

impl World {
    fn plan(&self, now: i64, change: impl FnOnce(&mut Observed)) -> Plan {
        let mut observed = Observed {
            running_digests: Default::default(),
            object: &self.object,
            image: &self.image,
            pods: vec![Key::new("shop", "web")],
            workloads: Vec::new(),
            backend_error: None,
            hold_error: None,
            access: None,
            withdrawal: None,
            tag_hold: None,
            just_admitted: false,
            owner: None,
            update_interval: None,
            stored: Some(&self.record),
            platforms: vec!["amd64".parse().unwrap()],
            stage: None,
            outcome: None,
            inputs_changed: false,
            forced_since: None,
            overdue_since: self
                .object
                .spec
                .expires_at
                .as_ref()
                .map(|date| date.0)
                .filter(|date| *date <= at(now)),
            check: None,
            pull_ahead: Default::default(),
            timing: Timing {
                expiry_delay: HOUR,
                check_interval: None,
            },
        };
        change(&mut observed);
        decide(&observed, at(now))
    }
}

#[test]
fn a_failure_to_record_is_shown_from_an_edit_until_the_store_has_it() {
    let mut world = cached();
    let shows_failure = |world: &mut World, hold_error: Option<&'static str>| {
        let status = world
            .plan(200, |observed| observed.hold_error = hold_error)
            .status;
        assert!(status.is_cached);
        let is_shown = conditions::find_false(&status.conditions, RECORDED).is_some();
        world.object.status = Some(status);
        is_shown
    };
    assert!(!shows_failure(&mut world, Some("slow")));

    world.object.spec.retain = true;
    world.object.metadata.generation = Some(2);
    assert!(shows_failure(&mut world, Some("full")));
    assert!(shows_failure(&mut world, Some("full")));
    assert!(!shows_failure(&mut world, None));
}

#[test]
fn a_cached_image_in_use_is_at_rest_even_after_a_restart() {
    let world = cached();
    let plan = world.plan(9_000, |_| {});
    assert_eq!(Some(plan.status), world.object.status);
    assert!(
        !plan.fill && plan.patch.is_none() && plan.events.is_empty() && plan.wake_after.is_none()
    );
}

#[test]
fn an_unused_image_gets_a_date_and_expires_on_it() {
    let mut world = cached();
    let plan = world.plan(0, |observed| observed.pods.clear());
    assert_eq!(
        plan.patch,
        Some(json!({"spec": {"expiresAt": "1970-01-01T01:00:00Z"}}))
    );
    world.object.spec.expires_at = Some(Time(at(3600)));
    assert_eq!(
        world
            .plan(3599, |observed| observed.pods.clear())
            .wake_after,
        Some(Duration::from_secs(1))
    );
    let overdue = world.plan(3600, |observed| {
        observed.pods.clear();
        observed.outcome = Some(ended(3600, None));
    });
    assert!(overdue.expire);
}

#[test]
fn an_old_date_never_deletes_what_is_used_retained_or_being_admitted() {
    let mut world = cached();
    world.object.spec.expires_at = Some(Time(at(1)));
    let cleared = Some(json!({"spec": {"expiresAt": null}}));
    let used = world.plan(200, |_| {});
    assert_eq!((used.expire, &used.patch), (false, &cleared));
    let admitted = world.plan(200, |observed| {
        observed.pods.clear();
        observed.just_admitted = true;
        observed.outcome = Some(ended(200, None));
    });
    assert!(!admitted.expire && admitted.wake_after.is_some());
    world.object.spec.retain = true;
    let retained = world.plan(200, |observed| observed.pods.clear());
    assert_eq!((retained.expire, &retained.patch), (false, &cleared));
}

#[test]
fn a_failed_refresh_stays_ready_and_is_retried_after_its_backoff_or_a_restart() {
    let mut world = cached();
    let plan = world.plan(200, |observed| {
        observed.outcome = Some(ended(200, unreachable()))
    });
    assert_eq!(
        (plan.status.phase.as_deref(), plan.status.up_to_date),
        (Some("Ready"), false)
    );
    assert_eq!(
        (plan.fill, plan.wake_after),
        (false, Some(Duration::from_secs(30)))
    );
    assert_eq!(
        plan.events
            .iter()
            .map(|event| event.reason)
            .collect::<Vec<_>>(),
        ["CacheFailed"]
    );
    world.object.status = Some(plan.status);
    let again = world.plan(230, |observed| {
        observed.outcome = Some(ended(200, unreachable()))
    });
    assert!(again.fill && again.events.is_empty());
    assert!(world.plan(201, |_| {}).fill);
}

#[test]
fn new_credentials_cut_a_backoff_short() {
    let plan = cached().plan(201, |observed| {
        observed.stored = None;
        observed.inputs_changed = true;
        observed.outcome = Some(ended(200, unreachable()));
    });
    assert_eq!(
        (plan.fill, plan.status.phase.as_deref()),
        (true, Some("ErrImagePull"))
    );
}

#[test]
fn a_tag_is_refreshed_on_its_interval() {
    let plan = |now| cached().plan(now, |observed| observed.update_interval = Some(HOUR));
    assert_eq!((plan(100).fill, plan(100).wake_after), (false, Some(HOUR)));
    assert!(plan(3700).fill);
}

#[test]
fn force_update_is_answered_only_by_a_fill_that_began_after_it() {
    let plan = |started| {
        cached().plan(300, |observed| {
            observed.forced_since = Some(at(200));
            observed.outcome = Some(ended(started, None));
        })
    };
    assert!(plan(199).fill && plan(199).patch.is_none());
    assert!(
        !plan(200).fill
            && plan(200)
                .patch
                .unwrap()
                .to_string()
                .contains("forceUpdate\":null")
    );
}

#[test]
fn a_new_platform_is_fetched_only_if_upstream_offers_it() {
    let fills = |platform: &str| {
        cached()
            .plan(200, |observed| {
                observed.platforms.push(platform.parse().unwrap())
            })
            .fill
    };
    assert!(fills("arm64") && !fills("s390x"));
}

#[test]
fn a_lost_copy_is_not_ready() {
    let plan = cached().plan(200, |observed| observed.stored = None);
    assert_eq!(
        (
            plan.fill,
            plan.status.is_cached,
            plan.status.phase.as_deref()
        ),
        (true, false, Some("Synchronizing"))
    );
    let plan = cached().plan(200, |observed| {
        observed.stored = None;
        observed.stage = Some(Stage::Downloading);
    });
    assert_eq!(
        (plan.fill, plan.status.phase.as_deref()),
        (false, Some("Pulling"))
    );
}

#[test]
fn the_list_of_pods_is_capped_and_the_count_is_exact() {
    let plan = cached().plan(200, |observed| {
        observed.pods = (0..10_000).map(|n| Key::new("a", &n.to_string())).collect()
    });
    let used_by = plan.status.used_by.unwrap();
    assert_eq!((used_by.count, used_by.pods.len()), (10_000, 50));
}

#[test]
fn nothing_is_ready_or_filled_while_the_store_is_away() {
    let plan = cached().plan(200, |observed| {
        observed.backend_error = Some("refused".into())
    });
    assert_eq!(
        (
            plan.fill,
            plan.status.is_cached,
            plan.status.phase.as_deref()
        ),
        (false, false, Some("ErrImagePull"))
    );
}

#[test]
fn a_workload_keeps_an_image_and_a_request_keeps_it_until_it_lapses() {
    let mut world = cached();
    let named = world.plan(200, |observed| {
        observed.pods.clear();
        observed.workloads = vec!["CronJob a/b".into()];
    });
    assert!(named.patch.is_none() && named.status.last_used.is_none());

    world.object.spec.requests.insert(
        "sync".into(),
        Request {
            until: Some(Time(at(300))),
            ..Request::default()
        },
    );
    let before = world.plan(200, |observed| observed.pods.clear());
    assert_eq!(
        (before.patch, before.wake_after),
        (None, Some(Duration::from_secs(100)))
    );
    let after = world.plan(300, |observed| observed.pods.clear());
    assert_eq!(
        after.patch,
        Some(json!({"spec": {"expiresAt": "1970-01-01T01:05:00Z", "requests": {"sync": null}}}))
    );
    assert_eq!(after.status.last_used, Some(Time(at(300))));
}

fn not_found() -> Error {
    Error::NotFound {
        host: "r.example".into(),
        detail: String::new(),
    }
}

impl World {
    /// Takes in a check that has ended at `now`, and gives the plan.
    fn check(&mut self, now: i64, finding: Finding<Digest>) -> Plan {
        let plan = self.plan(now, |observed| {
            observed.timing.check_interval = Some(HOUR);
            observed.outcome = Some(ended(100, None));
            observed.check = Some(Observation {
                at: at(now),
                finding: Some(finding),
            });
        });
        self.object.status = Some(plan.status.clone());
        plan
    }
}

fn reasons(plan: &Plan) -> Vec<&str> {
    plan.events.iter().map(|event| event.reason).collect()
}

#[test]
fn upstream_is_checked_on_its_interval_and_no_answer_starts_a_fill() {
    let mut world = cached();
    let is_due = |now| {
        world
            .plan(now, |observed| observed.timing.check_interval = Some(HOUR))
            .check
    };
    assert!(!is_due(3699) && is_due(3700));

    let moved = world.check(3700, Finding::Present(Digest::of("newer")));
    assert_eq!(world.object.upstream_state(), Some("Moved"));
    assert_eq!(reasons(&moved), ["TagMoved"]);
    assert!(!moved.fill && !moved.check && !moved.status.up_to_date);

    let lost = world.check(7300, Finding::Absent(not_found()));
    assert_eq!(world.object.upstream_state(), Some("Lost"));
    assert_eq!(reasons(&lost), ["LastCopy"]);
    assert!(!lost.fill && lost.status.is_cached);
}

#[test]
fn a_check_that_settles_nothing_leaves_the_state_and_is_repeated_soon() {
    let unknown = || Finding::Unknown(Error::Invalid("a web page".into()));
    let mut world = cached();
    let plan = world.check(200, unknown());
    assert_eq!(world.object.upstream_state(), Some("Same"));
    assert!(plan.status.available_upstream);
    assert_eq!(plan.wake_after, Some(Duration::from_secs(300)));

    world.check(300, Finding::Absent(not_found()));
    world.check(400, unknown());
    assert_eq!(world.object.upstream_state(), Some("Lost"));
}

#[test]
fn a_last_copy_expires_only_after_a_warning_and_its_notice() {
    let mut world = cached();
    world.check(200, Finding::Absent(not_found()));
    world.object.spec.expires_at = Some(Time(at(1)));

    let warned = world.plan(300, |observed| observed.pods.clear());
    assert_eq!(reasons(&warned), ["LastCopyUnused"]);
    assert_eq!((warned.expire, warned.wake_after), (false, Some(HOUR)));

    world.object.status = Some(warned.status);
    assert!(!world.plan(3899, |observed| observed.pods.clear()).expire);
    assert!(world.plan(3900, |observed| observed.pods.clear()).expire);
}

/// The plan at second 1,000 for an unused image that is past its date, after this check if any.
fn overdue_plan(finding: Option<Finding<Digest>>, expiry_delay: Duration) -> Plan {
    let mut world = cached();
    world.object.spec.expires_at = Some(Time(at(900)));
    world.plan(1_000, |observed| {
        observed.pods.clear();
        observed.timing = Timing {
            expiry_delay,
            check_interval: Some(HOUR),
        };
        observed.check = finding.map(|finding| Observation {
            at: at(1_000),
            finding: Some(finding),
        });
    })
}

#[test]
fn upstream_is_asked_once_more_before_an_image_expires() {
    let unchecked = overdue_plan(None, HOUR);
    assert!(unchecked.check && !unchecked.expire);

    let present = Finding::Present(Digest::of("root"));
    assert!(overdue_plan(Some(present), HOUR).expire);
}

#[test]
fn only_a_clear_answer_after_its_date_lets_an_image_expire() {
    let refused = Error::Unauthorized {
        host: "r.example".into(),
        status: 401,
        detail: String::new(),
    };
    for (finding, reason) in [
        (
            Some(Finding::Unknown(Error::Invalid("a web page".into()))),
            "InvalidReply",
        ),
        (Some(Finding::Unknown(refused)), "Unauthorized"),
        (None, "NoLogin"),
    ] {
        let mut world = cached();
        world.object.spec.expires_at = Some(Time(at(101)));
        let plan_at = |world: &World, now, finding: Option<Option<Finding<Digest>>>| {
            world.plan(now, |observed| {
                observed.pods.clear();
                observed.check = finding.map(|finding| Observation {
                    at: at(now),
                    finding,
                });
            })
        };
        let unasked = plan_at(&world, 102, None);
        assert!(
            unasked.check && !unasked.expire,
            "an answer from before the date is too old"
        );

        let deferred = plan_at(&world, 103, Some(finding.clone()));
        assert_eq!(reasons(&deferred), ["ExpiryDeferred"]);
        assert_eq!(deferred.status.conditions.last().unwrap().reason, reason);
        world.object.status = Some(deferred.status);
        let much_later = plan_at(&world, 1_000_000, Some(finding));
        assert!(
            !much_later.expire && much_later.events.is_empty() && much_later.wake_after.is_some()
        );

        let lost = plan_at(&world, 1_000_000, Some(Some(Finding::Absent(not_found()))));
        assert_eq!(
            lost.status.last_copy_kept_until,
            Some(Time(at(1_000_000) + HOUR))
        );
        assert!(!lost.expire);
    }
}

#[test]
fn nothing_expires_while_the_store_is_away() {
    let mut world = cached();
    world.object.spec.expires_at = Some(Time(at(101)));
    let plan = world.plan(200, |observed| {
        observed.pods.clear();
        observed.backend_error = Some("no answer".into());
    });
    assert!(!plan.expire);
}

#[test]
fn a_loss_that_the_last_check_finds_is_warned_of_however_short_the_delay() {
    for expiry_delay in [HOUR, Duration::ZERO] {
        let plan = overdue_plan(Some(Finding::Absent(not_found())), expiry_delay);
        assert!(!plan.expire && plan.wake_after.is_some());
        assert_eq!(reasons(&plan), ["LastCopy", "LastCopyUnused"]);
    }
}

#[test]
fn content_that_a_pod_has_pulled_for_itself_is_looked_into_once() {
    let world = cached();
    let fills = |running: &str, looked_into: &[&str]| {
        let plan = world.plan(200, |observed| {
            observed.running_digests = [Digest::of(running)].into();
            observed.outcome = Some(Outcome {
                running_digests: looked_into.iter().map(Digest::of).collect(),
                ..ended(100, None)
            });
        });
        plan.fill
    };
    assert!(fills("newer", &[]));
    assert!(!fills("older", &["older"]));
    assert!(!fills("root", &[]));
}
