"""From rewards to advantages: pure functions, computed in float64 on the rewards' device."""
