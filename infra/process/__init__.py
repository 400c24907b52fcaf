"""The set-up of a process: its environment, memory, signals and forking."""
