"""`check_plugin`: small runs that hold a plugin to the rules."""
