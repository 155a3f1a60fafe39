package properties

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// write makes a file and returns its path.
func write(t *testing.T, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, content, 0o600))
	return path
}

const providers = `config.providers=env, secrets
config.providers.secrets.class=org.apache.kafka.common.config.provider.FileConfigProvider
`

func TestVariablesAreResolvedAnywhereInAValue(t *testing.T) {
	t.Setenv("STAGE", "prod")
	t.Setenv("POD_NAME", "pod-7\n")
	secrets := write(t, []byte("user=alice\r\nPass_Word=${env:STAGE}\\uD83D\\uDE00\r\npass.word=other\r\n"))
	for _, login := range []string{
		"sasl.username=${secrets:" + secrets + ":user}\nsasl.password=x${secrets:" + secrets + ":Pass_Word}",
		`sasl.jaas.config=PlainLoginModule required username="${secrets:` + secrets + `:user}" password="x${secrets:` + secrets + `:Pass_Word}";`,
	} {
		s, err := read(providers+plain+"group.id=billing-${env:STAGE}\nfetch.min.bytes=2 # was ${OLD}\n"+login,
			"group.instance.id=${env:STAGE}-${env:POD_NAME}")
		require.NoError(t, err)
		require.Equal(t, "billing-prod", s.Group)
		require.Equal(t, "prod-pod-7", s.InstanceID)
		require.Equal(t, &SASL{"PLAIN", "alice", "x${env:STAGE}😀"}, s.SASL, "what a provider returns is not resolved again")
		require.Empty(t, s.Unused)
	}
}

func TestAVariableThatCannotBeResolvedIsRefused(t *testing.T) {
	t.Setenv("STAGE", "s3cr3t")
	secrets := write(t, []byte("stage=s3cr3t"))
	for text, want := range map[string]string{
		"group.id=billing-${env:STAGE}":                            "group.id (line 1): it has a variable",
		providers + "group.id=billing-${STAGE}":                    "group.id (line 3): it has a variable",
		providers + "client.id=a-${vault:s3cr3t:b}":                "client.id (line 3): it has a variable",
		providers + "group.id=a-${env:KLOOP_UNSET}":                "KLOOP_UNSET is not set",
		providers + "group.id=a-${secrets:/absent:stage}":          "cannot read",
		providers + "group.id=a-${secrets:" + secrets + ":other}":  `no key "other"`,
		plain + "sasl.username=u-${env:STAGE}\nsasl.password=x":    "sasl.username",
		plain + "sasl.username=u\nsasl.password=${file:/s3cr3t:a}": "placeholder",

		plain + `sasl.jaas.config=PlainLoginModule required username="u-${USER}" password="s3cr3t";`:               "sasl.jaas.config",
		providers + "config.providers.env.class=com.example.Vault\ngroup.id=a-${env:STAGE}":                        "it has a variable",
		providers + "config.providers.env.param.allowlist.pattern=STAG\ngroup.id=${env:STAGE}":                     "allowlist.pattern",
		providers + "config.providers.secrets.param.allowed.paths=/etc\ngroup.id=${secrets:" + secrets + ":stage}": "allowed.paths",
	} {
		_, err := read(text)
		require.ErrorContains(t, err, want, text)
		require.NotContains(t, err.Error(), "s3cr3t")
	}
}

func TestTextLikeAVariableStaysInASecret(t *testing.T) {
	for _, text := range []string{plain + "sasl.username=u\nsasl.password=a${b:c}d", providers + jaas + `password="a${b:c}d";`} {
		require.Equal(t, "a${b:c}d", must(read(text)).SASL.Password)
	}
}
