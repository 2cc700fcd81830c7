"""The Ray that `moeray serve` starts for itself."""
