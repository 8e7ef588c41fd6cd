//! A line of `kafka.authorizer.logger`, from any of Apache Kafka's authorizers.

use ferry_wire::clients::{ClientIdentity, UseKind};

use super::LogLine;

/// Reads `Principal = P is Allowed Operation = O from host = H on resource = R ...`.
pub fn read(line: &str) -> Option<LogLine> {
    let rest = line.split_once("Principal = ")?.1;
    let (decision, rest) = rest.split_once(" from host = ")?;
    let (decision, operation) = decision.rsplit_once(" = ")?;
    // KRaft's authorizer writes "operation", and the operation's name, in other letters.
    let (principal, verdict) = decision.rsplit_once(" is ")?;
    let is_allowed = match verdict.split(' ').next()? {
        "Allowed" => true,
        "Denied" => false,
        _ => return None,
    };
    let (host, resource) = rest.split_once(" on resource = ")?;
    let resource = match resource.rsplit_once(" for request = ") {
        Some((resource, _)) => resource,
        None => resource.trim_end_matches(" (kafka.authorizer.logger)"),
    };
    // Kafka 2.0 put the pattern's type between the resource's type and its name.
    let (kind, name) = resource.split_once(":LITERAL:").or_else(|| resource.split_once(':'))?;
    let used = match (&*kind.to_lowercase(), &*operation.to_lowercase()) {
        ("topic", "read" | "write") if !is_allowed => Some(UseKind::RefusedProduce),
        ("topic", "read") => Some(UseKind::Fetch),
        ("topic", "write") => Some(UseKind::Produce),
        ("group", "read") => Some(UseKind::Group),
        ("transactionalid", "write") => Some(UseKind::Transaction),
        _ => None,
    };
    Some(LogLine {
        identity: ClientIdentity {
            principal: principal.into(),
            host: host.into(),
            ..Default::default()
        },
        is_incidental: used.is_none(),
        is_exception: !is_allowed,
        uses: used.map(|kind| (kind, name.to_owned())).into_iter().collect(),
        ..LogLine::default()
    })
}
