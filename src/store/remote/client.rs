//! object_store's clients, set up from the usual variables, and their errors without secrets.

use std::collections::HashMap;
use std::env;
use std::error::Error as _;
use std::io::{self, ErrorKind};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{BackoffConfig, ClientOptions, Error, ObjectMeta, ObjectStore, RetryConfig};

use super::conditions::{Condition, Conditional};
use super::http::{Failure, retried};
use super::runtime::{ATTEMPTS, FIRST_PAUSE, TIMEOUT, patience, wait};
use crate::error::escaped;
use crate::memory::lock;

pub(super) type Client = Arc<dyn ObjectStore>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Purpose {
    Read,
    Upload,
    /// On S3, an upload in parts then fails at its end if the key is taken.
    UploadNew,
    /// No request is repeated.
    UploadOnce,
}

/// A client for the bucket at `root`. It is kept, with its connections and its credentials.
pub(super) fn connect(root: &str, purpose: Purpose) -> io::Result<Client> {
    type Settings = (String, Purpose, Duration, Vec<(String, String)>);
    static CLIENTS: LazyLock<Mutex<HashMap<Settings, Client>>> = LazyLock::new(Mutex::default);

    let settings = (root.to_owned(), purpose, patience(TIMEOUT), variables_of(root)?);
    if let Some(client) = lock(&CLIENTS).get(&settings) {
        return Ok(client.clone());
    }
    let client = run(build(root, purpose, &settings.3, None))?;
    lock(&CLIENTS).insert(settings, client.clone());
    Ok(client)
}

/// A client that removes an object only while it is the one that was `seen`.
pub(super) fn for_removal(root: &str, seen: &ObjectMeta) -> io::Result<Client> {
    run(build(root, Purpose::Read, &variables_of(root)?, Some(seen)))
}

fn variables_of(root: &str) -> io::Result<Vec<(String, String)>> {
    let prefix = match &root[..2] {
        "s3" => "AWS_",
        "gs" => "GOOGLE_",
        _ => "AZURE_",
    };
    // A settings file may leave a line's end in a value.
    let own = variables().filter(|(name, _)| name.starts_with(prefix));
    own.map(|(name, value)| check(&name, value.trim()).map(|()| (name, value.trim().into())))
        .collect()
}

/// Refuses the values on which object_store would panic as it signs a request.
fn check(name: &str, value: &str) -> io::Result<()> {
    const ENDPOINTS: [&str; 5] = [
        "AWS_ENDPOINT",
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT_URL_S3",
        "AZURE_ENDPOINT",
        "AZURE_STORAGE_ENDPOINT",
    ];
    let is_web = |url: reqwest::Url| ["http", "https"].contains(&url.scheme());
    let fault = if ENDPOINTS.contains(&name) && !value.parse().is_ok_and(is_web) {
        "is no URL that starts with http:// or https://"
    } else if !name.starts_with("GOOGLE_")
        && !name.contains("CERTIFICATE")
        && value.contains(char::is_control)
    {
        "has a control character"
    } else {
        return Ok(());
    };
    Err(io::Error::new(ErrorKind::InvalidInput, format!("{name} {fault}")))
}

