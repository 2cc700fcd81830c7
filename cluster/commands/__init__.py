"""The subcommands of `moeray`."""
