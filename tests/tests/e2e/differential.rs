//! Each case beside its control, on the simulated nodes.
//!
//! The whole product of cases, days and modes is `cargo xtask e2e --provider local --differential`.
//! These tests play a sample of it, which has every case at least once, and every day in every mode.

use anyhow::Result;
use kuik_tests::{
    Mode,
    differential::{self, Case, Day},
    situations::simulated::Simulated,
    story::Plain,
};

/// One case in so many is played on each day of each mode. It is a prime, so that it falls in with
/// no dimension of the product.
const STRIDE: usize = 11;

async fn play(mode: Mode) -> Result<()> {
    let cases_of = |day: Day| {
        let turn = mode as usize * Day::ALL.len() + day as usize;
        let cases = Case::all().into_iter().skip(turn % STRIDE);
        cases.step_by(STRIDE).collect()
    };
    differential::simulate(mode, cases_of, &Plain).await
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
