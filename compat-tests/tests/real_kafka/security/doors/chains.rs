//! One trust store's content, and the chains that are shown to those who trust it.

use super::Accepted::{self, Both, Neither, OnlyKafka};
use super::certificate::*;

pub const EMAIL_ADDRESS: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 9, 1];
const NETSCAPE_TYPE: &[u8] = &[0x60, 0x86, 0x48, 1, 0x86, 0xf8, 0x42, 1, 1];

pub struct Chains {
    pub root: Certificate,
    /// In PEM.
    pub trusted: String,
    pub cases: Vec<Chain>,
}

pub struct Chain {
    pub what: &'static str,
    /// Its subject, as Kafka spells it.
    pub name: &'static str,
    pub shown: Certificate,
    pub as_client: Accepted,
    pub as_server: Accepted,
}

impl Chains {
    pub fn make() -> Self {
        let root = Draft::authority("root").usage(KEY_CERT_SIGN).self_signed();
        let stranger = Draft::authority("stranger").self_signed();
        let short = |name| {
            Draft::version_1(name).standard(19, true, &der(SEQUENCE, &[&[1, 1, 0xff, 2, 1, 0]]))
        };
        let trusted = [
            Draft::leaf("ann").self_signed(),
            Draft::leaf("bob").purpose(1).issued_by(&stranger).alone(),
            Draft::version_1("no constraints")
                .usage(DIGITAL_SIGNATURE | KEY_CERT_SIGN)
                .self_signed(),
            Draft::authority("may not sign").usage(DIGITAL_SIGNATURE).self_signed(),
            Draft::version_1("old root").self_signed(),
            Draft::version_1("old client").issued_by(&stranger).alone(),
            Draft::authority("expired root").expired().self_signed(),
            Draft::authority("limited root").limited(true, DNS, b"a.test").self_signed(),
            Draft::authority("trusted branch").issued_by(&stranger).alone(),
            Draft::leaf("cy").expired().self_signed(),
            short("short root").self_signed(),
        ];
        let [
            ann,
            bob,
            bare,
            may_not_sign,
            old_root,
            old_client,
            expired_root,
            limited_root,
            branch,
            cy,
            short_root,
        ] = &trusted;

        let admin = || Draft::leaf("admin");
        let under = |draft: Draft| draft.issued_by(&root);
        let middle = || Draft::authority("middle");
        let (sound, limited) = (under(middle()), under(middle().limited(true, DNS, b"a.test")));
        let lower = Draft::authority("lower").issued_by(&sound);
        let lapsed = under(sound.draft.clone().expired());
        let loopback = [127, 0, 0, 0, 255, 0, 0, 0];
        let policy = der(SEQUENCE, &[&[0x80, 1, 0]]);
        let for_admin = [
            ("from the root", under(admin()).alone(), Both),
            ("shown with the root", under(admin()), Both),
            ("self-signed", admin().self_signed(), Neither),
            ("from a stranger", admin().issued_by(&stranger), Neither),
            (
                "from the root's namesake",
                admin().issued_by(&Draft::authority("root").self_signed()),
                Neither,
            ),
            ("expired", under(admin().expired()), Neither),
            ("from a trusted client", admin().issued_by(ann).alone(), Neither),
            ("shown with a trusted client", admin().issued_by(ann), Neither),
            ("from a trusted client of a stranger", admin().issued_by(bob), Neither),
            (
                "through a trusted client's authority",
                admin().issued_by(&middle().issued_by(ann)),
                Neither,
            ),
            ("version 1, from a trusted client", Draft::version_1("admin").issued_by(ann), Neither),
            ("from a root without basic constraints", admin().issued_by(bare), Neither),
            ("from a root that may not sign", admin().issued_by(may_not_sign), Neither),
            ("from a version 1 root", admin().issued_by(old_root), Both),
            ("from a trusted version 1 client", admin().issued_by(old_client), OnlyKafka),
            ("version 1", under(Draft::version_1("admin")), Both),
            ("from an expired root", admin().issued_by(expired_root), Both),
            (
                "within a root's limits",
                admin().also_named(DNS, b"b.a.test").issued_by(limited_root),
                Both,
            ),
            (
                "outside a root's limits",
                admin().also_named(DNS, b"b.test").issued_by(limited_root),
                OnlyKafka,
            ),
            ("from a trusted intermediate", admin().issued_by(branch), Both),
            (
                "below a root's path length",
                admin().issued_by(&middle().issued_by(short_root)),
                Both,
            ),
            ("through an intermediate", admin().issued_by(&sound), Both),
            ("without its intermediate", admin().issued_by(&sound).alone(), Neither),
            ("out of order", admin().issued_by(&lower).shown_with(&[&sound, &lower]), Both),
            (
                "in order, with a stray",
                under(admin()).shown_with(&[&under(Draft::authority("root"))]),
                Neither,
            ),
            ("through an expired intermediate", admin().issued_by(&lapsed), Neither),
            ("through a client", admin().issued_by(&under(Draft::leaf("eve"))), Neither),
            (
                "through a version 1 client",
                admin().issued_by(&under(Draft::version_1("eve"))),
                Neither,
            ),
            (
                "through one that may not sign",
                admin().issued_by(&under(middle().usage(DIGITAL_SIGNATURE))),
                Neither,
            ),
            (
                "past a path length",
                admin().issued_by(&middle().issued_by(&under(short("short")))),
                Neither,
            ),
            ("within limits", admin().also_named(DNS, b"b.a.test").issued_by(&limited), Both),
            ("outside limits", admin().also_named(DNS, b"b.test").issued_by(&limited), Neither),
            ("with a common name outside limits", admin().issued_by(&limited), Neither),
            (
                "with an excluded common name",
                admin().issued_by(&under(middle().limited(false, DNS, b"admin"))),
                Neither,
            ),
            (
                "without a required policy",
                admin().issued_by(&under(middle().standard(36, false, &policy))),
                Neither,
            ),
            ("whose key may sign", under(admin().usage(DIGITAL_SIGNATURE)), Both),
            ("whose key may not sign", under(admin().usage(KEY_ENCIPHERMENT)), Neither),
            ("for signing code", under(admin().purpose(3)), Neither),
            (
                "for Netscape's mail",
                under(admin().extension(NETSCAPE_TYPE, false, &[3, 2, 5, 0x20])),
                Neither,
            ),
            (
                "with an unknown critical extension",
                under(admin().standard(99, true, &[5, 0])),
                Neither,
            ),
            ("that names the root's serial number", under(admin().pointing_at(&root, 1)), Both),
            ("that names another serial number", under(admin().pointing_at(&root, 9)), Neither),
        ];
        let mailed =
            Draft::with_subject(&[attribute(EMAIL_ADDRESS, 0x16, b"a@b.test")]).no_authority();
        let others = [
            ("trusted itself", "CN=ann", ann.clone(), Both, Both),
            ("trusted itself, for servers", "CN=bob", bob.clone(), Both, Both),
            ("trusted itself, and expired", "CN=cy", cy.clone(), OnlyKafka, OnlyKafka),
            ("for servers", "CN=admin", under(admin().purpose(1)), Neither, Both),
            ("for clients", "CN=admin", under(admin().purpose(2)), Both, Neither),
            (
                "with a common name within limits",
                "CN=b.a.test",
                Draft::leaf("b.a.test").issued_by(&limited),
                Both,
                Both,
            ),
            (
                "with an address outside limits",
                "",
                Draft::leaf("192.0.2.1").issued_by(&under(middle().limited(true, IP, &loopback))),
                Neither,
                Neither,
            ),
            (
                "with an e-mail address outside limits",
                "",
                mailed.issued_by(&under(middle().limited(true, EMAIL, b"a.test"))),
                Neither,
                Neither,
            ),
            ("with no name", "", under(Draft::with_subject(&[]).no_authority()), Neither, Neither),
            (
                "with only an alternative name",
                "",
                under(Draft::with_subject(&[]).also_named(DNS, b"a.test")),
                Both,
                Both,
            ),
        ];
        let cases =
            for_admin.map(|(what, shown, verdict)| (what, "CN=admin", shown, verdict, verdict));
        let cases =
            cases.into_iter().chain(others).map(|(what, name, shown, as_client, as_server)| {
                Chain { what, name, shown, as_client, as_server }
            });
        let trusted = trusted.iter().chain([&root]).map(Certificate::pem).collect();
        Self { cases: cases.collect(), trusted, root }
    }
}
