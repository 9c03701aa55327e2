//! ECDSA on P-521, which nodes take in a certificate and ring cannot check.

use p521::ecdsa::{Signature, VerifyingKey, signature::hazmat::PrehashVerifier};
use rustls::{
    SignatureScheme,
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id},
};
use sha2::{Digest, Sha256, Sha384, Sha512};

/// The hash that a key on P-521 has signed.
#[derive(Debug)]
enum P521 {
    Sha256,
    Sha384,
    Sha512,
}

/// Adds P-521 to `others`. This leaks the two lists, so a process calls it once.
pub(crate) fn added_to(others: WebPkiSupportedAlgorithms) -> WebPkiSupportedAlgorithms {
    let mut all = others.all.to_vec();
    all.extend_from_slice(&[&P521::Sha256, &P521::Sha384, &P521::Sha512]);
    let mut mapping = others.mapping.to_vec();
    mapping.push((SignatureScheme::ECDSA_NISTP521_SHA512, &[&P521::Sha512]));
    WebPkiSupportedAlgorithms {
        all: all.leak(),
        mapping: mapping.leak(),
    }
}

impl SignatureVerificationAlgorithm for P521 {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let hash = match self {
            Self::Sha256 => Sha256::digest(message).to_vec(),
            Self::Sha384 => Sha384::digest(message).to_vec(),
            Self::Sha512 => Sha512::digest(message).to_vec(),
        };
        let verify = || {
            let signature = Signature::from_der(signature)?;
            VerifyingKey::from_sec1_bytes(public_key)?.verify_prehash(&hash, &signature)
        };
        verify().map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self {
            Self::Sha256 => alg_id::ECDSA_SHA256,
            Self::Sha384 => alg_id::ECDSA_SHA384,
            Self::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}
