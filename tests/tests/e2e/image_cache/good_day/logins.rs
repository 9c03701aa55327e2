//! A login is judged as its registry judges it.

use anyhow::Result;
use kuik_core::Digest;
use kuik_tests::{
    Cluster, Mode,
    api::{items, text},
    cache::object_name,
    differential::registry::{BY_NODE, BY_SECRET, Behaviour, VALID},
    eventually,
    front::Auth,
    image::Image,
    objects::{pod, pod_spec, pull_secret, pulled_always, with, with_secret, workload},
    situations::{Breakable, simulated::Simulated},
};
use serde_json::{Value, json};

use super::{THROUGH_THE_CACHE, World, run, stay_refused};
use crate::assert_mentions;

/// Starts a cluster in which the secrets `a` and `b` may both pull `app:1`. Gives that image's name.
async fn with_two_logins(mode: Mode, content: &Image) -> Result<(Simulated, String)> {
    let cluster = Simulated::in_mode(mode, &["--restore-delay=1s"]).await?;
    let host = cluster.hosts().scripted;
    for name in ["a", "b"] {
        let secret = pull_secret(name, &host, &format!("{VALID}{name}"));
        cluster.api().create(secret).await?;
    }
    let path = format!("{BY_SECRET}/app:1");
    cluster.push(&path, content).await?;
    Ok((cluster, format!("{host}/{path}")))
}

fn using(secret: &str, name: &str, node: &str, image: &str) -> Value {
    pulled_always(with_secret(pod(name, node, &[image]), secret))
}

async fn until_listed(cluster: &Simulated, image: &str, list: &str, secret: &str) -> Result<()> {
    let listed = json!(format!("Secret default/{secret}"));
    let is_listed = |object: &Value| items(&object["status"]["access"][list]).contains(&listed);
    let name = object_name(image);
    cluster
        .api()
        .until("CachedImage", &name, is_listed)
        .await
        .map(drop)
}

