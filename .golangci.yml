version: "2"
linters:
  enable: [depguard, errorlint, misspell, revive, testifylint, unconvert, unparam]
  settings:
    depguard: # imports point down the table in docs/development.md
      rules:
        layer:
          files: ["**/pkg/moe/**"]
          deny:
            - {pkg: moego/pkg/api, desc: the entry points are built on the layer}
            - {pkg: moego/pkg/frame, desc: only pkg/api reads call frames}
        exchange-backends:
          files: ["**/pkg/ep/internal/{cpu,gpu,internode}/**", "!$test"] # internode is tested on the CPU's backend
          list-mode: lax
          deny:
            - {pkg: moego/pkg/ep, desc: a backend knows the buffer and the other backends only through the protocol}
          allow: [moego/pkg/ep/internal/protocol]
        exchange-protocol:
          files: ["**/pkg/ep/internal/protocol/**"]
          deny:
            - {pkg: moego/pkg/ep, desc: the buffer and its backends are built on the protocol}
        operations:
          files: ["**/pkg/{einsum,ep,gemm,hybrid,hyper,indexer,nvfp4,scale,survey}/**"]
          deny:
            - {pkg: moego/pkg/frame, desc: only pkg/api reads call frames}
            - {pkg: moego/pkg/moe, desc: the layer is built on the operations}
        foundations:
          files: ["**/pkg/{cuda,env,fault,jit,peer,restride,tensor,topology}/**", "**/kernels/**"]
          list-mode: lax
          deny:
            - {pkg: moego/pkg/, desc: these packages know nothing of the operations}
          allow: [moego/pkg/cuda, moego/pkg/env, moego/pkg/jit, moego/pkg/tensor, moego/pkg/topology]
  exclusions:
    paths: [^gen/]
formatters:
  enable: [gofmt, goimports]
  exclusions:
    paths: [^gen/]
