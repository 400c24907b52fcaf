"""The arguments of the commands that launch on a scheduler."""

from argparse import ArgumentParser


def add_kubernetes(parser: ArgumentParser, recipe_help: str) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    check = actions.add_parser("check", help="have the API server validate the job, and make nothing")
    run = actions.add_parser("run", help="submit a job; the same name continues the same run")
    status = actions.add_parser("status", help="show jobs and standing clusters")
    logs = actions.add_parser("logs", help="print a job's output")
    stop = actions.add_parser("stop", help="delete a job, and keep its run directory")
    cluster = actions.add_parser("cluster", help="manage the standing cluster and its daemons")
    directions = cluster.add_subparsers(dest="direction", required=True, metavar="DIRECTION")
    up = directions.add_parser("up", help="start it at the recipe's size, or bring it up to date")
    down = directions.add_parser("down", help="delete it")
    for taker in (check, run, up):
        taker.add_argument("recipe", metavar="RECIPE", help=recipe_help)
    for taker in (logs, stop):
        taker.add_argument("name", metavar="NAME", help="the job's")
    status.add_argument("name", metavar="NAME", nargs="?", help="default: all in the namespace")
    for taker in (check, run, status, logs, stop, up, down):
        taker.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="infra.KEY is for the file")
        taker.add_argument("--infra", metavar="FILE", default="infra.yaml", help="default: %(default)s")
    for taker in (check, run):
        taker.add_argument("--name", help="of the job and its run directory (default: the recipe's)")
    for taker in (run, up):
        taker.add_argument("--dry-run", action="store_true", help="only print the manifests")
    run.add_argument("--replace", action="store_true", help="first delete a job of this name that is under way")
    run.add_argument("--wait", action="store_true", help="until the job has ended")
    status.add_argument("--json", action="store_true", help="print JSON")
    logs.add_argument("--role", default="driver", help="driver (default), head, worker, or a daemon's name")
    logs.add_argument("--follow", action="store_true", help="go on printing")


def add_slurm(parser: ArgumentParser, recipe_help: str) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    run = actions.add_parser("run", help="submit a job that requeues itself until the run has finished")
    run.add_argument("recipe", metavar="RECIPE", help=recipe_help)
    run.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as resources.nodes=4")
    run.add_argument("--run-dir", metavar="DIR", help="on shared storage (default: runs/RECIPE)")
    run.add_argument("--time", help="the limit of each allocation (default: 4:00:00)")
    run.add_argument("--save-seconds", metavar="N", type=int, help="stop so long before the limit (default: 300)")
    run.add_argument("--max-requeues", metavar="N", type=int, help="default: 100")
    run.add_argument("--partition")
    run.add_argument("--account")
    run.add_argument("--container", metavar="IMAGE", help="one that has Pawl")
    run.add_argument("--runtime", choices=("pyxis", "apptainer"), help="of the container (default: pyxis)")
    run.add_argument(
        "--mount", metavar="DIR", dest="mounts", action="append", help="a further folder for the container"
    )
    run.add_argument("--python", help="the nodes' interpreter (default: this one, or the container's)")
    run.add_argument("--interface", help="the network between nodes, such as ib0 (default: that of the host's name)")
    run.add_argument("--sbatch", metavar="OPTION", action="append", help="for sbatch, as in --sbatch=--qos=high")
    run.add_argument("--dry-run", action="store_true", help="only print the command and the script")