#[tokio::test]
async fn a_login_that_is_revoked_during_a_fill_gets_nothing_from_it() -> Result<()> {
    for mode in THROUGH_THE_CACHE {
        let content = Image::new("app");
        let (cluster, image) = with_two_logins(mode, &content).await?;
        let api = cluster.api();
        let released = cluster.scripted().hold(Digest::of(&content.layers[0]));
        api.create(using("a", "first", "elsewhere", &image)).await?;
        // A blob that is asked for after the revocation would be refused, and the fill would fail.
        eventually("the config and the layer to be on their way", async || {
            let mut requests = cluster.scripted().front.seen("/blobs/");
            requests.retain(|request| !request.header("authorization").is_empty());
            Ok(requests.len() == 2)
        })
        .await?;

        cluster.scripted().revoke(&format!("{VALID}a"));
        stay_refused(api, using("a", "during", "node-a", &image)).await?;
        released.cancel();
        until_listed(&cluster, &image, "refused", "a").await?;
        cluster.scripted().behave(Behaviour::Down);
        stay_refused(api, using("a", "after", "node-b", &image)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_administrator_may_let_a_refused_login_have_what_it_had_and_nothing_newer() -> Result<()>
{
    for mode in [Mode::OnFailure, Mode::MirrorAndOnFailure] {
        let [old, new] = ["old", "new"].map(Image::new);
        let (cluster, image) = with_two_logins(mode, &old).await?;
        let api = cluster.api();
        run(api, using("a", "first", "node-a", &image)).await?;
        until_listed(&cluster, &image, "accepted", "a").await?;

        cluster.scripted().revoke(&format!("{VALID}a"));
        stay_refused(api, using("a", "refused", "node-b", &image)).await?;
        assert_mentions(
            api.event("refused", "LoginRefused").await?,
            &["serveRefusedLogins"],
        );
        until_listed(&cluster, &image, "refused", "a").await?;
        let audit = api.kuik(&["audit", "--no-probe", "-o=wide"]).await?;
        assert_mentions(audit.stdout, &["pod/first", "at-risk"]);

        let repository = object_name(&image);
        let repository = repository.trim_end_matches("-1");
        let allowing = json!({"spec": {"serveRefusedLogins": true}});
        api.patch("Repository", repository, allowing).await?;
        until_listed(&cluster, &image, "tolerated", "a").await?;
        api.phase("Pod", "refused", "Running").await?;

        cluster.push(&format!("{BY_SECRET}/app:1"), &new).await?;
        assert_eq!(
            run(api, using("b", "renewed", "node-a", &image)).await?,
            new.digest
        );
        let has_followed = |object: &Value| object["status"]["digest"] == new.digest.hex();
        api.until_image(&image, has_followed).await?;
        until_listed(&cluster, &image, "refused", "a").await?;
        stay_refused(api, using("a", "too-late", "node-b", &image)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_nodes_login_is_used_for_its_pull_and_is_in_no_file_log_or_status() -> Result<()> {
    let cluster = Simulated::in_mode(Mode::MirrorAndOnFailure, &["--log-level=debug"]).await?;
    let api = cluster.api();
    let path = format!("{BY_NODE}/app:1");
    cluster.push(&path, &Image::new("app")).await?;
    let image = format!("{}/{path}", cluster.hosts().scripted);
    run(api, pod("first", "node-a", &[&image])).await?;
    eventually("the audit to pass", async || {
        api.kuik(&["audit", "--no-probe"]).await?.success()
    })
    .await?;

    let mut cache = cluster.cache.lock().await;
    let store = cache.store.display().to_string();
    let mut written = cache.controller.process()?.log() + &cache.proxies[0].process()?.log();
    written += &api
        .kubectl(&["get", "cachedimages,events", "-o=yaml"])
        .await?;
    let files = std::process::Command::new("grep")
        .args(["-r", "", &store])
        .output()?;
    written += &String::from_utf8_lossy(&files.stdout);
    let password = format!("{VALID}node-a");
    let header = oci_registry::Credential::basic("node", &password).encoded();
    assert!(!written.contains(&password) && !written.contains(&header.unwrap_or_default()));

    // The second node shows another password, which no process has ever seen.
    cluster.scripted().behave(Behaviour::Down);
    cache.controller.start().await?;
    run(api, pod("second", "node-b", &[&image])).await.map(drop)
}

#[tokio::test]
async fn a_pod_that_gets_past_both_webhooks_gains_nothing_by_naming_the_proxy() -> Result<()> {
    let (cluster, image) = with_two_logins(Mode::Always, &Image::new("app")).await?;
    let api = cluster.api();
    run(api, using("a", "owner", "node-a", &image)).await?;
    until_listed(&cluster, &image, "accepted", "a").await?;

    // No webhook takes this spelling of the loopback for the proxy, and no repair does.
    let proxied = cluster.cache.lock().await.proxied(&image);
    let by_address = proxied.replacen("localhost", "127.0.0.1", 1);
    stay_refused(
        api,
        pulled_always(pod("stranger", "node-a", &[&by_address])),
    )
    .await?;
    api.delete("Pod", "stranger").await?;
    run(api, using("b", "entitled", "node-a", &by_address))
        .await
        .map(drop)
}

#[tokio::test]
async fn a_repository_that_is_made_private_is_refused_and_one_that_is_deleted_is_not() -> Result<()>
{
    let mut world = World::prepare_as_shipped().await?;
    world.launch().await?;
    let api = &world.api;
    world.set_password("own", "sesame").await?;
    let mut images = Vec::new();
    for name in ["closed", "deleted"] {
        let image = world
            .publish(&format!("{name}:1"), &Image::new(name))
            .await?;
        world.use_image(name, &image, "Ready").await?;
        images.push(image);
    }
    api.create(using("own", "owner", "elsewhere", &images[0]))
        .await?;

    // Docker Hub answers alike for both, and only the owner's login tells them apart.
    world.front.require(Auth::token("sesame"));
    stay_refused(api, pod("stranger", "node-a", &[&images[0]])).await?;
    let is_private = |object: &Value| object["status"]["private"] == true;
    api.until_image(&images[0], is_private).await?;
    run(api, pod("rescued", "node-a", &[&images[1]]))
        .await
        .map(drop)
}

#[tokio::test]
async fn one_namespaces_useless_secrets_keep_no_other_from_being_tried() -> Result<()> {
    let mut world = World::prepare_as_shipped().await?;
    let api = world.api.clone();
    let image = world.publish("app:1", &Image::new("app")).await?;
    world.front.require(Auth::Basic("sesame"));
    let mut objects = Vec::new();
    let users = (0..260).map(|number| ("crowd", format!("guess-{number}")));
    for (namespace, password) in users.chain([("owner", "sesame".into())]) {
        let spec = with(
            pod_spec(&[&image]),
            "/imagePullSecrets",
            json!([{"name": password}]),
        );
        let deployment = with(workload("Deployment", &password, spec), "/spec/replicas", 0);
        for object in [
            pull_secret(&password, &world.front.host, &password),
            deployment,
        ] {
            objects.push(with(object, "/metadata/namespace", namespace));
        }
    }
    api.namespace("crowd").await?;
    api.namespace("owner").await?;
    for object in objects {
        api.create(object).await?;
    }
    world.launch().await?;

    let is_accepted =
        |object: &Value| text(&object["status"]["access"]["accepted"][0]) == "Secret owner/sesame";
    api.until_image(&image, is_accepted).await.map(drop)
}
