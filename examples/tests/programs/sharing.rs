//! Runs that share a root and a checkpoint folder.

use std::collections::BTreeMap;
use std::fs;

use candle_lightning::checkpoint::Checkpoint;

use crate::support::*;

#[test]
fn eight_runs_at_once_each_keep_their_own_files_and_weights() {
    // With `last.ckpt`.
    for (top_k, files_each) in [(1, 2), (-1, 7)] {
        let arguments = |seed| {
            format!(
                "{SMALL} --trainer.seed={seed} --trainer.max_steps=6 --trainer.val_check_interval=1 \
                 --checkpoint.dirpath=shared --checkpoint.monitor=val_loss --checkpoint.save_top_k={top_k} \
                 --export_from=best --export=weights-{seed}"
            )
        };
        let shared = Folder::new();
        let runs: Vec<_> = (0..8).map(|seed| shared.start(&arguments(seed))).collect();
        for run in runs {
            run.expect(0, &[]);
        }

        let mut files_by_seed = BTreeMap::new();
        for entry in fs::read_dir(shared.path("shared")).unwrap() {
            let checkpoint = Checkpoint::read(entry.unwrap().path()).unwrap();
            let seed = checkpoint.config()["trainer"]["seed"].as_u64().unwrap();
            *files_by_seed.entry(seed).or_insert(0) += 1;
        }
        assert_eq!(files_by_seed, (0..8).map(|seed| (seed, files_each)).collect());
        assert_eq!(fs::read_dir(shared.path("lightning_logs")).unwrap().count(), 8);
        for seed in 0..8 {
            let alone = Folder::new();
            alone.run(&arguments(seed), 0, &[]);
            let export =
                |folder: &Folder| fs::read(folder.path(&format!("weights-{seed}"))).unwrap();
            assert!(export(&shared) == export(&alone), "seed {seed}");
        }
    }
}
