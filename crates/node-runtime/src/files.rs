//! Reads and writes the directories in which a runtime has its settings.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use tempfile::NamedTempFile;

pub const NEW_FILE_MODE: u32 = 0o644;

/// The runtime may read the file at any moment, so it is replaced in one step.
pub fn replace_file(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let directory = path.parent().ok_or(ErrorKind::NotFound)?;
    // The error of `tempfile` names a random path, which would make each failure read as a new one.
    let mut file = NamedTempFile::new_in(directory).map_err(|error| error.kind())?;
    file.write_all(text.as_bytes())?;
    file.as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    file.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}

/// The names in a directory, in order. One that does not exist has none.
pub fn names_in(directory: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut names = Vec::new();
    for entry in entries {
        names.extend(entry?.file_name().into_string());
    }
    names.sort();
    Ok(names)
}
