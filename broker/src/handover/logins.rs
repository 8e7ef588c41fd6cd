//! A Kafka node calls its own broker and controller over the network, even if it is alone. So it
//! needs a login, and rights, that such a Ferry node has never used.

use std::net::{Ipv4Addr, ToSocketAddrs};

use ferry_metadata::config::keys;
use ferry_security::{ANONYMOUS, Mechanism, Requester, SaltedPassword, SecurityProtocol};
use ferry_wire::handover::Consequence::{Fails, Note};
use ferry_wire::security::{CLUSTER_NAME, Operation, ResourceType};

use super::listeners::{self, Used};
use super::mechanisms::{JAAS, enabled, login, mechanism_key, mechanism_setting, mechanism_toward};
use super::review::{Review, own_key};
use crate::config::{ListenerKind, view};

const SUPER_USERS: &str = keys::SUPER_USERS.name();

pub(super) fn check(review: &mut Review<'_>) {
    for listener in listeners::used(review) {
        if let Some(setting) = mechanism_setting(review, &listener.name)
            && let Some(principal) = principal(review, &listener, setting)
        {
            check_rights(review, &listener.name, &principal);
        }
    }
    check_idle_inter_broker_keys(review);
}

/// Returns `None` if the node could not log in, or if only the other side can tell as whom.
fn principal(review: &mut Review<'_>, listener: &Used, setting: &str) -> Option<String> {
    let (config, name) = (review.config, &listener.name);
    let mut certified = None;
    let rules = config.security.in_force();
    if let Some(tls) = rules.gates.get(name).and_then(|gate| gate.tls.as_ref()) {
        match tls.user_of_itself(&host(review, name)) {
            Ok(user) => certified = Some(user),
            Err(cause) => _ = review.find(Fails, format!("Kafka connects to its own listener {name} with that listener's stores, and would fail: {cause}.")),
        }
    }
    let user = match listener.protocol {
        SecurityProtocol::Plaintext => None,
        SecurityProtocol::Ssl => certified?,
        _ => Some(sasl_user(review, listener, setting)?),
    };
    Some(user.map_or(ANONYMOUS.into(), |user| format!("User:{user}")))
}

fn host(review: &Review<'_>, listener: &str) -> String {
    let own = review
        .config
        .listeners
        .iter()
        .find(|it| it.name == listener && it.kind == ListenerKind::Broker);
    match own.map(|it| &*it.advertised.host) {
        None => listeners::controller_address(review).host,
        Some("") => rustix::system::uname().nodename().to_string_lossy().into_owned(),
        Some(host) => host.into(),
    }
}

fn sasl_user(review: &mut Review<'_>, listener: &Used, setting: &str) -> Option<String> {
    let name = &listener.name;
    let Some(mechanism) = mechanism_toward(review, name) else {
        review.find(
            Fails,
            format!(
                "Kafka logs in on the listener {name}. Name a mechanism in {}.",
                own_key(name, "sasl.enabled.mechanisms")
            ),
        );
        return None;
    };
    if review.get(setting).unwrap_or("GSSAPI") != mechanism.name() {
        review.find(
            Fails,
            format!(
                "Kafka logs in on its own listener {name}, with a mechanism that is enabled there."
            ),
        );
        review.set(setting, mechanism.name());
    }
    if mechanism == Mechanism::Gssapi {
        let rules = review.config.security.in_force();
        let offers = &rules.gates.get(name)?.mechanisms;
        let user = offers.iter().find_map(|it| it.verifier.own_kerberos_user())?;
        let refusal = |cause| {
            _ = review.find(
                Fails,
                format!("Kafka logs in on its own listener {name}, and would fail: {cause}."),
            )
        };
        return user.map_err(refusal).ok();
    }
    let key = mechanism_key(name, mechanism, JAAS);
    if mechanism == Mechanism::OAuthBearer {
        let url = "sasl.oauthbearer.token.endpoint.url";
        if view(&review.values, name, mechanism.name()).contains_key(url) {
            review.find(Note, format!("The user of the node's own token on {name} must be a super user, if there is an authorizer. That was not checked."));
        } else {
            review.find(Fails, format!("Kafka logs in on its own listener {name}. Set {url}, and add clientId and clientSecret to {key}."));
        }
        return None;
    }
    let jaas = login(review, name, mechanism);
    let Some((user, password)) = jaas.options.get("username").zip(jaas.options.get("password"))
    else {
        review.find(Fails, format!("Kafka logs in on its own listener {name}. Add username=\"NAME\" password=\"PASSWORD\" to {key}, for a user that is only for the nodes."));
        return None;
    };
    let is_known = match mechanism {
        Mechanism::Scram(scram) => (review.image.scram_credential(user, scram))
            .is_some_and(|it| SaltedPassword::opens(it, password)),
        _ => !listener.is_own || jaas.options.get(&format!("user_{user}")) == Some(password),
    };
    if !is_known {
        review.find(Fails, format!("The listener {name} would refuse the username and password in {key}, with which Kafka logs in there. Correct them, or create that user."));
        return None;
    }
    let config = review.config;
    let is_among_voters =
        *name == config.quorum.listener && config.roles.controller && review.has_other_voters();
    if is_among_voters && matches!(mechanism, Mechanism::Scram(_)) {
        review.find(Fails, format!("Kafka's controllers learn SCRAM users only from a quorum that runs, so after a stop of all they elect no leader. Use PLAIN or certificates on the listener {name}."));
    }
    Some(user.clone())
}

