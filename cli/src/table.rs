//! Aligned columns for a terminal.

use std::io::{self, Write};

/// Writes `rows` under `heading`. Control characters in a cell are escaped.
pub fn write<const COLUMNS: usize>(
    output: &mut impl Write,
    heading: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) -> io::Result<()> {
    let mut lines = vec![heading.map(String::from)];
    lines.extend(rows.map(|row| row.map(|cell| printable(&cell))));
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        lines
            .iter()
            .map(|line| line[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    for line in &lines {
        let mut text = String::new();
        for (cell, width) in line.iter().zip(widths) {
            text += cell;
            text += &" ".repeat(width - cell.chars().count() + 2);
        }
        writeln!(output, "{}", text.trim_end())?;
    }
    Ok(())
}

/// Escapes whatever a terminal would not show as itself.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => shown.push(character),
            other => shown.extend(other.escape_debug()),
        }
    }
    shown
}

/// A cell for a value that may be unknown.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
