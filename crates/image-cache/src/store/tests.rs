//! One suite, which runs on a directory and on a real SeaweedFS, and then what only one of the two
//! has.

use std::{fs, time::Duration};

use jiff::Timestamp;
use kuik_core::record::Visibility;
use kuik_tests::{bucket, eventually, image::noise, sandbox::Sandbox};
use object_store::multipart::MultipartStore;
use tempfile::TempDir;

use super::{
    bucket_lease::SWEEPS,
    scrub::{Scrubber, Verifier},
    *,
};
use crate::metrics::Counters;

const LEASE: Duration = Duration::from_secs(8);

/// A place for one store.
enum Place<'a> {
    Directory(TempDir),
    Prefix(&'a bucket::Bucket, String),
}

impl Place<'_> {
    async fn open(&self) -> anyhow::Result<Store> {
        let store = match self {
            Self::Directory(directory) => Store::on_disk(directory.path())?,
            Self::Prefix(server, location) => {
                let bucket = Bucket::new(bucket::builder(&server.endpoint), location, &[], LEASE)?;
                bucket.check_format().await?;
                Store::in_bucket(bucket)
            }
        };
        store.verify_contents().await?;
        Ok(store)
    }
}

async fn suite<'a>(place: impl Fn() -> Place<'a>) {
    a_blob_stays_while_an_image_or_a_fill_needs_it(place()).await;
    an_image_with_a_missing_or_unproven_blob_is_not_committed(place()).await;
    a_replaced_image_stays_for_its_grace_period(place()).await;
    a_large_blob_is_read_back_whole_and_in_part(place()).await;
    lost_and_damaged_content_is_found_and_mended(place()).await;
    a_wiped_store_is_made_again(place()).await;
    content_and_grants_outlive_a_record_that_is_lost(place()).await;
    a_failed_fill_is_kept_for_as_long_as_it_is_awaited(place()).await;
    a_partial_download_is_taken_up_only_from_its_own_repository(place()).await;
    grants_outlive_the_process_and_go_with_their_repository(place()).await;
    a_newer_format_and_foreign_data_are_refused(&place).await;
    format_1_opens(place()).await;
}

#[tokio::test]
async fn the_suite_passes_on_disk() {
    suite(|| Place::Directory(TempDir::new().unwrap())).await;
}

#[tokio::test]
#[ignore = "it needs SeaweedFS: run cargo xtask test"]
async fn the_suite_passes_on_s3() {
    let server = bucket::Bucket::start(&Sandbox::new().unwrap())
        .await
        .unwrap();
    let place = || {
        Place::Prefix(
            &server,
            format!("{}/{}", bucket::LOCATION, fastrand::u64(..)),
        )
    };
    suite(place).await;
    tokio::join!(
        a_fill_on_one_replica_is_safe_from_collection_on_another(place()),
        a_fill_waits_out_a_sweep_of_its_content(place()),
        what_a_dead_replica_left_is_cleared_after_a_lease(&server),
    );
}

fn record(image: &str, blobs: &[&str]) -> Record {
    let blank = Record::new(
        image.parse().unwrap(),
        Digest::of(blobs.concat()),
        Timestamp::UNIX_EPOCH,
    );
    Record {
        blobs: blobs
            .iter()
            .map(|blob| (Digest::of(blob), blob.len() as u64))
            .collect(),
        ..blank
    }
}

async fn lease(store: &Store, image: &str, blobs: &[&str]) -> GcLease {
    store
        .lease(store.index.pin(record(image, blobs)))
        .await
        .unwrap()
}

async fn put(store: &Store, lease: &GcLease, blob: &str) {
    store
        .put(&Digest::of(blob), Bytes::copy_from_slice(blob.as_bytes()))
        .await
        .unwrap();
    lease.pinned.prove(&Digest::of(blob));
}

async fn fill(store: &Store, image: &str, blobs: &[&str]) -> ImageRef {
    let lease = lease(store, image, blobs).await;
    for blob in blobs {
        put(store, &lease, blob).await;
    }
    store.commit(&lease).await.unwrap();
    lease.pinned.image.clone()
}

