//! Running a program in a folder of its own.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use candle_lightning::candle::{DType, Device, safetensors};
use candle_lightning::checkpoint::Checkpoint;
use serde_json::Value;
use walkdir::WalkDir;

pub const FASHION_MNIST: &str = env!("CARGO_BIN_EXE_fashion-mnist");
/// A small model on a little of the built-in sample.
pub const SMALL: &str =
    "--data.sample --model.channels=4 --trainer.limit_val_batches=2 --trainer.threads=2";

/// A run that takes longer than this hangs.
const DEADLINE: Duration = Duration::from_secs(300);

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With six pictures in each of two classes.
    pub fn with_pictures() -> Self {
        let folder = Self::new();
        for number in 0..12 {
            let path = folder.path(&picture_name(number));
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            image::RgbImage::from_pixel(40, 30, image::Rgb([20 * number, 19 * number, 9]))
                .save(path)
                .unwrap();
        }
        folder
    }

    pub fn copy(&self) -> Self {
        let twin = Self::new();
        copy(self.0.path(), twin.0.path());
        twin
    }

    /// The paths of all files and folders in it, in order.
    pub fn names(&self) -> Vec<String> {
        let entries = WalkDir::new(self.0.path()).sort_by_file_name().into_iter();
        let name = |path: &Path| path.strip_prefix(self.0.path()).unwrap().display().to_string();
        entries.map(|entry| name(entry.unwrap().path())).collect()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(self.0.path());
        command.env("XDG_CACHE_HOME", self.path("cache")).env("NO_PROXY", "*").env("no_proxy", "*");
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("HF_"))
        {
            command.env_remove(name);
        }
        // A folder that is missing passes for a hub id. Nothing can listen on port 0.
        command.env("HF_ENDPOINT", "http://127.0.0.1:0");
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn start(&self, arguments: &str) -> Running {
        Running::start(&mut self.command(FASHION_MNIST, arguments))
    }

    /// Runs `fashion-mnist`; see [`Running::expect`].
    #[track_caller]
    pub fn run(&self, arguments: &str, status: i32, parts: &[&str]) -> String {
        self.run_program(FASHION_MNIST, arguments, status, parts)
    }

    #[track_caller]
    pub fn run_program(
        &self,
        program: &str,
        arguments: &str,
        status: i32,
        parts: &[&str],
    ) -> String {
        Running::start(&mut self.command(program, arguments)).expect(status, parts)
    }

    /// The first run's checkpoints, from the oldest to the newest.
    pub fn checkpoints(&self) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(self.path("lightning_logs/version_0/checkpoints"));
        let paths = entries.into_iter().flatten().flatten().map(|entry| entry.path());
        let step = |path: &PathBuf| {
            path.file_stem()?
                .to_str()?
                .split_once("step=")?
                .1
                .split('-')
                .next()?
                .parse::<usize>()
                .ok()
        };
        let mut paths: Vec<_> = paths.filter(|path| step(path).is_some()).collect();
        paths.sort_by_key(step);
        paths
    }

    pub fn newest(&self) -> Checkpoint {
        Checkpoint::read(self.checkpoints().last().unwrap()).unwrap()
    }

    /// The bits of the newest checkpoint's weights, optimizer state and metrics.
    pub fn state(&self) -> BTreeMap<String, Vec<u64>> {
        let newest = self.newest();
        let tensors = newest.tensors().iter().map(|(name, tensor)| {
            let values = tensor.flatten_all().and_then(|flat| flat.to_dtype(DType::F64)?.to_vec1());
            (name.clone(), values.unwrap().into_iter().map(f64::to_bits).collect())
        });
        tensors
            .chain(
                newest.metrics().iter().map(|(name, value)| (name.into(), vec![value.to_bits()])),
            )
            .collect()
    }

    /// ‖this - expected‖ / ‖expected - start‖ over the parameters exported as `weights`.
    pub fn drift(&self, expected: &Self, start: &Self) -> f32 {
        let parameters = |folder: &Self| -> Vec<f32> {
            let tensors: BTreeMap<_, _> = safetensors::load(folder.path("weights"), &Device::Cpu)
                .unwrap()
                .into_iter()
                .collect();
            let parameters = tensors.iter().filter(|(name, _)| !name.contains("running"));
            parameters
                .flat_map(|(_, tensor)| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap())
                .collect()
        };
        let distance = |from| {
            parameters(from)
                .iter()
                .zip(parameters(expected))
                .map(|(a, b)| (a - b).powi(2))
                .sum::<f32>()
                .sqrt()
        };
        distance(self) / distance(start)
    }

    /// The steps and cells of one column of the first run's `metrics.csv`.
    pub fn column(&self, name: &str) -> Vec<(String, String)> {
        let text = self.read("lightning_logs/version_0/metrics.csv");
        let rows: Vec<Vec<_>> = text.lines().map(|line| line.split(',').collect()).collect();
        let at = rows[0].iter().position(|column| *column == name).unwrap();
        rows[1..]
            .iter()
            .filter(|row| !row[at].is_empty())
            .map(|row| (row[1].into(), row[at].into()))
            .collect()
    }
}

