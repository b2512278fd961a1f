//! Enums whose variants are named by strings in a sweep file.

/// An enum whose variants have string names. The first variant is the default.
pub trait Choice: Copy + PartialEq + 'static {
    /// Each variant with its name, in declaration order.
    const VARIANTS: &[(&str, Self)];

    /// Returns the variant called `name`, ignoring ASCII case.
    fn from_name(name: &str) -> Option<Self> {
        Self::VARIANTS
            .iter()
            .find(|(variant_name, _)| variant_name.eq_ignore_ascii_case(name))
            .map(|&(_, choice)| choice)
    }

    /// Returns the variant's name.
    fn as_str(self) -> &'static str {
        Self::VARIANTS.iter().find(|(_, choice)| *choice == self).map_or("", |(name, _)| name)
    }
}

/// Declares an enum that implements [`Choice`] and is serialized by its variants' names.
#[macro_export]
macro_rules! choice {
    ($(#[$attribute:meta])* $enum_name:ident: $($variant:ident = $name:literal),+) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum $enum_name {
            #[default]
            $(#[serde(rename = $name)] $variant),+
        }

        impl $crate::Choice for $enum_name {
            const VARIANTS: &[(&str, Self)] = &[$(($name, Self::$variant)),+];
        }
    };
}
