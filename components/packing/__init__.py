"""Laying samples out so that shared tokens are computed once and no token is padding."""
