"""Episodes: many turns between the policy and an environment, tools or an agent."""
