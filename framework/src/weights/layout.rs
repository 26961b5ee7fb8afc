//! The names of a model's files, and the keys of an export's metadata.

pub(super) const CONFIG_FILE: &str = "config.json";
pub(super) const WEIGHTS_FILE: &str = "model.safetensors";
pub(super) const INDEX_FILE: &str = "model.safetensors.index.json";
/// Those that hold or list a whole model's weights, in the order in which they are looked for.
pub(super) const WEIGHTS_FILES: [&str; 4] =
    [WEIGHTS_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json"];

pub(super) const MODULE_KEY: &str = "module";
pub(super) const HPARAMS_KEY: &str = "hparams";
pub(super) const CLASS_NAMES_KEY: &str = "class_names";
pub(super) const CARRIED_KEY: &str = "carried_over";
/// The other files of the export.
pub(super) const FILES_KEY: &str = "exported_files";
/// An adapter's reference to the weights that it was trained on.
pub(super) const BASE_KEY: &str = "base_weights";
