//! Tells the crate how it is being optimised, which nothing else can, and compiles its CUDA kernels.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=OPT_LEVEL={}", std::env::var("OPT_LEVEL").unwrap_or_default());
    #[cfg(feature = "cuda")]
    kernels::compile();
}

#[cfg(feature = "cuda")]
mod kernels {
    use std::path::{Path, PathBuf};
    use std::process::Command;

    use cudaforge::{CudaToolkit, detect_compute_cap};

    /// The headers that any source may include by their bare names.
    const HEADERS: &str = "src/backend/cuda/include";

    /// Candle's name for a type of activations, and the macros that make the kernels use it.
    const ELEMENTS: [(&str, &[&str]); 3] = [
        ("f32", &["-DELEMENT=float"]),
        ("f16", &["-DELEMENT=__half", "-DMMA_TYPE=f16"]),
        ("bf16", &["-DELEMENT=__nv_bfloat16", "-DMMA_TYPE=bf16"]),
    ];

    /// Makes `NAME_TYPE.ptx` of each `NAME.cu` in the crate, with the nvcc and for the GPU that Candle's build finds.
    pub fn compile() {
        println!("cargo::rerun-if-changed=src");
        println!("cargo::rerun-if-env-changed=CUDA_COMPUTE_CAP");
        let nvcc = CudaToolkit::detect().expect("the cuda feature needs nvcc").nvcc_path;
        let capability = detect_compute_cap().expect("without a GPU, set CUDA_COMPUTE_CAP").base();
        let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
        let compile = |source: &Path, element: &str, macros: &[&str]| {
            let name = source.file_stem().expect("it is a file").display();
            let status = Command::new(&nvcc)
                .args(["--ptx", "-O3", "-std=c++17", &format!("-arch=sm_{capability}")])
                .args(std::env::var("NVCC_CCBIN").map(|compiler| format!("-ccbin={compiler}")))
                .args(macros)
                .args(["-I", HEADERS])
                .arg(source)
                .arg("-o")
                .arg(out.join(format!("{name}_{element}.ptx")))
                .status();
            assert!(status.expect("nvcc runs").success(), "nvcc cannot compile {source:?}");
        };
        let sources = sources();
        std::thread::scope(|scope| {
            for (element, macros) in ELEMENTS {
                let sources = &sources;
                scope.spawn(move || sources.iter().for_each(|path| compile(path, element, macros)));
            }
        });
    }

    fn sources() -> Vec<PathBuf> {
        let mut sources: Vec<PathBuf> = Vec::new();
        for entry in walkdir::WalkDir::new("src") {
            let path = entry.expect("the sources can be listed").into_path();
            if path.extension().is_some_and(|suffix| suffix == "cu") {
                let is_new = sources.iter().all(|other| other.file_name() != path.file_name());
                assert!(is_new, "another .cu file has the name of {path:?}; rename one");
                sources.push(path);
            }
        }
        sources
    }
}
