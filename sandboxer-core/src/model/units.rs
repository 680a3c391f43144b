//! Durations and sizes, as people write them.

use std::time::Duration;

use crate::{Error, Result};

/// Ten years. Any clock can add this much without overflowing.
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(3650 * 86_400);

const SECOND: u128 = 1_000_000_000;

/// Each unit's spellings and its value, largest first. The first spelling is the one we write.
type Units = [(&'static [&'static str], u128)];

const TIME: &Units = &[
    (&["d", "day", "days"], 86_400 * SECOND),
    (&["h", "hr", "hrs", "hour", "hours"], 3_600 * SECOND),
    (&["m", "min", "mins", "minute", "minutes"], 60 * SECOND),
    (&["s", "sec", "secs", "second", "seconds"], SECOND),
    (&["ms", "msec", "millisecond", "milliseconds"], 1_000_000),
    (&["us", "µs"], 1_000),
    (&["ns"], 1),
];

/// A lone letter is binary, as it is to Docker.
const SIZE: &Units = &[
    (&["TiB", "Ti", "t"], 1 << 40),
    (&["TB"], 1_000_000_000_000),
    (&["GiB", "Gi", "g"], 1 << 30),
    (&["GB"], 1_000_000_000),
    (&["MiB", "Mi", "m"], 1 << 20),
    (&["MB"], 1_000_000),
    (&["KiB", "Ki", "k"], 1 << 10),
    (&["kB"], 1_000),
    (&["B", "byte", "bytes"], 1),
];

/// Reads seconds (`90`, `0.5`) or text (`90s`, `5 min`, `1h30m`), of up to ten years. That is what `never` means.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let mut rest = text.trim();
    if rest.eq_ignore_ascii_case("never") {
        return Ok(MAX_DURATION);
    }
    let mut total = term(&mut rest, TIME, Some(SECOND));
    while total.is_some() && !rest.is_empty() {
        total =
            total.zip(term(&mut rest, TIME, None)).and_then(|(sum, more)| sum.checked_add(more));
    }
    let nanos = total.ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a duration"))
            .with_hint("write seconds, or text such as 90s, 5 min or 1h30m")
    })?;
    let duration =
        u64::try_from(nanos).map(Duration::from_nanos).ok().filter(|it| *it <= MAX_DURATION);
    duration.ok_or_else(|| Error::invalid(format!("{text:?} is longer than ten years")))
}

/// Reads bytes (`4096`) or text (`512MiB`, `2 GB`, `512m`). `MB` is decimal; `MiB` and `m` are binary.
pub fn parse_size(text: &str) -> Result<u64> {
    let mut rest = text.trim();
    let bytes = term(&mut rest, SIZE, Some(1)).filter(|_| rest.is_empty());
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a size"))
            .with_hint("write bytes, or text such as 512MiB, 2 GB or 512m")
    })
}

/// Takes a number and its unit off the front of `rest`. `bare` is the unit of a number with none.
fn term(rest: &mut &str, units: &Units, bare: Option<u128>) -> Option<u128> {
    let number = take_while(rest, |c| c.is_ascii_digit() || c == '.');
    let scale = match take_while(rest, char::is_alphabetic) {
        "" if rest.is_empty() => bare?,
        unit => {
            units
                .iter()
                .find(|(names, _)| names.iter().any(|name| name.eq_ignore_ascii_case(unit)))?
                .1
        }
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    Some(digits.checked_mul(scale)? / 10u128.checked_pow(fraction.len() as u32)?)
}

fn take_while<'a>(rest: &mut &'a str, wanted: impl Fn(char) -> bool) -> &'a str {
    let (taken, after) = rest.split_at(rest.find(|c| !wanted(c)).unwrap_or(rest.len()));
    *rest = after.trim_start();
    taken
}

/// The text that [`parse_duration`] reads back exactly. Days are written as hours.
pub(crate) fn format_duration(duration: Duration) -> String {
    let (mut text, mut nanos) = (String::new(), duration.as_nanos());
    for (names, scale) in &TIME[1..] {
        if nanos >= *scale {
            text += &format!("{}{}", nanos / scale, names[0]);
            nanos %= scale;
        }
    }
    if text.is_empty() { "0s".into() } else { text }
}

/// The text that [`parse_size`] reads back exactly.
pub(crate) fn format_size(bytes: u64) -> String {
    let bytes = u128::from(bytes);
    match SIZE.iter().find(|(_, scale)| bytes >= *scale && bytes % scale == 0) {
        Some((names, scale)) => format!("{}{}", bytes / scale, names[0]),
        None => "0B".into(),
    }
}

/// For `#[serde(with)]`: a duration as a number of seconds, or none.
pub(crate) mod seconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(duration: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
        duration.map(|duration| duration.as_secs_f64()).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
        let seconds = Option::deserialize(from)?.map(Duration::try_from_secs_f64);
        seconds.transpose().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn durations_read_as_people_write_them() {
        for (text, millis) in [
            ("90", 90_000),
            ("0.5", 500),
            ("90s", 90_000),
            (" 5 min ", 300_000),
            ("5\u{a0}Minutes", 300_000),
            ("1h30m", 5_400_000),
            ("1 h 30 m", 5_400_000),
            ("1.5h", 5_400_000),
            ("2d", 172_800_000),
        ] {
            assert_eq!(parse_duration(text).unwrap().as_millis(), millis, "{text}");
        }
        for text in
            ["", "s", "-5s", "1h30", "1,5h", "1.2.3", "1 000", "5 months", "1e3", "inf", "3651d"]
        {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_read_as_people_write_them() {
        for (text, bytes) in [
            ("4096", 4096),
            ("512MiB", 512 << 20),
            ("512m", 512 << 20),
            ("512 MB", 512_000_000),
            ("2gb", 2_000_000_000),
            ("1.5 GiB", 3 << 29),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "MB", "-1", "1,024", "1G 5M", "5 megs", "99999999TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_duration_reads_back(nanos in 0..=MAX_DURATION.as_nanos() as u64) {
            let duration = Duration::from_nanos(nanos);
            prop_assert_eq!(parse_duration(&format_duration(duration)).unwrap(), duration);
        }

        #[test]
        fn a_size_reads_back(count: u32, unit in prop::sample::select(SIZE)) {
            let bytes = u64::from(count).saturating_mul(unit.1 as u64);
            prop_assert_eq!(parse_size(&format_size(bytes)).unwrap(), bytes);
        }

        #[test]
        fn spaces_and_case_do_not_matter(number in "[0-9]{1,3}(\\.[0-9]{1,3})?", gap in " {0,2}") {
            let (time, size) = (format!("{number}{gap}MIN"), format!("{number}{gap}mib"));
            prop_assert_eq!(parse_duration(&time).unwrap(), parse_duration(&format!("{number}m")).unwrap());
            prop_assert_eq!(parse_size(&size).unwrap(), parse_size(&format!("{number}MiB")).unwrap());
        }

        #[test]
        fn any_text_is_refused_or_in_range(text in "[0-9]{0,45}[0-9.dhmsµ -]{0,45}|\\PC*") {
            prop_assert!(parse_duration(&text).ok().is_none_or(|duration| duration <= MAX_DURATION));
            prop_assert!(parse_size(&text).is_err() || text.contains(|c: char| c.is_ascii_digit()));
        }
    }
}
