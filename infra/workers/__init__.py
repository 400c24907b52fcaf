"""The workers that pools run as Ray actors. Each reads its input from the journal and writes its output there."""
