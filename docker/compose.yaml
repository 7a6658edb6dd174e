# Four hosts and a head node on a private network. See README.md beside this file.
name: ascwfbp

x-host: &host
  image: ascwfbp:cpu
  pull_policy: never
  init: true
  networks: [cluster]

x-node: &node
  <<: *host
  command: [docker/node.sh, /keys]
  volumes: ["keys:/keys:ro"]
  depends_on:
    keys: { condition: service_completed_successfully }

services:
  keys:
    <<: *host
    build: { context: .., dockerfile: docker/cpu.Dockerfile }
    command: [docker/keys.sh, /keys]
    volumes: ["keys:/keys"]
  node1: *node
  node2: *node
  node3: *node
  node4: *node
  head:
    <<: *host
    entrypoint: [docker/head.sh, /keys, docker/hostfile]
    command: [contention]
    volumes: ["keys:/keys:ro", "../results:/opt/ascwfbp/results"]
    depends_on: [node1, node2, node3, node4]

networks:
  cluster: { internal: true }

volumes:
  keys: {}
