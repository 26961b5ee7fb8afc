//! Products and sums in Einstein's notation.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use super::{matmul, mul, reshape, sum};
use crate::backend::device::moved;
use crate::ops::prelude::*;

/// `torch.einsum`, such as `einsum("bhqd,bhkd->bhqk", &[&q, &k])`, with `...` and axes of length 1 that broadcast. It multiplies
/// from left to right, so put first the operands whose product is small.
pub fn einsum(equation: &str, operands: &[&Tensor]) -> Result<Tensor> {
    let (terms, output) = parse(equation, operands).or_else(|why| {
        let shapes = Vec::from_iter(operands.iter().map(|operand| operand.dims()));
        bail!("einsum: {equation:?} does not fit {shapes:?}: {why}")
    })?;
    let needed_from = |first: usize| -> Vec<Label> {
        terms[first..].iter().flat_map(|term| &term.labels).chain(&output).copied().collect()
    };
    let mut product = terms[0].without_repeats()?.summed_but_for(&needed_from(1))?;
    for (term, next) in terms[1..].iter().zip(2..) {
        product = product.times(term.without_repeats()?, &needed_from(next))?;
    }
    product.tensor.permute(product.axes_of(&output))?.contiguous()
}

/// What an equation calls an axis. The order is that of an output that it does not spell out.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Label {
    /// One of those that `...` stands for, by its distance from their end as a negative number.
    Ellipsis(isize),
    Letter(char),
}

/// Or why the equation does not fit.
type Parsed<T> = std::result::Result<T, String>;

/// A tensor with a label for each axis.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

/// Those in a `text`, whose `...` stands for as many axes as `count_for` says, given the number of letters.
fn labels_in(text: &str, count_for: impl Fn(usize) -> usize) -> Parsed<Vec<Label>> {
    let letters = |text: &str| {
        let label = |letter: char| match letter.is_ascii_alphabetic() {
            true => Ok(Label::Letter(letter)),
            false => Err(format!("{letter:?} is not a letter")),
        };
        text.chars().map(label).collect::<Parsed<Vec<_>>>()
    };
    let Some((before, after)) = text.split_once("...") else { return letters(text) };
    let (before, after) = (letters(before)?, letters(after)?);
    let count = count_for(before.len() + after.len()) as isize;
    Ok(before.into_iter().chain((-count..0).map(Label::Ellipsis)).chain(after).collect())
}

/// The operands without the axes along which they broadcast, and the output's labels.
fn parse(equation: &str, operands: &[&Tensor]) -> Parsed<(Vec<Term>, Vec<Label>)> {
    let equation = equation.replace(' ', "");
    let (inputs, output) = equation
        .split_once("->")
        .map_or((&*equation, None), |(inputs, output)| (inputs, Some(output)));
    if inputs.split(',').count() != operands.len() {
        return Err(format!("it has {} operands", inputs.split(',').count()));
    }
    let (mut terms, mut lengths) = (Vec::new(), BTreeMap::new());
    for (text, &tensor) in inputs.split(',').zip(operands) {
        let labels = labels_in(text, |letters| tensor.rank().saturating_sub(letters))?;
        if labels.len() != tensor.rank() {
            return Err(format!("{text:?} is not of rank {}", tensor.rank()));
        }
        for (axis, (&label, &len)) in labels.iter().zip(tensor.dims()).enumerate() {
            let known = lengths.entry(label).or_insert(len);
            let is_repeated = labels[..axis].iter().position(|&own| own == label);
            let fits = len == *known || len == 1 || *known == 1;
            if !fits || is_repeated.is_some_and(|first| tensor.dims()[first] != len) {
                return Err(format!(
                    "axis {axis} of {text:?} has the length {len}, and another of its name {known}"
                ));
            }
            *known = if len == 1 { *known } else { len };
        }
        terms.push(Term { tensor: operand(tensor), labels });
    }

    let is_dots = |label: &&Label| matches!(label, Label::Ellipsis(_));
    let uses = |label: &Label| {
        terms.iter().flat_map(|term| &term.labels).filter(|&own| own == label).count()
    };
    let output = match output {
        Some(text) => labels_in(text, |_| lengths.keys().filter(is_dots).count())?,
        None => {
            lengths.keys().filter(|label| is_dots(label) || uses(label) == 1).copied().collect()
        }
    };
    if (0..output.len())
        .any(|axis| uses(&output[axis]) == 0 || output[..axis].contains(&output[axis]))
    {
        return Err("the output has a letter twice, or one that no operand has".into());
    }
    for Term { tensor, labels } in &mut terms {
        let axes = labels.iter().copied().zip(tensor.dims().iter().copied());
        let dims: Vec<usize>;
        (*labels, dims) = axes.filter(|(label, len)| lengths[label] == *len).unzip();
        if dims != tensor.dims() {
            *tensor = tensor.reshape(dims).map_err(|error| error.to_string())?;
        }
    }
    Ok((terms, output))
}

