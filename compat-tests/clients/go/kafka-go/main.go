// Usage: kafka-go BOOTSTRAP TOPIC
//
// Prints all that kafka-go hands to an application from partition 0, as "OFFSET VALUE".
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/segmentio/kafka-go"
)

func main() {
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers: []string{os.Args[1]},
		Topic:   os.Args[2],
		MaxWait: 500 * time.Millisecond,
	})
	for {
		message, err := reader.ReadMessage(context.Background())
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%d %s\n", message.Offset, message.Value)
	}
}
