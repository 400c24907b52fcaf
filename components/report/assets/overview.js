// The top of the page: what went wrong, how each run did, and the settings in which the runs differ.

function change(values) {
  return html("span.figure", values.map((value) => number(value)).join(" \u2192 "));
}

function heldOutCell({ trend }) {
  if (!trend) return "\u2013";
  const metrics = Object.entries(trend.metrics).map(([name, values]) => html("div", `${name} `, change(values)));
  const rows = trend.rows && `, on the ${integer(trend.rows[0])} of ${integer(trend.rows[1])} rows that were graded`;
  const changes = trend.changes.length > 0 && `. Other validations had a different ${trend.changes.join(" and ")}.`;
  return [metrics, html("div.quiet", sentence(stepRange([trend.steps[0], trend.steps.at(-1)])), rows, changes)];
}

function trainingCell(run) {
  const name = ["reward", "loss"].find((short) => run.curves[`train/${short}`]);
  if (!name) return "\u2013";
  const { values } = run.curves[`train/${name}`];
  return [`${name} `, change(values.length > 1 ? [values[0], values.at(-1)] : values)];
}

function runRow(run) {
  return [
    [html("div", runName(run)), html("div.quiet", `${run.algorithm} on ${run.model}`)],
    [
      html(`span.badge.figure${{ failed: ".bad", finished: ".good" }[run.state] ?? ""}`, run.state),
      [...new Set(run.findings.map(({ title }) => title))].map((title) => html("div.bad", title)),
    ],
    html("span.figure", integer(run.step), run.total_steps != null && ` of ${integer(run.total_steps)}`),
    trainingCell(run),
    heldOutCell(run),
    html("span.figure", duration(run.clock.seconds.at(-1) ?? 0)),
  ];
}

function findings(run) {
  const example = ({ prompt, completion }) => html("div.text", html("span.quiet", prompt), "\n", completion);
  const found = [...run.findings, ...(run.error ? [{ title: "The run failed", message: run.error }] : [])];
  const parts = found.map(({ title, message, sample }) => [
    html("p", html("strong", `${title}. `), message),
    sample && example(sample),
  ]);
  return found.length > 0 && html("div.notice.finding", html("h3", runName(run)), parts);
}

function settingsTables() {
  const cell = (value) => html("div.mono", value == null ? "\u2013" : whole(value));
  const keyCell = (key) => html("span.mono.figure", key);
  const differing = DATA.differing.map(([key, values]) => [keyCell(key), ...values.map(cell)]);
  const shared = DATA.shared.map(([key, value]) => [keyCell(key), cell(value)]);
  const title = RUNS.length > 1 ? "Settings that the runs share" : "Settings";
  return [
    differing.length > 0 && table("Settings that differ", ["Setting that differs", ...RUNS.map(runName)], differing),
    RUNS.length > 1 && !differing.length && html("div.quiet", "The runs have the same settings."),
    html("details", html("summary", title), table(title, ["Setting", "Value"], shared)),
  ];
}

function showOverview() {
  const title = RUNS.length > 3 ? counted(RUNS.length, "run") : RUNS.map((run) => run.name).join(", ");
  fill(document.querySelector("h1"), title);
  document.title = visible(`${title} \u2013 Pawl report`);
  const headings = ["Run", "State", "Steps", "Training, first to last", "Held out", "Time in steps"];
  const history = RUNS.flatMap((run) =>
    [...run.history, run.stop_reason].filter(Boolean).map((line) => html("div.quiet", runName(run), ": ", line)),
  );
  fill(
    bodyOf("runs"),
    scope(
      `Written ${DATA.written}.`,
      RUNS.some((run) => run.state === "running") && " Write it again to see later steps.",
    ),
    RUNS.map(findings),
    DATA.unreadable.map((line) => html("div.notice", line)),
    html("div.stack", table("Runs", headings, RUNS.map(runRow)), history, settingsTables()),
  );
}
