//! Describes a call. A collective's *fingerprint* holds all that its ranks must agree on, and travels
//! with its data, so that ranks which make different calls get an error and not a wrong result.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::Site;
use crate::reduce::{Dtype, Op, Order};

/// How many of its last calls a process remembers, and how many collectives of each communicator.
pub(crate) const RECENT: usize = 16;

macro_rules! call_kinds {
    ($($kind:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[cfg_attr(not(all(feature = "nccl", feature = "serde")), allow(dead_code))]
        pub(crate) enum Kind { $($kind,)* }
        const KIND_NAMES: &[&str] = &[$($name,)*];
    };
}

call_kinds! {
    Join "init",
    Barrier "barrier",
    Broadcast "broadcast",
    BroadcastVec "broadcast_vec",
    BroadcastValue "broadcast_value",
    AllReduce "all_reduce",
    Any "any",
    All "all",
    Reduce "reduce",
    ReduceScatter "reduce_scatter",
    ReduceScatterV "reduce_scatter_v",
    Scan "scan",
    ExclusiveScan "exclusive_scan",
    AllGather "all_gather",
    AllGatherV "all_gather_v",
    AllGatherValue "all_gather_value",
    Gather "gather",
    GatherV "gather_v",
    Scatter "scatter",
    ScatterV "scatter_v",
    AllToAll "all_to_all",
    AllToAllV "all_to_all_v",
    Split "split",
    SplitByHost "split_by_host",
    Duplicate "duplicate",
    Mesh "mesh",
    AllReduceShards "all_reduce over shards",
    Allocate "allocate",
    AgreeOnStep "agree_on_step",
    Shrink "shrink",
    Spawn "spawn",
    Merge "merge",
    Disconnect "disconnect",
    Send "send",
    Recv "recv",
    Probe "probe",
    SendRecv "send_recv",
    DeviceInit "device_init",
    Subgroup "subgroup",
    ReduceScatterShards "reduce_scatter over shards",
    Grow "grow",
}

/// How the elements of a buffer are described to peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ElementType {
    /// A [`Dtype`], or 0 for a type of the user's, which is known by its size alone. With `LOCATED`
    /// set, each value of that type comes with an index. With `ARRAY`, an element is several values.
    code: u8,
    /// Of bytes whose code is `SIGNED`: what the user says that they hold.
    signature: u32,
    pub size: usize,
}

const LOCATED: u8 = 0x80;
const ARRAY: u8 = 0x40;
const SIGNED: u8 = 0x3f;

impl ElementType {
    #[inline]
    pub(crate) fn of<T: 'static>() -> Self {
        Dtype::of::<T>().map_or(Self::opaque(size_of::<T>()), Self::from)
    }

    pub(crate) fn opaque(size: usize) -> Self {
        Self { code: 0, signature: 0, size }
    }

    pub(crate) fn located(dtype: Dtype, size: usize) -> Self {
        Self { code: dtype as u8 | LOCATED, signature: 0, size }
    }

    pub(crate) fn signed(signature: u32) -> Self {
        Self { code: SIGNED, signature, size: 1 }
    }

    /// Elements of `size` bytes, each of which holds several of these.
    pub(crate) fn in_arrays_of(self, size: usize) -> Self {
        match self.code {
            0 => Self::opaque(size),
            // Only 32 bits travel, so the signature stands for the size too.
            SIGNED => Self {
                code: SIGNED | ARRAY,
                signature: self.signature ^ (size as u32).wrapping_mul(0x9e37_79b9),
                size,
            },
            code => Self { code: code | ARRAY, signature: 0, size },
        }
    }

    /// The length of a slice of `T` that holds `count` of these. It saturates.
    pub(crate) fn slice_len<T>(self, count: usize) -> usize {
        count.saturating_mul(self.size.checked_div(size_of::<T>()).unwrap_or(1))
    }

    #[inline]
    pub(crate) fn encode(self) -> u64 {
        let detail =
            if self.code & !ARRAY == SIGNED { self.signature.into() } else { self.size as u64 };
        detail << 8 | u64::from(self.code)
    }

    #[inline]
    pub(crate) fn decode(word: u64) -> Self {
        match word as u8 {
            code if code & !ARRAY == SIGNED => Self { code, ..Self::signed((word >> 8) as u32) },
            code => Self { code, signature: 0, size: (word >> 8) as usize },
        }
    }

    pub(crate) fn describe_any_count(self) -> String {
        self.describe("n")
    }

    /// Such as `12 x f32`.
    pub(crate) fn describe(self, count: impl fmt::Display) -> String {
        match Dtype::from_code(self.code & !(LOCATED | ARRAY)) {
            Some(_) => format!("{count} x {self}"),
            None if self.code == SIGNED => format!("{count} bytes of {self}"),
            None => format!("{count} x {self} elements"),
        }
    }
}

/// Such as `f32`, `located f32`, `[f32; 4]`, `24-byte` or `signature 3fa2c1`.
impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Dtype::from_code(self.code & !(LOCATED | ARRAY)) {
            Some(dtype) if self.code & LOCATED != 0 => write!(f, "located {dtype}"),
            Some(dtype) if self.code & ARRAY != 0 => {
                write!(f, "[{dtype}; {}]", self.size / dtype.size())
            }
            Some(dtype) => write!(f, "{dtype}"),
            None if self.code & !ARRAY == SIGNED => write!(f, "signature {:x}", self.signature),
            None => write!(f, "{}-byte", self.size),
        }
    }
}

impl From<Dtype> for ElementType {
    fn from(dtype: Dtype) -> Self {
        Self { code: dtype as u8, signature: 0, size: dtype.size() }
    }
}

