//! Cuts the ranks' output into lines, prefixes each with its rank, and remembers the last few. Does
//! no I/O.

use std::collections::VecDeque;

/// A longer line is passed on in pieces, which bounds memory.
const MAX_LINE: usize = 64 << 10;
const TAIL_BYTES: usize = 4 << 10;
const TAIL_LINES: usize = 10;
const TAIL_WIDTH: usize = 400;

/// A carriage return counts too, since a progress bar ends each update with one.
fn ends_line(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// Holds back one stream's unfinished line, so that another rank's cannot land inside it.
#[derive(Default)]
pub(crate) struct LineBuffer(Vec<u8>);

impl LineBuffer {
    /// Adds `bytes`, and returns what may be shown now.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.0.extend_from_slice(bytes);
        match bytes.iter().rposition(ends_line) {
            Some(end) => {
                let rest = self.0.split_off(self.0.len() - (bytes.len() - end - 1));
                std::mem::replace(&mut self.0, rest)
            }
            None if self.0.len() >= MAX_LINE => self.take(),
            None => Vec::new(),
        }
    }

    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Merges the streams of several ranks into one, starting each line with its rank.
#[derive(Default)]
pub(crate) struct LinePrefixer {
    /// Whose line is unfinished, and its last byte.
    open: Option<(usize, u8)>,
}

impl LinePrefixer {
    pub fn prefix(&mut self, rank: usize, bytes: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(bytes.len() + 16);
        for piece in bytes.split_inclusive(ends_line) {
            let continues = match self.open {
                Some((owner, last)) if owner == rank => last != b'\r' || piece == b"\n",
                Some(_) => {
                    out.push(b'\n');
                    false
                }
                None => false,
            };
            if !continues {
                out.extend_from_slice(format!("[{rank}] ").as_bytes());
            }
            out.extend_from_slice(piece);
            self.open = piece.last().filter(|&&last| last != b'\n').map(|&last| (rank, last));
        }
        out
    }
}

/// The last few kilobytes of one stream, for the report to quote.
#[derive(Default)]
pub(crate) struct Tail(VecDeque<u8>);

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    /// The last lines that are not blank. Of a line that was redrawn with carriage returns, only
    /// the last version is kept.
    pub fn lines(mut self) -> Vec<String> {
        let text = String::from_utf8_lossy(self.0.make_contiguous());
        let drawn =
            text.lines().filter_map(|line| line.rsplit('\r').find(|l| !l.trim().is_empty()));
        let cut = |line: &str| line[..line.floor_char_boundary(TAIL_WIDTH)].trim_end().to_owned();
        let mut lines: Vec<String> = drawn.rev().take(TAIL_LINES).map(cut).collect();
        lines.reverse();
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unfinished_line_is_held_back_up_to_a_limit() {
        let mut pending = LineBuffer::default();
        assert_eq!(pending.push(b"a"), b"");
        assert_eq!(pending.push(b"b\nc\nd"), b"ab\nc\n");
        assert_eq!(pending.push(&vec![b'x'; MAX_LINE]).len(), MAX_LINE + 1);
        assert!(pending.is_empty());
    }

    fn check_prefixes(writes: &[(usize, &str)], expected: &str) {
        let mut prefixer = LinePrefixer::default();
        let out = writes.iter().flat_map(|(rank, text)| prefixer.prefix(*rank, text.as_bytes()));
        assert_eq!(String::from_utf8(out.collect()).unwrap(), expected);
    }

    #[test]
    fn every_line_gets_one_prefix() {
        check_prefixes(&[(0, "a\n\nb\n")], "[0] a\n[0] \n[0] b\n");
        check_prefixes(&[(0, "a"), (0, "b\n")], "[0] ab\n");
        check_prefixes(&[(0, "a"), (1, "b\n"), (0, "c\n")], "[0] a\n[1] b\n[0] c\n");
        check_prefixes(&[(0, "a\r"), (0, "\nb\r\n")], "[0] a\r\n[0] b\r\n");
        check_prefixes(&[(0, "1%\r2%\r"), (1, "b\n")], "[0] 1%\r[0] 2%\r\n[1] b\n");
    }

    #[test]
    fn the_tail_keeps_the_last_lines_as_drawn() {
        let mut tail = Tail::default();
        (0..5000).for_each(|n| tail.push(format!("line {n}\n\n").as_bytes()));
        tail.push(b"10%\r99%\r\n\xff");
        let lines = tail.lines();
        assert_eq!(lines.len(), TAIL_LINES);
        assert_eq!(lines[TAIL_LINES - 3..], ["line 4999", "99%", "\u{fffd}"]);
    }
}
