//! Fills, against an upstream in memory.

use controller_kit::watch::Key;
use kuik_core::{Digest, Reference, api::cache::CachedImage, record::Record};
use oci_serve::testing::Sample;
use serde_json::json;

use super::{testing::Fixture, *};
use crate::demand::{CachedImageEntry, testing::add_object};

fn last_error(fixture: &Fixture) -> Option<FillError> {
    fixture
        .filler
        .jobs
        .status(&fixture.image)
        .last
        .unwrap()
        .error
}

/// Stores an image that nothing uses, with one blob of `size` bytes.
async fn store_unused(fixture: &Fixture, number: u8, size: usize) -> ImageRef {
    let image = store_without_object(&fixture.store, number, size).await;
    let object = json!({"metadata": {"name": number.to_string()}, "spec": {"sourceImage": image}, "status": {"lastUsed": "1970-01-01T00:00:00Z"}});
    let object: CachedImage = serde_json::from_value(object).unwrap();
    fixture
        .demand
        .cached_images
        .preload([(Key::of(&object), CachedImageEntry::new(object))]);
    image
}

async fn store_without_object(store: &Store, number: u8, size: usize) -> ImageRef {
    let blob = vec![number; size];
    let digest = Digest::of(&blob);
    let image: ImageRef = format!("unused:{number:03}").parse().unwrap();
    let pinned = store.index.pin(Record {
        blobs: [(digest.clone(), size as u64)].into(),
        ..Record::new(image.clone(), digest.clone(), Timestamp::UNIX_EPOCH)
    });
    pinned.prove_all();
    let lease = store.lease(pinned).await.unwrap();
    store.put(&digest, blob.into()).await.unwrap();
    store.commit(&lease).await.unwrap();
    image
}

#[tokio::test]
async fn those_who_ask_together_share_one_download_and_a_refresh_downloads_nothing() {
    let fixture = Fixture::new().await;
    tokio::join!(fixture.fill(), fixture.fill());
    fixture.fill().await;

    let sample = Sample::default();
    assert_eq!(last_error(&fixture), None);
    assert_eq!(
        fixture.store.image(&fixture.image).unwrap().root,
        sample.digest()
    );
    assert_eq!(
        fixture.counters.upstream_bytes.get(),
        sample.layer.len() as u64
    );
    assert_eq!(fixture.counters.stored_images.get(), 1);
}

#[tokio::test]
async fn an_outage_fails_a_refresh_and_leaves_the_stored_copy() {
    let mut fixture = Fixture::new().await;
    fixture.fill().await;
    fixture.stop_upstream().await;
    fixture.fill().await;

    assert!(last_error(&fixture).unwrap().is_outage());
    assert!(fixture.store.image(&fixture.image).is_some());
}

#[tokio::test]
async fn an_unused_image_makes_way() {
    let fixture = Fixture::with_limit(Some(400_000)).await;
    let unused = store_unused(&fixture, 1, 200_000).await;
    fixture.fill().await;

    assert!(fixture.store.image(&fixture.image).is_some());
    assert!(fixture.store.image(&unused).is_none());
}

#[tokio::test]
async fn nothing_is_evicted_for_an_image_that_cannot_fit() {
    let fixture = Fixture::with_limit(Some(250_000)).await;
    let unused = store_unused(&fixture, 1, 200_000).await;
    fixture.fill().await;

    assert_eq!(last_error(&fixture).unwrap().reason(), "StoreFull");
    assert!(fixture.store.image(&unused).is_some());
}

#[tokio::test]
async fn any_number_of_unused_images_make_way_and_one_that_was_just_pulled_stays() {
    let fixture = Fixture::with_limit(Some(400_000)).await;
    let mut unused = Vec::new();
    for number in 0..100 {
        unused.push(store_unused(&fixture, number, 4000).await);
    }
    assert_eq!(fixture.capacity.measure().protected, 0);
    fixture.store.image(&unused[0]).unwrap().mark_as_pulled();

    fixture.fill().await;

    assert_eq!(last_error(&fixture), None);
    assert!((396_000..=400_000).contains(&fixture.capacity.measure().stored));
    assert!(fixture.store.image(&unused[0]).is_some());
    assert!(fixture.store.image(&unused[1]).is_none());
}

