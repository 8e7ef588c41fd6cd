//! `migrate check`: validates a playbook, and touches no cluster.

use super::job::Job;
use crate::failure::Result;
use crate::playbook::Playbook;
use crate::report::{Event, Reporter};

pub fn check(job: &Job, reporter: &Reporter) -> Result<()> {
    job.history()?;
    let Playbook { name, source, destination, topics, groups, steps, .. } = &job.playbook;
    reporter.emit(Event::Valid {
        name,
        source: &source.bootstrap,
        destination: &destination.bootstrap,
        topics: topics.to_string(),
        groups: groups.to_string(),
        steps: steps.iter().map(|step| step.name).collect(),
    });
    Ok(())
}