/// The short blobs of these tests that are stored, in order.
async fn stored(store: &Store) -> Vec<String> {
    let mut texts = Vec::new();
    let note = |all: &mut Vec<Digest>, digest, _| all.push(digest);
    for digest in &store.fold_content(Vec::new(), note).await.unwrap() {
        texts.push(
            String::from_utf8_lossy(
                &store
                    .backend
                    .read(&blob_key(digest))
                    .await
                    .unwrap()
                    .unwrap(),
            )
            .into_owned(),
        );
    }
    texts.sort();
    texts
}

/// Collects with no grace period, and with no fill awaited.
async fn collect_now(store: &Store) {
    store
        .collect(Duration::ZERO, &HashSet::new())
        .await
        .unwrap();
}

async fn a_blob_stays_while_an_image_or_a_fill_needs_it(place: Place<'_>) {
    let store = place.open().await.unwrap();
    let first = fill(&store, "a:1", &["shared", "filling", "own"]).await;
    fill(&store, "b:1", &["shared"]).await;
    let filling = lease(&store, "c:1", &["filling", "not yet"]).await;
    assert!(store.remove(&first, Reason::Deleted).await.unwrap());
    assert_eq!(stored(&store).await, ["filling", "shared"]);
    drop(filling);
    collect_now(&store).await;
    assert_eq!(stored(&store).await, ["shared"]);
}

async fn an_image_with_a_missing_or_unproven_blob_is_not_committed(place: Place<'_>) {
    let store = place.open().await.unwrap();
    fill(&store, "theirs:1", &["secret"]).await;
    let absent = lease(&store, "a:1", &["absent"]).await;
    let borrowed = lease(&store, "b:1", &["secret"]).await;
    absent.pinned.prove_all();
    for lease in [absent, borrowed] {
        assert!(store.commit(&lease).await.is_err() && store.image(&lease.pinned.image).is_none());
    }
}

async fn a_replaced_image_stays_for_its_grace_period(place: Place<'_>) {
    let store = place.open().await.unwrap();
    fill(&store, "a:1", &["old"]).await;
    fill(&store, "a:1", &["new"]).await;
    store.collect(Duration::MAX, &HashSet::new()).await.unwrap();
    assert_eq!(stored(&store).await, ["new", "old"]);
    collect_now(&store).await;
    assert_eq!(stored(&store).await, ["new"]);
}

async fn a_large_blob_is_read_back_whole_and_in_part(place: Place<'_>) {
    let store = place.open().await.unwrap();
    for size in [0, 17 << 20] {
        let bytes = noise("large", size);
        let mut incoming = store.begin(size as u64).await.unwrap();
        let digest = Digest::of(&bytes);
        incoming.write(bytes.clone()).await.unwrap();
        assert!(!store.has(&digest, size as u64).await.unwrap());
        store.keep(&digest, incoming).await.unwrap();
        for range in [0..size, size / 3..size / 2] {
            let content = store
                .open(&digest, size as u64, range.start as u64..range.end as u64)
                .await
                .unwrap();
            let chunks: Vec<_> = content.unwrap().into_stream().try_collect().await.unwrap();
            assert!(chunks.concat() == bytes[range]);
        }
        assert!(
            store
                .open(&digest, size as u64 + 1, 0..size as u64 + 1)
                .await
                .unwrap()
                .is_none()
        );
    }
}

async fn lost_and_damaged_content_is_found_and_mended(place: Place<'_>) {
    let store = place.open().await.unwrap();
    for (image, blob) in [
        ("whole:1", "kept"),
        ("lost:1", "lost"),
        ("cut:1", "cut"),
        ("flipped:1", "flipped"),
    ] {
        fill(&store, image, &[blob]).await;
    }
    store
        .backend
        .delete(&blob_key(&Digest::of("lost")))
        .await
        .unwrap();
    store
        .backend
        .write(&blob_key(&Digest::of("cut")), "c".into())
        .await
        .unwrap();
    store
        .backend
        .write(&blob_key(&Digest::of("flipped")), "FLIPPED".into())
        .await
        .unwrap();
    store
        .backend
        .write("images/junk.json", "{".into())
        .await
        .unwrap();
    drop(store);

    let store = place.open().await.unwrap();
    assert_eq!(store.manifest(&Digest::of("flipped")).await.unwrap(), None);
    let intact = || {
        store
            .images()
            .iter()
            .filter(|pinned| store.is_intact(pinned))
            .count()
    };
    assert_eq!((store.images().len(), intact()), (4, 1));
    fill(&store, "other:1", &["lost", "cut", "flipped"]).await;
    assert_eq!(intact(), 5);
}

