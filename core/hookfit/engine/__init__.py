"""The loop, its start and end, validation and snapshots."""
