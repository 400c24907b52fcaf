"""Facts that follow from several of a recipe's settings."""

from collections.abc import Iterator

from pawl.components.config.algorithms import WithTeachers
from pawl.components.config.data import EnvironmentSettings, Role
from pawl.components.config.episodes import MultiTurnSettings
from pawl.components.config.grading import GraderSettings
from pawl.components.config.optimisation import OptimizerSettings, ScheduleSettings
from pawl.components.config.schema import Recipe


def environments(recipe: Recipe) -> dict[str, EnvironmentSettings]:
    """Return each dataset's environment, by the dataset's key within `data`, such as `train.0`."""
    return {dataset: source.environment or recipe.environment for dataset, source in recipe.data.sources().items()}


def single_rewards(recipe: Recipe) -> list[GraderSettings]:
    """Return the rewards of all the datasets, with each reward of a list on its own."""
    return [reward for used in environments(recipe).values() for reward in used.single_rewards()]


def is_episodic(environment: EnvironmentSettings) -> bool:
    """Return whether the environment runs episodes, which may have several turns."""
    return isinstance(environment, MultiTurnSettings) or bool(environment.tools)


def episodic_environments(recipe: Recipe) -> dict[str, EnvironmentSettings]:
    return {dataset: used for dataset, used in environments(recipe).items() if recipe.on_policy and is_episodic(used)}


def most_sampled_tokens(recipe: Recipe) -> int:
    """Return the most tokens that one sample can generate, over all its turns."""
    rollout, limits = recipe.rollout, recipe.rollout.episodes
    if not episodic_environments(recipe):
        return rollout.max_new_tokens
    return min(filter(None, [limits.max_tokens, limits.max_turns * rollout.max_new_tokens]))


def has_rewards(recipe: Recipe, *roles: Role) -> bool:
    """Return whether any dataset in these roles is graded. Rows from `validation_split` count as `train`."""
    sources = recipe.data.sources(*roles) or recipe.data.sources()
    used = (source.environment or recipe.environment for source in sources.values())
    return bool(recipe.on_policy) and any(environment.spec.gives_reward for environment in used)


def ungraded_datasets(recipe: Recipe) -> set[str]:
    return {dataset for dataset, used in environments(recipe).items() if not used.spec.gives_reward}


def needs_gpu_graders(recipe: Recipe) -> bool:
    return bool(recipe.on_policy) and any(used.spec.needs_gpu for used in environments(recipe).values())


def teacher_key(recipe: Recipe, index: int) -> str:
    """Return a teacher's dotted key as the recipe spells it. A lone teacher has no number."""
    assert isinstance(recipe.algorithm, WithTeachers)
    return f"algorithm.teachers.{index}" if isinstance(recipe.algorithm.teachers, tuple) else "algorithm.teachers"


def teachers_of(recipe: Recipe, dataset: str, agent: str) -> list[int]:
    """Return the indices of a sample's teachers: its agent's, or else its dataset's, or else the default one.

    An algorithm that reads hidden states, such as X-Token, shows every sample to every teacher.
    """
    teachers = list(enumerate(recipe.teachers))
    if recipe.algorithm.spec.needs_teacher_heads:
        return [index for index, _ in teachers]
    return (
        [index for index, teacher in teachers if agent in teacher.agents]
        or [index for index, teacher in teachers if dataset in teacher.datasets]
        or [index for index, teacher in teachers if teacher.is_default]
    )


def hosts_by_name(recipe: Recipe) -> list[int]:
    """Return the teachers that need a pool, judged by name alone: the first to name each checkpoint."""
    names = [(x.name, x.revision, x.precision or recipe.model.precision) for x in recipe.teachers]
    return sorted({names.index(name) for name in names})


def is_interactive(recipe: Recipe) -> bool:
    """Return whether other processes may send requests to the engine at any time."""
    return bool(recipe.rollout.endpoint or episodic_environments(recipe))


def optimisers(recipe: Recipe) -> Iterator[tuple[str, OptimizerSettings, ScheduleSettings]]:
    """Yield the key prefix, optimiser and schedule of the policy and of any critic."""
    yield "train.", recipe.train.optimizer, recipe.train.schedule
    if recipe.critic:
        yield "algorithm.critic.", recipe.critic.optimizer, recipe.critic.schedule


def follows_length(recipe: Recipe) -> bool:
    """Return whether any schedule depends on the run's total number of updates."""
    return any(schedule.follows_length for _, _, schedule in optimisers(recipe))


def custom_functions(recipe: Recipe) -> dict[str, str]:
    """Return the references to the user's advantage and loss functions, by their section of `algorithm`."""
    named = {key: getattr(getattr(recipe.algorithm, key, None), "function", None) for key in ("advantage", "loss")}
    return {key: reference for key, reference in named.items() if reference is not None}


def balances_experts(recipe: Recipe) -> bool:
    """Return whether updates measure the use of experts, for the load-balancing loss or for the routers' biases."""
    return bool(recipe.model.load_balancing_coef or recipe.model.router_bias_update_rate)
