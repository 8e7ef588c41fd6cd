//! The properties files that a playbook names.

use std::path::{Path, PathBuf};

use ferry_client::{Properties, Providers, read_properties};

use super::field::Field;
use super::mistake::Mistake;

/// Reads the file that `field` names, and resolves its config providers.
pub(super) fn read_named(
    field: Field<'_>,
    folder: &Path,
) -> Result<(PathBuf, Properties), Mistake> {
    let path = folder.join(field.text()?);
    let mut properties = read_properties(&path).map_err(|error| {
        let remedy = "Name a Java properties file; its path starts at the playbook's folder.";
        field.mistake(error.to_string(), remedy)
    })?;
    let resolved = Providers::declared_in(&properties).and_then(|it| it.resolve(&mut properties));
    resolved.map_err(|problem| setting_mistake(field, &format!("`{}`", field.name), &problem))?;
    Ok((path, properties))
}

/// The client words a fault as "cause; remedy".
pub(super) fn setting_mistake(field: Field<'_>, subject: &str, problem: &str) -> Mistake {
    let (cause, remedy) = problem.split_once("; ").unwrap_or((problem, "correct it"));
    let (first, rest) = remedy.split_at_checked(1).unwrap_or(("", remedy));
    field.mistake(format!("{subject}: {cause}"), format!("{}{rest}.", first.to_uppercase()))
}
