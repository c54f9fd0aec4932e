version: "2"
linters:
  enable: [errorlint, misspell, revive, testifylint, unconvert, unparam]
  exclusions:
    paths: [^gen/]
formatters:
  enable: [gofmt, goimports]
  exclusions:
    paths: [^gen/]
