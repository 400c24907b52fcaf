"""What `pawl eval` prints: a column for each model."""

from collections.abc import Sequence

from pawl.cli.tables import aligned
from pawl.components.handles import Metrics

_SECTIONS = ("validation", "against")
_LEADING = ("samples", "accuracy", "loss", "pass@", "majority@")
_HIDDEN = ("accuracy_low", "accuracy_high", "pass_k")


def evaluation_report(metrics: Metrics, models: Sequence[str]) -> str:
    names = [key.removeprefix("validation/") for key in metrics if key.startswith("validation/")]
    ordered = dict.fromkeys(name for start in (*_LEADING, "") for name in names if name.startswith(start))
    table = [["", *models]]
    for name in (name for name in ordered if name not in _HIDDEN):
        label = {"samples": "rows", "accuracy": "accuracy (95% interval)"}.get(name, name)
        table.append([label, *(_cell(metrics, f"{section}/{name}") for section in _SECTIONS[: len(models)])])
    lines = aligned(table)
    for measure in ("accuracy", "loss", "teacher_gap"):
        prefix = f"difference/{measure}/"
        if found := {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}:
            lines.append(
                f"\nDifference in a row's {measure}: {found['mean']:+.3f} "
                f"({found['low']:+.3f} to {found['high']:+.3f}). "
                f"The first is higher on {found['rows_higher']} rows and lower on {found['rows_lower']} "
                f"(sign test, p = {found['p_value']:.2g})."
            )
    return "\n".join(lines)


def _cell(metrics: Metrics, key: str) -> str:
    value = metrics.get(key)
    text = "" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"
    return f"{text} ({metrics[f'{key}_low']:.3f} to {metrics[f'{key}_high']:.3f})" if f"{key}_low" in metrics else text
