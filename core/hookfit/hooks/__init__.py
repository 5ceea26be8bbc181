"""The plugin system: hook specifications, the catalogue, checking and dispatch."""