#[tokio::test]
async fn a_fill_does_not_undo_the_deletion_of_its_image() {
    let fixture = Fixture::new().await;
    // A pull has found it stored, just before that ended.
    fixture
        .filler
        .start(&fixture.image, Priority::Urgent)
        .ended()
        .await;
    assert!(fixture.store.image(&fixture.image).is_none());

    let metadata = json!({"name": "app", "deletionTimestamp": Timestamp::now()});
    let object = json!({"metadata": metadata, "spec": {"sourceImage": fixture.image}});
    add_object(&fixture.demand, serde_json::from_value(object).unwrap());
    fixture.fill().await;
    assert!(fixture.store.image(&fixture.image).is_none());

    fixture.add_pod();
    fixture.fill().await;
    assert!(fixture.store.image(&fixture.image).is_some());
}

#[tokio::test]
async fn a_digest_that_nothing_names_is_stored_only_as_a_platform_of_a_stored_index() {
    let fixture = Fixture::new().await;
    let Fixture { filler, store, .. } = &fixture;
    let digest = Sample::default().digest();
    let child = fixture
        .image
        .repo()
        .image(Reference::Digest(digest.clone()));
    // A pull has found it stored, just before it was deleted.
    filler.start(&child, Priority::Urgent).ended().await;
    assert!(store.image(&child).is_none());

    let _index = store.index.pin(Record {
        skipped: [(digest, None)].into(),
        ..Record::new(fixture.image.clone(), Digest::of("index"), Timestamp::now())
    });
    filler.start(&child, Priority::Urgent).ended().await;
    assert!(store.image(&child).is_some());
}

#[tokio::test]
async fn an_image_whose_object_is_not_back_yet_is_not_evicted() {
    let fixture = Fixture::with_limit(Some(100_000)).await;
    let image = store_without_object(&fixture.store, 1, 200_000).await;
    fixture.capacity.enforce_limit(None).await.unwrap();

    assert!(fixture.store.image(&image).is_some());
}

#[tokio::test]
async fn nothing_is_evicted_for_a_fill_that_is_still_running() {
    let fixture = Fixture::with_limit(Some(300_000)).await;
    let unused = store_unused(&fixture, 1, 200_000).await;
    let running = fixture.store.index.pin(Record {
        blobs: [(Digest::of("to come"), 200_000)].into(),
        ..Record::new(
            "new:1".parse().unwrap(),
            Digest::of("new"),
            Timestamp::UNIX_EPOCH,
        )
    });
    fixture
        .capacity
        .reserve_room_for(&running, async { Ok(()) })
        .await
        .unwrap();
    fixture.capacity.enforce_limit(None).await.unwrap();

    assert!(fixture.store.image(&unused).is_some());
}

#[tokio::test]
async fn a_partial_download_counts_and_goes_before_any_image() {
    const MIB: u64 = 1 << 20;
    let fixture = Fixture::with_limit(Some(MIB)).await;
    let unused = store_unused(&fixture, 1, 200_000).await;
    let Fixture { store, image, .. } = &fixture;
    let digest = Digest::of("large");
    let mut file = store
        .begin_download(image, image.repo(), &digest, 2 * MIB)
        .await
        .unwrap();
    file.incoming
        .write(vec![0; MIB as usize].into())
        .await
        .unwrap();
    store.suspend_download(file);
    assert_eq!(fixture.capacity.measure().stored, MIB + 200_000);

    fixture.capacity.enforce_limit(None).await.unwrap();
    assert_eq!(fixture.capacity.measure().stored, 200_000);
    assert!(store.image(&unused).is_some());
}
