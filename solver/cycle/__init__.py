"""Plans whose transfers or updates reach past the end of backward: overlapped and sharded steps."""
