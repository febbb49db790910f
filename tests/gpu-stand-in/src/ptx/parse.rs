//! Reads one kernel of PTX as NVRTC writes it: a statement on each line.

use std::cmp::Ordering;
use std::collections::HashMap;

use super::{Class, Instruction, Kernel, Opcode, Operand, SPECIAL_REGISTERS, Space, Type};
use crate::violation;

/// `None` if the module has no such kernel.
pub fn parse(module: &str, name: &str) -> Option<Kernel> {
    let text = module.split_once(&format!(".entry {name}("))?.1.split_once("\n}")?.0;
    let (parameters, body) = text.split_once(")\n{")?;
    let mut names = Names::default();
    SPECIAL_REGISTERS.into_iter().for_each(|name| _ = names.register(name));
    let mut parameter_sizes = Vec::new();
    for parameter in parameters.split(',') {
        let [_, ty, name] = parameter.split_whitespace().collect::<Vec<_>>().try_into().ok()?;
        parameter_sizes.push(parse_type(&ty[1..])?.bits as usize / 8);
        names.register(name);
    }

    let (mut statements, mut local_bytes) = (Vec::new(), 0);
    for line in body.lines().map(str::trim) {
        if let Some(label) = line.strip_suffix(':') {
            names.constants.insert(label, statements.len() as u64);
        } else if line.starts_with(".local") {
            let (name, size) = line.split_whitespace().last()?.split_once('[')?;
            local_bytes = size.strip_suffix("];")?.parse().ok()?;
            names.constants.insert(name, 0);
        } else if !(line.is_empty() || line.starts_with(['.', '/'])) {
            statements.push(line);
        }
    }
    let read = |line| names.instruction(line).unwrap_or_else(|| violation(format!("PTX: {line}")));
    let code = statements.into_iter().map(read).collect();
    Some(Kernel { parameter_sizes, local_bytes, registers: names.registers.len(), code })
}

#[derive(Default)]
struct Names<'a> {
    registers: HashMap<&'a str, usize>,
    constants: HashMap<&'a str, u64>,
}

impl<'a> Names<'a> {
    fn register(&mut self, name: &'a str) -> usize {
        let next = self.registers.len();
        *self.registers.entry(name).or_insert(next)
    }

    fn instruction(&mut self, line: &'a str) -> Option<Instruction> {
        let line = line.strip_suffix(';')?;
        let (guard, line) = match line.strip_prefix('@') {
            Some(line) => line.split_once(' ').map(|(guard, rest)| (Some(guard), rest))?,
            None => (None, line),
        };
        let (name, operands) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let mut words: Vec<_> = name.split('.').collect();
        let ty = words.last().and_then(|word| parse_type(word)).inspect(|_| _ = words.pop());
        let ty = ty.unwrap_or(Type { class: Class::Unsigned, bits: 64 });
        let mut operands = self.operands(operands)?;
        if let (["ld", "param"], [_, source @ Operand::Address(_, 0)]) = (&*words, &mut *operands) {
            let Operand::Address(register, _) = *source else { return None };
            *source = Operand::Register(register);
        }
        let guard = match guard {
            Some(guard) => Some(self.register(Some(guard).filter(|g| g.starts_with('%'))?)),
            None => None,
        };
        Some(Instruction { guard, opcode: parse_opcode(&words, ty)?, ty, operands })
    }

    fn operands(&mut self, text: &'a str) -> Option<Vec<Operand>> {
        let mut is_in_vector = false;
        let is_separator = |c| {
            is_in_vector = c == '{' || is_in_vector && c != '}';
            c == ',' && !is_in_vector
        };
        let operands = text.split(is_separator).map(str::trim).filter(|text| !text.is_empty());
        operands.map(|text| self.operand(text)).collect()
    }

    fn operand(&mut self, text: &'a str) -> Option<Operand> {
        let number = |text: &str| text.parse::<i128>().ok().map(|number| number as u64);
        let inside = || &text[1..text.len() - 1];
        Some(match text.as_bytes() {
            [b'%', ..] => Operand::Register(self.register(text)),
            [b'{', ..] => Operand::Vector(self.operands(inside())?),
            [b'[', ..] => {
                let (base, offset) = inside().split_once('+').unwrap_or((inside(), "0"));
                Operand::Address(self.register(base), number(offset)?)
            }
            _ => Operand::Constant(self.constants.get(text).copied().or_else(|| number(text))?),
        })
    }
}

fn parse_type(word: &str) -> Option<Type> {
    let (class, bits) = match word.split_at_checked(1)? {
        ("p", "red") => (Class::Unsigned, "1"),
        ("u" | "b", bits) => (Class::Unsigned, bits),
        ("s", bits) => (Class::Signed, bits),
        ("f", bits) => (Class::Float, bits),
        _ => return None,
    };
    Some(Type { class, bits: bits.parse().ok()? })
}

/// Float arithmetic must name its rounding, and has no form that fuses or flushes.
fn parse_opcode(words: &[&str], ty: Type) -> Option<Opcode> {
    let is_float = ty.class == Class::Float;
    let space = |name| match name {
        "global" => Some(Space::Global),
        "local" => Some(Space::Local),
        _ => None,
    };
    Some(match *words {
        ["mov"] | ["cvta", "to", "global"] | ["ld", "param"] => Opcode::Move,
        ["selp"] => Opcode::Select,
        ["ld", name] | ["ld", name, "v2" | "v4"] => Opcode::Load(space(name)?),
        ["st", name] | ["st", name, "v2" | "v4"] => Opcode::Store(space(name)?),
        ["bra"] | ["bra", "uni"] => Opcode::Branch,
        ["ret"] => Opcode::Return,
        ["add", "rn"] if is_float => Opcode::Add,
        ["mul", "rn"] if is_float => Opcode::Multiply,
        ["neg"] if is_float => Opcode::Negate,
        ["setp", "nan"] if is_float => Opcode::IsNan,
        ["cvt", into @ "f32"] | ["cvt", "rn", into @ "f16"] if is_float => {
            Opcode::Convert(parse_type(into)?)
        }
        _ if is_float => return None,
        ["cvt", into] => Opcode::Convert(parse_type(into).filter(|ty| ty.class != Class::Float)?),
        ["add"] => Opcode::Add,
        ["sub"] => Opcode::Subtract,
        ["mul", "lo"] => Opcode::Multiply,
        ["mul", "wide"] => Opcode::MultiplyWide,
        ["min"] => Opcode::Least,
        ["and"] => Opcode::And,
        ["or"] => Opcode::Or,
        ["xor"] => Opcode::Xor,
        ["not"] => Opcode::Not,
        ["shl"] => Opcode::ShiftLeft,
        ["shr"] => Opcode::ShiftRight,
        ["bfe"] if ty.class == Class::Unsigned => Opcode::ExtractBits,
        ["bfi"] => Opcode::InsertBits,
        ["setp", relation] => Opcode::Compare(match relation {
            "eq" => Ordering::is_eq,
            "ne" => Ordering::is_ne,
            "lt" => Ordering::is_lt,
            "gt" => Ordering::is_gt,
            "ge" => Ordering::is_ge,
            _ => return None,
        }),
        _ => return None,
    })
}
