//! The bytes of PyTorch's TCPStore protocol.
//!
//! A request is an operation byte and its fields, with no total length and no error reply.
//! Integers are little-endian, and a string is a u64 length followed by its bytes.

use std::io::{self, Read};

use crate::stores::{MAX_KEY_LEN, MAX_VALUE_LEN};

pub(crate) const MAGIC: u32 = 0x3C85_F7CE;
/// The most keys in one request.
pub(crate) const MAX_KEYS: usize = 1 << 17;

/// The reply to a wait or check whose keys are all there.
pub(crate) const READY: u8 = 0;
/// The reply to a check whose keys are not all there.
pub(crate) const NOT_READY: u8 = 1;
/// The reply to a cancel.
pub(crate) const CANCELLED: u8 = 1;
/// Our own reply to a joining rank's wait, when some rank may have been started twice.
pub(crate) const INTERRUPTED: u8 = 0xED;
/// Our own reply to a joining rank's wait, once a rank is declared to have exited.
pub(crate) const RANK_EXITED: u8 = 0xEE;
/// Our own reply to a joining rank's wait for a rank that has disconnected. That rank follows, as a
/// u32.
pub(crate) const RANK_DISCONNECTED: u8 = 0xEF;

type Bytes<'a> = &'a [u8];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Request<'a> {
    Validate(u32),
    Set(Bytes<'a>, Bytes<'a>),
    CompareSet {
        key: Bytes<'a>,
        expected: Bytes<'a>,
        desired: Bytes<'a>,
    },
    Get(Bytes<'a>),
    Add(Bytes<'a>, i64),
    Check(Vec<Bytes<'a>>),
    Wait(Vec<Bytes<'a>>),
    CountKeys,
    Delete(Bytes<'a>),
    Append(Bytes<'a>, Bytes<'a>),
    MultiGet(Vec<Bytes<'a>>),
    MultiSet(Vec<(Bytes<'a>, Bytes<'a>)>),
    CancelWait,
    Ping(u32),
    QueuePush(Bytes<'a>, Bytes<'a>),
    QueuePop(Bytes<'a>),
    QueueLen(Bytes<'a>),
    ListKeys,
    Barrier(Bytes<'a>, i64),
    /// Our own addition: the client's proof in the access handshake.
    Prove(Bytes<'a>),
}

/// Why the front of a buffer is no request.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum DecodeError {
    Incomplete,
    Malformed,
}

impl<'a> Request<'a> {
    /// The request at the front of `input`, and its length.
    pub fn decode(input: &'a [u8]) -> Result<(Self, usize), DecodeError> {
        let mut from = Cursor(input);
        let request = match from.array::<1>()?[0] {
            0 => Self::Validate(u32::from_le_bytes(from.array()?)),
            1 => Self::Set(from.key()?, from.value()?),
            2 => Self::CompareSet {
                key: from.key()?,
                expected: from.value()?,
                desired: from.value()?,
            },
            3 => Self::Get(from.key()?),
            4 => Self::Add(from.key()?, i64::from_le_bytes(from.array()?)),
            5 => Self::Check(from.list(Cursor::key)?),
            6 => Self::Wait(from.list(Cursor::key)?),
            7 => Self::CountKeys,
            8 => Self::Delete(from.key()?),
            9 => Self::Append(from.key()?, from.value()?),
            10 => Self::MultiGet(from.list(Cursor::key)?),
            11 => Self::MultiSet(from.list(|from| Ok((from.key()?, from.value()?)))?),
            12 => Self::CancelWait,
            13 => Self::Ping(u32::from_le_bytes(from.array()?)),
            14 => Self::QueuePush(from.key()?, from.value()?),
            15 => Self::QueuePop(from.key()?),
            16 => Self::QueueLen(from.key()?),
            17 => Self::ListKeys,
            18 => Self::Barrier(from.key()?, i64::from_le_bytes(from.array()?)),
            0xD0 => Self::Prove(from.key()?),
            _ => return Err(DecodeError::Malformed),
        };
        Ok((request, input.len() - from.0.len()))
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |op: u8, count: Option<usize>, strings: &[Bytes<'_>], tail: &[u8]| {
            out.push(op);
            out.extend(count.into_iter().flat_map(|count| (count as u64).to_le_bytes()));
            strings.iter().for_each(|string| put_string(out, string));
            out.extend_from_slice(tail);
        };
        match self {
            Self::Validate(magic) => put(0, None, &[], &magic.to_le_bytes()),
            Self::Set(key, value) => put(1, None, &[key, value], &[]),
            Self::CompareSet { key, expected, desired } => {
                put(2, None, &[key, expected, desired], &[])
            }
            Self::Get(key) => put(3, None, &[key], &[]),
            Self::Add(key, amount) => put(4, None, &[key], &amount.to_le_bytes()),
            Self::Check(keys) => put(5, Some(keys.len()), keys, &[]),
            Self::Wait(keys) => put(6, Some(keys.len()), keys, &[]),
            Self::CountKeys => put(7, None, &[], &[]),
            Self::Delete(key) => put(8, None, &[key], &[]),
            Self::Append(key, value) => put(9, None, &[key, value], &[]),
            Self::MultiGet(keys) => put(10, Some(keys.len()), keys, &[]),
            Self::MultiSet(pairs) => {
                let flat: Vec<_> = pairs.iter().flat_map(|&(key, value)| [key, value]).collect();
                put(11, Some(pairs.len()), &flat, &[]);
            }
            Self::CancelWait => put(12, None, &[], &[]),
            Self::Ping(token) => put(13, None, &[], &token.to_le_bytes()),
            Self::QueuePush(key, value) => put(14, None, &[key, value], &[]),
            Self::QueuePop(key) => put(15, None, &[key], &[]),
            Self::QueueLen(key) => put(16, None, &[key], &[]),
            Self::ListKeys => put(17, None, &[], &[]),
            Self::Barrier(key, world) => put(18, None, &[key], &world.to_le_bytes()),
            Self::Prove(proof) => put(0xD0, None, &[proof], &[]),
        }
    }
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (array, rest) = self.0.split_first_chunk().ok_or(DecodeError::Incomplete)?;
        self.0 = rest;
        Ok(*array)
    }

    fn length(&mut self, limit: usize) -> Result<usize, DecodeError> {
        let length = usize::try_from(u64::from_le_bytes(self.array()?));
        length.ok().filter(|&length| length <= limit).ok_or(DecodeError::Malformed)
    }

    fn string(&mut self, limit: usize) -> Result<Bytes<'a>, DecodeError> {
        let length = self.length(limit)?;
        self.0.split_off(..length).ok_or(DecodeError::Incomplete)
    }

    fn key(&mut self) -> Result<Bytes<'a>, DecodeError> {
        self.string(MAX_KEY_LEN)
    }

    fn value(&mut self) -> Result<Bytes<'a>, DecodeError> {
        self.string(MAX_VALUE_LEN)
    }

    /// Reads a count and that many items. Memory grows with the items that have arrived, so a false
    /// count cannot force a large allocation.
    fn list<T>(
        &mut self,
        item: impl Fn(&mut Self) -> Result<T, DecodeError>,
    ) -> Result<Vec<T>, DecodeError> {
        (0..self.length(MAX_KEYS)?).map(|_| item(self)).collect()
    }
}

pub(crate) fn put_string(out: &mut Vec<u8>, string: &[u8]) {
    out.extend((string.len() as u64).to_le_bytes());
    out.extend_from_slice(string);
}

/// Reads a fixed-size field of a reply.
pub(crate) fn read_array<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut array = [0; N];
    from.read_exact(&mut array)?;
    Ok(array)
}

/// Reads a string of at most `limit` bytes from a reply.
pub(crate) fn read_string(from: &mut impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let length = u64::from_le_bytes(read_array(from)?);
    if length > limit as u64 {
        return Err(garbled());
    }
    let mut string = vec![0; length as usize];
    from.read_exact(&mut string)?;
    Ok(string)
}

pub(crate) fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the reply is not in the TCPStore protocol")
}
