//! `tandem ctl`: a client of `--control`.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tandem_spec::{status, values};

use crate::request::{Action, Request};
use crate::status::CommandResult;

/// How long an answer may take, beyond what its request waits for.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// The longest that the library lets a kernel take over its last check, whatever the request says.
const LONGEST_CHECK: Duration = Duration::from_secs(300);

#[derive(Args)]
pub struct Options {
    /// The socket that was given to --control
    socket: PathBuf,
    /// Which guest of a pair or a system; without it, a command that only looks or pauses is for all
    #[arg(long, global = true, value_name = "NAME")]
    guest: Option<String>,
    /// How long a command that waits may take [default: 60s]
    #[arg(long, global = true, value_name = "TIME", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Without one, JSON requests are read from standard input, one a line
    #[command(subcommand)]
    action: Option<Action>,
}

pub fn main(options: Options) -> CommandResult {
    let failed =
        |why: &dyn std::fmt::Display| format!("control socket {}: {why}", options.socket.display());
    let stream: UnixStream =
        tandem_link::connect_private(&options.socket).map_err(|error| failed(&error))?;
    let timeout_ms = options.timeout.map(|it| it.as_millis().try_into().unwrap_or(u64::MAX));
    let requests: Box<dyn Iterator<Item = io::Result<String>>> =
        match (options.action, options.guest) {
            (Some(action), guest) => Box::new(
                [Ok(serde_json::to_string(&Request { guest, timeout_ms, action })?)].into_iter(),
            ),
            (None, Some(_)) => {
                return Err("--guest needs a command; a JSON request has a field \"guest\"".into());
            }
            (None, None) => Box::new(io::stdin().lines()),
        };
    let (mut answers, mut status) = (BufReader::new(&stream), status::SUCCESS);
    for request in requests {
        let request = request?;
        if request.trim_start_matches('\u{feff}').trim_ascii().is_empty() {
            continue;
        }
        stream.set_read_timeout(Some(time_to_answer(&request)))?;
        match (&stream).write_all((request + "\n").as_bytes()) {
            // A server that refuses a client hangs up at once, and its reason is there to be read.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            written => written.map_err(|error| failed(&error))?,
        }
        // If this is some other server, it may never end a line, so the first byte is checked first.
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

fn time_to_answer(line: &str) -> Duration {
    let Ok(request) = serde_json::from_str::<Request>(line) else { return ANSWER_TIMEOUT };
    let check = if request.action == (Action::Check {}) { LONGEST_CHECK } else { Duration::ZERO };
    request.timeout().saturating_add(check + ANSWER_TIMEOUT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_may_take_longer_than_its_request_waits() {
        let check = time_to_answer(r#"{"command": "check", "timeout_ms": 600000}"#);
        assert!(check > Duration::from_secs(600) + LONGEST_CHECK);
        let receive = r#"{"command": "rpmsg_receive", "address": 1, "timeout_ms": 600000}"#;
        assert!(time_to_answer(receive) > Duration::from_secs(600));
    }
}
