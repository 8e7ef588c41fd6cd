//! Starting a topic that exists here: nothing is destroyed unasked.

use ferry_wire::mirror::StartMirrorRequest;

use super::*;

impl Client {
    /// As `kafka-cluster-mirrors --start` does. Returns the refusal, if there is one.
    pub(super) async fn restart_t(&self, force: bool) -> Option<String> {
        let (mirror, include) = ("m".into(), "t".into());
        let request =
            StartMirrorRequest { mirror, include, force, restart: true, ..Default::default() };
        self.cluster.start_mirror_with(&request).await.err().map(|error| error.to_string())
    }
}

/// The second has copied "a" from the first.
async fn copied_a() -> (TestNode, TestNode) {
    let (source, mirror) = tokio::join!(destination(), destination());
    source.create_topic("t", 1, &[]).await;
    source.write("t", 0, &["a"]).await;
    mirror.mirror(&source.address, "t", &[]).await;
    mirror.copied_up_to("t", 1).await;
    (source, mirror)
}

#[tokio::test]
async fn a_restart_copies_only_the_rest_and_cuts_local_writes_only_by_force() {
    let (source, mirror) = copied_a().await;
    mirror.stop("t").await;
    source.write("t", 0, &["b"]).await;
    assert_eq!(mirror.restart_t(false).await, None);
    let restarted = mirror.copied_up_to("t", 2).await;
    assert_eq!(restarted.truncated_ranges, []);
    assert_eq!(restarted.bytes_copied as usize, batch(&["b"]).len());

    mirror.stop("t").await;
    mirror.write("t", 0, &["local"]).await;
    let refusal = mirror.restart_t(false).await.unwrap();
    assert!(refusal.contains("destroy offsets 2 to 2") && refusal.contains("--force"), "{refusal}");
    mirror.write("t", 0, &["still writable"]).await;
    assert_eq!(mirror.restart_t(true).await, None);
    assert_eq!(mirror.copied_up_to("t", 2).await.truncated_ranges[0].to_string(), "2 to 3");
    assert_eq!(mirror.log("t", 0, 2).await, source.log("t", 0, 2).await);
}

#[tokio::test]
async fn another_topic_of_the_same_name_is_replaced_only_by_force() {
    let (source, mirror) = two_nodes().await;
    for (node, value) in [(&source, "theirs"), (&mirror, "ours")] {
        node.create_topic("t", 1, &[]).await;
        node.write("t", 0, &[value]).await;
    }
    mirror.cluster.create_mirror("m", &settings(&source.address, &[])).await.unwrap();
    assert!(mirror.restart_t(false).await.unwrap().contains("--force"));
    assert_eq!(mirror.read("t", 0, 0).await, ["ours"]);
    assert_eq!(mirror.restart_t(true).await, None);
    mirror.copied_up_to("t", 1).await;
    assert_eq!(mirror.read("t", 0, 0).await, ["theirs"]);
}

#[tokio::test]
async fn a_loop_is_refused_and_the_topic_stays_writable() {
    let (first, second) = copied_a().await;
    first.cluster.create_mirror("m", &settings(&second.address, &[])).await.unwrap();
    for force in [false, true] {
        let refusal = first.restart_t(force).await.unwrap();
        assert!(refusal.contains("is mirroring 't' from this cluster"), "{refusal}");
    }
    first.write("t", 0, &["b"]).await;
}

#[tokio::test]
async fn a_failback_that_has_happened_does_not_cut_again() {
    let (first, second) = copied_a().await;
    second.stop("t").await;
    first.mirror(&second.address, "t", &[]).await;
    first.copied_up_to("t", 1).await;
    first.stop("t").await;
    first.cluster.delete_mirror("m").await.unwrap();
    first.write("t", 0, &["precious"]).await;

    first.mirror(&second.address, "t", &[]).await;
    first.fails_for_good("t", FailureKind::NeedsForce).await;
    first.stop("t").await;
    assert_eq!(first.read("t", 0, 0).await, ["a", "precious"]);
}

