//! The instructions in which each thread computes one value from its own registers.

use std::cmp::Ordering;

use half::{bf16, f16};

use super::value::{Float, LANES, Row, Value, width_of};

/// Computes a result from four operands, of which it may ignore some.
pub type Function = Box<dyn Fn(&mut Row, [&Row; 4]) + Send + Sync>;

fn each<A: Value, B: Value, C: Value, R: Value>(
    compute: impl Fn(A, B, C) -> R + Send + Sync + 'static,
) -> Option<Function> {
    Some(Box::new(move |result, [a, b, c, _]| {
        for lane in 0..LANES {
            result[lane] = compute(A::read(a[lane]), B::read(b[lane]), C::read(c[lane])).bits();
        }
    }))
}

/// Evaluates the body with `$alias` as the Rust type of `$kind`, if that is one of those listed.
macro_rules! with_type {
    ($kind:expr, [$($name:pat => $type:ty),*], |$alias:ident| $body:expr) => {
        match $kind {
            $($name => {
                type $alias = $type;
                $body
            })*
            _ => None,
        }
    };
}

macro_rules! with_float {
    ($kind:expr, |$alias:ident| $body:expr) => {
        with_type!($kind, ["f16" => f16, "bf16" => bf16, "f32" => f32, "f64" => f64], |$alias| $body)
    };
}

macro_rules! with_integer {
    ($kind:expr, |$alias:ident| $body:expr) => {
        with_type!(
            $kind,
            [
                "u8" => u8, "s8" => i8, "u16" | "b16" => u16, "s16" => i16,
                "u32" | "b32" => u32, "s32" => i32, "u64" | "b64" => u64, "s64" => i64
            ],
            |$alias| $body
        )
    };
}

/// The function of an opcode that has been split at its dots, if it is known.
pub fn find(opcode: &[&str]) -> Option<Function> {
    // Approximate instructions are computed exactly, and denormals are kept.
    let is_hint = |part: &&str| matches!(*part, "rn" | "approx" | "full" | "ftz");
    let parts: Vec<_> = opcode.iter().copied().filter(|part| !is_hint(part)).collect();
    match parts[..] {
        ["mov", _] => each(|a: u64, _: u8, _: u8| a),
        ["selp", _] => each(|a: u64, b: u64, is_first: bool| if is_first { a } else { b }),
        ["cvt", ref modes @ .., to, from] => conversion(modes, to, from),
        ["setp", relation, kind] => comparison(relation, kind),
        ["set", relation, "f16", "f16"] => {
            let holds = relation_named(relation)?;
            each(move |a: f16, b: f16, _: u8| f16::from(u8::from(holds(a.partial_cmp(&b)))))
        }
        [name, "pred"] => logic(name),
        [ref name @ .., kind] if kind.ends_with("x2") => {
            on_pairs(find(&[name, &[kind.trim_end_matches("x2")]].concat())?)
        }
        [ref name @ .., kind] => with_float!(kind, |T| float::<T>(name))
            .or_else(|| integer(name, kind))
            .or_else(|| bit_field(name, kind)),
        [] => None,
    }
}

fn logic(name: &str) -> Option<Function> {
    match name {
        "and" => each(|a: bool, b: bool, _: u8| a & b),
        "or" => each(|a: bool, b: bool, _: u8| a | b),
        "xor" => each(|a: bool, b: bool, _: u8| a ^ b),
        "not" => each(|a: bool, _: u8, _: u8| !a),
        _ => None,
    }
}

/// Applies `function` to the low and the high 16 bits apart.
fn on_pairs(function: Function) -> Option<Function> {
    Some(Box::new(move |result, operands| {
        let mut high = [0; LANES];
        function(&mut high, operands.map(|row| row.map(|bits| bits >> 16)).each_ref());
        function(result, operands);
        for (low, high) in result.iter_mut().zip(high) {
            *low |= high << 16;
        }
    }))
}

