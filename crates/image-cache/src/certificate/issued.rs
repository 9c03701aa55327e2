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

/// A certificate is valid from the year 2000, so that it works however far our clock is ahead.
const VALID_FROM: Timestamp = Timestamp::constant(946_684_800, 0);
/// The clocks of two replicas may differ by this much without either replacing the other's certificate.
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

fn renewal_time(issued_at: Timestamp, lifetime: Duration) -> Timestamp {
    issued_at + lifetime * 2 / 3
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
            params.not_before = std::time::SystemTime::from(VALID_FROM).into();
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
            renew_at: renewal_time(now, lifetime),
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

    /// Whether it is usable, is for these hosts, and is not yet due for renewal. One that is due
    /// later than a new one would be comes from a clock that was ahead.
    pub fn is_good(&self, hosts: &[String], lifetime: Duration, now: Timestamp) -> bool {
        let latest = renewal_time(now, lifetime) + CLOCK_SKEW;
        let is_current = now < self.renew_at && self.renew_at <= latest;
        is_current && self.hosts == hosts.join(",") && self.load().is_ok()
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
    use rustls::{
        RootCertStore,
        client::{WebPkiServerVerifier, danger::ServerCertVerifier},
        pki_types::{CertificateDer, UnixTime, pem::PemObject},
    };

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    #[test]
    fn it_is_replaced_in_time_or_for_another_host_and_the_bundle_keeps_one_predecessor() {
        let hosts = ["a.b.svc".to_owned()];
        let now = Timestamp::now();
        let first =
            Issued::from_data(&Issued::new(&hosts, None, DAY * 3, now).unwrap().to_data()).unwrap();
        assert!(first.is_good(&hosts, DAY * 3, now + DAY));
        assert!(
            !first.is_good(&hosts, DAY * 3, now + DAY * 2)
                && !first.is_good(&["other".into()], DAY * 3, now)
        );
        let second = Issued::new(&hosts, Some(&first), DAY, now).unwrap();
        let third = Issued::new(&hosts, Some(&second), DAY, now).unwrap();
        assert!(second.bundle.ends_with(&first.bundle) && !third.bundle.contains(&first.bundle));
    }

    #[test]
    fn one_from_a_clock_that_was_ahead_works_and_is_replaced() {
        let hosts = ["a.b.svc".to_owned()];
        let issued = Issued::new(&hosts, None, DAY * 90, Timestamp::now() + DAY).unwrap();
        assert!(!issued.is_good(&hosts, DAY * 90, Timestamp::now()));

        let parse = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(parse(issued.authority())).unwrap();
        let verifier = WebPkiServerVerifier::builder_with_provider(
            roots.into(),
            oci_registry::crypto_provider(),
        );
        let name = "a.b.svc".try_into().unwrap();
        verifier
            .build()
            .unwrap()
            .verify_server_cert(
                &parse(&issued.certificate),
                &[],
                &name,
                &[],
                UnixTime::now(),
            )
            .unwrap();
    }
}
