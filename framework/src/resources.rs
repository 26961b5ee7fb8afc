//! What a module needs that is no hyperparameter.

use std::any::{Any, type_name};
use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use crate::{Error, Result};

thread_local! {
    /// `LightningModule::new` has no argument for them.
    static PROVIDED: RefCell<Resources> = RefCell::default();
}

/// The [resource](crate::TrainerBuilder::resource) of this type, for a module's `new` to keep. All replicas
/// of a process get the same one.
///
/// ```
/// use std::sync::Arc;
///
/// use candle_lightning::{Resources, resource};
///
/// struct Vocabulary(Vec<String>);
///
/// let words = Arc::new(Vocabulary(vec!["yes".into(), "no".into()]));
/// // A Trainer does this around `new`, with what its builder was given.
/// let found = Resources::new().with(words).provide(resource::<Vocabulary>)?;
/// assert_eq!(found.0.len(), 2);
/// # Ok::<(), candle_lightning::Error>(())
/// ```
pub fn resource<T: Send + Sync + 'static>() -> Result<Arc<T>> {
    let provided = Resources::current();
    let mut newest_first = provided.0.iter().rev();
    newest_first.find_map(|resource| resource.value.clone().downcast().ok()).ok_or_else(|| {
        Error::Config(format!(
            "there is no resource of type {} here, only {provided:?}. Ask for it in the module's `new`, and give it to \
             TrainerBuilder::resource or, without a Trainer, to Resources::provide",
            type_name::<T>()
        ))
    })
}

/// Values for [`resource`] to find, one of each type. Checkpoints and exports do not hold them.
#[derive(Clone, Default)]
#[must_use]
pub struct Resources(Vec<Resource>);

#[derive(Clone)]
struct Resource {
    type_name: &'static str,
    value: Arc<dyn Any + Send + Sync>,
}

impl Resources {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one, which takes the place of any other of its type.
    pub fn with<T: Send + Sync + 'static>(mut self, value: Arc<T>) -> Self {
        self.0.push(Resource { type_name: type_name::<T>(), value });
        self
    }

    /// Runs `job` with these at hand on this thread: to [load](crate::Model::load) a model, say.
    pub fn provide<R>(&self, job: impl FnOnce() -> R) -> R {
        struct Restore(Resources);
        impl Drop for Restore {
            fn drop(&mut self) {
                PROVIDED.set(std::mem::take(&mut self.0));
            }
        }
        let _restore = Restore(Self::current());
        PROVIDED.with_borrow_mut(|provided| provided.0.extend_from_slice(&self.0));
        job()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn current() -> Self {
        PROVIDED.with_borrow(Self::clone)
    }
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|resource| resource.type_name)).finish()
    }
}
