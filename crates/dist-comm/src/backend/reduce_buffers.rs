//! A rank's operand of a reduction, and the place for a result of the same length.

use std::ops::Range;

use crate::types::{ErrorKind, zeroed_vec};

pub(crate) struct ReduceBuffers<'a> {
    /// `None` if the operand is in `output`, for the result to replace.
    input: Option<&'a [u8]>,
    /// Beside an `input`, it is empty on a rank that gets no result.
    pub output: &'a mut [u8],
}

impl<'a> From<&'a mut [u8]> for ReduceBuffers<'a> {
    #[inline(always)]
    fn from(data: &'a mut [u8]) -> Self {
        Self::new(None, data)
    }
}

/// A range of the buffers, as one step of a reduction uses it.
pub(super) enum Own<'a> {
    Replace(&'a mut [u8]),
    /// This rank does not want the result.
    Keep(&'a [u8]),
    Into(&'a [u8], &'a mut [u8]),
}

impl<'a> ReduceBuffers<'a> {
    #[inline(always)]
    pub(crate) fn new(input: Option<&'a [u8]>, output: &'a mut [u8]) -> Self {
        Self { input, output }
    }

    #[inline(always)]
    pub(super) fn operand(&self) -> &[u8] {
        self.input.unwrap_or(self.output)
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.operand().len()
    }

    /// On a rank that gets the result.
    #[inline(always)]
    pub(super) fn own(&mut self, range: Range<usize>) -> Own<'_> {
        match self.input {
            Some(input) => Own::Into(&input[range.clone()], &mut self.output[range]),
            None => Own::Replace(&mut self.output[range]),
        }
    }

    /// A range of the result, and a later range of the operand.
    pub(super) fn result_and_operand(
        &mut self,
        result: Range<usize>,
        operand: Range<usize>,
    ) -> (&mut [u8], &[u8]) {
        let (earlier, later) = self.output.split_at_mut(operand.start);
        let later = self.input.map_or(&*later, |input| &input[operand.start..]);
        (&mut earlier[result], &later[..operand.len()])
    }

    /// For an algorithm that works only in place: copies the operand to the output, or to `spare` if
    /// there is none.
    #[inline]
    pub(super) fn in_place<'s>(
        &'s mut self,
        spare: &'s mut Vec<u8>,
    ) -> Result<&'s mut [u8], ErrorKind> {
        let Some(input) = self.input else { return Ok(self.output) };
        let place = if self.output.len() == input.len() {
            &mut *self.output
        } else {
            *spare = zeroed_vec(input.len())?;
            spare
        };
        place.copy_from_slice(input);
        Ok(place)
    }
}