pub fn copy(from: &Path, to: &Path) {
    for entry in WalkDir::new(from) {
        let path = entry.unwrap().into_path();
        let twin = to.join(path.strip_prefix(from).unwrap());
        if path.is_dir() {
            std::fs::create_dir_all(twin).unwrap();
        } else {
            std::fs::copy(path, twin).unwrap();
        }
    }
}

/// A process that is killed when this is dropped, so that a failing test leaves none behind.
pub struct Running(Option<Child>);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(Some(command.spawn().unwrap()))
    }

    pub fn id(&self) -> u32 {
        self.0.as_ref().unwrap().id()
    }

    pub fn status(self) -> Option<i32> {
        self.output().status.code()
    }

    /// Waits for its end, but not for ever.
    #[track_caller]
    pub fn output(mut self) -> Output {
        fn drain(pipe: Option<impl Read + Send + 'static>) -> std::thread::JoinHandle<Vec<u8>> {
            std::thread::spawn(|| {
                let mut bytes = Vec::new();
                if let Some(mut pipe) = pipe {
                    pipe.read_to_end(&mut bytes).unwrap();
                }
                bytes
            })
        }
        let child = self.0.as_mut().unwrap();
        drop(child.stdin.take());
        let (stdout, stderr) = (drain(child.stdout.take()), drain(child.stderr.take()));
        let start = Instant::now();
        let status = loop {
            if let Some(status) = child.try_wait().unwrap() {
                break status;
            }
            assert!(start.elapsed() < DEADLINE, "the program has not ended after {DEADLINE:?}");
            std::thread::sleep(Duration::from_millis(2));
        };
        Output { status, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() }
    }

    /// Checks the exit status and that each of `parts` was printed. Returns standard output.
    #[track_caller]
    pub fn expect(self, expected: i32, parts: &[&str]) -> String {
        let Output { status, stdout, stderr } = self.output();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let is_printed = |part: &&str| stdout.contains(part) || stderr.contains(part);
        assert!(
            status.code() == Some(expected) && parts.iter().all(is_printed),
            "expected status {expected} and {parts:?}, got {status}:\n{stdout}\n{stderr}"
        );
        stdout
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }
}

/// Five updates end the same with and without a stop after the third. Returns the stopped run's folder.
#[track_caller]
pub fn assert_resumes(
    folder: impl Fn() -> Folder,
    program: &str,
    arguments: &str,
    parts: &[&str],
) -> Folder {
    let (unbroken, stopped) = (folder(), folder());
    let until = |step| {
        format!("{arguments} --resume=last --scheduler.total_steps=5 --trainer.max_steps={step}")
    };
    unbroken.run_program(program, &until(5), 0, parts);
    stopped.run_program(program, &until(3), 0, &[]);
    stopped.run_program(program, &until(5), 0, &["Resuming"]);
    assert!(
        stopped.state() == unbroken.state()
            && stopped.newest().metrics().get("train_loss").is_some()
    );
    stopped
}

pub fn picture_name(number: u8) -> String {
    format!("pictures/{}/{number}.png", ["dark", "light"][usize::from(number / 6)])
}

/// Starts a server on the loopback interface, and returns its address. From a request's path and
/// headers, `answer` gives the status with any headers, and the body. An empty status hangs up.
pub fn serve(answer: impl Fn(&str, &str) -> (String, Vec<u8>) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request: Vec<_> = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let (status, body) =
                answer(request[0].split(' ').nth(1).unwrap(), &request[1..].join("\n"));
            if status.is_empty() {
                continue;
            }
            // With `Connection: close`, a body needs no length.
            let length = if status.contains("Content-Length") || status.contains("Connection") {
                String::new()
            } else {
                format!("Content-Length: {}\r\n", body.len())
            };
            let head = format!("HTTP/1.1 {status}\r\n{length}Connection: close\r\n\r\n");
            // A client may hang up early: ureq does once it has read where a redirect leads.
            let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    address
}
