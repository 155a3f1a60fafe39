package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/kloop/kloop"
)

// distinctTopics tidies the values of -t.
func distinctTopics(typed []string) (topics []string) {
	for _, topic := range typed {
		topic = strings.TrimSpace(topic)
		if !slices.Contains(topics, topic) {
			topics = append(topics, topic)
		}
	}
	return topics
}

// parseNumber reads a flag's number. The flag library would take a leading zero
// to mean octal, so only a prefix with a letter, such as 0x, changes the base here.
func parseNumber(typed string, bits int) (int64, error) {
	typed = strings.TrimSpace(typed)
	if strings.ContainsAny(strings.ToLower(typed), "xob") {
		return strconv.ParseInt(typed, 0, bits)
	}
	return strconv.ParseInt(strings.ReplaceAll(typed, "_", ""), 10, bits)
}

// parsePartitions returns the values of -p in order, each once.
func parsePartitions(typed []string) ([]int32, error) {
	var numbers []int32
	for _, text := range typed {
		n, err := parseNumber(text, 32)
		if err != nil || n < 0 {
			return nil, usagef("-p is %s; pass a partition's number, or leave it out for every partition", text)
		}
		numbers = append(numbers, int32(n))
	}
	slices.Sort(numbers)
	return slices.Compact(numbers), nil
}

// selectPartitions returns the wanted ones of a topic's partitions, or all if none is named.
func selectPartitions(topic string, all []kloop.TopicPartition, wanted []int32) ([]kloop.TopicPartition, error) {
	if len(wanted) == 0 {
		return all, nil
	}
	var chosen []kloop.TopicPartition
	for _, number := range wanted {
		tp := kloop.TopicPartition{Topic: topic, Partition: number}
		if !slices.Contains(all, tp) {
			return nil, fmt.Errorf("topic %s has no partition %d; it has 0 to %d", topic, number, len(all)-1)
		}
		chosen = append(chosen, tp)
	}
	return chosen, nil
}
