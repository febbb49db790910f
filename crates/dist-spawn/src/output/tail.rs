//! The last lines of a rank's stderr, for the report to quote. Does no I/O.
//!
//! A backtrace follows the error that it belongs to, and would push that error out. So its frames
//! are not kept; they are still in the rank's own output.

use std::collections::VecDeque;

use super::lines::ends_line;

const LINES: usize = 10;
/// The most bytes that are kept of one line.
const WIDTH: usize = 400;
/// Stands in for a backtrace.
const OMITTED: &str = "(a backtrace, which is left out here)";

#[derive(Default)]
pub(crate) struct Tail {
    lines: VecDeque<String>,
    /// The start of what has come since the last line feed or carriage return.
    unfinished: Vec<u8>,
    /// The last version of the current line that is not blank. Carriage returns redraw a line.
    drawn: String,
    /// The number of the next frame, once a Rust backtrace has begun. It outlasts other lines, which
    /// another thread may print between the frames.
    next_frame: Option<usize>,
}

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(ends_line) {
            let room = WIDTH - self.unfinished.len();
            self.unfinished.extend(&piece[..piece.len().min(room)]);
            if piece.last().is_some_and(ends_line) {
                self.draw();
            }
            if piece.ends_with(b"\n") {
                self.end_line();
            }
        }
    }

    /// The last lines that are not blank, each as it was last drawn.
    pub fn lines(mut self) -> Vec<String> {
        self.push(b"\n");
        self.lines.into()
    }

    fn draw(&mut self) {
        let text = String::from_utf8_lossy(&self.unfinished);
        if !text.trim_end().is_empty() {
            text.trim_end().clone_into(&mut self.drawn);
        }
        self.unfinished.clear();
    }

    fn end_line(&mut self) {
        let mut line = std::mem::take(&mut self.drawn);
        if self.is_backtrace(&line) {
            if self.lines.back().is_some_and(|last| last == OMITTED) {
                return;
            }
            line = OMITTED.into();
        }
        if !line.is_empty() {
            self.lines.push_back(line);
            self.lines.drain(..self.lines.len().saturating_sub(LINES));
        }
    }

    /// Knows the backtraces of Rust's panics, of anyhow, and of PyTorch's C++ errors.
    fn is_backtrace(&mut self, line: &str) -> bool {
        if line.eq_ignore_ascii_case("stack backtrace:") {
            self.next_frame = Some(0);
            return true;
        }
        let Some(next_frame) = &mut self.next_frame else { return line.starts_with("frame #") };
        // A frame's number is four columns wide. anyhow numbers an error's causes too, but in five.
        if line.starts_with(&format!("{next_frame:4}: ")) {
            *next_frame += 1;
            return true;
        }
        let detail = line.strip_prefix("      ").map(str::trim_start);
        detail.is_some_and(|detail| detail.starts_with("at ") || detail.starts_with("[... omitted"))
            || line.starts_with("note: Some details are omitted")
            || line.starts_with("frame #")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds `text` in pieces that end in the middle of lines.
    fn tail(text: impl AsRef<[u8]>) -> Vec<String> {
        let mut tail = Tail::default();
        text.as_ref().chunks(7).for_each(|piece| tail.push(piece));
        tail.lines()
    }

    fn frames(numbers: std::ops::Range<usize>) -> String {
        numbers.map(|n| format!("{n:4}: main\n             at ./src/main.rs:3:5\n")).collect()
    }

    #[test]
    fn the_last_lines_are_kept_as_drawn() {
        let earlier: String = (0..5000).map(|n| format!("line {n}\n\n")).collect();
        let lines = tail([earlier.as_bytes(), b"10%\r99%\r\n\xff"].concat());
        assert_eq!(lines.len(), LINES);
        assert_eq!(lines[LINES - 3..], ["line 4999", "99%", "\u{fffd}"]);
        assert_eq!(tail("x".repeat(100_000)), ["x".repeat(WIDTH)]);
    }

    #[test]
    fn a_backtrace_does_not_push_out_its_error() {
        let error = "Error: no data\n\nCaused by:\n    0: no file\n    1: no disk\n\n";
        let text = format!("{error}Stack backtrace:\n{}", frames(0..500));
        let kept = ["Error: no data", "Caused by:", "    0: no file", "    1: no disk", OMITTED];
        assert_eq!(tail(&text), kept);
        assert_eq!(tail(text.repeat(3)), kept.repeat(2));

        let text = format!("NaN\nstack backtrace:\n{}tick\n{}", frames(0..30), frames(30..60));
        assert_eq!(
            tail(text + "note: Some details are omitted"),
            ["NaN", OMITTED, "tick", OMITTED]
        );
        assert_eq!(tail("what(): bad\nframe #0: a\nframe #1: b\n"), ["what(): bad", OMITTED]);
    }

    #[test]
    fn numbered_lines_outside_a_backtrace_are_kept() {
        assert_eq!(tail("   0: loss 3\n   1: loss 2\n"), ["   0: loss 3", "   1: loss 2"]);
    }
}
