//! HTTP requests that are tried again, and whose credentials stay with their own host.

use std::collections::hash_map::{Entry, HashMap};
use std::error::Error as _;
use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use reqwest::header::{self, HeaderValue};
use reqwest::{Response, StatusCode, Url, redirect};

use super::runtime::{ATTEMPTS, FIRST_PAUSE, wait};
use crate::engine::heartbeat;
use crate::error::escaped;
use crate::memory::lock;

const REDIRECTS: usize = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Why an attempt failed.
pub(super) enum Failure {
    /// Another may succeed, after the pause that the server asks for.
    Passing(io::Error, Option<Duration>),
    Lasting(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Lasting(error)
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        // A URL may hold a signature.
        let error = error.without_url();
        let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
        let (kind, message) = match cause.map_or_else(|| error.to_string(), ToString::to_string) {
            _ if error.is_timeout() => (ErrorKind::TimedOut, "the server has stalled".into()),
            cause if error.is_connect() => {
                (ErrorKind::NotConnected, format!("cannot connect: {cause}"))
            }
            cause => (ErrorKind::ConnectionAborted, format!("the connection failed: {cause}")),
        };
        Self::Passing(io::Error::new(kind, escaped(&message)), None)
    }
}

pub(super) fn retried<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> io::Result<T> {
    let mut failures = 0;
    loop {
        let (error, asked) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Lasting(error)) => return Err(error),
            Err(Failure::Passing(error, asked)) => (error, asked),
        };
        let pause = asked.unwrap_or_default().clamp(FIRST_PAUSE * (1 << failures), LONGEST_PAUSE);
        failures += 1;
        if failures == ATTEMPTS {
            return Err(io::Error::new(error.kind(), format!("{error} ({ATTEMPTS} attempts)")));
        }
        log::debug!("{error}; trying again in {pause:?}");
        wait(async { tokio::time::sleep(pause).await })?;
        heartbeat::beat().map_err(io::Error::other)?;
    }
}

#[derive(Clone)]
pub(super) struct Client {
    client: reqwest::Client,
    /// An `Authorization` header, and a URL of the one origin that may see it.
    login: Option<(HeaderValue, Url)>,
}

impl Client {
    /// `patience` is how long the server may be silent.
    pub fn new(patience: Duration, login: Option<(HeaderValue, Url)>) -> io::Result<Self> {
        // Making one reads the system's certificates.
        static CLIENTS: LazyLock<Mutex<HashMap<Duration, reqwest::Client>>> =
            LazyLock::new(Mutex::default);
        let mut clients = lock(&CLIENTS);
        if let Entry::Vacant(new) = clients.entry(patience) {
            let builder = reqwest::Client::builder()
                .user_agent(concat!("paramtree/", env!("CARGO_PKG_VERSION")))
                .redirect(redirect::Policy::none())
                .connect_timeout(patience.min(Duration::from_secs(10)))
                .read_timeout(patience)
                // HTTP/2 would put all ranges on one connection.
                .http1_only();
            new.insert(builder.build().map_err(io::Error::other)?);
        }
        Ok(Self { client: clients[&patience].clone(), login })
    }

    /// One attempt, with its redirects. Only a success, or the refusal of the range, is a response.
    pub fn get(&self, url: &Url, range: Option<Range<u64>>) -> Result<Response, Failure> {
        let mut url = url.clone();
        for _ in 0..=REDIRECTS {
            let mut request =
                self.client.get(url.clone()).header(header::ACCEPT_ENCODING, "identity");
            if let Some(Range { start, end }) = range {
                request = request.header(header::RANGE, format!("bytes={start}-{}", end - 1));
            }
            if let Some((login, _)) = self.login.as_ref().filter(|it| it.1.origin() == url.origin())
            {
                request = request.header(header::AUTHORIZATION, login);
            }
            let response = wait(async { request.send().await })??;
            let next = text_of(&response, "location").and_then(|next| url.join(next).ok());
            match next.filter(|_| response.status().is_redirection()) {
                Some(next) if next.scheme() == "https" || next.scheme() == url.scheme() => {
                    url = next
                }
                Some(_) => return Err(io::Error::other("it redirects to an unsafe URL").into()),
                None => return check_status(response),
            }
        }
        Err(io::Error::other(format!("it redirects more than {REDIRECTS} times")).into())
    }
}

pub(super) fn text_of<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Hands `take` the body, a part at a time.
pub(super) fn read_body(
    mut response: Response,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> Result<(), Failure> {
    wait(async {
        while let Some(part) = response.chunk().await? {
            take(&part)?;
        }
        Ok(())
    })?
}

/// The Hub's refusal of a model that it has.
#[derive(Debug)]
pub(super) struct Gated;

impl fmt::Display for Gated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the model is gated: ask for access on its page, and set HF_TOKEN")
    }
}

impl std::error::Error for Gated {}

fn check_status(response: Response) -> Result<Response, Failure> {
    let status = response.status();
    // The Hub says more in a header of its own.
    let (kind, cause) = match (status.as_u16(), text_of(&response, "x-error-code")) {
        _ if status.is_success() || status == StatusCode::RANGE_NOT_SATISFIABLE => {
            return Ok(response);
        }
        (408 | 429 | 500..=599, _) => {
            let seconds = text_of(&response, "retry-after").and_then(|text| text.parse().ok());
            let error =
                io::Error::new(ErrorKind::ResourceBusy, format!("the server answers {status}"));
            return Err(Failure::Passing(error, seconds.map(Duration::from_secs)));
        }
        (_, Some("GatedRepo")) => {
            return Err(io::Error::new(ErrorKind::PermissionDenied, Gated).into());
        }
        (_, Some("RevisionNotFound")) => {
            (ErrorKind::InvalidInput, "the model has no such revision")
        }
        (401 | 403, _) => (ErrorKind::PermissionDenied, "access is denied"),
        (404 | 410, _) => (ErrorKind::NotFound, "there is no such file"),
        _ => (ErrorKind::Other, "the request is refused"),
    };
    Err(io::Error::new(kind, format!("{cause} ({status})")).into())
}
