// Package orderpb holds the code that protoc generates from order.proto.
package orderpb

//go:generate protoc --go_out=. --go_opt=paths=source_relative order.proto