async fn build(
    root: &str,
    purpose: Purpose,
    variables: &[(String, String)],
    to_remove: Option<&ObjectMeta>,
) -> Result<Client, Error> {
    // The clock runs from the start of a request, so an upload needs time to send its part.
    let patience = patience(TIMEOUT) * if purpose == Purpose::Read { 1 } else { 10 };
    let mut options = ClientOptions::new().with_timeout_disabled().with_read_timeout(patience);
    for (name, value) in variables {
        if let Some(key) =
            name.split_once('_').and_then(|(_, name)| name.to_ascii_lowercase().parse().ok())
        {
            options = options.with_config(key, value);
        }
    }
    let retry = RetryConfig {
        backoff: BackoffConfig {
            init_backoff: FIRST_PAUSE,
            max_backoff: Duration::from_secs(15),
            base: 4.0,
        },
        max_retries: if purpose == Purpose::UploadOnce { 0 } else { ATTEMPTS as usize - 1 },
        retry_timeout: 2 * ATTEMPTS * patience + Duration::from_secs(60),
    };
    macro_rules! builder {
        ($name:ident) => {
            (variables.iter())
                .filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value)))
                .fold($name::from_env(), |builder, (key, value)| builder.with_config(key, value))
                .with_url(root)
                .with_client_options(options)
                .with_retry(retry)
        };
    }
    let with = Conditional::connector;
    Ok(match (&root[..2], to_remove) {
        ("s3", Some(seen)) => {
            let builder = builder!(AmazonS3Builder).with_disable_bulk_delete(true);
            Arc::new(builder.with_http_connector(with(Condition::s3(seen)?)).build()?)
        }
        ("s3", None) if purpose == Purpose::UploadNew => Arc::new(
            builder!(AmazonS3Builder).with_http_connector(with(Condition::Absent)).build()?,
        ),
        ("s3", None) => Arc::new(builder!(AmazonS3Builder).build()?),
        ("gs", Some(seen)) => {
            let builder = builder!(GoogleCloudStorageBuilder);
            Arc::new(builder.with_http_connector(with(Condition::google(seen)?)).build()?)
        }
        ("gs", None) => Arc::new(builder!(GoogleCloudStorageBuilder).build()?),
        (_, Some(seen)) => {
            let builder = builder!(MicrosoftAzureBuilder);
            let credential = builder.clone().build()?.credentials().get_credential().await?;
            Arc::new(
                builder.with_http_connector(with(Condition::azure(seen, credential)?)).build()?,
            )
        }
        (_, None) => Arc::new(builder!(MicrosoftAzureBuilder).build()?),
    })
}

fn variables() -> impl Iterator<Item = (String, String)> {
    env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
}

/// Waits for a request of a client.
pub(super) fn run<T>(request: impl Future<Output = Result<T, Error>>) -> io::Result<T> {
    wait(request)?.map_err(|error| {
        let causes = || std::iter::successors(error.source(), |&cause| cause.source());
        let is_unanswered = causes()
            .filter_map(|it| it.downcast_ref())
            .map(HttpError::kind)
            .any(|kind| matches!(kind, HttpErrorKind::Timeout | HttpErrorKind::Interrupted));
        let (kind, summary) = match &error {
            Error::NotFound { .. } => return super::absent(),
            Error::Precondition { .. } => (ErrorKind::AlreadyExists, "its condition fails"),
            Error::AlreadyExists { .. } => (ErrorKind::AlreadyExists, "it exists"),
            Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => {
                (ErrorKind::PermissionDenied, "access is denied")
            }
            _ if is_unanswered => (ErrorKind::TimedOut, "the request got no answer"),
            _ => (ErrorKind::Other, "the request failed"),
        };
        // The outer messages hold the URL, and perhaps a signature.
        let cause = causes().last().map_or_else(|| error.to_string(), ToString::to_string);
        io::Error::new(kind, format!("{summary}: {}", without_secrets(&cause)))
    })
}

/// [`run`] for a request that object_store does not repeat when it gets no answer: a removal, or a
/// write with a condition.
pub(super) fn run_until_answered<T, F>(request: impl Fn() -> F) -> io::Result<T>
where
    F: Future<Output = Result<T, Error>>,
{
    retried(|| match run(request()) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Err(Failure::Passing(error, None)),
        answer => Ok(answer?),
    })
}

/// A store's XML answer may quote the whole request, so only its code is kept.
fn without_secrets(message: &str) -> String {
    let code = message.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
    let front = message.split(['<', '?']).next().unwrap_or_default();
    let mut text = [front, code.unwrap_or_default()].concat();
    for (name, value) in variables().filter(|(_, value)| value.len() >= 8) {
        if ["KEY", "SECRET", "TOKEN"].iter().any(|word| name.contains(word)) {
            text = text.replace(&value, "(secret)");
        }
    }
    escaped(text[..text.floor_char_boundary(400)].trim_end_matches([':', ' ']))
}