fn check_rights(review: &mut Review<'_>, listener: &str, principal: &str) {
    let (config, image) = (review.config, review.image);
    let Some(authorizer) = &config.authorizer else { return };
    let is_toward_controller = listener == config.quorum.listener;
    let found = (host(review, listener), 0).to_socket_addrs().ok().and_then(|mut it| it.next());
    let requester =
        Requester { principal, address: found.map_or(Ipv4Addr::LOCALHOST.into(), |it| it.ip()) };
    let may = |operation| {
        authorizer.allows(requester, operation, image.acls_on(ResourceType::Cluster, CLUSTER_NAME))
    };
    let is_super_user =
        review.get(SUPER_USERS).unwrap_or_default().split(';').any(|it| it.trim() == principal);
    // A controller knows no ACL before the quorum runs, and until then lets in only super users.
    let is_among_voters =
        is_toward_controller && config.roles.controller && review.has_other_voters();
    let has_rights =
        may(Operation::ClusterAction) && (!is_toward_controller || may(Operation::Create));
    if is_super_user || has_rights && !is_among_voters {
        return;
    }
    let cause = format!(
        "Kafka calls its own listener {listener} as {principal}, who lacks the rights of a node."
    );
    if principal == ANONYMOUS && is_toward_controller && only_this_machine_is_anonymous(review) {
        review.find(Fails, format!("{cause} Every client must log in, so this line gives rights only to programs on this machine that connect to that listener. Securing the listener instead is safer."));
        review.append(SUPER_USERS, ';', principal);
    } else if principal == ANONYMOUS {
        review.find(Fails, format!("{cause} Have that listener ask for a certificate or a login, and name that user in {SUPER_USERS}. Naming {ANONYMOUS} there also works, but gives every right to all who connect without a login."));
    } else {
        review.find(
            Fails,
            format!("{cause} This line gives that user every right, so no client should share it."),
        );
        review.append(SUPER_USERS, ';', principal);
    }
}

fn only_this_machine_is_anonymous(review: &Review<'_>) -> bool {
    let asks_who = |it: &Used| {
        let wish = review.get(&review.key_for(&it.name, "ssl.client.auth"));
        it.protocol.has_sasl() || it.protocol.has_tls() && wish == Some("required")
    };
    let is_local = |it: &Used| {
        it.name == review.config.quorum.listener && listeners::is_on_loopback(review, &it.name)
    };
    review.image.brokers().count() == 1
        && listeners::used(review).iter().all(|it| asks_who(it) || is_local(it))
}

/// A node that is only a controller has no such listener, but Kafka holds its keys to the same rule.
fn check_idle_inter_broker_keys(review: &mut Review<'_>) {
    let (config, name) = (review.config, &review.config.inter_broker_listener);
    let protocol = crate::config::protocol_of(&config.settings(), name, ListenerKind::Broker);
    if config.roles.broker || !protocol.is_ok_and(SecurityProtocol::has_sasl) {
        return;
    }
    let mechanism: String = config.settings().get(keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL);
    if !enabled(review, name).iter().any(|it| it.name() == mechanism) {
        review.find(
            Fails,
            format!("Kafka wants the brokers' mechanism enabled for {name}, even on a controller."),
        );
        review.set(&own_key(name, "sasl.enabled.mechanisms"), &mechanism);
    }
}
