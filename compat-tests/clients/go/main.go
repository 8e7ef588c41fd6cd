// Usage: franz-go BOOTSTRAP CONTROL_PORT
//
// Obeys the commands of tests/real_kafka/clients/driver.rs with franz-go.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var forever = context.Background()

func main() {
	control := must(net.Dial("tcp", "127.0.0.1:"+os.Args[2]))
	producers, kind := map[string]*kgo.Client{}, "idempotent"
	leave := map[string]func(){}
	var copier *kgo.GroupTransactSession

	for commands := bufio.NewScanner(control); commands.Scan(); {
		words, answer := strings.Fields(commands.Text()), ""
		switch words[0] {
		case "producer":
			kind = words[1]
		case "send":
			if producers[kind] == nil {
				producers[kind] = must(kgo.NewClient(producerOptions(kind)...))
			}
			answer = send(producers[kind], words[1], must(strconv.Atoi(words[2])), strings.Split(words[3], ","))
		case "join":
			leave[words[1]] = join(words[1], consumerOptions(words[2], words[3], words[4], words[5]))
		case "leave":
			leave[words[1]]()
		case "start-copier":
			options := consumerOptions(words[1], words[2], words[4], "-")
			options = append(options, kgo.TransactionalID(words[1]), kgo.DefaultProduceTopic(words[3]))
			copier = must(kgo.NewGroupTransactSession(options...))
		case "copy":
			copyRecords(copier, must(strconv.Atoi(words[1])), words[2] == "commit")
		default:
			log.Fatalf("unknown command %q", words)
		}
		must(fmt.Fprintln(control, answer))
	}
}

func clientOptions() []kgo.Opt {
	return []kgo.Opt{
		kgo.SeedBrokers(strings.Split(os.Args[1], ",")...),
		kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
	}
}

func producerOptions(kind string) []kgo.Opt {
	if acks, isWeak := map[string]kgo.Acks{"acks0": kgo.NoAck(), "acks1": kgo.LeaderAck()}[kind]; isWeak {
		return append(clientOptions(), kgo.RequiredAcks(acks), kgo.DisableIdempotentWrite(), kgo.RecordRetries(0))
	}
	return clientOptions()
}

func consumerOptions(group, topic, protocol, instance string) []kgo.Opt {
	options := append(clientOptions(),
		kgo.ConsumerGroup(group),
		kgo.ConsumeTopics(topic),
		kgo.DisableAutoCommit(),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.FetchMaxWait(100*time.Millisecond),
		kgo.SessionTimeout(10*time.Minute),
		kgo.HeartbeatInterval(200*time.Millisecond),
	)
	if instance != "-" {
		options = append(options, kgo.InstanceID(instance))
	}
	switch protocol {
	case "eager":
		return append(options, kgo.Balancers(kgo.RangeBalancer()))
	case "resume":
		// As eager, and a missing or impossible offset is an error.
		return append(options, kgo.Balancers(kgo.RangeBalancer()), kgo.ConsumeResetOffset(kgo.NewOffset().AtCommitted()))
	case "cooperative":
		return append(options, kgo.Balancers(kgo.CooperativeStickyBalancer()))
	default:
		return append(options, kgo.ServerSideBalancer())
	}
}

func send(producer *kgo.Client, topic string, partition int, values []string) string {
	var records []*kgo.Record
	for _, value := range values {
		records = append(records, &kgo.Record{Topic: topic, Partition: int32(partition), Value: []byte(value)})
	}
	check(producer.ProduceSync(forever, records...).FirstErr())
	var offsets []string
	for _, record := range records {
		offsets = append(offsets, fmt.Sprint(record.Offset))
	}
	return strings.Join(offsets, " ")
}

// join starts a member, and returns the function that makes it leave.
func join(name string, options []kgo.Opt) func() {
	report := func(event string) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, topics map[string][]int32) {
			for _, partitions := range topics {
				fmt.Println(name, event, strings.Trim(fmt.Sprint(partitions), "[]"))
			}
		}
	}
	options = append(options, kgo.OnPartitionsAssigned(report("assigned")), kgo.OnPartitionsRevoked(report("revoked")))
	consumer := must(kgo.NewClient(options...))
	staying, stop := context.WithCancel(forever)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for fetches := consumer.PollFetches(staying); staying.Err() == nil; fetches = consumer.PollFetches(staying) {
			check(fetches.Err())
			for _, record := range fetches.Records() {
				fmt.Println(name, "read", record.Partition, string(record.Value))
			}
			for err := consumer.CommitUncommittedOffsets(forever); err != nil; err = consumer.CommitUncommittedOffsets(forever) {
				log.Println("will commit again:", err)
				time.Sleep(50 * time.Millisecond)
			}
		}
	}()
	return func() {
		stop()
		<-stopped
		fmt.Println(name, "left")
		consumer.Close()
	}
}

func copyRecords(copier *kgo.GroupTransactSession, count int, commit bool) {
	check(copier.Begin())
	for range count {
		var records []*kgo.Record
		for len(records) == 0 {
			fetches := copier.PollRecords(forever, 1)
			check(fetches.Err())
			records = fetches.Records()
		}
		check(copier.ProduceSync(forever, &kgo.Record{Value: records[0].Value}).FirstErr())
	}
	if committed := must(copier.End(forever, kgo.TransactionEndTry(commit))); committed != commit {
		log.Fatal("the transaction was aborted")
	}
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
