//! Prints each row as it is measured.

use anyhow::{Result, ensure};

use super::row::Row;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Table,
    JsonLines,
}

pub struct Report {
    format: Format,
    misses: usize,
}

impl Report {
    pub fn begin(format: Format) -> Self {
        if format == Format::Table {
            println!("{}", Row::header());
        }
        Self { format, misses: 0 }
    }

    pub fn push(&mut self, row: Row) {
        self.misses += usize::from(!row.is_met());
        match self.format {
            Format::Table => println!("{row}"),
            Format::JsonLines => println!("{}", serde_json::json!(row)),
        }
    }

    pub fn extend(&mut self, rows: impl IntoIterator<Item = Row>) {
        for row in rows {
            self.push(row);
        }
    }

    /// Fails if a target was missed.
    pub fn end(self) -> Result<()> {
        let misses = self.misses;
        ensure!(misses == 0, "{misses} of the figures missed their targets");
        Ok(())
    }
}
