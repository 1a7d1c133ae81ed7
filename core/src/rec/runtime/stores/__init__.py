"""Remote storage. Every access goes through a `Store`, which waits out outages and mends the drivers."""
