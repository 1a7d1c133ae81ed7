"""The process and its machine: ranks, cores, memory, the installation, and whole files."""
