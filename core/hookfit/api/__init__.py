"""The public functions, and the set-up that joins the conventions to the engine."""
