//! Running a warp as far as its next barrier.
//!
//! A branch splits the lanes into groups. The group that is furthest behind runs first, and so catches
//! up with the others where their paths meet.

use super::collective;
use super::instruction::{Action, Guard, Instruction, Register};
use super::spaces::{AsyncCopy, Spaces, read_number, write_number};
use super::value::{LANES, Row, lanes_of};
use crate::memory::{Access, POISON};

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
struct Group {
    next: usize,
    mask: u32,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    /// For other lanes to reach a collective instruction.
    Waiting,
    AtBarrier,
}

pub struct Warp {
    /// Within its block.
    number: usize,
    pub rows: Vec<Row>,
    groups: Vec<Group>,
}

impl Warp {
    pub fn new(number: usize, rows: Vec<Row>) -> Self {
        Self { number, rows, groups: Vec::new() }
    }

    /// Puts its first `lanes` at the start of the kernel.
    pub fn restart(&mut self, lanes: usize) {
        self.add(Group { next: 0, mask: u32::MAX >> (LANES - lanes), state: State::Running });
    }

    pub fn has_ended(&self) -> bool {
        self.groups.is_empty()
    }

    /// Runs until every lane has ended or has come to a barrier.
    pub fn run(&mut self, program: &[Instruction], spaces: &mut Spaces) {
        self.wake(State::AtBarrier);
        loop {
            let running =
                (0..self.groups.len()).filter(|&at| self.groups[at].state == State::Running);
            let Some(index) = running.min_by_key(|&at| self.groups[at].next) else { break };
            let group = self.groups.swap_remove(index);
            self.advance(group, program, spaces);
        }
        if self.groups.iter().any(|group| group.state == State::Waiting) {
            fault!("{} waits for lanes that never come", spaces.operation.name)
        }
    }

    fn wake(&mut self, state: State) {
        for mut group in std::mem::take(&mut self.groups) {
            if group.state == state {
                group.state = State::Running;
            }
            self.add(group);
        }
    }

    fn add(&mut self, group: Group) {
        let is_at_barrier = group.state == State::AtBarrier;
        let meets = |other: &&mut Group| {
            other.next == group.next && (other.state == State::AtBarrier) == is_at_barrier
        };
        match self.groups.iter_mut().find(meets) {
            _ if group.mask == 0 => {}
            Some(other) => *other = Group { mask: other.mask | group.mask, ..group },
            None => self.groups.push(group),
        }
    }

    /// Runs a group until it splits, has to wait, or meets or passes another.
    fn advance(&mut self, mut group: Group, program: &[Instruction], spaces: &mut Spaces) {
        let others = self.groups.iter().fold(0, |all, other| all | other.mask);
        let ahead = self.groups.iter().map(|other| other.next).filter(|&next| next > group.next);
        let meeting = ahead.min().unwrap_or(usize::MAX);
        while group.next < meeting {
            let Instruction { guard, action } = &program[group.next];
            let mask = guard.map_or(group.mask, |guard| group.mask & self.lanes_passing(guard));
            let rest = Group { next: group.next + 1, mask: group.mask & !mask, ..group };
            match *action {
                _ if mask == 0 => {}
                Action::Branch { target, .. } if rest.mask == 0 && others == 0 => {
                    group.next = target;
                    continue;
                }
                Action::Branch { target, .. } => {
                    self.add(rest);
                    return self.add(Group { next: target, mask, ..group });
                }
                Action::Barrier => {
                    self.add(rest);
                    return self.add(Group { mask, state: State::AtBarrier, ..rest });
                }
                Action::Exit => {
                    self.add(rest);
                    return self.wake(State::Waiting);
                }
                Action::Together { ref collective, members } => {
                    let members = self.rows[members][mask.trailing_zeros() as usize] as u32;
                    if members & others != 0 {
                        return self.add(Group { state: State::Waiting, ..group });
                    }
                    collective::run(collective, mask, self.number, &mut self.rows, spaces);
                }
                _ => self.execute(action, mask, spaces),
            }
            group.next += 1;
        }
        self.add(group);
    }

    fn lanes_passing(&self, guard: Guard) -> u32 {
        let predicates = self.rows[guard.predicate].iter().enumerate();
        let set = predicates.fold(0, |set, (lane, &bits)| set | (bits as u32 & 1) << lane);
        if guard.wanted { set } else { !set }
    }