#[tokio::test]
async fn a_replica_that_missed_a_deletion_does_not_keep_the_earlier_copy() {
    miss_a_deletion(false).await;
}

#[tokio::test]
async fn nor_does_one_that_comes_back_to_a_metadata_snapshot() {
    miss_a_deletion(true).await;
}

async fn miss_a_deletion(by_snapshot: bool) {
    let mut settings = BRISK.to_vec();
    if by_snapshot {
        settings.push(("metadata.log.max.record.bytes.between.snapshots", "1"));
        settings.push(("metadata.log.segment.bytes", "1024"));
    }
    let (source, mut cluster) = tokio::join!(destination(), TestCluster::start(&settings));
    source.create_topic("t", 1, &[]).await;
    source.write("t", 0, &["a"]).await;
    let mirror = cluster.client(0).await;
    mirror.mirror(&source.address, "t", &[("replication.factor", "3")]).await;
    mirror.copied_up_to("t", 1).await;
    mirror.stop("t").await;
    cluster.wait_for("t", 0, |now| now.isr.len() == 3).await;

    cluster.stop_node(2).await;
    mirror.cluster.delete_topics(&["t".into()]).await.unwrap();
    source.write("t", 0, &["b", "c"]).await;
    assert_eq!(mirror.restart_t(false).await, None);
    mirror.copied_up_to("t", 3).await;
    let copy = cluster.folder(2).join("t-0/00000000000000000000.log");
    let earlier = copy.with_file_name("earlier");
    std::fs::write(&earlier, "").unwrap();
    if by_snapshot {
        // The snapshot must tell even once the mirror is gone.
        mirror.stop("t").await;
        mirror.cluster.delete_mirror("m").await.unwrap();
        drop_metadata_log(&cluster, &mirror).await;
    }
    cluster.start_node(2).await;
    assert!(!earlier.exists());

    let (_, original) = source.log("t", 0, 3).await;
    let is_equal = async || std::fs::read(&copy).ok().filter(|copy| *copy == original);
    eventually("the replica equals the source", is_equal).await;

    // The same removal is replayed at each start, and must spare the new copy.
    cluster.stop_node(2).await;
    let witness = copy.with_file_name("witness");
    std::fs::write(&witness, "").unwrap();
    cluster.start_node(2).await;
    assert!(witness.exists());
}

#[tokio::test]
async fn a_failback_saves_the_records_that_it_cuts() {
    let (first, second) = copied_a().await;
    second.stop("t").await;
    first.write("t", 0, &["never", "copied"]).await;
    second.write("t", 0, &["b"]).await;
    first.mirror(&second.address, "t", &[]).await;
    first.copied_up_to("t", 2).await;
    assert_eq!(first.read("t", 0, 0).await, ["a", "b"]);

    let saved = std::fs::read_dir(first.data.path().join("t-0/truncated")).unwrap();
    let saved = saved.map(|file| values(&std::fs::read(file.unwrap().path()).unwrap()));
    assert_eq!(Vec::from_iter(saved), [["never", "copied"]]);
}

/// Changes the metadata until the running nodes have dropped all that their logs hold of it now.
async fn drop_metadata_log(cluster: &TestCluster, client: &Client) {
    let segments = || {
        let folders = cluster.running().into_iter().map(|id| cluster.metadata_folder(id));
        let files = folders.flat_map(|it| std::fs::read_dir(it).unwrap().flatten());
        Vec::from_iter(
            files.map(|file| file.path()).filter(|it| it.extension() == Some("log".as_ref())),
        )
    };
    let (before, mut count) = (segments(), 0);
    eventually("snapshots have replaced the log", async || {
        count += 1;
        client.create_topic(&format!("filler-{count}"), 1, &[]).await;
        before.iter().all(|segment| !segment.exists()).then_some(())
    })
    .await;
}
