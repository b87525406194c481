//! Conditions that the stores allow and object_store does not offer. They are added to its requests
//! on their way out.

use std::pin::Pin;
use std::sync::Arc;

use object_store::azure::{AzureAuthorizer, AzureCredential};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::path::Path;
use object_store::{ClientOptions, Error, ObjectMeta, ObjectStoreExt};
use reqwest::header::{AUTHORIZATION, HeaderName, HeaderValue, IF_MATCH, IF_NONE_MATCH};
use reqwest::{Method, StatusCode};

use super::client::Client;

/// Neither S3 nor Google needs these headers to be signed.
#[derive(Clone, Debug)]
pub(super) enum Condition {
    /// On S3, an upload in parts is completed only if its key is free.
    Absent,
    /// A `DELETE` gets this header.
    Unchanged(HeaderName, HeaderValue),
    /// object_store's removals on Azure are batches, which have their signatures inside. So a `HEAD`
    /// is sent as a `DELETE` with this `If-Match`, and answers that the object is gone.
    UnchangedOnAzure(HeaderValue, Arc<AzureCredential>),
}

impl Condition {
    pub fn s3(seen: &ObjectMeta) -> Result<Self, Error> {
        Ok(Self::Unchanged(IF_MATCH, header(&seen.e_tag)?))
    }

    pub fn google(seen: &ObjectMeta) -> Result<Self, Error> {
        let name = HeaderName::from_static("x-goog-if-generation-match");
        Ok(Self::Unchanged(name, header(&seen.version)?))
    }

    pub fn azure(seen: &ObjectMeta, credential: Arc<AzureCredential>) -> Result<Self, Error> {
        Ok(Self::UnchangedOnAzure(header(&seen.e_tag)?, credential))
    }

    fn apply(&self, request: &mut HttpRequest) -> Result<(), Error> {
        let names_upload = request.uri().query().is_some_and(|query| query.contains("uploadId="));
        match (self, request.method()) {
            (Self::Absent, &Method::POST) if names_upload => {
                request.headers_mut().insert(IF_NONE_MATCH, HeaderValue::from_static("*"));
            }
            (Self::Unchanged(name, version), &Method::DELETE) => {
                request.headers_mut().insert(name, version.clone());
            }
            (Self::UnchangedOnAzure(tag, credential), &Method::HEAD) => {
                *request.method_mut() = Method::DELETE;
                request.headers_mut().insert(IF_MATCH, tag.clone());
                // Only a shared key's signature covers the method and the headers.
                if let Some(account) = shared_key_account(request) {
                    request.headers_mut().remove(AUTHORIZATION);
                    AzureAuthorizer::new(credential, &account).try_authorize(request)?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn header(version: &Option<String>) -> Result<HeaderValue, Error> {
    let header = version.as_deref().and_then(|text| text.parse().ok());
    header.ok_or_else(|| Error::NotSupported { source: "the store gives no versions".into() })
}

fn shared_key_account(request: &HttpRequest) -> Option<String> {
    let signature = request.headers().get(AUTHORIZATION)?.to_str().ok()?;
    Some(signature.strip_prefix("SharedKey ")?.split_once(':')?.0.into())
}

/// Removes an object with a client that has a condition for it.
pub(super) async fn remove(root: &str, client: &Client, path: &Path) -> Result<(), Error> {
    if root.starts_with("az:") {
        client.head(path).await.map(drop)
    } else {
        client.delete(path).await
    }
}

/// A connector, or with an [`HttpClient`] the service that it makes.
#[derive(Debug)]
pub(super) struct Conditional<T>(Condition, T);

impl Conditional<()> {
    pub fn connector(condition: Condition) -> Self {
        Self(condition, ())
    }
}

impl HttpConnector for Conditional<()> {
    fn connect(&self, options: &ClientOptions) -> Result<HttpClient, Error> {
        let plain = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(Conditional(self.0.clone(), plain)))
    }
}

impl HttpService for Conditional<HttpClient> {
    fn call<'own: 'call, 'call>(
        &'own self,
        mut request: HttpRequest,
    ) -> Pin<Box<dyn Future<Output = Result<HttpResponse, HttpError>> + Send + 'call>>
    where
        Self: 'call,
    {
        Box::pin(async move {
            let is_head = request.method() == Method::HEAD;
            self.0.apply(&mut request).map_err(|it| HttpError::new(HttpErrorKind::Unknown, it))?;
            let stands_for_removal = is_head && request.method() == Method::DELETE;
            let mut response = self.1.execute(request).await?;
            if stands_for_removal && response.status().is_success() {
                *response.status_mut() = StatusCode::NOT_FOUND;
            }
            Ok(response)
        })
    }
}
