//! A table of Kafka's APIs on a broker's listener, with the rights that each needs. The tests
//! against real Kafka walk it too, which shows that the answers in it are Apache Kafka's.

use std::fmt::Debug;

use ferry_client::{ClientError, Connection};
use ferry_wire::batch::BatchBuilder;
use ferry_wire::security::Operation::{self, *};
use ferry_wire::security::{Acl, CLUSTER_NAME, ResourceType};
use ferry_wire::{Now, text, topic_name};
use futures::future::LocalBoxFuture;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

/// Both exist before the walk: a topic of one partition, and a group with an offset in it.
pub const TOPIC: &str = "walked-topic";
pub const GROUP: &str = "walked-group";
const TRANSACTION: &str = "walked-transaction";
pub const PASSWORD: &str = "walker";

const DENIALS: [ResponseError; 4] = [
    TopicAuthorizationFailed,
    GroupAuthorizationFailed,
    ClusterAuthorizationFailed,
    TransactionalIdAuthorizationFailed,
];

/// A right, and how the answer shows that just this one is missing.
pub type Need = (Operation, ResourceType, &'static str, Lack);

#[derive(Debug, Clone, Copy)]
pub enum Lack {
    Error(ResponseError),
    /// The answer leaves the resource out.
    Silence,
}

pub fn cluster(operation: Operation) -> Need {
    (operation, ResourceType::Cluster, CLUSTER_NAME, Lack::Error(ClusterAuthorizationFailed))
}

fn topic(operation: Operation) -> Need {
    (operation, ResourceType::Topic, TOPIC, Lack::Error(TopicAuthorizationFailed))
}

fn group(operation: Operation) -> Need {
    (operation, ResourceType::Group, GROUP, Lack::Error(GroupAuthorizationFailed))
}

fn transaction(operation: Operation) -> Need {
    (
        operation,
        ResourceType::TransactionalId,
        TRANSACTION,
        Lack::Error(TransactionalIdAuthorizationFailed),
    )
}

fn hidden((operation, kind, name, _): Need) -> Need {
    (operation, kind, name, Lack::Silence)
}

/// Gives the answer as `Debug` shows it.
type Sender = dyn Fn(Connection, i16) -> LocalBoxFuture<'static, Result<String, ClientError>>;

pub struct Row {
    pub key: i16,
    pub name: &'static str,
    pub version: i16,
    /// In the order in which they are checked.
    pub needs: Vec<Need>,
    pub send: Box<Sender>,
}

pub fn row<R: Request<Response: Debug> + Clone + 'static>(
    version: i16,
    needs: &[Need],
    request: R,
) -> Row {
    row_shown_by(version, needs, request, |response| format!("{response:?}"))
}

pub fn row_shown_by<R: Request + Clone + 'static>(
    version: i16,
    needs: &[Need],
    request: R,
    show: fn(R::Response) -> String,
) -> Row {
    let send = move |connection: Connection, version| -> LocalBoxFuture<'static, _> {
        let request = request.clone();
        Box::pin(async move { connection.send_at(&request, version).await.map(show) })
    };
    let name = std::any::type_name::<R>().rsplit("::").next().unwrap_or_default();
    Row { key: R::KEY, name, version, needs: needs.into(), send: Box::new(send) }
}

impl Row {
    /// The user who has the first `count` of its needs. Rows with the same needs share users.
    pub fn user(&self, count: usize) -> String {
        let rights = self.needs[..count]
            .iter()
            .map(|(operation, _, name, _)| format!("_{operation}_{name}"));
        format!("u{}", String::from_iter(rights)).replace('-', "_")
    }

    /// What is wrong with the answer to that user, if anything.
    pub fn fault(&self, count: usize, answer: &str) -> Option<String> {
        let codes = answer.split("error_code: ").skip(1);
        let codes = codes.filter_map(|rest| rest.split([',', ' ']).next()?.parse().ok());
        let errors: Vec<_> = codes.filter_map(ResponseError::try_from_code).collect();
        let is_right = match self.needs.get(count) {
            Some((.., Lack::Error(expected))) => {
                !errors.is_empty() && errors.iter().all(|it| it == expected)
            }
            Some((.., name, Lack::Silence)) => errors.is_empty() && !answer.contains(name),
            None => {
                let mut listed = self.needs.iter().filter(|need| matches!(need.3, Lack::Silence));
                !errors.iter().any(|error| DENIALS.contains(error))
                    && listed.all(|need| answer.contains(need.2))
            }
        };
        (!is_right).then(|| {
            format!("{} answered {} with {errors:?}: {answer}", self.name, self.user(count))
        })
    }
}

