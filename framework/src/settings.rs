//! Structs of settings.

/// Defines a struct of settings: serde data with a default and a chainable setter for each field.
///
/// A field is `name: Type = default`. With `=> Argument` before the default, its setter takes that and converts it.
/// Fields after a semicolon are state: they have no setter and are not configuration.
#[macro_export]
macro_rules! settings {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field:ident: $type:ty $(=> $argument:ty)? = $default:expr,)*
            $(; $($(#[$state_meta:meta])* $state:ident: $state_type:ty,)*)?
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        $vis struct $name {
            $($(#[$field_meta])* pub(crate) $field: $type,)*
            $($($(#[$state_meta])* #[serde(skip)] $state: $state_type,)*)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* $($($state: Default::default(),)*)? }
            }
        }

        impl $name {
            $($crate::settings!(@setter $(#[$field_meta])* $field: $type $(=> $argument)?);)*
        }
    };
    (@setter $(#[$meta:meta])* $field:ident: $type:ty) => {
        $(#[$meta])*
        pub fn $field(mut self, $field: $type) -> Self {
            self.$field = $field;
            self
        }
    };
    (@setter $(#[$meta:meta])* $field:ident: $type:ty => $argument:ty) => {
        $(#[$meta])*
        pub fn $field(mut self, $field: $argument) -> Self {
            self.$field = $crate::internal::Setting::from_argument($field);
            self
        }
    };
}

/// How a setter's argument becomes its field.
pub trait Setting<A> {
    /// Converts it.
    fn from_argument(argument: A) -> Self;
}

impl<T, A: Into<T>> Setting<A> for Option<T> {
    fn from_argument(argument: A) -> Self {
        Some(argument.into())
    }
}

impl<A: Into<String>> Setting<A> for String {
    fn from_argument(argument: A) -> Self {
        argument.into()
    }
}
