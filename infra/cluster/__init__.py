"""The Ray cluster: starting it, placing workers and staging files."""
