"""The part of the harness that runs on each rank."""
