"""How the errors begin that no reply could avoid. A grade holds its error as text, where `preflight` finds these."""

NO_TOOLS = "the model cannot be given tools"
NO_PROMPT = "the row has no prompt"
NOT_A_STEP = "step must return a Step"
BAD_OBSERVATION = "an observation must be text, a message or a list of messages"