async fn a_wiped_store_is_made_again(place: Place<'_>) {
    let store = place.open().await.unwrap();
    let image = fill(&store, "a:1", &["layer"]).await;
    match &place {
        Place::Directory(directory) => fs::remove_dir_all(directory.path()).unwrap(),
        Place::Prefix(..) => {
            for key in [
                layout::MARKER,
                &record_key(&image),
                &blob_key(&Digest::of("layer")),
            ] {
                store.backend.delete(key).await.unwrap();
            }
        }
    }
    store.verify_contents().await.unwrap();
    assert!(store.image(&image).is_none());
    fill(&store, "a:1", &["layer"]).await;
    drop(store);
    assert!(place.open().await.unwrap().image(&image).is_some());
}

async fn content_and_grants_outlive_a_record_that_is_lost(place: Place<'_>) {
    let store = place.open().await.unwrap();
    let lost = fill(&store, "lost:1", &["lost"]).await;
    let garbled = fill(&store, "garbled:1", &["garbled"]).await;
    let deleted = fill(&store, "deleted:1", &["deleted"]).await;
    store
        .grant(&Fingerprint::new(lost.repo(), &["login"]))
        .await
        .unwrap();
    store.backend.delete(&record_key(&lost)).await.unwrap();
    store
        .backend
        .write(&record_key(&garbled), "{".into())
        .await
        .unwrap();
    // This removal is cut short before it has deleted any content.
    let garbage = "garbage/deleted-0.json".into();
    store
        .backend
        .rename(&record_key(&deleted), garbage)
        .await
        .unwrap();
    drop(store);

    let store = place.open().await.unwrap();
    collect_now(&store).await;
    assert_eq!(stored(&store).await, ["garbled", "lost"]);
    assert_eq!(store.grants_of(lost.repo()).await.unwrap().len(), 1);
    assert!(
        store
            .backend
            .list(layout::GARBAGE)
            .await
            .unwrap()
            .is_empty()
    );
}

async fn a_failed_fill_is_kept_for_as_long_as_it_is_awaited(place: Place<'_>) {
    let store = place.open().await.unwrap();
    let blobs = ["came", "never comes"];
    let first = lease(&store, "a:1", &blobs).await;
    put(&store, &first, "came").await;
    store.keep_for_grace_period(first);
    for _ in 0..3 {
        store.keep_for_grace_period(lease(&store, "a:1", &blobs).await);
    }

    let image: ImageRef = "a:1".parse().unwrap();
    store
        .collect(Duration::ZERO, &[image.clone()].into())
        .await
        .unwrap();
    assert_eq!(
        store.index.trust(&Digest::of("came"), image.repo()),
        Trust::Yes
    );
    assert_eq!(stored(&store).await, ["came"]);
    assert_eq!(store.backend.list(layout::GARBAGE).await.unwrap().len(), 1);
    collect_now(&store).await;
    assert!(stored(&store).await.is_empty());
}

async fn a_partial_download_is_taken_up_only_from_its_own_repository(place: Place<'_>) {
    let store = place.open().await.unwrap();
    let image: ImageRef = "a:1".parse().unwrap();
    let digest = Digest::of("large");
    let begin = async |repo: &str| {
        let repo = repo.parse().unwrap();
        store
            .begin_download(&image, &repo, &digest, 1 << 20)
            .await
            .unwrap()
    };
    let length_from = async |repo: &str| {
        let file = begin(repo).await;
        let length = file.incoming.length();
        store.suspend_download(file);
        length
    };
    let mut file = begin("a").await;
    file.incoming.write("start".into()).await.unwrap();
    store.suspend_download(file);

    store
        .collect(Duration::ZERO, &[image.clone()].into())
        .await
        .unwrap();
    assert_eq!(length_from("other.example/a").await, 0);
    assert_eq!(length_from("a").await, 5);
    collect_now(&store).await;
    assert_eq!(length_from("a").await, 0);
}

