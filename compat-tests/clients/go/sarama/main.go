// Usage: sarama BOOTSTRAP CONTROL_PORT
//
// Obeys the commands of tests/real_kafka/clients/driver.rs with Sarama. Its groups are all eager.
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

	"github.com/IBM/sarama"
)

var brokers = strings.Split(os.Args[1], ",")

func main() {
	control := must(net.Dial("tcp", "127.0.0.1:"+os.Args[2]))
	producers, kind := map[string]sarama.SyncProducer{}, "idempotent"
	leave := map[string]func(){}
	var copying *copier

	for commands := bufio.NewScanner(control); commands.Scan(); {
		words, answer := strings.Fields(commands.Text()), ""
		switch words[0] {
		case "producer":
			kind = words[1]
		case "send":
			if producers[kind] == nil {
				producers[kind] = must(sarama.NewSyncProducer(brokers, config(kind)))
			}
			answer = send(producers[kind], words[1], must(strconv.Atoi(words[2])), strings.Split(words[3], ","))
		case "join":
			leave[words[1]] = join(member(words[1]), words[2], words[3])
		case "leave":
			leave[words[1]]()
		case "start-copier":
			copying = newCopier(words[1], words[2], words[3])
		case "copy":
			copying.copy(must(strconv.Atoi(words[1])), words[2] == "commit")
		default:
			log.Fatalf("unknown command %q", words)
		}
		must(fmt.Fprintln(control, answer))
	}
}

func config(kind string) *sarama.Config {
	config := sarama.NewConfig()
	config.Producer.Return.Successes = true
	config.Producer.Partitioner = sarama.NewManualPartitioner
	switch kind {
	case "idempotent":
		config.Producer.Idempotent, config.Producer.RequiredAcks = true, sarama.WaitForAll
		config.Net.MaxOpenRequests = 1
	case "acks0":
		config.Producer.RequiredAcks, config.Producer.Retry.Max = sarama.NoResponse, 0
	case "acks1":
		config.Producer.Retry.Max = 0
	case "consumer":
		config.Consumer.Offsets.Initial = sarama.OffsetOldest
		config.Consumer.Offsets.AutoCommit.Enable = false
		config.Consumer.Return.Errors = true
		config.Consumer.IsolationLevel = sarama.ReadCommitted
		config.Consumer.Group.Session.Timeout = 5 * time.Minute
		config.Consumer.Group.Heartbeat.Interval = 200 * time.Millisecond
	}
	return config
}

func send(producer sarama.SyncProducer, topic string, partition int, values []string) string {
	var messages []*sarama.ProducerMessage
	for _, value := range values {
		messages = append(messages, &sarama.ProducerMessage{Topic: topic, Partition: int32(partition), Value: sarama.StringEncoder(value)})
	}
	check(producer.SendMessages(messages))
	var offsets []string
	for _, message := range messages {
		offsets = append(offsets, fmt.Sprint(message.Offset))
	}
	return strings.Join(offsets, " ")
}

type member string

func (name member) report(event string, session sarama.ConsumerGroupSession) error {
	for _, partitions := range session.Claims() {
		fmt.Println(name, event, strings.Trim(fmt.Sprint(partitions), "[]"))
	}
	return nil
}

func (name member) Setup(session sarama.ConsumerGroupSession) error {
	return name.report("assigned", session)
}

func (name member) Cleanup(session sarama.ConsumerGroupSession) error {
	return name.report("revoked", session)
}

func (name member) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		fmt.Println(name, "read", message.Partition, string(message.Value))
		session.MarkMessage(message, "")
		session.Commit()
	}
	return nil
}

// join starts a member, and returns the function that makes it leave.
func join(name member, groupID, topic string) func() {
	group := must(sarama.NewConsumerGroup(brokers, groupID, config("consumer")))
	staying, stop := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	go func() {
		for err := range group.Errors() {
			log.Println("will commit again:", err)
		}
	}()
	go func() {
		defer close(stopped)
		for staying.Err() == nil {
			if err := group.Consume(staying, []string{topic}, name); err != nil {
				log.Println("will join again:", err)
			}
		}
	}()
	return func() {
		stop()
		<-stopped
		fmt.Println(name, "left")
		check(group.Close())
	}
}

// A copier reads from the start, as no member of its group.
type copier struct {
	producer  sarama.SyncProducer
	messages  <-chan *sarama.ConsumerMessage
	taken     []*sarama.ConsumerMessage
	group, to string
}

func newCopier(group, from, to string) *copier {
	settings := config("idempotent")
	settings.Producer.Transaction.ID = group
	consumer := must(must(sarama.NewConsumer(brokers, config("consumer"))).ConsumePartition(from, 0, sarama.OffsetOldest))
	return &copier{producer: must(sarama.NewSyncProducer(brokers, settings)), messages: consumer.Messages(), group: group, to: to}
}

func (copier *copier) copy(count int, commit bool) {
	for len(copier.taken) < count {
		copier.taken = append(copier.taken, <-copier.messages)
	}
	var values []string
	for _, message := range copier.taken[:count] {
		values = append(values, string(message.Value))
	}
	check(copier.producer.BeginTxn())
	send(copier.producer, copier.to, 0, values)
	check(copier.producer.AddMessageToTxn(copier.taken[count-1], copier.group, nil))
	if commit {
		check(copier.producer.CommitTxn())
		copier.taken = copier.taken[count:]
	} else {
		check(copier.producer.AbortTxn())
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
