//! cuBLAS's batched products. Matrices are in column-major order.

use half::{bf16, f16};

use super::Out;
use crate::machine::machine;
use crate::memory::{Access, Memory};
use crate::order::Operation;

// `cudaDataType_t`.
const F32: i32 = 0;
const F64: i32 = 1;
const F16: i32 = 2;
const BF16: i32 = 14;

// `cublasComputeType_t`.
const COMPUTE_F32: i32 = 68;
const COMPUTE_F64: i32 = 70;
const COMPUTE_TF32: i32 = 77;

// `cublasMath_t`.
const DISALLOW_REDUCED_PRECISION_REDUCTION: i32 = 16;

struct Handle {
    stream: usize,
    math_mode: i32,
}

/// A batch of matrices of `rows` and `cols`, after any transposition.
struct Matrices {
    address: u64,
    kind: i32,
    rows: usize,
    cols: usize,
    is_transposed: bool,
    leading: usize,
    batch_stride: i64,
}

impl Matrices {
    fn element_bytes(&self) -> usize {
        match self.kind {
            F64 => 8,
            F32 => 4,
            _ => 2,
        }
    }

    /// Whether it meets the manual's conditions for the fastest use of the tensor cores.
    fn is_aligned(&self, batch: i32) -> bool {
        let contiguous = if self.is_transposed { self.cols } else { self.rows };
        let between = if batch > 1 { self.batch_stride as usize } else { 0 };
        let distances =
            [contiguous, self.leading, between].map(|elements| elements * self.element_bytes());
        self.address.is_multiple_of(16) && distances.iter().all(|bytes| bytes.is_multiple_of(16))
    }

    /// Shows `visit` the bytes of each element of one matrix, column by column.
    fn for_each(
        &self,
        index: i32,
        access: Access,
        memory: &mut Memory,
        by: &Operation,
        mut visit: impl FnMut(&mut [u8]),
    ) {
        let size = self.element_bytes();
        let Self { rows, cols, leading, is_transposed, .. } = *self;
        if leading < if is_transposed { cols } else { rows }.max(1) {
            fault!(
                "a product has a leading dimension of {leading} for a matrix of {rows} by {cols}"
            )
        }
        if !self.address.is_multiple_of(size as u64) {
            fault!("a product has a misaligned matrix")
        }
        if rows == 0 || cols == 0 {
            return;
        }
        let [down, across] = if is_transposed { [leading, 1] } else { [1, leading] };
        let span = (rows - 1) * down + (cols - 1) * across + 1;
        let skipped = i64::from(index) * self.batch_stride * size as i64;
        let bytes =
            memory.bytes(self.address.wrapping_add_signed(skipped), span * size, access, by);
        for col in 0..cols {
            for row in 0..rows {
                visit(&mut bytes[(row * down + col * across) * size..][..size]);
            }
        }
    }

    fn read(&self, index: i32, compute: i32, memory: &mut Memory, by: &Operation) -> Vec<f64> {
        let mut values = Vec::with_capacity(self.rows * self.cols);
        self.for_each(index, Access::Read, memory, by, |bytes| {
            let value = decode(self.kind, bytes);
            values.push(if compute == COMPUTE_TF32 { to_tf32(value) } else { value });
        });
        values
    }
}

fn decode(kind: i32, bytes: &[u8]) -> f64 {
    const SIZE: &str = "the bytes are one element";
    match kind {
        F32 => f32::from_le_bytes(bytes.try_into().expect(SIZE)).into(),
        F64 => f64::from_le_bytes(bytes.try_into().expect(SIZE)),
        F16 => f16::from_le_bytes(bytes.try_into().expect(SIZE)).into(),
        _ => bf16::from_le_bytes(bytes.try_into().expect(SIZE)).into(),
    }
}

fn encode(kind: i32, value: f64, bytes: &mut [u8]) {
    match kind {
        F32 => bytes.copy_from_slice(&(value as f32).to_le_bytes()),
        F64 => bytes.copy_from_slice(&value.to_le_bytes()),
        F16 => bytes.copy_from_slice(&f16::from_f32(value as f32).to_le_bytes()),
        _ => bytes.copy_from_slice(&bf16::from_f32(value as f32).to_le_bytes()),
    }
}

/// Rounds to ten bits of mantissa.
fn to_tf32(value: f64) -> f64 {
    f32::from_bits((value as f32).to_bits().saturating_add(1 << 12) & !0x1fff).into()
}

/// C = alpha · A · B + beta · C. The sums are in f64, which is more exact than a device is.
struct Product {
    a: Matrices,
    b: Matrices,
    c: Matrices,
    alpha: f64,
    beta: f64,
    batch: i32,
    compute: i32,
}

