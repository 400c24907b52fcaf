"""Everything that needs a whole recipe opened: its inputs, lineage, resuming, forks and exports."""
