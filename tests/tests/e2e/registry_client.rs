//! `oci-registry` against a real registry, with authentication and faults in front of it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use axum::{body::Body, response::IntoResponse};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{StreamExt, stream};
use http::{Method, StatusCode};
use kuik_core::{Digest, Reference, record::Attached};
use kuik_tests::{
    front::{Auth, Fault, Front, Seen},
    image::{Image, noise},
    pki::Authority,
    registry::Registry,
    sandbox::Sandbox,
};
use oci_registry::{Client, Config, Credential, Error, Finding, Remote, Retry, Tls, attachments};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::assert_mentions;

struct Bench {
    front: Front,
    registry: Registry,
    image: Image,
    sandbox: Arc<Sandbox>,
}

fn tag() -> Reference {
    Reference::Tag("1".into())
}

fn remote(front: &Front, config: Config, credentials: &[Credential]) -> Result<Remote> {
    Ok(Client::new(config)?.remote(&format!("{}/app", front.host).parse()?, credentials.into()))
}

impl Bench {
    async fn start() -> Result<Self> {
        let sandbox = Sandbox::new()?;
        let registry = Registry::start(&sandbox).await?;
        let image = Image::with_layers(vec![noise("layer", 1 << 20)]);
        registry.push("app:1", &image).await?;
        Ok(Self {
            front: Front::new(&sandbox, &registry)?,
            registry,
            image,
            sandbox,
        })
    }

    fn config(&self) -> Config {
        Config {
            insecure_registries: vec![self.front.host.clone()],
            ..Config::default()
        }
    }

    fn remote(&self, credentials: &[Credential]) -> Result<Remote> {
        remote(&self.front, self.config(), credentials)
    }

    /// The bytes that a download of the layer gave, and how it ended.
    async fn download(&self, remote: &Remote) -> (Vec<u8>, Result<(), Error>) {
        let layer = &self.image.layers[0];
        let mut bytes = Vec::new();
        let outcome = async {
            let mut blob = remote
                .blob(&Digest::of(layer), Some(layer.len() as u64))
                .await?;
            while let Some(chunk) = blob.chunk().await? {
                bytes.extend(chunk);
            }
            Ok(())
        };
        let outcome = outcome.await;
        (bytes, outcome)
    }

    async fn assert_downloads(&self, remote: &Remote) {
        let (bytes, outcome) = self.download(remote).await;
        assert_eq!(
            (outcome, Digest::of(bytes)),
            (Ok(()), Digest::of(&self.image.layers[0]))
        );
    }
}

#[tokio::test]
async fn credentials_are_tried_in_order_and_never_shown() -> Result<()> {
    let bench = Bench::start().await?;
    let [wrong, right] = ["wrong", "right"].map(|password| Credential::basic("user", password));
    for auth in [Auth::Basic("right"), Auth::token("right")] {
        bench.front.require(auth);
        let remote = bench.remote(&[wrong.clone(), right.clone()])?;
        assert_eq!(remote.manifest(&tag()).await?.digest, bench.image.digest);
        let refusal = bench
            .remote(std::slice::from_ref(&wrong))?
            .manifest(&tag())
            .await
            .unwrap_err();
        assert_mentions(&refusal, &["refused access (401)", "Basic ***"]);
    }
    let identity = Credential::IdentityToken("right".into());
    assert_eq!(
        bench.remote(&[identity])?.digest(&tag()).await?,
        bench.image.digest
    );
    let exchange = bench.front.seen("/token").pop().unwrap();
    assert_eq!(
        (&exchange.method, exchange.param("scope").unwrap().as_str()),
        (&Method::POST, "repository:any:pull,push")
    );
    Ok(())
}

#[tokio::test]
async fn a_token_is_shared_until_it_expires() -> Result<()> {
    let bench = Bench::start().await?;
    bench.front.require(Auth::Token {
        secret: None,
        field: "access_token",
        expires_in: None,
    });
    let remote = bench.remote(&[])?;
    let tag = tag();
    futures::future::try_join_all((0..10).map(|_| remote.manifest(&tag))).await?;
    assert_eq!(bench.front.seen("/token").len(), 1);

    bench.front.require(Auth::Token {
        secret: None,
        field: "token",
        expires_in: Some(1),
    });
    remote.manifest(&tag).await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    remote.manifest(&tag).await?;
    assert_eq!(
        bench.front.seen("/token").len(),
        3,
        "one after the refusal, and one after the expiry"
    );
    Ok(())
}

