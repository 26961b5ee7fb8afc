//! The keys that every data module's loaders have.

/// Defines a data module's section of the configuration, with the loader's keys after its own.
///
/// The struct gets `batch_size`, `shuffle`, `workers` and `mode`, serde's traits, `Default`, and a method
/// `loader` that makes a [`DataLoader`](crate::data::DataLoader) with those settings. Only training data should
/// be shuffled, so that one is left to the caller.
///
/// ```
/// use candle_lightning::prelude::*;
///
/// candle_lightning::data_config! {
///     /// Even numbers.
///     pub struct Evens {
///         /// How many there are.
///         pub count: u32 = 100,
///     }
///     defaults { batch_size: 10, workers: 1 }
/// }
///
/// impl DataModule for Evens {
///     type Batch = Tensor;
///
///     fn train_dataloader(&self) -> Result<DataLoader<Tensor>> {
///         let evens: InMemory<_> = (0..self.count).map(|half| 2 * half).collect();
///         Ok(self.loader(evens).shuffle(self.shuffle))
///     }
/// }
///
/// assert_eq!(Evens::default().train_dataloader()?.batches_per_epoch(), Some(10));
/// # Ok::<(), Error>(())
/// ```
#[macro_export]
macro_rules! data_config {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty = $default:expr,)*
        }
        defaults { batch_size: $batch_size:expr, workers: $workers:expr $(,)? }
    ) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        $(#[$meta])*
        $vis struct $name {
            $($(#[$field_meta])* $field_vis $field: $type,)*
            /// The micro batch size.
            pub batch_size: usize,
            /// Whether each epoch has a new order.
            pub shuffle: bool,
            /// The threads that load.
            pub workers: usize,
            /// How they divide the work.
            pub mode: $crate::data::Mode,
        }

        impl Default for $name {
            fn default() -> Self {
                Self {
                    $($field: $default,)*
                    batch_size: $batch_size,
                    shuffle: true,
                    workers: $workers,
                    mode: $crate::data::Mode::default(),
                }
            }
        }

        impl $name {
            /// A loader of `dataset`, in its order, with the configured batch size and workers.
            pub fn loader<D>(
                &self,
                dataset: D,
            ) -> $crate::data::DataLoader<<D::Item as $crate::data::Collate>::Batch>
            where
                D: $crate::data::Dataset<Item: $crate::data::Collate>,
            {
                self.with_workers($crate::data::DataLoader::new(dataset, self.batch_size))
            }

            /// Gives the configured workers to a `loader` that was made in another way.
            pub fn with_workers<B: $crate::data::Batch>(
                &self,
                loader: $crate::data::DataLoader<B>,
            ) -> $crate::data::DataLoader<B> {
                loader.workers(self.workers).mode(self.mode)
            }
        }
    };
}
