//! A quorum whose voters change (KIP-853).

use ferry_broker::FormatOptions;
use ferry_wire::{format_uuid, parse_uuid, random_uuid, text};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::*;
use uuid::Uuid;

use crate::configs::{BROKER, alter};
use crate::support::{BOTH, TestCluster, eventually};

const SNAPSHOT_OFTEN: &[(&str, &str)] =
    &[("metadata.log.max.record.bytes.between.snapshots", "500")];

const SNAPSHOT_ALWAYS: &[(&str, &str)] =
    &[("metadata.log.max.record.bytes.between.snapshots", "1")];

fn standalone() -> FormatOptions {
    FormatOptions { standalone: true, ..Default::default() }
}

fn joining() -> FormatOptions {
    FormatOptions { no_initial_controllers: true, ..Default::default() }
}

/// Three controllers, and the broker 3.
fn stopped() -> TestCluster {
    let mut cluster =
        TestCluster::stopped(&["controller", "controller", "controller", "broker"], SNAPSHOT_OFTEN);
    cluster.drop_static_voters();
    cluster
}

impl TestCluster {
    fn format(&self, id: usize, options: FormatOptions) -> Result<usize, String> {
        let options = FormatOptions { cluster_id: self.id(), ..options };
        ferry_broker::format(&self.config(id, &self.id()), &options).map_err(|it| it.to_string())
    }

    fn directory(&self, id: usize) -> Uuid {
        let meta = ferry_client::read_properties(self.folder(id).join("meta.properties")).unwrap();
        parse_uuid(&meta["directory.id"]).unwrap()
    }

    async fn add_voter(&self, id: usize) -> Option<ResponseError> {
        let address: std::net::SocketAddr = self.controller_address(id).parse().unwrap();
        let listener = add_raft_voter_request::Listener::default()
            .with_name(text("CONTROLLER"))
            .with_host(text(address.ip().to_string()))
            .with_port(address.port());
        let request = AddRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_voter_id(id as i32)
            .with_voter_directory_id(self.directory(id))
            .with_listeners(vec![listener]);
        ResponseError::try_from_code(self.any_broker().await.send(&request, 0).await.error_code)
    }

    /// A busy machine can make a sound voter seem to lag, or cause an election in the middle.
    async fn insist_on_voter(&self, id: usize) {
        let is_added =
            async || matches!(self.add_voter(id).await, None | Some(DuplicateVoter)).then_some(());
        eventually("the voter is added", is_added).await;
    }

    async fn grow_from_one_voter(&mut self) {
        for (id, options) in [standalone(), joining(), joining()].into_iter().enumerate() {
            self.format(id, options).unwrap();
        }
        self.start_nodes(&[0, 1, 2, 3]).await;
        self.insist_on_voter(1).await;
        self.insist_on_voter(2).await;
        self.wait_for_voters(&[0, 1, 2]).await;
    }

    async fn remove_voter(&self, id: usize, directory: Uuid) {
        let request = RemoveRaftVoterRequest::default()
            .with_cluster_id(None)
            .with_voter_id(id as i32)
            .with_voter_directory_id(directory);
        eventually("the voter is removed", async || {
            let code = self.any_broker().await.send(&request, 0).await.error_code;
            [0, VoterNotFound.code()].contains(&code).then_some(())
        })
        .await;
    }

