//! Several embedded nodes that form one cluster.

use std::path::PathBuf;

use ferry_broker::{Broker, BrokerConfig};
use ferry_client::{ClientConfig, Cluster, NewTopic};
use ferry_wire::topic_name;
use futures::future::join_all;
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::{CreateTopicsRequest, MetadataRequest};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::{Client, eventually};

pub const BOTH: &str = "broker,controller";

/// Failures are noticed soon. A stall of a busy machine then looks like one, and tests allow for that.
const BRISK: &[(&str, &str)] = &[
    ("broker.heartbeat.interval.ms", "300"),
    ("broker.session.timeout.ms", "4000"),
    ("replica.fetch.wait.max.ms", "100"),
    ("offsets.topic.num.partitions", "3"),
    ("transaction.state.log.num.partitions", "3"),
    ("mirror.state.topic.num.partitions", "3"),
    ("group.initial.rebalance.delay.ms", "0"),
];

struct Member {
    roles: &'static str,
    running: Option<Broker>,
    client_port: TcpSocket,
    controller_port: TcpSocket,
}

/// A node's id is its index.
pub struct TestCluster {
    members: Vec<Member>,
    settings: Vec<(String, String)>,
    data: TempDir,
}

/// One partition, as Metadata shows it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    pub leader: Option<usize>,
    pub replicas: Vec<usize>,
    /// In order of id.
    pub isr: Vec<usize>,
}

/// Bound and never listening, which keeps the port for a node, across its restarts too.
pub fn reserve_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    socket
}

impl TestCluster {
    /// Three nodes, each a broker and a controller.
    pub async fn start(settings: &[(&str, &str)]) -> Self {
        Self::with_roles(&[BOTH; 3], settings).await
    }

    pub fn stopped(roles: &[&'static str], settings: &[(&str, &str)]) -> Self {
        let member = |roles: &&'static str| Member {
            roles,
            running: None,
            client_port: reserve_port(),
            controller_port: reserve_port(),
        };
        let settings =
            BRISK.iter().chain(settings).map(|(key, value)| (key.to_string(), value.to_string()));
        Self {
            members: roles.iter().map(member).collect(),
            settings: settings.collect(),
            data: TempDir::new().unwrap(),
        }
    }

