//! Enums whose variants each have one stable word.

use super::Error;

/// Declares such an enum. A variant's word is its name in snake case, in JSON and as text alike.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($variants:tt)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        #[non_exhaustive]
        pub enum $name { $($variants)* }

        impl $name {
            /// The variant's name, as in JSON.
            pub fn as_str(self) -> &'static str {
                self.into()
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(word: &str) -> $crate::Result<Self> {
                $crate::model::parse_word(word)
            }
        }
    };
}
pub(crate) use words;

pub fn parse_word<T>(word: &str) -> Result<T, Error>
where
    T: strum::VariantArray + Into<&'static str> + Copy,
{
    let found = T::VARIANTS
        .iter()
        .copied()
        .find(|variant| (*variant).into().eq_ignore_ascii_case(&word.replace('-', "_")));
    found.ok_or_else(|| {
        let words: Vec<&str> = T::VARIANTS.iter().map(|variant| (*variant).into()).collect();
        Error::invalid(format!("{word:?} is not one of {}", words.join(", ")))
    })
}
