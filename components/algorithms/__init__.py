"""The training algorithms, one in each file. To add one, write its file and list its settings class here."""

from pawl.components.algorithms.distillation import DistillationSettings
from pawl.components.algorithms.dpo import DpoSettings
from pawl.components.algorithms.grpo import GrpoSettings
from pawl.components.algorithms.kto import KtoSettings
from pawl.components.algorithms.off_policy_distillation import OffPolicyDistillationSettings
from pawl.components.algorithms.opd import OpdSettings
from pawl.components.algorithms.orpo import OrpoSettings
from pawl.components.algorithms.ppo import PpoSettings
from pawl.components.algorithms.reward_model import RewardModelSettings
from pawl.components.algorithms.sft import SftSettings
from pawl.components.algorithms.simpo import SimpoSettings
from pawl.components.algorithms.xtoken import XTokenSettings
from pawl.components.config.algorithm_spec import AlgorithmSpec
from pawl.components.config.algorithms import AlgorithmSettings

# The settings class for each value of `algorithm.type`. The first is the default.
ALGORITHMS: dict[str, type[AlgorithmSettings]] = {
    **dict.fromkeys(GrpoSettings.spec.presets, GrpoSettings),
    "ppo": PpoSettings,
    "sft": SftSettings,
    "dpo": DpoSettings,
    "kto": KtoSettings,
    "orpo": OrpoSettings,
    "simpo": SimpoSettings,
    "reward_model": RewardModelSettings,
    "distillation": DistillationSettings,
    "opd": OpdSettings,
    "off_policy_distillation": OffPolicyDistillationSettings,
    "xtoken": XTokenSettings,
}


def algorithm_spec(name: str) -> AlgorithmSpec:
    return ALGORITHMS[name].spec


def can_fork_between(first: str, second: str) -> bool:
    """Return whether a run that trained with one `algorithm.type` can continue, in a fork, with the other."""
    group = algorithm_spec(first).fork_group
    return first == second or (group is not None and group == algorithm_spec(second).fork_group)
