//! The steps that algorithms are written in, and the schedules that hold them.
//!
//! An algorithm reads as a sequential program for one rank. The executor finds what can overlap.

use std::ops::Range;

/// One of the buffers that a step can refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Area {
    Input,
    /// The call's output, which is also its input if it works in place.
    Output,
    /// Scratch for elements as the user has them.
    Raw,
    /// Scratch for partial results, which are wider for the half types.
    Partial,
    /// Two bytes, one to receive and one to send, for messages that only show that their sender has
    /// entered the call.
    Token,
}

/// A range of an area, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub area: Area,
    pub start: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    /// Posts a send, which completes in the background.
    Send { to: usize, span: Span },
    /// Posts a receive, which completes in the background.
    Receive { from: usize, span: Span },
    /// Copies between spans that do not overlap.
    Copy { from: Span, into: Span },
    /// Combines `left` and `right`, or only converts `left`. The result is partial, unless
    /// `is_final` asks to scale a mean and round a half type.
    Reduce { left: Span, right: Option<Span>, into: Span, is_final: bool },
    /// Waits for every transfer so far.
    Wait,
}

/// A collective for all ranks. It is cut into independent *blocks*, usually ranges of the buffer,
/// which are pipelined.
///
/// A block is a series of *stages*, the same number for every rank and block. Both ends of a
/// transfer are in the same stage and in the same order, and a step depends only on transfers of
/// earlier stages. So a schedule cannot deadlock even if the network buffers nothing. (`doubling`
/// has one exception, and explains why it is safe.) The two ends may cut a stage's bytes into different
/// transfers, as they do when ranks keep an all-gather's parts in different places.
pub(super) struct Schedule<'a> {
    pub blocks: usize,
    /// The depth of the pipeline: how many blocks may be in progress at once.
    pub depth: usize,
    /// Whether no rank can finish before all ranks have begun. If not, a barrier runs first, so
    /// that no rank returns `Ok` from a call that another rank did not make.
    pub is_synchronizing: bool,
    pub generate: Box<Generate<'a>>,
}

/// Writes the steps of the block with this index.
type Generate<'a> = dyn Fn(usize, &mut Block) + Send + Sync + 'a;

/// One rank's steps for one block.
#[derive(Default)]
pub(super) struct Block {
    pub rank: usize,
    /// Each step with its stage.
    pub steps: Vec<(usize, Step)>,
    pub stage: usize,
    /// How many elements of [`Area::Raw`] and of [`Area::Partial`] the steps use.
    pub raw: usize,
    pub partial: usize,
}

impl<'a> Schedule<'a> {
    /// A schedule of depth 2, so that one block's data travels while another's is reduced.
    pub(super) fn new(
        blocks: usize,
        is_synchronizing: bool,
        generate: impl Fn(usize, &mut Block) + Send + Sync + 'a,
    ) -> Self {
        Self { blocks, depth: 2, is_synchronizing, generate: Box::new(generate) }
    }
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

    /// Allocates scratch for the value of a subtree of `leaves` ranks. A single rank's value is
    /// raw, and any other is partial.
    pub(super) fn scratch(&mut self, leaves: usize, len: usize) -> Span {
        let (area, used) = match leaves {
            1 => (Area::Raw, &mut self.raw),
            _ => (Area::Partial, &mut self.partial),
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

    /// Receives the value of a subtree of `leaves` ranks into new scratch.
    pub(super) fn receive_subtree(&mut self, from: usize, leaves: usize, len: usize) -> Span {
        let span = self.scratch(leaves, len);
        self.receive(from, span)
    }

    /// Copying a span onto itself takes no step.
    pub(super) fn copy(&mut self, from: Span, into: Span) {
        if from != into {
            self.push(into, Step::Copy { from, into });
        }
    }

    pub(super) fn reduce(&mut self, left: Span, right: Option<Span>, into: Span, is_final: bool) {
        self.push(into, Step::Reduce { left, right, into, is_final });
    }

    /// Reduces two spans to a partial result in new scratch.
    pub(super) fn combine(&mut self, left: Span, right: Span) -> Span {
        let into = self.scratch(2, left.len);
        self.reduce(left, Some(right), into, false);
        into
    }

    pub(super) fn wait(&mut self) {
        self.steps.push((self.stage, Step::Wait));
    }

    /// Drops a step whose `subject` is empty, so that algorithms need no special case for those.
    fn push(&mut self, subject: Span, step: Step) {
        if subject.len > 0 {
            self.steps.push((self.stage, step));
        }
    }
}
