//! Which certificates an upstream or a store may present.
//!
//! A `ca_file` often holds the server's own self-signed certificate, as `openssl req -x509` makes
//! it. rustls rejects such a certificate for two reasons: it is marked as an authority's, and it
//! names the server only in its subject. Like curl, tidegate accepts it, since it is the very
//! certificate that the operator supplied.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WantsClientCert, WebPkiServerVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use std::sync::Arc;
use x509_parser::time::ASN1Time;

/// Whether a certificate from `ca_file` is the server's own: it names that server, and is valid now.
pub(crate) fn is_server_certificate(certificate: &CertificateDer, name: &ServerName) -> bool {
    let Ok((_, parsed)) = x509_parser::parse_x509_certificate(certificate) else {
        return false;
    };
    let is_named = match parsed.subject_alternative_name() {
        // The common name counts only in a certificate that has no alternative names.
        Ok(None) => {
            let mut common_names = parsed
                .subject()
                .iter_common_name()
                .flat_map(|name| name.as_str());
            common_names.any(|common_name| common_name.eq_ignore_ascii_case(&name.to_str()))
        }
        _ => ParsedCertificate::try_from(certificate)
            .and_then(|own| rustls::client::verify_server_name(&own, name))
            .is_ok(),
    };
    is_named && parsed.validity().is_valid_at(ASN1Time::now())
}

/// Accepts a chain that leads to a root, or a certificate from `ca_file` itself. The certificate
/// must be for the name that was dialled, or for one of `other_names`.
#[derive(Debug)]
pub(crate) struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    supplied: Vec<CertificateDer<'static>>,
    other_names: Vec<ServerName<'static>>,
}

impl Verifier {
    /// `supplied` is the content of `ca_file`. Without it, the system's roots are used.
    pub fn new(
        supplied: Option<&[CertificateDer<'static>]>,
        other_names: Vec<ServerName<'static>>,
    ) -> anyhow::Result<Self> {
        let certificates = match supplied {
            Some(supplied) => supplied.to_vec(),
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let chains =
            WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider).build()?;
        Ok(Self {
            chains,
            supplied: supplied.unwrap_or_default().into(),
            other_names,
        })
    }

    /// Begins the settings of a client that verifies servers in this way.
    pub fn into_client(self) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Error> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        Ok(builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self)))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verify = |name: &ServerName| {
            if self.supplied.contains(certificate) && is_server_certificate(certificate, name) {
                return Ok(ServerCertVerified::assertion());
            }
            self.chains
                .verify_server_cert(certificate, intermediates, name, ocsp, now)
        };
        // If no name fits, the error to report is the one for the name that was dialled.
        verify(name).or_else(|error| {
            let verified = self.other_names.iter().find_map(|name| verify(name).ok());
            verified.ok_or(error)
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
