"""From stored steps to batches: samplers, gathering, transforms and prefetching."""
