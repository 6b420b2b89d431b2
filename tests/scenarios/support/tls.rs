//! A certificate authority of the test's own.

use super::{output, tool};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use std::path::Path;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Self {
        let mut wish = CertificateParams::default();
        wish.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        wish.distinguished_name.push(
            DnType::CommonName,
            format!("test root {}", rand::random::<u32>()),
        );
        Self(CertifiedIssuer::self_signed(wish, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// The certificate and its key, in one PEM text.
    pub fn issue(&self, name: &str) -> String {
        // It is the usual curve. OpenSSL is several times slower on P-384, which would flatter tidegate.
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        CertificateParams::new([name.to_owned()])
            .unwrap()
            .signed_by(&key, &self.0)
            .unwrap()
            .pem()
            + &key.serialize_pem()
    }
}

/// Writes `STEM.pem` and `STEM.key` as most guides say to. OpenSSL marks such a certificate as an authority's.
pub fn self_signed(stem: &Path, name: &str) {
    let mut openssl = tool(&[
        "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2",
    ]);
    openssl.args([
        "-subj",
        &format!("/CN={name}"),
        "-addext",
        &format!("subjectAltName=DNS:{name}"),
    ]);
    output(
        openssl
            .arg("-out")
            .arg(stem.with_extension("pem"))
            .arg("-keyout")
            .arg(stem.with_extension("key")),
    );
}