#[tokio::test]
async fn a_redirect_carries_no_credential_and_cannot_ask_for_one() -> Result<()> {
    let bench = Bench::start().await?;
    let storage = Front::new(&bench.sandbox, &bench.registry)?;
    let elsewhere = storage.url().to_owned();
    bench.front.require(Auth::Basic("right"));
    bench.front.when(move |seen| {
        Fault::reply((
            StatusCode::TEMPORARY_REDIRECT,
            [("location", format!("{elsewhere}{}", seen.uri))],
        ))
    });
    let remote = bench.remote(&[Credential::basic("user", "right")])?;
    bench.assert_downloads(&remote).await;
    storage.require(Auth::token("right"));
    assert!(matches!(
        bench.download(&remote).await.1,
        Err(Error::Unauthorized { .. })
    ));
    assert!(
        storage
            .seen("")
            .iter()
            .all(|seen| seen.header("authorization").is_empty())
    );

    bench
        .front
        .when(|seen| Fault::reply((StatusCode::FOUND, [("location", seen.uri.clone())])));
    assert_mentions(
        remote.manifest(&tag()).await.unwrap_err(),
        &["redirected more than 10 times"],
    );
    Ok(())
}

#[tokio::test]
async fn tls_is_checked_unless_the_registry_is_named_insecure() -> Result<()> {
    let bench = Bench::start().await?;
    let authority = Authority::new()?;
    let serve = |pair: kuik_tests::pki::Pair, clients| {
        Front::start(
            &bench.sandbox,
            Some(&bench.registry),
            Some(pair.acceptor(clients)?),
        )
    };
    let attempt = async |front: &Front, tls: &Tls, insecure_registries| {
        let config = Config {
            tls: tls.clone(),
            insecure_registries,
            retry: Retry::NEVER,
            ..Config::default()
        };
        anyhow::Ok(remote(front, config, &[])?.digest(&tag()).await?)
    };
    let trusting = Tls {
        authorities: vec![
            format!(
                "\u{feff}# ours\r\n{}",
                authority.pem().replace('\n', "\r\n")
            )
            .into(),
        ],
        identity: None,
    };

    for front in [
        serve(authority.issue(&[])?, None)?,
        serve(authority.itself(), None)?,
    ] {
        assert_mentions(
            attempt(&front, &Tls::default(), vec![]).await.unwrap_err(),
            &["certificate"],
        );
        // Where plain HTTP is allowed, a certificate that is not trusted is still no reason to use
        // it.
        let allowing_http = Config {
            allow_http: true,
            retry: Retry::NEVER,
            ..Config::default()
        };
        let refused = remote(&front, allowing_http, &[])?.digest(&tag()).await;
        assert_mentions(refused.unwrap_err(), &["certificate"]);
        assert_eq!(
            attempt(&front, &trusting, vec![]).await?,
            bench.image.digest
        );
        assert_eq!(
            attempt(&front, &Tls::default(), vec![front.host.clone()]).await?,
            bench.image.digest
        );
    }
    assert!(
        attempt(&bench.front, &trusting, vec![]).await.is_err(),
        "plain HTTP needs the flag"
    );

    let mutual = serve(authority.issue(&[])?, Some(&authority))?;
    let client = authority.issue(&["client"])?;
    assert!(attempt(&mutual, &trusting, vec![]).await.is_err());
    let identified = Tls {
        identity: Some((client.certificate.into(), client.key.into())),
        ..trusting
    };
    assert_eq!(
        attempt(&mutual, &identified, vec![]).await?,
        bench.image.digest
    );
    Ok(())
}

#[tokio::test]
async fn passing_failures_are_retried_no_sooner_than_asked() -> Result<()> {
    let bench = Bench::start().await?;
    let limited =
        |seconds| Fault::reply((StatusCode::TOO_MANY_REQUESTS, [("retry-after", seconds)]));
    let mut script = [Fault::status(503), limited("1")].into_iter();
    bench.front.when(move |_| script.next().flatten());
    let started = Instant::now();
    bench.remote(&[])?.manifest(&tag()).await?;
    assert!(started.elapsed() >= Duration::from_secs(1));

    bench.front.when(move |_| limited("600"));
    let error = bench.remote(&[])?.manifest(&tag()).await.unwrap_err();
    assert_eq!(
        (error.retry_after(), bench.front.seen("manifests").len()),
        (Some(Duration::from_secs(600)), 4)
    );
    Ok(())
}

#[tokio::test]
async fn a_cut_download_resumes_with_or_without_range_support() -> Result<()> {
    let bench = Bench::start().await?;
    for resumed in [None, Some(Fault::Without("range"))] {
        let mut script = [Some(Fault::Cut), resumed].into_iter();
        bench.front.when(move |_| script.next().flatten());
        bench.assert_downloads(&bench.remote(&[])?).await;
        assert_eq!(
            bench.front.seen("blobs").pop().unwrap().header("range"),
            "bytes=524287-"
        );
    }
    Ok(())
}