impl Product {
    fn run(&self, handle: &Handle) {
        let Self { a, b, c, alpha, beta, compute, .. } = self;
        let is_known = a.kind == b.kind
            && matches!(
                (*compute, a.kind, c.kind),
                (COMPUTE_F32 | COMPUTE_TF32, F32, F32)
                    | (COMPUTE_F32, F16, F16 | F32)
                    | (COMPUTE_F32, BF16, BF16 | F32)
                    | (COMPUTE_F64, F64, F64)
            );
        if !is_known {
            fault!("compute type {compute} of {} and {} into {} is unknown", a.kind, b.kind, c.kind)
        }
        if c.element_bytes() == 2 && handle.math_mode & DISALLOW_REDUCED_PRECISION_REDUCTION == 0 {
            fault!("a product may sum in 16 bits, which its handle's math mode does not forbid")
        }
        let mut machine = machine();
        let operation = machine.launch(handle.stream, "a product");
        let is_aligned = [a, b, c].iter().all(|matrices| matrices.is_aligned(self.batch));
        let sizes = format!("{} of {}x{}x{}", self.batch, a.rows, a.cols, b.cols);
        machine.note(
            "a product",
            &format!("{sizes} bits={} aligned={is_aligned}", 8 * a.element_bytes()),
        );
        if machine.is_dry_run {
            return;
        }
        let memory = &mut machine.memory;
        for index in 0..self.batch {
            let left = a.read(index, *compute, memory, &operation);
            let right = b.read(index, *compute, memory, &operation);
            let mut sums = multiply(&left, &right, c.rows, c.cols).into_iter();
            c.for_each(index, Access::Write, memory, &operation, |bytes| {
                // With a beta of zero, C need not hold numbers.
                let kept = if *beta == 0. { 0. } else { beta * decode(c.kind, bytes) };
                encode(c.kind, alpha * sums.next().expect("one for each element") + kept, bytes);
            });
        }
    }
}

fn multiply(left: &[f64], right: &[f64], rows: usize, cols: usize) -> Vec<f64> {
    let mut product = vec![0.; rows * cols];
    if left.is_empty() || right.is_empty() {
        return product;
    }
    for (sums, factors) in product.chunks_mut(rows).zip(right.chunks(right.len() / cols)) {
        for (column, factor) in left.chunks(rows).zip(factors) {
            for (sum, value) in sums.iter_mut().zip(column) {
                *sum += value * factor;
            }
        }
    }
    product
}

export! {
    fn cublasCreate_v2(handle: Out<Box<Handle>>) {
        handle.write(Box::new(Handle { stream: 0, math_mode: 0 }));
    }

    fn cublasDestroy_v2(handle: Box<Handle>) {
        drop(handle);
    }

    fn cublasSetStream_v2(handle: &mut Handle, stream: usize) {
        handle.stream = stream;
    }

    fn cublasSetMathMode(handle: &mut Handle, mode: i32) {
        handle.math_mode = mode;
    }

    fn cublasGemmStridedBatchedEx(
        handle: &Handle,
        transposes_a: i32,
        transposes_b: i32,
        m: u32,
        n: u32,
        k: u32,
        alpha: *const u8,
        a: u64,
        a_kind: i32,
        a_leading: u32,
        a_stride: i64,
        b: u64,
        b_kind: i32,
        b_leading: u32,
        b_stride: i64,
        beta: *const u8,
        c: u64,
        c_kind: i32,
        c_leading: u32,
        c_stride: i64,
        batch: i32,
        compute: i32,
        _algorithm: i32,
    ) {
        // SAFETY: the factors are on the host, in the type of the sums.
        let factor = |at: *const u8| unsafe {
            if compute == COMPUTE_F64 { *at.cast::<f64>() } else { f64::from(*at.cast::<f32>()) }
        };
        let matrices = |address, kind, [rows, cols]: [u32; 2], transposes, leading, batch_stride| {
            Matrices {
                address,
                kind,
                rows: rows as usize,
                cols: cols as usize,
                is_transposed: transposes != 0,
                leading: leading as usize,
                batch_stride,
            }
        };
        let product = Product {
            a: matrices(a, a_kind, [m, k], transposes_a, a_leading, a_stride),
            b: matrices(b, b_kind, [k, n], transposes_b, b_leading, b_stride),
            c: matrices(c, c_kind, [m, n], 0, c_leading, c_stride),
            alpha: factor(alpha),
            beta: factor(beta),
            batch,
            compute,
        };
        product.run(handle);
    }

    fn cublasDgemmStridedBatched(
        handle: &Handle,
        transposes_a: i32,
        transposes_b: i32,
        m: u32,
        n: u32,
        k: u32,
        alpha: *const u8,
        a: u64,
        a_leading: u32,
        a_stride: i64,
        b: u64,
        b_leading: u32,
        b_stride: i64,
        beta: *const u8,
        c: u64,
        c_leading: u32,
        c_stride: i64,
        batch: i32,
    ) {
        // SAFETY: the arguments are the caller's.
        unsafe {
            cublasGemmStridedBatchedEx(
                handle, transposes_a, transposes_b, m, n, k, alpha, a, F64, a_leading, a_stride, b,
                F64, b_leading, b_stride, beta, c, F64, c_leading, c_stride, batch, COMPUTE_F64, 0,
            )
        };
    }
}
