"""A recipe's steps on the components alone, in one process: quick enough to try every algorithm and option."""

import torch

from pawl.components.algorithms.base import build_algorithm
from pawl.components.algorithms.offline import prepared_groups
from pawl.components.core.handles import Progress
from pawl.components.core.user_code import load_function
from pawl.components.packing.microbatches import Packing, lay_out, pack_samples
from pawl.components.packing.updates import plan_updates
from pawl.components.records import Annotation, Grade, samples_of
from pawl.components.rollout.generation import roll_out
from pawl.components.runs.backends import build_engine, build_trainer, trainer_settings
from pawl.components.runs.inputs import open_inputs
from tests.teachers import LocalTeachers

CPU = torch.device("cpu")


def plain_steps(recipe):
    """Yields each step's samples, its first update's loss and the trainer. There is no dynamic sampling."""
    inputs, packing = open_inputs(recipe), Packing(4096)
    algorithm = (staff := LocalTeachers(inputs)).algorithm
    files, image_inputs = inputs.model.files, inputs.image_inputs
    trainers = dict.fromkeys(
        ("policy", "reference", "critic"), build_trainer(recipe, files, CPU, image_inputs=image_inputs)
    )
    if inputs.algorithm.critic:
        trainers["critic"] = build_trainer(recipe, inputs.algorithm.critic, CPU, "critic")
    engine = (
        build_engine(recipe, inputs.model, CPU, inputs.tokenizer.decode, image_inputs=image_inputs)
        if recipe.on_policy
        else None
    )
    score = load_function(recipe.environment.function, "reward") if recipe.on_policy else None

    for step in range(recipe.train.steps):
        draws = inputs.next_draws(Progress(step, step * recipe.rows_per_step))
        if engine:
            for bucket in trainers["policy"].weight_buckets(1 << 20):
                engine.load_weights(bucket)
            engine.commit_weights(step)
            groups = roll_out(engine, inputs.train.draw(draws, 0), inputs.rollout_spec(), inputs.tokenizer.decode)
            samples = [_graded(score, group, sample) for group in staff.teach(groups) for sample in group.samples]
        else:
            samples = samples_of(staff.teach(list(prepared_groups(algorithm, inputs.train, draws, 0))))
        for name, query in algorithm.queries.items():
            columns = trainers[query.model].logprobs(pack_samples(samples, packing), query)
            samples = [sample.annotated(Annotation({name: columns[sample.id]})) for sample in samples]
        notes = algorithm.estimator(samples, CPU).notes if algorithm.estimator else {}
        by_id, losses = {sample.id: sample.annotated(notes.get(sample.id, Annotation())) for sample in samples}, []
        is_first = True
        for update in plan_updates(list(by_id), recipe, step + 1, recipe.train.steps):
            own = build_algorithm(recipe, is_first_update=is_first) if recipe.on_policy else algorithm
            loss, trainer = own.loss_of(update.rates), trainers[next(iter(update.rates))]
            is_first &= "policy" not in update.rates
            layout = lay_out([by_id[id] for id in update.sample_ids], loss, packing, 1)
            microbatches = [[by_id[id] for id in ids] for ids in layout.microbatches[0]]
            role = "critic" if trainer is not trainers["policy"] else "policy"
            trainer.configure(trainer_settings(recipe, role).with_weight_decays(update.weight_decays))
            losses.append(
                trainer.update(microbatches, loss, layout.totals, algorithm.sampling, update.rates).tally.loss
            )
        yield samples, losses[0], trainers["policy"]


def _graded(score, group, sample):
    reward = score("", sample.completion, group.prompt.row)
    grade = Grade(sum(reward.values()), reward) if isinstance(reward, dict) else Grade(reward)
    return sample.annotated(Annotation(grade=grade))