#[tokio::test]
async fn corrupt_stalled_and_oversized_bodies_are_refused() -> Result<()> {
    let bench = Bench::start().await?;
    bench.front.when(|_| Some(Fault::Corrupt));
    let (bytes, outcome) = bench.download(&bench.remote(&[])?).await;
    assert!(
        matches!(outcome, Err(Error::Corrupt { .. })) && bytes.len() < bench.image.layers[0].len()
    );

    let other = Image::new("other").manifest;
    bench.front.when(move |_| Fault::reply(other.clone()));
    let pinned = Reference::Digest(bench.image.digest.clone());
    assert!(matches!(
        bench.remote(&[])?.manifest(&pinned).await,
        Err(Error::Corrupt { .. })
    ));

    bench
        .front
        .when(|_| Fault::reply(vec![b' '; (4 << 20) + 1]));
    assert_mentions(
        bench.remote(&[])?.manifest(&tag()).await.unwrap_err(),
        &["manifest", "4 MiB"],
    );

    bench
        .front
        .when(|_| Some(Fault::Hold(CancellationToken::new())));
    let impatient = Config {
        stall_timeout: Duration::from_secs(1),
        retry: Retry::NEVER,
        ..bench.config()
    };
    assert_mentions(
        bench
            .download(&remote(&bench.front, impatient, &[])?)
            .await
            .1
            .unwrap_err(),
        &["stalled"],
    );
    Ok(())
}

#[tokio::test]
async fn a_digest_is_found_without_its_header_or_without_head() -> Result<()> {
    let bench = Bench::start().await?;
    bench
        .front
        .when(|_| Some(Fault::Without("docker-content-digest")));
    assert_eq!(bench.remote(&[])?.digest(&tag()).await?, bench.image.digest);
    bench.front.when(|seen| match seen.method {
        Method::HEAD => Fault::status(405),
        _ => None,
    });
    assert_eq!(bench.remote(&[])?.digest(&tag()).await?, bench.image.digest);
    assert_eq!(
        bench
            .remote(&[])?
            .blob_size(&Digest::of(&bench.image.layers[0]))
            .await?,
        Some(1 << 20)
    );
    Ok(())
}

