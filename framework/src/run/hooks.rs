//! The one list of hooks, from which both callbacks and modules get theirs.

/// Expands `$define!` with every hook and its documentation, in the order of a run.
macro_rules! for_all_hooks {
    ($define:ident $(, $argument:ty)?) => {
        $define! {
            $($argument;)?
            /// First of all, in `fit`, `validate`, `test` and `predict`.
            setup,
            /// When `fit` starts, before any checkpoint is restored.
            on_fit_start,
            /// Before the few validation batches that precede training.
            on_sanity_check_start,
            /// After the sanity check.
            on_sanity_check_end,
            /// When training starts or resumes.
            on_train_start,
            /// Before an epoch's first update; not again when resuming within the epoch.
            on_train_epoch_start,
            /// Before each update's micro batches.
            on_train_batch_start,
            /// When an optimizer's gradients are summed and finite, before they are clipped.
            on_before_optimizer_step,
            /// When an optimizer has changed the weights; not if its update was skipped.
            on_after_optimizer_step,
            /// After each update, skipped or not, with its metrics logged.
            on_train_batch_end,
            /// Before validation.
            on_validation_start,
            /// Before the first validation batch.
            on_validation_epoch_start,
            /// Before each validation batch.
            on_validation_batch_start,
            /// After each validation batch.
            on_validation_batch_end,
            /// When the validation metrics are known.
            on_validation_epoch_end,
            /// After validation.
            on_validation_end,
            /// After an epoch's last update and its validation, with its metrics logged.
            on_train_epoch_end,
            /// When training has ended without an error.
            on_train_end,
            /// When `fit` ends without an error.
            on_fit_end,
            /// Before testing.
            on_test_start,
            /// Before the first test batch.
            on_test_epoch_start,
            /// Before each test batch.
            on_test_batch_start,
            /// After each test batch.
            on_test_batch_end,
            /// When the test metrics are known.
            on_test_epoch_end,
            /// After testing.
            on_test_end,
            /// Before predicting.
            on_predict_start,
            /// Before the first batch to predict on.
            on_predict_epoch_start,
            /// Before each batch to predict on.
            on_predict_batch_start,
            /// After each batch of predictions.
            on_predict_batch_end,
            /// After the last batch of predictions.
            on_predict_epoch_end,
            /// After predicting.
            on_predict_end,
            /// When a signal asks for a checkpoint.
            on_signal,
            /// When an error or a signal ends the run.
            on_exception,
            /// Last of all, after an error too.
            teardown,
        }
    };
}
pub(crate) use for_all_hooks;

macro_rules! define_enum {
    ($($(#[$doc:meta])* $hook:ident,)*) => {
        #[allow(non_camel_case_types, reason = "each variant is named after its method")]
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Hook {
            $($hook,)*
        }

        impl Hook {
            pub const COUNT: usize = [$(Self::$hook),*].len();

            pub fn is_of_every_update(self) -> bool {
                (Self::on_train_batch_start as usize..=Self::on_train_batch_end as usize).contains(&(self as usize))
            }

            /// Whether all processes run it together. Their numbers of evaluation batches differ, and an error may be one's own.
            pub fn is_of_all_processes(self) -> bool {
                use Hook::*;
                !matches!(
                    self,
                    on_validation_batch_start | on_validation_batch_end | on_test_batch_start | on_test_batch_end
                        | on_predict_batch_start | on_predict_batch_end | on_exception | teardown
                )
            }

            /// Whether it belongs to validation, testing or prediction.
            pub fn is_of_evaluation(self) -> bool {
                let name = match self {
                    $(Self::$hook => stringify!($hook),)*
                };
                ["on_validation", "on_test", "on_predict"].iter().any(|stage| name.starts_with(stage))
            }
        }
    };
}
for_all_hooks!(define_enum);

/// One type's method for one hook.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct HookOf {
    pub owner: std::any::TypeId,
    pub hook: Hook,
}

/// Declares the hooks as trait methods that do nothing, with `&self` or `&mut self`.
macro_rules! declare_hooks {
    ($receiver:ty; $($(#[$doc:meta])* $hook:ident,)*) => {$(
        $(#[$doc])*
        fn $hook(self: $receiver, run: &mut $crate::run::Run) -> $crate::Result<()> {
            let owner = std::any::TypeId::of::<Self>();
            run.default_hook = Some($crate::run::HookOf { owner, hook: $crate::run::Hook::$hook });
            Ok(())
        }
    )*};
}
pub(crate) use declare_hooks;

/// Defines `call_hook`, which calls the method that a [`Hook`] names on a callback or a module.
/// It returns whether that is implemented, since otherwise it cannot have changed anything.
macro_rules! define_call_hook {
    ($target:ty; $($(#[$doc:meta])* $hook:ident,)*) => {
        pub(crate) fn call_hook(
            target: $target,
            hook: $crate::run::Hook,
            run: &mut $crate::run::Run,
        ) -> $crate::Result<bool> {
            match hook {
                $($crate::run::Hook::$hook => target.$hook(run)?,)*
            }
            let called = $crate::run::HookOf { owner: std::any::Any::type_id(&*target), hook };
            Ok(run.default_hook.take() != Some(called))
        }
    };
}
pub(crate) use define_call_hook;
