package kloop_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kloop/kloop"
)

// These strings are stored by applications, and must be read by every later release.
func TestTheTextOfABookmarkNeverChanges(t *testing.T) {
	for text, want := range map[string]kloop.Bookmark{
		"v1:42:3:AQIDBAUGBwgJCgsMDQ4PEA":                   {Offset: 42, LeaderEpoch: 3, TopicID: [16]byte{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}},
		"v1:0:0:AAAAAAAAAAAAAAAAAAAAAA":                    {},
		"v1:9223372036854775807:-1:-_8AAAAAAAAAAAAAAAAAAA": {Offset: 1<<63 - 1, LeaderEpoch: -1, TopicID: [16]byte{0xfb, 0xff}},
	} {
		require.Equal(t, text, want.String())
		for _, saved := range []string{text, " " + text + "\r\n"} {
			var got kloop.Bookmark
			require.NoError(t, got.UnmarshalText([]byte(saved)))
			require.Equal(t, want, got)
		}
	}
}

func TestEveryBookmarkSurvivesJSON(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := rapid.Make[kloop.Bookmark]().Draw(t, "bookmark")
		data, err := json.Marshal(want)
		require.NoError(t, err)
		var got kloop.Bookmark
		require.NoError(t, json.Unmarshal(data, &got))
		require.Equal(t, want, got)
	})
}

func TestDamagedBookmarkTextIsRefusedByItsCause(t *testing.T) {
	for text, cause := range map[string]string{
		"":                                       "form",
		"42":                                     "form",
		"v2:42:3:AQIDBAUGBwgJCgsMDQ4PEA":         "form",
		"v1:x:3:AQIDBAUGBwgJCgsMDQ4PEA":          "the offset",
		"v1:1:4294967296:AQIDBAUGBwgJCgsMDQ4PEA": "the leader epoch",
		"v1:42:3:AQIDBAUGBwgJCgsM":               "the topic id",
	} {
		b := kloop.Bookmark{Offset: 7}
		require.ErrorContains(t, b.UnmarshalText([]byte(text)), cause)
		require.Equal(t, kloop.Bookmark{Offset: 7}, b)
	}
}

func TestAHandMadeRecordHasABookmarkWithNoTopicID(t *testing.T) {
	require.Equal(t, kloop.Bookmark{Offset: 8, LeaderEpoch: 2}, kloop.Record{Offset: 7, LeaderEpoch: 2}.Bookmark())
}
