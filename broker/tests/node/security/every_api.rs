//! Every advertised API, as a stranger, as a user without its rights and as one with just those.

use std::collections::BTreeSet;

use ferry_client::{ClientError, Connection, Properties};
use ferry_mirror::calls::*;
use ferry_wire::forwarding::*;
use ferry_wire::mirror::*;
use ferry_wire::mirror_back::*;
use ferry_wire::security::ImportScramCredentialsRequest;
use ferry_wire::security::Operation::{self, Alter, ClusterAction, Describe};
use ferry_wire::synchronous::*;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::walk::{self, PASSWORD, Row, broker_rows, cluster, row};
use super::{Secured, connect, login, reserve_port};

fn on_cluster<R: Request<Response: std::fmt::Debug> + Default + Clone + 'static>(
    operation: Operation,
) -> Row {
    row(R::VERSIONS.max, &[cluster(operation)], R::default())
}

fn between_mirrors<R: Request<Response: Answer> + Default + Clone + 'static>(
    operation: Operation,
) -> Row {
    walk::row_shown_by(0, &[cluster(operation)], R::default(), |response| {
        format!("{:?}", response.status())
    })
}

fn ferry_rows() -> Vec<Row> {
    vec![
        on_cluster::<ListMirrorsRequest>(Describe),
        on_cluster::<DescribeMirrorsRequest>(Describe),
        on_cluster::<ferry_wire::clients::DescribeClientsRequest>(Describe),
        between_mirrors::<MirrorHistoryRequest>(Describe),
        on_cluster::<ferry_wire::handover::CheckHandoverRequest>(Operation::DescribeConfigs),
        on_cluster::<CreateMirrorRequest>(Alter),
        on_cluster::<StartMirrorRequest>(Alter),
        on_cluster::<RestartMirrorRequest>(Alter),
        on_cluster::<StopMirrorRequest>(Alter),
        on_cluster::<DeleteMirrorRequest>(Alter),
        on_cluster::<SyncMirrorGroupsRequest>(Alter),
        on_cluster::<AlterMirrorRequest>(Alter),
        on_cluster::<SteerMirrorRequest>(Alter),
        on_cluster::<ForwardMirrorRequest>(Alter),
        on_cluster::<UnforwardMirrorRequest>(Alter),
        on_cluster::<StartMirrorBackRequest>(Alter),
        on_cluster::<StopMirrorBackRequest>(Alter),
        on_cluster::<PromoteMirrorRequest>(Alter),
        on_cluster::<DescribeForwardingRequest>(Describe),
        on_cluster::<AttachMirrorRequest>(Alter),
        on_cluster::<ConfirmMirrorRequest>(Alter),
        on_cluster::<DetachMirrorRequest>(Alter),
        between_mirrors::<ForwardingTaskRequest>(ClusterAction),
        between_mirrors::<RunSwitchRequest>(ClusterAction),
        on_cluster::<ImportScramCredentialsRequest>(Alter),
        between_mirrors::<ReadMirrorStatesRequest>(ClusterAction),
        between_mirrors::<WriteMirrorStatesRequest>(ClusterAction),
        between_mirrors::<DescribeMirrorLogsRequest>(ClusterAction),
        between_mirrors::<StoreMirrorOffsetsRequest>(ClusterAction),
        between_mirrors::<RefreshMirrorRequest>(ClusterAction),
        between_mirrors::<ListMirrorOffsetsRequest>(ClusterAction),
        on_cluster::<ferry_replica::replication::ReadReplicaRequest>(ClusterAction),
    ]
}

