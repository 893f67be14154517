"""The compile spec, the partitioner, and the road from IR to a command stream."""
