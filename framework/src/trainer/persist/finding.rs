//! Finding the checkpoint that `resume` names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::checkpoint::file::read_header;
use crate::checkpoint::search::{self, Suitability};
use crate::checkpoint::{Archive, Header, savers_in};
use crate::distributed::Instances;
use crate::metrics::Goal;
use crate::run::versions;
use crate::trainer::config::TrainerBuilder;
use crate::values::Resume;
use crate::{Error, Result, ensure_config};

/// Everywhere that runs under this root keep checkpoints.
pub(super) fn checkpoint_folders(config: &TrainerBuilder) -> Vec<PathBuf> {
    let runs = versions(&config.trainer.root_dir).into_iter();
    let configured = config.checkpoints().filter_map(|checkpoint| checkpoint.dirpath.clone());
    runs.map(|run| run.dir.join("checkpoints")).chain(configured).collect()
}

/// The checkpoint that `resume` names. A search considers only those without an `objection`.
pub(crate) fn find_checkpoint(
    config: &TrainerBuilder,
    instances: &Instances,
    objection: impl Fn(&Header) -> Option<String>,
) -> Result<Option<Archive>> {
    find_for(config, instances, |saved| {
        Ok(objection(saved).map_or(Suitability::Best, Suitability::NotThisFile))
    })
}

/// The checkpoint that `resume` names. A search goes by each one's `suitability`. Only the first rank gets its tensors.
pub(super) fn find_for(
    config: &TrainerBuilder,
    instances: &Instances,
    suitability: impl Fn(&Header) -> Result<Suitability>,
) -> Result<Option<Archive>> {
    let Some(resume) = &config.resume else { return Ok(None) };
    let newest = || search::newest(&checkpoint_folders(config), &suitability);
    let found = match resume {
        _ if !instances.is_first() => None,
        Resume::Path(path) => Some(Archive::open(path)?),
        Resume::Last => newest()?,
        Resume::Best => newest()?.map(|newest| best_of_run(&newest)).transpose()?,
    };
    if instances.count() == 1 { Ok(found) } else { send_from_first(found, instances) }
}

/// The configurations of the runs among which `resume` chooses, from the newest.
pub(crate) fn configs_to_resume(config: &TrainerBuilder) -> Result<Vec<Value>> {
    let paths = match &config.resume {
        None => BTreeSet::new(),
        Some(Resume::Path(path)) => [path.clone()].into(),
        Some(_) => search::paths(&checkpoint_folders(config))?,
    };
    // What is wrong with a file is said when the checkpoint is chosen.
    let headers = paths.iter().filter_map(|path| read_header(path).ok().flatten());
    let by_version = BTreeMap::from_iter(headers.map(|header| (header.run.version, header.config)));
    Ok(by_version.into_values().rev().collect())
}

fn send_from_first(found: Option<Archive>, instances: &Instances) -> Result<Option<Archive>> {
    let mut tensors = Default::default();
    let path_and_header = found.map(|checkpoint| {
        tensors = checkpoint.tensors;
        (checkpoint.path, checkpoint.header)
    });
    let Some((path, header)) = instances.from_first(|| Ok(path_and_header))? else {
        return Ok(None);
    };
    Ok(Some(Archive { path, header, tensors }))
}

fn best_of_run(newest: &Archive) -> Result<Archive> {
    let savers = || savers_in(&newest.header.config);
    let monitors: Vec<_> = savers().filter_map(|saver| saver["monitor"].as_str()).collect();
    // Before checkpoints recorded their data, `min` was the mode of whoever gave none.
    let unasked = savers().filter(|saver| newest.header.data.is_null() && saver["mode"] == "min");
    for monitor in unasked.filter_map(|saver| saver["monitor"].as_str()) {
        ensure_config!(
            Goal::of_monitor(monitor, None, None).is_ok(),
            "the run of {:?} has kept its lowest {monitor}, which may be its worst; give resume=last or a checkpoint's path",
            newest.path
        );
    }
    let has_score = monitors.iter().any(|monitor| newest.header.metrics.get(monitor).is_some());
    let Some(best) = newest.header.best.as_deref().filter(|_| has_score).map(Path::new) else {
        let why = if monitors.is_empty() {
            "had no checkpoint.monitor"
        } else {
            "has ranked no checkpoint"
        };
        return Err(Error::Config(format!(
            "resume=best has nothing to go by, since the run of {:?} {why}; give resume=last or a checkpoint's path",
            newest.path
        )));
    };
    let beside = newest.path.with_file_name(best.file_name().unwrap_or_default());
    Archive::open(if beside.exists() { &beside } else { best })
}
