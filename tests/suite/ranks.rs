//! Jobs of two ranks on threads, through a collective of a user's own. `instances` has those that need MPI.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use candle_lightning::TrainerBuilder;
use candle_lightning::callbacks::{Ema, Swa};
use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::prelude::*;
use candle_lightning::strategy::{
    Batching, Collective, Executor, Instances, Setup, Site, Strategy, Team,
};
use candle_lightning::typetag;
use candle_lightning_strategies::{DataParallel, LocalSgd};
use serde::{Deserialize, Serialize};

use crate::process::in_own_process;
use crate::stateful::{Traits, When, assert_same_model, exported};
use crate::support::*;

/// One end of the channels between two ranks.
#[derive(Debug)]
struct Link {
    rank: usize,
    to_peer: Sender<Vec<u8>>,
    from_peer: Mutex<Receiver<Vec<u8>>>,
}

impl Collective for Link {
    fn rank(&self) -> usize {
        self.rank
    }

    fn machines(&self) -> &[usize] {
        &[0, 0]
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.to_peer.send(bytes.to_vec()).map_err(Error::other)?;
        let from_peer = self.from_peer.lock().unwrap().recv_timeout(Duration::from_secs(120));
        let mut all = vec![from_peer.map_err(Error::other)?];
        all.insert(self.rank, bytes.to_vec());
        Ok(all)
    }

    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        *bytes = self.gather(bytes)?.swap_remove(0);
        Ok(())
    }

    /// It ends the rank's thread, whose channels then close.
    fn abort(&self, exit_code: u8) -> ! {
        std::panic::resume_unwind(Box::new(exit_code))
    }
}

/// Any strategy, as one rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Linked {
    inner: Box<dyn Strategy>,
    #[serde(skip)]
    link: Option<Arc<Link>>,
}

#[typetag::serde(name = "linked")]
impl Strategy for Linked {
    fn batching(&self) -> Result<Batching> {
        self.inner.batching()
    }

    fn connect(&self, _: Duration) -> Result<Instances> {
        Ok(Instances::new(self.link.clone().unwrap()))
    }

    fn teams(&self, site: &Site) -> Vec<Team> {
        self.inner.teams(site)
    }

    fn algorithm(&self) -> serde_json::Value {
        self.inner.algorithm()
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        self.inner.start(setup)
    }
}

/// What `job` returns on the first rank, unless the job is aborted.
pub fn on_two_ranks<T: Send>(
    builder: TrainerBuilder,
    strategy: impl Strategy + Clone + 'static,
    job: impl Fn(TrainerBuilder) -> Result<T> + Sync,
) -> Option<T> {
    let ((to_second, from_first), (to_first, from_second)) = (channel(), channel());
    std::thread::scope(|scope| {
        let ranks = [(0, to_second, from_second), (1, to_first, from_first)].map(
            |(rank, to_peer, from_peer)| {
                let link = Some(Arc::new(Link { rank, to_peer, from_peer: Mutex::new(from_peer) }));
                let builder =
                    builder.clone().strategy(Linked { inner: Box::new(strategy.clone()), link });
                scope.spawn(|| job(builder))
            },
        );
        let [first, _] = ranks.map(|rank| rank.join());
        first.ok().map(Result::unwrap)
    })
}

#[test]
fn two_ranks_export_the_model_of_one_device() {
    in_own_process(&[], || {
        let traits = Traits {
            field: Some(When::EpochEnd),
            teacher: Some(When::AfterStep),
            has_batch_norm: true,
            carries_state: false,
        };
        let averaging =
            [quiet().callback(Ema::new(0.8)), quiet().callback(Swa::new(0.01).epoch_start(1.))];
        let strategies =
            [DataParallel::new().replicas(2), DataParallel::new().gradient_accumulation(2)];
        for (builder, strategy) in averaging.into_iter().zip(strategies) {
            let alone = builder.clone().strategy(SingleDevice::new().gradient_accumulation(4));
            // The second rank has no micro batch in the last update of an epoch.
            let expected = exported(alone, traits, 9, temp_dir().path())?;
            let folder = temp_dir();
            let found = on_two_ranks(builder, strategy, |builder| {
                Ok(exported(builder, traits, 9, folder.path()))
            });
            assert_same_model(&found.unwrap()?, &expected, traits);
        }
        Ok(())
    });
}

#[test]
fn state_that_steps_carry_is_refused_between_ranks() {
    in_own_process(&["steps change the buffer carried", "nn::replica_buffer"], || {
        let traits =
            Traits { field: None, teacher: None, has_batch_norm: false, carries_state: true };
        let folder = temp_dir();
        assert!(
            on_two_ranks(quiet(), DataParallel::new(), |builder| exported(
                builder,
                traits,
                9,
                folder.path()
            ))
            .is_none()
        );
        Ok(())
    });
}

#[test]
fn an_average_under_local_sgd_is_of_all_ranks() {
    in_own_process(&[], || {
        let fit =
            |builder| Ok(script().fit(builder, &numbers([1, 3].repeat(4), 1))?.model.weight());
        assert_eq!(on_two_ranks(quiet().callback(Ema::new(0.)), LocalSgd::new(), fit), Some(-8.));
        Ok(())
    });
}

#[test]
fn a_bad_sample_on_one_rank_leaves_the_last_whole_update() {
    in_own_process(&["cannot load sample 7: damaged"], || {
        let with_bad = |bad: u32| {
            let load = move |number: u32| {
                if number == bad { Err(Error::other("damaged")) } else { Ok(number as f32) }
            };
            DataLoader::new((0..10).collect::<InMemory<_>>().map(load), 1)
        };
        for (in_training, in_validation, saved_step) in [(7, 99, 3), (6, 99, 3), (99, 7, 5)] {
            let root = temp_dir();
            let builder = writing_to(root.path()).resume("last").num_sanity_val_steps(0);
            let fit = |data: (_, _)| {
                on_two_ranks(builder.clone(), DataParallel::new(), |builder| {
                    Ok(script().fit(builder, &data)?.model.weight())
                })
            };
            assert_eq!(fit((with_bad(in_training), with_bad(in_validation))), None);
            let saved =
                version(&root, 0).join(format!("checkpoints/epoch=0-step={saved_step}.ckpt"));
            assert_eq!(Checkpoint::read(saved)?.global_step(), saved_step);
            assert_eq!(fit((with_bad(99), with_bad(99))), Some(-22.5));
            assert!(!version(&root, 1).exists());
        }
        Ok(())
    });
}
