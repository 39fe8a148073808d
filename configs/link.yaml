# @package _global_
link:
  host: 127.0.0.1        # where the learner listens, and the actor connects; any but loopback needs a token
  port: 50051
  token: null            # by default $LEROBOT_RL_TOKEN, which other users cannot see; it is never saved
  certificate: null      # for TLS: the learner's PEM file; for an actor, that or its authority's
  key: null              # the learner's private key
  publish_every: 2.0     # seconds between snapshots of the weights
  max_mb: 1024.0         # of one episode or snapshot
  spool_mb: 4096.0       # of episodes that wait on an actor's disk; then it stops
  warmup: random         # or operator: what an actor does during warmup_steps