/// Everything about a collective that its ranks must agree on. It travels with the call's data.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable, Serialize, Deserialize,
)]
pub(crate) struct Fingerprint {
    /// A number of elements, or a digest of per-rank counts.
    count: u64,
    /// The root, or a number of logical shards.
    root: u32,
    /// With `element_code`, an encoded [`ElementType`].
    element_detail: u32,
    /// The low half of the call's number on its communicator.
    pub seq: u32,
    kind: u8,
    element_code: u8,
    op: u8,
    flags: u8,
}

const HAS_COUNT: u8 = 1;
const HAS_DIGEST: u8 = 2;
const HAS_ROOT: u8 = 4;
const ANY_ORDER: u8 = 8;
const REFUSED: u8 = 16;
const HAS_SHARDS: u8 = 32;
const ASCENDING: u8 = 64;
const USER_OP: u8 = u8::MAX;

impl Fingerprint {
    #[inline]
    pub(crate) fn new(kind: Kind) -> Self {
        Self { kind: kind as u8, ..Self::zeroed() }
    }

    #[inline]
    pub(crate) fn of<T: 'static>(kind: Kind) -> Self {
        Self::new(kind).element(ElementType::of::<T>())
    }

    #[inline]
    pub(crate) fn element(self, element: ElementType) -> Self {
        Self { element_code: element.code, element_detail: (element.encode() >> 8) as u32, ..self }
    }

    #[inline]
    pub(crate) fn count(self, count: usize) -> Self {
        Self { count: count as u64, flags: self.flags | HAS_COUNT, ..self }
    }

    /// Stands for arguments that are too long to send whole, such as a count for each rank.
    pub(crate) fn digest(self, arguments: &[u8]) -> Self {
        Self { count: crate::util::digest(arguments), flags: self.flags | HAS_DIGEST, ..self }
    }

    #[inline]
    pub(crate) fn root(self, root: impl Into<Option<usize>>) -> Self {
        let Some(root) = root.into() else { return self };
        Self { root: u32::try_from(root).unwrap_or(u32::MAX), flags: self.flags | HAS_ROOT, ..self }
    }

    pub(crate) fn shards(self, count: usize) -> Self {
        Self { root: count as u32, flags: self.flags | HAS_SHARDS, ..self }
    }

    /// `None` stands for an operator of the user's.
    #[inline]
    pub(crate) fn op(self, op: Option<Op>, order: Order) -> Self {
        let order = match order {
            Order::Tree => 0,
            Order::Any => ANY_ORDER,
            Order::Ascending => ASCENDING,
        };
        Self { op: op.map_or(USER_OP, |op| op as u8), flags: self.flags | order, ..self }
    }

    /// Marks a call that was refused for its arguments, so that it matches no call that went ahead.
    pub(crate) fn refused(self) -> Self {
        Self { flags: self.flags | REFUSED, ..self }
    }

    pub(crate) fn is(&self, kind: Kind) -> bool {
        self.kind == kind as u8
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.has(REFUSED)
    }

    pub(crate) fn is_ascending(&self) -> bool {
        self.has(ASCENDING)
    }

    /// The element type and the operator, if both are built in.
    pub(crate) fn reduction(&self) -> Option<(Dtype, Op)> {
        Dtype::from_code(self.element_code).zip(Op::from_code(self.op))
    }

    pub(crate) fn name(&self) -> &'static str {
        KIND_NAMES.get(usize::from(self.kind)).unwrap_or(&"an unknown call")
    }

    /// So many bytes of this call's elements, such as `12 x f32`.
    pub(crate) fn describe_bytes(&self, bytes: usize) -> String {
        let element = self.element_type();
        element.describe(bytes.checked_div(element.size).unwrap_or(0))
    }

    fn element_type(&self) -> ElementType {
        ElementType::decode(u64::from(self.element_detail) << 8 | u64::from(self.element_code))
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// Such as `reduce(1000 x f32, sum, root 2)`.
impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = self.element_type();
        let hashed = if self.is(Kind::Subgroup) { "ranks" } else { "sizes" };
        let parts = [
            self.has(HAS_COUNT).then(|| element.describe(self.count)),
            (!self.has(HAS_COUNT) && element.size > 0).then(|| element.describe_any_count()),
            self.has(HAS_DIGEST)
                .then(|| format!("{hashed} that hash to {:08x}", self.count as u32)),
            Op::from_code(self.op).map(|op| op.to_string()),
            (self.op == USER_OP).then(|| "user operator".to_owned()),
            self.has(ANY_ORDER).then(|| "any order".to_owned()),
            self.has(ASCENDING).then(|| "ascending order".to_owned()),
            self.has(HAS_ROOT).then(|| format!("root {}", self.root)),
            self.has(HAS_SHARDS).then(|| format!("{} shards", self.root)),
            self.has(REFUSED).then(|| "refused for its arguments".to_owned()),
        ];
        write!(f, "{}({})", self.name(), parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

/// A call that this rank has made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub fingerprint: Fingerprint,
    /// Collectives are numbered from 1 on each communicator; 0 marks any other call.
    pub seq: u64,
    pub site: Site,
}

impl Call {
    #[inline]
    pub(crate) fn unnumbered(kind: Kind, site: Site) -> Self {
        Self { fingerprint: Fingerprint::new(kind), seq: 0, site }
    }

    pub(crate) fn location(&self) -> String {
        self.site.to_string()
    }
}

/// Such as `all_reduce #812 at train.rs:40`.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.seq {
            0 => write!(f, "{} at {}", self.fingerprint.name(), self.location()),
            seq => write!(f, "{} #{seq} at {}", self.fingerprint.name(), self.location()),
        }
    }
}
