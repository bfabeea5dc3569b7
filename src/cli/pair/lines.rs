//! One guest's text on a stream that both share.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};

/// A longer line is broken. With its prefix it still fits one atomic write to a pipe.
const LONGEST_LINE: usize = 4000;
const KEPT: usize = 256 << 10;

/// The end of a text, for the report.
#[derive(Clone, Default)]
pub struct Kept(Arc<Mutex<VecDeque<u8>>>);

impl Kept {
    fn add(&self, bytes: &[u8]) {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        kept.extend(bytes);
        let excess = kept.len().saturating_sub(KEPT);
        kept.drain(..excess);
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(
            self.0.lock().unwrap_or_else(PoisonError::into_inner).make_contiguous(),
        )
        .into()
    }
}

/// Writes whole lines, each after a prefix. `flush` ends the last.
pub struct Prefixed<W> {
    to: W,
    prefix: usize,
    line: Vec<u8>,
    kept: Kept,
}

impl<W: Write> Prefixed<W> {
    pub fn new(name: &str, to: W, kept: Kept) -> Self {
        let line = format!("[{name}] ").into_bytes();
        Self { to, prefix: line.len(), line, kept }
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
        self.kept.add(bytes);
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
        let mut lines = Prefixed::new("a", Vec::new(), Kept::default());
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
