"""The gRPC transport between actors and a learner. Its modules need the `grpc` extra."""
