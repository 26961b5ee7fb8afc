//! Fetching the full dataset.

use std::io::{Read, Write};
use std::path::Path;

use candle_lightning::{Error, Result, console, files};
use sha2::{Digest, Sha256};

/// The address that Zalando publishes. It has no TLS; the checksums make up for that.
pub const ZALANDO: &str = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com";

/// More than any of the files, packed or not.
const MAX_BYTES: u64 = 64 << 20;

/// A gzipped file to fetch.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    /// Its name, here and on the server.
    pub name: &'a str,
    /// Of its unpacked content, since mirrors pack it differently.
    pub sha256: &'a str,
}

/// The four files of Fashion-MNIST.
pub const FILES: [Download; 4] = [
    Download {
        name: "train-images-idx3-ubyte.gz",
        sha256: "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    },
    Download {
        name: "train-labels-idx1-ubyte.gz",
        sha256: "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    },
    Download {
        name: "t10k-images-idx3-ubyte.gz",
        sha256: "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    },
    Download {
        name: "t10k-labels-idx1-ubyte.gz",
        sha256: "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    },
];

/// Fetches those of `downloads` that `dir` lacks, and checks them all. Nothing is overwritten, and
/// only a whole file that passes its check is stored.
pub fn fetch_missing(mirror: &str, downloads: &[Download], dir: &Path) -> Result<()> {
    for download in downloads {
        let path = dir.join(download.name);
        if path.exists() {
            let bytes = std::fs::read(&path).map_err(Error::io("read", &path))?;
            download.verify(&bytes).map_err(|why| {
                Error::Data(format!("{path:?} {why}; remove it to fetch it again"))
            })?;
            continue;
        }
        files::check_writable(&path)?;
        let url = format!("{}/{}", mirror.trim_end_matches('/'), download.name);
        console::info(format_args!("Downloading {url}"));
        let bytes = files::download(&url, MAX_BYTES)?;
        download.verify(&bytes).map_err(|why| Error::Data(format!("{url} {why}")))?;
        files::write_atomically(&path, |file| file.write_all(&bytes))?;
    }
    Ok(())
}

impl Download<'_> {
    fn verify(&self, packed: &[u8]) -> Result<(), String> {
        let mut content = Vec::new();
        let unpacked =
            flate2::read::MultiGzDecoder::new(packed).take(MAX_BYTES).read_to_end(&mut content);
        unpacked.map_err(|error| format!("is not a whole gzip file: {error}"))?;
        let found: String =
            Sha256::digest(&content).iter().map(|byte| format!("{byte:02x}")).collect();
        if found == self.sha256 {
            Ok(())
        } else {
            Err(format!("has the checksum {found} instead of {}", self.sha256))
        }
    }
}
