"""msprof's CSV files: reading them, and finding the kernel that each row stands for."""
