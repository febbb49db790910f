//! Cuts the ranks' output into lines, and prefixes each with its rank. Does no I/O.

/// A longer line is passed on in pieces, which bounds memory.
const MAX_LINE: usize = 64 << 10;

/// A carriage return counts too, since a progress bar ends each update with one.
pub(super) fn ends_line(byte: &u8) -> bool {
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
}