    /// Returns once every broker knows the others and every voter may vote.
    pub async fn with_roles(roles: &[&'static str], settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self::stopped(roles, settings);
        cluster.start_nodes(&Vec::from_iter(0..roles.len())).await;
        cluster.wait_until_all_vote().await;
        let brokers = cluster.having("broker");
        for id in &brokers {
            let (client, request) = (cluster.client(*id).await, MetadataRequest::default());
            let knows_all = async || {
                (client.send(&request, 12).await.brokers.len() == brokers.len()).then_some(())
            };
            eventually("the brokers know each other", knows_all).await;
        }
        cluster
    }

    fn having(&self, role: &str) -> Vec<usize> {
        (0..self.members.len()).filter(|id| self.members[*id].roles.contains(role)).collect()
    }

    /// Where clients reach a broker, or else a controller.
    pub fn address(&self, id: usize) -> String {
        if self.members[id].roles.contains("broker") {
            self.members[id].client_port.local_addr().unwrap().to_string()
        } else {
            self.controller_address(id)
        }
    }

    pub fn controller_address(&self, id: usize) -> String {
        self.members[id].controller_port.local_addr().unwrap().to_string()
    }

    /// Of all brokers.
    pub fn bootstrap(&self) -> String {
        Vec::from_iter(self.having("broker").into_iter().map(|id| self.address(id))).join(",")
    }

    pub fn folder(&self, id: usize) -> PathBuf {
        self.data.path().join(id.to_string())
    }

    pub fn metadata_folder(&self, id: usize) -> PathBuf {
        self.folder(id).join("__cluster_metadata-0")
    }

    /// In a setting, `{id}` stands for the node's id.
    pub fn config(&self, id: usize, cluster_id: &str) -> BrokerConfig {
        let voter = |id| format!("{id}@{}", self.controller_address(id));
        let voters = Vec::from_iter(self.having("controller").into_iter().map(voter));
        let roles = self.members[id].roles;
        let listeners = roles.split(',').map(|role| match role {
            "broker" => format!("PLAINTEXT://{}", self.address(id)),
            _ => format!("CONTROLLER://{}", self.controller_address(id)),
        });
        let own = [
            ("node.id", id.to_string()),
            ("cluster.id", cluster_id.into()),
            ("process.roles", roles.into()),
            ("listeners", Vec::from_iter(listeners).join(",")),
            ("controller.quorum.voters", voters.join(",")),
        ];
        let own = own.into_iter().map(|(key, value)| (key.to_owned(), value));
        let for_node =
            |(key, value): &(String, String)| (key.clone(), value.replace("{id}", &id.to_string()));
        let shared = self.settings.iter().map(for_node);
        BrokerConfig::standalone(self.folder(id), own.chain(shared)).unwrap()
    }

    /// For the nodes that start from now on.
    pub fn configure(&mut self, key: &str, value: &str) {
        self.settings.push((key.into(), value.into()));
    }

    /// From now on, nodes start with bootstrap servers in the place of static voters.
    pub fn drop_static_voters(&mut self) {
        let servers = Vec::from_iter(
            self.having("controller").into_iter().map(|id| self.controller_address(id)),
        );
        self.configure("controller.quorum.voters", "");
        self.configure("controller.quorum.bootstrap.servers", &servers.join(","));
    }

    pub fn id(&self) -> String {
        format!("cluster-at-{}", self.members[0].client_port.local_addr().unwrap().port())
    }

    /// Together, since a broker serves only once the quorum has a majority.
    pub async fn start_nodes(&mut self, ids: &[usize]) {
        let cluster_id = self.id();
        let started =
            join_all(ids.iter().map(|id| Broker::start(self.config(*id, &cluster_id)))).await;
        for (id, node) in ids.iter().zip(started) {
            self.members[*id].running = Some(node.unwrap());
        }
    }

    pub async fn start_node(&mut self, id: usize) {
        self.start_nodes(&[id]).await;
    }

    pub async fn stop_node(&mut self, id: usize) {
        self.members[id].running.take().unwrap().shutdown().await.unwrap();
    }

    /// Ends a node with no handover and no clean shutdown.
    pub async fn crash_node(&mut self, id: usize) {
        self.members[id].running.take().unwrap().abort().await;
    }

    pub fn running(&self) -> Vec<usize> {
        (0..self.members.len()).filter(|id| self.members[*id].running.is_some()).collect()
    }

    /// A client of one node.
    pub async fn client(&self, id: usize) -> Client {
        Client::connect(&self.address(id)).await
    }

    /// A client that finds leaders and coordinators by itself.
    pub fn admin(&self) -> Cluster {
        Cluster::new(ClientConfig::new(&self.bootstrap()).unwrap())
    }

    pub async fn any_broker(&self) -> Client {
        let running = self.running();
        self.client(self.having("broker").into_iter().find(|id| running.contains(id)).unwrap())
            .await
    }

    pub async fn wait_until_all_vote(&self) {
        let votes = |id| {
            let state = std::fs::read_to_string(self.metadata_folder(id).join("quorum-state"));
            state.is_ok_and(|json| !json.contains("catchingUp"))
        };
        let all_vote = async || self.having("controller").into_iter().all(votes).then_some(());
        eventually("every voter has caught up", all_vote).await;
    }

    /// With a replica on every broker.
    pub async fn create_topic(&self, name: &str, partitions: i32) {
        let replicas = self.having("broker").len() as i16;
        self.admin().create_topics(&[NewTopic::new(name, partitions, replicas)]).await.unwrap();
    }

    /// Each list is a partition's replicas, its leader first.
    pub async fn create_topic_on(
        &self,
        name: &str,
        replicas: &[&[usize]],
        configs: &[(&str, &str)],
    ) {
        let assignments = (0..).zip(replicas).map(|(index, ids)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(ids.iter().map(|id| (*id as i32).into()).collect())
        });
        let configs = configs.iter().map(|(key, value)| {
            CreatableTopicConfig::default()
                .with_name(ferry_wire::text(*key))
                .with_value(Some(ferry_wire::text(*value)))
        });
        let topic = CreatableTopic::default()
            .with_name(topic_name(name))
            .with_num_partitions(-1)
            .with_replication_factor(-1)
            .with_assignments(assignments.collect())
            .with_configs(configs.collect());
        let request = CreateTopicsRequest::default().with_topics(vec![topic]);
        let answer = self.any_broker().await.send(&request, 7).await.topics.remove(0);
        assert_eq!(answer.error_code, 0, "{answer:?}");
    }

    /// Waits until every running broker shows the partition alike, and as `wanted` has it.
    pub async fn wait_for(
        &self,
        topic: &str,
        index: i32,
        wanted: impl Fn(&Placement) -> bool,
    ) -> Placement {
        let brokers = self.having("broker");
        eventually(&format!("{topic}-{index} is as wanted"), async || {
            let mut views = Vec::new();
            for id in self.running().into_iter().filter(|id| brokers.contains(id)) {
                views.push(placement(&self.client(id).await, topic, index).await?);
            }
            views.dedup();
            views.pop().filter(|view| views.is_empty() && wanted(view))
        })
        .await
    }

    /// The id of a partition's leader, once it has one that runs.
    pub async fn leader_of(&self, topic: &str, index: i32) -> usize {
        let running = self.running();
        let is_led = |now: &Placement| now.leader.is_some_and(|id| running.contains(&id));
        self.wait_for(topic, index, is_led).await.leader.unwrap()
    }
}

async fn placement(client: &Client, topic: &str, index: i32) -> Option<Placement> {
    let topics = client.send(&MetadataRequest::default().with_topics(None), 12).await.topics;
    let topic = topics.into_iter().find(|found| found.name == Some(topic_name(topic)))?;
    let partition = topic.partitions.into_iter().find(|one| one.partition_index == index)?;
    let mut isr = Vec::from_iter(partition.isr_nodes.iter().map(|id| id.0 as usize));
    isr.sort_unstable();
    Some(Placement {
        leader: partition.leader_id.0.try_into().ok(),
        replicas: partition.replica_nodes.iter().map(|id| id.0 as usize).collect(),
        isr,
    })
}
