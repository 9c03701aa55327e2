//! The webhook under a real API server.

use std::time::Duration;

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use kuik_tests::{
    api::text,
    cache::{ImageCache, object_name},
    consistently, eventually,
    front::Fault,
    image::Image,
    objects::{pod, with},
    pki::Authority,
    webhook,
};
use serde_json::{Value, json};

use super::World;
use crate::assert_mentions;

const CONFIGURATION: &str = "MutatingWebhookConfiguration";

#[tokio::test]
async fn every_kind_of_container_is_rewritten_once_and_some_pods_not_at_all() -> Result<()> {
    let world = World::start(&["--ignore-images=:ignored$"]).await?;
    let publish = async |tag: &str| world.publish(&format!("app:{tag}"), &Image::new(tag)).await;
    let main = publish("main").await?;
    let init = publish("init").await?;
    let debug = publish("debug").await?;
    let long_name = "i".repeat(60);
    let admitted = with(
        pod("web", "node-a", &[&main]),
        "/spec/initContainers",
        json!([{"name": long_name, "image": init}]),
    );
    let admitted = world.api.create(admitted).await?;
    assert_eq!(
        admitted["spec"]["containers"][0]["image"],
        format!(
            "localhost:{}/{}/app:main",
            world.cache.port,
            world.front.host.replace(':', "-")
        )
    );
    assert_eq!(
        admitted["spec"]["initContainers"][0]["image"],
        world.cache.proxied(&init)
    );
    let hashed = kuik_core::names::container_key("original-init-image-", &long_name);
    assert_eq!(
        admitted["metadata"]["annotations"],
        json!({"kuik.enix.io/rewrite-images": "true", "original-image-c0": main, hashed: init})
    );

    // An ephemeral container can never be moved back, so it is rewritten only once its image is
    // cached.
    for (index, expected) in [debug.clone(), world.cache.proxied(&debug)]
        .into_iter()
        .enumerate()
    {
        world
            .api
            .kubectl(&["debug", "web", "--profile=general", "--image", &debug])
            .await?;
        let is_up =
            |pod: &Value| pod["status"]["ephemeralContainerStatuses"][index]["ready"] == true;
        let debugged = world.api.until("Pod", "web", is_up).await?;
        assert_eq!(
            debugged["spec"]["ephemeralContainers"][index]["image"],
            expected
        );
        world.api.until_cached(&debug).await?;
    }

    let copied = publish("copied").await?;
    let copy = world
        .api
        .create(pod("copy", "node-b", &[&world.cache.proxied(&copied)]))
        .await?;
    assert_eq!(
        (
            text(&copy["spec"]["containers"][0]["image"]),
            text(&copy["metadata"]["annotations"]["original-image-c0"])
        ),
        (&*world.cache.proxied(&copied), &*copied)
    );
    world.api.until_cached(&copied).await?;

    let alone = publish("alone").await?;
    let ignored = publish("ignored").await?;
    world
        .api
        .until("ServiceAccount", "kuik-image-cache/default", |_| true)
        .await?;
    for left in [
        with(
            pod("a", "elsewhere", &[&alone]),
            "/metadata/labels",
            json!({"kube-image-keeper.enix.io/image-caching-policy": "ignore"}),
        ),
        with(
            pod("b", "elsewhere", &[&alone]),
            "/metadata/namespace",
            "kube-system",
        ),
        with(
            pod("c", "elsewhere", &[&alone]),
            "/metadata/namespace",
            "kuik-image-cache",
        ),
        with(
            pod("d", "elsewhere", &[&alone]),
            "/spec/containers/0/imagePullPolicy",
            "Never",
        ),
        pod("e", "elsewhere", &[&ignored]),
    ] {
        assert_eq!(
            world.api.create(left.clone()).await?["spec"]["containers"][0]["image"],
            left["spec"]["containers"][0]["image"]
        );
    }
    let invalid = world.sandbox.write(
        "pod.json",
        pod("invalid", "elsewhere", &["UPPER"]).to_string(),
    )?;
    assert_mentions(
        world
            .api
            .output("kubectl", &["create", "-f", &invalid])
            .await?
            .stderr,
        &["Warning", "lowercase"],
    );
    consistently(2, "those are not cached", async || {
        Ok(world.api.list("CachedImage").await?.len() == 4)
    })
    .await
}

#[tokio::test]
async fn a_later_sidecar_is_rewritten_and_can_be_pulled_before_the_pod_exists() -> Result<()> {
    let world = World::start(&[]).await?;
    let content = Image::new("sidecar");
    let main = world.publish("app:1", &Image::new("app")).await?;
    let sidecar = world.publish("sidecar:1", &content).await?;
    let injector = webhook::register(
        &world.api,
        "z-runs-after-kuik",
        "pods",
        Duration::from_secs(10),
    )
    .await?;
    let patch = json!([{
        "op": "add",
        "path": "/spec/containers/-",
        "value": {"name": "sidecar", "image": sidecar},
    }]);
    injector.when(move |seen| {
        let mut review: Value = serde_json::from_slice(&seen.body).ok()?;
        let request = review["request"].take();
        review["response"] = json!({
            "uid": request["uid"],
            "allowed": true,
            "patchType": "JSONPatch",
            "patch": BASE64_STANDARD.encode(patch.to_string()),
        });
        Fault::reply(axum::Json(review))
    });
    let injected = |name, node| {
        with(
            pod(name, node, &[&main]),
            "/metadata/labels/z-runs-after-kuik",
            "yes",
        )
    };

    // Validation refuses this pod after the webhooks have seen it, so no watch will ever show it.
    let refused = with(
        injected("refused", "elsewhere"),
        "/spec/restartPolicy",
        "Sometimes",
    );
    eventually("the injector to be called", async || {
        ensure!(world.api.create(refused.clone()).await.is_err() && !injector.seen("").is_empty());
        Ok(())
    })
    .await?;
    assert_eq!(world.pull(&sidecar).await?, content.digest.as_str());
    let admitted = world.api.create(injected("web", "node-a")).await?;
    assert_eq!(
        admitted["spec"]["containers"][1]["image"],
        world.cache.proxied(&sidecar)
    );

    // A replica whose webhook did not see the pod waits for its watch.
    let early = world.publish("early:1", &content).await?;
    world.api.delete(CONFIGURATION, "kuik-image-cache").await?;
    let create = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        world.api.create(pod("early", "elsewhere", &[&early])).await
    };
    let (reply, _) = tokio::try_join!(world.get(&early, "manifests/1"), create)?;
    assert_eq!(reply.bytes().await?, content.manifest);
    Ok(())
}

