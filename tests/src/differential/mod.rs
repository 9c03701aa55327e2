//! Invisible on a good day: each case beside a control, which is the same pod, opted out, on a node
//! in the same state.
//!
//! Where the control starts, ours starts too, with the same name and the same digest. Where the
//! control fails, ours starts if [`Case::with_kuik`] says so, and never otherwise. The control is
//! held to [`Case::without_kuik`], so real nodes also prove the simulated ones.

mod case;
pub mod first_pod;
pub mod registry;
mod subject;

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kuik_core::rewrite::Proxy;
use tokio::time::sleep;

pub use self::case::{Access, Case, Day, Outcome, Tag};
use self::{
    registry::{Behaviour, VALID},
    subject::{REVOKED, RIGHT, Subject, WRONG},
};
use crate::{
    Cluster, Mode,
    api::{items, text},
    cache::published_settings,
    eventually, eventually_within,
    objects::{pull_secret, with},
    situations::{Breakable, SETTLE, Side, simulated::Simulated},
    story::Narrator,
};

const SUBJECTS_AT_ONCE: usize = 32;
/// With more failing pods, the simulated kubelets fall behind the API server.
const SIMULATED_CASES_AT_ONCE: usize = 36;
/// Asking about so many pods is a load of its own.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long the pods that are stuck must stay so, once all have come to what they should.
const HOLD: Duration = Duration::from_secs(4);

/// Where one day is played.
struct Scene<'a, C> {
    cluster: &'a C,
    mode: Mode,
    proxy: Proxy,
    /// The namespace of the pods that are compared.
    tenant: String,
    /// A namespace with a right to every image.
    owner: String,
    /// The node of the pods that are compared.
    node: String,
    other_node: String,
}

/// Plays each day on a new cluster of simulated nodes, with the cases that `cases_of` gives for it.
pub async fn simulate(
    mode: Mode,
    cases_of: impl Fn(Day) -> Vec<Case>,
    narrator: &impl Narrator,
) -> Result<()> {
    // The simulated kubelet runs at ten times the speed, and this delay is sized for it.
    let cluster = Simulated::in_mode(mode, &["--restore-delay=2s"]).await?;
    for day in Day::ALL {
        for cases in cases_of(day).chunks(SIMULATED_CASES_AT_ONCE) {
            play(&cluster, mode, day, cases, narrator).await?;
        }
    }
    cluster.api().sandbox.silence();
    Ok(())
}

/// Plays one day for many cases at once, on a cluster whose cache is in `mode`.
pub async fn play<C: Breakable>(
    cluster: &C,
    mode: Mode,
    day: Day,
    cases: &[Case],
    narrator: &impl Narrator,
) -> Result<()> {
    narrator.step(&format!(
        "Compare pods with their controls, on Day::{day:?} in Mode::{mode:?}"
    ));
    let scene = &Scene::set_up(cluster, mode, day).await?;
    let registry = cluster.scripted();

    let mut both_sides = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        both_sides.extend([(number, *case, Side::Ours), (number, *case, Side::Control)]);
    }
    let mut subjects: Vec<Subject> = stream::iter(both_sides)
        .map(|(number, case, side)| scene.prepare(number, case, side))
        .buffer_unordered(SUBJECTS_AT_ONCE)
        .try_collect()
        .await?;

    registry.revoke(&scene.revoked_password());
    if !day.is_good() {
        let is_revoked = |subject: &&Subject| {
            subject.side == Side::Ours && subject.case.access == Access::RevokedSecret
        };
        let revoked = subjects.iter().filter(is_revoked);
        for_each(revoked, |subject| subject.be_refused(scene)).await?;
    }
    if day == Day::JustRecovered {
        scene.go_through_an_outage(cases.len()).await?;
    }
    for_each(&mut subjects, |subject| subject.change_tag(cluster)).await?;
    registry.behave(match day {
        Day::Well | Day::JustRecovered => Behaviour::Well,
        Day::Slow => Behaviour::Slow,
        Day::Hanging => Behaviour::Hanging,
        Day::RateLimited => Behaviour::RateLimiting,
    });
    for_each(&subjects, |subject| subject.start(scene)).await?;

    let compare = async || {
        sleep(POLL_INTERVAL).await;
        scene.compare(day, &subjects).await
    };
    let summary = eventually_within(SETTLE, "each pod to start or to be stuck", compare).await?;
    // A pod with a revoked login may still be moved there and back, so this waits for it again.
    sleep(HOLD).await;
    eventually_within(SETTLE, "no other pod to have started", compare).await?;
    narrator.show(&summary);
    scene.check_advice(day, &subjects, narrator).await?;

    for namespace in [&scene.tenant, &scene.owner] {
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        let none = serde_json::Value::Null;
        let api = cluster.api();
        api.request(http::Method::DELETE, &pods, "application/json", &none)
            .await?;
    }
    registry.behave(Behaviour::Well);
    Ok(())
}

async fn for_each<T, F: Future<Output = Result<()>>>(
    items: impl IntoIterator<Item = T>,
    work: impl FnMut(T) -> F,
) -> Result<()> {
    let outcomes = stream::iter(items).map(work);
    outcomes
        .buffer_unordered(SUBJECTS_AT_ONCE)
        .try_collect()
        .await
}

