package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
)

const (
	page      = "RESULTS.md"
	pageChart = "../docs/performance.svg"
	pageData  = "results.json"
)

// numberList matches the space that indenting puts around the numbers in a list.
var numberList = regexp.MustCompile(`\n\s+([-0-9])|([0-9])\n\s+(\])`)

func (r *results) page() string {
	return "# Benchmark results\n\n[README.md](README.md) explains the names and the method.\n" + r.setting() + r.tables()
}

func (r *results) report() string { return r.setting() + r.tables() + "## Targets\n\n" + r.targets() }

func (r *results) write(file string) error {
	data, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	return writeFile(file, numberList.ReplaceAllString(string(data), "$1$2$3")+"\n")
}

func (r *results) save(dir string) error {
	return errors.Join(
		r.write(filepath.Join(dir, "results.json")),
		writeFile(filepath.Join(dir, "results.md"), r.report()),
		writeFile(filepath.Join(dir, "chart.svg"), r.chart()))
}

func load(file string) (*results, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	var r results
	if err := json.Unmarshal(data, &r); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	if len(r.Brokers) == 0 {
		return nil, fmt.Errorf("%s holds no results", file)
	}
	return &r, nil
}

// publish puts saved results into the documentation.
func publish(file string) error {
	r, err := load(file)
	if err != nil {
		return err
	}
	return errors.Join(writeFile(page, r.page()), writeFile(pageChart, r.chart()), r.write(pageData))
}

func writeFile(name, content string) error { return os.WriteFile(name, []byte(content), 0o644) }
