package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/kloop/kloop"
)

const offsetsFileVersion = 1

// offsetsFile is what --save writes and --restore reads. README.md describes it.
type offsetsFile struct {
	Version int           `json:"version"`
	Group   string        `json:"group"`
	Offsets []savedOffset `json:"offsets"`
}

// savedOffset has pointers so that a field that is left out is not taken for 0.
type savedOffset struct {
	Topic     string `json:"topic"`
	Partition *int32 `json:"partition"`
	Offset    *int64 `json:"offset"` // noOffset if the group had none
}

// saveOffsets never replaces a file, since that may be the only way to undo an
// earlier reset. It accepts one that a dry run has written with the same offsets.
func saveOffsets(path, group string, saved offsets) error {
	content := offsetsFile{Version: offsetsFileVersion, Group: group}
	for _, tp := range slices.SortedFunc(maps.Keys(saved), comparePartitions) {
		content.Offsets = append(content.Offsets, savedOffset{tp.Topic, &tp.Partition, saved.get(tp)})
	}
	text, err := json.MarshalIndent(content, "", "  ")
	if err != nil {
		return err
	}
	text = append(text, '\n')

	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if errors.Is(err, fs.ErrExist) {
		if existing, _ := os.ReadFile(path); bytes.Equal(existing, text) {
			return nil
		}
		return fmt.Errorf("%s exists and has other contents; choose another name", path)
	}
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	return errors.Join(err, file.Sync(), file.Close())
}

func loadOffsets(path, group string) (offsets, error) {
	text, err := os.ReadFile(path)
	if err == nil {
		text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	}
	if err != nil {
		return nil, fmt.Errorf("--restore: %w", err)
	}
	var content offsetsFile
	err = json.Unmarshal(text, &content)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s is not a file that --save wrote: %w", path, err)
	case content.Version != offsetsFileVersion:
		return nil, fmt.Errorf("%s has version %d, and this command reads version %d", path, content.Version, offsetsFileVersion)
	case content.Group != group:
		return nil, fmt.Errorf("%s has the offsets of group %s, not of %s", path, content.Group, group)
	case len(content.Offsets) == 0:
		return nil, fmt.Errorf("%s has no offsets", path)
	}
	loaded := offsets{}
	for i, saved := range content.Offsets {
		if saved.Topic == "" || saved.Partition == nil || saved.Offset == nil || *saved.Offset < noOffset {
			return nil, fmt.Errorf("%s: entry %d needs a topic, a partition, and an offset of -1 or more", path, i+1)
		}
		tp := kloop.TopicPartition{Topic: saved.Topic, Partition: *saved.Partition}
		if loaded.get(tp) != nil {
			return nil, fmt.Errorf("%s has %v twice", path, tp)
		}
		loaded[tp] = *saved.Offset
	}
	return loaded, nil
}
