use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};
use xxhash_rust::xxh3::Xxh3;

use crate::data::dataset::check_index;
use crate::data::{Dataset, Image};
use crate::nn::Rng;
use crate::{Error, Result};

/// PNG and JPEG files in a folder for each class, decoded to RGB as they are loaded.
///
/// Classes are numbered in the order of their names. Hidden files and folders, and files of other
/// kinds, are passed over.
#[derive(Debug)]
pub struct ImageFolder {
    root: PathBuf,
    classes: Vec<String>,
    /// Relative to the root.
    samples: Vec<(Box<Path>, u32)>,
}

impl ImageFolder {
    /// Lists the images under `root`. A class without any is an error.
    pub fn open(root: impl AsRef<Path>) -> Result<Self> {
        let root = root.as_ref();
        let mut folder = Self { root: root.to_owned(), classes: Vec::new(), samples: Vec::new() };
        for entry in walk(root) {
            let entry = entry?;
            if entry.depth() == 1 && entry.file_type().is_dir() {
                folder.check_last_class()?;
                folder.classes.push(entry.file_name().to_string_lossy().into_owned());
            } else if entry.depth() > 1 && is_image(&entry) {
                let relative = entry.path().strip_prefix(root).unwrap_or(entry.path());
                folder.samples.push((relative.into(), folder.classes.len() as u32 - 1));
            }
        }
        if folder.classes.is_empty() {
            return Err(Error::Data(format!(
                "{root:?} has no folders; it needs one of images for each class"
            )));
        }
        folder.check_last_class().map(|()| folder)
    }

    /// The images anywhere under `root`, relative to it and in order, for when there are no classes.
    pub fn list(root: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let root = root.as_ref();
        let images = walk(root).filter(|entry| entry.as_ref().map_or(true, is_image));
        let relative =
            |entry: DirEntry| entry.path().strip_prefix(root).unwrap_or(entry.path()).to_owned();
        let files: Vec<_> = images.map(|entry| entry.map(relative)).collect::<Result<_>>()?;
        if files.is_empty() {
            Err(Error::Data(format!("{root:?} is not a folder with PNG or JPEG files")))
        } else {
            Ok(files)
        }
    }

    fn check_last_class(&self) -> Result<()> {
        let classes_with_images = self.samples.last().map_or(0, |(_, label)| *label as usize + 1);
        match self.classes.get(classes_with_images) {
            Some(empty) => Err(Error::Data(format!(
                "class folder {:?} has no PNG or JPEG files",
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

fn walk(root: &Path) -> impl Iterator<Item = Result<DirEntry>> {
    let walk = WalkDir::new(root).min_depth(1).follow_links(true).sort_by_file_name();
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
    entry.file_name().as_encoded_bytes().starts_with(b".") || entry.file_name() == "__MACOSX"
}

fn is_image(entry: &DirEntry) -> bool {
    let has = |extension: &str| {
        entry.path().extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
    };
    entry.file_type().is_file() && ["png", "jpg", "jpeg"].into_iter().any(has)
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
}
