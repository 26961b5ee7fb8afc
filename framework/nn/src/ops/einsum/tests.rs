use crate::tests::prelude::*;

#[test]
fn an_equation_that_does_not_fit_is_refused_with_the_reason() -> Result<()> {
    let x = Tensor::zeros((2, 3), DType::F32, &Device::Cpu)?;
    for (equation, reason) in [
        ("ij", "it has 1 operands"),
        ("ijk,ij", "not of rank 2"),
        ("ij,jk", "has the length 2, and another of its name 3"),
        ("ii,jk", "has the length 3"),
        ("i1,ij", "'1' is not a letter"),
        ("ij,ij->k", "no operand has"),
        ("ij,ij->ii", "a letter twice"),
    ] {
        let message = ops::einsum(equation, &[&x, &x]).unwrap_err().to_string();
        assert!(message.contains(reason), "{equation}: {message}");
    }
    Ok(())
}
