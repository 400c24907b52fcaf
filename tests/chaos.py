"""Kills the processes of real runs at random, and compares each run with an unbroken one: `python -m tests.chaos`.

The seed decides the victims and the delays. Where in a step a kill lands also depends on the machine.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.process.environment import prepare_environment
from tests.runs import PAWL, assert_same_run, descendants, finished_stages, is_alive, write_recipe
from tests.tiny import toy_recipe

# What the command line of each kind of process holds.
SIGNS = {
    "trainer": "ray::PawlTrainer",
    "engine": "ray::PawlEngine",
    "grader": "ray::PawlGrader",
    "grading process": "grader_process",
    "Prefect server": "pawl.infra.services.prefect_app",  # Or its supervisor, which takes it along.
}
VICTIMS = ("driver", *SIGNS, "all", "trainer, mid-save", "all, mid-save")
SETTINGS = ("train.batch_size=16", "algorithm.kl_coef=0.1", "validation.every=4", "checkpoint.every=10")
SETTINGS += ("checkpoint.keep=2", "checkpoint.keep_best=1", "health.flat_reward_steps=null", "train.optimizer.lr=3e-4")
MODEL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}  # Large enough to be caught saving.
HASTY_FRACTION = 0.2  # The fraction of kills that do not wait for the run to recover from the previous one.
PATIENCE_SECONDS = 300
ORPHAN_SECONDS = 40


class Run:
    """A `pawl train` with Ray and Prefect of its own, started again whenever its driver has been killed."""

    def __init__(self, folder, name, settings):
        self.path, self._log = folder / name, folder / f"{name}.log"
        self._command = [*PAWL, "train", folder / "recipe.yaml", *settings, "--run-dir", self.path]
        self._stages, self.trainers = {}, []
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.driver = psutil.Popen(self._command, stdout=log, stderr=subprocess.STDOUT)

    def steps(self):
        metrics = self.path / "metrics.jsonl"
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    def is_saving(self):
        return any(self.path.glob("checkpoints/.*.partial"))

    def wait(self, condition, seconds=PATIENCE_SECONDS, interval=0.1):
        """Wait until `condition` holds. Return False if the run ends first."""
        deadline = time.monotonic() + seconds
        while not condition():
            if self.driver.poll() is not None:
                assert self.driver.returncode == 0, f"the run failed:\n{self._log.read_text()[-4000:]}"
                return False
            assert time.monotonic() < deadline, f"the run hangs:\n{self._log.read_text()[-4000:]}"
            if interval >= 0.1:
                self.check_nothing_is_redone()
            time.sleep(interval)
        return True

    def check_nothing_is_redone(self):
        for stage in ("generate", "score", "validate-generate", "validate-score"):
            for entry, finished in finished_stages(self.path, stage).items():
                first = self._stages.setdefault(entry.rpartition("-")[0], (entry, finished))
                assert first == (entry, finished), f"{entry} was done twice"

    def kill(self, victim, chooser):
        """Kill a process of the kind `victim`. Return False if there is none at the moment."""
        if victim in SIGNS:
            targets = descendants(self.driver, SIGNS[victim])
            if victim == "engine" and not targets:  # It may be in the trainer's process.
                targets = descendants(self.driver, SIGNS["trainer"])
            targets = targets and [chooser.choice(targets)]
        else:
            targets = [self.driver]
        family = descendants(self.driver) if targets == [self.driver] else []
        for process in targets + family * (victim == "all"):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if targets == [self.driver]:
            self.driver.wait()
            deadline = time.monotonic() + ORPHAN_SECONDS
            while orphans := [process for process in family if is_alive(process)]:
                assert time.monotonic() < deadline, f"orphans: {orphans}"
                time.sleep(0.1)
        return bool(targets)

    def stop(self):
        for process in [*descendants(self.driver), self.driver]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def strike(run, victim, chooser):
    """Kill a victim at its chosen moment. Return what was killed and when, or None."""
    who, _, moment = victim.partition(", ")
    if moment and not (run.wait(lambda: not run.is_saving()) and run.wait(run.is_saving, interval=0.002)):
        return None
    if moment:  # Finding processes takes longer than a small save, so the trainers are held still meanwhile.
        for trainer in run.trainers:
            with contextlib.suppress(psutil.NoSuchProcess):
                trainer.suspend()
    began, is_mid_save = time.monotonic(), run.is_saving()
    is_hit = run.driver.poll() is None and run.kill(who, chooser)
    for trainer in run.trainers:
        with contextlib.suppress(psutil.NoSuchProcess):
            trainer.resume()
    if is_hit and who in ("driver", "all"):
        run.start()
    return ((victim if is_mid_save else who), began) if is_hit else None


def torment(run, victims, chooser, tally):
    """Strike the victims in turn until none is left or the run ends."""
    is_hasty = False
    while victims:
        moment = time.monotonic() + chooser.uniform(0, 15 if is_hasty else 1.5)
        if not run.wait(lambda moment=moment: time.monotonic() > moment):
            return
        if "mid-save" in victims[0] and not run.wait(lambda steps=run.steps(): run.steps() > steps):  # noqa: B008
            return
        run.trainers = descendants(run.driver, SIGNS["trainer"])
        hit = strike(run, victims[0], chooser)
        if hit is None:
            continue
        victims.pop(0)
        steps, is_hasty = run.steps(), chooser.random() < HASTY_FRACTION
        print(f"killed: {hit[0]}, after {steps} lines of metrics", flush=True)
        # The step in flight may end without its victim, so the one after that shows the recovery.
        recovered = not is_hasty and run.wait(lambda steps=steps: run.steps() >= steps + 2)
        tally[hit[0]].append(time.monotonic() - hit[1] if recovered else None)


def check_mlflow(run, steps):
    from mlflow import MlflowClient

    from pawl.infra.services.mlflow_server import tracking_uri

    client = MlflowClient(tracking_uri())
    (tracked,) = client.search_runs(
        [client.get_experiment_by_name("pawl").experiment_id], f"run_name = '{run.path.name}'"
    )
    points = sorted(point.step for point in client.get_metric_history(tracked.info.run_id, "train/loss"))
    assert (points, tracked.info.status) == ([*range(1, steps + 1)], "FINISHED")


def chaos(folder, victims, seed, steps, overrides=()):
    """Check that killed runs equal an unbroken one. Return each victim's recovery times, with None if unmeasured."""
    write_recipe(folder, toy_recipe(folder, **MODEL))
    settings, victims = (*SETTINGS, f"train.steps={steps}", *overrides), list(victims)
    chooser, tally, runs = random.Random(seed), defaultdict(list), []
    try:
        while victims:
            runs.append(run := Run(folder, f"run-{len(runs)}", settings))
            if len(runs) > 1:  # The first is the unbroken one.
                run.wait(run.steps)
                torment(run, victims, chooser, tally)
            run.wait(lambda: False, seconds=PATIENCE_SECONDS + 5 * steps)
            assert_same_run(run.path, runs[0].path)
            assert RunDirectory(run.path).checkpoints.steps() == RunDirectory(runs[0].path).checkpoints.steps()
            check_mlflow(run, steps)
            print(f"{run.path.name} equals the unbroken run; {len(victims)} kills to go", flush=True)
    finally:
        for run in runs:
            run.stop()
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100, help="in each run")
    parser.add_argument("--folder", type=Path, help="an empty folder in which to keep the runs and their logs")
    arguments = parser.parse_args()
    victims = [VICTIMS[index % len(VICTIMS)] for index in range(arguments.kills)]
    random.Random(arguments.seed).shuffle(victims)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        folder.mkdir(exist_ok=True)
        for name in ("PREFECT_API_URL", "RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
            os.environ.pop(name, None)
        os.environ["PAWL_HOME"] = str(folder / "home")
        prepare_environment()
        tally = chaos(folder, victims, arguments.seed, arguments.steps, arguments.overrides)
    print("| Killed | Kills | Seconds to recover: median (longest) |\n|---|---|---|")
    for victim in filter(tally.__contains__, VICTIMS):
        seconds = [value for value in tally[victim] if value is not None]
        times = f"{statistics.median(seconds):.0f} ({max(seconds):.0f})" if seconds else ""
        print(f"| {victim} | {len(tally[victim])} | {times} |")
    print(f"{sum(map(len, tally.values()))} kills, 0 differences")


if __name__ == "__main__":
    sys.exit(main())