async fn grants_outlive_the_process_and_go_with_their_repository(place: Place<'_>) {
    let store = place.open().await.unwrap();
    let image = fill(&store, "a:1", &["layer"]).await;
    let repo = image.repo();
    let secret = ["basic", "user", "password"];
    store.grant(&Fingerprint::new(repo, &secret)).await.unwrap();
    drop(store);

    let store = place.open().await.unwrap();
    collect_now(&store).await;
    assert!(
        store
            .is_granted(&Fingerprint::new(repo, &secret))
            .await
            .unwrap()
    );
    for other in [
        Fingerprint::new(&"b".parse().unwrap(), &secret),
        Fingerprint::new(repo, &["basic", "userpass", "word"]),
    ] {
        assert!(!store.is_granted(&other).await.unwrap());
    }
    store.remove(&image, Reason::Deleted).await.unwrap();
    collect_now(&store).await;
    assert!(store.grants_of(repo).await.unwrap().is_empty());
}

/// Opens a store anew over the given files.
async fn reopen_with(place: &Place<'_>, files: &[(&str, &str)]) -> anyhow::Result<Store> {
    let store = place.open().await?;
    store.backend.delete(layout::MARKER).await?;
    for (key, content) in files {
        match place {
            Place::Directory(directory) => fs::write(directory.path().join(key), content)?,
            Place::Prefix(..) => {
                store
                    .backend
                    .write(key, Bytes::copy_from_slice(content.as_bytes()))
                    .await?
            }
        }
    }
    drop(store);
    place.open().await
}

async fn a_newer_format_and_foreign_data_are_refused<'a>(place: &impl Fn() -> Place<'a>) {
    for (file, why) in [
        (("kuik-store.json", r#"{"format":2}"#), "format 2"),
        (("images/cat.png", "x"), "other data"),
    ] {
        let place = place();
        assert!(format!("{:#}", reopen_with(&place, &[file]).await.err().unwrap()).contains(why));
        assert!(place.open().await.is_err(), "the refusal wrote nothing");
    }
}

/// These files are what a release has stored. Every later version must open them.
async fn format_1_opens(place: Place<'_>) {
    const MANIFEST: &str = "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a";
    const BLOB: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    const SKIPPED: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    const GRANT: &str = "31a26f9eeb18d3a3eef547ccf4ace0b6dae12bc9e091488e7031c914d698078b";
    let record = |tag: &str, more: &str| {
        let json = format!(
            r#"{{"image":"docker.io/library/a:{tag}","root":"sha256:{MANIFEST}",
                "manifests":{{"sha256:{MANIFEST}":{{"mediaType":"application/vnd.oci.image.index.v1+json","size":2}}}},
                "blobs":{{"sha256:{BLOB}":3}},"skipped":{{"sha256:{SKIPPED}":"linux/arm64/v8"}},
                "storedAt":"2026-01-02T03:04:05Z"{more}}}"#
        );
        (
            format!(
                "images/{}.json",
                Digest::of(format!("docker.io/library/a:{tag}")).hex()
            ),
            json,
        )
    };
    let more = format!(
        r#","visibility":"private","source":"m.example/a","attached":{{"tags":{{"t":"sha256:{MANIFEST}"}},
            "referrers":{{"sha256:{BLOB}":[{{"digest":"sha256:{MANIFEST}"}}]}}}}"#
    );
    let least = record("1", "");
    let most = record("2", &more);
    let files = [
        ("kuik-store.json", "{\"format\":1}\n"),
        (&format!("blobs/sha256/{MANIFEST}"), "{}"),
        (&format!("blobs/sha256/{BLOB}"), "abc"),
        (
            &format!("grants/{}-{GRANT}", Digest::of("m.example/a").hex()),
            "",
        ),
        (&least.0, &least.1),
        (&most.0, &most.1),
    ];
    let store = reopen_with(&place, &files).await.unwrap();
    let [first, second] =
        ["a:1", "a:2"].map(|image| store.unpinned_image(&image.parse().unwrap()).unwrap());
    assert_eq!(
        (first.root.hex(), first.visibility, store.is_intact(&first)),
        (MANIFEST, Visibility::Unchecked, true)
    );
    assert!(
        first.covers(&["amd64".parse().unwrap()]) && !first.covers(&["arm64".parse().unwrap()])
    );
    assert_eq!(
        (second.visibility, second.attached.roots().count()),
        (Visibility::Private, 2)
    );
    assert!(
        store
            .is_granted(&Fingerprint::new(
                second.origin(),
                &["basic", "user", "password"]
            ))
            .await
            .unwrap()
    );
    store.remove(&first.image, Reason::Deleted).await.unwrap();
    assert_eq!(store.backend.size(&least.0).await.unwrap(), None);
}

