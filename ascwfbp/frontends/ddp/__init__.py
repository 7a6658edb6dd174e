"""`DistributedDataParallel`, with torch's contract and our engine."""
