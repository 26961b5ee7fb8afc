use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use walkdir::{DirEntry, WalkDir};
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::bytes::Bytes;
use crate::data::dataset::{check_index, hash_of};
use crate::data::{Dataset, Image};
use crate::json::abridged;
use crate::nn::Rng;
use crate::{Error, Result, console};

const FORMATS: &str = "JPEG, PNG, BMP, GIF, PNM, TIFF or WebP";
const COMPRESSED: [&str; 7] = ["jpg", "jpeg", "jpe", "jfif", "png", "gif", "webp"];
const UNCOMPRESSED: [&str; 8] = ["bmp", "pbm", "pgm", "ppm", "pnm", "pam", "tif", "tiff"];

/// What systems and runs leave among pictures, besides hidden files.
const CLUTTER: [&str; 5] = ["__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "lightning_logs"];

/// The hashes of content that are kept, and the bytes of a file that go into one.
const CONTENT_HASHES: usize = 64;
const HASHED_BYTES: u64 = 1 << 16;

/// Image files in a folder for each class, [decoded](Image::open) to RGB as they are loaded.
///
/// Classes are numbered in the order of their names. Hidden files and folders are passed over, and so
/// are files of other kinds, of which a warning gives the number.
#[derive(Debug)]
pub struct ImageFolder {
    root: PathBuf,
    classes: Vec<String>,
    /// Relative to the root.
    samples: Vec<(Box<Path>, u32)>,
    file_hashes: OnceLock<Vec<u64>>,
}

/// The parts of a dataset that comes divided already, each a folder of classes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Splits {
    /// `train` or `training`.
    pub train: PathBuf,
    /// `val`, `valid`, `validation` or `dev`.
    pub val: Option<PathBuf>,
    /// `test` or `testing`.
    pub test: Option<PathBuf>,
}

impl Splits {
    /// The parts under `root`, if its folders are parts and not classes.
    pub fn find(root: impl AsRef<Path>) -> Option<Self> {
        let entries = walk(root.as_ref(), 1).flatten().filter(|entry| entry.file_type().is_dir());
        let folders: Vec<_> = entries.collect();
        let called = |names: &[&str]| {
            let has_name = |folder: &&DirEntry| {
                names.iter().any(|name| folder.file_name().eq_ignore_ascii_case(name))
            };
            folders.iter().find(has_name).map(|folder| folder.path().to_owned())
        };
        let train = called(&["train", "training"])?;
        let val = called(&["val", "valid", "validation", "dev"]);
        let test = called(&["test", "testing"]);
        // A train is also a vehicle.
        let has_classes = || walk(&train, 1).flatten().any(|entry| entry.file_type().is_dir());
        let is_split = val.is_some() || test.is_some() || (folders.len() == 1 && has_classes());
        is_split.then_some(Self { train, val, test })
    }
}

/// The files that are not used, counted by the reason.
#[derive(Default)]
struct PassedOver(BTreeMap<String, usize>);

impl PassedOver {
    fn add_other_kind(&mut self, entry: &DirEntry) {
        self.add(match entry.path().extension() {
            Some(extension) => format!(".{}", extension.to_string_lossy().to_lowercase()),
            None => "without an extension".into(),
        });
    }

    fn add(&mut self, reason: String) {
        *self.0.entry(reason).or_default() += 1;
    }

    fn warn(&self, root: &Path, used: usize) {
        let count: usize = self.0.values().sum();
        if count > 0 {
            let reasons: Vec<_> =
                self.0.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
            let all = used + count;
            console::warn_once(format!(
                "passed over {count} of the {all} files in {root:?}: {}",
                abridged(&reasons, ", ")
            ));
        }
    }
}

impl ImageFolder {
    /// Lists the images under `root`. A class without any is an error, and so is a root of [`Splits`].
    pub fn open(root: impl AsRef<Path>) -> Result<Self> {
        let root = root.as_ref();
        if let Some(Splits { train, .. }) = Splits::find(root) {
            return Err(Error::Data(format!(
                "the folders in {root:?} are the splits of a dataset, and not its classes; give one of them, such as {train:?}"
            )));
        }
        let mut folder = Self {
            root: root.to_owned(),
            classes: Vec::new(),
            samples: Vec::new(),
            file_hashes: OnceLock::new(),
        };
        let mut passed_over = PassedOver::default();
        for entry in walk(root, usize::MAX) {
            let entry = entry?;
            match (entry.depth(), entry.file_type().is_dir()) {
                (1, true) => {
                    folder.check_last_class()?;
                    folder.classes.push(entry.file_name().to_string_lossy().into_owned());
                }
                (1, false) if is_image(&entry) => passed_over.add("outside a class folder".into()),
                // Such as notes, or the results of an earlier run.
                (1, false) | (_, true) => {}
                _ if is_image(&entry) => {
                    folder
                        .samples
                        .push((relative(&entry, root).into(), folder.classes.len() as u32 - 1));
                }
                _ => passed_over.add_other_kind(&entry),
            }
        }
        if folder.classes.is_empty() {
            return Err(Error::Data(format!(
                "{root:?} has no folders; it needs one of images for each class"
            )));
        }
        folder.check_last_class()?;
        passed_over.warn(root, folder.samples.len());
        Ok(folder)
    }