/// The JAAS line of a PLAIN listener with every user, and their ACLs.
pub fn users(rows: &[Row]) -> (String, Vec<Acl>) {
    let (mut names, mut acls) =
        (std::collections::BTreeSet::from(["admin".to_owned()]), Vec::new());
    for (row, count) in
        rows.iter().flat_map(|row| (0..=row.needs.len()).map(move |count| (row, count)))
    {
        if names.insert(row.user(count)) {
            let principal = format!("User:{}", row.user(count));
            acls.extend(
                row.needs[..count].iter().map(|it| Acl::allow(&principal, it.0, it.1, it.2)),
            );
        }
    }
    let users: String = names.iter().map(|name| format!(" user_{name}=\"{PASSWORD}\"")).collect();
    (format!("org.apache.kafka.common.security.plain.PlainLoginModule required{users};"), acls)
}

/// Sends each row as a user with none of its needs, with each more, and with all. Returns the faults.
pub async fn walk(rows: &[Row], log_in: impl AsyncFn(&str) -> Connection) -> Vec<String> {
    let mut faults = Vec::new();
    for row in rows {
        for count in 0..=row.needs.len() {
            faults.extend(match (row.send)(log_in(&row.user(count)).await, row.version).await {
                Ok(answer) => row.fault(count, &answer),
                Err(error) => Some(format!("{} failed for {}: {error}", row.name, row.user(count))),
            });
        }
    }
    faults
}

/// A message with these fields set. `[...]` is a list of one message.
macro_rules! make {
    ($request:ident) => { $request::default() };
    ($request:ident, $($fields:tt)*) => {{
        let mut request = $request::default();
        make!(@set request $($fields)*);
        request
    }};
    (@set $target:ident) => {};
    (@set $target:ident $(,)? $field:ident: [$($inner:tt)*] $($rest:tt)*) => {
        $target.$field.push(Default::default());
        if let Some(_item) = $target.$field.last_mut() {
            make!(@set _item $($inner)*);
        }
        make!(@set $target $($rest)*);
    };
    (@set $target:ident $(,)? $field:ident = $value:expr $(, $($rest:tt)*)?) => {
        $target.$field = $value;
        make!(@set $target $($($rest)*)?);
    };
}