impl Term {
    fn axes_of(&self, labels: &[Label]) -> Vec<usize> {
        let axis_of = |label| self.labels.iter().position(|own| own == label).expect("it has them");
        labels.iter().map(axis_of).collect()
    }

    fn dims_of(&self, labels: &[Label]) -> Vec<usize> {
        self.axes_of(labels).into_iter().map(|axis| self.tensor.dims()[axis]).collect()
    }

    fn labels_where(&self, wanted: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(wanted).collect()
    }

    /// The diagonal of all axes that have one label.
    fn without_repeats(&self) -> Result<Self> {
        let (mut tensor, mut labels) = (self.tensor.clone(), self.labels.clone());
        for second in (0..labels.len()).rev() {
            let Some(first) = labels[..second].iter().position(|&own| own == labels[second]) else {
                continue;
            };
            let mut order = Vec::from_iter((0..labels.len()).filter(|&axis| axis != second));
            order.insert(first + 1, second);
            let len = tensor.dims()[first] as u32;
            let diagonal = Tensor::from_iter((0..len).map(|row| row * (len + 1)), &Device::Cpu)?;
            let squares = tensor.permute(order)?.flatten(first, first + 1)?.contiguous()?;
            tensor = squares.index_select(&moved(&diagonal, tensor.device())?, first)?;
            labels.remove(second);
        }
        Ok(Self { tensor, labels })
    }

    fn summed_but_for(mut self, needed: &[Label]) -> Result<Self> {
        for axis in (0..self.labels.len()).rev() {
            if !needed.contains(&self.labels[axis]) {
                self.tensor = sum(&self.tensor, axis)?;
                self.labels.remove(axis);
            }
        }
        Ok(self)
    }

    /// With one axis for each of the `groups`, which have all labels between them.
    fn grouped(&self, groups: [&[Label]; 3]) -> Result<Tensor> {
        let [batch, rows, cols] = groups.map(|group| self.dims_of(group).iter().product::<usize>());
        let ordered = self.tensor.permute(self.axes_of(&groups.concat()))?;
        // A product reads a transposed matrix where it lies.
        let transposed =
            self.tensor.permute(self.axes_of(&[groups[0], groups[2], groups[1]].concat()))?;
        if transposed.is_contiguous() && !ordered.is_contiguous() {
            return transposed.reshape((batch, cols, rows))?.t();
        }
        ordered.reshape((batch, rows, cols))
    }

    /// The product, summed over all labels but those that are still `needed`.
    fn times(self, other: Self, needed: &[Label]) -> Result<Self> {
        let other = other.summed_but_for(&[needed, &self.labels].concat())?;
        let is_shared = |label: &Label| self.labels.contains(label) && other.labels.contains(label);
        let batch = self.labels_where(|label| is_shared(label) && needed.contains(label));
        let summed = self.labels_where(|label| is_shared(label) && !needed.contains(label));
        let [rows, cols] = [&self, &other].map(|term| term.labels_where(|label| !is_shared(label)));
        let (left, right) =
            (self.grouped([&batch, &rows, &summed])?, other.grouped([&batch, &summed, &cols])?);
        let product = if summed.is_empty() { mul(&left, &right) } else { matmul(&left, &right) }?;
        let dims = [self.dims_of(&batch), self.dims_of(&rows), other.dims_of(&cols)].concat();
        Ok(Self { tensor: reshape(&product, dims)?, labels: [batch, rows, cols].concat() })
    }
}