fn float<T: Float>(name: &[&str]) -> Option<Function> {
    macro_rules! of {
        (|$a:pat_param, $b:pat_param, $c:pat_param| $body:expr) => {
            each(|a: T, b: T, c: T| {
                let [$a, $b, $c]: [f64; 3] = [a.into(), b.into(), c.into()];
                T::nearest($body)
            })
        };
    }
    let is_double = size_of::<T>() == 8;
    let is_single = size_of::<T>() == 4;
    match *name {
        ["add"] => of!(|a, b, _| a + b),
        ["sub"] => of!(|a, b, _| a - b),
        ["mul"] => of!(|a, b, _| a * b),
        ["div"] => of!(|a, b, _| a / b),
        ["fma"] if is_double => of!(|a, b, c| a.mul_add(b, c)),
        ["fma"] => of!(|a, b, c| a * b + c),
        ["fma", "rm"] if is_single => of!(|a, b, c| f32_below(a * b + c)),
        ["add", "rz"] if is_single => of!(|a, b, _| f32_below((a + b).abs()).copysign(a + b)),
        ["neg"] => of!(|a, _, _| -a),
        ["abs"] => of!(|a, _, _| a.abs()),
        ["min"] => of!(|a, b, _| a.min(b)),
        ["max"] => of!(|a, b, _| a.max(b)),
        ["min", "NaN"] => of!(|a, b, _| if a.is_nan() || a < b { a } else { b }),
        ["max", "NaN"] => of!(|a, b, _| if a.is_nan() || a > b { a } else { b }),
        ["copysign"] => of!(|a, b, _| b.copysign(a)),
        ["rcp"] => of!(|a, _, _| a.recip()),
        ["sqrt"] => of!(|a, _, _| a.sqrt()),
        ["rsqrt"] => of!(|a, _, _| a.sqrt().recip()),
        ["ex2"] => of!(|a, _, _| a.exp2()),
        ["lg2"] => of!(|a, _, _| a.log2()),
        ["tanh"] => of!(|a, _, _| a.tanh()),
        _ => None,
    }
}

/// The greatest f32 that is not above `value`.
fn f32_below(value: f64) -> f64 {
    let nearest = value as f32;
    f64::from(if f64::from(nearest) > value { nearest.next_down() } else { nearest })
}

fn integer(name: &[&str], kind: &str) -> Option<Function> {
    with_integer!(kind, |T| match *name {
        ["add"] => each(|a: T, b: T, _: T| a.wrapping_add(b)),
        ["sub"] => each(|a: T, b: T, _: T| a.wrapping_sub(b)),
        ["mul", "lo"] => each(|a: T, b: T, _: T| a.wrapping_mul(b)),
        ["mad", "lo"] => each(|a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c)),
        ["mul", "wide"] => each(|a: T, b: T, _: T| a.bits().wrapping_mul(b.bits())),
        ["mad", "wide"] =>
            each(|a: T, b: T, c: u64| a.bits().wrapping_mul(b.bits()).wrapping_add(c)),
        ["mul", "hi"] =>
            each(|a: T, b: T, _: T| (i128::from(a).wrapping_mul(b.into()) >> T::BITS) as T),
        // Lanes that are switched off compute too, so dividing by zero cannot be a fault.
        ["div"] => each(|a: T, b: T, _: T| a.checked_div(b).unwrap_or(T::MAX)),
        ["rem"] => each(|a: T, b: T, _: T| a.checked_rem(b).unwrap_or(T::MAX)),
        ["neg"] => each(|a: T, _: T, _: T| a.wrapping_neg()),
        ["abs"] => each(|a: T, _: T, _: T| a.abs_diff(0)),
        ["min"] => each(|a: T, b: T, _: T| a.min(b)),
        ["max"] => each(|a: T, b: T, _: T| a.max(b)),
        ["and"] => each(|a: T, b: T, _: T| a & b),
        ["or"] => each(|a: T, b: T, _: T| a | b),
        ["xor"] => each(|a: T, b: T, _: T| a ^ b),
        ["not"] => each(|a: T, _: T, _: T| !a),
        ["shl"] => each(|a: T, by: u32, _: T| a.unbounded_shl(by)),
        ["shr"] => each(|a: T, by: u32, _: T| a.unbounded_shr(by)),
        ["clz"] => each(|a: T, _: T, _: T| a.leading_zeros()),
        ["popc"] => each(|a: T, _: T, _: T| a.count_ones()),
        ["brev"] => each(|a: T, _: T, _: T| a.reverse_bits()),
        _ => None,
    })
}

