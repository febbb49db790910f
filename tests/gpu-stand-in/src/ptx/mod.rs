//! Interprets PTX, so that the kernels that ship are the ones that are tested.
//!
//! It knows only the instructions that they use, and any other is a violation. So is an access that
//! is out of bounds or misaligned, which a GPU would also refuse.

mod machine;
mod parse;

pub use parse::parse;

pub struct Kernel {
    pub parameter_sizes: Vec<usize>,
    local_bytes: usize,
    registers: usize,
    code: Vec<Instruction>,
}

struct Instruction {
    /// The register that must be true.
    guard: Option<usize>,
    opcode: Opcode,
    /// The last type in its name.
    ty: Type,
    operands: Vec<Operand>,
}

#[derive(Clone, Copy, PartialEq)]
struct Type {
    class: Class,
    bits: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy)]
enum Opcode {
    Move,
    Add,
    Subtract,
    Multiply,
    MultiplyWide,
    Negate,
    Least,
    And,
    Or,
    Xor,
    Not,
    ShiftLeft,
    ShiftRight,
    ExtractBits,
    InsertBits,
    /// Into this type.
    Convert(Type),
    Select,
    Compare(fn(std::cmp::Ordering) -> bool),
    IsNan,
    Load(Space),
    Store(Space),
    Branch,
    Return,
}

#[derive(Clone, Copy)]
enum Space {
    Global,
    Local,
}

enum Operand {
    Register(usize),
    /// Also a label, as the index of its instruction.
    Constant(u64),
    /// A register and an offset.
    Address(usize, u64),
    Vector(Vec<Operand>),
}

/// The first registers hold these, and the next the parameters.
const SPECIAL_REGISTERS: [&str; 3] = ["%ctaid.x", "%ntid.x", "%tid.x"];

pub fn from_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
