//! cuRAND's distributions. The numbers are not those of a device.

use std::f64::consts::TAU;

use super::Out;
use crate::machine::machine;
use crate::memory::Access;

#[derive(Default)]
struct Generator {
    stream: usize,
    state: u64,
}

impl Generator {
    /// In (0, 1], from the high bits of Knuth's linear congruential generator.
    fn uniform(&mut self) -> f64 {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((self.state >> 40) + 1) as f64 / f64::from(1 << 24)
    }

    fn normal(&mut self) -> f64 {
        (-2. * self.uniform().ln()).sqrt() * (TAU * self.uniform()).cos()
    }

    fn fill<const N: usize>(
        &mut self,
        address: u64,
        len: usize,
        draw: impl Fn(&mut Self) -> [u8; N],
    ) {
        let mut machine = machine();
        let operation = machine.launch(self.stream, "random numbers");
        machine.note("random numbers", "");
        let bytes = machine.memory.bytes(address, len * N, Access::Write, &operation);
        bytes.as_chunks_mut().0.fill_with(|| draw(self));
    }
}

export! {
    fn curandCreateGenerator(generator: Out<Box<Generator>>, _kind: i32) {
        generator.write(Box::default());
    }

    fn curandDestroyGenerator(generator: Box<Generator>) {
        drop(generator);
    }

    fn curandSetStream(generator: &mut Generator, stream: usize) {
        generator.stream = stream;
    }

    fn curandSetPseudoRandomGeneratorSeed(generator: &mut Generator, seed: u64) {
        generator.state = seed;
    }

    fn curandGenerateUniform(generator: &mut Generator, address: u64, len: usize) {
        generator.fill(address, len, |own| (own.uniform() as f32).to_le_bytes());
    }

    fn curandGenerateUniformDouble(generator: &mut Generator, address: u64, len: usize) {
        generator.fill(address, len, |own| own.uniform().to_le_bytes());
    }

    fn curandGenerateNormal(generator: &mut Generator, address: u64, len: usize, mean: f32, std: f32) {
        generator.fill(address, len, |own| (mean + std * own.normal() as f32).to_le_bytes());
    }

    fn curandGenerateNormalDouble(
        generator: &mut Generator,
        address: u64,
        len: usize,
        mean: f64,
        std: f64,
    ) {
        generator.fill(address, len, |own| (mean + std * own.normal()).to_le_bytes());
    }
}
