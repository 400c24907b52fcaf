"""The versions of the rewards, episodes, tools and agents that come with Pawl, by module.

A run records these in place of a hash of the source, which would change with each edit of a neighbouring module.
A module that behaves as in the first release keeps the hash recorded then, and later versions are numbered. Give a
module another value only when it behaves differently.
"""

_EPISODES = "pawl.components.episodes.shipped"

# The maths reward's version is not part of its identity, so a run graded by an earlier version still verifies.
MATHS_VERSION = 2

SHIPPED_VERSIONS = {
    "pawl.pipelines.example_agent": "1baca3d43eedce62b7bd51058c5d77442add8522dce040a73d3b235da124626d",
    "pawl.pipelines.example_rewards": "4f0c4bf9e562a9e1e96abc8d9fd352092d96e5b1a19ccd7763d1a0d692fa0014",
    "pawl.pipelines.nemo.rewards": "1bf6fbd3f21a4f0fbd662b81007d3460746036e7fa039b9bfc46c96c71f7eeb6",
    f"{_EPISODES}.calculator": "6462311b1d8814959ef4805e7a2097d7a2c87867262a90f0902d22992ec8a23f",
    f"{_EPISODES}.guess_number": "2",
    f"{_EPISODES}.python_tool": "30851f6cf8de843f991c0e6468f9a29777c481a24f210dfe94c1d84e916d93ff",
    f"{_EPISODES}.unisolated_python_tool": "dd63c02caea901a9bea0fb0e55914cff98bea1afdf7531fd7acfbaab48a197f6",
}
