"""What the engine is made of. Nothing here knows of hooks."""
