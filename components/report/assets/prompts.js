// The pass rate of prompts over training, and the prompts that were never solved.

const OUTCOMES = [
  ["None passed", "var(--none)"],
  ["Some passed", "var(--some)"],
  ["All passed", "var(--all)"],
];
const NOT_GRADED = "None of these samples was graded.";

const rowName = (prompt) => `${prompt.source} row ${prompt.row}`;

/** Return the settings of a chart that has a column for each period of steps. */
function periodAxis(periods) {
  return {
    xRange: [0, periods.length],
    xTitle: "step",
    xTicks(wanted) {
      const stride = Math.ceil(periods.length / Math.max(wanted, 1));
      const name = ([first, last]) =>
        first < last && periods.length <= wanted / 1.5 ? `${first}\u2013${last}` : String(last);
      return periods.flatMap((period, index) => (index % stride ? [] : [[index + 0.5, name(period)]]));
    },
  };
}

function outcomeChart({ periods, totals }) {
  const bar = (counts, column, x, y) => {
    const groups = sum(counts.slice(0, 3));
    return (
      groups > 0 &&
      [2, 1, 0].map((kind) => {
        const below = sum(counts.slice(kind + 1, 3)) / groups;
        return box(x, y, [column + 0.06, column + 0.94], [below, below + counts[kind] / groups], {
          style: { fill: OUTCOMES[kind][1] },
        });
      })
    );
  };
  const rates = totals.flatMap(([, , , graded, passed], column) => (graded ? [[column + 0.5, passed / graded]] : []));
  const drawing = chart({
    ...periodAxis(periods),
    label: "Groups by outcome",
    height: 340,
    yRange: [0, 1],
    yTicks: () => [0, 0.25, 0.5, 0.75, 1].map((share) => [share, percent(share)]),
    size: [periods.length, 1],
    marks: (x, y) => [totals.map((counts, column) => bar(counts, column, x, y)), meanLine(rates, x, y)],
    locate: (at) => [Math.floor(at), 0],
    inspect(column) {
      const [, , , graded, passed] = totals[column];
      const lines = OUTCOMES.map(([name, colour], kind) =>
        html("div", swatch(colour), `${name}: ${counted(totals[column][kind], "group")}`),
      );
      const rate = html("strong", `${integer(passed)} of ${counted(graded, "sample")} passed`);
      return {
        xs: [column, column + 1],
        content: [html("div.quiet", sentence(stepRange(periods[column]))), rate, lines],
      };
    },
  });
  const legend = OUTCOMES.map(([name, colour]) => html("span", swatch(colour), name));
  return html(
    "div.card",
    html("h3", "All groups, by outcome"),
    drawing,
    html("div.legend", legend, html("span", "The line is the pass rate of samples.")),
  );
}

function meanLine(points, x, y) {
  return [
    svg("polyline", {
      class: "curve",
      points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" "),
      style: { stroke: "var(--ink)" },
    }),
    points.map(([a, b]) => svg("circle", { cx: x(a), cy: y(b), r: 2.2, style: { fill: "var(--ink)" } })),
  ];
}

function promptMap(split, byReward) {
  const { periods, rows } = split.pass_rates;
  const { lowest, highest } = split.lengths;
  const hasLabels = rows.length <= 22;
  const shareOf = ([, graded, passed, reward]) =>
    byReward ? (reward - lowest) / (highest - lowest || 1) : passed / graded;
  const cellsOf = (row, index, x, y) =>
    row.cells.map((cell) => {
      const gap = rows.length <= 60 ? 0.05 : 0;
      const settings = { "shape-rendering": "crispEdges", style: { fill: shade(shareOf(cell)) } };
      return box(x, y, [cell[0] + 0.01, cell[0] + 0.99], [index + 1 - gap, index + gap], settings);
    });
  const drawing = chart({
    ...periodAxis(periods),
    label: "Pass rate of each prompt over training",
    height: 340,
    yRange: [rows.length, 0],
    hasNoGrid: true,
    yTicks(_, width) {
      if (!hasLabels)
        return [
          [rows.length * 0.02, "easy"],
          [rows.length * 0.98, "hard"],
        ];
      return rows.map((row, index) => [
        index + 0.5,
        brief(row.text, Math.floor(Math.min(width * 0.36, 300) / 6.5)) || rowName(row),
      ]);
    },
    size: [periods.length, rows.length],
    marks: (x, y) => rows.map((row, index) => cellsOf(row, index, x, y)),
    locate: (at, height) => [Math.floor(at), Math.floor(height)],
    inspect(column, index) {
      const row = rows[index];
      const cell = row.cells.find(([period]) => period === column);
      const result = cell
        ? `${integer(cell[2])} of ${integer(cell[1])} passed, mean reward ${number(cell[3])}`
        : "No graded sample";
      const place = html("div.quiet", `${rowName(row)}, ${stepRange(periods[column])}`);
      return {
        xs: [column, column + 1],
        ys: [index + 1, index],
        content: [place, html("strong", result), html("div", brief(row.text, 240))],
      };
    },
    open: (_, index) => browsePrompt(rows[index]),
  });
  const ends = byReward ? [number(lowest), number(highest)] : ["0%", "100%"];
  const ramp = html("span", byReward ? "Mean reward " : "Pass rate ", ends[0], html("span.ramp"), ends[1]);
  return [drawing, html("div.legend", ramp, html("span", "A row is a prompt. Choose one to read its groups."))];
}