    fn set(&mut self, register: Register, values: &Row, mask: u32) {
        if mask == u32::MAX {
            self.rows[register] = *values;
            return;
        }
        for lane in lanes_of(mask) {
            self.rows[register][lane] = values[lane];
        }
    }

    /// Runs an action that each of the lanes in `mask` does by itself.
    fn execute(&mut self, action: &Action, mask: u32, spaces: &mut Spaces) {
        let first_thread = self.number * LANES;
        let mut row = [0; LANES];
        match *action {
            Action::Compute { ref function, result, operands } => {
                function(&mut row, operands.map(|operand| &self.rows[operand]));
                self.set(result, &row, mask);
            }
            Action::Pack { whole, ref parts, bits_each } => {
                for &part in parts.iter().rev() {
                    for (all, bits) in row.iter_mut().zip(self.rows[part]) {
                        *all = *all << bits_each | bits & ((1 << bits_each) - 1);
                    }
                }
                self.set(whole, &row, mask);
            }
            Action::Unpack { whole, ref parts, bits_each } => {
                let whole = self.rows[whole];
                for (index, &part) in parts.iter().enumerate() {
                    self.set(part, &whole.map(|bits| bits >> (index * bits_each)), mask);
                }
            }
            Action::Load { at, ref values, bytes_each, is_signed } => {
                let unused_bits = if is_signed { 64 - 8 * bytes_each } else { 0 };
                for lane in lanes_of(mask) {
                    let address = at.resolve(self.rows[at.base][lane]);
                    let len = values.len() * bytes_each;
                    let bytes = spaces.bytes(address, len, Access::Read, first_thread + lane);
                    for (index, &value) in values.iter().enumerate() {
                        let bits = read_number(&bytes[index * bytes_each..][..bytes_each]);
                        self.rows[value][lane] =
                            ((bits << unused_bits) as i64 >> unused_bits) as u64;
                    }
                }
            }
            Action::Store { at, ref values, bytes_each } => {
                for lane in lanes_of(mask) {
                    let address = at.resolve(self.rows[at.base][lane]);
                    let len = values.len() * bytes_each;
                    let bytes = spaces.bytes(address, len, Access::Write, first_thread + lane);
                    for (index, &value) in values.iter().enumerate() {
                        write_number(
                            &mut bytes[index * bytes_each..][..bytes_each],
                            self.rows[value][lane],
                        );
                    }
                }
            }
            Action::Atomic { at, old, operands: [first, second], bytes, ref function } => {
                for lane in lanes_of(mask) {
                    let address = at.resolve(self.rows[at.base][lane]);
                    let bytes = spaces.bytes(address, bytes, Access::Write, first_thread + lane);
                    let before = [read_number(bytes); LANES];
                    function(&mut row, [&before, &self.rows[first], &self.rows[second], &before]);
                    write_number(bytes, row[lane]);
                    self.rows[old][lane] = before[lane];
                }
            }
            // The bytes arrive as late as they may, and until then their place holds no numbers.
            Action::StartCopy { to, from, len, read } => {
                for lane in lanes_of(mask) {
                    let [to, from] = [to, from].map(|at| at.resolve(self.rows[at.base][lane]));
                    let (thread, read) =
                        (first_thread + lane, self.rows[read][lane] as u32 as usize);
                    let mut bytes = spaces.bytes(from, len, Access::Read, thread).to_vec();
                    bytes[read..].fill(0);
                    spaces.bytes(to, len, Access::Write, thread).fill(POISON);
                    spaces.copies[thread].push(AsyncCopy { to, bytes });
                }
            }
            Action::AwaitCopies => {
                for thread in lanes_of(mask).map(|lane| first_thread + lane) {
                    for AsyncCopy { to, bytes } in std::mem::take(&mut spaces.copies[thread]) {
                        spaces
                            .bytes(to, bytes.len(), Access::Write, thread)
                            .copy_from_slice(&bytes);
                    }
                }
            }
            Action::Fault(ref why) => fault!("{} cannot go on: {why}", spaces.operation.name),
            _ => {}
        }
    }
}
