//! Agreeing on the exchanges to make.
//!
//! All processes must make the same exchanges, but they need not run the same code: one may have no batch, skip a block,
//! generate more tokens, or run a hook or an export alone. So whoever needs a block calls a *round*. In it every process says
//! what it wishes for, and all start the exchanges for all wishes. A process that has nothing to do comes to some other
//! exchange, such as that of the losses, and serves rounds there until all have come.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};

use candle_lightning::strategy::Instances;
use candle_lightning::{Error, Result};
use serde::{Deserialize, Serialize};

use super::blocks::BlockSet;
use super::sums::Positions;

/// What is to be exchanged for one model.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Wish {
    pub needed: BlockSet,
    /// They are gathered ahead of their use.
    pub expected: BlockSet,
    pub gradients: Positions,
}

/// This process's shards of a model.
pub(super) trait Server {
    /// Takes part in the exchanges that others have wished for.
    fn serve(&self, wish: Wish) -> Result<()>;

    /// Finishes all that it has started.
    #[cfg(feature = "mpi")]
    fn settle(&self) -> Result<()>;
}

/// The models that have been sharded over the job. All processes number them alike.
struct Models {
    #[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "only MPI serves peers"))]
    processes: Instances,
    servers: Vec<Weak<dyn Server>>,
}

thread_local! {
    /// Only one thread talks to other processes. It still does as the process ends, so this is never dropped.
    static MODELS: RefCell<Option<ManuallyDrop<Models>>> = const { RefCell::new(None) };
    static IS_IN_ROUND: Cell<bool> = const { Cell::new(false) };
}

/// Has `server` answer the other `processes` from now on, and returns the number of its model.
pub(super) fn register(processes: &Instances, server: Weak<dyn Server>) -> usize {
    MODELS.with_borrow_mut(|models| {
        let new =
            || ManuallyDrop::new(Models { processes: processes.clone(), servers: Vec::new() });
        let servers = &mut models.get_or_insert_with(new).servers;
        servers.push(server);
        servers.len() - 1
    })
}

/// Everyone's wishes together, by model.
fn vote(processes: &Instances, own: Option<(usize, Wish)>) -> Result<BTreeMap<usize, Wish>> {
    IS_IN_ROUND.set(true);
    let all = processes.gather(own);
    IS_IN_ROUND.set(false);
    let mut by_model = BTreeMap::<usize, Wish>::new();
    for (model, wish) in all?.into_iter().flatten() {
        let together = by_model.entry(model).or_default();
        together.needed.extend(wish.needed);
        together.expected.extend(wish.expected);
        together.gradients.extend(wish.gradients);
    }
    Ok(by_model)
}

fn server_of(model: usize) -> Result<Arc<dyn Server>> {
    let server = MODELS.with_borrow(|models| models.as_ref()?.servers.get(model)?.upgrade());
    server.ok_or_else(|| {
        Error::other("another rank is using a sharded model that this one has dropped; keep it, and use it, on all ranks")
    })
}

/// Calls a round with a `wish` for this `model`, whose exchanges `grant` starts.
pub(super) fn call(
    processes: &Instances,
    (model, wish): (usize, Wish),
    mut grant: impl FnMut(Wish) -> Result<()>,
) -> Result<()> {
    vote(processes, Some((model, wish)))?.into_iter().try_for_each(|(other, wish)| {
        if other == model { grant(wish) } else { server_of(other)?.serve(wish) }
    })
}

/// Serves rounds until every process has come here. It must precede every exchange between processes but those of rounds.
#[cfg(feature = "mpi")]
pub(crate) fn serve_peers() -> Result<()> {
    let models = MODELS.with_borrow(|models| {
        models.as_ref().map(|models| (models.processes.clone(), models.servers.clone()))
    });
    let Some((processes, servers)) = models.filter(|_| !IS_IN_ROUND.get()) else { return Ok(()) };
    let settle = || servers.iter().filter_map(Weak::upgrade).try_for_each(|server| server.settle());
    // After a round that has failed here, the others can no longer be answered.
    settle()?;
    loop {
        let wishes = vote(&processes, None)?;
        if wishes.is_empty() {
            return settle();
        }
        wishes.into_iter().try_for_each(|(model, wish)| server_of(model)?.serve(wish))?;
    }
}
