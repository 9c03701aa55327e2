//! Every kind of image under every outage, on the simulated nodes. Real nodes play a selection of
//! the same.

use anyhow::Result;
use kuik_tests::{
    cache::REWRITE_ALWAYS,
    situations::{self, Outage, simulated::Simulated},
    story::Plain,
};

/// Each outage with every kind of image, on a node that has run it and on one that has not.
async fn play(flags: &[&str], outages: &[Outage]) -> Result<()> {
    let cluster = Simulated::start(flags).await?;
    for outage in outages {
        situations::play(&cluster, *outage, &outage.every_case(), &Plain).await?;
    }
    Ok(())
}

#[tokio::test]
async fn with_kuik_whole_no_pod_is_harmed_and_cached_images_start() -> Result<()> {
    play(
        &[REWRITE_ALWAYS],
        &[
            Outage::Nothing,
            Outage::Registry,
            Outage::Dns,
            Outage::Power,
        ],
    )
    .await
}

#[tokio::test]
async fn with_the_store_or_a_proxy_away_no_pod_is_harmed_and_cached_images_start_once_it_is_back()
-> Result<()> {
    play(&[REWRITE_ALWAYS], &[Outage::Cache, Outage::Proxy]).await
}

#[tokio::test]
async fn all_of_that_holds_by_default_when_pods_are_rewritten_only_on_failure() -> Result<()> {
    play(&["--restore-delay=2s"], &Outage::ALL).await
}

#[tokio::test]
async fn the_first_pod_of_a_node_login_is_told_why_and_later_ones_lose_no_time() -> Result<()> {
    situations::first_pod_of_a_node_login(&Simulated::start(&[REWRITE_ALWAYS]).await?, &Plain).await
}
