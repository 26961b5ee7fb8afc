//! One kernel, read from the text of its module.

use std::collections::HashMap;
use std::ops::Range;

use super::instruction::{Action, Instruction, MODULE_DATA, Register, decode};
use super::value::width_of;
use crate::memory::window;

/// The registers of a thread's place in the launch. They have the first numbers, in this order.
pub const SPECIAL_REGISTERS: [&str; 12] = [
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
];

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    /// Where each lies among the bytes of all.
    pub parameters: Vec<Range<usize>>,
    pub max_threads: u32,
    pub static_shared_bytes: usize,
    pub(super) local_bytes: usize,
    /// The module's variables that it names.
    pub(super) data: Vec<u8>,
    pub(super) instructions: Vec<Instruction>,
    pub(super) registers: usize,
    pub(super) constants: HashMap<Register, u64>,
}

/// Such as `.shared .align 4 .b8 name[64]`.
struct Declaration<'a> {
    name: &'a str,
    alignment: usize,
    bytes: usize,
}

impl<'a> Declaration<'a> {
    fn read(text: &'a str) -> Self {
        let words: Vec<_> = text.split_whitespace().collect();
        let last = words[words.len() - 1];
        let (name, count) = last.trim_end_matches(']').split_once('[').unwrap_or((last, "1"));
        let bits = words.iter().find_map(|word| width_of(word.strip_prefix('.')?));
        let size = bits.unwrap_or_else(|| fault!("the declaration `{text}` is unknown")) / 8;
        // That of a pointer parameter is about what it points to.
        let stated = words.windows(2).find(|pair| pair[0] == ".align" && !words.contains(&".ptr"));
        let alignment = stated.and_then(|pair| pair[1].parse().ok()).unwrap_or(size);
        Self { name, alignment, bytes: size * count.parse().unwrap_or(0) }
    }

    /// Puts it after the bytes that are `used`, and returns its offset.
    fn place(&self, used: &mut usize) -> usize {
        let offset = used.next_multiple_of(self.alignment);
        *used = offset + self.bytes;
        offset
    }
}

impl Kernel {
    pub fn find(module: &str, name: &str) -> Option<Self> {
        let (_, rest) = module.split_once(&format!(".entry {name}("))?;
        let (parameters, rest) = rest.split_once(')')?;
        let (directives, rest) = rest.split_once('{')?;
        let body = body_of(rest);
        let max_threads = directives.split_once(".maxntid").map_or(1024, |(_, sizes)| {
            let sizes = sizes.lines().next().unwrap_or_default().split(',');
            sizes.filter_map(|size| size.trim().parse::<u32>().ok()).product()
        });
        let mut kernel = Self { name: name.to_owned(), max_threads, ..Self::default() };
        let mut variables = HashMap::new();
        let mut parameter_bytes = 0;
        for text in parameters.split(',').filter(|text| !text.trim().is_empty()) {
            let parameter = Declaration::read(text);
            let start = parameter.place(&mut parameter_bytes);
            kernel.parameters.push(start..parameter_bytes);
            variables.insert(parameter.name, start as u64);
        }
        kernel.place_variables(module, &body, &mut variables);
        kernel.decode(&body, &variables);
        Some(kernel)
    }

    /// Lays out the variables that the `body` declares, and those of the `module` that it names.
    fn place_variables<'a>(
        &mut self,
        module: &'a str,
        body: &'a str,
        at: &mut HashMap<&'a str, u64>,
    ) {
        let of_module = module.lines().filter(|line| line.starts_with('.'));
        let mut dynamic = Vec::new();
        for text in of_module.chain(body.split(';')).map(|text| text.trim().trim_end_matches(';')) {
            let (declared, values) = text.split_once('=').unwrap_or((text, ""));
            let space = declared.trim_start_matches(".extern ").split(' ').next();
            let Some(space @ (".shared" | ".local" | ".global")) = space else { continue };
            let variable = Declaration::read(declared);
            if !body.contains(variable.name) {
                continue;
            }
            let address = match space {
                ".shared" if variable.bytes == 0 => {
                    dynamic.push(variable.name);
                    continue;
                }
                ".shared" => variable.place(&mut self.static_shared_bytes) as u64,
                ".local" => variable.place(&mut self.local_bytes) as u64,
                _ => self.add_data(&variable, values),
            };
            at.insert(variable.name, address);
        }
        self.static_shared_bytes = self.static_shared_bytes.next_multiple_of(16);
        at.extend(dynamic.into_iter().map(|name| (name, self.static_shared_bytes as u64)));
    }

    /// Returns the address of a variable with this list of bytes.
    fn add_data(&mut self, variable: &Declaration, bytes: &str) -> u64 {
        let mut end = self.data.len();
        let start = variable.place(&mut end);
        self.data.resize(start, 0);
        self.data
            .extend(bytes.split(['{', ',', '}']).filter_map(|byte| byte.trim().parse::<u8>().ok()));
        self.data.resize(end, 0);
        window(MODULE_DATA) + start as u64
    }

    fn decode(&mut self, body: &str, variables: &HashMap<&str, u64>) {
        let mut numbers: HashMap<_, _> =
            SPECIAL_REGISTERS.map(str::to_owned).into_iter().zip(0..).collect();
        let mut register = |name: &str| {
            if matches!(name, "%laneid" | "%warpid" | "%smid" | "%clock" | "%clock64") {
                fault!("the register {name} is unknown")
            }
            let next = numbers.len();
            let number = *numbers.entry(name.to_owned()).or_insert(next);
            if let Some(value) = variables.get(name).copied().or_else(|| constant(name)) {
                self.constants.insert(number, value);
            }
            number
        };
        let mut labels = HashMap::new();
        for statement in body.split(';') {
            // Braces between statements only scope names, which nvcc never lets hide others.
            let mut rest = statement.trim_start_matches([' ', '{', '}']);
            while let Some((label, after)) = rest.split_once(": ") {
                if labels.insert(label, self.instructions.len()).is_some() {
                    fault!("{} has the label {label} twice", self.name)
                }
                rest = after.trim_start_matches([' ', '{', '}']);
            }
            if !rest.is_empty() && !rest.starts_with('.') {
                self.instructions.push(decode(rest.trim_end(), &mut register));
            }
        }
        self.registers = numbers.len();
        for instruction in &mut self.instructions {
            if let Action::Branch { label, target } = &mut instruction.action {
                *target = labels[label.as_str()];
            }
        }
    }
}

/// The text up to the brace that closes the kernel, without comments and with single spaces.
fn body_of(rest: &str) -> String {
    let mut body = String::new();
    let mut depth = 1;
    for line in rest.lines() {
        let code = line.split("//").next().unwrap_or_default();
        depth = depth + code.matches('{').count() - code.matches('}').count();
        if depth == 0 {
            break;
        }
        for word in code.split_whitespace() {
            body.push_str(word);
            body.push(' ');
        }
    }
    body
}

/// The bits of an integer, or of a float in hexadecimal.
fn constant(text: &str) -> Option<u64> {
    let text = text.trim_end_matches('U');
    match text.split_at_checked(2) {
        Some(("0x" | "0f" | "0F" | "0d" | "0D", digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => text.parse::<i128>().ok().map(|value| value as u64),
    }
}