fn bit_field(name: &[&str], kind: &str) -> Option<Function> {
    let ones = |len: u8| !u64::MAX.unbounded_shl(len.into());
    match (name, kind) {
        (["bfe"], "u32" | "u64") => {
            let whole = ones(width_of(kind)? as u8);
            each(move |a: u64, start: u8, len: u8| {
                (a & whole).unbounded_shr(start.into()) & ones(len)
            })
        }
        (["bfi"], "b32" | "b64") => Some(Box::new(move |result, [field, base, start, len]| {
            for lane in 0..LANES {
                let start = u32::from(start[lane] as u8);
                let place = ones(len[lane] as u8).unbounded_shl(start);
                result[lane] = base[lane] & !place | field[lane].unbounded_shl(start) & place;
            }
        })),
        (["bfind", "shiftamt"], "u32") => {
            each(|a: u32, _: u8, _: u8| if a == 0 { u32::MAX } else { a.leading_zeros() })
        }
        (["prmt"], "b32") => each(|low: u32, high: u32, selectors: u32| {
            let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
            u32::from_le_bytes(std::array::from_fn(|position| {
                let selector = selectors >> (4 * position);
                let byte = bytes[selector as usize & 7];
                let spreads_sign = selector & 8 != 0;
                if spreads_sign { (byte as i8 >> 7) as u8 } else { byte }
            }))
        }),
        _ => None,
    }
}

/// Whether a relation holds for two values in this order. `None` is the order of a NaN.
fn relation_named(name: &str) -> Option<impl Fn(Option<Ordering>) -> bool + use<>> {
    let [if_less, if_equal, if_greater] = match name.strip_suffix('u').unwrap_or(name) {
        "eq" => [false, true, false],
        "ne" => [true, false, true],
        "lt" => [true, false, false],
        "le" => [true, true, false],
        "gt" => [false, false, true],
        "ge" => [false, true, true],
        "num" => [true; 3],
        "nan" => [false; 3],
        _ => return None,
    };
    let if_unordered = name.ends_with('u') || name == "nan";
    Some(move |order| match order {
        Some(Ordering::Less) => if_less,
        Some(Ordering::Equal) => if_equal,
        Some(Ordering::Greater) => if_greater,
        None => if_unordered,
    })
}

fn comparison(relation: &str, kind: &str) -> Option<Function> {
    fn of<T: Value + PartialOrd>(relation: &str) -> Option<Function> {
        let holds = relation_named(relation)?;
        each(move |a: T, b: T, _: u8| holds(a.partial_cmp(&b)))
    }
    with_float!(kind, |T| of::<T>(relation)).or_else(|| with_integer!(kind, |T| of::<T>(relation)))
}

fn conversion(modes: &[&str], to: &str, from: &str) -> Option<Function> {
    if let (Some(half), "f32", []) = (to.strip_suffix("x2"), from, modes) {
        return with_float!(half, |T| each(|high: f32, low: f32, _: u8| {
            T::nearest(high.into()).bits() << 16 | T::nearest(low.into()).bits()
        }));
    }
    let adjust: fn(f64) -> f64 = match modes {
        [] => |value| value,
        ["rni"] => f64::round_ties_even,
        ["rzi"] => f64::trunc,
        ["rmi"] => f64::floor,
        ["rpi"] => f64::ceil,
        ["sat"] => |value| if value.is_nan() { 0. } else { value.clamp(0., 1.) },
        _ => return None,
    };
    with_float!(from, |From| from_float::<From>(to, adjust)).or_else(|| {
        with_integer!(from, |From| from_integer::<From>(to)).filter(|_| modes.is_empty())
    })
}

fn from_float<From: Float>(to: &str, adjust: fn(f64) -> f64) -> Option<Function> {
    with_float!(to, |To| each(move |a: From, _: u8, _: u8| To::nearest(adjust(a.into())))).or_else(
        || with_integer!(to, |To| each(move |a: From, _: u8, _: u8| adjust(a.into()) as To)),
    )
}

fn from_integer<From: Value + Into<i128>>(to: &str) -> Option<Function> {
    with_float!(to, |To| each(|a: From, _: u8, _: u8| To::nearest(a.into() as f64)))
        .or_else(|| with_integer!(to, |To| each(|a: From, _: u8, _: u8| To::read(a.bits()))))
}

/// The new value of `atom.cas.b32`.
pub fn compare_and_swap() -> Option<Function> {
    each(|old: u32, expected: u32, new: u32| if old == expected { new } else { old })
}

/// The new value of `atom.inc.u32`.
pub fn increment_and_wrap() -> Option<Function> {
    each(|old: u32, limit: u32, _: u8| if old >= limit { 0 } else { old + 1 })
}