    async fn wait_for_voters(&self, ids: &[usize]) {
        let topic = describe_quorum_request::TopicData::default()
            .with_topic_name(ferry_wire::topic_name("__cluster_metadata"))
            .with_partitions(vec![Default::default()]);
        let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
        let wanted = Vec::from_iter(ids.iter().map(|id| (*id as i32, self.directory(*id))));
        eventually("the voters are as wanted", async || {
            let quorum =
                self.any_broker().await.send(&request, 2).await.topics.pop()?.partitions.pop()?;
            let voters =
                quorum.current_voters.iter().map(|it| (it.replica_id.0, it.replica_directory_id));
            voters.eq(wanted.iter().copied()).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn one_controller_grows_to_three_loses_its_disk_and_comes_back() {
    let mut cluster = stopped();
    assert_eq!(cluster.format(0, standalone()), Ok(1));
    for id in [1, 2] {
        cluster.format(id, joining()).unwrap();
    }
    cluster.start_nodes(&[0, 1, 3]).await;
    cluster.create_topic("before", 1).await;
    cluster.insist_on_voter(1).await;
    assert_eq!(cluster.add_voter(2).await, Some(RequestTimedOut), "it is not running");
    cluster.start_node(2).await;
    cluster.insist_on_voter(2).await;
    cluster.wait_for_voters(&[0, 1, 2]).await;

    cluster.crash_node(0).await;
    assert!(cluster.format(0, standalone()).unwrap_err().contains("--ignore-formatted"));
    assert_eq!(cluster.format(0, FormatOptions { ignore_formatted: true, ..standalone() }), Ok(0));
    cluster.create_topic("without", 1).await;

    // A script that formats before each start must not found a second cluster on a new disk.
    let lost = cluster.directory(0);
    std::fs::remove_dir_all(cluster.folder(0)).unwrap();
    cluster.format(0, standalone()).unwrap();
    cluster.start_node(0).await;
    cluster.remove_voter(0, lost).await;
    cluster.insist_on_voter(0).await;
    cluster.wait_for_voters(&[0, 1, 2]).await;

    // Whichever leads, it is removed in the end.
    for id in [1, 2] {
        cluster.remove_voter(id, cluster.directory(id)).await;
    }
    cluster.wait_for_voters(&[0]).await;
    for id in [3, 2, 1, 0] {
        cluster.stop_node(id).await;
    }
    cluster.start_nodes(&[0, 3]).await;
    for topic in ["before", "without"] {
        cluster.leader_of(topic, 0).await;
    }
}

#[tokio::test]
async fn controllers_that_are_formatted_with_one_list_form_a_quorum() {
    let mut cluster = stopped();
    let list = [0, 1, 2].map(|id| {
        format!("{id}@{}:{}", cluster.controller_address(id), format_uuid(random_uuid()))
    });
    let listed =
        |list: &str| FormatOptions { initial_controllers: Some(list.into()), ..Default::default() };
    assert!(cluster.format(0, listed("0@host:9093")).unwrap_err().contains("DIRECTORY_ID"));
    for id in 0..3 {
        cluster.format(id, listed(&list.join(","))).unwrap();
        assert!(list[id].ends_with(&format_uuid(cluster.directory(id))));
    }
    cluster.start_nodes(&[0, 1, 2, 3]).await;
    cluster.wait_for_voters(&[0, 1, 2]).await;
}

#[tokio::test]
async fn static_voters_change_only_after_an_upgrade() {
    let mut cluster = TestCluster::start(&[]).await;
    assert_eq!(cluster.add_voter(0).await, Some(UnsupportedVersion));
    let set_level = async |cluster: &TestCluster, level| {
        let update = update_features_request::FeatureUpdateKey::default()
            .with_feature(text("kraft.version"));
        let request = UpdateFeaturesRequest::default()
            .with_feature_updates(vec![update.with_max_version_level(level)]);
        ResponseError::try_from_code(cluster.any_broker().await.send(&request, 2).await.error_code)
    };
    eventually("the upgrade", async || set_level(&cluster, 1).await.is_none().then_some(())).await;
    assert_eq!(set_level(&cluster, 0).await, Some(InvalidUpdateVersion));
    cluster.create_topic("kept", 1).await;
    cluster.wait_for("kept", 0, |_| true).await;

    cluster.drop_static_voters();
    for id in 0..3 {
        cluster.stop_node(id).await;
        cluster.start_node(id).await;
    }
    cluster.remove_voter(2, cluster.directory(2)).await;
    cluster.wait_for_voters(&[0, 1]).await;
    let features =
        cluster.client(0).await.send(&ApiVersionsRequest::default(), 3).await.finalized_features;
    assert!(features.iter().any(|it| it.name == *"kraft.version" && it.max_version_level == 1));
}

#[tokio::test]
async fn format_refuses_flags_that_the_config_contradicts() {
    let cluster = TestCluster::stopped(&[BOTH; 2], &[]);
    let options = FormatOptions::default;
    for (options, words) in [
        (FormatOptions { standalone: true, ..options() }, "names static voters"),
        (FormatOptions { feature: vec!["kraft.version=1".into()], ..options() }, "has level 0"),
        (FormatOptions { release_version: Some("3.9".into()), ..options() }, "Kafka 4.1"),
    ] {
        assert!(cluster.format(0, options).unwrap_err().contains(words));
        assert!(!cluster.folder(0).exists());
    }
}

#[tokio::test]
async fn a_disk_that_founds_a_second_quorum_in_an_outage_does_not_take_the_first_over() {
    for (has_led_last, snapshots) in [(true, &[][..]), (false, &[]), (true, SNAPSHOT_ALWAYS)] {
        let mut cluster =
            TestCluster::stopped(&["controller", "controller", "controller", "broker"], snapshots);
        cluster.drop_static_voters();
        cluster.grow_from_one_voter().await;
        if !has_led_last {
            cluster.stop_node(0).await;
        }
        cluster.create_topic("kept", 1).await;
        for id in cluster.running().into_iter().rev() {
            cluster.crash_node(id).await;
        }

        std::fs::remove_dir_all(cluster.folder(0)).unwrap();
        cluster.format(0, standalone()).unwrap();
        // Its epoch and its log get ahead of the others', and its log may lose its start.
        for start in 0..4 {
            cluster.start_node(0).await;
            let impostor = cluster.client(0).await;
            for change in 0..10 {
                let limit = (1000 + start * 10 + change).to_string();
                let is_made = async || {
                    let code = alter(&impostor, (BROKER, ""), "max.connections", Some(&limit), 1);
                    (code.await == 0).then_some(())
                };
                eventually("the new disk leads a quorum of its own", is_made).await;
            }
            cluster.stop_node(0).await;
        }
        cluster.start_node(0).await;
        cluster.start_nodes(&[1, 2, 3]).await;
        cluster.leader_of("kept", 0).await;
    }
}

#[tokio::test]
async fn controllers_that_lack_their_scram_user_can_still_be_given_it() {
    let settings = [
        ("listener.security.protocol.map", "PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT"),
        ("sasl.mechanism.controller.protocol", "SCRAM-SHA-256"),
        ("sasl.enabled.mechanisms", "SCRAM-SHA-256"),
        ("sasl.jaas.config", r#"LoginModule required username="node" password="a";"#),
    ];
    let mut cluster = TestCluster::stopped(&["controller", "controller", "broker"], &settings);
    let user = || FormatOptions {
        add_scram: vec!["SCRAM-SHA-256=[name=node,password=a]".into()],
        ..Default::default()
    };
    for id in [0, 1] {
        cluster.start_node(id).await;
        cluster.stop_node(id).await;
        cluster.format(id, user()).unwrap();
    }
    cluster.start_nodes(&[0, 1, 2]).await;
    cluster.create_topic("t", 1).await;
    cluster.stop_node(0).await;
    assert!(cluster.format(0, user()).unwrap_err().contains("kafka-configs.sh"));
}

#[tokio::test]
async fn format_refuses_to_leave_it_open_whether_a_controller_founds_a_quorum() {
    let cluster = stopped();
    assert!(cluster.format(0, FormatOptions::default()).unwrap_err().contains("--standalone"));
    cluster.format(0, standalone()).unwrap();
    assert!(cluster.format(0, joining()).unwrap_err().contains("to have it join instead"));
    assert_eq!(cluster.format(0, FormatOptions::default()), Ok(0));
    assert_eq!(cluster.format(3, FormatOptions::default()), Ok(1));
}
