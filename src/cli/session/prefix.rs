//! One member's text on a stream that all share.

use std::io::{self, Write};

/// A longer line is broken. With its prefix it still fits one atomic write to a pipe.
const LONGEST_LINE: usize = 4000;

/// Writes whole lines, each after a prefix. `flush` ends the last.
pub(super) struct Prefixed<W> {
    to: W,
    prefix: usize,
    line: Vec<u8>,
}

impl<W: Write> Prefixed<W> {
    pub(super) fn new(prefix: String, to: W) -> Self {
        Self { to, prefix: prefix.len(), line: prefix.into_bytes() }
    }

    fn end_line(&mut self) -> io::Result<()> {
        self.line.push(b'\n');
        let written = self.to.write_all(&self.line);
        self.line.truncate(self.prefix);
        written
    }
}

impl<W: Write> Write for Prefixed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            let is_in_character = byte & 0xc0 == 0x80 && self.line.len() < LONGEST_LINE + 3;
            if byte == b'\n' || self.line.len() >= LONGEST_LINE && !is_in_character {
                self.end_line()?;
            }
            // A carriage return would let a guest write over its prefix.
            if !matches!(byte, b'\n' | b'\r') {
                self.line.push(byte);
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.line.len() > self.prefix { self.end_line() } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_has_the_prefix_however_it_comes() {
        let mut lines = Prefixed::new("[a] ".into(), Vec::new());
        for piece in ["on", "e\r\n\ntwo\r[b] x\n", &"é".repeat(3000), "end"] {
            lines.write_all(piece.as_bytes()).unwrap();
        }
        lines.flush().unwrap();
        let text = String::from_utf8(lines.to).unwrap();
        assert!(
            text.starts_with("[a] one\n[a] \n[a] two[b] x\n[a] éé") && text.ends_with("éend\n")
        );
        assert_eq!(text.lines().filter(|line| line.starts_with("[a] ")).count(), 5);
    }
}
