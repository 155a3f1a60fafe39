package wire

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAddressesWorkAsPeopleTypeThem(t *testing.T) {
	for typed, want := range map[string]string{
		" a:1 ":                         "a:1",
		"kafka_1.example.":              "kafka_1.example.:9092",
		"a:1, b ,a:1,":                  "a:1 b:9092",
		"PLAINTEXT://a:1,sasl_ssl://b/": "a:1 b:9092",
		"10.0.0.1":                      "10.0.0.1:9092",
		"::1,[::2],[::3]:4":             "[::1]:9092 [::2]:9092 [::3]:4",
		"[fe80::1%eth0]:5":              "[fe80::1%eth0]:5",
	} {
		got, err := ParseBrokers([]string{typed})
		require.NoError(t, err)
		require.Equal(t, strings.Fields(want), got)
	}
}

func TestABadAddressIsNamed(t *testing.T) {
	for typed, says := range map[string]string{
		"a:": "port", "a:0": "port", "a:65536": "port", "a:http": "port", "a:1/path": "port",
		":9092": "host is missing", "SSL://": "host is missing", "9092": "neither", "300.1.1.1": "neither", "a..b": "neither",
		"a:1 b:2": "commas", "a:1:2": "brackets", "[::1": "brackets", "https://a": "prefix",
	} {
		_, err := ParseBrokers([]string{"good:1", typed})
		require.ErrorContains(t, err, `"`+typed+`"`)
		require.ErrorContains(t, err, says)
	}
	for _, none := range [][]string{nil, {""}, {" , "}} {
		_, err := ParseBrokers(none)
		require.ErrorContains(t, err, "no brokers")
	}
}

func TestAnAddressErrorRepeatsNoCredentials(t *testing.T) {
	for _, brokers := range [][]string{
		{"SASL_SSL://user:" + secret + "@host:1"},
		{"user:" + secret + ",x@" + secret + "@host"},
		{"user:" + secret, "x@host"},
		{"kafka://host:1?password=" + secret},
	} {
		_, err := ParseBrokers(brokers)
		require.ErrorContains(t, err, "host")
		require.NotContains(t, err.Error(), secret)
	}
}

func TestAPrefixThatAsksForTLSIsFound(t *testing.T) {
	for typed, want := range map[string]string{"a, ssl://b": "b:9092", "SASL_SSL://c:1": "c:1", "SASL_PLAINTEXT://a,b": ""} {
		addr, wantsTLS := TLSScheme([]string{typed})
		require.Equal(t, want, addr)
		require.Equal(t, want != "", wantsTLS)
	}
}
