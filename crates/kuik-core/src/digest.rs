//! Digests, by which registries and the store address content.

use std::{fmt, str::FromStr, sync::Arc};

use derive_more::Display;
use sha2::{Digest as _, Sha256, Sha512};

/// A content address such as `sha256:9f86…`. Its text is safe in a URL or a file name.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Display)]
pub struct Digest(Arc<str>);

/// Text that is not a digest.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a digest is sha256: with 64 lowercase hex digits, or sha512: with 128")]
pub struct InvalidDigest;

/// Both algorithm names have this length.
const ALGORITHM_LEN: usize = 6;

impl Digest {
    /// The digest of `bytes` by the algorithm that this one uses.
    pub fn of_same_algorithm(&self, bytes: &[u8]) -> Self {
        let mut hasher = self.hasher();
        hasher.update(bytes);
        hasher.finish()
    }

    /// The SHA-256 digest of `bytes`.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self::from_parts("sha256", &Sha256::digest(bytes))
    }

    fn from_parts(algorithm: &str, hash: &[u8]) -> Self {
        Self(format!("{algorithm}:{}", hex::encode(hash)).into())
    }

    /// The part before the colon.
    pub fn algorithm(&self) -> &str {
        &self.0[..ALGORITHM_LEN]
    }

    /// The part after the colon.
    pub fn hex(&self) -> &str {
        &self.0[ALGORITHM_LEN + 1..]
    }

    /// The first twelve hex digits, which are enough to tell digests apart in a name or a table.
    pub fn short_hex(&self) -> &str {
        &self.hex()[..12]
    }

    /// The whole digest.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A hasher of this digest's algorithm.
    pub fn hasher(&self) -> Hasher {
        let algorithm = match self.algorithm() {
            "sha256" => Algorithm::Sha256(Sha256::new()),
            _ => Algorithm::Sha512(Sha512::new()),
        };
        Hasher { algorithm }
    }
}

impl FromStr for Digest {
    type Err = InvalidDigest;

    fn from_str(text: &str) -> Result<Self, InvalidDigest> {
        let (algorithm, hex) = text.split_once(':').ok_or(InvalidDigest)?;
        let has_its_length = matches!((algorithm, hex.len()), ("sha256", 64) | ("sha512", 128));
        if !has_its_length || !is_lowercase_hex(hex) {
            return Err(InvalidDigest);
        }
        Ok(Self(text.into()))
    }
}

pub(crate) fn is_lowercase_hex(text: &str) -> bool {
    text.bytes()
        .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

crate::serde_as_text!(Digest);

/// Computes a [`Digest`] piece by piece.
#[derive(Clone)]
pub struct Hasher {
    algorithm: Algorithm,
}

#[derive(Clone)]
enum Algorithm {
    Sha256(Sha256),
    Sha512(Sha512),
}

impl Hasher {
    /// Adds the next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.algorithm {
            Algorithm::Sha256(state) => state.update(bytes),
            Algorithm::Sha512(state) => state.update(bytes),
        }
    }

    /// The digest of all bytes added.
    pub fn finish(self) -> Digest {
        match self.algorithm {
            Algorithm::Sha256(state) => Digest::from_parts("sha256", &state.finalize()),
            Algorithm::Sha512(state) => Digest::from_parts("sha512", &state.finalize()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_algorithms_give_their_published_values() {
        let sha256 = Digest::of("abc");
        assert_eq!(
            sha256.hex(),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
        );
        let mut hasher = format!("sha512:{}", "0".repeat(128))
            .parse::<Digest>()
            .unwrap()
            .hasher();
        hasher.update(b"abc");
        assert!(
            hasher
                .finish()
                .as_str()
                .starts_with("sha512:ddaf35a193617abacc417349ae204131")
        );
    }

    #[test]
    fn anything_else_is_refused() {
        let hex = "a".repeat(64);
        for text in [
            hex.clone(),
            format!("md5:{hex}"),
            format!("sha256:{}", hex.to_uppercase()),
            "sha256:../x".into(),
        ] {
            assert_eq!(text.parse::<Digest>(), Err(InvalidDigest), "{text}");
        }
    }
}
