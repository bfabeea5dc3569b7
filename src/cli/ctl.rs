//! `tandem ctl`: a client of `--control`.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use crate::request::Request;
use crate::status::{self, CommandResult};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Options {
    /// The socket that was given to --control
    socket: PathBuf,
    /// Without one, JSON requests are read from standard input, one a line
    #[command(subcommand)]
    request: Option<Request>,
}

pub fn main(options: &Options) -> CommandResult {
    let failed =
        |why: &dyn std::fmt::Display| format!("control socket {}: {why}", options.socket.display());
    let stream: UnixStream =
        tandem_link::connect_private(&options.socket).map_err(|error| failed(&error))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let requests: Box<dyn Iterator<Item = io::Result<String>>> = match &options.request {
        Some(request) => Box::new([Ok(serde_json::to_string(request)?)].into_iter()),
        None => Box::new(io::stdin().lines()),
    };
    let (mut answers, mut status) = (BufReader::new(&stream), status::SUCCESS);
    for request in requests {
        let request = request?;
        if request.trim_start_matches('\u{feff}').trim_ascii().is_empty() {
            continue;
        }
        (&stream).write_all((request + "\n").as_bytes()).map_err(|error| failed(&error))?;
        // Another server may never end a line.
        let is_json = answers
            .fill_buf()
            .map_err(|error| failed(&format!("no answer: {error}")))?
            .starts_with(b"{");
        let mut line = String::new();
        let answer: serde_json::Value = (is_json && answers.read_line(&mut line).is_ok())
            .then(|| serde_json::from_str(&line).ok())
            .flatten()
            .ok_or_else(|| failed(&"the guest has ended, or this is no control socket"))?;
        io::stdout().write_all(line.as_bytes())?;
        if answer["ok"] != true {
            crate::stdio::say(answer["error"].as_str().unwrap_or("refused"));
            status = status::FAILED;
        }
    }
    Ok(status)
}
