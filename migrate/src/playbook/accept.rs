//! The playbook's `accept`: findings that the operator has read, and takes on.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::field::Field;
use super::mistake::Mistake;

/// Pairs of a code and a subject.
#[derive(Debug, Clone, Default)]
pub struct Accept(Arc<BTreeSet<(&'static str, String)>>);

impl Accept {
    pub(super) fn read(list: Field<'_>) -> Result<Self, Mistake> {
        let entries = list.items()?.into_iter().map(read_entry);
        Ok(Self(Arc::new(entries.collect::<Result<_, _>>()?)))
    }

    pub fn has(&self, code: &'static str, subject: &str) -> bool {
        self.0.contains(&(code, subject.to_owned()))
    }
}

fn read_entry(entry: Field<'_>) -> Result<(&'static str, String), Mistake> {
    let keys = entry.keys(&["code", "subject"])?;
    let code = keys.required("code", "written_after_cut")?.code(&entry.codes.in_accept)?;
    // A group's name may hold `${`, so a subject is taken as it was typed.
    Ok((code, keys.required("subject", "\"orders:0\"")?.verbatim()?.to_owned()))
}
