//! An application whose instances elect a leader through a group, in a cutover with no stop.

use ferry_client::{ClientConfig, Connection, NewTopic};
use ferry_wire::text;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::{
    FindCoordinatorRequest, GroupId, JoinGroupRequest, LeaveGroupRequest, SyncGroupRequest,
};

use crate::cluster::{TestCluster, wait_until};
use crate::workspace::{START, Workspace, teams};

const GROUP: &str = "schema-registry";
const SWITCH: &str = "wait_for_clients: {quiet_for: 0s, timeout: 2s}, switch_over";

/// The one member of a registry's group. It leaves when it is dropped.
struct Registry<'a> {
    cluster: &'a TestCluster,
    connection: Connection,
    leave: LeaveGroupRequest,
}

impl<'a> Registry<'a> {
    fn join(cluster: &'a TestCluster) -> Self {
        Self::join_as(cluster, GROUP)
    }

    fn join_as(cluster: &'a TestCluster, group: &str) -> Self {
        let config = ClientConfig::new(&cluster.address).unwrap();
        let connection = cluster.wait(Connection::connect(&cluster.address, &config)).unwrap();
        let join = JoinGroupRequest::default()
            .with_group_id(GroupId(text(group)))
            .with_session_timeout_ms(600_000)
            .with_rebalance_timeout_ms(600_000)
            .with_protocol_type(text("sr"))
            .with_protocols(vec![JoinGroupRequestProtocol::default().with_name(text("v0"))]);
        let mut joined = Default::default();
        wait_until("the registry has joined", || {
            cluster.wait(connection.send_at(&FindCoordinatorRequest::default(), 0)).unwrap();
            joined = cluster.wait(connection.send_at(&join, 3)).unwrap();
            joined.error_code == 0
        });
        let sync = SyncGroupRequest::default()
            .with_group_id(join.group_id.clone())
            .with_member_id(joined.member_id.clone())
            .with_generation_id(joined.generation_id);
        assert_eq!(cluster.wait(connection.send_at(&sync, 2)).unwrap().error_code, 0);
        let leave = LeaveGroupRequest::default().with_group_id(join.group_id);
        Self { cluster, connection, leave: leave.with_member_id(joined.member_id) }
    }
}

impl Drop for Registry<'_> {
    fn drop(&mut self) {
        _ = self.cluster.wait(self.connection.send_at(&self.leave, 2));
    }
}

fn members_on_source(old: &TestCluster) -> usize {
    old.wait(old.client.describe_groups(&[GROUP.into()])).all().unwrap()[GROUP].members.len()
}

/// Its first run ends after the forwarding has begun.
fn wave(name: &str, topics: &str) -> String {
    let gate = format!("run: 'test -e {name} || ! touch {name}'");
    format!(
        "wave: {{name: {name}, topics: [{topics}], steps: [forward_clients, {gate}, {SWITCH}]}}"
    )
}

fn estate() -> (Workspace, TestCluster, TestCluster) {
    let (work, old, new) = teams(&[]);
    old.create(NewTopic::new("_schemas", 1, 1));
    (work, old, new)
}

#[test]
fn a_registry_that_leads_on_the_destination_holds_the_forwarding_up() {
    let (work, old, new) = estate();
    work.playbook(START).run().exits(0);
    let (direct, early) = (Registry::join(&old), Registry::join(&new));
    work.playbook(&format!("{START}, forward_clients: {{timeout: 1s}}"));
    work.run().exits(1).says("has a leader on each cluster");
    drop(direct);
    work.run().exits(1).says("has elected a leader here");
    drop(early);
    work.run().exits(0);
}

#[test]
fn a_registry_whose_group_is_not_relayed_moves_only_with_a_stop() {
    let (work, old, new) = estate();
    let direct = Registry::join(&old);
    let steps = format!("{START}, forward_clients: {{timeout: 1s}}, {SWITCH}");
    work.playbook_with("groups: {include: [reads-.*]}", &steps);
    work.migrate(&["plan", "p.yaml"]).advises("blocker", "torn", "leaves out schema-registry");
    work.run().exits(1).says("would have a leader on each cluster");
    assert!(!new.takes_writes("_schemas"));
    drop(direct);
    let _moved = Registry::join(&new);
    work.run().exits(0);
}

#[test]
fn a_group_whose_topics_are_unknown_must_be_listed_in_a_wave() {
    let (work, old, _new) = teams(&[]);
    let _direct = Registry::join(&old);
    let playbook = |groups: &str| {
        let first = format!("wave: {{name: a, topics: [a], steps: [forward_clients, {SWITCH}]}}");
        work.playbook(&format!(
            "{START}, {first}, wave: {{name: rest, {groups} steps: [forward_clients]}}"
        ));
    };
    playbook("");
    work.migrate(&["plan", "p.yaml"]).advises("blocker", "torn", GROUP);
    work.in_wave("run", "a").exits(3).says("List each under `groups`");
    playbook("groups: [schema-registry],");
    work.in_wave("run", "a").exits(0);
}

