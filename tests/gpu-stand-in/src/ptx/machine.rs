//! Runs a kernel's threads one after another, the last first. They share nothing but global memory.

use half::f16;

use super::{Class, Instruction, Kernel, Opcode, Operand, Space, Type, from_bytes};
use crate::cuda::memory;
use crate::{require, violation};

struct Thread {
    registers: Vec<u64>,
    local: Vec<u8>,
}

impl Kernel {
    pub fn run(&self, blocks: u32, threads: u32, arguments: &[u64]) {
        let mut thread =
            Thread { registers: vec![0; self.registers], local: vec![0xa5; self.local_bytes] };
        thread.registers[3..][..arguments.len()].copy_from_slice(arguments);
        for block in (0..blocks).rev() {
            for index in (0..threads).rev() {
                thread.registers[..3].copy_from_slice(&[block, threads, index].map(u64::from));
                thread.run(&self.code);
            }
        }
    }
}

impl Thread {
    fn run(&mut self, code: &[Instruction]) {
        let mut next = 0;
        loop {
            let Instruction { guard, opcode, ty, ref operands } = code[next];
            next += 1;
            if guard.is_some_and(|guard| self.registers[guard] == 0) {
                continue;
            }
            match opcode {
                Opcode::Return => return,
                Opcode::Branch => next = self.get(&operands[0], 64) as usize,
                Opcode::Load(space) => self.transfer(space, ty, &operands[1], &operands[0], false),
                Opcode::Store(space) => self.transfer(space, ty, &operands[0], &operands[1], true),
                _ => {
                    let (value, bits) = self.compute(opcode, ty, &operands[1..]);
                    self.set(&operands[0], value, bits);
                }
            }
        }
    }

    /// The result, and how many bits it has.
    fn compute(&self, opcode: Opcode, ty: Type, sources: &[Operand]) -> (u64, u32) {
        let raw = |index: usize| self.get(&sources[index], ty.bits);
        let amount = |index: usize| self.get(&sources[index], 32) as u32;
        let int = |index: usize| match ty.class {
            Class::Signed => i128::from(raw(index)) << (128 - ty.bits) >> (128 - ty.bits),
            _ => i128::from(raw(index)),
        };
        let (single, double) = (|i| f32::from_bits(raw(i) as u32), |i| f64::from_bits(raw(i)));
        // A GPU's single-precision NaN has every payload bit set.
        let from_single = |x: f32| if x.is_nan() { 0x7fff_ffff } else { x.to_bits().into() };
        let value = match (opcode, (ty.class == Class::Float).then_some(ty.bits)) {
            (Opcode::Move, _) => raw(0),
            (Opcode::Select, _) => raw(usize::from(self.get(&sources[2], 1) == 0)),
            (Opcode::Add, Some(32)) => from_single(single(0) + single(1)),
            (Opcode::Multiply, Some(32)) => from_single(single(0) * single(1)),
            (Opcode::Add, Some(64)) => (double(0) + double(1)).to_bits(),
            (Opcode::Multiply, Some(64)) => (double(0) * double(1)).to_bits(),
            (Opcode::Negate, Some(bits)) => raw(0) ^ 1 << (bits - 1),
            (Opcode::IsNan, Some(32)) => {
                return ((single(0).is_nan() || single(1).is_nan()).into(), 1);
            }
            (Opcode::Convert(Type { bits: 32, .. }), Some(16)) => {
                return (from_single(f16::from_bits(raw(0) as u16).to_f32_const()), 32);
            }
            (Opcode::Convert(Type { bits: 16, .. }), Some(32)) => {
                return (f16::from_f32_const(single(0)).to_bits().into(), 16);
            }
            (Opcode::Convert(into), None) => return (int(0) as u64, into.bits),
            (Opcode::Compare(holds), None) => return (holds(int(0).cmp(&int(1))).into(), 1),
            (Opcode::MultiplyWide, None) => return ((int(0) * int(1)) as u64, 2 * ty.bits),
            (Opcode::Add, None) => raw(0).wrapping_add(raw(1)),
            (Opcode::Subtract, None) => raw(0).wrapping_sub(raw(1)),
            (Opcode::Multiply, None) => raw(0).wrapping_mul(raw(1)),
            (Opcode::Least, None) => int(0).min(int(1)) as u64,
            (Opcode::And, None) => raw(0) & raw(1),
            (Opcode::Or, None) => raw(0) | raw(1),
            (Opcode::Xor, None) => raw(0) ^ raw(1),
            (Opcode::Not, None) => !raw(0),
            (Opcode::ShiftLeft, None) => raw(0).unbounded_shl(amount(1)),
            (Opcode::ShiftRight, None) => (int(0) >> amount(1).min(64)) as u64,
            (Opcode::ExtractBits, None) => raw(0) >> amount(1) & mask(amount(2)),
            (Opcode::InsertBits, None) => {
                let field = mask(amount(3)) << amount(2);
                raw(1) & !field | raw(0) << amount(2) & field
            }
            _ => violation("an instruction at a type that is not known"),
        };
        (value, ty.bits)
    }

    fn transfer(
        &mut self,
        space: Space,
        ty: Type,
        place: &Operand,
        data: &Operand,
        is_store: bool,
    ) {
        let Operand::Address(base, offset) = *place else { violation("an access with no address") };
        let lanes =
            if let Operand::Vector(lanes) = data { lanes } else { std::slice::from_ref(data) };
        let (address, each) = (self.registers[base].wrapping_add(offset), ty.bits as usize / 8);
        let bytes = each * lanes.len();
        require!(address % bytes as u64 == 0, "{bytes} bytes at {address:#x} are misaligned");
        require!(ty.class != Class::Signed, "a signed access");
        let mut staged = [0; 32];
        for (lane, slot) in lanes.iter().zip(staged.chunks_mut(each)).filter(|_| is_store) {
            slot.copy_from_slice(&self.get(lane, ty.bits).to_le_bytes()[..each]);
        }
        let mut copy = |span: &mut [u8]| match is_store {
            true => span.copy_from_slice(&staged[..bytes]),
            false => staged[..bytes].copy_from_slice(span),
        };
        match space {
            Space::Global => memory::access(address, bytes, copy),
            Space::Local => match self.local.get_mut(address as usize..address as usize + bytes) {
                Some(span) => copy(span),
                None => violation("local memory overflowed"),
            },
        }
        for (lane, slot) in lanes.iter().zip(staged.chunks(each)).filter(|_| !is_store) {
            self.set(lane, from_bytes(slot), ty.bits);
        }
    }

    fn get(&self, operand: &Operand, bits: u32) -> u64 {
        mask(bits)
            & match operand {
                Operand::Register(register) => self.registers[*register],
                Operand::Constant(value) => *value,
                Operand::Vector(parts) => {
                    let each = bits / parts.len() as u32;
                    parts.iter().rev().fold(0, |value, part| value << each | self.get(part, each))
                }
                Operand::Address(..) => violation("an address as a value"),
            }
    }

    fn set(&mut self, operand: &Operand, value: u64, bits: u32) {
        match operand {
            Operand::Register(register) => self.registers[*register] = value & mask(bits),
            Operand::Vector(parts) => {
                let each = bits / parts.len() as u32;
                for (part, index) in parts.iter().zip(0..) {
                    self.set(part, value >> (index * each), each);
                }
            }
            _ => violation("a result with no register"),
        }
    }
}

fn mask(bits: u32) -> u64 {
    !u64::MAX.unbounded_shl(bits)
}
