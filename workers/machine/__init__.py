"""What this host has: its CPUs, memory, GPUs and files."""