async fn a_fill_on_one_replica_is_safe_from_collection_on_another(place: Place<'_>) {
    let filling = place.open().await.unwrap();
    let collecting = place.open().await.unwrap();
    let old = fill(&collecting, "old:1", &["shared", "own"]).await;
    let lease = lease(&filling, "new:1", &["shared", "fresh"]).await;
    put(&filling, &lease, "shared").await;
    put(&filling, &lease, "fresh").await;
    collecting.remove(&old, Reason::Deleted).await.unwrap();
    // A fill that lasts longer than a lease is kept by its heartbeat.
    for pause in [LEASE, Duration::from_secs(1), Duration::ZERO] {
        collect_now(&collecting).await;
        tokio::time::sleep(pause).await;
    }
    filling.commit(&lease).await.unwrap();
    let image = lease.pinned.image.clone();
    drop(lease);
    collecting.catch_up_on(&image).await.unwrap();
    collect_now(&collecting).await;
    assert!(collecting.image(&image).is_some());
    assert_eq!(stored(&collecting).await, ["fresh", "shared"]);
}

async fn a_fill_waits_out_a_sweep_of_its_content(place: Place<'_>) {
    let filling = place.open().await.unwrap();
    let collecting = place.open().await.unwrap();
    let sweep = collecting
        .bucket()
        .unwrap()
        .take_lease(SWEEPS, &[Digest::of("swept")])
        .await
        .unwrap();
    lease(&filling, "other:1", &["unrelated"]).await;
    let mut waiting = std::pin::pin!(lease(&filling, "a:1", &["swept"]));
    assert!(
        tokio::time::timeout(Duration::from_secs(1), &mut waiting)
            .await
            .is_err()
    );
    drop(sweep);
    waiting.await;
}

async fn what_a_dead_replica_left_is_cleared_after_a_lease(server: &bucket::Bucket) {
    let place = Place::Prefix(server, format!("{}/dead", bucket::LOCATION));
    let dead = place.open().await.unwrap();
    let living = place.open().await.unwrap();
    let mut lease = lease(&dead, "a:1", &["orphan"]).await;
    put(&dead, &lease, "orphan").await;
    lease.bucket_lease.take().unwrap().let_expire();
    let [abandoned, running] = ["abandoned", "running"]
        .map(|name| bucket::Bucket::path(&format!("dead/blobs/sha256/{name}")));
    dead.bucket()
        .unwrap()
        .take_lease(bucket_lease::UPLOADS, &abandoned.as_ref())
        .await
        .unwrap()
        .let_expire();
    let _lease = living
        .bucket()
        .unwrap()
        .take_lease(bucket_lease::UPLOADS, &running.as_ref())
        .await
        .unwrap();
    for path in [&abandoned, &running] {
        let id = server.s3.create_multipart(path).await.unwrap();
        server
            .s3
            .put_part(path, &id, 0, vec![0; 1024].into())
            .await
            .unwrap();
    }

    let left = async || {
        living.collect(Duration::ZERO, &HashSet::new()).await?;
        anyhow::Ok((stored(&living).await.len(), server.uploads().await?))
    };
    assert_eq!(left().await.unwrap(), (1, 2));
    eventually("only the living upload to be left", async || {
        Ok(left().await? == (0, 1))
    })
    .await
    .unwrap();
}

