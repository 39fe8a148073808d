"""One of our policies as a `torch.export` program, which needs only torch to run."""
