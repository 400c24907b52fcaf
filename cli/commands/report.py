"""`pawl report`, which writes a page about runs."""
