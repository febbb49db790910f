//! A socket whose writes raise no `SIGPIPE`, which a host program may not be ignoring.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use socket2::SockRef;

use super::NO_SIGPIPE;

pub(crate) struct QuietSocket<S>(pub S);

impl<S: AsFd> Read for QuietSocket<S> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*SockRef::from(&self.0)).read(into)
    }
}

impl<S: AsFd> Write for QuietSocket<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        SockRef::from(&self.0).send_with_flags(bytes, NO_SIGPIPE)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
