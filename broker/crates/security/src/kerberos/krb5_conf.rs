//! The two things that Ferry reads from `krb5.conf`: the default realm and each realm's KDCs.

/// Returns the values of `key` in a `[section]` or in a `block = { ... }` of `krb5.conf`.
pub(super) fn values<'a>(conf: &'a str, place: &str, key: &str) -> Vec<&'a str> {
    let (mut places, mut values) = (Vec::new(), Vec::new());
    for line in conf.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        match line.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
            Some((block, "{")) => places.push(block),
            Some((name, value)) if name == key && places.last() == Some(&place) => {
                values.push(value)
            }
            None if line.starts_with('[') => places = vec![line.trim_matches(['[', ']'])],
            None if line.starts_with('}') => drop(places.pop()),
            _ => {}
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_realm_has_its_own_kdcs() {
        let conf = "[libdefaults]\n default_realm = A\n[realms]\n A = {\n kdc = a1\n# kdc = x\n kdc=a2:89\n }\nB = {\nkdc = b\n}";
        assert_eq!(
            (values(conf, "A", "kdc"), values(conf, "B", "kdc")),
            (vec!["a1", "a2:89"], vec!["b"])
        );
        assert_eq!(values(conf, "libdefaults", "default_realm"), ["A"]);
    }
}