#[test]
fn the_group_does_not_switch_with_an_earlier_wave_that_alone_is_forwarded() {
    let (work, old, new) = estate();
    let later = "wave: {name: own, steps: [forward_clients: {timeout: 1s}]}";
    work.playbook(&format!("{START}, {}, {later}", wave("first", "a")));
    work.in_wave("run", "first").exits(1);
    let too_early = Registry::join(&new);
    work.in_wave("run", "first").exits(0);
    assert_eq!(members_on_source(&old), 1);
    let rejoined = Registry::join(&new);
    work.in_wave("run", "own").exits(1).says("has elected a leader here");
    drop((too_early, rejoined));
    work.in_wave("run", "own").exits(0);
}

#[test]
fn the_group_moves_with_its_own_wave_and_stays_until_that_is_rolled_back() {
    let (work, old, new) = estate();
    work.playbook(&format!("{START}, {}, {}", wave("own", "_schemas"), wave("later", "a, b, c")));
    let direct = Registry::join(&old);
    for name in ["own", "later"] {
        work.in_wave("run", name).exits(1);
    }
    work.in_wave("run", "own")
        .exits(1)
        .says("is a member of group \"schema-registry\" on the source");
    drop(direct);

    let moved = Registry::join(&new);
    assert_eq!(members_on_source(&old), 1);
    work.in_wave("run", "own").exits(0);
    wait_until("the source has let the member go", || members_on_source(&old) == 0);
    work.in_wave("rollback", "later").exits(0);
    std::fs::remove_file(work.path("later")).unwrap();
    work.in_wave("run", "later").exits(1).says("can now use either cluster");
    drop(moved);
    let restarted = Registry::join(&new);
    assert_eq!(members_on_source(&old), 0);
    drop(restarted);

    work.in_wave("rollback", "own").exits(0);
    std::fs::remove_file(work.path("own")).unwrap();
    work.in_wave("run", "own").exits(1).says("can now use either cluster");
    let _moved_again = Registry::join(&new);
    assert_eq!(members_on_source(&old), 1);
}

#[test]
fn a_waves_clients_include_the_group_until_its_last_member_has_moved() {
    let (work, old, new) = estate();
    let own = "name: own, topics: [_schemas], groups: [schema-registry], steps: [forward_clients]";
    work.playbook(&format!("{START}, wave: {{{own}}}, {}", wave("later", "a, b, c")));
    let direct = Registry::join(&old);
    work.in_wave("run", "own").exits(0);
    let listed = || {
        let clients = work.migrate(&["clients", "p.yaml", "--wave", "own", "--interval", "200ms"]);
        let client = &clients.events("wave_clients")[0]["clients"][0];
        ["name", "state"].map(|key| client[key].as_str().unwrap().to_owned())
    };
    assert_eq!(listed(), [GROUP, "not_moved"]);
    drop(direct);
    let _moved = Registry::join(&new);
    assert_eq!(listed(), [GROUP, "moved"]);
}

#[test]
fn a_group_that_is_left_out_holds_the_forwarding_up_while_its_topics_are_unknown() {
    let (work, old, _new) = estate();
    let (direct, _second) = (Registry::join(&old), Registry::join_as(&old, "second"));
    let groups = "groups: {include: ['.*'], exclude: [schema-registry]}";
    work.playbook_with(groups, &format!("{START}, forward_clients"));
    work.migrate(&["plan", "p.yaml"]).advises("blocker", "torn", "leaves out schema-registry");
    work.run().exits(3).says("leaves out schema-registry");
    drop(direct);
    work.run().exits(0);
}

#[test]
fn a_group_that_has_switched_with_the_wrong_wave_must_leave_the_source() {
    let (work, old, new) = teams(&[]);
    let first = wave("first", "a").replace("steps:", &format!("groups: [{GROUP}], steps:"));
    let own = "wave: {name: own, steps: [forward_clients: {timeout: 1s}]}";
    work.playbook(&format!("{START}, {first}, {own}"));
    work.in_wave("run", "first").exits(1);
    let moved = Registry::join(&new);
    work.in_wave("run", "first").exits(0);
    wait_until("the source has let the member go", || members_on_source(&old) == 0);
    drop(moved);
    let restarted = Registry::join(&old);
    work.in_wave("run", "own").exits(1).says("has switched, but has a leader on the source");
    drop(restarted);
    work.in_wave("run", "own").exits(0);
}
