//! A small HTTP server whose handler can misbehave. Each connection carries one request.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    headers: Vec<(String, String)>,
    body: Vec<u8>,
}

impl Request {
    fn read(stream: &TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(stream);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let mut first =
            lines.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ').map(String::from);
        let headers = lines[1..].iter().filter_map(|line| line.split_once(": "));
        let headers = headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect();
        let (method, target) = (first.next().unwrap(), first.next().unwrap());
        let mut request = Self { method, target, headers, body: Vec::new() };
        request
            .body
            .resize(request.header("content-length").map_or(0, |len| len.parse().unwrap()), 0);
        reader.read_exact(&mut request.body).map(|()| request)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(own, _)| own == name).map(|(_, value)| &**value)
    }

    /// The first and the last byte that it asks for.
    pub fn range(&self) -> Option<(usize, usize)> {
        let (first, last) = self.header("range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some((first.parse().ok()?, last.parse().ok()?))
    }

    /// What the server at `address` answers.
    pub fn forward(&self, address: &str) -> Vec<u8> {
        let headers: String =
            self.headers.iter().map(|(name, it)| format!("{name}: {it}\r\n")).collect();
        let head = format!(
            "{} {} HTTP/1.1\r\n{headers}connection: close\r\n\r\n",
            self.method, self.target
        );
        let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
        // A server may refuse before it has read the body, and then resets the connection.
        let _ = stream.write_all(&[head.as_bytes(), &self.body].concat());
        let _ = stream.read_to_end(&mut answer);
        answer
    }
}

/// Each of `headers` ends in a line break.
pub fn response(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let len = body.len();
    let head = format!(
        "HTTP/1.1 {status} X\r\n{headers}content-length: {len}\r\nconnection: close\r\n\r\n"
    );
    [head.as_bytes(), body].concat()
}

pub fn ranged(request: &Request, headers: &str, file: &[u8]) -> Vec<u8> {
    let Some((first, last)) = request.range() else { return response(200, headers, file) };
    let (len, last) = (file.len(), last.min(file.len() - 1));
    response(
        206,
        &format!("{headers}content-range: bytes {first}-{last}/{len}\r\n"),
        &file[first..=last],
    )
}

/// Gives the URL of a new server, which sends whatever bytes `answer` makes.
pub fn serve(answer: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> String {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let answer = answer.clone();
            thread::spawn(move || {
                Request::read(&stream).and_then(|it| stream.write_all(&answer(&it)))
            });
        }
    });
    url
}

/// The `n`th of some ways in which a request fails for a moment, and after them the true answer.
pub fn faulty(n: usize, answer: impl FnOnce() -> Vec<u8>) -> Vec<u8> {
    match n {
        0 => Vec::new(),
        1 => response(429, "retry-after: 1\r\n", b""),
        2 => response(503, "", b""),
        3 => {
            let whole = answer();
            whole[..whole.len() / 2].into()
        }
        4 => {
            thread::sleep(std::time::Duration::from_secs(600));
            Vec::new()
        }
        _ => answer(),
    }
}
