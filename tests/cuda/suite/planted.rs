//! The stand-in catches a planted bug of each kind, and lets the same code pass without it.

#![allow(unsafe_code, reason = "it misuses the driver on purpose")]

use std::sync::Arc;

use candle_lightning::candle::cuda::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, LaunchConfig, PushKernelArg, result,
};

use crate::gpu::{apart, gpu, needs_stand_in, stderr_of_success};

/// Reverses 64 numbers in place through shared memory, reading them from `skew` bytes further on.
const REVERSE: &str = "
.version 8.0
.target sm_80
.address_size 64
.visible .entry reverse(.param .u64 values, .param .u64 skew)
{
    .reg .b32 %r<8>;
    .reg .b64 %rd<8>;
    .shared .align 4 .b8 passed[256];
    ld.param.u64 %rd1, [values];
    ld.param.u64 %rd2, [skew];
    mov.u32 %r1, %tid.x;
    mul.wide.u32 %rd3, %r1, 4;
    add.s64 %rd4, %rd1, %rd3;
    add.s64 %rd5, %rd4, %rd2;
    ld.global.u32 %r2, [%rd5];
    mov.u32 %r3, passed;
    mad.lo.s32 %r4, %r1, 4, %r3;
    st.shared.u32 [%r4], %r2;
    bar.sync 0;
    mad.lo.s32 %r5, %r1, -4, %r3;
    ld.shared.u32 %r6, [%r5+252];
    st.global.u32 [%rd4], %r6;
    ret;
}
";

/// A stream that cudarc does not order against others.
fn new_stream(device: usize) -> Arc<CudaStream> {
    let context = CudaContext::new(device).unwrap();
    // SAFETY: the tests order their streams themselves, or mean not to.
    unsafe { context.disable_event_tracking() };
    context.new_stream().unwrap()
}

fn numbers(stream: &Arc<CudaStream>) -> CudaSlice<u32> {
    stream.clone_htod(&(0..64).collect::<Vec<_>>()).unwrap()
}

fn reverse(stream: &Arc<CudaStream>, ptx: &str, values: &CudaSlice<u32>, skew: u64) {
    let module = stream.context().load_module(ptx.into()).unwrap();
    let function = module.load_function("reverse").unwrap();
    let block = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (64, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: only the stand-in runs it, which checks every access.
    unsafe { stream.launch_builder(&function).arg(values).arg(&skew).launch(block) }.unwrap();
}

/// `job` is told whether to have its bug, and must then end with this `message`.
fn assert_caught(message: &str, job: impl Fn(bool)) {
    if !needs_stand_in() {
        return;
    }
    if let Some(sound) = apart("sound", &[], || job(false)) {
        stderr_of_success(&sound);
    }
    if let Some(faulty) = apart("faulty", &[], || job(true)) {
        let stderr = String::from_utf8_lossy(&faulty.stderr);
        assert!(faulty.status.code() == Some(70) && stderr.contains(message), "{stderr}");
    }
}

fn assert_kernel_caught(message: &str, faulty_ptx: &str, faulty_skew: u64) {
    assert_caught(message, |has_bug| {
        let stream = new_stream(0);
        let values = numbers(&stream);
        let (ptx, skew) = if has_bug { (faulty_ptx, faulty_skew) } else { (REVERSE, 0) };
        reverse(&stream, ptx, &values, skew);
        assert_eq!(stream.clone_dtoh(&values).unwrap(), (0..64).rev().collect::<Vec<_>>());
    });
}

#[test]
fn an_access_out_of_bounds() {
    let _gpu = gpu();
    assert_kernel_caught("reverse is out of bounds: 4 bytes at 256 of 256", REVERSE, 4);
}

#[test]
fn an_access_beyond_shared_memory() {
    let _gpu = gpu();
    assert_kernel_caught("out of bounds of its own memory", &REVERSE.replace("+252", "+256"), 0);
}

#[test]
fn a_misaligned_access() {
    let _gpu = gpu();
    assert_kernel_caught("misaligned access: 4 bytes at 2", REVERSE, 2);
}

#[test]
fn a_missing_barrier() {
    let _gpu = gpu();
    assert_kernel_caught("missing barrier", &REVERSE.replace("bar.sync 0;", ""), 0);
}

#[test]
fn an_unknown_instruction() {
    let _gpu = gpu();
    let ptx = REVERSE.replace("bar.sync 0;", "nanosleep.u32 5;");
    assert_kernel_caught("`nanosleep.u32 5` is unknown", &ptx, 0);
}

#[test]
fn memory_of_another_device() {
    let _gpu = gpu();
    assert_caught("uses memory of another device", |has_bug| {
        let owner = new_stream(0);
        let values = numbers(&owner);
        owner.synchronize().unwrap();
        let user = new_stream(usize::from(has_bug));
        reverse(&user, REVERSE, &values, 0);
        user.synchronize().unwrap();
    });
}

#[test]
fn a_stream_that_is_not_ordered_after_the_writer() {
    let _gpu = gpu();
    assert_caught("not ordered after its writer", |has_bug| {
        let writer = new_stream(0);
        let reader = new_stream(0);
        let values = numbers(&writer);
        if !has_bug {
            reader.join(&writer).unwrap();
        }
        reader.clone_dtoh(&values).unwrap();
    });
}

/// cudarc's copy between devices leaves this to its caller, and Candle's `to_device` does not do it.
#[test]
fn a_release_that_is_not_ordered_after_a_reader() {
    let _gpu = gpu();
    assert_caught("not ordered after its reader", |has_bug| {
        let source = new_stream(0);
        let target = new_stream(1);
        let values = numbers(&source);
        let _copy = target.clone_dtod(&values).unwrap();
        if !has_bug {
            source.wait(&target.record_event(None).unwrap()).unwrap();
        }
        drop(values);
    });
}

#[test]
fn a_pinned_buffer_that_is_filled_again_too_soon() {
    let _gpu = gpu();
    assert_caught("its last upload may be under way", |has_bug| {
        let stream = new_stream(0);
        let values = numbers(&stream);
        let (address, _) = values.device_ptr(&stream);
        // SAFETY: the stand-in fills the four bytes, and they are never freed.
        let pinned = unsafe {
            std::slice::from_raw_parts(result::malloc_host(4, 0).unwrap().cast::<u8>(), 4)
        };
        for _ in 0..2 {
            // SAFETY: the buffer on the device is longer.
            unsafe { result::memcpy_htod_async(address, pinned, stream.cu_stream()) }.unwrap();
            if !has_bug {
                stream.synchronize().unwrap();
            }
        }
    });
}

#[test]
fn fresh_memory_is_poisoned() {
    let _gpu = gpu();
    if needs_stand_in() {
        let stream = new_stream(0);
        // SAFETY: any bits are a float.
        let fresh = unsafe { stream.alloc::<f32>(9) }.unwrap();
        assert!(stream.clone_dtoh(&fresh).unwrap().iter().all(|value| value.is_nan()));
    }
}
