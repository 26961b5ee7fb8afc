//! PyTorch's own files of weights. Candle reads their tensors, and runs none of their code.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use candle_core::pickle::PthTensors;

use crate::error::catch;
use crate::nn::Stored;
use crate::{Error, Result};

/// Whether `torch.save` wrote the file. Its name need not say so.
pub(super) fn is_pickle(path: &Path) -> Result<bool> {
    const ZIP: &[u8] = b"PK\x03\x04";
    const BEFORE_ZIP: &[u8] = b"\x80\x02\x8a\x0a";
    let mut head = Vec::new();
    let read = File::open(path).and_then(|file| file.take(4).read_to_end(&mut head));
    read.map_err(Error::io("open", path))?;
    if head == BEFORE_ZIP {
        let reason =
            "it is in PyTorch's format from before 1.6; load it in PyTorch and save it again";
        return Err(Error::checkpoint(path, reason));
    }
    Ok(head == ZIP)
}

pub(super) fn list(path: &Path) -> Result<BTreeMap<String, Stored>> {
    let unreadable =
        |error| Error::checkpoint(path, format!("it is no PyTorch state_dict: {error}"));
    let file = Arc::new(catch(|| Ok(PthTensors::new(path, None)?)).map_err(unreadable)?);
    if file.tensor_infos().is_empty() {
        let reason = "it has no tensors at its top level; save the model's state_dict() alone";
        return Err(Error::checkpoint(path, reason));
    }
    let entry = |name: &String| {
        let file = file.clone();
        let own_name = name.clone();
        let read = move || file.get(&own_name)?.expect("the file lists it").contiguous();
        (name.clone(), Stored::new(read))
    };
    Ok(file.tensor_infos().keys().map(entry).collect())
}
