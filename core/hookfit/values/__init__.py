"""The values that pass between the engine, plugins and users."""
