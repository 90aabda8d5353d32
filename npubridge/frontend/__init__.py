"""From a model's file to the IR: readers, the source graph, the registry and translation."""
