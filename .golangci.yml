version: "2"

run:
  tests: true
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - depguard
    - errorlint
    - exhaustive
    - misspell
    - revive
    - unconvert

  settings:
    # The import rules of docs/architecture.md. A package name matches as a
    # prefix, unless it ends in "$".
    depguard:
      rules:
        caller-side:
          files: ["${base-path}/appthread/**"]
          deny:
            - pkg: github.com/kloop/kloop/background
              desc: &by-events appthread reaches consumer state only through events
            - pkg: github.com/kloop/kloop/membership
              desc: *by-events
            - pkg: github.com/kloop/kloop/fetcher
              desc: *by-events
        state-machines:
          files:
            - "${base-path}/membership/**"
            - "${base-path}/fetcher/**"
            - "${base-path}/internal/flow/**"
            - "${base-path}/internal/offsets/**"
            - "${base-path}/internal/share/**"
          deny:
            - pkg: net
              desc: &no-socket a state machine has no socket; it returns requests for the loop to send
            - pkg: crypto/tls
              desc: *no-socket
        connections:
          files: ["${base-path}/internal/wire/**"]
          deny:
            - pkg: github.com/kloop/kloop/membership
              desc: &no-groups connections know nothing of groups
            - pkg: github.com/kloop/kloop/background
              desc: *no-groups
        public-api-only:
          files:
            - "${base-path}/tests/**"
            - "${base-path}/examples/**"
            - "${base-path}/cmd/**"
            # The one file of the command that needs a properties file's settings themselves.
            - "!${base-path}/cmd/kloop/connection.go"
            - "${base-path}/bench/**"
            - "${base-path}/docs/**"
            - "${base-path}/saramacompat/**"
            - "${base-path}/kloopotel/**"
            - "${base-path}/klooptest/**"
            - "${base-path}/kloopsql/**"
          list-mode: lax
          allow:
            # It knows nothing of kloop.
            - github.com/kloop/kloop/internal/goroutine$
          deny:
            - pkg: github.com/kloop/kloop/appthread
              desc: &public-api this code is built on the public API alone
            - pkg: github.com/kloop/kloop/events
              desc: *public-api
            - pkg: github.com/kloop/kloop/background
              desc: *public-api
            - pkg: github.com/kloop/kloop/membership
              desc: *public-api
            - pkg: github.com/kloop/kloop/fetcher
              desc: *public-api
            - pkg: github.com/kloop/kloop/internal
              desc: *public-api
        light-imports:
          files:
            - "${base-path}/*.go"
            - "${base-path}/appthread/**"
            - "${base-path}/events/**"
            - "${base-path}/background/**"
            - "${base-path}/membership/**"
            - "${base-path}/fetcher/**"
            - "${base-path}/internal/**"
            - "!$test"
          deny:
            - pkg: github.com/twmb/franz-go/pkg/kgo
              desc: &light importing kloop must not compile franz-go's client, kfake or OpenTelemetry
            - pkg: github.com/twmb/franz-go/pkg/kadm
              desc: *light
            - pkg: github.com/twmb/franz-go/pkg/kfake
              desc: *light
            - pkg: go.opentelemetry.io
              desc: *light
            - pkg: github.com/kloop/kloop/kloopotel
              desc: *light
            - pkg: github.com/kloop/kloop/klooptest
              desc: *light
            - pkg: github.com/kloop/kloop/tests
              desc: *light

    exhaustive:
      default-signifies-exhaustive: true
      # Protocol tables, of which any one switch handles a few entries.
      ignore-types: '^github\.com/(IBM/sarama\.KError|twmb/franz-go/pkg/kmsg\.Key)$'

    revive:
      rules:
        - name: blank-imports
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,*testing.B,testing.TB"
        - name: context-keys-type
        - name: dot-imports
        - name: error-naming
        - name: error-return
        - name: error-strings
        - name: errorf
        - name: exported
          arguments: [disableStutteringCheck]
        - name: increment-decrement
        - name: indent-error-flow
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: superfluous-else
        - name: time-naming
        - name: unexported-return
        - name: unreachable-code
        - name: var-declaration
        - name: var-naming

  exclusions:
    rules:
      # A deferred Close, and printing, have nobody to report to.
      - linters: [errcheck]
        source: '^\s*defer .*\.Close\(\)'
      - linters: [errcheck]
        text: 'fmt\.Fprint'

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
