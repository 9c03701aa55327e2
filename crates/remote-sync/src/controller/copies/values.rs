//! The stored values of a revision. Only those that its package refers to are kept.
//!
//! Some may come from a Secret, so all are encrypted. The key `values.sealed` has a nonce, and then
//! their JSON under AES-256-GCM. The encryption key is in a Secret of its own, which is made when it
//! is first needed.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use controller_kit::{has_code, secrets, watch::Key};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::api::{ObjectMeta, PostParams};
use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    rand::{SecureRandom, SystemRandom},
};
use serde::{Deserialize, Serialize};

use super::{Copies, MAX_SECRET_BYTES, name_of};
use crate::{
    inputs::values::Releases,
    package::{Release, Texts, Values, Variant},
};

const SEALED_KEY: &str = "values.sealed";
const ENCRYPTION_SECRET: &str = "kuik-remote-sync-values-key";
const ENCRYPTION_KEY: &str = "key";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredValues {
    namespace: Option<String>,
    /// There are none if the resource only moves its objects to a namespace.
    shared: Option<Texts>,
    label_keys: Vec<(String, String)>,
    /// What the targets' labels have given, by the hash of each target's values.
    own: BTreeMap<String, Texts>,
}

impl StoredValues {
    /// There are none for a package that is applied as it is.
    fn of(releases: &Releases) -> Option<Self> {
        let referred = |release: &Release, texts: &Texts| {
            let mut texts = texts.clone();
            texts.retain(|name, _| release.refers_to(name));
            texts
        };
        let mut own = BTreeMap::new();
        for release in releases.by_target.values() {
            let values = release.variant.values.as_ref();
            let texts = values.map(|values| referred(release, &values.own));
            own.insert(release.revision.values.clone()?, texts.unwrap_or_default());
        }
        let any = releases.by_target.values().next()?;
        let values = any.variant.values.as_ref();
        Some(Self {
            namespace: any.variant.namespace.clone(),
            shared: values.map(|values| referred(any, &values.shared)),
            label_keys: values.map_or(Vec::new(), |values| values.label_keys.to_vec()),
            own,
        })
    }

    /// The variant of the targets whose values have this hash.
    pub fn variant(&self, hash: &str) -> Option<Variant> {
        let own = self.own.get(hash)?;
        let values = self.shared.clone().map(|shared| Values {
            own: own.clone(),
            shared: Arc::new(shared),
            label_keys: Arc::new(self.label_keys.clone()),
        });
        Some(Variant {
            namespace: self.namespace.clone(),
            values,
        })
    }

    /// `name` is that of the Secret, so that the bytes open under no other.
    fn seal(&self, key: &LessSafeKey, name: &str) -> Result<Vec<u8>> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&serde_json::to_vec(self)?)?;
        let mut bytes = encoder.finish()?;
        let nonce = random::<NONCE_LEN>()?;
        key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(name),
            &mut bytes,
        )
        .map_err(|_| anyhow!("its values cannot be encrypted"))?;
        Ok([&nonce, &bytes[..]].concat())
    }

    /// Gives `None` for bytes that are damaged, or were sealed with another key.
    fn open(sealed: &[u8], key: &LessSafeKey, name: &str) -> Option<Self> {
        let (nonce, bytes) = sealed.split_first_chunk()?;
        let mut bytes = bytes.to_vec();
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let plain = key.open_in_place(nonce, Aad::from(name), &mut bytes).ok()?;
        serde_json::from_reader(GzDecoder::new(&*plain)).ok()
    }
}

impl Copies {
    /// A target's labels can change under one name of a revision. What they gave before stays stored
    /// while its hash is among `in_use`.
    pub(super) async fn store_values(
        &self,
        owner: &Key,
        releases: &Releases,
        in_use: &BTreeSet<String>,
    ) -> Result<()> {
        let (Some(mut values), Some(revision)) = (StoredValues::of(releases), releases.name())
        else {
            return Ok(());
        };
        let stored = self.load_values(owner, revision).await?;
        for (hash, texts) in stored.iter().flat_map(|stored| &stored.own) {
            if in_use.contains(hash) {
                values.own.insert(hash.clone(), texts.clone());
            }
        }
        if stored.as_ref() == Some(&values) {
            return Ok(());
        }

        let name = secret_name(owner, revision);
        let sealed = values.seal(&self.encryption_key().await?, &name)?;
        ensure!(sealed.len() <= MAX_SECRET_BYTES, "its values are too large");
        Ok(self.write(owner, &name, vec![(SEALED_KEY, sealed)]).await?)
    }

    pub(super) async fn load_values(
        &self,
        owner: &Key,
        revision: &str,
    ) -> Result<Option<StoredValues>> {
        let name = secret_name(owner, revision);
        let Some(secret) = self.api.get_opt(&name).await? else {
            return Ok(None);
        };
        let key = self.encryption_key().await?;
        let sealed = secrets::value(&secret, SEALED_KEY).unwrap_or_default();
        Ok(StoredValues::open(sealed, &key, &name))
    }

    async fn encryption_key(&self) -> Result<LessSafeKey> {
        let secret = match self.api.get_opt(ENCRYPTION_SECRET).await? {
            Some(secret) => secret,
            None => self.create_encryption_key().await?,
        };
        let bytes = secrets::value(&secret, ENCRYPTION_KEY).unwrap_or_default();
        let key = UnboundKey::new(&AES_256_GCM, bytes).ok();
        let key =
            key.with_context(|| format!("the Secret {ENCRYPTION_SECRET} has no key of 32 bytes"))?;
        Ok(LessSafeKey::new(key))
    }

    async fn create_encryption_key(&self) -> Result<Secret> {
        let key = ByteString(random::<32>()?.into());
        let secret = Secret {
            metadata: ObjectMeta {
                name: Some(ENCRYPTION_SECRET.into()),
                ..ObjectMeta::default()
            },
            data: Some([(ENCRYPTION_KEY.into(), key)].into()),
            immutable: Some(true),
            ..Secret::default()
        };
        match self.api.create(&PostParams::default(), &secret).await {
            // The pass of another resource has been quicker.
            Err(error) if has_code(&error, 409) => Ok(self.api.get(ENCRYPTION_SECRET).await?),
            created => Ok(created?),
        }
    }
}

pub fn secret_name(owner: &Key, revision: &str) -> String {
    name_of("values", owner, &format!(" {revision}"))
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let filled = SystemRandom::new().fill(&mut bytes);
    filled.map_err(|_| anyhow!("the system gives no random numbers"))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sealed_values_open_only_whole_with_their_key_and_under_their_name() {
        let key = |byte| LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &[byte; 32]).unwrap());
        let values = StoredValues {
            namespace: None,
            shared: Some([("password".into(), "hunter2".into())].into()),
            label_keys: Vec::new(),
            own: BTreeMap::new(),
        };
        let sealed = values.seal(&key(1), "a").unwrap();
        assert!(StoredValues::open(&sealed, &key(1), "a") == Some(values));
        assert!(StoredValues::open(&sealed, &key(2), "a").is_none());
        assert!(StoredValues::open(&sealed, &key(1), "b").is_none());
        assert!(StoredValues::open(&sealed[..5], &key(1), "a").is_none());
    }
}
