//! Runs a migration playbook and proves the result.