/// Those that remove the group and the topic come last.
#[rustfmt::skip]
pub fn broker_rows() -> Vec<Row> {
    let (t, g) = (|| topic_name(TOPIC), || GroupId(text(GROUP)));
    let x = || TransactionalId(text(TRANSACTION));
    let batch = || Some(BatchBuilder::new(Now::read().wall).push(None, Some(b"v")).finish().into());
    let by_name = metadata_request::MetadataRequestTopic::default().with_name(Some(t()));
    let asked = offset_fetch_request::OffsetFetchRequestTopic::default().with_name(t()).with_partition_indexes(vec![0]);
    let follower = (ClusterAction, ResourceType::Cluster, CLUSTER_NAME, Lack::Error(TopicAuthorizationFailed));
    let idempotent = (Write, ResourceType::Topic, TOPIC, Lack::Error(ClusterAuthorizationFailed));
    vec![
        row(3, &[], make!(ApiVersionsRequest, client_software_name = text("a"), client_software_version = text("1"))),
        row(2, &[], make!(SaslAuthenticateRequest)),
        row(1, &[], make!(SaslHandshakeRequest, mechanism = text("PLAIN"))),
        row(1, &[], make!(DescribeClusterRequest)),
        row(9, &[topic(Write)], make!(ProduceRequest, acks = 1, topic_data: [name = t(), partition_data: [records = batch()]])),
        row(12, &[topic(Read)], make!(FetchRequest, topics: [topic = t(), partitions: []])),
        row(12, &[follower], make!(FetchRequest, replica_id = BrokerId(7), topics: [topic = t(), partitions: []])),
        row(7, &[topic(Describe)], make!(ListOffsetsRequest, replica_id = BrokerId(-1), topics: [name = t(), partitions: []])),
        row(4, &[topic(Describe)], make!(OffsetForLeaderEpochRequest, topics: [topic = t(), partitions: []])),
        row(2, &[topic(Delete)], make!(DeleteRecordsRequest, topics: [name = t(), partitions: []])),
        row(12, &[topic(Describe)], make!(MetadataRequest, topics = Some(vec![by_name]))),
        row(12, &[hidden(topic(Describe))], make!(MetadataRequest, topics = None)),
        row(0, &[topic(Describe)], make!(DescribeTopicPartitionsRequest, topics: [name = t()])),
        row(0, &[hidden(topic(Describe))], make!(DescribeTopicPartitionsRequest)),
        row(4, &[cluster(Describe)], make!(DescribeLogDirsRequest)),
        row(2, &[cluster(Alter)], make!(AlterReplicaLogDirsRequest, dirs: [topics: [name = t(), partitions = vec![0]]])),
        row(4, &[topic(DescribeConfigs)], make!(DescribeConfigsRequest, resources: [resource_type = 2, resource_name = text(TOPIC)])),
        row(4, &[cluster(DescribeConfigs)], make!(DescribeConfigsRequest, resources: [resource_type = 4])),
        row(1, &[cluster(DescribeConfigs)], make!(ListConfigResourcesRequest)),
        row(2, &[topic(AlterConfigs)], make!(AlterConfigsRequest, resources: [resource_type = 2, resource_name = text(TOPIC)])),
        row(1, &[topic(AlterConfigs)], make!(IncrementalAlterConfigsRequest, resources: [resource_type = 2, resource_name = text(TOPIC)])),
        row(1, &[cluster(AlterConfigs)], make!(IncrementalAlterConfigsRequest, resources: [resource_type = 4])),
        row(7, &[topic(Create)], make!(CreateTopicsRequest, timeout_ms = 60_000, topics: [name = t(), num_partitions = 0, replication_factor = 1])),
        row(3, &[topic(Alter)], make!(CreatePartitionsRequest, timeout_ms = 60_000, topics: [name = t(), count = 1])),
        row(2, &[cluster(Alter)], make!(ElectLeadersRequest)),
        row(0, &[cluster(Alter)], make!(AlterPartitionReassignmentsRequest)),
        row(0, &[cluster(Describe)], make!(ListPartitionReassignmentsRequest)),
        row(0, &[cluster(Alter)], make!(UnregisterBrokerRequest, broker_id = BrokerId(7))),
        row(1, &[cluster(Alter)], make!(UpdateFeaturesRequest)),
        row(0, &[cluster(Alter)], make!(AddRaftVoterRequest, cluster_id = Some(text("another")))),
        row(0, &[cluster(Alter)], make!(RemoveRaftVoterRequest, cluster_id = Some(text("another")))),
        row(3, &[], make!(CreateDelegationTokenRequest)),
        row(2, &[], make!(RenewDelegationTokenRequest)),
        row(2, &[], make!(ExpireDelegationTokenRequest)),
        row(3, &[], make!(DescribeDelegationTokenRequest)),
        row(1, &[cluster(Describe)], make!(DescribeQuorumRequest, topics: [topic_name = topic_name("__cluster_metadata"), partitions: []])),
        row(3, &[cluster(Describe)], make!(DescribeAclsRequest, resource_type_filter = 1, operation = 1, permission_type = 1)),
        row(3, &[cluster(Alter)], make!(CreateAclsRequest, creations: [resource_type = 2, operation = 3, permission_type = 3])),
        row(3, &[cluster(Alter)], make!(DeleteAclsRequest, filters: [resource_type_filter = 2, operation = 3, permission_type = 3])),
        row(0, &[cluster(Describe)], make!(DescribeUserScramCredentialsRequest)),
        row(0, &[cluster(Alter)], make!(AlterUserScramCredentialsRequest, deletions: [name = text("a"), mechanism = 1])),
        row(1, &[cluster(DescribeConfigs)], make!(DescribeClientQuotasRequest)),
        row(1, &[cluster(AlterConfigs)], make!(AlterClientQuotasRequest, entries: [entity: [entity_type = text("user")]])),

        row(3, &[group(Describe)], make!(FindCoordinatorRequest, key = text(GROUP))),
        row(4, &[transaction(Describe)], make!(FindCoordinatorRequest, key_type = 1, coordinator_keys = vec![text(TRANSACTION)])),
        row(9, &[group(Read)], make!(JoinGroupRequest, group_id = g())),
        row(5, &[group(Read)], make!(SyncGroupRequest, group_id = g(), protocol_type = Some(text("a")), protocol_name = Some(text("a")))),
        row(4, &[group(Read)], make!(HeartbeatRequest, group_id = g())),
        row(5, &[group(Read)], make!(LeaveGroupRequest, group_id = g())),
        row(1, &[group(Read), topic(Describe)], make!(ConsumerGroupHeartbeatRequest, group_id = g(), subscribed_topic_names = Some(vec![t()]))),
        row(8, &[group(Read), topic(Read)], make!(OffsetCommitRequest, group_id = g(), topics: [name = t(), partitions: []])),
        row(7, &[group(Describe), topic(Describe)], make!(OffsetFetchRequest, group_id = g(), topics = Some(vec![asked]))),
        row(8, &[group(Describe), hidden(topic(Describe))], make!(OffsetFetchRequest, groups: [group_id = g(), topics = None])),
        row(4, &[hidden(group(Describe))], make!(ListGroupsRequest)),
        row(5, &[group(Describe)], make!(DescribeGroupsRequest, groups = vec![g()])),
        row(0, &[group(Describe)], make!(ConsumerGroupDescribeRequest, group_ids = vec![g()])),

        row(4, &[idempotent], make!(InitProducerIdRequest, transactional_id = None)),
        row(4, &[cluster(IdempotentWrite)], make!(InitProducerIdRequest, transactional_id = None)),
        row(4, &[transaction(Write)], make!(InitProducerIdRequest, transactional_id = Some(x()), transaction_timeout_ms = 60_000)),
        row(3, &[transaction(Write), topic(Write)], make!(AddPartitionsToTxnRequest, v3_and_below_transactional_id = x(),
            v3_and_below_producer_epoch = 99, v3_and_below_topics: [name = t(), partitions = vec![0]])),
        row(4, &[cluster(ClusterAction)], make!(AddPartitionsToTxnRequest, transactions: [transactional_id = x(),
            producer_epoch = 99, topics: [name = t(), partitions = vec![0]]])),
        row(3, &[transaction(Write), group(Read)], make!(AddOffsetsToTxnRequest, transactional_id = x(), producer_epoch = 99, group_id = g())),
        row(3, &[transaction(Write), group(Read), topic(Read)], make!(TxnOffsetCommitRequest, transactional_id = x(),
            producer_epoch = 99, group_id = g(), topics: [name = t(), partitions: []])),
        row(3, &[transaction(Write)], make!(EndTxnRequest, transactional_id = x(), producer_epoch = 99)),
        row(1, &[cluster(ClusterAction)], make!(WriteTxnMarkersRequest, markers: [topics: [name = t(), partition_indexes = vec![7]]])),
        row(0, &[topic(Read)], make!(DescribeProducersRequest, topics: [name = t(), partition_indexes = vec![0]])),
        row(0, &[transaction(Describe)], make!(DescribeTransactionsRequest, transactional_ids = vec![x()])),
        row(0, &[hidden(transaction(Describe))], make!(ListTransactionsRequest)),

        row(0, &[group(Delete), topic(Read)], make!(OffsetDeleteRequest, group_id = g(), topics: [name = t(), partitions: [partition_index = 7]])),
        row(2, &[group(Delete)], make!(DeleteGroupsRequest, groups_names = vec![g()])),
        row(5, &[topic(Delete)], make!(DeleteTopicsRequest, timeout_ms = 60_000, topic_names = vec![t()])),
    ]
}

