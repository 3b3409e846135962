"""The machine: its CPUs, its NVIDIA driver, its files and its installed packages."""