impl<'a, C: Breakable> Scene<'a, C> {
    async fn set_up(cluster: &'a C, mode: Mode, day: Day) -> Result<Self> {
        let api = cluster.api();
        let [other_node, node] = &cluster.nodes()[..] else {
            anyhow::bail!("the scenario needs two nodes")
        };
        let tenant = format!("{day:?}-{:04x}", fastrand::u16(..)).to_lowercase();
        let scene = Self {
            cluster,
            mode,
            proxy: published_settings(api).await?.proxy(),
            owner: format!("{tenant}-owner"),
            tenant,
            node: node.clone(),
            other_node: other_node.clone(),
        };
        api.namespace(&scene.tenant).await?;
        api.namespace(&scene.owner).await?;
        for (namespace, name, password) in [
            (&scene.owner, RIGHT, format!("{VALID}owner")),
            (&scene.tenant, RIGHT, format!("{VALID}tenant")),
            (&scene.tenant, WRONG, "a-guess".into()),
            (&scene.tenant, REVOKED, scene.revoked_password()),
        ] {
            let secret = pull_secret(name, &cluster.hosts().scripted, &password);
            api.create(with(secret, "/metadata/namespace", namespace.as_str()))
                .await?;
        }
        Ok(scene)
    }

    fn revoked_password(&self) -> String {
        format!("{VALID}{}", self.tenant)
    }

    /// Brings the cache and the node into the state that a case begins with.
    async fn prepare(&self, number: usize, case: Case, side: Side) -> Result<Subject> {
        let subject = Subject::publish(self, number, case, side).await?;
        subject.cache(self).await?;
        if case.has_neighbour {
            subject.run_for_owner(self, "neighbour", &self.node).await?;
        }
        Ok(subject)
    }

    /// Takes the registry down, and has the cache serve a pod in its place.
    async fn go_through_an_outage(&self, unused_number: usize) -> Result<()> {
        let case = Case::new(Access::Public, Tag::Same);
        let victim = self.prepare(unused_number, case, Side::Ours).await?;
        self.cluster.scripted().behave(Behaviour::Down);
        victim.run_for_owner(self, "victim", &self.node).await
    }

    /// Fails unless `why` gives advice that fits, for each of our pods that is stuck.
    async fn check_advice(
        &self,
        day: Day,
        subjects: &[Subject],
        narrator: &impl Narrator,
    ) -> Result<()> {
        for Subject {
            case, side, name, ..
        } in subjects
        {
            if *side != Side::Ours || case.with_kuik(day, self.mode) != [Outcome::Stuck] {
                continue;
            }
            let fitting = case.fitting_advice(day);
            let advice = eventually("advice that fits", async || {
                let why = ["why", name, "--namespace", &self.tenant];
                let story = self.cluster.api().kuik(&why).await?.stdout;
                let mut lines = story.lines().map(str::trim);
                let advice = lines.find_map(|line| line.strip_prefix("next"));
                let advice = advice.unwrap_or_default().trim().to_owned();
                let fits = fitting.iter().any(|words| advice.contains(words));
                ensure!(fits, "{case:?} calls for {fitting:?}:\n{story}");
                Ok(advice)
            });
            let advice = advice.await?;
            narrator.show(&format!("{:?}, {:?}: {advice}", case.access, case.tag));
        }
        Ok(())
    }

    /// Fails unless every pod has come to what it should. Gives a sentence about how many run.
    async fn compare(&self, day: Day, subjects: &[Subject]) -> Result<String> {
        let pods = self
            .cluster
            .api()
            .get("Pod", &format!("{}/", self.tenant))
            .await?;
        let mut faults = Vec::new();
        let (mut ours_running, mut controls_running) = (0, 0);
        for subject in subjects {
            let Subject {
                case, side, name, ..
            } = subject;
            let mut pods = items(&pods["items"]).iter();
            let pod = pods.find(|pod| text(&pod["metadata"]["name"]) == name);
            let pod = pod.unwrap_or(&serde_json::Value::Null);
            let (allowed, running) = match side {
                Side::Ours => (case.with_kuik(day, self.mode), &mut ours_running),
                Side::Control => (vec![case.without_kuik(day)], &mut controls_running),
            };
            match subject.outcome(pod) {
                Ok(_) if case.keeps_its_name(day, self.mode) && !subject.has_own_name(pod) => {
                    faults.push(format!("{name}, {case:?}, was renamed"));
                }
                Ok(outcome) if allowed.contains(&outcome) => {
                    *running += usize::from(outcome != Outcome::Stuck);
                }
                other => faults.push(format!(
                    "{name}, {case:?}, is {other:?} and not {allowed:?}"
                )),
            }
        }
        ensure!(
            faults.is_empty(),
            "in {}:\n{}",
            self.tenant,
            faults.join("\n")
        );
        Ok(format!(
            "each is as it should be. Cases: {}, ours running: {ours_running}, \
             controls running: {controls_running}",
            subjects.len() / 2
        ))
    }
}
