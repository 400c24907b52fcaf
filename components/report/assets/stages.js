// The time that each run spent in each stage of its steps.

// The stages in the order of a step, each with its colour.
const STAGES = {
  load: 0,
  sync_weights: 6,
  generate: 0,
  score: 2,
  select: 5,
  logprob: 4,
  advantage: 5,
  pack: 7,
  train: 1,
  checkpoint: 3,
  validate: 6,
};

function stageColour(name) {
  if (!Object.hasOwn(STAGES, name)) return "color-mix(in oklab, var(--quiet) 45%, var(--card))";
  const colour = `var(--series-${STAGES[name]})`;
  return name === "sync_weights" || name === "select" ? `color-mix(in oklab, ${colour} 50%, var(--card))` : colour;
}

function stageBar(run, longest) {
  const names = new Set([...Object.keys(STAGES), ...Object.keys(run.stages)]);
  const stages = [...names].filter((name) => run.stages[name] > 0).map((name) => [name, run.stages[name]]);
  const total = sum(stages.map(([, seconds]) => seconds));
  const parts = stages.map(([name, seconds]) =>
    html("span", { title: name, style: { flex: `${(1000 * seconds) / total} 0 0`, background: stageColour(name) } }),
  );
  const legend = stages
    .toSorted((a, b) => b[1] - a[1])
    .map(([name, seconds]) =>
      html("span", swatch(stageColour(name)), `${name} ${duration(seconds)} (${percent(seconds / total)})`),
    );
  return html(
    "div",
    html("div.heading", runName(run), html("span.quiet", `${duration(total)} in ${counted(run.step, "step")}`)),
    html("div.shares", { "aria-hidden": true, style: { width: `${(100 * total) / longest}%` } }, parts),
    html("div.legend", legend),
  );
}

function showStages() {
  const totalOf = (run) => sum(Object.values(run.stages));
  const runs = RUNS.filter(totalOf);
  const longest = extent(runs.map(totalOf))[1];
  fill(
    bodyOf("stages"),
    scope(
      runs.length
        ? "These totals cover every step. They leave out starting up, replaying and exporting."
        : "No step has finished yet.",
    ),
    runs.length > 0 &&
      html(
        "div.card.stack",
        runs.map((run) => stageBar(run, longest)),
      ),
  );
}