#[tokio::test]
async fn tag_pages_are_followed_as_linked() -> Result<()> {
    let bench = Bench::start().await?;
    bench.registry.tag("app", &bench.image, &["last"]).await?;
    let origin = bench.front.url().to_owned();
    let page = |link: String, tags: &str| {
        Fault::reply(([("link", link)], format!(r#"{{"tags": {tags}}}"#)))
    };
    bench
        .front
        .when(move |seen| match seen.param("next_page").as_deref() {
            None => page(
                r#"</v2/app/tags/list?next_page=b%3D>; rel="next""#.into(),
                r#"["a"]"#,
            ),
            Some("b=") => page(
                format!(r#"{origin}/v2/app/tags/list?next_page=c; rel="next""#),
                "null",
            ),
            Some("c") => page(r#"<?next_page=d>; rel="next""#.into(), r#"["a", "b"]"#),
            Some(_) => None,
        });
    let mut tags = Vec::new();
    bench
        .remote(&[])?
        .tags(|tag| tags.push(tag.to_owned()))
        .await?;
    tags.sort();
    assert_eq!(tags, ["1", "a", "a", "b", "last"]);
    Ok(())
}

#[tokio::test]
async fn a_body_that_drips_ends_at_a_deadline_and_marks_its_registry() -> Result<()> {
    let bench = Bench::start().await?;
    let client = Client::new(Config {
        stall_timeout: Duration::from_secs(1),
        ..bench.config()
    })?;
    let remote = client.remote(&format!("{}/app", bench.front.host).parse()?, Vec::new());
    bench
        .front
        .when(|_| Some(Fault::Drip(Duration::from_millis(100))));

    assert_mentions(remote.manifest(&tag()).await.unwrap_err(), &["stalled"]);
    assert_mentions(bench.download(&remote).await.1.unwrap_err(), &["stalled"]);
    assert!(client.health(&bench.front.host).is_failing);

    let dripping = || {
        let spaces = stream::repeat(()).take(100).then(async |()| {
            tokio::time::sleep(Duration::from_millis(100)).await;
            anyhow::Ok(" ")
        });
        Fault::reply(Body::from_stream(spaces))
    };
    bench.front.when_asked_for("/referrers/", dripping);
    let referrers = remote.referrers(&bench.image.digest).await;
    assert_mentions(referrers.unwrap_err(), &["stalled"]);

    bench.front.when_asked_for("/tags/list", dripping);
    assert_mentions(remote.tags(|_| {}).await.unwrap_err(), &["stalled"]);
    Ok(())
}

#[tokio::test]
async fn a_tag_list_that_keeps_arriving_may_take_longer_than_the_stall_timeout() -> Result<()> {
    let bench = Bench::start().await?;
    let config = Config {
        stall_timeout: Duration::from_secs(2),
        ..bench.config()
    };
    let remote = remote(&bench.front, config, &[])?;
    // The list comes in 30 parts of 40 kB, and takes 3 s.
    bench.front.when_asked_for("/tags/list", || {
        let parts = stream::repeat(r#""v1234","#.repeat(5000)).take(30);
        let parts = parts.then(async |part| {
            tokio::time::sleep(Duration::from_millis(100)).await;
            part
        });
        let start = stream::iter([r#"{"tags":["#.to_owned()]);
        let end = stream::iter([r#""last"]}"#.to_owned()]);
        let list = start.chain(parts).chain(end);
        Fault::reply(Body::from_stream(list.map(anyhow::Ok)))
    });

    let mut count = 0;
    remote.tags(|_| count += 1).await?;
    assert_eq!(count, 150_001);
    Ok(())
}

#[tokio::test]
async fn a_slow_registry_is_not_failing_because_several_logins_have_to_be_tried() -> Result<()> {
    let bench = Bench::start().await?;
    let right = format!("Basic {}", BASE64_STANDARD.encode("user:right"));
    bench.front.when(move |seen| {
        let refusal = (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic")]);
        match seen.header("authorization") {
            "" => Fault::reply(refusal),
            login if login == right => None,
            _ => Some(Fault::Late(Duration::from_secs(1), refusal.into_response())),
        }
    });
    let logins = ["a", "b", "c", "d", "right"].map(|password| Credential::basic("user", password));
    let config = Config {
        stall_timeout: Duration::from_secs(3),
        ..bench.config()
    };
    // Each has a client of its own, since a client passes over the logins that were just refused.
    let by_head = remote(&bench.front, config.clone(), &logins)?;
    let by_get = remote(&bench.front, config.clone(), &logins)?;
    let by_list = remote(&bench.front, config, &logins)?;

    let tag = tag();
    let (finding, manifest, referrers) = tokio::join!(
        by_head.find(&tag),
        by_get.manifest(&tag),
        by_list.referrers(&bench.image.digest)
    );
    assert_eq!(finding, Finding::Present(bench.image.digest.clone()));
    assert_eq!(manifest?.digest, bench.image.digest);
    assert!(referrers?.unwrap_or_default().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_login_that_is_refused_or_throttled_is_passed_over_and_then_left_alone() -> Result<()> {
    let bench = Bench::start().await?;
    bench.front.require(Auth::Hub(&["throttled", "right"]));
    bench.front.when(|seen| {
        let is_throttled = seen.header("authorization").ends_with("throttled");
        if is_throttled {
            Fault::rate_limit(600)
        } else {
            None
        }
    });
    let client = Client::new(bench.config())?;
    let logins =
        ["stale", "throttled", "right"].map(|password| Credential::basic("user", password));

    for _ in 0..3 {
        let remote = client.remote(
            &format!("{}/app", bench.front.host).parse()?,
            logins.to_vec(),
        );
        assert_eq!(remote.digest(&tag()).await?, bench.image.digest);
        let absent = remote.find(&Reference::Tag("absent".into())).await;
        assert!(matches!(absent, Finding::Absent(_)), "{absent:?}");
    }
    let sent_with = |part: &str| {
        let all = bench.front.seen("");
        all.iter()
            .filter(|seen| seen.header("authorization").contains(part))
            .count()
    };
    assert_eq!(sent_with(&BASE64_STANDARD.encode("user:stale")), 1);
    assert_eq!(sent_with("user-token-throttled"), 1);
    Ok(())
}

#[tokio::test]
async fn a_host_that_a_registry_redirects_to_gets_an_anonymous_token_of_its_own() -> Result<()> {
    let bench = Bench::start().await?;
    let mirror = Front::new(&bench.sandbox, &bench.registry)?;
    mirror.require(Auth::Hub(&[]));
    bench.front.require(Auth::token("right"));
    let origin = mirror.url().to_owned();
    bench.front.when(move |seen| {
        let location = format!("{origin}{}", seen.uri);
        Fault::reply((StatusCode::TEMPORARY_REDIRECT, [("location", location)]))
    });

    let remote = bench.remote(&[Credential::basic("user", "right")])?;
    assert_eq!(remote.manifest(&tag()).await?.digest, bench.image.digest);
    for seen in mirror.seen("") {
        assert!(["", "Bearer anonymous-token"].contains(&seen.header("authorization")));
    }
    Ok(())
}

#[tokio::test]
async fn a_401_is_no_refusal_while_the_challenge_cannot_be_read() -> Result<()> {
    let bench = Bench::start().await?;
    let status = |seen: &Seen| Fault::status(if seen.uri == "/v2/" { 503 } else { 401 });
    bench.front.when(status);
    let remote = bench.remote(&[Credential::basic("user", "password")])?;
    let error = remote.with_retry(Retry::NEVER).manifest(&tag()).await.err();
    assert!(error.as_ref().is_some_and(Error::is_transient), "{error:?}");
    Ok(())
}

#[tokio::test]
async fn only_a_404_or_a_refusal_says_that_nothing_is_attached() -> Result<()> {
    let bench = Bench::start().await?;
    let remote = bench.remote(&[])?;
    let root = &bench.image.digest;
    let is_settled = async || {
        let discovery = attachments::discover(&remote, root, &[], &Attached::default()).await;
        discovery.unsettled.is_none()
    };
    assert!(is_settled().await);
    bench.front.when_asked_for(".sig", Fault::web_page);
    assert!(!is_settled().await);
    bench.front.when_asked_for(".sig", || Fault::status(403));
    assert!(is_settled().await);
    Ok(())
}

/// A new key on P-521 and its certificate for `127.0.0.1`, as the paths of both files.
async fn certify_on_p521(sandbox: &Sandbox, options: &[&str]) -> Result<[String; 2]> {
    let [certificate, key] = [sandbox.write("tls.crt", "")?, sandbox.write("tls.key", "")?];
    let mut args = vec![
        "req",
        "-x509",
        "-noenc",
        "-out",
        &certificate,
        "-keyout",
        &key,
    ];
    args.extend(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-521"]);
    args.extend(["-addext", "subjectAltName=IP:127.0.0.1"]);
    args.extend(options);
    sandbox.run("openssl", &args).await?;
    Ok([certificate, key])
}

#[tokio::test]
async fn a_certificate_on_p521_is_taken_as_nodes_take_it() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let subject = ["-subj", "/CN=authority"];
    let [authority, authority_key] = certify_on_p521(&sandbox, &subject).await?;
    let [namesake, _] = certify_on_p521(&sandbox, &subject).await?;
    for hash in ["-sha256", "-sha384", "-sha512"] {
        let mut options = vec![hash, "-CA", &authority, "-CAkey", &authority_key];
        options.extend(["-subj", "/CN=registry"]);
        options.extend(["-addext", "basicConstraints=CA:FALSE"]);
        let [certificate, key] = certify_on_p521(&sandbox, &options).await?;
        let settings = json!({"http": {"tls": {"certificate": certificate, "key": key}}});
        let registry = Registry::with_settings(&sandbox, settings).await?;
        let repo = format!("{}/app", registry.host).parse()?;

        let find_trusting = async |authority: &str| {
            let mut config = Config::default();
            config.tls.authorities.push(std::fs::read(authority)?);
            let remote = Client::new(config)?.remote(&repo, Vec::new());
            anyhow::Ok(remote.find(&tag()).await)
        };
        let found = find_trusting(&authority).await?;
        assert!(matches!(found, Finding::Absent(_)), "{hash}: {found:?}");
        let found = find_trusting(&namesake).await?;
        assert_mentions(format!("{found:?}"), &["Unknown", "BadSignature"]);
    }
    Ok(())
}

#[tokio::test]
async fn a_login_is_shown_to_a_registry_that_challenges_only_at_its_root() -> Result<()> {
    let bench = Bench::start().await?;
    bench.front.when(|seen| match seen.uri.as_str() {
        _ if seen.is_logged_in() => None,
        "/v2/" => Fault::reply((StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic")])),
        _ => Fault::status(404),
    });
    let remote = bench.remote(&[Credential::basic("user", "right")])?;
    assert_eq!(remote.digest(&tag()).await?, bench.image.digest);

    let asked = bench.front.seen("").len();
    let anonymous = bench.remote(&[])?.find(&tag()).await;
    assert!(matches!(anonymous, Finding::Absent(_)), "{anonymous:?}");
    assert_eq!(bench.front.seen("").len(), asked + 1);
    Ok(())
}
