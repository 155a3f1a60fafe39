package wire

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

const (
	defaultPort = "9092"
	maxHostName = 253
)

// schemeWantsTLS holds the prefixes that an address may have.
var schemeWantsTLS = map[string]bool{
	"PLAINTEXT": false, "SASL_PLAINTEXT": false, "KAFKA": false, "TCP": false,
	"SSL": true, "SASL_SSL": true,
}

// ParseBrokers turns addresses as people type them into host:port, in order and
// without repeats. An entry may be a comma-separated list, and an address may
// have spaces around it, a prefix such as PLAINTEXT://, or no port.
func ParseBrokers(brokers []string) ([]string, error) {
	// Before any splitting, since a password may hold a comma.
	for _, entry := range brokers {
		if at := strings.LastIndexByte(entry, '@'); at >= 0 {
			host, _, _ := strings.Cut(entry[at+1:], ",")
			return nil, fmt.Errorf("broker address %q: credentials do not go in an address; use a SASL option", "...@"+withoutSettings(host))
		}
	}
	var addrs []string
	for _, typed := range splitList(brokers) {
		addr, _, err := parseAddress(typed)
		if err != nil {
			return nil, fmt.Errorf("broker address %q: %w", withoutSettings(typed), err)
		}
		if !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	if len(addrs) == 0 {
		return nil, errors.New("no brokers: give at least one address, such as localhost:9092")
	}
	return addrs, nil
}

// TLSScheme returns, as host:port, the first address that was typed with SSL://
// or SASL_SSL://. It finds none in a list that ParseBrokers refuses.
func TLSScheme(brokers []string) (addr string, wantsTLS bool) {
	if _, err := ParseBrokers(brokers); err != nil {
		return "", false
	}
	for _, typed := range splitList(brokers) {
		if addr, wantsTLS, _ := parseAddress(typed); wantsTLS {
			return addr, true
		}
	}
	return "", false
}

func splitList(entries []string) []string {
	var list []string
	for _, entry := range entries {
		for typed := range strings.SplitSeq(entry, ",") {
			typed = strings.TrimSpace(typed)
			if typed != "" {
				list = append(list, typed)
			}
		}
	}
	return list
}

// withoutSettings cuts a typed address where settings, which may be secret, could start.
func withoutSettings(typed string) string {
	if i := strings.IndexAny(typed, "?#;="); i >= 0 {
		typed = typed[:i+1] + "..."
	}
	return quote(typed)
}

func parseAddress(typed string) (addr string, wantsTLS bool, err error) {
	if scheme, rest, ok := strings.Cut(typed, "://"); ok {
		wantsTLS, ok = schemeWantsTLS[strings.ToUpper(scheme)]
		if !ok {
			return "", false, errors.New("unknown prefix; use host:port, alone or after PLAINTEXT://, SSL://, SASL_PLAINTEXT:// or SASL_SSL://")
		}
		typed = strings.TrimSuffix(rest, "/")
	}
	if strings.ContainsFunc(typed, unicode.IsSpace) {
		return "", false, errors.New("it holds a space; separate addresses with commas")
	}
	host, port, err := splitHostPort(typed)
	if err != nil {
		return "", false, err
	}
	if err := checkHost(host); err != nil {
		return "", false, err
	}
	n, err := strconv.ParseUint(port, 10, 16)
	if err != nil || n == 0 {
		return "", false, errors.New("the port must be a number from 1 to 65535")
	}
	return net.JoinHostPort(host, strconv.FormatUint(n, 10)), wantsTLS, nil
}

func splitHostPort(s string) (host, port string, err error) {
	if _, err := netip.ParseAddr(s); err == nil {
		return s, defaultPort, nil
	}
	if !strings.Contains(s, ":") || strings.HasSuffix(s, "]") {
		s += ":" + defaultPort
	}
	host, port, err = net.SplitHostPort(s)
	if err != nil {
		return "", "", errors.New("it is not host:port; an IPv6 address goes in brackets, as in [::1]:9092")
	}
	return host, port, nil
}

func checkHost(host string) error {
	if _, err := netip.ParseAddr(host); err == nil {
		return nil
	}
	illegal := func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune(".-_", r)
	}
	switch {
	case host == "":
		return errors.New("the host is missing")
	case len(host) > maxHostName, strings.ContainsFunc(host, illegal), strings.Trim(host, "0123456789.") == "",
		strings.HasPrefix(host, "."), strings.Contains(host, ".."):
		return errors.New("the host is neither a name nor an IP address")
	}
	return nil
}