#[tokio::test]
async fn a_pod_whose_node_has_no_proxy_gets_its_image_back() -> Result<()> {
    let mut world = World::start(&["--restore-delay=1s"]).await?;
    let image = world.publish("app:1", &Image::new("app")).await?;
    world.cache.proxies[1].stop().await?;
    let selector = json!({"kubernetes.io/hostname": "node-b"});
    world
        .api
        .create(with(
            pod("stranded", "", &[&image]),
            "/spec/nodeSelector",
            selector,
        ))
        .await?;
    // The event names the cause only if the cache has reported it in time, so the node waits for
    // that.
    let mistyped = format!("{image}x");
    let node_a = world.nodes.get("node-a")?;
    node_a.pause();
    world
        .api
        .create(pod("mistyped", "node-a", &[&mistyped]))
        .await?;
    world
        .api
        .phase("CachedImage", &object_name(&mistyped), "ErrImagePull")
        .await?;
    node_a.resume();
    assert_eq!(
        world.api.phase("Pod", "stranded", "Running").await?["spec"]["containers"][0]["image"],
        image
    );
    assert_mentions(
        world.api.event("stranded", "OriginalImageRestored").await?,
        &["node-b", "no kuik proxy"],
    );
    let edit =
        json!({"spec": {"containers": [{"name": "c0", "image": format!("{image}y")}]}}).to_string();
    let edited = world
        .api
        .kubectl(&[
            "patch",
            "pod",
            "stranded",
            "-p",
            &edit,
            "-o=jsonpath={.spec.containers[0].image}",
        ])
        .await?;
    assert_eq!(edited, format!("{image}y"), "it is not rewritten again");
    assert_mentions(
        world.api.event("mistyped", "OriginalImageRestored").await?,
        &["does not have it (404)"],
    );
    let rests = async || Ok(world.api.get("Pod", "mistyped").await?["metadata"]["generation"] == 2);
    consistently(4, "an image that exists nowhere is moved once", rests).await
}

#[tokio::test]
async fn its_own_certificate_is_rotated_and_its_bundle_repaired() -> Result<()> {
    let world = World::start(&["--webhook-cert-lifetime=12s"]).await?;
    let bundle = async || {
        anyhow::Ok(
            world.api.get(CONFIGURATION, "kuik-image-cache").await?["webhooks"][0]["clientConfig"]
                ["caBundle"]
                .clone(),
        )
    };
    let first = bundle().await?;
    consistently(
        14,
        "pods are rewritten past the first certificate's end",
        async || ImageCache::check_webhook(&world.api).await,
    )
    .await?;
    assert_ne!(bundle().await?, first);

    let strip = r#"[{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]"#;
    world
        .api
        .kubectl(&[
            "patch",
            CONFIGURATION,
            "kuik-image-cache",
            "--type=json",
            "-p",
            strip,
        ])
        .await?;
    world
        .api
        .delete("Secret", "kuik-image-cache/kuik-image-cache-webhook")
        .await?;
    world
        .api
        .until(
            "Secret",
            "kuik-image-cache/kuik-image-cache-webhook",
            |_| true,
        )
        .await?;
    eventually("the repair", async || {
        ensure!(bundle().await?.is_string());
        ImageCache::check_webhook(&world.api).await
    })
    .await
}

#[tokio::test]
async fn a_given_certificate_is_used_and_reloaded() -> Result<()> {
    let mut world = World::prepare().await?;
    let directory = world.sandbox.path("certs");
    std::fs::create_dir(&directory)?;
    let api = world.api.clone();
    let provide = async || {
        let authority = Authority::new()?;
        let pair = authority.issue(&[])?;
        std::fs::write(directory.join("tls.crt"), pair.certificate)?;
        std::fs::write(directory.join("tls.key"), pair.key)?;
        let patch = json!([{
            "op": "add",
            "path": "/webhooks/0/clientConfig/caBundle",
            "value": BASE64_STANDARD.encode(authority.pem()),
        }]);
        api.kubectl(&[
            "patch",
            CONFIGURATION,
            "kuik-image-cache",
            "--type=json",
            "-p",
            &patch.to_string(),
        ])
        .await
    };
    provide().await?;
    world
        .cache
        .controller
        .command
        .arg("--webhook-cert-dir")
        .arg(&directory);
    world.launch().await?;
    provide().await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    eventually("the new certificate", async || {
        ImageCache::check_webhook(&world.api).await
    })
    .await?;
    assert!(
        world
            .api
            .get("Secret", "kuik-image-cache/kuik-image-cache-webhook")
            .await
            .is_err()
    );
    Ok(())
}
