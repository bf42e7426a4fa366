"""The two loaders, and the loop and the prefetching that they share."""
