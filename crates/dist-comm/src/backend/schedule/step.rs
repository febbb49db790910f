//! The language that algorithms are written in: steps on spans of elements.
//!
//! An algorithm reads as a sequential program for one rank. The executor finds what can overlap.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Area {
    Input,
    /// Also the operand of a call that works in place.
    Output,
    /// Scratch for elements as the user has them.
    Raw,
    /// Scratch for partial results, which are wider for the half types.
    Partial,
    /// Two bytes, for messages that only show that their sender is in the call.
    Token,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub area: Area,
    pub start: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Send {
        to: usize,
        span: Span,
    },
    Receive {
        from: usize,
        span: Span,
    },
    Copy {
        from: Span,
        into: Span,
    },
    /// A final fold also scales a mean and rounds a half type.
    Fold {
        left: Span,
        right: Option<Span>,
        into: Span,
        is_final: bool,
    },
    /// Waits for every transfer so far.
    Wait,
}

/// A collective for all ranks, cut into independent blocks of which a few are under way at once.
///
/// A block is a series of stages, the same number for every rank and block. Both ends of a transfer
/// are in one stage and in the same order, and a step depends only on transfers of earlier stages
/// (but for doubling's relay, which is a tree).
/// That makes a schedule free of deadlock even if nothing is buffered.
pub(super) struct Schedule<'a> {
    pub blocks: usize,
    pub under_way: usize,
    /// Whether no rank can finish before all have begun. If not, an agreement runs first.
    pub hears_everyone: bool,
    pub write: Box<WriteBlock<'a>>,
}

/// Writes the steps of the block with this index.
type WriteBlock<'a> = dyn Fn(usize, &mut Block) + Send + Sync + 'a;

/// One rank's steps for one block.
#[derive(Default)]
pub(super) struct Block {
    pub rank: usize,
    /// Each with its stage.
    pub steps: Vec<(usize, Step)>,
    pub stage: usize,
    /// Elements of scratch.
    pub raw: usize,
    pub partial: usize,
}

impl Area {
    pub(super) fn at(self, range: Range<usize>) -> Span {
        Span { area: self, start: range.start, len: range.len() }
    }
}

impl Span {
    pub(super) fn part(self, offset: usize, len: usize) -> Self {
        Self { start: self.start + offset, len, ..self }
    }
}

impl Block {
    pub(super) fn reset(&mut self, rank: usize) {
        self.steps.clear();
        (self.rank, self.stage, self.raw, self.partial) = (rank, 0, 0, 0);
    }

    pub(super) fn next_stage(&mut self) {
        self.stage += 1;
    }

    /// Room for the fold of `leaves` ranks' operands. That of a single rank is still raw.
    pub(super) fn scratch(&mut self, leaves: usize, len: usize) -> Span {
        let (area, used) = if leaves == 1 {
            (Area::Raw, &mut self.raw)
        } else {
            (Area::Partial, &mut self.partial)
        };
        *used += len;
        Span { area, start: *used - len, len }
    }

    pub(super) fn send(&mut self, to: usize, span: Span) {
        self.push(span, Step::Send { to, span });
    }

    pub(super) fn receive(&mut self, from: usize, span: Span) -> Span {
        self.push(span, Step::Receive { from, span });
        span
    }

    /// Receives the fold of `leaves` ranks into new scratch.
    pub(super) fn receive_fold(&mut self, from: usize, leaves: usize, len: usize) -> Span {
        let span = self.scratch(leaves, len);
        self.receive(from, span)
    }

    pub(super) fn copy(&mut self, from: Span, into: Span) {
        self.push(into, Step::Copy { from, into });
    }

    pub(super) fn fold(
        &mut self,
        left: Span,
        right: Option<Span>,
        into: Span,
        is_final: bool,
    ) -> Span {
        self.push(into, Step::Fold { left, right, into, is_final });
        into
    }

    /// Folds into new scratch.
    pub(super) fn combine(&mut self, left: Span, right: Span) -> Span {
        let into = self.scratch(2, left.len);
        self.fold(left, Some(right), into, false)
    }

    pub(super) fn wait(&mut self) {
        self.steps.push((self.stage, Step::Wait));
    }

    fn push(&mut self, subject: Span, step: Step) {
        if subject.len > 0 {
            self.steps.push((self.stage, step));
        }
    }
}
