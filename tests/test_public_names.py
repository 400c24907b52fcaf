"""The names that users' code, stored recipes and submitted jobs rely on. A released signature may only grow."""

import inspect
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from pawl import pipelines
from pawl.components.errors import InputError, PawlError, RunStoppedError
from pawl.components.losses.base import LossBatch
from pawl.infra.process.entry_points import EntryPoint

ROOT = Path(__file__).parents[1]
# A default that is a function or an object is written as `...`.
SIGNATURES = {
    "pawl.pipelines": """
        train(recipe, *overrides, run_dir=None, output=None, listener=None, callback=None)
        pipeline(source, *overrides, run_dir=None, stage=None, results=None, listener=None)
        sweep(recipe, *overrides, run_dir=None, halve_at=None, metric=None, goal=None, listener=None, callback=None)
        check(recipe, *overrides, recipe_only=False, layout_only=False)
        score(recipe, file=None, *overrides, steps=None, held_out=False)
        rollouts(run, *overrides, steps=None, held_out=False, tokens=False)
        report(*runs, output='report.html', solved=None, match=None)
        chat(source, *overrides, against=None)
        evaluate(source, *overrides, model=None, against=None, data=None, k=None, output=None, samples=None, show=0)
        export(source, output, *overrides, step=None, adapter_only=False, precision='float32', \
push_to_hub=None, public=False)
        status(run_dir, *others)
        fork(parent_dir, *overrides, at_step=None, from_stage=None, run_dir=None, listener=None, callback=None)
        rerun(run_dir, step, stage, *overrides, fork_dir=None, request=None, listener=None, callback=None)
        verify(run_dir, *overrides, step=None, replay=True, listener=...)
        init(folder='.', template='grpo')
        serve(*recipes, overrides=(), cron=None, infra=None, listener=...)
        ui()
        node(address, head=None, *, port=6379, cpus=None, gpus=None, listener=...)
        doctor()
        list_recipes()
        import_recipe(file, *overrides, output=None, recipe_only=False)
        install_engine(engine, *, cpu=False, path=None, listener=...)
        build_projection(student, teacher, output='projection.safetensors', top_k=4, trust_remote_code=False)
        show_projection(file, *texts, student=None, teacher=None, trust_remote_code=False)
    """,
    "pawl.pipelines.kubernetes": """
        check(recipe, *overrides, infra='infra.yaml', name=None, listener=...)
        run(recipe, *overrides, infra='infra.yaml', name=None, dry_run=False, replace=False, listener=...)
        status(name=None, *overrides, infra='infra.yaml')
        wait(name, *overrides, infra='infra.yaml', listener=...)
        logs(name, *overrides, infra='infra.yaml', role='driver', follow=False)
        stop(name, *overrides, infra='infra.yaml')
        cluster_up(recipe, *overrides, infra='infra.yaml', dry_run=False, listener=...)
        cluster_down(*overrides, infra='infra.yaml')
    """,
    "pawl.pipelines.slurm": "run(recipe, *overrides, run_dir=None, options=..., dry_run=False, listener=...)",
    "pawl.pipelines.deployments": """
        train(recipe, overrides=None, run_dir=None)
        retrain(recipe, overrides=None, runs_dir='runs')
        rerun(run_dir, step, stage='generate', overrides=None)
        on_kubernetes(recipe, infra='infra.yaml', overrides=None, name=None)
    """,
    "pawl.pipelines.example_agent": "run(row)",
    # The optional `answer_part` is newer than the release.
    "pawl.pipelines.example_rewards": "right_and_brief(prompt, completion, row, answer_part=None)",
    "pawl.pipelines.nemo.rewards": "tagged_answer(prompt, completion, row)",
    "pawl.pipelines.nemo.rows": """
        squad(rows)
        helpsteer3(rows)
        running_text(rows, text_key='text', characters=None)
        picture_problems(rows, rewards=None)
        responses(rows, input_key='input', output_key='output')
    """,
    "pawl.components.episodes.base": "Step(observation=None, reward=0.0, done=False)",
    "pawl.cli.main": "main(argv=None)",
}
MODULES = [
    "pawl.cli",
    "pawl.pipelines.kubernetes_entry",
    "pawl.pipelines.slurm_task",
    "pawl.components.recipe.reference",
    "tests.golden",
    "tests.chaos",
]
FILES = [
    "pipelines/nemo/table.py",
    "components/images/formats.py",
    "components/trainers/megatron/cpu_stand_in.py",
    "infra/containers/Dockerfile",
    "infra/containers/compose.yaml",
    "tests/gym.py",
    "tests/golden.json",
    "tests/components/test_speculation.py",
]


def plain_signature(function):
    """Return a signature without annotations. A Prefect flow keeps its function as `fn`."""
    parameters = []
    for parameter in inspect.signature(getattr(function, "fn", function)).parameters.values():
        default = parameter.default
        is_plain = default is parameter.empty or isinstance(default, str | int | float | tuple | None)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default if is_plain else ...))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


@pytest.mark.parametrize("module", SIGNATURES)
def test_each_name_has_its_released_signature(module):
    expected = dict(re.findall(r"(\w+)(\(.*\))", SIGNATURES[module]))
    assert {name: plain_signature(pkgutil.resolve_name(f"{module}:{name}")) for name in expected} == expected


def test_pipelines_exports_exactly_the_pinned_functions():
    assert sorted(pipelines.__all__) == sorted(re.findall(r"(\w+)\(.*\)", SIGNATURES["pawl.pipelines"]))
    assert not hasattr(pipelines, "absent")


def test_errors_keep_their_base_class():
    assert issubclass(InputError, PawlError) and issubclass(RunStoppedError, PawlError)


def test_custom_losses_keep_the_fields_of_their_batch():
    names = {"rewards", "components", "group_ids", "weights", "lengths", "sample_index", "columns"}
    assert names <= {*dir(LossBatch), *LossBatch.__annotations__}


@pytest.mark.parametrize("module", sorted({*MODULES, *map(str, EntryPoint)}))
def test_a_module_can_be_run_with_python_m(module):
    spec = find_spec(module)
    if spec.submodule_search_locations:
        assert find_spec(f"{module}.__main__")
    else:
        assert '__name__ == "__main__"' in Path(spec.origin).read_text()


def test_the_files_and_benchmarks_that_the_manual_names_exist():
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    benchmarks = {f"benchmarks/{name}.py" for name in re.findall(r"benchmarks\.([a-z_]+)", manual)}
    assert [name for name in (*FILES, *benchmarks) if not (ROOT / name).is_file()] == []
