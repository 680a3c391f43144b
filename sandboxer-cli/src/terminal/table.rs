//! Tables for a terminal. Cells hold other people's text, so control characters are escaped.

use console::{Alignment, measure_text_width, pad_str, style};
use serde_json::Value;

/// A heading and its rows.
pub fn rows<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let heading = heading.map(|cell| style(cell).bold().to_string());
    align(
        [heading]
            .into_iter()
            .chain(rows.into_iter().map(|row| row.map(|cell| escape(&cell))))
            .collect(),
    )
}

/// A row for each value in a JSON object, under its dotted name.
pub fn fields(record: &Value) -> String {
    fn collect(name: &str, value: &Value, rows: &mut Vec<[String; 2]>) {
        let mut row = |text: &str| rows.push([style(name).bold().to_string(), escape(text)]);
        match value {
            Value::Null => {}
            Value::String(text) => row(text),
            Value::Bool(_) | Value::Number(_) => row(&value.to_string()),
            Value::Array(items) => items.iter().for_each(|item| collect(name, item, rows)),
            Value::Object(fields) => fields.iter().for_each(|(key, value)| {
                collect(format!("{name}.{key}").trim_start_matches('.'), value, rows);
            }),
        }
    }
    let mut rows = Vec::new();
    collect("", record, &mut rows);
    align(rows)
}

/// An argv as a person would type it.
pub fn command_line(argv: &[String]) -> String {
    let is_plain = |arg: &str| {
        !arg.is_empty() && arg.chars().all(|c| c.is_alphanumeric() || "-_./=:,+@%".contains(c))
    };
    let words = argv.iter().map(|arg| {
        if is_plain(arg) { arg.clone() } else { format!("'{}'", arg.replace('\'', r"'\''")) }
    });
    escape(&words.collect::<Vec<_>>().join(" "))
}

pub fn escape(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() })
        .collect()
}

pub fn align<const N: usize>(rows: Vec<[String; N]>) -> String {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells =
            row.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        format!("{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

#[test]
fn a_cell_cannot_drive_the_terminal() {
    console::set_colors_enabled(false);
    let table = rows(["A", "B"], [["\x1b[2Jé".into(), "x\ny".into()]]);
    assert_eq!(table, "A           B\n\\u{1b}[2Jé  x\\ny\n");
}