    /// The images anywhere under `root`, relative to it and in order, for when there are no classes.
    pub fn list(root: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let root = root.as_ref();
        let mut files = Vec::new();
        let mut passed_over = PassedOver::default();
        for entry in walk(root, usize::MAX) {
            let entry = entry?;
            if is_image(&entry) {
                files.push(relative(&entry, root).to_owned());
            } else if !entry.file_type().is_dir() {
                passed_over.add_other_kind(&entry);
            }
        }
        if files.is_empty() {
            return Err(Error::Data(format!("{root:?} is not a folder with {FORMATS} files")));
        }
        passed_over.warn(root, files.len());
        Ok(files)
    }

    /// A hash that the copies of a picture's file share. Of a compressed one it reads only the middle and the
    /// end, since a change anywhere shifts all that follows.
    pub fn hash_of_file(path: impl AsRef<Path>) -> Result<u64> {
        const PIECE: usize = 4096;
        let path = path.as_ref();
        let file = Bytes::open(path)?;
        // Empty files are no copies, and a split must stay the same when they are repaired.
        if file.len == 0 {
            return Ok(hash_of(path));
        }
        if !has_extension(path, &COMPRESSED) {
            return Ok(hash_of(&file.read_at_most(0, usize::MAX)?));
        }
        let end = file.len.saturating_sub(PIECE as u64);
        Ok(hash_of(&(file.len, file.read_at_most(end / 2, PIECE)?, file.read_at_most(end, PIECE)?)))
    }

    fn check_last_class(&self) -> Result<()> {
        let classes_with_images = self.samples.last().map_or(0, |(_, label)| *label as usize + 1);
        match self.classes.get(classes_with_images) {
            Some(empty) => Err(Error::Data(format!(
                "class folder {:?} has no {FORMATS} files",
                self.root.join(empty)
            ))),
            None => Ok(()),
        }
    }

    /// The names of the classes, by label.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// Each sample's file, relative to the root, and its label.
    pub fn samples(&self) -> impl Iterator<Item = (&Path, u32)> {
        self.samples.iter().map(|(path, label)| (&**path, *label))
    }
}

fn relative<'a>(entry: &'a DirEntry, root: &Path) -> &'a Path {
    entry.path().strip_prefix(root).unwrap_or(entry.path())
}

fn walk(root: &Path, depth: usize) -> impl Iterator<Item = Result<DirEntry>> {
    let walk =
        WalkDir::new(root).min_depth(1).max_depth(depth).follow_links(true).sort_by_file_name();
    walk.into_iter().filter_entry(|entry| !is_hidden(entry)).map(move |entry| {
        entry.map_err(|error| {
            let path = error.path().unwrap_or(root).to_owned();
            Error::io("list", &path)(
                error
                    .into_io_error()
                    .unwrap_or_else(|| std::io::Error::other("its links form a loop")),
            )
        })
    })
}

fn is_hidden(entry: &DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(b".")
        || CLUTTER.iter().any(|name| entry.file_name() == *name)
}

fn is_image(entry: &DirEntry) -> bool {
    entry.file_type().is_file()
        && (has_extension(entry.path(), &COMPRESSED) || has_extension(entry.path(), &UNCOMPRESSED))
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let found = path.extension().unwrap_or_default();
    extensions.iter().any(|extension| found.eq_ignore_ascii_case(extension))
}

impl Dataset for ImageFolder {
    type Item = (Image, u32);

    fn len(&self) -> usize {
        self.samples.len()
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Self::Item> {
        check_index(index, self.len())?;
        let (path, label) = &self.samples[index];
        Ok((Image::open(self.root.join(path))?, *label))
    }

    fn fingerprint(&self) -> u64 {
        let mut hash = Xxh3::new();
        self.samples
            .iter()
            .flat_map(|(path, _)| path.iter())
            .for_each(|name| hash.update(name.as_encoded_bytes()));
        hash.digest()
    }

    /// Of each class's first file and of evenly spaced others. Each file goes into one hash.
    fn content_hashes(&self) -> Vec<u64> {
        let spacing = self.samples.len().div_ceil(CONTENT_HASHES);
        let label_at = |index: usize| self.samples[index].1;
        let is_chosen = |&index: &usize| {
            index.is_multiple_of(spacing) || label_at(index) != label_at(index - 1)
        };
        let mut hashes = vec![0; CONTENT_HASHES];
        for (count, index) in (0..self.samples.len()).filter(is_chosen).enumerate() {
            let (path, _) = &self.samples[index];
            let mut start = Vec::new();
            // A file that cannot be read is reported when it is loaded.
            let _ = File::open(self.root.join(path))
                .and_then(|file| file.take(HASHED_BYTES).read_to_end(&mut start));
            let hash = &mut hashes[count % CONTENT_HASHES];
            *hash = xxh3_64_with_seed(&start, *hash);
        }
        hashes
    }

    /// Of the files, whatever their names and classes.
    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        if self.file_hashes.get().is_none() {
            let hashes = self.samples().map(|(path, _)| Self::hash_of_file(self.root.join(path)));
            let hashes = hashes.collect::<Result<_>>()?;
            self.file_hashes.get_or_init(|| hashes);
        }
        Ok(self.file_hashes.get().cloned())
    }
}