/// Where these have an API, they take the place of the broker's rows.
fn controller_rows() -> Vec<Row> {
    vec![
        row(1, &[cluster(Alter)], DescribeClusterRequest::default().with_endpoint_type(2)),
        on_cluster::<VoteRequest>(ClusterAction),
        on_cluster::<BeginQuorumEpochRequest>(ClusterAction),
        on_cluster::<EndQuorumEpochRequest>(ClusterAction),
        on_cluster::<FetchRequest>(ClusterAction),
        on_cluster::<UpdateRaftVoterRequest>(ClusterAction),
        on_cluster::<FetchSnapshotRequest>(ClusterAction),
        on_cluster::<BrokerRegistrationRequest>(ClusterAction),
        on_cluster::<BrokerHeartbeatRequest>(ClusterAction),
        on_cluster::<AlterPartitionRequest>(ClusterAction),
        on_cluster::<AllocateProducerIdsRequest>(ClusterAction),
        on_cluster::<AssignReplicasToDirsRequest>(ClusterAction),
        on_cluster::<EnvelopeRequest>(ClusterAction),
        between_mirrors::<ChangeMirrorRequest>(ClusterAction),
    ]
}

async fn open(address: &str, settings: Properties) -> Connection {
    connect(address, settings).await.unwrap().connection
}

/// `secured` takes PLAIN logins, and `anonymous` takes none.
async fn check_listener(mut rows: Vec<Row>, secured: &str, anonymous: &str) {
    let advertised = open(secured, Properties::new()).await;
    let advertised = advertised.send_at(&ApiVersionsRequest::default(), 0).await.unwrap().api_keys;
    let keys = BTreeSet::from_iter(advertised.iter().map(|api| api.api_key));
    rows.retain(|row| keys.contains(&row.key));
    assert_eq!(BTreeSet::from_iter(rows.iter().map(|row| row.key)), keys, "each API needs a row");

    let mut faults = Vec::new();
    for row in &rows {
        let is_handshake = [ApiVersionsRequest::KEY, SaslHandshakeRequest::KEY].contains(&row.key);
        let before_login = (row.send)(open(secured, Properties::new()).await, row.version).await;
        assert_eq!(before_login.is_ok(), is_handshake, "{}: {before_login:?}", row.name);

        let (stranger, api) = (
            open(anonymous, Properties::new()).await,
            advertised.iter().find(|it| it.api_key == row.key).unwrap(),
        );
        faults.extend(row.fault(0, &(row.send)(stranger.clone(), row.version).await.unwrap()));
        // A refusal must fit each version. Our own client refuses a request that does not.
        for version in api.min_version..=api.max_version {
            let answer = (row.send)(stranger.clone(), version).await;
            assert!(
                !matches!(answer, Err(ClientError::Disconnected { .. })),
                "{} v{version}",
                row.name
            );
        }
    }
    faults.extend(
        walk::walk(&rows, async |user| open(secured, login("PLAIN", user, PASSWORD)).await).await,
    );
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[tokio::test]
async fn every_advertised_api_asks_for_its_rights() {
    let for_brokers = || Vec::from_iter(broker_rows().into_iter().chain(ferry_rows()));
    let mut for_controllers = for_brokers();
    for_controllers.retain(|row| controller_rows().iter().all(|own| own.key != row.key));
    for_controllers.extend(controller_rows());
    let (users, acls) =
        walk::users(&Vec::from_iter(for_brokers().into_iter().chain(controller_rows())));

    let [(_a, broker), (_b, controller), (_c, open_controller)] = [(); 3].map(|()| reserve_port());
    let listeners = format!(
        "PLAINTEXT://127.0.0.1:0,SASL_PLAINTEXT://{broker},CONTROLLER://{controller},OPEN://{open_controller}"
    );
    let settings = [
        ("listeners", &*listeners),
        ("controller.listener.names", "CONTROLLER,OPEN"),
        (
            "listener.security.protocol.map",
            "PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT,OPEN:PLAINTEXT",
        ),
        ("sasl.enabled.mechanisms", "PLAIN"),
        ("sasl.jaas.config", &users),
        ("super.users", "User:admin"),
        ("offsets.topic.num.partitions", "1"),
        ("transaction.state.log.num.partitions", "1"),
    ];
    let node = Secured::start("SASL_PLAINTEXT", &settings).await.node;
    let admin = connect(&broker, login("PLAIN", "admin", PASSWORD)).await.unwrap();
    walk::prepare(&admin.cluster, &acls).await.unwrap();
    check_listener(for_brokers(), &broker, &node.address).await;
    check_listener(for_controllers, &controller, &open_controller).await;
}
