//! Every case on every day beside its control, in each mode, on the simulated nodes. Real nodes
//! play a selection of the same.

use anyhow::Result;
use kuik_tests::{
    Mode,
    differential::{self, Case, Day},
    situations::simulated::Simulated,
    story::Plain,
};

async fn play(mode: Mode) -> Result<()> {
    // The simulated kubelet runs at ten times the speed, and this delay is sized for it.
    let cluster = Simulated::in_mode(mode, &["--restore-delay=2s"]).await?;
    for day in Day::ALL {
        differential::play(&cluster, mode, day, &Case::all(), &Plain).await?;
    }
    Ok(())
}

#[tokio::test]
async fn by_default_a_pod_differs_from_its_control_only_by_starting_where_it_may() -> Result<()> {
    play(Mode::OnFailure).await
}

#[tokio::test]
async fn the_same_holds_when_every_pod_is_rewritten() -> Result<()> {
    play(Mode::Always).await
}

#[tokio::test]
async fn the_same_holds_with_the_mirror_and_rewriting_behind_it() -> Result<()> {
    play(Mode::MirrorAndOnFailure).await
}

#[tokio::test]
async fn the_same_holds_with_the_mirror_alone() -> Result<()> {
    play(Mode::Mirror).await
}

#[tokio::test]
async fn by_default_only_the_first_pod_of_an_outage_fails_a_pull() -> Result<()> {
    let cluster = Simulated::in_mode(Mode::OnFailure, &[]).await?;
    differential::first_pod::play(&cluster, &Plain).await
}