#[tokio::test]
async fn a_scrub_discards_only_what_is_damaged() {
    let place = Place::Directory(TempDir::new().unwrap());
    let store = Arc::new(place.open().await.unwrap());
    fill(&store, "a:1", &["sound", "flipped"]).await;
    let key = blob_key(&Digest::of("flipped"));
    store.backend.write(&key, "FLIPPED".into()).await.unwrap();

    let counters = Counters::new(&controller_kit::testing::offline_process().metrics);
    let scrubber = Scrubber {
        verifier: Verifier::new(store.clone(), counters.clone()),
        bytes_per_second: u64::MAX,
        first_pause: Duration::ZERO,
        interval: Duration::ZERO,
    };
    scrubber.check_everything().await;
    assert_eq!(stored(&store).await, ["sound"]);
    assert_eq!(counters.damaged_blobs.get(), 1);
}

/// This test has a single async thread. Opening a pipe blocks, as anything does on a volume that
/// hangs.
#[tokio::test]
async fn a_volume_that_hangs_does_not_stop_the_async_threads() {
    let directory = TempDir::new().unwrap();
    let store = Store::on_disk(directory.path()).unwrap();
    let digest = Digest::of("stuck");
    let path = directory.path().join(blob_key(&digest));
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();

    let (release, released) = std::sync::mpsc::channel::<()>();
    let volume = std::thread::spawn(move || {
        let _ = released.recv_timeout(Duration::from_secs(10));
        fs::File::options()
            .read(true)
            .write(true)
            .open(path)
            .unwrap()
    });
    let opening = store.open(&digest, 5, 0..5);
    let has_timer_fired = tokio::time::timeout(Duration::from_millis(100), opening)
        .await
        .is_err();
    drop(release);
    volume.join().unwrap();

    assert!(has_timer_fired);
}

#[tokio::test]
async fn content_that_a_pin_has_saved_from_a_removal_goes_later() {
    let place = Place::Directory(TempDir::new().unwrap());
    let store = place.open().await.unwrap();
    let image = fill(&store, "a:1", &["layer"]).await;
    let pin = store.image(&image);

    store.remove(&image, Reason::Deleted).await.unwrap();
    store.empty_garbage().await.unwrap();
    assert_eq!(stored(&store).await, ["layer"]);

    drop(pin);
    store.empty_garbage().await.unwrap();
    assert!(stored(&store).await.is_empty());
}

#[test]
fn a_directory_belongs_to_one_process() {
    let directory = TempDir::new().unwrap();
    let _first = Store::on_disk(directory.path()).unwrap();
    assert!(
        format!("{:#}", Store::on_disk(directory.path()).err().unwrap())
            .contains("another process")
    );
}

#[test]
fn a_blob_is_found_only_under_its_repository_and_shared_only_with_those_that_could_get_it() {
    let index = DigestIndex::default();
    let layer = Digest::of("layer");
    let repo = |name: &str| name.parse::<Repo>().unwrap();
    let trust = || {
        ["r.example/a", "r.example/b", "other.example/a"]
            .map(|name| index.trust(&layer, &repo(name)))
    };
    let private = index.pin(record("r.example/a:1", &["layer"]));
    let public = index.pin(Record {
        visibility: Visibility::Public,
        ..record("r.example/a:2", &["layer"])
    });
    assert_eq!(trust(), [Trust::No; 3]);
    private.prove_all();
    assert_eq!(trust(), [Trust::Yes, Trust::IfListed, Trust::No]);
    let found = |name| {
        index
            .find(&repo(name), Role::Blob, &layer)
            .map(|entry| entry.visibility)
    };
    assert_eq!(
        (found("r.example/a"), found("r.example/b")),
        (Some(Visibility::Private), None)
    );
    public.prove(&layer);
    assert_eq!(
        (trust(), found("r.example/a")),
        ([Trust::Yes; 3], Some(Visibility::Public))
    );
}
