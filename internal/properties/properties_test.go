package properties

import (
	"crypto/tls"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func read(text string, overrides ...string) (Settings, error) {
	return Read(strings.NewReader(text), overrides)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestBothSpellingsGiveOneResultHoweverTheyAreSaved(t *testing.T) {
	want := Settings{
		Brokers: []string{"127.0.0.1:9092", "127.0.0.1:9093"}, TLS: &tls.Config{}, SASL: &SASL{"SCRAM-SHA-512", "alice", "s3cr3t #=;é"},
		Group: "billing", Reset: new(ResetLatest), AutoCommit: new(time.Duration(0)), Session: new(30 * time.Second), Unused: []string{"acks"},
	}
	swap := func(pairs ...string) func(string) string { return strings.NewReplacer(pairs...).Replace }
	for _, file := range []string{"java", "librdkafka"} {
		for name, change := range map[string]func(string) string{
			"as it is": swap(), "CRLF": swap("\n", "\r\n"), "CR": swap("\n", "\r"), "stray spaces": swap("\n", " \t\n\u00a0"),
			"letter case": swap("SCRAM-SHA", "Scram-Sha", "false", "FALSE", "SASL_SSL", "Sasl_Ssl", "largest", "LARGEST"),
			"comments":    swap("# C", "! \\\n#", "30000", "30000 # half a minute"),
			"continued":   swap("9092,", "9092, \\\n  "),
			"BOM":         func(s string) string { return "\ufeff" + s },
			"colons":      func(s string) string { return regexp.MustCompile(`(?m)^([a-z.]+)=`).ReplaceAllString(s, "$1 : ") },
			"Latin-1":     func(s string) string { return must(charmap.ISO8859_1.NewEncoder().String(s)) },
			"UTF-16": func(s string) string {
				return must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(s))
			},
		} {
			got, err := read(change(string(must(os.ReadFile("testdata/" + file + ".properties")))))
			require.NoError(t, err, "%s, %s", file, name)
			require.Equal(t, want, got, "%s, %s", file, name)
		}
	}
}

const (
	plain = "security.protocol=SASL_SSL\nsasl.mechanism=PLAIN\n"
	jaas  = plain + "sasl.jaas.config=a.PlainLoginModule required username='u' "
)

func TestEachDialectKeepsItsOwnEscapes(t *testing.T) {
	for text, want := range map[string]string{
		plain + "sasl.username=u\n" + `sasl.password=a\b\\c\u${x}`: `a\b\\c\u${x}`,
		jaas + `password="a\\"b\\\\c\u00e9";`:                      `a"b\cé`,
		jaas + `password=bare`:                                     "bare",
	} {
		require.Equal(t, want, must(read(text)).SASL.Password)
	}
}

func TestErrorsNameTheKeyAndShowNoValue(t *testing.T) {
	const ssl = "security.protocol=SSL\n"
	for text, want := range map[string]string{
		plain + `sasl.username="s3cr3t"`:                          "sasl.username (line 3): quotes",
		"=s3cr3t":                                                 "line 1",
		"security.protocol=s3cr3t":                                "security.protocol (line 1)",
		"sasl.password=s3cr3t":                                    "without security.protocol",
		"session.timeout.ms=45,000":                               "session.timeout.ms",
		`group.id="s3cr3t"`:                                       "quotes",
		"bootstrap.servers=u:s3cr3t@host":                         "bootstrap.servers",
		"bootstrap.servers=SSL://host":                            "security.protocol",
		"auto.offset.reset=by_duration:7d":                        "ISO 8601",
		"a\x00=\x00":                                              "not text",
		plain + "sasl.password=s3cr3t":                            "sasl.username",
		plain + "sasl.username=u\nsasl.password={{ s3cr3t }}":     "placeholder",
		jaas + "\npassword=\"s3cr3t\";":                           "sasl.jaas.config",
		jaas + `password="s3cr3t;`:                                "sasl.jaas.config",
		jaas + `password=“s3cr3t”;`:                               "straight quotes",
		jaas + `password="s3cr3t" tokenauth=true;`:                "delegation",
		jaas + "password=s3cr3t;\nsasl.password=other":            "disagrees",
		jaas + "password=s3cr3t;\nsasl.login.class=x":             "sasl.login.class",
		ssl + "ssl.crl.location=x":                                "ssl.crl.location",
		ssl + "ssl.ca.location=s3cr3t":                            "ssl.ca.location (line 2): cannot read",
		ssl + "ssl.key.pem=s3cr3t":                                "certificate is missing",
		ssl + "ssl.enabled.protocols=TLSv1":                       "ssl.enabled.protocols",
		ssl + "ssl.ca.pem=-----BEGIN X-----s3cr3t-----END X-----": "no certificate",
	} {
		_, err := read(text)
		require.ErrorContains(t, err, want, text)
		require.NotContains(t, err.Error(), "s3cr3t")
	}
}

func TestWhatHasNoEffectIsReportedWithoutPiecesOfPasswords(t *testing.T) {
	s := must(read("client.id=a\nlinger.ms=5\nmy.s3cr3t\nS3cr3t+/x=y\nsecurity.protocol=PLAINTEXT\nssl.ca.location=x", "client.id=b"))
	require.Equal(t, "b", s.ClientID)
	require.Equal(t, []string{"client.id (line 1, replaced by override 1)", "linger.ms", "line 3", "line 4", "ssl.ca.location"}, s.Unused)
}

func TestJavasDurationsAndAssignorsAreUnderstood(t *testing.T) {
	s := must(read("auto.offset.reset=by_duration:P1DT1H30M\npartition.assignment.strategy=org.apache.kafka.clients.consumer.CooperativeStickyAssignor, range"))
	require.Equal(t, 25*time.Hour+30*time.Minute, *s.ResetAge)
	require.Equal(t, []string{"cooperative-sticky", "range"}, []string{s.Strategies[0].Name(), s.Strategies[1].Name()})
}
