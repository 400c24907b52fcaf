"""Trial runs of a recipe's rewards and episodes, which find errors before any worker starts."""
