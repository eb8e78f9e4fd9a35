"""The `reins` command."""
