use std::fs;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tempfile::TempDir;

use super::*;

fn open() -> (TempDir, Store) {
    let directory = TempDir::new().unwrap();
    let store = Store::open(directory.path()).unwrap();
    (directory, store)
}

fn hold(store: &Store, image: &str, blobs: &[&str]) -> Arc<Held> {
    store.hold(Record {
        image: image.parse().unwrap(),
        root: Digest::of(blobs.concat()),
        manifests: Default::default(),
        blobs: blobs.iter().map(|blob| (Digest::of(blob), blob.len() as u64)).collect(),
        skipped: Default::default(),
        stored_at: Time(jiff::Timestamp::UNIX_EPOCH),
    })
}

fn fill(store: &Store, image: &str, blobs: &[&str]) -> ImageRef {
    let held = hold(store, image, blobs);
    blobs.iter().for_each(|blob| store.disk.put(&Digest::of(blob), blob.as_bytes()).unwrap());
    store.commit(&held).unwrap();
    held.image.clone()
}

fn has(store: &Store, blob: &str) -> bool {
    store.disk.size(&Digest::of(blob)).is_some()
}

#[test]
fn a_blob_stays_while_an_image_or_a_fill_needs_it() {
    let (_directory, store) = open();
    let first = fill(&store, "a:1", &["shared", "filling", "own"]);
    fill(&store, "b:1", &["shared"]);
    let filling = hold(&store, "c:1", &["filling", "not yet"]);
    assert!(store.remove(&first).unwrap());
    assert_eq!(["shared", "filling", "own"].map(|blob| has(&store, blob)), [true, true, false]);
    drop(filling);
    store.collect(Duration::ZERO).unwrap();
    assert_eq!(["shared", "filling"].map(|blob| has(&store, blob)), [true, false]);
}

#[test]
fn an_image_with_a_missing_blob_is_not_committed() {
    let (_directory, store) = open();
    let held = hold(&store, "a:1", &["absent"]);
    assert!(store.commit(&held).is_err() && store.image(&held.image).is_none());
}

#[test]
fn a_replaced_image_lingers_for_the_grace() {
    let (_directory, store) = open();
    fill(&store, "a:1", &["old"]);
    fill(&store, "a:1", &["new"]);
    store.collect(Duration::MAX).unwrap();
    assert!(has(&store, "old"));
    store.collect(Duration::ZERO).unwrap();
    assert!(!has(&store, "old") && has(&store, "new"));
}

#[test]
fn content_is_found_only_under_its_own_repository() {
    let (_directory, store) = open();
    fill(&store, "a:1", &["layer"]);
    let found = |repo: &str| store.describe(&repo.parse().unwrap(), Role::Blob, &Digest::of("layer")).is_some();
    assert!(found("a") && !found("b"));
}

#[test]
fn reopening_keeps_whole_images_only() {
    let (directory, store) = open();
    let whole = fill(&store, "a:1", &["kept"]);
    fill(&store, "b:1", &["lost"]);
    store.disk.unlink(&Digest::of("lost")).unwrap();
    fs::write(directory.path().join("images/junk.json"), "{").unwrap();
    assert!(format!("{:#}", Store::open(directory.path()).err().unwrap()).contains("another process"));
    drop(store);
    assert_eq!(Store::open(directory.path()).unwrap().images(), [whole]);
}

#[test]
fn a_newer_format_and_a_foreign_directory_are_left_untouched() {
    for (file, content, why) in [("kuik-store.json", r#"{"format":2}"#, "format 2"), ("incoming", "", "other data")] {
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join(file), content).unwrap();
        assert!(format!("{:#}", Store::open(directory.path()).err().unwrap()).contains(why));
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}

/// These files are what a release has stored. Every later version must open them.
#[test]
fn format_1_opens() {
    const MANIFEST: &str = "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a";
    const BLOB: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    const SKIPPED: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    let record = format!(
        r#"{{"image":"docker.io/library/a:1","root":"sha256:{MANIFEST}",
            "manifests":{{"sha256:{MANIFEST}":{{"mediaType":"application/vnd.oci.image.index.v1+json","size":2}}}},
            "blobs":{{"sha256:{BLOB}":3}},"skipped":{{"sha256:{SKIPPED}":"linux/arm64/v8"}},
            "storedAt":"2026-01-02T03:04:05Z"}}"#
    );
    let record_path = format!("images/{}.json", Digest::of("docker.io/library/a:1").hex());
    let directory = TempDir::new().unwrap();
    for (path, content) in [
        ("kuik-store.json", "{\"format\":1}\n"),
        (&format!("blobs/sha256/{MANIFEST}"), "{}"),
        (&format!("blobs/sha256/{BLOB}"), "abc"),
        (&record_path, &record),
    ] {
        let path = directory.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let store = Store::open(directory.path()).unwrap();
    let image = "a:1".parse().unwrap();
    let held = store.image(&image).unwrap();
    assert_eq!(held.root.hex(), MANIFEST);
    assert!(held.covers(&["amd64".parse().unwrap()]) && !held.covers(&["arm64".parse().unwrap()]));
    store.remove(&image).unwrap();
    assert!(!directory.path().join(record_path).exists());
}
