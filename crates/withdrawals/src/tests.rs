//! Which images a withdrawal covers.

use serde_json::json;

use super::*;

/// Withdraws the index `bad`, which lists `evil` and `shared`.
fn withdrawals() -> Withdrawals {
    let object = json!({
        "metadata": {"name": "bad"},
        "spec": {"image": format!("app:1@{}", Digest::of("bad")), "reason": "it mines"},
        "status": {"manifests": [Digest::of("evil"), Digest::of("shared")]},
    });
    Withdrawals::of(Withdrawal::of(serde_json::from_value(object).unwrap()))
}

fn is_covered(withdrawals: &Withdrawals, root: &str, children: &[&str]) -> bool {
    let content = ImageContent {
        without_platform: children.iter().map(Digest::of).collect(),
        ..ImageContent::bare(Digest::of(root))
    };
    withdrawals.of_content(&content).is_some()
}

#[test]
fn an_index_takes_its_platforms_along_and_spares_a_release_that_shares_one() {
    let withdrawals = withdrawals();
    assert!(is_covered(&withdrawals, "bad", &[]));
    assert!(is_covered(&withdrawals, "evil", &[]));
    assert!(is_covered(&withdrawals, "copy", &["evil"]));
    assert!(is_covered(&withdrawals, "rewrapped", &["shared", "evil"]));
    assert!(!is_covered(&withdrawals, "good", &["shared", "fine"]));
    assert!(!is_covered(&withdrawals, "other", &[]));
    assert!(withdrawals.of_child(&Digest::of("shared")).is_none());
}

#[test]
fn the_manifest_of_one_platform_takes_every_index_that_lists_it() {
    let withdrawals = Withdrawals::default();
    withdrawals.add(&Digest::of("arm"), "it mines");
    assert!(is_covered(&withdrawals, "index", &["amd", "arm"]));
    assert!(!is_covered(&withdrawals, "amd", &[]));

    let now = jiff::Timestamp::UNIX_EPOCH;
    let mut record = Record::new("app:1".parse().unwrap(), Digest::of("index"), now);
    assert!(withdrawals.of_record(&record).is_none());
    record.skipped.insert(Digest::of("arm"), None);
    assert!(withdrawals.of_record(&record).is_some());
}

#[test]
fn a_copy_counts_by_what_it_was_cut_from_and_not_by_what_it_has_replaced() {
    let bad = Digest::of("bad").to_string();
    let fixed = ImageCopy {
        digest: Some(Digest::of("fixed").to_string()),
        stands_for: [bad.clone()].into(),
        ..ImageCopy::default()
    };
    assert!(withdrawals().of_copy(&fixed).is_none());
    let cut = ImageCopy {
        cut_from: Some(bad),
        ..fixed
    };
    assert!(withdrawals().of_copy(&cut).is_some());
}
