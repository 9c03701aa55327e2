//! The plugin reaches each cluster that kubectl reaches.

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use kuik_tests::{
    control_plane::ControlPlane,
    pki::Authority,
    sandbox::{self, Sandbox},
    tunnel::Tunnel,
};
use serde_json::json;

#[tokio::test]
async fn the_plugin_connects_where_kubectl_does_and_nowhere_else() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let plane = ControlPlane::api_only(&sandbox).await?;
    let address = plane.server.trim_start_matches("https://");
    let tunnel = Tunnel::to_hosts(&sandbox, &[("api.example:6443", address)])?;
    let far = json!({"server": "https://api.example:6443", "tls-server-name": "127.0.0.1"});
    let mut by_socks = far.clone();
    by_socks["proxy-url"] = json!(tunnel.url.replace("http", "socks5"));
    let trusting = |pem: &str| json!({"certificate-authority-data": BASE64_STANDARD.encode(pem)});
    let mut misnamed = trusting(&plane.certificate);
    misnamed["tls-server-name"] = json!("other.example");
    let stranger = Authority::new()?.issue(&["127.0.0.1"])?.certificate;

    for (cluster, variables, connects) in [
        (far, vec![("HTTPS_PROXY", &*tunnel.url)], true),
        (by_socks, vec![], true),
        (json!({}), vec![("NO_PROXY", "")], true),
        (trusting(&plane.certificate), vec![], true),
        (misnamed, vec![], false),
        (trusting(&stranger), vec![], false),
    ] {
        let mut kubeconfig = plane.kubeconfig(&plane.token, "default");
        json_patch::merge(&mut kubeconfig["clusters"][0]["cluster"], &cluster);
        let kubeconfig = sandbox.write("kubeconfig", kubeconfig.to_string())?;
        for (program, args) in [
            ("kubectl", ["get", "pods"]),
            ("kubectl-kuik", ["audit", "--no-probe"]),
        ] {
            let mut command = sandbox.command(program)?;
            command
                .args(args)
                .env("KUBECONFIG", &kubeconfig)
                .envs(variables.clone());
            let output = sandbox::output(command).await?;
            assert_eq!(
                output.code == 0,
                connects,
                "{program}, {cluster}: {output:?}"
            );
        }
    }
    Ok(())
}
