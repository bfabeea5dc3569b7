//! Macros that compile only while an item keeps its released form. They run nothing.

/// Each function still takes these arguments and returns this type. `it` stands for `self`, and
/// generic parameters go in square brackets.
macro_rules! functions {
    ($owner:ty { $(
        fn $name:ident $([$($generic:tt)*])? ($($argument:ident: $type:ty),*) $(-> $result:ty)?;
    )* }) => {
        #[allow(dead_code)]
        const _: () = {$(
            fn $name $(<$($generic)*>)? ($($argument: $type),*) $(-> $result)? {
                <$owner>::$name($($argument),*)
            }
        )*};
    };
}

/// Each field is still public and has this type.
macro_rules! fields {
    ($owner:ty { $($name:ident: $type:ty),* $(,)? }) => {
        const _: fn($owner) = |it| {$(
            let _: $type = it.$name;
        )*};
    };
}

/// Each variant still exists, and holds these types.
macro_rules! variants {
    ($owner:ty { $($name:ident $(($($type:ty),*))? $({$($field:ident: $field_type:ty),*})?),* $(,)? }) => {
        const _: fn() = || {
            type Owner = $owner;
            $(let _: Owner = Owner::$name
                $(($($crate::signatures::any::<$type>()),*))?
                $({$($field: $crate::signatures::any::<$field_type>()),*})?;)*
        };
    };
}

/// Each type in the brackets still has all the traits after them.
macro_rules! traits {
    ([$($type:ty),* $(,)?]: $($bound:tt)*) => {
        const _: fn() = || {
            fn has<T: $($bound)*>() {}
            $(has::<$type>();)*
        };
    };
}

pub(crate) use {fields, functions, traits, variants};

/// Stands for a value of any type, in code that never runs.
pub fn any<T>() -> T {
    unreachable!()
}
