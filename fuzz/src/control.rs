//! The control socket's requests. The parser is private to its crate, so its file is included here.

#[path = "../../src/cli/request.rs"]
mod request;

use crate::input::Input;

/// What is accepted must come back the same through JSON.
pub fn control(bytes: &[u8]) -> bool {
    let lines = [
        r#"{"command": "inject", "channel": 3, "event": "tx_done", "word": 51966, "mailbox": 0}"#,
        "\u{feff}{\"command\":\"status\"}\r\n\n",
        "{\"command\":\"stop\"}\n",
        r#"{"command": "run", "line": "true", "timeout_ms": 18446744073709551615}"#,
        r#"{"command": "await", "channel": 1, "event": "tx_done"}"#,
        "{\"command\":\"restart\",\"guest\":\"mcu\"}\n",
    ];
    let (input, mut text) = (&mut Input(bytes), Vec::new());
    for _ in 0..=input.below(4) {
        let mut line = input.pick(&lines).as_bytes().to_vec();
        input.spoil(&mut line, 1);
        text.extend(line.repeat(input.pick(&[1, 1, 1, 100])));
    }
    text.extend(input.0);
    let requests = Vec::from_iter(request::read_all(&text[..]).flatten());
    for request in &requests {
        let again = request::read_all(&serde_json::to_vec(request).unwrap()[..]).next();
        assert_eq!(again.unwrap().as_ref(), Ok(request));
        assert!(request.timeout_ms.is_some() || !request.timeout().is_zero());
    }
    !requests.is_empty()
}
