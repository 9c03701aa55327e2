//! The webhook's own certificate: what is stored of it, and when it is replaced.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kuik_core::transfer::CACHE_NAME;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair,
};
use rustls::sign::CertifiedKey;

use super::current;

/// A certificate is valid from this long ago, for an API server whose clock is behind ours.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);
const END_OF_CERTIFICATE: &str = "-----END CERTIFICATE-----\n";

/// A certificate under an authority made for it alone, whose key is thrown away.
#[derive(Clone, PartialEq)]
pub struct Issued {
    pub certificate: String,
    pub key: String,
    /// Its authority, then the one before, which replicas that have not switched yet still need.
    pub bundle: String,
    /// The names that it is for, with commas between them.
    hosts: String,
    pub renew_at: Timestamp,
}

impl Issued {
    pub fn new(
        hosts: &[String],
        previous: Option<&Self>,
        lifetime: Duration,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let params = |names: &[String], common_name: String| {
            let mut params = CertificateParams::new(names)?;
            params
                .distinguished_name
                .push(DnType::CommonName, common_name);
            params.not_before = std::time::SystemTime::from(now - CLOCK_SKEW).into();
            params.not_after = std::time::SystemTime::from(now + lifetime).into();
            anyhow::Ok(params)
        };
        let mut authority = params(
            &[],
            format!("{} authority {}", CACHE_NAME, now.as_millisecond()),
        )?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let mut server = params(hosts, CACHE_NAME.into())?;
        let key = KeyPair::generate()?;
        server
            .extended_key_usages
            .push(ExtendedKeyUsagePurpose::ServerAuth);
        let previous_authority = previous.map(Self::authority);
        Ok(Self {
            certificate: server.signed_by(&key, &authority)?.pem(),
            key: key.serialize_pem(),
            bundle: authority.pem() + previous_authority.unwrap_or_default(),
            hosts: hosts.join(","),
            renew_at: now + lifetime * 2 / 3,
        })
    }

    /// The authority that signed this certificate, as PEM.
    pub fn authority(&self) -> &str {
        self.bundle
            .split_inclusive(END_OF_CERTIFICATE)
            .next()
            .unwrap_or_default()
    }

    pub fn load(&self) -> anyhow::Result<CertifiedKey> {
        current::load(self.certificate.as_bytes(), self.key.as_bytes())
    }

    /// Whether it is usable, is for these hosts, and is not yet due for renewal.
    pub fn is_good(&self, hosts: &[String], now: Timestamp) -> bool {
        now < self.renew_at && self.hosts == hosts.join(",") && self.load().is_ok()
    }

    pub fn in_secret(secret: &Secret) -> Option<Self> {
        Self::from_data(secret.data.as_ref()?)
    }

    /// Anything missing or malformed gives `None`, and so a new certificate.
    fn from_data(data: &BTreeMap<String, ByteString>) -> Option<Self> {
        let text = |key: &str| String::from_utf8(data.get(key)?.0.clone()).ok();
        Some(Self {
            certificate: text("tls.crt")?,
            key: text("tls.key")?,
            bundle: text("ca.crt")?,
            hosts: text("hosts")?,
            renew_at: text("renew-at")?.parse().ok()?,
        })
    }

    pub fn to_data(&self) -> BTreeMap<String, ByteString> {
        let renew_at = self.renew_at.to_string();
        [
            ("tls.crt", &self.certificate),
            ("tls.key", &self.key),
            ("ca.crt", &self.bundle),
            ("hosts", &self.hosts),
            ("renew-at", &renew_at),
        ]
        .map(|(key, value)| (key.into(), ByteString(value.clone().into_bytes())))
        .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    #[test]
    fn it_is_replaced_in_time_or_for_another_host_and_the_bundle_keeps_one_predecessor() {
        let hosts = ["a.b.svc".to_owned()];
        let now = Timestamp::now();
        let first =
            Issued::from_data(&Issued::new(&hosts, None, DAY * 3, now).unwrap().to_data()).unwrap();
        assert!(first.is_good(&hosts, now + DAY));
        assert!(!first.is_good(&hosts, now + DAY * 2) && !first.is_good(&["other".into()], now));
        let second = Issued::new(&hosts, Some(&first), DAY, now).unwrap();
        let third = Issued::new(&hosts, Some(&second), DAY, now).unwrap();
        assert!(second.bundle.ends_with(&first.bundle) && !third.bundle.contains(&first.bundle));
    }
}
