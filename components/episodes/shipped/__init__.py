"""The tools and episode classes that a recipe can name without a file."""

TOOLS = {
    "calculator": "pawl.components.episodes.shipped.calculator:calculator",
    "python": "pawl.components.episodes.shipped.python_tool:python",
    "python_unisolated": "pawl.components.episodes.shipped.unisolated_python_tool:python",
}
EPISODES = {
    "guess_number": "pawl.components.episodes.shipped.guess_number:GuessNumber",
}
