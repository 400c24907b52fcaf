"""A recipe's steps on the components alone, in one process: quick enough to try every algorithm and option."""

import torch

from pawl.components.backends import build_engine, build_trainer, trainer_settings
from pawl.components.handles import Progress
from pawl.components.inputs import open_inputs
from pawl.components.packing.microbatches import Packing
from pawl.components.packing.plan import lay_out, pack_samples
from pawl.components.records import Annotation, Grade, samples_of
from pawl.components.rollout import roll_out
from pawl.components.updates import plan_updates
from pawl.components.user_code import load_function
from tests.teachers import Staff

CPU = torch.device("cpu")


def plain_steps(recipe):
    """Yields each step's samples, its first update's loss and the trainer. There is no dynamic sampling."""
    inputs, packing = open_inputs(recipe), Packing(4096)
    algorithm = (staff := Staff(inputs)).algorithm
    files, sight = inputs.model.files, inputs.sight
    trainers = dict.fromkeys(("policy", "reference", "critic"), build_trainer(recipe, files, CPU, sight=sight))
    if inputs.algorithm.critic:
        trainers["critic"] = build_trainer(recipe, inputs.algorithm.critic, CPU, "critic")
    engine = build_engine(recipe, inputs.model, CPU, inputs.tokenizer.decode, sight=sight) if recipe.on_policy else None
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
            samples = samples_of(
                algorithm.prepare(x, inputs.model.pad_token_id) for x in staff.teach(inputs.train.examples(draws, 0))
            )
        for name, query in algorithm.queries.items():
            columns = trainers[query.model].logprobs(pack_samples(samples, packing), query)
            samples = [sample.annotated(Annotation({name: columns[sample.id]})) for sample in samples]
        notes = algorithm.estimator(samples, CPU).notes if algorithm.estimator else {}
        by_id, losses = {sample.id: sample.annotated(notes.get(sample.id, Annotation())) for sample in samples}, []
        for update in plan_updates(list(by_id), recipe, step + 1, recipe.train.steps):
            loss, trainer = algorithm.loss_of(update.rates), trainers[next(iter(update.rates))]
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