/// Makes what the rows name, as a super user.
pub async fn prepare(admin: &ferry_client::Cluster, acls: &[Acl]) -> Result<(), ClientError> {
    admin.create_acls(acls).await?;
    admin.create_topics(&[ferry_client::NewTopic::new(TOPIC, 1, 1)]).await?;
    let settled = |code: i16| ClientError::check("the walk", code, None);
    let commit = make!(OffsetCommitRequest, group_id = GroupId(text(GROUP)), topics: [name = topic_name(TOPIC), partitions: []]);
    let init = make!(
        InitProducerIdRequest,
        transactional_id = Some(TransactionalId(text(TRANSACTION))),
        transaction_timeout_ms = 60_000
    );
    admin
        .retrying(|| async {
            let broker = admin.any_connection().await?;
            for key_type in [0, 1] {
                let find = make!(FindCoordinatorRequest, key_type = key_type, key = text("any"));
                settled(broker.send_at(&find, 3).await?.error_code)?;
            }
            settled(broker.send_at(&commit, 8).await?.topics[0].partitions[0].error_code)?;
            settled(broker.send_at(&init, 4).await?.error_code)?;
            // These two fail until every partition of their coordinator is loaded.
            settled(broker.send_at(&ListGroupsRequest::default(), 4).await?.error_code)?;
            settled(broker.send_at(&ListTransactionsRequest::default(), 0).await?.error_code)
        })
        .await
}
