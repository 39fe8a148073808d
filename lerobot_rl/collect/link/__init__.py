"""The gRPC link between actors and a learner. Its modules need the `grpc` extra."""
