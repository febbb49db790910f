//! Moves a call's bytes as far as the sockets allow, and remembers where it got to.
//!
//! A subring passes on each byte as soon as it has it, so all its steps round the ring overlap.

use std::ops::Range;

use super::layout::Subring;
use super::sockets::{SocketError, Sockets};
use crate::reduce::Reducer;

/// What is reduced at a time, while it is still in cache. A multiple of every element's size.
const CHUNK: usize = 64 << 10;

/// A subring under way.
pub(super) struct SubringTransfer<'a> {
    subring: Subring,
    reducer: Option<Reducer<'a>>,
    written: Cursor,
    /// Counts only bytes that have reached the buffer.
    read: Cursor,
    incoming: Vec<u8>,
    /// How many bytes of an incomplete element wait at the front of `incoming`.
    held: usize,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    step: usize,
    offset: usize,
}

impl Cursor {
    /// Moves past the `steps` that are over, and gives what is left of the next.
    fn rest(&mut self, steps: &[Range<usize>]) -> Option<Range<usize>> {
        while self.offset == steps.get(self.step)?.len() {
            *self = Self { step: self.step + 1, offset: 0 };
        }
        Some(steps[self.step].start + self.offset..steps[self.step].end)
    }
}

impl<'a> SubringTransfer<'a> {
    pub(super) fn new(subring: Subring, reducer: Option<Reducer<'a>>) -> Self {
        let longest =
            subring.path[1..=subring.reduce_steps].iter().map(Range::len).max().unwrap_or(0);
        let incoming = vec![0; longest.min(CHUNK)];
        Self {
            subring,
            reducer,
            written: Cursor::default(),
            read: Cursor::default(),
            incoming,
            held: 0,
        }
    }

    /// Writes and reads once each. Returns whether the subring is done.
    pub(super) fn advance(
        &mut self,
        sockets: &mut Sockets,
        data: &mut [u8],
    ) -> Result<bool, SocketError> {
        Ok(self.write(sockets, data)? & self.read(sockets, data)?)
    }

    fn write(&mut self, sockets: &mut Sockets, data: &[u8]) -> Result<bool, SocketError> {
        let Subring { connection, towards, path, .. } = &self.subring;
        let steps = &path[..path.len() - 1];
        let Some(mut ready) = self.written.rest(steps) else { return Ok(true) };
        // Each step but the first writes what the one before it reads.
        match self.written.step.checked_sub(self.read.step) {
            None | Some(0) => {}
            Some(1) => ready.end = steps[self.written.step].start + self.read.offset,
            Some(_) => ready.end = ready.start,
        }
        if !ready.is_empty() {
            self.written.offset += sockets.write(*towards, *connection, &data[ready])?;
        }
        Ok(self.written.rest(steps).is_none())
    }

    fn read(&mut self, sockets: &mut Sockets, data: &mut [u8]) -> Result<bool, SocketError> {
        let Subring { connection, towards, path, reduce_steps } = &self.subring;
        let Some(rest) = self.read.rest(&path[1..]) else { return Ok(true) };
        let (from, rest) = (towards.opposite(), &mut data[rest]);
        self.read.offset += match self.reducer.filter(|_| self.read.step < *reduce_steps) {
            None => sockets.read(from, *connection, rest)?,
            Some(reducer) => {
                let room = rest.len().min(self.incoming.len());
                let into = &mut self.incoming[self.held..room];
                let arrived = self.held + sockets.read(from, *connection, into)?;
                self.held = arrived % reducer.raw_size();
                let whole = arrived - self.held;
                reducer.combine(&mut rest[..whole], &self.incoming[..whole]);
                self.incoming.copy_within(whole..arrived, 0);
                whole
            }
        };
        Ok(self.read.rest(&path[1..]).is_none())
    }
}

/// Gives each unfinished stripe of a message to `transfer`, with its connection, and takes off what
/// that moved. Returns whether all are finished.
pub(super) fn advance_stripes(
    stripes: &mut [Range<usize>],
    mut transfer: impl FnMut(usize, Range<usize>) -> Result<usize, SocketError>,
) -> Result<bool, SocketError> {
    for (connection, stripe) in stripes.iter_mut().enumerate() {
        if stripe.start < stripe.end {
            stripe.start += transfer(connection, stripe.clone())?;
        }
    }
    Ok(stripes.iter().all(Range::is_empty))
}