function showPassRates(split) {
  if (!split.pass_rates) return fill(bodyOf("prompts"), scope(NOT_GRADED));
  const { rows, prompts, least_draws: leastDraws } = split.pass_rates;
  const map = html("div", promptMap(split, !split.is_definite));
  const among = leastDraws > 1 ? " among those drawn more than once" : "";
  const mapped =
    rows.length === prompts
      ? `The map has all ${counted(prompts, "prompt")}.`
      : `The map is a sample: ${rows.length} of ${counted(prompts, "prompt")}, evenly spaced by pass rate${among}.`;
  fill(
    bodyOf("prompts"),
    scope(
      `The bars count all ${counted(split.judged, "graded sample")} that the run has stored. ${mapped} `,
      split.is_definite && split.rule,
    ),
    split.groups === prompts &&
      split.steps[0] < split.steps[1] &&
      scope("Each prompt was drawn once. Held-out prompts are repeated, so their map shows how each one changes."),
    !split.is_definite && html("div.notice", split.rule),
    html(
      "div.controls",
      menu(
        "Colour the map by",
        [
          [false, "Pass rate"],
          [true, "Mean reward"],
        ],
        !split.is_definite,
        (byReward) => fill(map, promptMap(split, byReward)),
      ),
    ),
    html("div.pair.stack", outcomeChart(split.outcomes), html("div.card", html("h3", "Each prompt"), map)),
  );
}

function showUnsolved(split) {
  const isWhole = !split.gaps.length;
  const title = split.is_definite ? "solved" : "rewarded above 0";
  fill(
    document.querySelector("#unsolved > h2"),
    isWhole ? `Prompts never ${title}` : `Prompts not ${title} in the stored samples`,
  );
  if (!split.unsolved) return fill(bodyOf("unsolved"), scope(NOT_GRADED));
  const { count, rows, never_graded: neverGraded } = split.unsolved;
  const inBrowser = new Set(split.browser.groups.map((group) => group.prompt));
  const cells = (row) => [
    [
      html("div.clamp", { title: plain(row.text) }, plain(row.text)),
      inBrowser.has(row.prompt)
        ? html("button.link", { onclick: () => browsePrompt(row) }, rowName(row))
        : html("span.quiet", rowName(row)),
    ],
    [
      html("span.figure", integer(row.graded)),
      row.ungraded > 0 && html("div.bad", `and ${integer(row.ungraded)} not graded`),
    ],
    html("span.figure", number(row.reward)),
    integer(row.last_step),
  ];
  fill(
    bodyOf("unsolved"),
    scope(
      html("strong", `${integer(count)} of ${counted(split.pass_rates.prompts, "prompt")}`),
      ` had no passing sample, counting every ${isWhole ? "sample of the run" : "stored sample"}.`,
      !isWhole && count > 0 && " A sample that is not stored may have solved them.",
      rows.length < count && ` The list has the ${integer(rows.length)} that were tried most often.`,
      neverGraded > 0 && ` That leaves out ${counted(neverGraded, "prompt")} with no graded sample.`,
    ),
    count
      ? table("Unsolved prompts", ["Prompt", "Samples", "Mean reward", "Last step"], rows.map(cells))
      : html("div.card.quiet", "Each prompt has a passing sample."),
  );
}
