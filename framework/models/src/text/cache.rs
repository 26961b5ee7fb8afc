//! Keeping a corpus from one start to the next.
//!
//! A file has a line of JSON, a line with its checksum, and then each sample's length and tokens.

use std::fs::{self, File};
use std::hash::{Hash, Hasher};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use candle_lightning::data::{Dataset, FileSet};
use candle_lightning::{Error, Result, console, files};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::reading::Findings;
use super::{Corpus, Formatter, Inputs, Reading};

/// Smaller files are tokenized in about the time that it takes to start.
const MIN_BYTES: u64 = 1 << 20;
/// Those that were used longest ago are removed.
const MAX_CORPORA: usize = 8;
const EXTENSION: &str = "corpus";

/// A folder of corpora.
#[derive(Debug)]
pub(crate) struct Cache {
    pub dir: PathBuf,
    /// Of all that decides what the formatter makes of a row.
    pub formatter_hash: u64,
}

#[derive(Serialize, Deserialize)]
struct Header<F> {
    findings: F,
    samples: usize,
    fingerprint: u64,
}

impl Cache {
    /// [`Reading::read`], unless this build of the program has read the same bytes in the same way before.
    pub fn read(
        &self,
        reading: &Reading,
        files: &FileSet,
        formatter: &Formatter,
    ) -> Result<(Corpus, Inputs)> {
        let Some(path) = self.path_for(reading, &files.paths()?)? else {
            return reading.read(files, formatter);
        };
        let (corpus, findings) = match load(&path) {
            Some(kept) => {
                console::info(format_args!(
                    "The tokens of {:?} are read from {path:?}.",
                    files.name()
                ));
                kept
            }
            None => {
                let (corpus, findings) = reading.tokenize(files, formatter)?;
                if let Err(error) = self.store(&path, &corpus, &findings) {
                    console::warn(format_args!(
                        "{error}; the next start will tokenize the data again"
                    ));
                }
                (corpus, findings)
            }
        };
        reading.accept(corpus, findings, formatter)
    }

    /// `None` for what is not worth keeping, or cannot be read twice.
    fn path_for(&self, reading: &Reading, paths: &[PathBuf]) -> Result<Option<PathBuf>> {
        let size_of =
            |path| fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|found| found.len());
        let bytes: Option<u64> = paths.iter().map(size_of).sum();
        let Some(program) = files::program_version().filter(|_| bytes >= Some(MIN_BYTES)) else {
            return Ok(None);
        };
        let mut key = Xxh3::new();
        (program, self.formatter_hash, serde_json::to_string(reading).map_err(Error::other)?)
            .hash(&mut key);
        for path in paths {
            // A file's name can decide how it is read, and warnings have it.
            path.hash(&mut key);
            let len = File::open(path).and_then(|mut file| io::copy(&mut file, &mut key));
            len.map_err(Error::io("read", path))?.hash(&mut key);
        }
        Ok(Some(self.dir.join(format!("{:016x}.{EXTENSION}", key.finish()))))
    }

    fn store(&self, path: &Path, corpus: &Corpus, findings: &Findings) -> Result<()> {
        let header = Header { findings, samples: corpus.len(), fingerprint: corpus.fingerprint() };
        let json = serde_json::to_string(&header).map_err(Error::other)? + "\n";
        files::write_atomically(path, |file| {
            let mut file = BufWriter::new(file);
            writeln!(file, "{json}{}", xxh3_64(json.as_bytes()))?;
            corpus.write_to(&mut file)?;
            file.flush()
        })?;
        self.remove_oldest().map_err(Error::io("tidy", &self.dir))
    }

    fn remove_oldest(&self) -> io::Result<()> {
        let mut corpora = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == EXTENSION) {
                corpora.push((fs::metadata(&path)?.modified()?, path));
            }
        }
        corpora.sort();
        corpora.iter().rev().skip(MAX_CORPORA).try_for_each(|(_, path)| fs::remove_file(path))
    }
}

/// `None` if the file is missing or damaged.
fn load(path: &Path) -> Option<(Corpus, Findings)> {
    let mut file = BufReader::new(File::open(path).ok()?);
    let (mut json, mut checksum) = (String::new(), String::new());
    file.read_line(&mut json).and(file.by_ref().take(32).read_line(&mut checksum)).ok()?;
    (checksum.trim_end().parse() == Ok(xxh3_64(json.as_bytes()))).then_some(())?;
    let Header { findings, samples, fingerprint } = serde_json::from_str(&json).ok()?;
    let corpus = Corpus::read_from(&mut file, samples).ok()?;
    // If this fails, the corpus is only removed sooner.
    let _ = file.get_ref().set_modified(SystemTime::now());
    (corpus.fingerprint() == fingerprint).then_some((corpus, findings))
}
