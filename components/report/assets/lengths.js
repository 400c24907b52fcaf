// Reward against length: a histogram of every graded sample, under the mean reward of each length.

function lengthChart({ shortest, width, lowest, highest, reward_bins: bins, periods }, period) {
  const columns = periods[0].columns.at(-1)[0] + 1;
  const binHeight = (highest - lowest) / (bins - 1) || 1;
  const edges = (column) => [column, column + 1].map((edge) => shortest + edge * width - 0.5);
  const most = extent(period.cells.map(([, , count]) => count))[1];
  const dot = ([column, bin, count], x, y) => {
    const [left, right] = edges(column).map(x);
    const radius = 1.5 + Math.min((right - left) / 2, 10) * Math.sqrt(count / most);
    return svg("circle", {
      cx: (left + right) / 2,
      cy: y(lowest + bin * binHeight),
      r: radius,
      opacity: 0.6,
      style: { fill: "var(--accent)" },
    });
  };
  const means = period.columns.map(([column, , reward]) => [sum(edges(column)) / 2, reward]);
  const drawing = chart({
    label: "Reward against length",
    height: 340,
    xRange: [edges(0)[0], edges(columns - 1)[1]],
    yRange: padded([lowest, highest], 0.07),
    xTitle: "sampled tokens",
    xUnit: 1,
    size: [means.length, 1],
    marks: (x, y) => [period.cells.map((cell) => dot(cell, x, y)), meanLine(means, x, y)],
    locate: (at) => [
      nearest(
        means.map(([middle]) => middle),
        at,
      ),
      0,
    ],
    inspect(index) {
      const [column, count, reward, cut] = period.columns[index];
      const first = shortest + column * width;
      const lengths = width > 1 ? `${integer(first)} to ${integer(first + width - 1)} tokens` : counted(first, "token");
      const content = [
        html("div.quiet", lengths),
        html("strong", `Mean reward ${number(reward)}`),
        html("div", `${counted(count, "sample")}, ${percent(cut / count)} cut off`),
      ];
      return { xs: edges(column), content };
    },
  });
  const correlation =
    period.correlation != null && html("span", `The correlation is ${period.correlation.toFixed(2)}.`);
  return [
    drawing,
    html("div.legend", html("span", "A larger dot is more samples, and the line is their mean reward."), correlation),
  ];
}

function showLengths({ lengths, graded }) {
  if (!lengths) return fill(bodyOf("lengths"), scope(NOT_GRADED));
  const drawing = html("div", lengthChart(lengths, lengths.periods[0]));
  const choices = lengths.periods.map((period, index) => [
    period,
    index ? `${period.name}: ${stepRange(period.steps)}` : period.name,
  ]);
  fill(
    bodyOf("lengths"),
    scope(`This counts all ${counted(graded, "graded sample")} that the run has stored.`),
    html(
      "div.card",
      choices.length > 1 &&
        html(
          "div.controls",
          menu("Period", choices, null, (period) => fill(drawing, lengthChart(lengths, period))),
        ),
      drawing,
    ),
  );
}
